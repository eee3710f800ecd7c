"""The inputs of a run: its model, its pairs, its metric and its ablation vectors.

Whatever can be refused without the model's weights is refused before they are loaded.
"""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from steelyard.circuits.ablations import constants_for, read_vectors
from steelyard.circuits.cells import Cell
from steelyard.circuits.engine.batch import PatchSetup, Workload
from steelyard.circuits.engine.metrics import (
    PROBABILITY_DIFFERENCE,
    MetricFunction,
    Row,
    TaskMetric,
    choose_metric,
)
from steelyard.circuits.engine.patching import prepare, run_circuits
from steelyard.circuits.engine.plans import CircuitPlan
from steelyard.circuits.graph import Graph, Subgraph
from steelyard.circuits.options import PatchOptions, TaskOptions
from steelyard.core.cluster import remote
from steelyard.core.downloads import fetch
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.executor import Executor
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.hashing import digest
from steelyard.core.plugins import with_loaded
from steelyard.core.progress import Advance
from steelyard.core.result import Provenance
from steelyard.core.units import State, Unit, run_unit
from steelyard.models import names
from steelyard.models.batching import BatchRunner
from steelyard.models.decoder import Model
from steelyard.models.devices import device_name
from steelyard.models.identity import Pinned, pin
from steelyard.models.loading import ModelSpec, model_from
from steelyard.models.options import ModelOptions
from steelyard.tasks.loading import pairs_from
from steelyard.tasks.options import BUILT_IN_DATA, PairOptions
from steelyard.tasks.pairs import Answer, Pair, Pairs
from steelyard.tasks.tokens import TokenPair, tokenise

T = TypeVar("T")

_PLANS_AT_ONCE = 64  # a large model's plan takes megabytes
_TRIAL_PAIRS = 3

ModelSource = Model | ModelSpec | StrPath
"""A loaded model, or the hub id or folder of one."""

PairSource = Iterable[Pair] | Callable[[], Pairs] | None
"""Loaded pairs, a function that loads them, or None for those that the options name."""


def load_pairs(options: PairOptions, pairs: PairSource) -> Pairs:
    """Take the pairs that were given, or else load those that the options name."""
    given = pairs() if callable(pairs) else pairs
    return pairs_from(options, None if given is None else Pairs.of(given))


class RunInputs:
    """A model that may not be loaded yet, checked together with the options of a run."""

    def __init__(self, options: TaskOptions, progress: bool, announce: bool = False) -> None:
        self.options, self.progress, self.announce = options, progress, announce
        self.patching = options.part(PatchOptions)
        self.patching = self.patching.replace(metric=with_loaded(self.patching.metric, "metric"))
        model, file = options.model, self.patching.ablation_file
        # Graph.of explains what to do with a bare transformers model.
        self.model = model if hasattr(model, "state_dict") else model_from(options)
        if isinstance(self.model, ModelSpec):
            self.graph = Graph.of_spec(self.model)
        else:
            self.graph = Graph.of(self.model)
        self.metric = choose_metric(self.patching.metric)
        self.vectors = read_vectors(self.patching.ablation, file, self.graph)
        if isinstance(file, os.PathLike):  # a worker is sent the vectors, and only names their file
            self.options = options.replace(ablation_file=os.fspath(file))

    def run(
        self,
        pairs: PairSource,
        work: Callable[["TaskRun"], T],
        executor: Executor | None,
        check: Callable[[Pairs], object] | None = None,
    ) -> T:
        """Load the pairs, `check` them, load the model, and call `work` here or on a worker."""
        loaded = load_pairs(self.options, pairs)
        if check is not None:
            check(loaded)
        self._try_metric(loaded[:_TRIAL_PAIRS])
        model = self.model
        with remote(executor, self.options.cluster) as workers:
            if workers is None:
                model = model.load() if isinstance(model, ModelSpec) else model
                return work(TaskRun(self, model, loaded))
            if not isinstance(model, ModelSpec):
                raise SteelyardError("A cluster loads the model itself, so give the model's name.")
            self.options = self.options.replace(cluster=None)  # a cluster object cannot be sent
            pinned = pin(model)

            def call() -> T:
                return work(TaskRun(self, pinned.load(), loaded))

            unit = Unit("circuits", None, call, reads=model.folders, device=pinned.device)
            return run_unit(unit, workers)

    def _try_metric(self, pairs: Pairs) -> None:
        """Try a user's metric out, which needs the tokenizer but no weights."""
        function, model = self.metric.measure, self.model
        if not (isinstance(function, MetricFunction) and pairs):
            return
        if not isinstance(model, ModelSpec):
            vocabulary, tokenizer = len(model.decoder.unembedding.weight), model.tokenizer
            device = model.decoder.device
        elif model.interpbench_files:  # small enough to load first
            return
        else:
            vocabulary, tokenizer = (
                model.check().get_text_config().vocab_size,
                model.load_tokenizer(),
            )
            device = model.placement()[0]

        def first(answer: Answer) -> int:
            if isinstance(answer, str):
                ids = tokenizer.encode(answer, add_special_tokens=False) if tokenizer else []
                return next(iter(ids), 0)
            return answer if isinstance(answer, int) else answer[0]

        rows = [Row.of(pair, *([*map(first, some)] for some in pair.answers)) for pair in pairs]
        function.try_out(rows, vocabulary, device)


