"""Discovery and evaluation from names and files.

Whatever can be refused without the model's weights is refused before they are loaded.
"""

from collections.abc import Callable
from typing import Any

from steelyard.circuits.discovery import METHODS, discover
from steelyard.circuits.evaluation import check_circuit, evaluate
from steelyard.circuits.files import check_destination, load_circuit
from steelyard.circuits.graph import Graph
from steelyard.circuits.selection import ORDERINGS
from steelyard.core.errors import choose
from steelyard.core.files import StrPath
from steelyard.core.result import Result, choose_protocol
from steelyard.models.loading import ModelSpec
from steelyard.tasks.pairs import Pairs


def discover_to_file(
    out: StrPath,
    spec: ModelSpec,
    load_pairs: Callable[[], Pairs],
    *,
    method: str,
    protocol: str,
    **options: Any,
) -> Result:
    method, protocol = choose("method", method, METHODS), choose_protocol(protocol)
    check_destination(out)
    spec.check()
    pairs = load_pairs()
    circuit = discover(spec.load(), pairs, method, out=out, protocol=protocol, **options)
    assert circuit.discovery is not None
    return circuit.discovery


def evaluate_file(
    file: StrPath,
    spec: ModelSpec,
    load_pairs: Callable[[], Pairs],
    *,
    selection: str,
    protocol: str,
    **options: Any,
) -> Result:
    selection, protocol = choose("selection", selection, ORDERINGS), choose_protocol(protocol)
    circuit = load_circuit(file)
    check_circuit(circuit, Graph.from_config(spec.check()), spec.name)
    pairs = load_pairs()
    return evaluate(spec.load(), pairs, circuit, selection=selection, protocol=protocol, **options)
