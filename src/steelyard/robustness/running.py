"""Asking a model every variant of the questions, and scoring what it says."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from steelyard.core.errors import SteelyardError, require_at_least, warn
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.options import command_line
from steelyard.core.progress import note, track
from steelyard.core.result import (
    ProtocolName,
    Provenance,
    Result,
    Score,
    __version__,
    choose_protocol,
)
from steelyard.models import generation
from steelyard.models.generation import Backend, estimate, generate
from steelyard.models.generation.backend import ModelLike
from steelyard.models.generation.running import confirm_server, room_for_thinking
from steelyard.models.generation.store import ResponseStore, RunStores, latest_store
from steelyard.robustness.data import Data, load_data
from steelyard.robustness.lm_eval import Samples, SamplesFile, samples_files
from steelyard.robustness.marks import Responses, mark
from steelyard.robustness.options import (
    MAX_NEW_TOKENS,
    OFFICIAL,
    TEMPERATURE,
    Names,
    choose_datasets,
    choose_tasks,
    split_names,
)
from steelyard.robustness.plans import DatasetPlan, Decoding, Outcomes, RunPlan
from steelyard.robustness.run_folder import RunFolder
from steelyard.robustness.scoring import (
    BENCHMARK,
    HEADLINES,
    ONE_SAMPLE,
    decoding_departures,
    rates_of,
    score_responses,
)
from steelyard.robustness.variants import load_templates, variants_of

MIN_MARGIN = 0.001


def run(
    model: ModelLike,
    data: StrPath | Data = "official",
    *,
    out: StrPath | None = None,
    responses: StrPath | None = None,
    reuse: bool = False,
    templates: StrPath | None = None,
    datasets: Names = None,
    tasks: Names = None,
    subjects: Names = None,
    levels: Names = None,
    split: str = "test",
    limit: int | None = None,
    margin: float | None = None,
    max_new_tokens: int | None = None,
    thinking_tokens: int | None = None,
    temperature: float = TEMPERATURE,
    top_p: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
    protocol: str = "corrected",
    dry_run: bool = False,
    progress: bool = True,
) -> Result:
    """Run SCORE. Responses are stored as they arrive, so calling this again resumes.

    Args:
        model: a hub id, a folder, a `Model`, or a back end of `steelyard.models.generation`.
        data: `official`, `starter`, a file or folder of questions, or those already loaded.
        out: the run's folder; by default one under `steelyard-runs` for this model and data.
        responses: a folder to keep the responses in, if not the run's.
        reuse: keep an endpoint's responses from a finished run, which is otherwise asked afresh.
        templates: `official`, `starter` or a path. By default SCORE's datasets get SCORE's
            templates, and all other questions the starter ones.
        limit: how many questions of each dataset to draw, stratified by subject.
        margin: draw questions until every score's interval is at most twice this wide.
        max_new_tokens: of a whole reply. By default 1,024 of its answer, with room for thinking.
        thinking_tokens: that room, which may also be given beside `max_new_tokens`.
        temperature, top_p, top_k: of the non-greedy task.
        dry_run: count the requests and tokens. Nothing is asked or written.
    """
    protocol, chosen = choose_protocol(protocol), choose_tasks(tasks)
    room = room_for_thinking(max_new_tokens, thinking_tokens, protocol)
    tokens = MAX_NEW_TOKENS if max_new_tokens is None else max_new_tokens
    decoding = Decoding(tokens, temperature, top_p, top_k, seed, room)
    _check(decoding, limit, margin)
    if not isinstance(loaded := data, Data):
        loaded = load_data(loaded, datasets=datasets, subjects=subjects, levels=levels, split=split)
    parts, wordings = _parts(loaded, templates, chosen)
    backend = generation.as_backend(model)
    description = backend.describe()
    folder = RunFolder(as_path(out)) if out else RunFolder.default(description.model, loaded.source)
    stores = RunStores(folder.path, responses, renews=description.is_endpoint, reuse=reuse)
    options = {
        "templates": templates and os.fspath(templates),
        "datasets": choose_datasets(datasets) or None,
        "tasks": chosen if tasks else None,
        "subjects": split_names(subjects) or None,
        "levels": split_names(levels) or None,
        "limit": limit,
        "margin": margin,
        **{name: value for name, value in asdict(decoding).items() if name != "seed"},
    }
    provenance = _provenance(description, loaded.source, split, protocol, seed, options)
    provenance.settings["templates"] = ", ".join(wordings)
    plan = RunPlan(
        provenance=provenance,
        identity=dict(backend.identity()),
        description=description,
        store=folder.store_name(stores),
        decoding=decoding,
        departures=_departures(loaded.source, wordings),
        notes=loaded.notes,
        parts=parts,
    )
    asking = Asking(plan, backend, folder, limit, margin, progress)
    if dry_run:
        return asking.estimate()
    folder.claim(description.model)
    if progress:
        note(f"Keeping this run in {folder.path}. If it stops, the same command resumes it.")

    def ask() -> list[Outcomes]:
        plan.store, plan.parts, plan.notes = folder.store_name(stores), parts, list(loaded.notes)
        return asking.outcomes()

    probe = decoding.request(parts[0].questions.questions[0], parts[0].variants[0])
    outcomes = stores.fill(ask, partial(confirm_server, backend, probe), progress=progress)
    with stores.scoring(outcome for of_part in outcomes for outcome in of_part.graded):
        result = plan.score(outcomes, progress=progress)
        result.details["folder"] = str(folder.path.absolute())
        result.save(folder.result_file)
    return result


def check_finished(result: Result) -> None:
    """Raise if some requests got no response that another try might get."""
    failures = result.details.get("failures", {}).values()
    if count := sum(kinds["unavailable"]["count"] for kinds in failures if "unavailable" in kinds):
        raise SteelyardError(
            f"{count:,} requests got no response, so these scores are partial. "
            "The same command asks for those alone."
        )


def _check(decoding: Decoding, limit: int | None, margin: float | None) -> None:
    require_at_least("limit", limit, 1)
    require_at_least("seed", decoding.seed, 0)
    if margin is not None and not MIN_MARGIN <= margin < 1:
        raise SteelyardError(
            f"The margin is a fraction from {MIN_MARGIN} to below 1, such as 0.02, not {margin}."
        )
    if decoding.temperature == 0:
        raise SteelyardError("The temperature is the non-greedy task's, so it must be above 0.")
    generation.Request(
        "",
        max_tokens=decoding.max_new_tokens,
        temperature=decoding.temperature,
        top_p=decoding.top_p,
        top_k=decoding.top_k,
    )


def _parts(
    data: Data, templates: StrPath | None, tasks: Sequence[str]
) -> tuple[list[DatasetPlan], list[str]]:
    """Every question of each dataset that has one of the tasks, and the templates' sources."""
    near = as_path(data.source) if is_folder(as_path(data.source)) else None
    parts, sources = [], []
    for questions in data.sets:
        if set(tasks) & set(questions.design.tasks):
            is_scores = questions.dataset in OFFICIAL and data.source != "starter"
            source = templates or ("official" if is_scores else "starter")
            wording = load_templates(questions.dataset, source, near)
            parts.append(DatasetPlan(questions, variants_of(questions, wording, tasks)))
            sources.append(wording.source)
    if not parts:
        raise SteelyardError("The choice-order task needs questions with options.")
    return parts, list(dict.fromkeys(sources))


