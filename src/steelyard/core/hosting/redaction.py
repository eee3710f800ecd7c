"""A Result with nothing in it but what a whitelist names."""

import os
from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any, TypeAlias

from steelyard.core.hosting.offers import GENERATED, PRIVATE, PUBLIC, PUBLISHED
from steelyard.core.result import Provenance, Result, Score


class Leaf(Enum):
    ROUNDED = "numbers, or lists of them, that were measured"
    EXACT = "numbers or flags, or lists of them, that no item sways"
    WORDS = "text that never comes from the data"


ROUNDED, EXACT, WORDS = Leaf
ANY = "*"
"""Stands for every key of a mapping. The keys are published, so they must not be the data's."""

Shape: TypeAlias = "Leaf | Mapping[str, Shape]"
"""A mapping keeps the named keys of a mapping, or of each mapping in a list."""

SCORE: Mapping[str, Shape] = dict.fromkeys(Score.model_fields, ROUNDED)


def redact(
    result: Result,
    scores: Mapping[str, int],
    details: Mapping[str, Shape],
    settings: Mapping[str, Shape],
    digits: int,
) -> Result:
    """`scores` names those to keep, each with its decimals. All else is rounded to `digits`."""
    source = result.provenance
    provenance = Provenance(
        **source.model_dump(
            include={"model_commit", "task", "data_hash", "split", "protocol", "dtype", "versions"}
        ),
        model=source.model and public_name(source.model),
        data=source.data if source.data in (*PUBLIC, GENERATED, PUBLISHED) else PRIVATE,
        settings=_keep(source.settings, settings, digits),
    )
    return Result(
        benchmark=result.benchmark,
        scores={
            name: Score(**_keep(score.model_dump(), SCORE, scores[name]))
            for name, score in result.scores.items()
            if name in scores
        },
        details=_keep(result.details, details, digits) | {"warnings": [], "digits": digits},
        provenance=provenance,
    )


def public_name(model: str) -> str:
    """A hub id as it is, and a folder by its last name."""
    is_path = model.count("/") > 1 or model.startswith(("/", ".", "~")) or os.path.lexists(model)
    return PurePath(model).name or "model" if is_path else model


def _keep(value: Any, shape: Shape, digits: int) -> Any:
    """Whatever has another type than the shape expects becomes None."""
    if isinstance(value, list | tuple):
        return [_keep(item, shape, digits) for item in value]
    if isinstance(shape, Mapping):
        if not isinstance(value, Mapping):
            return None
        named = (key for key in value if key in shape or ANY in shape)
        return {key: _keep(value[key], shape.get(key) or shape[ANY], digits) for key in named}
    if not isinstance(value, str if shape is WORDS else int | float):
        return None
    return round(value, digits) + 0.0 if shape is ROUNDED and isinstance(value, float) else value
