"""The one record that every run returns."""

import json
import platform
from collections.abc import Iterator, Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal, Self, cast, get_args

from pydantic import BaseModel, Field, FiniteFloat

from steelyard.core.errors import choose
from steelyard.core.files import StrPath, as_path, check_name, load_record, write_atomically
from steelyard.core.view import Grid

FORMAT = 1
MAX_MB = 512

ProtocolName = Literal["corrected", "upstream"]


def choose_protocol(name: str) -> ProtocolName:
    return cast(ProtocolName, choose("protocol", name, get_args(ProtocolName)))


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("steelyard", "torch", "transformers", "numpy", "scipy"):
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found


class Score(BaseModel, frozen=True):
    """A measured value and its 95% interval; the bounds are null where there is none."""

    value: FiniteFloat
    low: FiniteFloat | None = None
    high: FiniteFloat | None = None


class Provenance(BaseModel):
    """What a Result was measured on, and how to measure it again."""

    model: str | None = None
    model_commit: str | None = None
    """Null for a model from a folder or from memory."""
    task: str | None = None
    data: str | None = None
    """`official`, `starter`, or the user's path."""
    data_hash: str | None = None
    """SHA-256 of the examples that were used, whatever their order or file format."""
    split: str | None = None
    protocol: ProtocolName = "corrected"
    settings: dict[str, Any] = Field(default_factory=dict)
    seed: int | None = None
    dtype: str | None = None
    device: str | None = None
    versions: dict[str, str] = Field(default_factory=_versions)
    command: str | None = None
    """Null when the model, the data or a circuit existed only in memory."""


class Result(BaseModel):
    format: int = FORMAT
    benchmark: str
    scores: dict[str, Score]
    details: dict[str, Any] = Field(default_factory=dict)
    provenance: Provenance

    def to_json(self) -> str:
        # pydantic would write a NaN in `details` as null; a NaN is a bug and must be loud.
        return json.dumps(self.model_dump(), indent=2, allow_nan=False)

    def save(self, path: StrPath) -> None:
        check_name(path, "JSON")
        write_atomically(path, self.to_json() + "\n")

    @classmethod
    def load(cls, path: StrPath) -> Self:
        return load_record(cls, as_path(path), "result", FORMAT, limit_mb=MAX_MB)


def format_score(score: Score, digits: int = 3) -> str:
    value = f"{score.value:z.{digits}f}"
    if score.low is None or score.high is None:
        return value
    return f"{value} [{score.low:z.{digits}f}, {score.high:z.{digits}f}]"


def provenance_grid(provenance: Provenance) -> Grid:
    def lines(record: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for key, value in record.items():
            if key == "versions":
                yield key, ", ".join(f"{name} {number}" for name, number in value.items())
            elif isinstance(value, dict):
                yield from lines(value)
            elif value is not None:
                yield key.replace("_", " "), str(value)

    return Grid("Provenance", (), list(lines(provenance.model_dump())), numeric=False)
