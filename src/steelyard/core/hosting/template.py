"""The result file of Hugging Face's leaderboard template, from which SCORE's and HLB's descend."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field

from steelyard.core.hosting.offers import PUBLISHED
from steelyard.core.result import Provenance

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class _Config(BaseModel):
    model_name: str = Field(min_length=1)
    model_sha: str | None = None
    model_dtype: str | None = None


class _File(BaseModel):
    config: _Config


def template_results(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Its scores; none for any other kind of file."""
    results = record.get("results")
    return results if "config" in record and isinstance(results, dict) else {}


def template_provenance(record: Mapping[str, Any]) -> Provenance:
    config = _File.model_validate(record).config
    dtype = (config.model_dtype or "").strip().lower().removeprefix("torch.")
    return Provenance(
        model=config.model_name,
        model_commit=config.model_sha or None,
        dtype=_DTYPES.get(dtype, dtype) or None,
        data=PUBLISHED,
        protocol="upstream",
        versions={},
    )
