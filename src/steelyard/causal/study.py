"""Runs an experiment on one model: filters its pairs, scores interventions and selects a site."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, Self, TypeVar, cast

import numpy as np
import torch

from steelyard.causal.data import CausalPair, CausalPairs, ExperimentData, balanced, naming_row
from steelyard.causal.engine import PatchPair, PatchPlan, PatchRunner, Tokens
from steelyard.causal.featurizers import Intervention, Subspace, check_intervention
from steelyard.causal.objectives import (
    Example,
    InterchangeAccuracy,
    Labeller,
    LogitDifference,
    Objective,
    PairTokenizer,
    SquaredError,
    generate_tokens,
    text_of,
)
from steelyard.causal.results import (
    BASELINES,
    CellDetails,
    PairScores,
    PatchedRun,
    SetCounts,
    SiteScore,
    SiteSelection,
)
from steelyard.causal.scoring import LinearModel, MethodFigures, ScoredPairs, best_index, packed
from steelyard.causal.sites import Site, layer_of, runs_of
from steelyard.causal.tasks.task import BUILT_IN_CHECKERS
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.executor import Executor
from steelyard.core.files import existing
from steelyard.core.intervals import Floats
from steelyard.core.result import Score
from steelyard.core.units import Unit, run_unit
from steelyard.models.decoder import Model
from steelyard.models.hooked import HookedModel
from steelyard.models.identity import Pinned, pin
from steelyard.models.layers import wide
from steelyard.models.loading import ModelSpec

T = TypeVar("T")

JointPatch = tuple[Intervention, ...]
"""The interventions of one patched run."""

_POOR_FIT = 0.3
"""Below this R², heads carry too little of the two signals for a low error to mean much."""


@dataclass(frozen=True)
class FilteredPairs:
    """Holds a split's pairs as they were read, after the filter, and balanced and tokenized."""

    pairs: CausalPairs
    passed: CausalPairs
    examples: Sequence[Example]

    @property
    def scored(self) -> ScoredPairs:
        """Give the row and the set of each example."""
        names, pairs = list(self.pairs.totals), [example.pair for example in self.examples]
        rows, sets = [pair.row for pair in pairs], [names.index(pair.set) for pair in pairs]
        return ScoredPairs(np.array(rows), np.array(sets))

    def counts(self) -> dict[str, SetCounts]:
        """Count each set's pairs at those three stages."""
        used = [example.pair.set for example in self.examples]
        return {
            name: {"total": self.pairs.totals[name], "kept": kept, "used": used.count(name)}
            for name, kept in self.passed.counts.items()
        }


