"""The IOI coefficients that a submission states."""

from contextlib import suppress
from pathlib import PurePosixPath

from steelyard.causal.linear_model import FILE_NAME, LinearModel
from steelyard.causal.submissions.cells import Cell, Flaw, expecting
from steelyard.causal.submissions.layout import Layout
from steelyard.causal.submissions.manifest import MAX_JSON_MB
from steelyard.core.errors import SteelyardError
from steelyard.core.files import read_json


def read_coefficients(layout: Layout, cell: Cell) -> LinearModel:
    if cell.manifest and cell.manifest.coefficients:
        return cell.manifest.coefficients
    file = layout.home / FILE_NAME
    if file not in layout.source.entries:
        # MIB's evaluator takes them from a JSON file of any name.
        others = [own for own in layout.files if _holds_coefficients(layout, own)]
        if len(others) != 1:
            found = f"none, and coefficients in {len(others)} other files" if others else "none"
            raise Flaw(file, "this file of coefficients, which every IOI cell needs", found)
        file = others[0]
    local = layout.local(file)
    with expecting(f"IOI's coefficients for {cell.model.architecture}", file, local):
        return LinearModel.load(local, cell.model.architecture)


def _holds_coefficients(layout: Layout, file: PurePosixPath) -> bool:
    size = layout.source.entries[file] or 0
    if file.parent == layout.home and file.suffix == ".json" and size < 2**20:
        with suppress(SteelyardError):
            record = read_json(layout.local(file), limit_mb=MAX_JSON_MB)
            entries = record.values() if isinstance(record, dict) else ()
            return any(isinstance(entry, dict) and "token_coeff" in entry for entry in entries)
    return False
