"""Discovery and evaluation from names and files.

Whatever can be refused without the model's weights is refused before they are loaded.
"""

from collections.abc import Callable
from typing import Any

from steelyard.circuits import ablations, files
from steelyard.circuits.discovery import discover
from steelyard.circuits.engine.metrics import choose_metric
from steelyard.circuits.evaluation import check_circuit, evaluate
from steelyard.circuits.graph import Graph
from steelyard.circuits.methods.registry import choose_method
from steelyard.circuits.optimal import train_ablation
from steelyard.circuits.selection import ORDERINGS
from steelyard.core.errors import choose
from steelyard.core.files import StrPath
from steelyard.core.result import Result, choose_protocol
from steelyard.models.loading import ModelSpec
from steelyard.tasks.pairs import Pairs


def discover_to_file(
    out: StrPath, spec: ModelSpec, load_pairs: Callable[[], Pairs], method: str, **options: Any
) -> Result:
    chosen = choose_method(method)
    chosen.check(**{key: options[key] for key in ("level", "ablation", "metric", "objective")})
    files.check_destination(out)
    _check(spec, options)
    pairs = load_pairs()
    circuit = discover(spec.load(), pairs, chosen, out=out, announce=True, **options)
    assert circuit.discovery is not None
    return circuit.discovery


def evaluate_file(
    file: StrPath, spec: ModelSpec, load_pairs: Callable[[], Pairs], **options: Any
) -> Result:
    selection = choose("selection", options["selection"], ORDERINGS)
    choose_metric(options["metric"])
    circuit = files.load_circuit(file)
    check_circuit(circuit, _check(spec, options), spec.name, options["level"], selection)
    pairs = load_pairs()
    return evaluate(spec.load(), pairs, circuit, announce=True, **options)


def train_ablation_to_file(
    out: StrPath, spec: ModelSpec, load_pairs: Callable[[], Pairs], **options: Any
) -> Result:
    ablations.check_destination(out)
    _check(spec, options)
    pairs = load_pairs()
    return train_ablation(spec.load(), pairs, out=out, **options).training


def _check(spec: ModelSpec, options: dict[str, Any]) -> Graph:
    choose_protocol(options["protocol"])
    ablation = ablations.choose_ablation(options.get("ablation", "patching"))
    graph = Graph.from_config(spec.check())
    ablations.read_vectors(ablation, options.get("ablation_file"), graph)
    return graph
