"""Scoring stored responses again, ours or lm-eval's. No model is needed."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from steelyard.core.errors import SteelyardError, require_at_least
from steelyard.core.files import StrPath, as_path
from steelyard.core.hashing import __version__
from steelyard.core.options import command_line
from steelyard.core.progress import track
from steelyard.core.result import ProtocolName, Provenance, Result, choose_protocol
from steelyard.models.generation.store import ResponseStore, latest_store
from steelyard.robustness.benchmark import MAX_NEW_TOKENS, OFFICIAL, TEMPERATURE
from steelyard.robustness.lm_eval.files import SamplesFile, samples_files
from steelyard.robustness.lm_eval.samples import Samples
from steelyard.robustness.run_folder import RunFolder
from steelyard.robustness.scoring.responses import Responses
from steelyard.robustness.scoring.results import score_responses
from steelyard.robustness.scoring.standing import ONE_SAMPLE, decoding_departures


def rescore(
    folder: StrPath, *, protocol: str = "corrected", seed: int | None = None, progress: bool = True
) -> Result:
    """Score the responses under a folder that `run` or lm-eval wrote.

    Args:
        folder: ours, or any that holds lm-eval's samples files of one model, however deep.
            A Result that `run` saved stands for that run's folder.
        seed: of the intervals; by default the run's own.
    """
    protocol, path = choose_protocol(protocol), as_path(folder)
    require_at_least("seed", seed, 0)
    if not os.fspath(folder) or not os.path.lexists(path):
        raise SteelyardError(f"There is no folder {os.fspath(folder)!r}.")
    if path.is_file() and path.suffix.lower() == ".json":
        path = _folder_behind(path)
    if RunFolder(path).plan_file.is_file():
        result = _ours(RunFolder(path), protocol, seed, progress)
    else:
        result = _lm_evals(path, protocol, seed or 0, progress)
    flags = {"seed": result.provenance.seed, "protocol": protocol}
    result.provenance.command = command_line(["robustness", "rescore", os.fspath(folder)], flags)
    return result


def _folder_behind(file: Path) -> Path:
    beside = RunFolder(file.parent)
    is_ours = beside.plan_file.is_file() and file.name in ("run.json", "result.json")
    if is_ours or file.name.startswith("results_"):
        return file.parent
    named = Result.load(file).details.get("folder")
    if not isinstance(named, str) or not RunFolder(Path(named)).plan_file.is_file():
        raise SteelyardError(f"{file} holds no responses. Name the folder of its run.")
    return Path(named)


def _ours(folder: RunFolder, protocol: ProtocolName, seed: int | None, progress: bool) -> Result:
    plan = folder.read_plan()
    store = folder.store(plan)
    stored = store.read(plan.identity)
    if not stored and not Path(plan.store).is_absolute():  # it was to be asked afresh, and was not
        stored = ResponseStore(latest_store(folder.path)).read(plan.identity)
    if not stored:
        raise SteelyardError(f"{store.folder} has no responses of {plan.provenance.model}.")
    plan.provenance = plan.provenance.model_copy(
        update={
            "protocol": protocol,
            "seed": plan.provenance.seed if seed is None else seed,
            "versions": plan.provenance.versions | {"steelyard": __version__},
        }
    )
    if protocol == "upstream":
        plan.decoding = replace(plan.decoding, thinking_tokens=None)
    outcomes = [
        plan.outcomes(part, lambda requests: [stored.get(request.key) for request in requests])
        for part in plan.parts
    ]
    result = plan.score(outcomes, progress=progress)
    result.details["folder"] = str(folder.path.absolute())
    return result


def _lm_evals(path: Path, protocol: ProtocolName, seed: int, progress: bool) -> Result:
    files, notes = samples_files(path)
    samples = {name: Samples(name) for name in OFFICIAL}
    with track("Reading", sum(f.path.stat().st_size for f in files), show=progress) as advance:
        for file in files:
            samples[file.dataset].add(file, advance)
    every = [found for own in samples.values() if (found := own.responses()).replies]
    decoding = [(task, s) for own in samples.values() for task, s in own.decoding.items()]
    budgets = (settings.get("max_gen_toks", MAX_NEW_TOKENS) for _, settings in decoding)
    temperatures = (s.get("temperature", TEMPERATURE) for t, s in decoding if t == "non_greedy")
    recorded = [bool(f.run["chat_template"]) for f in files if "chat_template" in f.run]
    # A chat API applies a template of its own, which lm-eval cannot record.
    is_chat_api = any("chat" in str(file.config.get("model")) for file in files)
    settings: dict[str, Any] = {
        "max_new_tokens": next((n for n in budgets if n != MAX_NEW_TOKENS), MAX_NEW_TOKENS),
        "temperature": next((t for t in temperatures if t != TEMPERATURE), TEMPERATURE),
        "chat_template": all(recorded) if recorded and not is_chat_api else None,
    }
    provenance = _provenance(files, "official" if _is_whole(every) else str(path), protocol, seed)
    provenance.settings |= settings | {"thinking_tokens": None}
    return score_responses(
        [responses.as_sampled(protocol) for responses in every],
        provenance,
        departures=list(decoding_departures(**settings)),
        notes=[*notes, *_seed_remarks(every)],
        progress=progress,
    )


def _is_whole(every: Sequence[Responses]) -> bool:
    return all(len(r.replies) == sum(r.questions.design.sizes.values()) for r in every)


def _provenance(
    files: Sequence[SamplesFile], data: str, protocol: ProtocolName, seed: int
) -> Provenance:
    def recorded(name: str) -> str | None:
        values = (file.config.get(name) or file.run.get(name) for file in files)
        return next((str(value) for value in values if value), None)

    return Provenance(
        model=next(filter(None, (file.model for file in files)), None),
        model_commit=recorded("model_sha"),
        data=data,
        split="test",
        protocol=protocol,
        settings={"generated_by": f"lm-eval {recorded('lm_eval_version') or ''}".strip()},
        seed=seed,
        dtype=(recorded("model_dtype") or "").removeprefix("torch.") or None,
    )


def _seed_remarks(every: Sequence[Responses]) -> list[str]:
    remarks = []
    for responses in every:
        columns, title = responses.columns.get("non_greedy", []), responses.questions.design.title
        if len(columns) == 1:
            remarks.append(f"{title}: one non-greedy run gives that task no consistency rate.")
        elif responses.unvarying_samples:
            remarks.append(
                f"{title}: the non-greedy runs have the very same responses. lm-eval's --seed does "
                "not reach an API or vLLM, so they may all have had one seed."
                + ONE_SAMPLE
                * responses.is_unsampled
            )
    return remarks
