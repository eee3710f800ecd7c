"""A board: the circuit track's, with a page, a queue and a quota of its own for one task."""

from dataclasses import replace

from steelyard.circuits.board import BOARD as CIRCUITS
from steelyard.core import Offer

BOARD = replace(
    CIRCUITS, name="years", title="Years", default=Offer(cells=["years/gpt2"], limit=32)
)
