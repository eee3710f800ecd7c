"""Telling whether two models of one name have the same weights."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor

from steelyard.models.decoder import Decoder

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(weights: Decoder | Sequence[object]) -> str:
    """A checksum of the weights and settings. It guards against accidents, not forgery."""
    return hashlib.sha256(repr(list(_parts(weights))).encode()).hexdigest()


def _parts(value: object) -> Iterator[object]:
    if isinstance(value, Tensor):
        # The bits are added as integers: that needs no copy, and no order of adding changes it.
        bits = value.view(_INTEGERS[value.itemsize])
        yield value.shape, int(bits.sum(dtype=bits.dtype))
    elif isinstance(value, torch.nn.Module):
        yield type(value).__name__
        yield from _parts(list(value.buffers()))
    elif is_dataclass(value):
        yield from _parts([getattr(value, field.name) for field in fields(value)])
    elif isinstance(value, Sequence) and not isinstance(value, str):
        for item in value:
            yield from _parts(item)
    elif not callable(value):
        yield value
