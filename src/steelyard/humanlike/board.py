"""Humanlikeness as a leaderboard: its offers, columns, redaction, imports and jobs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from steelyard import humanlike, models
from steelyard.core import hosting, redaction
from steelyard.core.board import (
    About,
    Column,
    Entry,
    Measure,
    Metric,
    Offer,
    Row,
    Verdict,
    Workplace,
)
from steelyard.core.downloads import DATA_VARIABLE
from steelyard.core.errors import DownloadError, SteelyardError, choose, count
from steelyard.core.hashing import digest
from steelyard.core.intervals import items_hash
from steelyard.core.redaction import ANY, EXACT, ROUNDED, SCORE, WORDS, Shape, public_name
from steelyard.core.result import Result
from steelyard.core.tables import SUFFIXES
from steelyard.humanlike.columns import FORMAT_COLUMN, REPLY_COLUMNS
from steelyard.humanlike.comparing import asking_of, estimates
from steelyard.humanlike.data import experiment_names, load_stimuli
from steelyard.humanlike.experiments import ALIASES, EXPERIMENTS
from steelyard.humanlike.open_data import STUDIES
from steelyard.humanlike.options import REPLIES, HumanlikeOffer
from steelyard.humanlike.replies import read_replies
from steelyard.humanlike.results import (
    ANSWERED,
    COIN_FLIP,
    MEAN_RATING,
    OVERALL,
    OVERALL_KEY,
    HumanlikeComparison,
    HumanlikeScores,
    as_kind,
    beside,
    has_ratings,
    is_results_file,
    upstream_result,
)
from steelyard.humanlike.transcribing import as_replies, is_export
from steelyard.humanlike.trials import experiment_order, text_of
from steelyard.humanlike.views import view
from steelyard.models.options import CPU_PARAMETERS, JSON_OPTIONS

JOB = "all experiments"
"""The one job of a submission, since the overall score and its interval need every experiment."""

_NAMES = "; ".join(f"{key}, {design.name}" for key, design in EXPERIMENTS.items())
ABOUT = About(
    question="Does the model use language as people do?",
    method=f"""\
HLB puts a model through ten psycholinguistic experiments, two each on sound, words, syntax, \
meaning and discourse. Every reply is reduced to a code, such as which pronoun it chose. For each \
stimulus, the model's distribution of codes is compared with people's: the similarity is 1 less \
their Jensen-Shannon distance. An experiment's score is the mean over its stimuli, and the overall \
score is the mean over the experiments. Intervals are 95% bootstrap intervals over the stimuli.

The experiments are {_NAMES}.

A score needs people's replies to the same stimuli, so this board has no generated data. On open \
human data it uses other studies' public data, which cover three of the ten experiments and one \
more on coherence. Each result credits those studies, and cannot be compared with published \
scores.""",
    submitting="""\
Name a model on the Hugging Face hub, and a revision. It must load without remote code.

For any other model, upload the folder of a run of `steelyard humanlike run`. The replies are \
coded and scored here and the row is marked self-reported. It is ranked only with rows of the same \
stimuli and settings.""",
    citation="""\
