"""Asking a model every variant of the questions, and scoring what it says."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from steelyard.core.errors import SteelyardError, require_at_least
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.options import command_line
from steelyard.core.progress import note
from steelyard.core.result import ProtocolName, Provenance, Result, choose_protocol
from steelyard.models import generation
from steelyard.models.generation.backend import ModelLike
from steelyard.models.generation.running import confirm_server, room_for_thinking
from steelyard.models.generation.store import RunStores
from steelyard.robustness.asking import Asking
from steelyard.robustness.benchmark import (
    MAX_NEW_TOKENS,
    OFFICIAL,
    TEMPERATURE,
    Names,
    choose_datasets,
    choose_tasks,
    split_names,
)
from steelyard.robustness.data.loading import Data, load_data
from steelyard.robustness.data.templates import load_templates
from steelyard.robustness.plans import Decoding, Outcomes, Part, Plan
from steelyard.robustness.run_folder import RunFolder
from steelyard.robustness.variants import variants_of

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
    plan = Plan(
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
) -> tuple[list[Part], list[str]]:
    """Every question of each dataset that has one of the tasks, and the templates' sources."""
    near = as_path(data.source) if is_folder(as_path(data.source)) else None
    parts, sources = [], []
    for questions in data.sets:
        if set(tasks) & set(questions.design.tasks):
            is_scores = questions.dataset in OFFICIAL and data.source != "starter"
            source = templates or ("official" if is_scores else "starter")
            wording = load_templates(questions.dataset, source, near)
            parts.append(Part(questions, variants_of(questions, wording, tasks)))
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
