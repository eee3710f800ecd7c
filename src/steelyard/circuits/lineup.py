"""Evaluates the circuits of a comparison, each on its model, with one model in memory at a time."""

import gc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from steelyard.circuits import running
from steelyard.circuits.circuit import Circuit
from steelyard.circuits.data import PairSource, RunInputs, TaskRun
from steelyard.circuits.matching import check_comparable, check_known_model, check_shapes
from steelyard.circuits.naming import NamedModel
from steelyard.circuits.options import CompareOptions, Level, RankingOptions
from steelyard.circuits.sampling import in_turn, load_early
from steelyard.core.errors import IncomparableError, SteelyardError, quote
from steelyard.core.executor import Executor
from steelyard.core.hashing import digest
from steelyard.core.result import Provenance, Result
from steelyard.core.units import State, checkpointed
from steelyard.models.identity import pin, weights_id
from steelyard.models.loading import ModelSpec
from steelyard.tasks.mib import shared_provenance
from steelyard.tasks.pairs import Pairs

Evaluated = tuple[dict[str, Result], Provenance]
"""The circuits' Results by name, and the provenance of the comparison."""


@dataclass(frozen=True)
class Lineup:
    """The circuits that a comparison still has to evaluate, and the Results that it has."""

    circuits: Mapping[str, Circuit]
    saved: Mapping[str, Result]
    words: list[str] | None
    """What follows `steelyard circuits` in the command, or None if there is none."""
    executor: Executor | None
    progress: bool
    announce: bool

    def on_one(self, model: NamedModel, pairs: PairSource, options: CompareOptions) -> Evaluated:
        """Evaluate every circuit on one model."""
        chosen = options.part(RankingOptions, model=model.source, revision=model.revision)
        inputs = RunInputs(chosen, self.progress, self.announce)
        ranked = self._checked(list(self.circuits), inputs, options)
        sources = {name: run.provenance for name, run in self.saved.items()}
        work = partial(_evaluate_each, ranked, options.selection, sources, self.words, True)
        return inputs.run(pairs, work, self.executor)

    def on_each(
        self, models: Sequence[NamedModel], pairs: PairSource, options: CompareOptions
    ) -> Evaluated:
        """Evaluate each circuit on the model at its place, after checking all of them."""
        if options.ablation == "optimal":
            raise SteelyardError(
                "An optimal ablation is trained for one model, so it cannot serve several."
            )
        rest, loaded = load_early(options, pairs)
        each, ranked = {}, dict[str, tuple[Circuit, Level]]()
        for name, model in zip(self.circuits, models, strict=True):
            chosen = rest.part(RankingOptions, model=model.source, revision=model.revision)
            each[name] = RunInputs(chosen, self.progress, self.announce)
        labelled = {model.label: one for model, one in zip(models, each.values(), strict=True)}
        check_shapes(
            {label: (one.graph.n_edges, str(one.graph)) for label, one in labelled.items()}
        )
        for name, inputs in each.items():
            ranked |= self._checked([name], inputs, rest)
        _check_tokens({label: inputs.model for label, inputs in labelled.items()}, loaded)
        sources = {name: run.provenance for name, run in self.saved.items()}

        def evaluate(name: str) -> State:
            one = {name: ranked[name]}
            work = partial(_evaluate_each, one, options.selection, sources, None, False)
            done, _ = each[name].run(loaded, work, self.executor)
            gc.collect()  # a module's cycles would keep its weights beside the next model's
            return _packed(done[name])

        calls = {
            f"Model {number} of {len(models)}: {model.label}": partial(evaluate, name)
            for number, (name, model) in enumerate(zip(each, models, strict=True), 1)
        }
        versions = partial(_versions, [inputs.model for inputs in each.values()])
        key = [list(calls), _identities(self.circuits), rest.key(), digest(ascii(vars(loaded)))]
        with checkpointed(["compare", key], versions) as checkpoint:
            states = in_turn(calls, checkpoint, self.progress)
        done = dict(zip(each, map(_unpacked, states), strict=True))
        return done, shared_provenance(done.values(), self._command(models, loaded, options))

    def _checked(
        self, names: Sequence[str], inputs: RunInputs, options: CompareOptions
    ) -> dict[str, tuple[Circuit, Level]]:
        shapes = {n: (r.details["n_edges"], r.details.get("graph")) for n, r in self.saved.items()}
        check_shapes(shapes | {inputs.model.name: (inputs.graph.n_edges, str(inputs.graph))})
        circuits = {name: self.circuits[name] for name in names}
        return {n: (c, running.check_ranking(c, inputs, options)) for n, c in circuits.items()}

    def _command(
        self, models: Sequence[NamedModel], pairs: Pairs, options: CompareOptions
    ) -> str | None:
        spelled = [model.spelled for model in models]
        if not (self.words and pairs.reloadable and all(spelled)):
            return None
        used = {"task": pairs.task, "data": pairs.data, "split": pairs.split, **pairs.options}
        used |= {"model": list(dict.fromkeys(spelled)), "names": None}
        return options.model_copy(update=used).command(["circuits", *self.words])


