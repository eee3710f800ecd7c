"""The boards that a server can offer."""

from collections.abc import Mapping
from importlib import import_module

from steelyard.core.board import Board
from steelyard.core.plugins import Registry, named

_BUILT_IN = ("circuits", "causal", "robustness", "humanlike")


def boards() -> Mapping[str, Board]:
    """Map names to boards in the order of the site's menu, with plug-ins last. Loads no torch."""
    built_in = {name: import_module(f"steelyard.{name}.board").BOARD for name in _BUILT_IN}
    return Registry("board", built_in, named(Board))
