"""Token pairs, the patches to make in them, and what those patches need."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from steelyard.causal.sites import Site

Tokens = tuple[int, ...]
Swap = Callable[[Tensor, Tensor], Tensor]
"""From the base's and the source's vectors at a site, both [rows, width], to the patched ones."""

PADDING = -1
"""A place before the source's first token. MIB pads on the left, and swaps column for column."""


class Places(NamedTuple):
    """The tokens that a position stands for. They correspond one to one."""

    base: Tokens
    source: Tokens


@dataclass(frozen=True, eq=False)
class TokenPair:
    base: Tokens
    source: Tokens = ()
    places: Mapping[str, Places] = field(default_factory=dict)
    pad_token: int = 0

    def start(self, position: str | None) -> int:
        """The first token of the base that a patch at this position can change."""
        return len(self.base) - 1 if position is None else min(self.places[position].base)


Branch = Mapping[Site, Swap]
"""One patched run: a residual site, or heads at one position. With no site, the plain run."""


@dataclass(frozen=True, eq=False)
class Plan:
    branches: Sequence[Branch]
    n_layers: int
    new_tokens: int = 1

    def entry(self, branch: Branch) -> int:
        """The first layer that has to be run again."""
        return min((site.layer + (site.head is None) for site in branch), default=self.n_layers)

    @cached_property
    def entries(self) -> list[int]:
        return sorted(set(map(self.entry, self.branches)))

    @cached_property
    def sites(self) -> list[Site]:
        return list(dict.fromkeys(site for branch in self.branches for site in branch))

    @property
    def first_cached_layer(self) -> int:
        """A generated token attends in every layer, and a patched one only after its patch."""
        return 0 if self.new_tokens > 1 else self.entries[0]

    @cached_property
    def groups(self) -> dict[str | None, list[int]]:
        """The branches of each position, by entry."""
        groups: dict[str | None, list[int]] = {}
        for index in sorted(range(len(self.branches)), key=lambda i: self.entry(self.branches[i])):
            position = next((site.position for site in self.branches[index]), None)
            groups.setdefault(position, []).append(index)
        return groups
