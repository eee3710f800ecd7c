"""The one record that every run returns."""

import json
import platform
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal, Self, cast, get_args

from pydantic import BaseModel, Field, FiniteFloat

from steelyard.core.errors import choose
from steelyard.core.files import StrPath, as_path, write_atomically
from steelyard.core.formats import check_name, load_record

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
