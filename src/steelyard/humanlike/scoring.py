"""Turn the tallies of a model and of people into a Result. No model is needed."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress, groupby
from typing import Any, get_args

import numpy as np
from scipy.special import ndtri, stdtrit

from steelyard.core.errors import SteelyardError, count, quote, warn
from steelyard.core.hashing import digest
from steelyard.core.intervals import ALPHA, Floats, bootstrap_means, bootstrap_sum_of_means
from steelyard.core.result import Provenance, Score, ScoreRecord
from steelyard.humanlike.coding.inputs import OTHER
from steelyard.humanlike.data import StimulusSet
from steelyard.humanlike.experiments import EXPERIMENTS
from steelyard.humanlike.options import SimilarityOptions, Treatment
from steelyard.humanlike.replies import MATCH_CODES, Tallies
from steelyard.humanlike.results import (
    BENCHMARK,
    MEAN_RATING,
    OVERALL,
    CellCounts,
    ConditionEffect,
    ConditionRates,
    ExperimentRecord,
    ExperimentSummary,
    HumanlikeDetails,
    HumanlikeScores,
    OverallRecord,
    PublishedRates,
    answer_rate,
    keeps_other,
    model_effects,
)
from steelyard.humanlike.scales import (
    MAX_POINTS,
    SCALE_COLUMN,
    Scale,
    scale_in_use,
    scale_of_codes,
)
from steelyard.humanlike.similarity import floors, places, redrawn, shares, similarity, split_half
from steelyard.humanlike.trials import CellName, Trial

MAX_CELLS = 20_000
MAX_CODES = MAX_POINTS
MAX_CONDITIONS = 12
USUAL_SAMPLES = 100
OTHER_GAP = 0.25
"""The gap between the model's and people's shares of `Other` above which there is a warning."""

_NAMED_CELLS = 8
_PO_TARGET = {"PO_Inducing": "1", "DO_Inducing": "0"}
"""The match code that means a PO target, if the prime was completed as its fragment induces."""

_Records = Mapping[str, ExperimentRecord]


def score_tallies(
    model: Tallies, data: StimulusSet, options: SimilarityOptions, provenance: Provenance
) -> HumanlikeScores:
    """Score a model against the people of `data`. Without people, the scores are its effects."""
    people, trials = data.people, {trial.cell: trial for trial in reversed(data.trials)}
    notes, shared = [*data.notes, *model.notes], _shared_cells(model, people)
    scales = data.scales(options.protocol)
    experiments = []
    for _, group in groupby(shared, lambda cell: cell.experiment):
        listed = list(group)
        if options.protocol == "corrected" and listed[0].experiment not in EXPERIMENTS:
            unlisted = [cell for cell in listed if cell not in trials]
            scales |= _scales_in_tables(unlisted, model, people, notes)
        experiments.append(_ExperimentScorer(listed, model, people, trials, scales, options))
    records = {experiment.name: experiment.record() for experiment in experiments}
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


def _shared_cells(model: Tallies, people: Tallies | None) -> list[CellName]:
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
    return sorted(shared, key=CellName.order)


def _scales_in_tables(
    cells: Sequence[CellName], model: Tallies, people: Tallies | None, notes: list[str]
) -> dict[CellName, Scale]:
    """Find the rating scales of one experiment's cells, which no table of stimuli lists."""
    sides = [people, model] if people else [model]
    scales, guessed = {}, None
    for cell in cells:
        try:
            if stated := next(filter(None, (side.cells[cell].scale for side in sides)), ""):
                used = {code for side in sides for code in side.cells[cell].counts}
                scales[cell] = scale_of_codes(used, stated)
            else:
                if guessed is None:
                    guessed = scale_in_use(_used(cell.experiment, sides[0]))
                scales[cell] = guessed
        except SteelyardError as error:
            raise SteelyardError(f"{quote(cell.id)}: {error}.") from error
    if guessed:
        notes.append(
            f"The codes of {cells[0].experiment} are taken as ratings from {guessed[0]} to "
            f"{guessed[-1]}, as people used them. A column {SCALE_COLUMN!r} can say otherwise."
        )
    return scales