def _evaluate_each(
    circuits: Mapping[str, tuple[Circuit, Level]],
    selection: str,
    saved: Mapping[str, Provenance],
    words: list[str] | None,
    is_only_model: bool,
    run: TaskRun,
) -> Evaluated:
    """Evaluate the circuits, after checking that they can be compared with the saved runs."""
    source, first = run.provenance(words), next(iter(circuits))
    check_comparable({**saved, first: source})
    if is_only_model:
        check_known_model(saved, first, source)

    def evaluate(circuit: Circuit, level: Level) -> State:
        return _packed(running.score_ranking(run, circuit, level, selection))

    calls = {
        f"Evaluating {name} ({number} of {len(circuits)})": partial(evaluate, *ranked)
        for number, (name, ranked) in enumerate(circuits.items(), 1)
    }
    identities = _identities({name: circuit for name, (circuit, _) in circuits.items()})
    with run.resumable(["compare", identities, source.model_dump()]) as runner:
        states = in_turn(calls, runner.checkpoint, run.progress and is_only_model)
    return dict(zip(circuits, map(_unpacked, states), strict=True)), source


def _check_tokens(models: Mapping[str, Any], pairs: Pairs) -> None:
    """Refuse models that tokenise the pairs differently, without loading their weights."""
    parts = ((p.clean, p.counterfactual, *p.answers[0], *p.answers[1]) for p in pairs)
    texts = list(dict.fromkeys(text for some in parts for text in some if isinstance(text, str)))
    (first_label, first), *others = ((k, _tokens(model, texts)) for k, model in models.items())
    for label, other in others:
        for text, a, b in zip(texts, first, other, strict=True):
            if a != b:
                raise IncomparableError(
                    f"{first_label} and {label} tokenise {quote(text)} differently, so their "
                    "values cannot be paired. Compare models that share a tokenizer."
                )


def _tokens(model: Any, texts: Sequence[str]) -> list[Any]:
    if not texts:
        return []
    tokenizer = model.load_tokenizer() if isinstance(model, ModelSpec) else model.tokenizer
    if tokenizer is None:
        return [None] * len(texts)
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return [(start, tokenizer.encode(t, add_special_tokens=False, verbose=False)) for t in texts]


def _identities(circuits: Mapping[str, Circuit]) -> list[object]:
    return [
        (c.path, c.hash, c.repeats and c.repeats.hash, digest(sorted(c.found_with)))
        for c in circuits.values()
    ]


def _versions(models: Sequence[Any]) -> str:
    return digest([pin(m).key if isinstance(m, ModelSpec) else weights_id(m) for m in models])


def _packed(result: Result) -> State:
    return {"result": np.frombuffer(result.to_json().encode(), np.uint8)}


def _unpacked(state: State) -> Result:
    return Result.model_validate_json(state["result"].tobytes())
