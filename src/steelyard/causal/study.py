"""An experiment on one model: its filtered pairs for each purpose, and its measure."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from steelyard.causal.data import Inputs, Pair, Pairs, balanced, blamed_on
from steelyard.causal.engine.plan import PatchPlan, TokenPair, Tokens
from steelyard.causal.engine.runner import Runner
from steelyard.causal.examples import Example, Labeller, PairTokenizer, text_of
from steelyard.causal.featurizers import Intervention
from steelyard.causal.objectives import (
    InterchangeAccuracy,
    LogitDifference,
    Objective,
    SquaredError,
    generate_tokens,
)
from steelyard.causal.scoring import (
    LinearModel,
    ScoredPairs,
    best_index,
    selected_scores,
    summarise,
)
from steelyard.causal.sites import Site
from steelyard.causal.tasks.task import BUILT_IN_CHECKERS, Setting
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.intervals import Floats
from steelyard.core.result import Score
from steelyard.models.batching import default_modes
from steelyard.models.decoder import Model
from steelyard.models.layers import wide
from steelyard.models.loading import ModelSpec

_POOR_FIT = 0.3
"""Below this R², heads carry too little of the two signals for a low error to mean much."""


@dataclass(frozen=True)
class Split:
    pairs: Pairs
    """As read."""
    passed: Pairs
    """After the filter."""
    examples: Sequence[Example]
    """After balancing too."""

    def counts(self) -> dict[str, dict[str, int]]:
        used = [example.pair.set for example in self.examples]
        return {
            name: {"total": self.pairs.totals[name], "kept": kept, "used": used.count(name)}
            for name, kept in self.passed.counts.items()
        }


class Study:
    def __init__(self, runner: Runner, inputs: Inputs, sites: Collection[Site]) -> None:
        self.runner, self.model, self.inputs = runner, runner.model, inputs
        self.experiment, self.task, self.variable = inputs.experiment, inputs.task, inputs.variable
        self.warnings: list[str] = []
        self._sites, self._tokenizer = sites, PairTokenizer(runner.model, self.task)
        self.outputs: dict[Tokens, Tokens] = {}
        """What the unpatched model says to each prompt."""

    @cached_property
    def test(self) -> Split:
        return self._split(self.inputs.test)

    @cached_property
    def validation(self) -> Split | None:
        return None if self.inputs.validation is None else self._split(self.inputs.validation)

    @cached_property
    def train(self) -> Split:
        return (
            self.test if self.inputs.train is self.inputs.test else self._split(self.inputs.train)
        )

    @cached_property
    def labelled(self) -> list[Example]:
        """The training examples that have something to teach."""
        examples = self.train.examples
        as_mib = self.experiment.protocol == "upstream" and self.task.checker in BUILT_IN_CHECKERS
        if as_mib or self.task.rivals:
            return [example for example in examples if self.objective.for_training(example)[1]]
        sides = (side for e in examples for side in (e.pair.base, e.pair.source))
        asked = (side for side in sides if str(self.task.causal_model.run(side)["raw_output"]))
        self._ask(map(self._tokenizer.prompt, asked), "Running the training prompts")
        return Labeller(self.model, self.task, self.outputs).labelled(examples)

    @cached_property
    def objective(self) -> Objective:
        if self.linear_model is None:
            return InterchangeAccuracy(self.runner, self.task)
        return SquaredError(LogitDifference(self.runner, self.task), self.linear_model)

    @cached_property
    def linear_model(self) -> LinearModel | None:
        """The given one, or else the fit to a swap of the whole of every head under study."""
        given = self.experiment.coefficients
        if self.task.rivals is None or isinstance(given, LinearModel):
            return given  # type: ignore[return-value]
        if given is not None:
            return LinearModel.load(given, self.model_class)
        pairs = [example.pair for example in self.train.examples]
        pairs += {
            p.row: replace(p, set="same", source=p.base) for p in self._sound_bases()
        }.values()
        examples = self._examples(pairs)
        swap = {site: Intervention(site) for site in self._sites}
        difference = LogitDifference(self.runner, self.task)
        observed = difference.observe("Fitting the linear model", examples, [swap])[:, 0]
        labels = [
            self.task.causal_model.interchange(pair.base, pair.source, self.task.variables)
            for pair in pairs
        ]
        fitted = LinearModel.fit(labels, observed.tolist())
        if (fitted.score or 0) < _POOR_FIT:
            self.warn(
                f"The linear model explains little of what these heads do "
                f"(R² {fitted.score or 0:.2f}), so a low error does not show that they hold "
                "the variable."
            )
        return fitted

    @property
    def model_class(self) -> str:
        return type(self.model.module).__name__

    def width(self, site: Site) -> int:
        decoder = self.model.decoder
        if site.by_token:
            return decoder.d_model if site.head is None else decoder.d_head
        return decoder.d_model * len(self.test.examples[0].tokens.places[site.position].base)

    def generator(self, site: Site, purpose: str) -> torch.Generator:
        name = f"{self.experiment.seed}/{site}/{purpose}".encode()
        return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(name).digest()[:7]))

    def probe(self, site: Site) -> torch.Tensor:
        """A few vectors [rows, width] of the kind that the site's featurizer will be given."""
        x = torch.randn(4, self.width(site), generator=self.generator(site, "probe"))
        return x.to(self.model.decoder.device, wide(self.model.decoder.dtype))

    def balances(self, pairs: Pairs) -> bool:
        wanted = self.experiment.balance
        return pairs.split is not None if wanted is None else wanted

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(warn(message))

    def _sound_bases(self) -> Sequence[Pair]:
        pairs = self.train.pairs
        return self._passing(pairs, "base").pairs if self.experiment.filter else pairs.pairs

    def _split(self, pairs: Pairs) -> Split:
        for note in pairs.notes:
            self.warn(note)
        passed = pairs
        if self.experiment.filter:
            passed = self._passing(self._passing(pairs, "base"), "source")
            _require_sets(
                passed,
                f"{self.model.name} answers both the base and the source in none of them. Use more "
                "rows or another model, leave the set out with --sets, or score every pair with "
                "--no-filter",
            )
        used = passed
        if self.task.asked and self.balances(pairs):
            variables, seed = self.task.variables, self.experiment.seed
            used = balanced(passed, self.task.asked, self.variable, variables, seed)
            _require_sets(used, f"none that is left asks about {self.variable}. Use more rows")
        return Split(pairs, passed, self._examples(used.pairs))

    def _examples(self, pairs: Sequence[Pair]) -> list[Example]:
        positions = {site.position for site in self._sites}
        return self._tokenizer.examples(pairs, self.variable, positions)

    def _passing(self, pairs: Pairs, side: str) -> Pairs:
        """Those whose base or source the unpatched model answers, or has nothing to answer."""
        questions: dict[Pair, tuple[Tokens, str]] = {}
        for pair in pairs.pairs:
            with blamed_on(pair):
                setting: Setting = getattr(pair, side)
                answer: Any = self.task.causal_model.run(setting)["raw_output"]
                questions[pair] = self._tokenizer.prompt(setting), str(answer)
        asked = (prompt for prompt, answer in questions.values() if answer)
        self._ask(asked, f"Filtering the {side}s of {pairs.origin}")

        def passes(pair: Pair) -> bool:
            prompt, answer = questions[pair]
            if not answer:
                return True
            return self.task.checker(text_of(self.model, self.outputs[prompt]), answer)

        return pairs.only(passes)

    def _ask(self, prompts: Iterable[Tokens], description: str) -> None:
        # Sorted, so that prompts with a common beginning meet in one batch and share it.
        if new := sorted({*prompts} - {*self.outputs}):
            plan = PatchPlan([{}], self.model.decoder.n_layers, self.task.new_tokens)
            outputs = generate_tokens(self.runner, description, list(map(TokenPair, new)), plan)
            self.outputs |= {prompt: row[0] for prompt, row in zip(new, outputs, strict=True)}