class TaskRun:
    """A loaded model with its tokenised pairs, under one ablation."""

    def __init__(self, inputs: RunInputs, model: Model, pairs: Pairs) -> None:
        self.model, self.graph, self.pairs = model, inputs.graph, pairs
        self.options, self.progress = inputs.patching, inputs.progress
        keeps_space = inputs.metric == PROBABILITY_DIFFERENCE
        self.tokens = tokenise(model, pairs, self.options.protocol, keeps_space=keeps_space)
        self.tokens.warnings.extend(map(warn, inputs.metric.blind_spots(self.tokens.kept)))
        self.metric = inputs.metric.on_rows(self.tokens.sources, self.tokens.kept)
        self.announce = inputs.announce
        """Whether the model's accuracy is still to be printed."""
        self._inputs, self._hash = inputs, None
        if inputs.vectors is not None:
            self._hash = hashlib.sha256(inputs.vectors.numpy().tobytes()).hexdigest()

    @cached_property
    def prompt_keys(self) -> list[str]:
        """A hash of each clean prompt. With another counterfactual it is still the same prompt."""
        return [digest(pair.clean, 12) for pair in self.tokens.kept]

    @contextmanager
    def resumable(self, work: object) -> Iterator[BatchRunner]:
        """Give a runner that resumes `work`, which is described as JSON. None is never resumed."""
        key = None if work is None else [work, self.options.key(), self._hash, self.tokens.kept]
        runner = BatchRunner(self.model, self.options.batch_size, self.progress, parallel=True)
        with runner, runner.checkpointed(key):
            yield runner

    def setup(self, runner: BatchRunner, metric: TaskMetric | None = None) -> PatchSetup:
        """Prepare the ablation, which for the means takes a pass over the pairs."""
        ablation, vectors = self.options.ablation, self._inputs.vectors
        constants = constants_for(ablation, vectors, self.tokens.kept, runner)
        return PatchSetup(self.model.decoder, constants, metric or self.metric)

    def circuits(
        self,
        circuits: Iterable[Subgraph],
        key: object,
        *,
        pairs: Sequence[TokenPair] | None = None,
        unfed: bool = False,
    ) -> State:
        """Run the empty circuit, some `circuits` and the full model, on all pairs or on some.

        `key` stands for the circuits, for resuming. With `unfed`, a node with no edge in is run, as
        hooks would run it. Gives the `metric` [pairs, 2 + circuits], whether the model is `right`
        [pairs], and the `edges` [circuits] that are left after pruning.
        """
        graph, chosen = self.graph, self.tokens.kept if pairs is None else pairs
        # Under patching such a node gives its ablated output anyway.
        unfed = unfed and self.options.ablation != "patching"
        left = (CircuitPlan.of(graph, *kept, unfed=unfed) for kept in circuits)
        ends = CircuitPlan.of(graph, ~graph.real), CircuitPlan.of(graph, graph.real)
        tables, edges = [], list[float]()
        with self.resumable(["circuits", key, [pair.row for pair in chosen], unfed]) as runner:
            setup = self.setup(runner)
            load = Workload(setup.constants is None)
            while plans := list(islice(left, _PLANS_AT_ONCE)):
                work = partial(_run_plans, setup, [ends[0], *plans, ends[1]])
                split = load.split(runner)
                tables.append(runner.stack("Running circuits", chosen, work, split, load.cost))
                edges += [plan.n_edges for plan in plans]
        columns = [tables[0][:, :1], *(table[:, 1:-2] for table in tables), tables[0][:, -2:-1]]
        metric, right = torch.cat(columns, dim=1).numpy(), tables[0][:, -1].numpy()
        return {"metric": metric, "right": right, "edges": np.array(edges)}

    def provenance(self, words: Sequence[str] | None, **used: Any) -> Provenance:
        """Record the run. `words` follow `steelyard circuits`, and `used` overrides options."""
        model, pairs, options = self.model, self.pairs, self._inputs.options
        is_repeatable = pairs.reloadable and model.reloadable
        source = Provenance.of(
            ["circuits", *words] if words and is_repeatable else None,
            options,
            model=model.name,
            model_commit=model.commit,
            dtype=model.dtype_name,
            device=device_name(model),
            task=pairs.task,
            data=pairs.data,
            data_hash=self.tokens.hash,
            split=pairs.split,
            **pairs.options,
            **used,
        )
        for name in PairOptions.model_fields.keys() - pairs.options.keys():  # pairs made in memory
            source.settings.pop(name, None)
        if isinstance(file := getattr(options, "ablation_file", None), str):
            source.settings["ablation_file"] = file
        if self._hash:
            source.settings["ablation_hash"] = self._hash
        return source