@article{duan2024hlb,
  title = {{HLB}: Benchmarking {LLMs}' Humanlikeness in Language Use},
  author = {Duan, Xufeng and Xiao, Bei and Tang, Xuemei and Cai, Zhenguang G.},
  journal = {arXiv preprint arXiv:2409.15890},
  year = {2024}
}""",
)

_CEILING, _UNIT = "Ceiling", "similarity to people from 0 to 1"
METRICS = (
    Metric(
        "similarity",
        "Humanlikeness",
        "How alike the model's replies and people's are. A model ranks above another only if it "
        "also leads when answered: among the replies that take the asked form. The coin flip is "
        "what guessing would score, and the ceiling what people's own distribution would.",
        digits=3,
        references=(COIN_FLIP, _CEILING),
        shares=(ANSWERED,),
    ),
)

# What may be published of a run on private stimuli.
_DIGITS = 3
_MEANS: dict[str, Shape] = {"similarity": {ANY: SCORE}, "baselines": {ANY: ROUNDED}}
_SIDE: dict[str, Shape] = {"rates": SCORE, "difference": SCORE}
_EXPERIMENT: dict[str, Shape] = {
    **_MEANS,
    **dict.fromkeys(("title", "measure", "rate"), WORDS),
    "n_cells": EXACT,
    "other_rate": {"model": ROUNDED, "human": ROUNDED},
    "correlation": SCORE,
    "effect": {
        "conditions": WORDS,
        "model": _SIDE,
        "human": _SIDE,
        "published": {"rates": EXACT, "source": WORDS},
    },
}
_DETAILS: dict[str, Shape] = {
    **dict.fromkeys(("kind", "conditions", "credit"), WORDS),
    "experiments": {ANY: _EXPERIMENT},
    "overall": {**_MEANS, "answered": ROUNDED},
}
_SETTINGS: dict[str, Shape] = {
    **dict.fromkeys(("measure", "other", "overall"), WORDS),
    **dict.fromkeys(("limit", "samples", "temperature", "max_tokens", "chat_template"), EXACT),
}


def _offered(offer: Offer) -> HumanlikeOffer:
    if offer.data in (hosting.GENERATED, "starter"):
        raise SteelyardError(
            f"Humanlikeness is scored against people, and nobody has answered {offer.data} "
            "stimuli. Offer open, official, or a folder with stimuli and people's replies."
        )
    known = STUDIES if offer.data == "open" else EXPERIMENTS
    names = experiment_names(offer.cells) or list(known)
    if not hosting.is_private(offer):  # the operator's folder may have experiments of its own
        names = [choose(f"experiment of the {offer.data} data", name, known) for name in names]
    names = sorted(set(names), key=experiment_order)
    return hosting.read_settings(
        HumanlikeOffer, offer, experiments=names, limit=offer.limit, protocol=offer.protocol
    )


def _columns(offer: Offer) -> list[Column]:
    return list(map(_column, [OVERALL, *(_offered(offer).experiments or ())]))


def _column(name: str) -> Column:
    metric = METRICS[0].key
    if name == OVERALL:
        return Column(metric=metric, key=name, label="Overall", role="overall", unit=_UNIT)
    return Column(metric=metric, key=name, label=name, task=name, unit=_UNIT)


def _measures(result: Result) -> list[Measure]:
    if OVERALL not in result.scores:  # a run without people has only effects
        return []
    items, by_cell = {}, {}
    if isinstance(result := as_kind(result), HumanlikeScores):
        for name, record in result.details["experiments"].items():
            cells = [[c["id"], c["human"], *c.get("scale", ())] for c in record["cells"]]
            items[name] = items_hash(cells)
        items[OVERALL], by_cell = items_hash(list(items.values())), estimates(result)
    return [
        Measure(
            column=_column(name),
            score=score,
            items=items.get(name),
            estimates=list(by_cell.get(name, {}).values()),
            beside=beside(result, name) | _ceiling(result.details, name),
        )
        for name, score in result.scores.items()
    ]


def _ceiling(details: Mapping[str, Any], name: str) -> dict[str, float]:
    record = details.get(OVERALL) if name == OVERALL else details.get("experiments", {}).get(name)
    ceiling = record["baselines"].get("ceiling") if record else None
    return {} if ceiling is None else {_CEILING: ceiling}


def _conditions(result: Result) -> str:
    """Describe what was scored, since a table of replies does not record its run's options."""
    if stated := result.details.get("conditions"):
        return str(stated)
    source, settings = result.provenance, result.provenance.settings
    records = list(result.details.get("experiments", {}).values())
    sampled = [one for one in records if one["measure"] == "sampled"]
    replies = max((sum(cell["model"]) for one in sampled for cell in one["cells"]), default=0)
    return hosting.conditions(
        source.protocol,
        hosting.PUBLISHED if result.details["kind"] == "published" else source.data,
        None,
        None,
        count(sum(len(one["cells"]) for one in records), "cell") if records else None,
        "exact probabilities" if len(sampled) < len(records) else None,
        f"{count(round(replies), 'sample')} a cell" if sampled else None,
        *_departures(result),
        "ordered rating scales" if any(map(has_ratings, records)) else None,
        None if settings["other"] == "keep" else "Other dropped",
        None if settings["overall"] == "experiments" else "averaged over cells",
    )


def _departures(result: Result) -> Iterator[str]:
    """Name what a run changed in the usual way of asking. A hash stands for each JSON option."""
    asked = asking_of(result)
    for name in ("temperature", "top_p", "reasoning_effort", "thinking"):
        if asked.get(name) not in (None, 1):
            yield f"{name.replace('_', ' ')} {asked[name]}"
    for name, title in JSON_OPTIONS.items():
        if asked.get(name):
            yield f"{title} {_hash_of(asked[name])}"


def _hash_of(option: object) -> str:
    return option if isinstance(option, str) else digest(option, 6)  # text is a hash already


def _withheld(result: Result) -> Result:
    """Put hashes in place of the JSON options, which may be confidential."""
    source = result.provenance
    asked = source.settings.get("run", source.settings)
    for name in filter(asked.get, JSON_OPTIONS):
        asked[name], source.command = _hash_of(asked[name]), None
    return result


def _redact(result: Result) -> Result:
    records = {
        name: _unnamed(name, one) for name, one in result.details.get("experiments", {}).items()
    }
    named = result.details | {"experiments": records, "conditions": _conditions(result)}
    whole = result.model_copy(update={"details": named})
    digits = dict.fromkeys(result.scores, _DIGITS)
    return as_kind(redaction.redact(whole, digits, _DETAILS, _SETTINGS, _DIGITS))


def _unnamed(name: str, record: Mapping[str, Any]) -> dict[str, Any]:
    """Hide the names of conditions and codes, which may be the private table's own words."""
    effect, design = record["effect"], EXPERIMENTS.get(name)
    if effect and not (design and effect["conditions"] == list(design.conditions)):
        numbered = [f"condition {n}" for n, _ in enumerate(effect["conditions"], 1)]
        effect = effect | {"conditions": numbered}
    rate = record["rate"] if design or record["rate"] == MEAN_RATING else "the first code"
    n_cells = len(record["cells"]) if "cells" in record else record["n_cells"]
    return {**record, "effect": effect, "rate": rate, "n_cells": n_cells}


def _ours(result: Result, file: Path) -> Iterator[Row]:
    if not isinstance(result, HumanlikeComparison) and OVERALL in result.scores:
        yield Row(public_name(result.provenance.model or file.stem), [_withheld(result)])


def _published(record: Mapping[str, Any], file: Path) -> Iterator[Row]:
    results = hosting.template_results(record)
    if OVERALL_KEY in results:
        source = hosting.template_provenance(record)
        flat = {key: _bare(value) for key, value in results.items()}
        result = upstream_result({"results": flat}, Path(file.name))  # its notes are shown
        result.provenance = source.model_copy(update={"settings": result.provenance.settings})
        yield Row(str(source.model), [result])


def _bare(value: Any) -> Any:
    """Unwrap a number. The leaderboard template puts it under its metric's name, unlike HLB."""
    return next(iter(value.values())) if isinstance(value, dict) and len(value) == 1 else value


def verify(entry: Entry, offer: Offer) -> Verdict:
    """Check that a submitted model loads, or that submitted replies can be scored."""
    options = _offered(offer)
    if entry.form == "responses":
        return Verdict([JOB], (), _scored(entry, offer).details["warnings"])
    problems = models.admission.naming_problems(entry, offer)
    problems = problems or models.admission.loading_problems(entry, offer, options.max_parameters)
    if not problems and not hosting.is_private(offer):
        with _needing_people():
            load_stimuli(offer.data, options.experiments, offer.protocol)
    return Verdict([JOB], problems)


def run(entry: Entry, cell: str, offer: Offer, workplace: Workplace) -> Result:
    """Run a submitted model through the offered experiments, or score submitted replies."""
    if entry.form == "responses":
        return _scored(entry, offer)
    data, human = _private(offer, workplace) if hosting.is_private(offer) else (offer.data, None)
    options = _offered(offer).replace(data=data, human=human, out=workplace.scratch / "run")
    model = models.admission.open_submitted(entry, offer, options.max_parameters)
    return humanlike.run(model, options=options, progress=False)


def _private(offer: Offer, workplace: Workplace) -> tuple[str, str | None]:
    """Find the operator's tables of stimuli and of people's replies, or else the official files."""
    folder = Path(hosting.private_folder(offer, workplace))
    stimuli, people = (_tables(folder, f"{name}.*") for name in ("stimuli", "human"))
    if not stimuli:
        return str(folder), None
    if len(stimuli) > 1 or len(people) != 1:
        raise SteelyardError(f"{folder} should hold one table named stimuli and one named human.")
    return str(stimuli[0]), str(people[0])


def _scored(entry: Entry, offer: Offer) -> Result:
    """Score uploaded replies, on the public data that they name or else on the offer's."""
    top = Path(hosting.source_of(entry))
    tables = _tables(top, f"**/{REPLIES}") or _tables(top, "**/*")
    if len(tables) != 1:
        raise SteelyardError(f"{top} should hold one table of replies, and has {len(tables)}.")
    if is_results_file(file := tables[0]):
        raise SteelyardError(f"{file} holds scores and no replies.")
    table = read_replies(file)
    rows = (as_replies(table, file)[0] if is_export(table) else table).rows
    usual = "official" if hosting.is_private(offer) else offer.data
    data = (text_of(rows[0], FORMAT_COLUMN) and text_of(rows[0], "Data")) or usual
    if data not in ("official", "open"):
        raise SteelyardError("These replies are to neither the official nor the open stimuli.")
    with _needing_people():
        result = humanlike.score(
            file,
            data=data,
            recode=any(text_of(row, *REPLY_COLUMNS) for row in rows),
            other=_offered(offer).other,
            protocol=offer.protocol,
        )
    if result.provenance.model == str(file):
        result.provenance.model = None
    return _withheld(result)


def _tables(folder: Path, pattern: str) -> list[Path]:
    def is_litter(path: Path) -> bool:
        return any(part.startswith((".", "~", "__")) for part in path.relative_to(folder).parts)

    tables = (path for path in folder.glob(pattern) if path.suffix.lower() in SUFFIXES)
    return sorted(path for path in tables if path.is_file() and not is_litter(path))


@contextmanager
def _needing_people() -> Iterator[None]:
    try:
        yield
    except DownloadError as error:
        raise DownloadError(
            "The machine that ran this lacks the human data that Humanlikeness is scored against. "
            f"Get it there with `steelyard data fetch` and set {DATA_VARIABLE}. A server's "
            "operator may offer a folder instead. "
            f"{str(error).partition(' Without a network')[0]}"
        ) from error


BOARD = hosting.AssembledBoard(
    name="humanlike",
    title="Humanlikeness",
    subject="model",
    task_aliases=ALIASES,
    about=ABOUT,
    metrics=METRICS,
    forms=("model", "responses"),
    default=Offer(
        data="open", limit=12, settings={"measure": "exact", "max_parameters": CPU_PARAMETERS}
    ),
    columns=_columns,
    measures=_measures,
    conditions=_conditions,
    redact=_redact,
    view=view,
    readers=hosting.Readers("humanlike", _ours, _published),
    jobs=__name__,
    guides="steelyard.humanlike.guide",
)
