"""Turn the tallies of a model and of people into a Result. No model is needed."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import numpy as np

from steelyard.core.errors import SteelyardError, count, quote, warn
from steelyard.core.hashing import digest
from steelyard.core.intervals import Floats, bootstrap_sum_of_means
from steelyard.core.result import Provenance, Score
from steelyard.humanlike.coding.text import OTHER
from steelyard.humanlike.data import StimulusSet
from steelyard.humanlike.experiments import EXPERIMENTS
from steelyard.humanlike.options import SimilarityOptions, Treatment
from steelyard.humanlike.replies import MATCH_CODES, Tallies
from steelyard.humanlike.results import (
    BENCHMARK,
    OVERALL,
    CellCounts,
    ConditionEffect,
    ConditionRates,
    ExperimentRecord,
    ExperimentSummary,
    HumanlikeDetails,
    HumanlikeScores,
    MeasureKind,
    OverallRecord,
    PublishedRates,
    StoredScore,
    answer_rate,
    model_effects,
    stored,
)
from steelyard.humanlike.similarity import (
    by_item,
    correlation,
    effect_size,
    floors,
    redrawn,
    shares,
    similarity,
    split_half,
)
from steelyard.humanlike.trials import CellName, Trial

MAX_CELLS = 20_000
MAX_CODES = 100
MAX_CONDITIONS = 12
USUAL_SAMPLES = 100
OTHER_GAP = 0.25
"""The gap between the model's and people's shares of `Other` above which there is a warning."""

_NAMED_CELLS = 8
_PO_TARGET = {"PO_Inducing": "1", "DO_Inducing": "0"}
"""The match code that means a PO target, if the prime was completed as its fragment induces."""

_Records = Mapping[str, ExperimentRecord]


@dataclass(frozen=True)
class _SharedCells:
    """Both sides of one experiment, as arrays over the cells that they share."""

    name: str
    codes: tuple[str, ...]  # with `Other` last
    cells: list[CellName]
    items: list[str]
    conditions: list[str]
    measure: MeasureKind
    model: Floats  # [cells, codes]
    human: Floats | None  # [cells, codes]
    trials: Mapping[CellName, Trial]

    def keeps_other(self, treatment: Treatment) -> bool:
        # A next word that is no pronoun is not yet `Other`, so neither side can keep that code.
        return treatment == "keep" and self.measure != "next-word"


def score_tallies(
    model: Tallies, data: StimulusSet, options: SimilarityOptions, provenance: Provenance
) -> HumanlikeScores:
    """Score a model against the people of `data`. Without people, the scores are its effects."""
    people, experiments = data.people, _shared_cells(model, data.people, data.trials)
    records = {shared.name: _record(shared, people, options) for shared in experiments}
    notes = [*data.notes, *model.notes]
    details: HumanlikeDetails = {
        "kind": "scores",
        "experiments": records,
        "credit": data.credit,
        "warnings": [],
    }
    if people is None:
        scores = _effect_scores(records, model.name)
    else:
        details["overall"] = _overall(experiments, records, options, model.name)
        chosen = {OVERALL: details["overall"]["similarity"][options.other]} | {
            name: record["similarity"][options.other] for name, record in records.items()
        }
        scores = {name: Score(**score) for name, score in chosen.items() if score}
        cells = (cell for record in records.values() for cell in record["cells"])
        details["missing"] = {
            "model": _only_in(people, model),
            "human": _only_in(model, people),
            "all_other": [cell["id"] for cell in cells if cell["similarity"] is None],
        }
        notes += [*people.notes, *_missing_notes(details["missing"], model.name, people.name)]
    notes += _other_notes(records, model.name)
    details["warnings"] = [warn(note) for note in dict.fromkeys(notes)]
    provenance.data, provenance.data_hash = data.name, _data_hash(records, data)
    return HumanlikeScores(
        benchmark=BENCHMARK, scores=scores, details=details, provenance=provenance
    )


def _shared_cells(
    model: Tallies, people: Tallies | None, trials: Sequence[Trial]
) -> list[_SharedCells]:
    shared = model.cells.keys() & people.cells.keys() if people else model.cells.keys()
    for side in filter(None, (model, people)):
        for cell, error in side.uncodable.items():
            if cell in shared or not shared:
                raise error
    if people and not shared:
        raise SteelyardError(
            f"{model.name} and {people.name} have no cell in common. The first has "
            f"{_examples(model)}; the second has {_examples(people)}."
        )
    if len(shared) > MAX_CELLS:
        raise SteelyardError(f"{model.name} has more than the limit of {MAX_CELLS:,} cells.")
    by_experiment: dict[str, list[CellName]] = defaultdict(list)
    for cell in sorted(shared, key=lambda cell: cell.order):
        by_experiment[cell.experiment].append(cell)
    first_trials = {trial.cell: trial for trial in reversed(trials)}

    def label(cell: CellName, field: str) -> str:
        trial = first_trials.get(cell)
        holders = people and people.cells[cell], trial and trial.stimulus, model.cells[cell]
        return next((text for one in holders if one and (text := getattr(one, field))), "")

    def arrays(name: str, cells: list[CellName]) -> _SharedCells:
        asked = {cell: first_trials[cell] for cell in cells if cell in first_trials}
        codes = (*_codes(name, model, people, asked.values()), OTHER)

        def counts(side: Tallies) -> Floats:
            rows = [[side.cells[cell].counts.get(code, 0) for code in codes] for cell in cells]
            return np.array(rows, dtype=np.float64)

        return _SharedCells(
            name=name,
            codes=codes,
            cells=cells,
            items=[label(cell, "item") or cell.number for cell in cells],
            conditions=_conditions(name, [label(cell, "condition") for cell in cells]),
            measure=model.measures[name],
            model=counts(model),
            human=counts(people) if people else None,
            trials=asked,
        )

    return [arrays(name, cells) for name, cells in by_experiment.items()]


def _codes(
    name: str, model: Tallies, people: Tallies | None, trials: Collection[Trial]
) -> Sequence[str]:
    of_model, of_people = _used(name, model), _used(name, people) if people else set()
    if name == "E5" and (of_model | of_people) & set(MATCH_CODES):
        if (of_model | of_people) - set(MATCH_CODES):
            raise SteelyardError(
                "E5 is coded in two ways: by structure (PO, DO) and by whether the two completions "
                "match (1, 0). Code both sides alike, or give each trial's second row as n_E51."
            )
        return MATCH_CODES
    if name in EXPERIMENTS:
        return EXPERIMENTS[name].codes
    offered = list(dict.fromkeys(code for trial in trials for code in trial.codes))
    if people and not offered and len(of_people) > 1 and (unknown := of_model - of_people):
        raise SteelyardError(
            f"{model.name} has the code {quote(min(unknown))} in {name}, where {people.name} has "
            f"only {quote(', '.join(sorted(of_people)), 200)}. Correct it, or list the options in "
            "a table of stimuli (--data)."
        )
    codes = offered + sorted((of_model | of_people) - set(offered))
    if not 0 < len(codes) <= MAX_CODES:
        raise SteelyardError(f"{name} has {len(codes):,} codes. It needs 1 to {MAX_CODES}.")
    return codes


def _used(name: str, side: Tallies) -> set[str]:
    tallies = (tally for cell, tally in side.cells.items() if cell.experiment == name)
    return {code for tally in tallies for code in tally.counts} - {OTHER}


def _conditions(name: str, written: list[str]) -> list[str]:
    """Name conditions as the design does. Of two conditions, knowing one settles the other."""
    if name not in EXPERIMENTS:
        return written
    design = EXPERIMENTS[name]
    known = {text: design.condition(text) for text in set(written) - {""}}
    if len(known) == 2 and len(rest := set(design.conditions) - set(known.values())) == 1:
        known = {text: condition or min(rest) for text, condition in known.items()}
    return [known.get(text) or text for text in written]


def _examples(side: Tallies) -> str:
    first = sorted(side.cells, key=lambda cell: cell.order)[:3]
    return ", ".join(quote(cell.id) for cell in first) or "none"


def _record(
    shared: _SharedCells, people: Tallies | None, options: SimilarityOptions
) -> ExperimentRecord:
    """Work out everything that is reported about one experiment."""
    design, human, seed = EXPERIMENTS.get(shared.name), shared.human, options.seed
    # Effects and correlations are of one code's rate among the replies that are not `Other`.
    effect_codes = _effect_codes(shared)
    rated = list(map(shared.codes.index, effect_codes or [shared.codes[0]] * len(shared.cells)))
    model_rates = shares(shared.model[:, :-1])[np.arange(len(rated)), rated]
    human_rates = None if human is None else shares(human[:, :-1])[np.arange(len(rated)), rated]
    has_effect = effect_codes or design is None
    summary: ExperimentSummary = {
        "title": design.name if design else "",
        "measure": shared.measure,
        "rate": design.effect.measure if design and effect_codes else f"code {shared.codes[0]}",
        "other_rate": {"model": _other_rate(shared.model), "human": None},
        "effect": _effect(shared, model_rates, human_rates, seed) if has_effect else None,
    }
    cells = [
        CellCounts(
            id=cell.id,
            item=shared.items[row],
            condition=shared.conditions[row],
            model=shared.model[row].tolist(),
            human=None if human is None else human[row].tolist(),
            model_rate=_defined(model_rates[row]),
        )
        for row, cell in enumerate(shared.cells)
    ]
    if people is not None and human is not None and human_rates is not None:
        if shared.name not in people.respondents:
            summary["other_rate"]["human"] = _other_rate(human)
        summary["similarity"] = {
            treatment: stored(bootstrap_sum_of_means([values], seed)) if len(values) else None
            for treatment, values in _similarities(shared).items()
        }
        scores = similarity(human, shared.model, keep_other=shared.keeps_other(options.other))
        summary["correlation"] = _stored(correlation(model_rates, human_rates, seed))
        summary["baselines"] = _baselines(shared, human, people, np.isfinite(scores), options)
        for cell, rate, score in zip(cells, human_rates, scores, strict=True):
            cell["human_rate"], cell["similarity"] = _defined(rate), _defined(score)
    replies = int(shared.model.sum()) if shared.measure == "sampled" else None
    return {**summary, "codes": list(shared.codes), "replies": replies, "cells": cells}


def _similarities(shared: _SharedCells) -> dict[Treatment, Floats]:
    """Give the similarities of the cells that have one, under each treatment of `Other`."""
    assert shared.human is not None
    by_cell = {
        treatment: similarity(shared.human, shared.model, keep_other=shared.keeps_other(treatment))
        for treatment in get_args(Treatment)
    }
    return {treatment: values[np.isfinite(values)] for treatment, values in by_cell.items()}


def _effect_codes(shared: _SharedCells) -> list[str] | None:
    """List the code that counts towards the design's effect in each cell, if all are known."""
    if (design := EXPERIMENTS.get(shared.name)) is None:
        return None
    if shared.name == "E5" and shared.codes[:-1] == MATCH_CODES:
        codes = [_PO_TARGET.get(condition) for condition in shared.conditions]
    else:
        trials = map(shared.trials.get, shared.cells)
        codes = [design.effect_code(t.stimulus) if t else design.effect.code for t in trials]
    return None if None in codes else list(filter(None, codes))


