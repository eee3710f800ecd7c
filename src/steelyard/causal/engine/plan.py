"""Describes pairs of token sequences, the patches to make in them, and the layers those need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from steelyard.causal.sites import Site

Tokens = tuple[int, ...]
Swap = Callable[[Tensor, Tensor], Tensor]
"""Maps the base's and the source's vectors at a site, both [rows, width], to patched ones."""

PADDING = -1
"""A place before the source's first token. MIB pads on the left, and swaps column for column."""


class Places(NamedTuple):
    """Lists the token indices that a position stands for. The two sides correspond one to one."""

    base: Tokens
    source: Tokens


@dataclass(frozen=True, eq=False)
class PatchPair:
    """Holds a base and a source in tokens, with the places of each named position."""

    base: Tokens
    source: Tokens = ()
    places: Mapping[str, Places] = field(default_factory=dict)
    pad_token: int = 0

    def start(self, position: str | None) -> int:
        """Find the first token of the base that a patch at this position can change."""
        return len(self.base) - 1 if position is None else min(self.places[position].base)


Branch = Mapping[Site, Swap]
"""One patched run: a residual site, or heads at one position. With no site, the plain run."""


@dataclass(frozen=True, eq=False)
class PatchPlan:
    """Lists the patched runs to make for every pair, and how many tokens each generates."""

    branches: Sequence[Branch]
    n_layers: int
    new_tokens: int = 1

    def entry(self, branch: Branch) -> int:
        """Find the first layer that a branch has to run again."""
        return min((site.layer + (site.head is None) for site in branch), default=self.n_layers)

    @cached_property
    def entries(self) -> list[int]:
        """List the layers at which some branch enters."""
        return sorted(set(map(self.entry, self.branches)))

    @cached_property
    def sites(self) -> list[Site]:
        """List the sites of all branches, each once."""
        return list(dict.fromkeys(site for branch in self.branches for site in branch))

    @property
    def first_cached_layer(self) -> int:
        """Find the first layer whose keys and values are needed. Generation needs them all."""
        return 0 if self.new_tokens > 1 else self.entries[0]

    @cached_property
    def groups(self) -> dict[str | None, list[int]]:
        """Group the indices of the branches by position, in the order of their entry layers."""
        groups: dict[str | None, list[int]] = {}
        for index in sorted(range(len(self.branches)), key=lambda i: self.entry(self.branches[i])):
            position = next((site.position for site in self.branches[index]), None)
            groups.setdefault(position, []).append(index)
        return groups