def _departures(data: str, templates: Sequence[str]) -> list[str]:
    return [
        f"starter {what} (model-written)" if source == "starter" else f"{what} from {source}"
        for what, source in [("questions", data), *(("templates", name) for name in templates)]
        if source != "official"
    ]


def _provenance(
    model: generation.Description,
    data: str,
    split: str,
    protocol: ProtocolName,
    seed: int,
    options: Mapping[str, Any],
) -> Provenance:
    flags = {
        "model": model.model,
        "revision": model.commit,
        "endpoint": model.settings.get("endpoint"),
        "dtype": model.dtype,
        "device": model.device,
        "no_chat_template": model.chat_template is False,
        "data": data,
        "split": None if split == "test" else split,
        **options,
        "seed": seed,
        "protocol": protocol,
    }
    return Provenance(
        model=model.model,
        model_commit=model.commit,
        data=data,
        split=split,
        protocol=protocol,
        settings={**options, "chat_template": model.chat_template, **model.settings},
        seed=seed,
        dtype=model.dtype,
        device=model.device,
        command=command_line(["robustness", "run"], flags) if model.reloadable else None,
    )


FIRST_DRAW = 50
"""Towards a margin. Fewer questions could give a narrow interval by luck, and end the run."""

# Half the widest interval from one question: that of the lowest of 25 variants, all at one half.
_WIDEST = 0.5 * (1.96 + 3.09) / 2
_TOTALS = (
    *("questions", "requests", "distinct", "stored", "to_ask"),
    *("prompt_tokens", "max_new_tokens"),
)


