"""Ranks and ties along the last axis of an array without gaps."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]


def runs(ordered: NDArray[Any]) -> tuple[Ints, Ints]:
    """For each of the sorted values, where its run of equals starts and how long it is."""
    flat = ordered.reshape(-1)
    n = ordered.shape[-1]
    opens = np.ones(flat.size, dtype=bool)
    opens[1:] = flat[1:] != flat[:-1]
    opens[::n] = True
    starts = np.flatnonzero(opens)
    lengths = np.diff(starts, append=flat.size)
    return (
        np.repeat(starts % n, lengths).reshape(ordered.shape),
        np.repeat(lengths, lengths).reshape(ordered.shape),
    )


def placings(values: NDArray[Any]) -> tuple[Ints, Ints]:
    """For each value, how many are below it and how many equal it, itself included."""
    order = np.argsort(values, axis=-1)
    start, length = runs(np.take_along_axis(values, order, axis=-1))
    return unsort(start, order), unsort(length, order)


def midranks(values: Floats) -> Floats:
    """1 for the lowest; equal values share the mean of their ranks."""
    below, equal = placings(values)
    return below + (equal + 1) / 2


def unsort(values: Ints, order: Ints) -> Ints:
    restored = np.empty_like(values)
    np.put_along_axis(restored, order, values, axis=-1)
    return restored
