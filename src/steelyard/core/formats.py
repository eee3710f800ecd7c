"""Opening what Steelyard has stored, by its format number."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from steelyard.core.errors import SteelyardError
from steelyard.core.files import read_json

R = TypeVar("R", bound=BaseModel)


def too_new(path: object, kind: str, written: object, known: int) -> SteelyardError:
    return SteelyardError(
        f"{path} is in {kind} format {written}, and this version reads up to {known}. "
        "Upgrade Steelyard."
    )


def load_record(shape: type[R], path: Path, kind: str, known: int, *, limit_mb: int) -> R:
    record = read_json(path, limit_mb=limit_mb)
    written = record.get("format") if isinstance(record, dict) else None
    if not isinstance(written, int):
        raise SteelyardError(f"{path} is not a Steelyard {kind}: it has no format number.")
    if written > known:
        raise too_new(path, kind, written, known)
    try:
        return shape.model_validate(record)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        # A stranger's keys are printed, and must not be able to drive the terminal.
        shown = field if field.isprintable() else ascii(field)
        raise SteelyardError(f"{path}, field {shown}: {problem['msg']}.") from error
