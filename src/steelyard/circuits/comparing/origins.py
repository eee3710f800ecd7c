"""Finding the circuit files behind a saved Result."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from steelyard.circuits.cells import OBJECTIVE_FOLDERS, OBJECTIVES
from steelyard.circuits.circuit import Circuit
from steelyard.circuits.files import load_circuit
from steelyard.core.errors import SteelyardError
from steelyard.core.files import as_path
from steelyard.core.result import Result


def circuits_of(run: Result, saved_at: str | None) -> dict[str, Circuit] | None:
    """The circuit that each ranking was cut from, if both can be found unchanged."""
    recorded = run.details.get("circuit_hash")
    hashes = recorded if isinstance(recorded, dict) else dict.fromkeys(OBJECTIVES, recorded)
    found: dict[str, Circuit] = {}
    for path in dict.fromkeys(_places(run, saved_at)):
        with suppress(SteelyardError, OSError):
            if path.is_file():
                circuit = load_circuit(path)
                found |= {name: circuit for name in OBJECTIVES if hashes.get(name) == circuit.hash}
        if len(found) == len(OBJECTIVES):
            return found
    return None


def _places(run: Result, saved_at: str | None) -> Iterator[Path]:
    result = as_path(saved_at).absolute() if saved_at else None
    with suppress(ValueError, IndexError):
        named = as_path(shlex.split(run.provenance.command or "")[3])  # steelyard circuits evaluate
        beside = result.parent if result else Path()
        for place in (named, beside / named, beside / named.name):
            yield place
            yield from place.glob("importances.*")  # one cell's folder
    if result and result.parent.parent.name == "results":  # a run's results/<method>/<cell>.json
        method = result.parents[2] / result.parent.name
        for parent in ("", *OBJECTIVE_FOLDERS.values()):
            yield method / parent / result.stem / "importances.pt"