class _ExperimentScorer:
    """Both sides of one experiment, as counts [cells, codes] over the cells that they share."""

    def __init__(
        self,
        cells: list[CellName],
        model: Tallies,
        people: Tallies | None,
        trials: Mapping[CellName, Trial],
        scales: Mapping[CellName, Scale],
        options: SimilarityOptions,
    ) -> None:
        self.name, self.cells, self.people = cells[0].experiment, cells, people
        self.design, self.measure = EXPERIMENTS.get(self.name), model.measures[self.name]
        self.other, self.seed = options.other, options.seed
        self.trials = [trials.get(cell) for cell in cells]
        self.points = [scales.get(cell, ()) for cell in cells]
        listed = filter(None, self.trials)
        self.codes = [*_codes(self.name, model, people, listed, self.points), OTHER]
        self.scales = places(self.points, self.codes)

        def label(cell: CellName, field: str) -> str:
            trial = trials.get(cell)
            holders = people and people.cells[cell], trial and trial.stimulus, model.cells[cell]
            return next((text for one in holders if one and (text := getattr(one, field))), "")

        def counts(side: Tallies) -> Floats:
            rows = [[side.cells[cell].counts.get(code, 0) for code in self.codes] for cell in cells]
            return np.array(rows, dtype=np.float64)

        self.items = [label(cell, "item") or cell.number for cell in cells]
        self.conditions = _conditions(self.name, [label(cell, "condition") for cell in cells])
        self.model = counts(model)
        self.human = counts(people) if people else np.zeros_like(self.model)

    def record(self) -> ExperimentRecord:
        """Work out everything that is reported about the experiment."""
        design, codes = self.design, self._effect_codes()
        rated = codes or self.codes[:1] * len(self.cells)
        model_rates, human_rates = (self._rates(side, rated) for side in (self.model, self.human))
        rate = design.effect.measure if design and codes else f"code {self.codes[0]}"
        if any(self.scales):
            rate = MEAN_RATING if all(self.scales) else f"{MEAN_RATING}, or {rate}"
        summary: ExperimentSummary = {
            "title": design.name if design else "",
            "measure": self.measure,
            "rate": rate,
            "other_rate": {"model": _other_rate(self.model), "human": None},
            "effect": self._effect(model_rates, human_rates) if codes or not design else None,
        }
        cells = [
            CellCounts(
                id=cell.id,
                item=self.items[row],
                condition=self.conditions[row],
                model=self.model[row].tolist(),
                human=self.human[row].tolist() if self.people else None,
                model_rate=_finite(model_rates[row]),
            )
            for row, cell in enumerate(self.cells)
        ]
        for cell, points in zip(cells, self.points, strict=True):
            if points:
                cell["scale"] = list(points)
        if self.people:
            if self.name not in self.people.respondents:
                summary["other_rate"]["human"] = _other_rate(self.human)
            summary["similarity"] = {t: _stored(self._score(t)) for t in get_args(Treatment)}
            summary["correlation"] = _stored(correlation(model_rates, human_rates, self.seed))
            scores = self._similarities(self.other)
            summary["baselines"] = self._baselines(self.people, np.isfinite(scores))
            for cell, share, score in zip(cells, human_rates, scores, strict=True):
                cell["human_rate"], cell["similarity"] = _finite(share), _finite(score)
        replies = int(self.model.sum()) if self.measure == "sampled" else None
        return {**summary, "codes": self.codes, "replies": replies, "cells": cells}

    def defined(self, treatment: Treatment) -> Floats:
        """Give the similarities of the cells that have one."""
        scores = self._similarities(treatment)
        return scores[np.isfinite(scores)]

    def _score(self, treatment: Treatment) -> Score | None:
        if not len(scores := self.defined(treatment)):
            return None
        mean = bootstrap_sum_of_means([scores], self.seed)
        return widened(mean, [scores]) if any(self.scales) else mean

    def _similarities(self, treatment: Treatment) -> Floats:
        keep = keeps_other(treatment, self.measure)
        return similarity(self.human, self.model, keep_other=keep, scales=self.scales)

    def _rates(self, counts: Floats, rated: Sequence[str]) -> Floats:
        """Give what effects and correlations are of, for each cell.

        That is the rate of its `rated` code among the replies that are not `Other`, or on a rating
        scale the mean rating, from 0 at the first point to 1 at the last.
        """
        rates = shares(counts[:, :-1])[np.arange(len(rated)), list(map(self.codes.index, rated))]
        for row, scale in enumerate(self.scales):
            if scale:
                rates[row] = shares(counts[row, list(scale)]) @ np.linspace(0, 1, len(scale))
        return rates

    def _mean(self, values: Collection[float]) -> ScoreRecord | None:
        strata = [np.fromiter(values, np.float64)]
        return bootstrap_sum_of_means(strata, self.seed).record() if len(values) else None

    def _effect_codes(self) -> list[str] | None:
        """List the code that counts towards the design's effect in each cell, if all are known."""
        if (design := self.design) is None:
            return None
        if self.name == "E5" and MATCH_CODES[0] in self.codes:
            codes = [_PO_TARGET.get(condition) for condition in self.conditions]
        else:
            codes = [
                design.effect_code(t.stimulus) if t else design.effect.code for t in self.trials
            ]
        return None if None in codes else list(filter(None, codes))

    def _effect(self, model_rates: Floats, human_rates: Floats) -> ConditionEffect | None:
        conditions = sorted(set(self.conditions) - {""}, key=str.casefold)
        if not 2 <= len(conditions) <= MAX_CONDITIONS:
            return None
        published: PublishedRates | None = None
        if self.design and set(conditions) == set(self.design.conditions):
            conditions, expected = list(self.design.conditions), self.design.effect
            if expected.human:
                published = {"rates": list(expected.human), "source": expected.source}

        def side(rates: Floats) -> ConditionRates:
            groups = by_item(rates, self.items, self.conditions, conditions)
            change = effect_size(groups[0], groups[1], self.seed) if len(groups) == 2 else None
            means = [self._mean(group.values()) for group in groups]
            return {"rates": means, "difference": _stored(change)}

        model, human = side(model_rates), side(human_rates) if self.people else None
        return {"conditions": conditions, "model": model, "human": human, "published": published}

    def _baselines(self, people: Tallies, kept: Any) -> dict[str, float | None]:
        """Compute floors and ceilings over the cells with a score, which `kept` [cells] marks."""
        if not kept.any():
            return {}
        human, model, cells = self.human[kept], self.model[kept], list(compress(self.cells, kept))
        n_human = human.sum(axis=1) if people.measures[self.name] == "sampled" else None
        if self.name in people.respondents:
            n_human = np.full(len(human), float(people.respondents[self.name]))
        n_model = model.sum(axis=1) if self.measure == "sampled" else None
        usual = np.full(len(human), float(USUAL_SAMPLES))
        keep = keeps_other(self.other, self.measure)
        trials = people.by_participant.get(self.name, ())
        scales = list(compress(self.scales, kept))
        redraw = partial(redrawn, human, keep_other=keep, seed=self.seed, scales=scales)
        return floors(human, keep_other=keep, scales=scales) | {
            "ceiling": None if n_human is None else redraw(human, n_human, n_model),
            "exact_ceiling": None if n_human is None else redraw(human, n_human, None),
            "split_half": split_half(
                trials, cells, self.codes, keep_other=keep, seed=self.seed, scales=scales
            ),
            "if_sampled": redraw(model, None, usual) if self.measure == "exact" else None,
        }


