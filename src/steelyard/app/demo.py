"""The demo: a few runs of each benchmark, chosen so that every board has something to show."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import tomlkit

from steelyard import agreement
from steelyard.agreement.options import DEFAULT_CATALOG
from steelyard.app.doctor import can_fetch
from steelyard.app.findings import findings_of
from steelyard.app.options import DemoOptions
from steelyard.app.registry import boards
from steelyard.app.results import Finding, Survey, SurveyPart
from steelyard.app.survey import IOI, PEOPLE, StepRunner, SurveyStep, gather, warn_left_out
from steelyard.core.cluster import remote
from steelyard.core.executor import Executor
from steelyard.core.files import StrPath
from steelyard.core.hosting import AssembledBoard, quietly
from steelyard.core.options import DECLARED, accepts
from steelyard.core.result import Provenance, Result
from steelyard.models.generation import THINKING_TOKENS, Backend
from steelyard.models.generation.running import backend_from
from steelyard.models.identity import pin
from steelyard.models.loading import ModelSpec
from steelyard.models.options import MODEL, GenerationOptions
from steelyard.server.config import read_text, write_privately
from steelyard.server.service import Server

_CATALOG = f"catalog-{DEFAULT_CATALOG}"
_DOWNLOADS = {
    PEOPLE: "people's replies (Humanlikeness has only an effect)",
    _CATALOG: "real benchmarks (agreement has a simulated table)",
}
_NOTICE = "From the demo"

# SCORE's cheapest task, on its dataset with the fewest options, pays for enough questions. Without
# shots, small models ramble until they are cut off, and then no verdict can rest on their replies.
_DATASET = "agieval"
_ASKING = {"tasks": "choice_order", "shots": 2, "max_new_tokens": 12}


@accepts(DemoOptions)
def run_demo(
    home: StrPath = DECLARED,
    model: str = DECLARED,
    chat_model: str = DECLARED,
    *,
    options: DemoOptions,
    progress: bool = True,
) -> Survey:
    """Run all five benchmarks on small samples, and fill the boards of a server's home.

    `details["findings"]` says what each board shows. The runs are kept in the home too, and a
    second call does not repeat them.
    """
    spec = ModelSpec(model, options.revision, options.device, options.dtype)
    spec.check()
    chat_spec = ModelSpec(chat_model, None, options.device, options.dtype)
    chat_spec.config()
    folder = _make_home(options) / "demo"
    missing = {name: what for name, what in _DOWNLOADS.items() if not can_fetch(name)}
    # Samples this small draw many warnings. Each Result keeps its own, and its page shows them.
    with quietly(), remote(None, options.cluster) as executor:
        runner = StepRunner(folder, options, executor, progress)
        parts = runner.run(*_mib_steps(runner, spec, options.limit))
        for backend in _backends([spec, chat_spec], executor):
            parts += runner.run(*_reply_steps(runner, backend, options, PEOPLE not in missing))
        parts += runner.run(_agreement_step(runner, _CATALOG not in missing))
    with Server(home, boards()) as server:
        for part in parts:
            _publish(server, part)
        findings = findings_of(parts)
        _post(findings, server.home.config, options.protocol)

    names = {"model": spec.name, "model_commit": spec.commit, "chat_model": chat_spec.name}
    provenance = Provenance.of(["demo"], options, data="starter", **names)
    provenance.device = spec.device_name
    result = gather("demo", parts, provenance, warn_left_out(missing))
    result.details["findings"] = findings
    result.details["home"] = str(folder.parent)
    return result


def _make_home(options: DemoOptions) -> Path:
    """Make a home that offers what the demo runs, so that new entries join the demo's rows."""
    questions, items = _sizes(options.limit)
    offered = dict(boards())
    pairs = {"data": "starter", "limit": options.limit, "min_models": 1, "min_tasks": 1}
    settings = {**offered["robustness"].default.settings, **_ASKING}
    changes: dict[str, dict[str, Any]] = {
        "circuits": {"cells": ["ioi/gpt2"], "settings": {"split": "validation"}, **pairs},
        "causal": {"cells": ["{task}/{variable}/gpt2".format_map(IOI)], **pairs},
        "robustness": {"cells": [_DATASET], "data": "starter", "limit": questions}
        | {"settings": settings},
        "humanlike": {"limit": items},
    }
    for name, change in changes.items():
        board = cast(AssembledBoard, offered[name])
        offer = board.default.model_copy(update=change | {"protocol": options.protocol})
        offered[name] = replace(board, default=offer)
    with Server(options.home, offered) as server:
        return server.home.folder