class Study:
    """Joins a loaded model with an experiment's data. Each part is computed when first used."""

    def __init__(self, runner: PatchRunner, inputs: ExperimentData, sites: Sequence[Site]) -> None:
        self.runner, self.model, self.inputs = runner, runner.model, inputs
        self.experiment, self.task, self.variable = inputs.experiment, inputs.task, inputs.variable
        self.warnings: list[str] = []
        self.sites, self._tokenizer = sites, PairTokenizer(runner.model, self.task)
        self.outputs: dict[Tokens, Tokens] = {}
        """What the unpatched model says to each prompt."""

    @cached_property
    def test(self) -> FilteredPairs:
        return self._split(self.inputs.test)

    @cached_property
    def validation(self) -> FilteredPairs | None:
        """Filter the pairs on which a site is chosen, if there are any."""
        return None if self.inputs.validation is None else self._split(self.inputs.validation)

    @cached_property
    def train(self) -> FilteredPairs:
        pairs = self.inputs.train
        return self.test if pairs is self.inputs.test else self._split(pairs)

    @cached_property
    def labelled(self) -> list[Example]:
        """List the training examples that have something to teach, with their target tokens."""
        examples = self.train.examples
        as_mib = self.experiment.protocol == "upstream" and self.task.checker in BUILT_IN_CHECKERS
        if as_mib or self.task.rivals:
            return [example for example in examples if self.objective.for_training(example)[1]]
        sides = (side for e in examples for side in (e.pair.base, e.pair.source))
        asked = (side for side in sides if str(self.task.causal_model.run(side)["raw_output"]))
        self._run_unpatched(map(self._tokenizer.prompt, asked), "Running the training prompts")
        return Labeller(self.model, self.task, self.outputs).labelled(examples)

    @cached_property
    def objective(self) -> Objective:
        if self.linear_model is None:
            return InterchangeAccuracy(self.runner, self.task)
        return SquaredError(LogitDifference(self.runner, self.task), self.linear_model)

    @cached_property
    def linear_model(self) -> LinearModel | None:
        """Read IOI's linear model, or else fit it to a swap of the whole of every site."""
        given: Any = self.experiment.coefficients
        if self.task.rivals is None or isinstance(given, LinearModel):
            return given
        if given is not None:
            return LinearModel.load(given, self.model_class)
        pairs = [example.pair for example in self.train.examples]
        bases = self.train.pairs
        bases = self._passing(bases, "base") if self.experiment.filter else bases
        pairs += {p.row: replace(p, set="same", source=p.base) for p in bases.pairs}.values()
        examples = self._examples(pairs)
        swap = {site: Intervention(site) for site in self.sites}
        difference = LogitDifference(self.runner, self.task)
        observed = difference.observe("Fitting the linear model", examples, [swap])[:, 0]
        labels = [
            self.task.causal_model.interchange(pair.base, pair.source, self.task.variables)
            for pair in pairs
        ]
        fitted = LinearModel.fit(labels, observed.tolist())
        if (fitted.score or 0) < _POOR_FIT:
            self.warn(
                "The linear model explains little of what these sites do "
                f"(R² {fitted.score or 0:.2f}), so a low error does not show that they hold "
                "the variable."
            )
        return fitted

    @property
    def model_class(self) -> str:
        """Name the model's transformers class, by which MIB's files know it."""
        return type(self.model.module).__name__

    def width(self, site: Site) -> int:
        """Give the length of the vectors that the site's featurizer takes."""
        d_model = self.model.network.d_model
        if site.by_token:
            return d_model if site.head is None else self.model.decoder.d_head
        return d_model * len(self.test.examples[0].tokens.places[site.position].base)

    def generator(self, site: Site, purpose: str) -> torch.Generator:
        """Seed a generator by the site, so that no site's draws depend on the others."""
        name = f"{self.experiment.seed}/{site}/{purpose}".encode()
        return torch.Generator().manual_seed(int.from_bytes(hashlib.sha256(name).digest()[:7]))

    def probe(self, site: Site) -> torch.Tensor:
        """Make a few vectors [rows, width] of the kind that the site's featurizer will be given."""
        x = torch.randn(4, self.width(site), generator=self.generator(site, "probe"))
        return x.to(self.model.network.device, wide(self.model.network.dtype))

    def balances(self, pairs: CausalPairs) -> bool:
        """Say whether these pairs are to be balanced."""
        wanted = self.experiment.balance
        return pairs.split is not None if wanted is None else wanted

    def warn(self, message: str) -> None:
        """Give a warning once, and keep it for the Result."""
        if message not in self.warnings:
            self.warnings.append(warn(message))

    def compare(
        self,
        interventions: Sequence[Intervention],
        method: str,
        *,
        baselines: bool = True,
        unseen: Sequence[Sequence[float]] = (),
    ) -> tuple[dict[str, Score], CellDetails]:
        """Check the interventions, and `measure` them beside their baselines."""
        by_site = {item.site: item for item in interventions}
        runs = [tuple(by_site[site] for site in run) for run in runs_of(by_site)]
        for item in interventions:
            check_intervention(item, self.probe(item.site))
        others = {}
        if baselines:
            others["control"] = [tuple(map(self._control, run)) for run in runs]
            others["full_vector"] = [tuple(map(Intervention, run)) for run in runs_of(by_site)]
        return self.measure(runs, method, others, unseen)

    def measure(
        self,
        runs: Sequence[JointPatch],
        method: str,
        baselines: Mapping[str, Sequence[JointPatch]] = {},
        unseen: Sequence[Sequence[float]] = (),
    ) -> tuple[dict[str, Score], CellDetails]:
        """Score the runs on the test pairs, and return a Result's scores and details.

        Each baseline has a run for each of `runs`. If those were trained on the scored pairs,
        `unseen` [runs, pairs] has their cross-validated scores, from which `selected` is taken.
        """
        metric, scored, seed = self.task.metric, self.test.scored, self.experiment.seed
        every = [*runs, *(run for others in baselines.values() for run in others)]
        scores, *others = np.hsplit(self._scores(self.test, every), 1 + len(baselines))
        layers = [layer_of([item.site for item in run]) for run in runs]
        held_out = np.transpose(unseen) if unseen else scores
        candidates, selection = self._select(every, [held_out, *others])
        figures_of = partial(MethodFigures.of, scored, layers=layers, metric=metric, seed=seed)
        own = figures_of(scores, candidates[0], held_out if unseen else None)
        rivals = dict(zip(baselines, map(figures_of, others, candidates[1:]), strict=True))

        def with_sets(table: Floats, overall: Sequence[Score]) -> list[SiteScore]:
            names, by_set = self.test.pairs.totals, scored.set_means(table).T.tolist()
            return [
                {**score.record(), "sets": dict(zip(names, means, strict=True))}
                for score, means in zip(overall, by_set, strict=True)
            ]

        figures = with_sets(scores, own.sites)
        sites: list[PatchedRun] = [
            {
                "sites": [str(item.site) for item in run],
                "layer": layer,
                "position": "+".join(dict.fromkeys(item.site.position for item in run)),
                "value": figure["value"],
                "low": figure["low"],
                "high": figure["high"],
                "sets": figure["sets"],
                "features": sum(item.n_swapped(self.probe(item.site)) for item in run),
                "parameters": sum(item.n_parameters for item in run),
            }
            for run, layer, figure in zip(runs, layers, figures, strict=True)
        ]
        for baseline in BASELINES:
            if baseline in rivals:
                for site, score in zip(sites, rivals[baseline].sites, strict=True):
                    site[baseline] = score.value
        by_pair = {
            "row": scored.rows.tolist(),
            "set": scored.sets.tolist(),
            **{name: values.tolist() for name, values in own.pairs.items()},
            "pair": [example.digest for example in self.test.examples],
        }
        n_layers = self.model.network.n_layers
        return own.beside(rivals), CellDetails(
            method=method,
            variable=self.variable,
            metric=metric,
            model_class=self.model_class,
            sets=self.test.counts(),
            rows_outside_the_task=self.test.pairs.outside,
            sites=sites,
            best=best_index(scored.means(scores), metric),
            selection=selection,
            unseen=with_sets(held_out, own.unseen) if own.unseen else None,
            covers_every_layer=layers[0] is None or len(set(layers)) == n_layers,
            linear_model=self.linear_model.record() if self.linear_model else None,
            items=cast(PairScores, by_pair),
            items_by_site=[packed(column, metric) for column in held_out.T],
            warnings=self.warnings,
        )

    def _control(self, intervention: Intervention) -> Intervention:
        site, width = intervention.site, self.width(intervention.site)
        n_features = min(width, intervention.n_swapped(self.probe(site)))
        if n_features in (0, width):
            return Intervention(site, indices=None if n_features else [])
        subspace = Subspace.random(width, n_features, self.generator(site, "control"))
        return Intervention(site, subspace)

    def _scores(self, split: FilteredPairs, runs: Sequence[JointPatch]) -> Floats:
        branches = [{item.site: item for item in run} for run in runs]
        return self.objective.scores(f"Scoring {split.pairs.origin}", split.examples, branches)

    def _select(
        self, runs: Sequence[JointPatch], tables: list[Floats]
    ) -> tuple[Sequence[Floats | None], SiteSelection | None]:
        """Find the columns that `selected` may come from, and record how its site is chosen.

        The method and each baseline have a table [pairs, sites], and choose their sites apart.
        """
        metric, scored, n_sites = self.task.metric, self.test.scored, tables[0].shape[1]
        if n_sites == 1:
            return tables, {"on": None, "sites": [0]}
        if self.validation is None:
            if not scored.clusters.any():  # a single row has no other half
                return [None] * len(tables), None
            chosen = scored.cross_selected(tables[0], metric, self.experiment.seed)
            return tables, {"on": "other half", "sites": np.unique(chosen).tolist()}
        means = self.validation.scored.means(self._scores(self.validation, runs))
        sites = [best_index(part, metric) for part in np.split(means, len(tables))]
        columns = [table[:, [site]] for table, site in zip(tables, sites, strict=True)]
        sets, scores = self.validation.counts(), means[:n_sites].tolist()
        return columns, {"on": "validation", "sites": sites[:1], "sets": sets, "scores": scores}

    def _split(self, pairs: CausalPairs) -> FilteredPairs:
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
        return FilteredPairs(pairs, passed, self._examples(used.pairs))

    def _examples(self, pairs: Sequence[CausalPair]) -> list[Example]:
        return self._tokenizer.examples(pairs, self.variable, self.sites)

    def _passing(self, pairs: CausalPairs, side: str) -> CausalPairs:
        """Keep the pairs whose base or source the model answers correctly, or that ask nothing."""
        questions: dict[CausalPair, tuple[Tokens, str]] = {}
        for pair in pairs.pairs:
            with naming_row(pair):
                setting = getattr(pair, side)
                answer = self.task.causal_model.run(setting)["raw_output"]
                questions[pair] = self._tokenizer.prompt(setting), str(answer)
        asked = (prompt for prompt, answer in questions.values() if answer)
        self._run_unpatched(asked, f"Filtering the {side}s of {pairs.origin}")

        def passes(pair: CausalPair) -> bool:
            prompt, answer = questions[pair]
            if not answer:
                return True
            return self.task.checker(text_of(self.model, self.outputs[prompt]), answer)

        return pairs.only(passes)

    def _run_unpatched(self, prompts: Iterable[Tokens], description: str) -> None:
        # Sorted, so that prompts with a common beginning meet in one batch and share it.
        if new := sorted({*prompts} - {*self.outputs}):
            plan = PatchPlan([{}], self.model.network.n_layers, self.task.new_tokens)
            outputs = generate_tokens(self.runner, description, list(map(PatchPair, new)), plan)
            self.outputs |= {prompt: row[0] for prompt, row in zip(new, outputs, strict=True)}


