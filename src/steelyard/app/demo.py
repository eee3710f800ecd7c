"""The first thing a new user runs: all five benchmarks, small, on a leaderboard of their own."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from steelyard import agreement, causal
from steelyard.agreement.board import table_of
from steelyard.app import steps
from steelyard.app.registry import boards
from steelyard.app.survey import Part, Step, gather, run_steps
from steelyard.core import defaults
from steelyard.core.errors import SteelyardWarning, require_at_least, warn
from steelyard.core.executor import LocalExecutor
from steelyard.core.files import StrPath
from steelyard.core.hosting import AssembledBoard
from steelyard.core.options import command_line
from steelyard.core.result import Provenance, Result, choose_protocol
from steelyard.models.generation import THINKING_TOKENS, LocalModel
from steelyard.models.identity import pin
from steelyard.models.loading import ModelSpec
from steelyard.server.service import Server

_CIRCUIT_METHODS = ("eap-ig-inputs", "eap", "random")
_CAUSAL_METHODS = ("full_vector", "das", "dbm")
_CATALOG = "2024-11"
_VARIABLE = "output_position"
_NEW_TOKENS = 24
_EFFECTS = ("E1", "E2", "E3", "E9")
"""Starter experiments that need no sampling."""


def run_demo(
    home: StrPath = defaults.DEMO_HOME,
    model: str = defaults.MODEL,
    chat_model: str = defaults.CHAT_MODEL,
    *,
    revision: str | None = None,
    device: str = "auto",
    dtype: str = "float32",
    limit: int = defaults.DEMO_PAIRS,
    seed: int = 0,
    protocol: str = "corrected",
    progress: bool = True,
) -> Result:
    """Fill the boards of a server's home. The runs are kept there too, and are not repeated.

    Args:
        model: GPT-2 or a model of its shape, since the causal track names its heads.
        chat_model: joins it on the boards of models, with and without its chat template.
        limit: pairs of the MIB tracks. The other benchmarks grow in proportion.
    """
    require_at_least("limit", limit, 1)
    protocol = choose_protocol(protocol)
    shared: dict[str, Any] = {"seed": seed, "protocol": protocol}
    spec = ModelSpec(model, revision, device, dtype)
    spec.check()
    specs = [spec, ModelSpec(chat_model, None, device, dtype)]
    specs[1].config()
    folder = _furnish(home, limit, protocol) / "demo"
    no_people, no_catalog = steps.missing_people(), _missing_catalog()
    notes = [warn(text) for text in (no_people, no_catalog) if text]

    # Samples this small draw many warnings. Each Result keeps its own, and its page shows them.
    with warnings.catch_warnings(action="ignore", category=SteelyardWarning):
        with LocalExecutor():
            parts = run_steps(list(_mib(spec, limit, progress, shared)), folder, progress=progress)
        for label, backend in _talkers(specs):
            work = _talking(backend, label, limit, not no_people, progress, shared)
            parts += run_steps(work, folder, progress=progress)
        parts += run_steps([_agreement(parts, not no_catalog, shared)], folder, progress=progress)
    with Server(home, boards()) as server:
        for part in parts:
            _publish(server, part)

    flags = {"model": spec.name, "revision": spec.commit, "chat_model": specs[1].name}
    flags |= {"dtype": dtype, "device": device}
    source = Provenance(
        model=spec.name,
        model_commit=spec.commit,
        data="starter",
        settings={"chat_model": specs[1].name, "limit": limit},
        dtype=dtype,
        device=str(spec.placement()[0]),
        command=command_line(["demo"], {**flags, "limit": limit, **shared}),
        **shared,
    )
    return gather("demo", parts, source, warnings=notes, home=str(folder.parent))


def _furnish(home: StrPath, limit: int, protocol: str) -> Path:
    """A new home offers what the demo runs, so that its rows are whole and can be challenged."""
    questions, items = _sizes(limit)
    pairs = {"data": "starter", "limit": limit, "min_models": 1, "min_tasks": 1}
    changes: dict[str, dict[str, Any]] = {
        "circuits": {"cells": ["ioi/gpt2"], "settings": {"split": "validation"}, **pairs},
        "causal": {"cells": [f"ioi/{_VARIABLE}/gpt2"], **pairs},
        "robustness": {"data": "starter", "limit": questions},
        "humanlike": {"limit": items},
    }
    offered = dict(boards())
    changes["robustness"]["settings"] = {
        **offered["robustness"].default.settings,
        "max_new_tokens": _NEW_TOKENS,
    }
    for name, change in changes.items():
        board = cast(AssembledBoard, offered[name])
        offer = board.default.model_copy(update=change | {"protocol": protocol})
        offered[name] = replace(board, default=offer)
    with Server(home, offered) as server:
        return server.home.folder


def _sizes(limit: int) -> tuple[int, int]:
    """Questions of each dataset, and items of each experiment."""
    return math.ceil(limit / 16), math.ceil(limit / 4)


def _missing_catalog() -> str | None:
    return steps.missing(
        f"catalog-{_CATALOG}",
        "BenchBench's catalog",
        "So agreement is tested only among the demo's own scores, on too few models to mean much.",
    )


def _mib(spec: ModelSpec, limit: int, progress: bool, shared: dict[str, Any]) -> Iterator[Step]:
    model, options = pin(spec), {"data": "starter", "limit": limit, **shared}
    yield steps.circuits_step(model, _CIRCUIT_METHODS, progress, discovery_limit=limit, **options)
    experiment = causal.Experiment("ioi", _VARIABLE, **options)
    for method in _CAUSAL_METHODS:
        step = steps.causal_step(model, experiment, method, progress)
        yield replace(step, needed=spec.name == defaults.MODEL)


def _talkers(specs: Sequence[ModelSpec]) -> Iterator[tuple[str, LocalModel]]:
    """One at a time, since each keeps its weights."""
    for spec in {spec.name: spec for spec in specs}.values():
        where: dict[str, Any] = {"revision": spec.commit, "device": spec.device}
        backend = LocalModel(spec.name, dtype=spec.dtype, **where)
        yield spec.name, backend
        if backend.describe().chat_template:
            backend = LocalModel(spec.name, dtype=spec.dtype, chat_template=False, **where)
            yield f"{spec.name} (no chat template)", backend


def _talking(
    model: LocalModel, label: str, limit: int, people: bool, progress: bool, shared: dict[str, Any]
) -> list[Step]:
    questions, items = _sizes(limit)
    asked: dict[str, Any] = {"data": "starter", "limit": questions, "max_new_tokens": _NEW_TOKENS}
    if shared["protocol"] != "upstream":
        asked["thinking_tokens"] = THINKING_TOKENS
    shown: dict[str, Any] = (
        {"data": "open"} if people else {"data": "starter", "experiments": _EFFECTS}
    )
    return [
        steps.robustness_step(model, label, progress, **asked, **shared),
        steps.humanlike_step(model, label, progress, limit=items, **shown, **shared),
    ]


def _agreement(parts: Sequence[Part], has_catalog: bool, shared: dict[str, Any]) -> Step:
    if has_catalog:
        label = f"catalog {_CATALOG}"
        return Step(
            "agreement", label, shared, lambda folder: agreement.rank(catalog=_CATALOG, **shared)
        )
    scores: dict[str, dict[str, float]] = {}
    for part in parts:
        if part.result and part.benchmark in ("robustness", "humanlike"):
            for name, score in part.result.scores.items():
                if name.endswith(("/accuracy", "/consistency")) or name == "overall":
                    scores.setdefault(f"{part.benchmark}/{name}", {})[part.label] = score.value

    def run(folder: Path) -> Result:
        columns = {agreement.Column(n, "demo", from_user=True): own for n, own in scores.items()}
        return agreement.rank(table_of(columns), catalog="none", min_shared=3, **shared)

    return Step("agreement", "the demo's scores", shared | scores, run, needed=False)


def _publish(server: Server, part: Part) -> None:
    board = server.boards.get(part.benchmark)
    if board is None or part.file is None or part.result is None:
        return
    if part.benchmark == "humanlike" and "overall" not in part.result.scores:
        return
    rows = board.read(Path(part.file))
    if board.subject == "model":
        rows = [replace(row, name=Path(part.label).name) for row in rows]
    server.admin.import_rows(board.name, rows, origin="run here")