def _effect(
    shared: _SharedCells, model_rates: Floats, human_rates: Floats | None, seed: int
) -> ConditionEffect | None:
    conditions = sorted(set(shared.conditions) - {""}, key=str.casefold)
    if not 2 <= len(conditions) <= MAX_CONDITIONS:
        return None
    published: PublishedRates | None = None
    design = EXPERIMENTS.get(shared.name)
    if design and set(conditions) == set(design.conditions):
        conditions = list(design.conditions)
        if design.effect.human:
            published = {"rates": list(design.effect.human), "source": design.effect.source}

    def side(rates: Floats) -> ConditionRates:
        groups = by_item(rates, shared.items, shared.conditions, conditions)
        means = [
            bootstrap_sum_of_means([np.array(list(group.values()))], seed) if group else None
            for group in groups
        ]
        change = effect_size(groups[0], groups[1], seed) if len(groups) == 2 else None
        return {"rates": list(map(_stored, means)), "difference": _stored(change)}

    return {
        "conditions": conditions,
        "model": side(model_rates),
        "human": None if human_rates is None else side(human_rates),
        "published": published,
    }


def _baselines(
    shared: _SharedCells, counts: Floats, people: Tallies, kept: Any, options: SimilarityOptions
) -> dict[str, float | None]:
    """Compute floors and ceilings over the cells that have a score, which `kept` [cells] marks."""
    if not kept.any():
        return {}
    keep_other, seed = shared.keeps_other(options.other), options.seed
    human, model = counts[kept], shared.model[kept]
    cells = [cell for cell, keep in zip(shared.cells, kept, strict=True) if keep]
    n_human = human.sum(axis=1) if people.measures[shared.name] == "sampled" else None
    if shared.name in people.respondents:
        n_human = np.full(len(human), float(people.respondents[shared.name]))
    n_model = model.sum(axis=1) if shared.measure == "sampled" else None
    usual = np.full(len(human), float(USUAL_SAMPLES))
    redraw = partial(redrawn, human, keep_other=keep_other, seed=seed)
    trials = people.trials.get(shared.name, ())
    return floors(human, keep_other=keep_other) | {
        "ceiling": None if n_human is None else redraw(human, n_human, n_model),
        "exact_ceiling": None if n_human is None else redraw(human, n_human, None),
        "split_half": split_half(trials, cells, shared.codes, keep_other=keep_other, seed=seed),
        "if_sampled": redraw(model, None, usual) if shared.measure == "exact" else None,
    }