@contextmanager
def opened(
    model: Model | ModelSpec,
    inputs: Inputs,
    sites: Sequence[Site],
    batch_size: int | None,
    progress: bool,
) -> Iterator[Study]:
    inputs.test  # noqa: B018 (a mistake in the data is reported before the weights are loaded)
    loaded = model.load() if isinstance(model, ModelSpec) else model
    with default_modes(loaded.decoder.device), Runner(loaded, batch_size, progress) as runner:
        yield Study(runner, inputs, sites)


def _require_sets(pairs: Pairs, reason: str) -> None:
    for name, count in pairs.counts.items():
        if count == 0:
            raise SteelyardError(
                f"In {pairs.origin}, the set {name} keeps 0 of its {pairs.totals[name]:,} pairs: "
                f"{reason}."
            )


Run = tuple[Intervention, ...]
"""What is patched at once."""


def measure(
    study: Study,
    runs: Sequence[Run],
    baselines: Mapping[str, Sequence[Run]],
    unseen: Sequence[Sequence[float]] = (),
) -> tuple[dict[str, Score], dict[str, Any]]:
    """A Result's scores and details. Each baseline has a run for each of `runs`.

    If the runs were trained on the scored pairs, `unseen` [runs, pairs] has their cross-validated
    scores, from which `selected` is then taken.
    """
    metric, items, seed = study.task.metric, _items(study.test), study.experiment.seed
    every = [*runs, *(run for others in baselines.values() for run in others)]
    scores, *others = np.hsplit(_scores(study, study.test, every), 1 + len(baselines))
    theirs = dict(zip(baselines, others, strict=True))
    layers = [run[0].site.layer if run[0].site.head is None else None for run in runs]
    fair = np.transpose(unseen) if unseen else scores
    candidates, selection = _select(study, every, items, [fair, *others])
    summary = summarise(items, scores, layers, metric, baselines=theirs, seed=seed)
    leading, by_pair = {}, {}
    if len(runs) == 1 and not unseen:  # with nothing to choose, the two are one score
        names = [name for name in summary.scores if "best" in name]
        leading = {name.replace("best", "selected"): summary.scores[name] for name in names}
        by_pair = {"selected": scores[:, 0].tolist()}
    elif candidates:
        first, *rest = candidates
        rivals = dict(zip(baselines, rest, strict=True))
        leading = selected_scores(items, first, metric, baselines=rivals, seed=seed)
        chosen = items.cross_selected(first, metric, seed) if first.shape[1] > 1 else 0
        by_pair = {"selected": first[np.arange(len(first)), chosen].tolist()}

    def figures(table: Floats, overall: Sequence[Score]) -> list[dict[str, Any]]:
        by_set = items.set_means(table).T.tolist()
        return [
            score.model_dump() | {"sets": dict(zip(study.test.pairs.totals, sets, strict=True))}
            for score, sets in zip(overall, by_set, strict=True)
        ]

    each, means = figures(scores, summary.sites), items.means(scores)
    crossed = unseen and figures(fair, summarise(items, fair, layers, metric, seed=seed).sites)
    baseline_means = {name: items.means(own) for name, own in theirs.items()}
    sites = [
        {
            "sites": [str(own.site) for own in run],
            "layer": layers[index],
            "position": run[0].site.position,
            **each[index],
            "features": sum(own.n_swapped(study.probe(own.site)) for own in run),
            "parameters": sum(own.n_parameters for own in run),
            **{name: float(own[index]) for name, own in baseline_means.items()},
        }
        for index, run in enumerate(runs)
    ]
    winners = [
        own[best_index(means[own], metric)]
        for own in ([i for i, at in enumerate(layers) if at == layer] for layer in set(layers))
    ]
    best = best_index(means, metric)
    return leading | summary.scores, {
        "variable": study.variable,
        "metric": metric,
        "model_class": study.model_class,
        "sets": study.test.counts(),
        "rows_outside_the_task": study.test.pairs.outside,
        "sites": sites,
        "best": best,
        "selection": selection,
        "unseen": crossed or None,
        "covers_every_layer": layers[0] is None or len(winners) == study.model.decoder.n_layers,
        "linear_model": study.linear_model and study.linear_model.model_dump(),
        "items": {
            "row": items.rows.tolist(),
            "set": items.sets.tolist(),
            **by_pair,
            "best": scores[:, best].tolist(),
            "average": scores[:, winners].mean(1).tolist(),
        },
    }


