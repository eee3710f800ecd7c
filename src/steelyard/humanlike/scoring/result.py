"""The Result of a model's tallies against people's."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from steelyard.core.errors import SteelyardError, choose, require_at_least, warn
from steelyard.core.intervals import Floats
from steelyard.core.result import ProtocolName, Provenance, Result, Score, choose_protocol
from steelyard.humanlike.scoring import resampling
from steelyard.humanlike.scoring.effects import dump
from steelyard.humanlike.scoring.estimates import answer_rate
from steelyard.humanlike.scoring.experiment import TREATMENTS, Scored, score_experiment
from steelyard.humanlike.scoring.pairing import pair
from steelyard.humanlike.sources.source import Source
from steelyard.humanlike.tallies import Tallies

BENCHMARK = "humanlike"
MEANS = ("experiments", "cells")
OTHER_GAP = 0.25
_NAMED_CELLS = 8


@dataclass(frozen=True)
class Rules:
    other: str
    overall: str
    protocol: ProtocolName
    seed: int

    @classmethod
    def of(cls, other: str, overall: str | None, protocol: str, seed: int) -> Self:
        require_at_least("seed", seed, 0)
        other, name = choose("treatment of Other", other, TREATMENTS), choose_protocol(protocol)
        # While upstream dropped `Other`, it also averaged over cells.
        usual = "cells" if (other, name) == ("drop", "upstream") else "experiments"
        return cls(other, choose("overall mean", overall or usual, MEANS), name, seed)

    @property
    def flags(self) -> dict[str, Any]:
        return {"other": self.other, "overall": self.overall}


def build_result(model: Tallies, source: Source, rules: Rules, provenance: Provenance) -> Result:
    people = source.people
    scored = {
        paired.name: score_experiment(paired, people, rules.other, rules.seed)
        for paired in pair(model, people, source.trials)
    }
    records = {name: one.record for name, one in scored.items()}
    details: dict[str, Any] = {"kind": "scores", "experiments": records, "credit": source.credit}
    notes = [*source.notes, *model.notes]
    if people is None:
        scores = _effect_scores(records, model.name)
    else:
        scores, details["overall"] = _similarity_scores(scored, rules, model.name)
        details["missing"] = _missing(model, people, records)
        notes += [*people.notes, *_missing_notes(details["missing"], model.name, people.name)]
    notes += _other_notes(records, model.name)
    details["warnings"] = [warn(note) for note in dict.fromkeys(notes)]
    provenance = provenance.model_copy(
        update={
            "data": source.name,
            "data_hash": _data_hash(records, source),
            "protocol": rules.protocol,
            "seed": rules.seed,
            "settings": provenance.settings | rules.flags,
        }
    )
    return Result(benchmark=BENCHMARK, scores=scores, details=details, provenance=provenance)


def overall(strata: Sequence[Floats], rules: Rules) -> Score:
    """Of the cells' values, given experiment by experiment."""
    if rules.protocol == "upstream":
        means = np.array([values.mean() for values in strata])
        units = means if rules.overall == "experiments" else np.concatenate(strata)
        return resampling.mean(units, rules.seed)
    if rules.overall == "experiments":
        return resampling.mean_of_means(strata, rules.seed)
    total = sum(map(len, strata))
    return resampling.sum_of_means([one * len(one) / total for one in strata], rules.seed)


def _similarity_scores(
    scored: Mapping[str, Scored], rules: Rules, model: str
) -> tuple[dict[str, Score], dict[str, Any]]:
    means = {}
    for name in TREATMENTS:
        strata = [values for one in scored.values() if len(values := one.similarities[name])]
        means[name] = overall(strata, rules) if strata else None
    if (chosen := means[rules.other]) is None:
        raise SteelyardError(
            f"Nothing is left to score without Other: in every cell, all replies of {model} or of "
            "the people are coded Other. Score with --other keep, or look at the replies."
        )
    kept = {name: one for name, one in scored.items() if len(one.similarities[rules.other])}
    scores = {name: Score(**one.record["similarity"][rules.other]) for name, one in kept.items()}
    sizes = [len(one.similarities[rules.other]) for one in kept.values()]
    weights = sizes if rules.overall == "cells" else None
    each = [one.record["baselines"] for one in kept.values()]
    columns = {name: [found[name] for found in each] for name in each[0]}
    return {"overall": chosen, **scores}, {
        "similarity": {name: dump(score) for name, score in means.items()},
        "answered": answer_rate([one.record for one in scored.values()]),
        "baselines": {
            name: None if None in values else float(np.average(values, weights=weights))
            for name, values in columns.items()
        },
    }


def _effect_scores(records: Mapping[str, Any], model: str) -> dict[str, Score]:
    if all(record["other_rate"]["model"] == 1 for record in records.values()):
        raise SteelyardError(
            f"Every reply of {model} is coded Other, so there is no effect to measure. "
            "It may be refusing or ignoring the task: look at the replies."
        )
    return {
        f"{name}/effect": Score(**difference)
        for name, record in records.items()
        if record["effect"] and (difference := record["effect"]["model"]["difference"])
    }


def _missing(model: Tallies, people: Tallies, records: Mapping[str, Any]) -> dict[str, list[str]]:
    def only(first: Tallies, second: Tallies) -> list[str]:
        cells = sorted(first.cells.keys() - second.cells, key=lambda cell: cell.order)
        return [cell.id for cell in cells]

    cells = (cell for record in records.values() for cell in record["cells"])
    undefined = [cell["id"] for cell in cells if cell["similarity"] is None]
    return {"model": only(people, model), "human": only(model, people), "all_other": undefined}


def _missing_notes(missing: Mapping[str, list[str]], model: str, people: str) -> Iterator[str]:
    reasons = {
        "model": f"no reply in {model}",
        "human": f"no reply in {people}",
        "all_other": "only Other on one side",
    }
    for kind, ids in missing.items():
        if ids:
            rest = len(ids) - _NAMED_CELLS
            more = f" and {rest:,} more (see details.missing)" if rest > 0 else ""
            count = "1 cell" if len(ids) == 1 else f"{len(ids):,} cells"
            yield f"Left out {count} with {reasons[kind]}: {', '.join(ids[:_NAMED_CELLS])}{more}."


def _other_notes(records: Mapping[str, Any], model: str) -> Iterator[str]:
    rates = {k: one["other_rate"] for k, one in records.items() if one["measure"] != "next-word"}
    if refused := [name for name, rate in rates.items() if rate["model"] == 1]:
        yield (
            f"Every reply of {model} in {', '.join(refused)} is coded Other. "
            "It may be refusing or ignoring the task: look at the replies."
        )
    apart = [
        f"{name} ({rate['model']:.0%}"
        + (")" if rate["human"] is None else f", people {rate['human']:.0%})")
        for name, rate in rates.items()
        if name not in refused and abs(rate["model"] - (rate["human"] or 0)) > OTHER_GAP
    ]
    if apart:
        yield (
            f"The model's share of Other stands out in {', '.join(apart)}. There the numbers say "
            "as much about following the task, or about the coder, as about language."
        )


def _data_hash(records: Mapping[str, Any], source: Source) -> str:
    """Of people's counts in the cells that were used, or without people, of the stimuli."""
    cells = [cell for record in records.values() for cell in record["cells"]]
    used: list[Any] = [[cell["id"], cell["human"]] for cell in cells]
    if source.people is None:
        ids = {cell["id"] for cell in cells}
        used += sorted(trial.digest for trial in source.trials if trial.cell.id in ids)
    return hashlib.sha256(json.dumps(used).encode()).hexdigest()