def _overall(
    experiments: Sequence[_SharedCells], records: _Records, options: SimilarityOptions, model: str
) -> OverallRecord:
    by_name = {shared.name: _similarities(shared) for shared in experiments}
    sizes = {name: len(one[options.other]) for name, one in by_name.items()}
    if not (sizes := {name: size for name, size in sizes.items() if size}):
        raise SteelyardError(
            f"Nothing is left to score without Other: in every cell, all replies of {model} or of "
            "the people are coded Other. Score with --other keep, or look at the replies."
        )
    weights = list(sizes.values()) if options.averaged_over == "cells" else None
    each = [records[name]["baselines"] for name in sizes]
    columns: dict[str, Any] = {name: [found[name] for found in each] for name in each[0]}
    return {
        "similarity": {
            treatment: _stored(_grand_mean([one[treatment] for one in by_name.values()], options))
            for treatment in get_args(Treatment)
        },
        "answered": answer_rate(records.values()),
        "baselines": {
            name: None if None in values else float(np.average(values, weights=weights))
            for name, values in columns.items()
        },
    }


def _grand_mean(by_experiment: Sequence[Floats], options: SimilarityOptions) -> Score | None:
    """Average the cells' similarities. Upstream resamples what it averages, and we always cells."""
    if not (strata := [values for values in by_experiment if len(values)]):
        return None
    by_cells, total = options.averaged_over == "cells", sum(map(len, strata))
    if options.protocol == "upstream":
        strata = [np.concatenate(strata) if by_cells else np.array([s.mean() for s in strata])]
    else:
        strata = [s * len(s) / total if by_cells else s / len(strata) for s in strata]
    return bootstrap_sum_of_means(strata, options.seed)


