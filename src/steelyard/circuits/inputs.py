"""Several circuits or saved evaluations, read and given short names."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from steelyard.circuits.circuit import Circuit
from steelyard.circuits.files import load_circuit
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath, as_path
from steelyard.core.result import Result

Input = Circuit | Result | StrPath


def name_inputs(
    inputs: Sequence[Input] | Mapping[str, Input], names: Sequence[str] = ()
) -> dict[str, Input]:
    """Under the mapping's keys or `names`; failing both, under what tells their files apart."""
    if isinstance(inputs, str) or not isinstance(inputs, Sequence | Mapping):
        raise SteelyardError(f"Expected a list of circuits first, not {type(inputs).__name__}.")
    if len(inputs) < 2:
        raise SteelyardError("Give at least two circuits.")
    if isinstance(inputs, Mapping):
        names, inputs = list(map(str, inputs)), list(inputs.values())
    if wrong := [i for i in inputs if not isinstance(i, Circuit | Result | str | os.PathLike)]:
        raise SteelyardError(f"Expected a circuit or its file, not {quote(wrong[0])}.")
    if names and not len(names) == len(set(filter(str.strip, names))) == len(inputs):
        raise SteelyardError(
            f"{len(inputs)} circuits need {len(inputs)} different names, not {quote(list(names))}."
        )
    return dict(zip(names or _short_names(inputs), inputs, strict=True))


def read_input(item: Input) -> Circuit | Result:
    if isinstance(item, Circuit | Result):
        return item
    return Result.load(item) if _holds_result(as_path(item)) else load_circuit(item)


def path_of(item: Input) -> str | None:
    if isinstance(item, Result):
        return None
    return item.path if isinstance(item, Circuit) else os.fspath(item)


def _holds_result(path: Path) -> bool:
    """By how it begins, since a circuit's file may be large. Its reader explains any failure."""
    with suppress(OSError):
        if path.is_file():  # a pipe can be read only once
            with path.open("rb") as file:
                start = file.read(4096).replace(b"\0", b"")  # UTF-16 pads ASCII with zeros
            return b'"benchmark"' in start and b'"cfg"' not in start
    return False


def _short_names(inputs: Sequence[Input]) -> list[str]:
    paths = [Path(path_of(item) or _label(item, n)) for n, item in enumerate(inputs, 1)]
    # MIB calls every file importances.json, and tells them apart by their folders.
    shared = set.intersection(*(set(path.parts) for path in paths))
    for names in (
        [path.stem for path in paths],
        ["/".join(part for part in path.parts if part not in shared) for path in paths],
    ):
        if all(names) and len(set(names)) == len(names):
            return names
    return [f"{path.stem} ({n})" for n, path in enumerate(paths, 1)]


def _label(item: Input, number: int) -> str:
    record = item.discovery if isinstance(item, Circuit) else None
    return str((record and record.provenance.settings.get("method")) or f"circuit {number}")
