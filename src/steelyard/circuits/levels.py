"""What a circuit is made of. A neuron is one of the d_model coordinates of a source's output."""

from typing import Literal, cast, get_args

from steelyard.core.errors import choose

Level = Literal["edge", "node", "neuron"]
LEVELS: tuple[Level, ...] = get_args(Level)


def choose_level(name: str) -> Level:
    return cast(Level, choose("level", name, LEVELS, {f"{level}s": level for level in LEVELS}))
