"""What a Result puts on the board, and what of it may be published."""

from collections.abc import Mapping
from typing import Any

from steelyard.core import hosting, redaction
from steelyard.core.board import Column, Measure, Metric
from steelyard.core.errors import count
from steelyard.core.intervals import items_hash
from steelyard.core.redaction import ANY, EXACT, ROUNDED, SCORE, WORDS, Shape
from steelyard.core.result import Result
from steelyard.humanlike.experiments import EXPERIMENTS
from steelyard.humanlike.scoring.estimates import OVERALL, beside, estimates

METRICS = (
    Metric(
        "similarity",
        "Humanlikeness",
        "How alike the model's replies and people's are, in percent. Higher is better. A model "
        "ranks above another only if it also leads when answered: among the replies that take the "
        "asked form. A coin flip is what guessing would score.",
        percent=True,
        digits=1,
    ),
)

_Record = Mapping[str, Any]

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


def column(name: str) -> Column:
    metric = METRICS[0].key
    if name == OVERALL:
        return Column(metric=metric, key=name, label="Overall", role="overall")
    label = EXPERIMENTS[name].column if name in EXPERIMENTS else name[:1].upper() + name[1:]
    return Column(metric=metric, key=name, label=label, task=label)


def measures(result: Result) -> list[Measure]:
    """None without people, since such a run has only effects."""
    if OVERALL not in result.scores:
        return []
    records = result.details.get("experiments", {})
    items = {
        name: items_hash([[cell["id"], cell["human"]] for cell in record["cells"]])
        for name, record in records.items()
        if "cells" in record
    }
    if items:
        items[OVERALL] = items_hash(list(items.values()))
    by_cell = estimates(result) if items else {}
    return [
        Measure(
            column=column(name),
            score=score,
            items=items.get(name),
            estimates=list(by_cell.get(name, {}).values()),
            beside=beside(result, name),
        )
        for name, score in result.scores.items()
    ]


def conditions(result: Result) -> str:
    """From what was scored, since a table of replies does not say what its run was asked for."""
    if stated := result.details.get("conditions"):
        return str(stated)
    source, settings = result.provenance, result.provenance.settings
    records = list(result.details.get("experiments", {}).values())
    sampled = [own for own in records if own["measure"] == "sampled"]
    replies = max((sum(cell["model"]) for own in sampled for cell in own["cells"]), default=0)
    temperature = settings.get("temperature", 1)
    return hosting.conditions(
        source.protocol,
        hosting.PUBLISHED if result.details["kind"] == "published" else source.data,
        None,
        None,
        count(sum(len(own["cells"]) for own in records), "cell") if records else None,
        "exact probabilities" if len(sampled) < len(records) else None,
        f"{count(round(replies), 'sample')} a cell" if sampled else None,
        None if temperature == 1 else f"temperature {temperature}",
        None if settings["other"] == "keep" else "Other dropped",
        None if settings["overall"] == "experiments" else "averaged over cells",
    )


def redact(result: Result) -> Result:
    records = {
        name: _unnamed(name, own) for name, own in result.details.get("experiments", {}).items()
    }
    named = result.details | {"experiments": records, "conditions": conditions(result)}
    whole = result.model_copy(update={"details": named})
    return redaction.redact(
        whole, dict.fromkeys(result.scores, _DIGITS), _DETAILS, _SETTINGS, _DIGITS
    )


def _unnamed(name: str, record: _Record) -> dict[str, Any]:
    """Conditions and codes are the table's own words, unless they are those of the design."""
    effect, design = record["effect"], EXPERIMENTS.get(name)
    if effect and not (design and effect["conditions"] == list(design.conditions)):
        numbered = [f"condition {n}" for n, _ in enumerate(effect["conditions"], 1)]
        effect = effect | {"conditions": numbered}
    rate = record["rate"] if design else "the first code"
    n_cells = len(record["cells"]) if "cells" in record else record["n_cells"]
    return {**record, "effect": effect, "rate": rate, "n_cells": n_cells}
