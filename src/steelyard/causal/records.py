"""A study's settings as provenance, and as the command that repeats it."""

import os
from collections.abc import Mapping
from typing import Any

from steelyard.causal.study import Study
from steelyard.core.options import command_line
from steelyard.core.result import Provenance


def provenance(study: Study, command: str | None, options: Mapping[str, Any]) -> Provenance:
    """`command` follows `steelyard causal`, and `options` are its own flags."""
    experiment, model, pairs = study.experiment, study.model, study.inputs.test
    files = {"train_data": experiment.train_data, "coefficients": experiment.coefficients}
    named = {k: os.fspath(v) for k, v in files.items() if isinstance(v, str | os.PathLike)}
    settings = {
        "variable": study.variable,
        "limit": experiment.limit,
        "train_limit": experiment.train_limit,
        "sets": ",".join(pairs.totals),
        "filter": experiment.filter,
        "balance": study.balances(pairs) if study.task.asked else None,
        "new_tokens": study.task.new_tokens,
        **named,
        **options,
    }
    switches = {"filter": None, "no_filter": not experiment.filter}
    switches |= {"balance": experiment.balance, "no_balance": experiment.balance is False}
    record = Provenance(
        model=model.name,
        model_commit=model.commit,
        task=study.task.name,
        data=pairs.data,
        data_hash=pairs.hash,
        split=pairs.split,
        protocol=experiment.protocol,  # type: ignore[arg-type]
        settings=settings,
        seed=experiment.seed,
        dtype=model.dtype_name,
        device=str(model.decoder.device),
    )
    in_memory = (
        not (model.reloadable and pairs.data and isinstance(experiment.task, str))
        or experiment.positions
        or any(value is not None and name not in named for name, value in files.items())
    )
    if command and not in_memory:
        first = {"model": model.name, "revision": model.commit}
        first |= record.model_dump(include={"task", "data", "split"})
        last = record.model_dump(include={"protocol", "seed", "dtype", "device"})
        record.command = command_line(["causal", command], first | settings | switches | last)
    return record