def _run_plans(
    setup: PatchSetup, plans: Sequence[CircuitPlan], pairs: list[TokenPair], advance: Advance
) -> Tensor:
    """Give each plan's metric and then whether the full model is right: [pairs, plans + 1]."""
    batch = prepare(setup, pairs)
    values = setup.metric.sign * run_circuits(batch, plans, advance)
    right = batch.readout.is_right(batch.clean_residual)
    return torch.cat([values, right[:, None]], dim=1).cpu().double()


@dataclass(frozen=True)
class PinnedModel(Pinned):
    """A model of a grid or a submission, held to one version, with its graph."""

    graph: Graph

    @classmethod
    def of(cls, name: str, options: ModelOptions) -> Self:
        """Check and pin the named model, with the options' revision, device and dtype."""
        device, dtype = options.device or "auto", options.dtype or "float32"
        spec = ModelSpec(name, options.revision, device, dtype)
        graph, pinned = Graph.of_spec(spec), pin(spec)
        return cls(pinned.spec, pinned.version, graph)

    def truth(self) -> Path:
        """Find the file of InterpBench's true circuit, which lies beside its weights."""
        folder = self.spec.folder
        if folder is None:
            return fetch(names.TRUTH, "name a folder with --model interpbench=FOLDER")
        if not (path := folder / names.TRUTH.filename).is_file():
            raise SteelyardError(f"{self.spec.name} has no {path.name} with the true edges.")
        return path


@dataclass(frozen=True)
class PinnedPairs:
    """A task's pairs, with a hash that stands for them in a unit's key."""

    pairs: Pairs
    key: str

    @classmethod
    def load(cls, task: str, options: PairOptions, **changes: Any) -> Self:
        """Load a task's pairs. A data folder may hold a folder for each task."""
        data = options.data
        if isinstance(data, str | os.PathLike) and data not in BUILT_IN_DATA:
            folders = (Path(data, name) for name in (task, task.replace("_", "-")))
            data = next((folder for folder in folders if is_folder(as_path(folder))), data)
        pairs = pairs_from(options.part(PairOptions, task=task, data=data, **changes))
        return cls(pairs, digest(ascii(vars(pairs))))


def ablation_files(
    given: StrPath | None, cells: Sequence[Cell], models: Mapping[str, PinnedModel], *, needed: bool
) -> dict[Cell, Path | None]:
    """Find and check each cell's file for the optimal ablation, given one file or a folder."""
    if needed and given is None:
        raise SteelyardError(
            "The optimal ablation needs vectors from `steelyard circuits train-ablation`. Name "
            "them with --ablation-file."
        )
    if given is None:
        return dict.fromkeys(cells)
    if not needed:
        raise SteelyardError(
            "--ablation-file is for the optimal ablation, which nothing here uses."
        )
    path = as_path(given)
    if not os.path.lexists(path):
        raise SteelyardError(f"There is no file or folder {given}.")
    found = {file.stem: file for file in sorted(path.glob("*"))}
    if not is_folder(path) and len(cells) == 1:
        found = {cells[0].folder: path}
    if missing := [cell.folder for cell in cells if cell.folder not in found]:
        raise SteelyardError(
            f"Each cell has its own optimal ablation, so {given} should be a folder with a file "
            f"named for each. It lacks {', '.join(missing)}."
        )
    for cell in cells:
        read_vectors("optimal", found[cell.folder], models[cell.model].graph)
    return {cell: found[cell.folder] for cell in cells}
