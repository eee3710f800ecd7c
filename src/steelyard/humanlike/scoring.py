"""Turn the tallies of a model and of people into a Result. No model is needed.

The statistics are at the end. They take counts [..., codes], in which `Other` is the last code.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress, groupby
from typing import Any, get_args

import numpy as np
from scipy.special import rel_entr

from steelyard.core.errors import SteelyardError, count, quote, warn
from steelyard.core.hashing import digest
from steelyard.core.intervals import Floats, bootstrap_means, bootstrap_sum_of_means
from steelyard.core.result import Provenance, Score, ScoreRecord
from steelyard.humanlike.coding.inputs import OTHER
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
    OverallRecord,
    PublishedRates,
    answer_rate,
    keeps_other,
    model_effects,
)
from steelyard.humanlike.trials import CellName, Trial

MAX_CELLS = 20_000
MAX_CODES = 100
MAX_CONDITIONS = 12
USUAL_SAMPLES = 100
DRAWS = 500
OTHER_GAP = 0.25
"""The gap between the model's and people's shares of `Other` above which there is a warning."""

_DRAWN_COUNTS = 4_000_000  # bounds the time and memory of the redraws for a large table
_NAMED_CELLS = 8
_PO_TARGET = {"PO_Inducing": "1", "DO_Inducing": "0"}
"""The match code that means a PO target, if the prime was completed as its fragment induces."""

_Records = Mapping[str, ExperimentRecord]


def score_tallies(
    model: Tallies, data: StimulusSet, options: SimilarityOptions, provenance: Provenance
) -> HumanlikeScores:
    """Score a model against the people of `data`. Without people, the scores are its effects."""
    people, trials = data.people, {trial.cell: trial for trial in reversed(data.trials)}
    experiments = [
        _ExperimentScorer(list(cells), model, people, trials, options)
        for _, cells in groupby(_shared_cells(model, people), lambda cell: cell.experiment)
    ]
    records = {experiment.name: experiment.record() for experiment in experiments}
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


class _ExperimentScorer:
    """Both sides of one experiment, as counts [cells, codes] over the cells that they share."""

    def __init__(
        self,
        cells: list[CellName],
        model: Tallies,
        people: Tallies | None,
        trials: Mapping[CellName, Trial],
        options: SimilarityOptions,
    ) -> None:
        self.name, self.cells, self.people = cells[0].experiment, cells, people
        self.design, self.measure = EXPERIMENTS.get(self.name), model.measures[self.name]
        self.other, self.seed = options.other, options.seed
        self.trials = [trials.get(cell) for cell in cells]
        self.codes = [*_codes(self.name, model, people, filter(None, self.trials)), OTHER]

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
        # Effects and correlations are of one code's rate among the replies that are not `Other`.
        design, codes = self.design, self._effect_codes()
        rated = list(map(self.codes.index, codes or self.codes[:1] * len(self.cells)))
        model_rates, human_rates = (
            shares(counts[:, :-1])[np.arange(len(rated)), rated]
            for counts in (self.model, self.human)
        )
        summary: ExperimentSummary = {
            "title": design.name if design else "",
            "measure": self.measure,
            "rate": design.effect.measure if design and codes else f"code {self.codes[0]}",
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
        if self.people:
            if self.name not in self.people.respondents:
                summary["other_rate"]["human"] = _other_rate(self.human)
            summary["similarity"] = {t: self._mean(self.defined(t)) for t in get_args(Treatment)}
            summary["correlation"] = _stored(correlation(model_rates, human_rates, self.seed))
            scores = self._similarities(self.other)
            summary["baselines"] = self._baselines(self.people, np.isfinite(scores))
            for cell, rate, score in zip(cells, human_rates, scores, strict=True):
                cell["human_rate"], cell["similarity"] = _finite(rate), _finite(score)
        replies = int(self.model.sum()) if self.measure == "sampled" else None
        return {**summary, "codes": self.codes, "replies": replies, "cells": cells}

    def defined(self, treatment: Treatment) -> Floats:
        """Give the similarities of the cells that have one."""
        scores = self._similarities(treatment)
        return scores[np.isfinite(scores)]

    def _similarities(self, treatment: Treatment) -> Floats:
        return similarity(self.human, self.model, keep_other=keeps_other(treatment, self.measure))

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
        redraw = partial(redrawn, human, keep_other=keep, seed=self.seed)
        return floors(human, keep_other=keep) | {
            "ceiling": None if n_human is None else redraw(human, n_human, n_model),
            "exact_ceiling": None if n_human is None else redraw(human, n_human, None),
            "split_half": split_half(trials, cells, self.codes, keep_other=keep, seed=self.seed),
            "if_sampled": redraw(model, None, usual) if self.measure == "exact" else None,
        }


def _codes(
    name: str, model: Tallies, people: Tallies | None, trials: Iterable[Trial]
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
            treatment: _stored(_grand_mean([one.defined(treatment) for one in scorers], options))
            for treatment in get_args(Treatment)
        },
        "answered": answer_rate(records.values()),
        "baselines": {
            name: None if None in values else float(np.average(values, weights=weights))
            for name, values in columns.items()
        },
    }


def _grand_mean(by_experiment: Sequence[Floats], options: SimilarityOptions) -> Score | None:
    """Average the cells' similarities. Only upstream's protocol resamples whole experiments."""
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


def shares(counts: Floats) -> Floats:
    """Turn counts [..., codes] into proportions, which are NaN where there are no counts."""
    with np.errstate(invalid="ignore"):
        return counts / counts.sum(axis=-1, keepdims=True)


def similarity(first: Floats, second: Floats, *, keep_other: bool = True) -> Floats:
    """Compute one less the Jensen-Shannon distance in bits, or NaN where a side has no reply.

    SciPy's `jensenshannon` would take the root of a sum that rounding can leave below zero.
    """
    kept = slice(None) if keep_other else slice(-1)
    p, q = shares(first[..., kept]), shares(second[..., kept])
    middle = (p + q) / 2
    divergence = (rel_entr(p, middle) + rel_entr(q, middle)).sum(axis=-1) / (2 * np.log(2))
    return 1 - np.sqrt(divergence.clip(0, 1))


def floors(human: Floats, *, keep_other: bool) -> dict[str, float | None]:
    """Score three ways to answer without a model against people's counts [cells, codes]."""
    valid = np.arange(human.shape[1]) < human.shape[1] - 1
    most = (human == human[:, :-1].max(axis=1, keepdims=True)) & valid
    guesses = {
        "coin_flip": valid,
        "constant": shares(human if keep_other else human * valid).mean(axis=0),
        "majority": most & (most.cumsum(axis=1) == 1),
    }
    return {
        name: _defined_mean(similarity(human, guess.astype(np.float64), keep_other=keep_other))
        for name, guess in guesses.items()
    }


