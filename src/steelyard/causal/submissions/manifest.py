"""`cell.json`, which describes one method's sites for one task, model and variable."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, StrictInt

from steelyard.causal.linear_model import LinearModel
from steelyard.core.errors import SteelyardError
from steelyard.core.files import load_record, read_bytes
from steelyard.core.result import ProtocolName

FILE_NAME = "cell.json"
FORMAT = 1
MAX_JSON_MB = 64
MAX_DIGESTS = 100_000
MAX_MARKS, MAX_NUMBERS = 100_000, 3_000_000
"""In one JSON file. A site takes some 14 brackets and quotation marks, and a number an index."""

Size = Annotated[int, Field(gt=0, le=2**16)]
Text = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]


class Shape(BaseModel, frozen=True):
    n_layers: Size
    n_heads: Size
    d_model: Size
    d_head: Size

    @classmethod
    def of(cls, config: Any) -> Self:
        """From a transformers config."""
        n_heads = config.num_attention_heads
        return cls(
            n_layers=config.num_hidden_layers,
            n_heads=n_heads,
            d_model=config.hidden_size,
            d_head=getattr(config, "head_dim", None) or config.hidden_size // n_heads,
        )


class ModelRecord(BaseModel, frozen=True):
    name: Text
    """The hub id or the folder."""
    commit: Text | None = None
    architecture: Text
    """The transformers class, which is all that MIB's folders say of a model."""
    shape: Shape


class SiteRecord(BaseModel, frozen=True):
    featurizer: Literal["identity", "subspace", "coupling", "sae"]
    tensors: Annotated[str, Field(pattern=r"^\w[\w.-]*\.safetensors$")] | None = None
    """A file beside the manifest."""
    settings: dict[str, StrictInt | None] = Field(default_factory=dict)
    indices: Annotated[list[StrictInt], Field(fail_fast=True)] | None = None


class Manifest(BaseModel, frozen=True):
    format: int = FORMAT
    task: Text
    variable: Text
    method: Text
    model: ModelRecord
    protocol: ProtocolName | None = None
    """That of the latest training run."""
    coefficients: LinearModel | None = None
    sites: dict[Text, SiteRecord]
    trained_on: Annotated[str, Field(max_length=MAX_DIGESTS * 11)] = ""
    """The digests of the training pairs, with spaces between."""

    @classmethod
    def load(cls, file: Path) -> Self:
        check_json(file)
        return load_record(cls, file, "cell", FORMAT, limit_mb=MAX_JSON_MB)


def check_json(file: Path) -> float:
    """Refuse, unparsed, what holds more than a cell can need. Gives the share that it holds."""
    data = read_bytes(file, limit_mb=MAX_JSON_MB)
    share = max(sum(map(data.count, b'{["')) / MAX_MARKS, data.count(b",") / MAX_NUMBERS)
    if share > 1:
        raise SteelyardError(
            f"{file} holds more than a cell can need: the limits are {MAX_MARKS:,} brackets and "
            f"quotation marks, and {MAX_NUMBERS:,} numbers."
        )
    return share


def weights_mb(width: int, *, is_linear: bool) -> int:
    """The most that the weights of a site of this width can need."""
    # Three square matrices in float64, or else an autoencoder with 256 latents a dimension.
    return math.ceil(24 * width**2 / 2**20 + 1 if is_linear else 2048 * width**2 / 2**20 + 64)
