"""Discovery and evaluation from names and files.

Whatever can be refused without the model's weights is refused before they are loaded.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from steelyard.circuits import ablations, files
from steelyard.circuits.circuit import ORDERINGS
from steelyard.circuits.discovery import discover
from steelyard.circuits.engine.batch import choose_metric
from steelyard.circuits.evaluation import check_circuit, check_members, evaluate, evaluate_members
from steelyard.circuits.graph import Graph
from steelyard.circuits.methods.registry import METHODS, choose_method
from steelyard.circuits.optimal import train_ablation
from steelyard.core.errors import SteelyardError, choose
from steelyard.core.executor import Call, Executor
from steelyard.core.files import StrPath, existing
from steelyard.core.result import Result, choose_protocol
from steelyard.models.decoder import Model
from steelyard.models.identity import pin
from steelyard.models.loading import ModelSpec
from steelyard.tasks.pairs import Pairs

T = TypeVar("T")


def discover_to_file(
    out: StrPath,
    spec: ModelSpec,
    load_pairs: Callable[[], Pairs],
    method: str,
    executor: Executor | None = None,
    **options: Any,
) -> Result:
    chosen = choose_method(method)
    chosen.check(**{key: options[key] for key in ("level", "ablation", "metric", "objective")})
    files.check_destination(out)
    _check(spec, options)
    # A built-in method is known by its identity, which would not survive the journey.
    given = method if chosen is METHODS.get(chosen.name) else chosen
    work = partial(discover, pairs=load_pairs(), method=given, out=out, announce=True, **options)
    found = with_model(spec, work, executor, options, [out]).discovery
    assert found is not None
    return found


def evaluate_file(
    file: StrPath,
    spec: ModelSpec,
    load_pairs: Callable[[], Pairs],
    executor: Executor | None = None,
    *,
    members: bool = False,
    **options: Any,
) -> Result:
    selection = choose("selection", options["selection"], ORDERINGS)
    choose_metric(options["metric"])
    circuit = files.load_circuit(file)
    if members:
        check_members(circuit, _check(spec, options), spec.name, options["level"])
        del options["selection"]
        work = partial(evaluate_members, circuits=circuit)
    else:
        check_circuit(circuit, _check(spec, options), spec.name, options["level"], selection)
        work = partial(evaluate, circuit=circuit)
    work = partial(work, pairs=load_pairs(), announce=True, **options)
    return with_model(spec, work, executor, options)


def train_ablation_to_file(
    out: StrPath,
    spec: ModelSpec,
    load_pairs: Callable[[], Pairs],
    executor: Executor | None = None,
    **options: Any,
) -> Result:
    ablations.check_destination(out)
    _check(spec, options)
    work = partial(train_ablation, pairs=load_pairs(), out=out, **options)
    return with_model(spec, work, executor, options, [out]).training


def with_model(
    spec: Model | ModelSpec,
    work: Callable[[Model], T],
    executor: Executor | None,
    options: dict[str, Any],
    writes: Sequence[StrPath] = (),
) -> T:
    if executor is None:
        return work(spec.load() if isinstance(spec, ModelSpec) else spec)
    if not isinstance(spec, ModelSpec):
        raise SteelyardError("An executor loads the model itself, so give it a ModelSpec.")
    model, reads = pin(spec), existing(spec.name, options.get("ablation_file"))
    return next(executor.map([Call(lambda: work(model.load()), reads, writes, model.device)]))


def _check(spec: ModelSpec, options: dict[str, Any]) -> Graph:
    choose_protocol(options["protocol"])
    ablation = ablations.choose_ablation(options.get("ablation", "patching"))
    graph = Graph.from_config(spec.check())
    ablations.read_vectors(ablation, options.get("ablation_file"), graph)
    return graph