def _codes(
    name: str,
    model: Tallies,
    people: Tallies | None,
    trials: Iterable[Trial],
    scales: Iterable[Scale],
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
    points = list(dict.fromkeys(code for scale in scales for code in scale))
    unknown = of_model - of_people - set(points)
    if people and not offered and len(of_people) > 1 and unknown:
        raise SteelyardError(
            f"{model.name} has the code {quote(min(unknown))} in {name}, where {people.name} has "
            f"only {quote(', '.join(sorted(of_people)), 200)}. Correct it, or list the options in "
            "a table of stimuli (--data)."
        )
    codes = list(dict.fromkeys([*offered, *points, *sorted(of_model | of_people)]))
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
    return ", ".join(quote(cell.id) for cell in sorted(side.cells, key=CellName.order)[:3])


def _overall(
    scorers: Sequence[_ExperimentScorer], records: _Records, options: SimilarityOptions, model: str
) -> OverallRecord:
    sizes = {one.name: size for one in scorers if (size := len(one.defined(options.other)))}
    if not sizes:
        raise SteelyardError(
            f"Nothing is left to score without Other: in every cell, all replies of {model} or of "
            "the people are coded Other. Score with --other keep, or look at the replies."
        )
    weights = list(sizes.values()) if options.averaged_over == "cells" else None
    each = [records[name]["baselines"] for name in sizes]
    columns: dict[str, Any] = {name: [found[name] for found in each] for name in each[0]}
    return {
        "similarity": {
            treatment: _stored(_grand_mean(scorers, treatment, options))
            for treatment in get_args(Treatment)
        },
        "answered": answer_rate(records.values()),
        "baselines": {
            name: None if None in values else float(np.average(values, weights=weights))
            for name, values in columns.items()
        },
    }


def _grand_mean(
    scorers: Sequence[_ExperimentScorer], treatment: Treatment, options: SimilarityOptions
) -> Score | None:
    """Average the cells' similarities. Only upstream's protocol resamples whole experiments."""
    if not (strata := [values for one in scorers if len(values := one.defined(treatment))]):
        return None
    by_cells, total = options.averaged_over == "cells", sum(map(len, strata))
    if options.protocol == "upstream":
        strata = [np.concatenate(strata) if by_cells else np.array([s.mean() for s in strata])]
    else:
        strata = [s * len(s) / total if by_cells else s / len(strata) for s in strata]
    mean = bootstrap_sum_of_means(strata, options.seed)
    return widened(mean, strata) if any(any(one.scales) for one in scorers) else mean


def widened(score: Score, strata: Sequence[Floats]) -> Score:
    """Widen a similarity's bootstrap interval as Student's is, or with few cells it is too narrow.

    Only scores with rating scales get this. The others keep the interval that HLB publishes.
    """
    if score.low is None or score.high is None:
        return score
    cells = sum(map(len, strata))
    freedom, value = cells - len(strata), score.value
    factor = stdtrit(freedom, ALPHA / 2) / ndtri(ALPHA / 2) * np.sqrt(cells / freedom)
    low, high = (value + factor * (bound - value) for bound in (score.low, score.high))
    return Score(value=value, low=max(low, 0), high=min(high, 1))


def _effect_scores(records: _Records, model: str) -> dict[str, Score]:
    if all(record["other_rate"]["model"] == 1 for record in records.values()):
        raise SteelyardError(
            f"Every reply of {model} is coded Other, so there is no effect to measure. "
            "It may be refusing or ignoring the task: look at the replies."
        )
    return {name: Score(**effect) for name, effect in model_effects(records).items()}


def _only_in(first: Tallies, second: Tallies) -> list[str]:
    return [cell.id for cell in sorted(first.cells.keys() - second.cells, key=CellName.order)]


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


def _stored(score: Score | None) -> ScoreRecord | None:
    return None if score is None else score.record()


def _finite(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def by_item(
    rates: Floats, items: Sequence[str], conditions: Sequence[str], wanted: Sequence[str]
) -> list[dict[str, float]]:
    """Average the cells' `rates` by item, for each of the `wanted` conditions."""
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for rate, item, condition in zip(rates, items, conditions, strict=True):
        if np.isfinite(rate):
            found[condition][item].append(rate)
    return [{item: sum(r) / len(r) for item, r in found[name].items()} for name in wanted]


def effect_size(first: dict[str, float], second: dict[str, float], seed: int) -> Score | None:
    """Subtract the conditions' mean rates. An item that is in both is resampled as a pair."""
    if not (first and second):
        return None
    strata = []
    for items in (first.keys() & second, first.keys() - second, second.keys() - first):
        parts = [first.get(i, 0) / len(first) - second.get(i, 0) / len(second) for i in items]
        if parts:
            strata.append(np.sort(parts) * len(parts))
    score = bootstrap_sum_of_means(strata, seed)
    return score if min(len(first), len(second)) > 1 else Score(value=score.value)


def correlation(first: Floats, second: Floats, seed: int) -> Score | None:
    """Compute Pearson's r over the cells that have both rates, or None if a side is constant."""
    both = np.isfinite(first) & np.isfinite(second)
    x, y = first[both], second[both]
    if len(x) < 3 or min(np.ptp(x), np.ptp(y)) < 1e-9:
        return None
    x, y = (x - x.mean()) / x.std(), (y - y.mean()) / y.std()
    return bootstrap_means(np.stack([x, y, x * x, y * y, x * y], axis=1), _pearson, seed=seed)[0]


def _pearson(means: Floats) -> Floats:
    x, y, xx, yy, xy = np.moveaxis(means, -1, 0)
    spread = (xx - x * x) * (yy - y * y)
    r = (xy - x * y) / np.sqrt(np.where(spread > 1e-12, spread, np.nan))
    return np.clip(r, -1, 1)[..., None]