@dataclass(frozen=True)
class StudySetup:
    """Holds all that is needed to open a `Study`, in this process or on a worker."""

    model: Model | ModelSpec
    inputs: ExperimentData
    sites: Sequence[Site]
    batch_size: int | None = None
    progress: bool = True
    pinned: Pinned | None = None
    """Set by `for_workers`, so that every unit loads the same weights."""

    @contextmanager
    def open(self) -> Iterator[Study]:
        """Load the model. The study's checkpoints last until the block ends."""
        _ = self.inputs.test  # a mistake in the data is reported before the weights are loaded
        model = self.model if isinstance(self.model, Model) else (self.pinned or self.model).load()
        check_reachable(model, self.sites)
        with PatchRunner(model, self.batch_size, self.progress) as runner:
            study = Study(runner, self.inputs, self.sites)
            if self.pinned:
                study.outputs = _worker_outputs(self.pinned.key, self.inputs.task.new_tokens)
            yield study

    def for_workers(self) -> Self:
        """Pin the model's version, for work that an executor will run."""
        if isinstance(self.model, Model):
            raise SteelyardError("An executor loads the model itself, so give it a ModelSpec.")
        return replace(self, pinned=self.pinned or pin(self.model))

    def unit(
        self,
        name: str,
        key: dict[str, Any] | None,
        work: Callable[[Study], object],
        reads: Sequence[str] = (),
    ) -> Unit:
        """Wrap some work on the study for `run_units`, after `for_workers`."""
        assert self.pinned is not None
        data = self.inputs.key()  # the rows are read here, and travel with the unit
        key = key and key | data | {"model": self.pinned.key}
        reads = [*self.pinned.spec.folders, *existing(self.inputs.experiment.coefficients), *reads]
        return Unit(name, key, partial(self.run, work), reads=reads, device=self.pinned.device)

    def run(self, work: Callable[[Study], T], executor: Executor | None = None) -> T:
        """Do some work on the study, in this process or through the executor."""
        if executor is not None:
            return run_unit(self.for_workers().unit("Scoring", None, work), executor)
        with self.open() as study:
            return work(study)


def check_reachable(model: Model, sites: Iterable[Site]) -> None:
    """Refuse a site inside a layer, if that is shown only by loading the model."""
    if isinstance(model.network, HookedModel):
        for site in sites:
            try:
                site.check(model.network.n_layers, n_heads=0)
            except SteelyardError as error:
                raise SteelyardError(f"{error} {model.network.reason}") from None


@lru_cache(maxsize=1)
def _worker_outputs(model: object, new_tokens: int) -> dict[Tokens, Tokens]:
    """Keep a model's outputs, so that a worker filters the pairs once for all of its units."""
    return {}


def _require_sets(pairs: CausalPairs, reason: str) -> None:
    for name, count in pairs.counts.items():
        if count == 0:
            raise SteelyardError(
                f"In {pairs.origin}, the set {name} keeps 0 of its {pairs.totals[name]:,} pairs: "
                f"{reason}."
            )
