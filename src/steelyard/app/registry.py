"""The boards that a server can offer."""

from collections.abc import Mapping
from importlib import import_module

from steelyard.core.board import Board

_BUILT_IN = ("circuits", "causal", "robustness", "humanlike")


def boards() -> Mapping[str, Board]:
    """By name, in the order of the site's menu. Loads no torch."""
    return {name: import_module(f"steelyard.{name}.board").BOARD for name in _BUILT_IN}