def _effect_scores(records: _Records, model: str) -> dict[str, Score]:
    if all(record["other_rate"]["model"] == 1 for record in records.values()):
        raise SteelyardError(
            f"Every reply of {model} is coded Other, so there is no effect to measure. "
            "It may be refusing or ignoring the task: look at the replies."
        )
    return {name: Score(**effect) for name, effect in model_effects(records).items()}


def _only_in(first: Tallies, second: Tallies) -> list[str]:
    cells = sorted(first.cells.keys() - second.cells, key=lambda cell: cell.order)
    return [cell.id for cell in cells]


def _missing_notes(missing: Mapping[Any, list[str]], model: str, people: str) -> Iterator[str]:
    reasons = {
        "model": f"no reply in {model}",
        "human": f"no reply in {people}",
        "all_other": "only Other on one side",
    }
    for kind, ids in missing.items():
        if ids:
            rest = len(ids) - _NAMED_CELLS
            more = f" and {rest:,} more (see details.missing)" if rest > 0 else ""
            named = ", ".join(ids[:_NAMED_CELLS])
            yield f"Left out {count(len(ids), 'cell')} with {reasons[kind]}: {named}{more}."


def _other_notes(records: _Records, model: str) -> Iterator[str]:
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


def _data_hash(records: _Records, data: StimulusSet) -> str:
    """Hash people's counts in the cells that were used or, without people, the stimuli."""
    cells = [cell for record in records.values() for cell in record["cells"]]
    used: list[Any] = [[cell["id"], cell["human"]] for cell in cells]
    if data.people is None:
        ids = {cell["id"] for cell in cells}
        used += sorted(trial.digest for trial in data.trials if trial.cell.id in ids)
    return digest(used, 64)


def _other_rate(counts: Floats) -> float:
    return float(shares(counts)[:, -1].mean())


def _stored(score: Score | None) -> StoredScore | None:
    return None if score is None else stored(score)


def _defined(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