@dataclass(frozen=True)
class Asking:
    plan: RunPlan
    """It comes with every question, and is left with those that were drawn."""
    backend: Backend
    folder: RunFolder
    limit: int | None
    margin: float | None
    progress: bool

    def outcomes(self) -> list[Outcomes]:
        """For each part of the plan."""
        pools = self.plan.parts
        self.plan.parts = [self._draw(pool, FIRST_DRAW if self.margin else None) for pool in pools]
        outcomes = [
            self._to_margin(index, pool, self.margin) if self.margin else self._ask(index)
            for index, pool in enumerate(pools)
        ]
        self.folder.write_plan(self.plan)
        return outcomes

    def estimate(self) -> Result:
        """Towards a margin, it counts on the worst case."""
        size = max(FIRST_DRAW, math.ceil((_WIDEST / self.margin) ** 2)) if self.margin else None
        store, datasets = self.folder.store(self.plan), {}
        for part in (self._draw(pool, size) for pool in self.plan.parts):
            found = asdict(estimate(part.requests(self.plan.decoding), self.backend, store))
            datasets[part.questions.dataset] = {"questions": len(part.questions.questions), **found}
        notes = list(self.plan.notes)
        if too_long := sum(own["too_long"] or 0 for own in datasets.values()):
            notes.append(f"{too_long:,} prompts are longer than the context and would be left out.")
        details = {
            "estimate": {name: sum(own[name] for own in datasets.values()) for name in _TOTALS},
            "datasets": datasets,
            "warnings": list(map(warn, notes)),
        }
        provenance = self.plan.provenance
        return Result(benchmark=BENCHMARK, scores={}, details=details, provenance=provenance)

    def _draw(self, pool: DatasetPlan, size: int | None) -> DatasetPlan:
        size = min(filter(None, (size, self.limit)), default=None)
        return replace(pool, questions=pool.questions.sample(size, self.plan.decoding.seed))

    def _ask(self, index: int) -> Outcomes:
        # Saved first, so that whatever arrives can be rescored even if the run is killed.
        self.folder.write_plan(self.plan)
        part = self.plan.parts[index]
        ask = partial(
            generate,
            model=self.backend,
            store=self.folder.store(self.plan),
            label=part.questions.design.title,
            progress=self.progress,
        )
        return self.plan.outcomes(part, ask)

    def _to_margin(self, index: int, pool: DatasetPlan, margin: float) -> Outcomes:
        """Each size follows from the responses so far, so a resumed run takes the same steps."""
        while True:
            part, outcomes = self.plan.parts[index], self._ask(index)
            reached = self._widest(part.responses(outcomes))
            if reached is None or reached <= margin:
                return outcomes
            size, title = len(part.questions.questions), part.questions.design.title
            status = f"{title}: {size:,} questions give a margin of {reached:.3f}, not {margin}"
            # An interval narrows with the root of the sample, but an early width is rough.
            larger = self._draw(pool, math.ceil(size * min(max((reached / margin) ** 2, 1.1), 3)))
            if len(larger.questions.questions) == size:
                self.plan.notes.append(f"{status}, and there are no more to draw.")
                return outcomes
            if self.progress:
                note(f"{status}. Drawing more.")
            self.plan.parts[index] = larger

    def _widest(self, responses: Responses) -> float | None:
        """Half the width of a dataset's widest interval. None if nothing was answered."""
        protocol = self.plan.provenance.protocol
        rates = rates_of(responses.questions, mark(responses, protocol), protocol)
        scores = rates.scores(self.plan.decoding.seed)
        return max((_half_width(scores[(n,)]) for n in HEADLINES if (n,) in scores), default=None)


def _half_width(score: Score) -> float:
    return 1.0 if score.low is None or score.high is None else (score.high - score.low) / 2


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
    provenance = _lm_eval_provenance(
        files, "official" if _is_whole(every) else str(path), protocol, seed
    )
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


def _lm_eval_provenance(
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