def _sizes(limit: int) -> tuple[int, int]:
    """Give the number of SCORE's questions, and of items in each of the open studies."""
    return math.ceil(limit * 1.5), math.ceil(limit / 4)


def _mib_steps(runner: StepRunner, spec: ModelSpec, limit: int) -> Iterator[SurveyStep]:
    model, pairs = pin(spec), {"data": "starter", "limit": limit}
    yield runner.circuits(model, ("eap-ig-inputs", "eap", "random"), discovery_limit=limit, **pairs)
    for method in ("full_vector", "das"):
        yield replace(runner.causal(model, method, **IOI, **pairs), needed=spec.name == MODEL)


def _backends(specs: Sequence[ModelSpec], executor: Executor | None) -> Iterator[Backend]:
    """Yield back ends one at a time, since each keeps its weights."""
    for spec in {spec.name: spec for spec in specs}.values():
        options = GenerationOptions(
            model=spec.name, revision=spec.commit, device=spec.device, dtype=spec.dtype
        )
        yield backend_from(options, executor)


def _reply_steps(
    runner: StepRunner, model: Backend, options: DemoOptions, has_people: bool
) -> Iterator[SurveyStep]:
    name, (questions, items) = model.describe().model, _sizes(options.limit)
    asking = _ASKING | {"data": "starter", "datasets": _DATASET, "limit": questions}
    if options.protocol != "upstream":
        asking["thinking_tokens"] = THINKING_TOKENS
    # Its finding reads the responses. Running again only finds them, even in a home that has moved.
    yield replace(runner.robustness(model, name, **asking), kept=False)
    if has_people:
        yield runner.humanlike(model, name, data="open", limit=items)
    else:  # implicit causality needs no sampling, and has a published direction
        yield runner.humanlike(model, name, data="starter", experiments="E9", limit=options.limit)


def _agreement_step(runner: StepRunner, has_catalog: bool) -> SurveyStep:
    """Make the step that ranks what the site's board of agreement opens on."""

    def run(folder: Path) -> Result:
        if has_catalog:
            return agreement.rank(catalog=DEFAULT_CATALOG, **runner.shared)
        return agreement.rank("starter", **runner.shared)

    label = f"catalog {DEFAULT_CATALOG}" if has_catalog else "a simulated table"
    return SurveyStep("agreement", label, runner.shared, run)


def _publish(server: Server, part: SurveyPart) -> None:
    board = server.boards.get(part.benchmark)
    if board is None or part.file is None or part.result is None:
        return
    if part.benchmark == "humanlike" and "overall" not in part.result.scores:
        return
    rows = board.read(Path(part.file))
    if board.subject == "model":
        rows = [replace(row, name=Path(part.label).name) for row in rows]
    server.admin.import_rows(board.name, rows, origin="run here")


def _post(findings: Sequence[Finding], config: Path, protocol: str) -> None:
    """Put each finding above its board, in place of an earlier demo's but not of the operator's."""
    record = tomlkit.parse(read_text(config))
    notices = record.setdefault("notices", tomlkit.table())
    for board in [board for board, text in notices.items() if text.startswith(_NOTICE)]:
        del notices[board]
    opening = _NOTICE + ", under the upstream protocol" * (protocol == "upstream")
    for finding in findings:
        notices.setdefault(finding["benchmark"], f"{opening}: {finding['sentence']}")
    write_privately(config, tomlkit.dumps(record))