def redrawn(
    human: Floats,
    model: Floats,
    n_human: Floats | None,
    n_model: Floats | None,
    *,
    keep_other: bool,
    seed: int,
) -> float | None:
    """Average the score over redraws of `n` [cells] replies from each side's own proportions.

    A side whose `n` is None is kept as it is. With people's counts on both sides this is the
    ceiling: the score of a model whose distribution is that of the population.
    """
    rng = np.random.default_rng(seed)
    draws = int(np.clip(_DRAWN_COUNTS // human.size, 2, DRAWS))

    def drawn(counts: Floats, n: Floats | None) -> Floats:
        if n is None:
            return counts
        size = (draws, len(counts))
        return rng.multinomial(n.astype(np.int64), shares(counts), size).astype(np.float64)

    return _defined_mean(
        similarity(drawn(human, n_human), drawn(model, n_model), keep_other=keep_other)
    )


def split_half(
    trials: Sequence[tuple[int, Hashable, str]],
    cells: Sequence[Hashable],
    codes: Sequence[str],
    *,
    keep_other: bool,
    seed: int,
) -> float | None:
    """Average the score of a random half of the participants against the other half."""
    rows = {cell: row for row, cell in enumerate(cells)}
    kept = [
        (who, rows[cell] * len(codes) + codes.index(code))
        for who, cell, code in trials
        if cell in rows
    ]
    if not kept:
        return None
    people, places = np.array(kept).T
    rng, shape = np.random.default_rng(seed), (len(cells), len(codes))
    scores = []
    for _ in range(int(np.clip(2 * _DRAWN_COUNTS // len(kept), 2, DRAWS))):
        side = (rng.permutation(people.max() + 1) % 2)[people]
        halves = (np.bincount(places, half, shape[0] * shape[1]) for half in (side, 1 - side))
        first, second = (half.reshape(shape).astype(np.float64) for half in halves)
        scores.append(similarity(first, second, keep_other=keep_other))
    return _defined_mean(np.array(scores))


def _defined_mean(scores: Floats) -> float | None:
    defined = scores[np.isfinite(scores)]
    return float(defined.mean()) if len(defined) else None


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