def _scores(study: Study, split: Split, runs: Sequence[Run]) -> Floats:
    branches = [{own.site: own for own in run} for run in runs]
    return study.objective.scores(f"Scoring {split.pairs.origin}", split.examples, branches)


def _items(split: Split) -> ScoredPairs:
    names, pairs = list(split.pairs.totals), [example.pair for example in split.examples]
    return ScoredPairs(
        np.array([p.row for p in pairs]), np.array([names.index(p.set) for p in pairs])
    )


def _select(
    study: Study, runs: Sequence[Run], items: ScoredPairs, tables: Sequence[Floats]
) -> tuple[list[Floats], dict[str, Any] | None]:
    """The columns that `selected` may come from, and how the method's site is chosen.

    The method and each baseline have a table [pairs, sites], and choose for themselves.
    """
    metric, n_sites = study.task.metric, tables[0].shape[1]
    if n_sites == 1:
        return list(tables), {"on": None, "sites": [0]}
    if study.validation is None:
        if not items.clusters.any():  # a single row has no other half
            return [], None
        chosen = items.cross_selected(tables[0], metric, study.experiment.seed)
        return list(tables), {"on": "other half", "sites": np.unique(chosen).tolist()}
    means = _items(study.validation).means(_scores(study, study.validation, runs))
    sites = [best_index(part, metric) for part in np.split(means, len(tables))]
    record = {"on": "validation", "sites": sites[:1], "sets": study.validation.counts()}
    columns = [table[:, [site]] for table, site in zip(tables, sites, strict=True)]
    return columns, record | {"scores": means[:n_sites].tolist()}
