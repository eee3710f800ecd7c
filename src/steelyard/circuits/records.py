"""The parts of a Result that discovery and evaluation have in common."""

from typing import Any

from steelyard.core.options import command_line
from steelyard.core.result import ProtocolName, Provenance
from steelyard.models.decoder import Model
from steelyard.tasks.pairs import Pairs
from steelyard.tasks.tokens import TokenPairs


def provenance(
    model: Model,
    pairs: Pairs,
    tokens: TokenPairs,
    *,
    words: list[str] | None,
    options: dict[str, Any],
    seed: int,
    protocol: ProtocolName,
) -> Provenance:
    """`words` follow `steelyard circuits` in the command, and `options` are its own flags."""
    device = str(model.decoder.device)
    flags = {
        "model": model.name,
        "revision": model.commit,
        "task": pairs.task,
        "data": pairs.data,
        "split": pairs.split,
        **pairs.options,
        **options,
        "seed": seed,
        "protocol": protocol,
        "dtype": model.dtype_name,
        "device": device,
    }
    command = None
    if words is not None and pairs.reloadable and model.reloadable:
        command = command_line(["circuits", *words], flags)
    return Provenance(
        model=model.name,
        model_commit=model.commit,
        task=pairs.task,
        data=pairs.data,
        data_hash=tokens.hash,
        split=pairs.split,
        protocol=protocol,
        settings=pairs.options | options,
        seed=seed,
        dtype=model.dtype_name,
        device=device,
        command=command,
    )
