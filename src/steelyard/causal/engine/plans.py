"""What is to be patched, and what an engine must do to run it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from steelyard.causal.sites import RESIDUAL, Site
from steelyard.models.layers import wide

Tokens = tuple[int, ...]
Swap = Callable[[Tensor, Tensor], Tensor]
"""Maps the base's and the source's vectors at a site, both [rows, width], to patched ones."""

Positions = tuple[str, ...]
"""The positions that a branch patches, sorted."""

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

    def start(self, positions: Positions) -> int:
        """Find the first token of the base that patches at these positions can change."""
        return min((min(self.places[name].base) for name in positions), default=len(self.base) - 1)


Branch = Mapping[Site, Swap]
"""One patched run, of any sites. With no site, the plain run."""


@dataclass(frozen=True, eq=False)
class PatchPlan:
    """Lists the patched runs to make for every pair, and how many tokens each generates."""

    branches: Sequence[Branch]
    n_layers: int
    new_tokens: int = 1

    def entry(self, branch: Branch) -> int:
        """Find the first layer that a branch has to run again."""
        return min((site.layer + (site.kind == RESIDUAL) for site in branch), default=self.n_layers)

    @cached_property
    def entries(self) -> list[int]:
        """List the layers at which some branch enters."""
        return sorted(set(map(self.entry, self.branches)))

    @cached_property
    def sites(self) -> list[Site]:
        """List the places that the branches patch, each once."""
        return list(dict.fromkeys(site.alone for branch in self.branches for site in branch))

    @property
    def first_cached_layer(self) -> int:
        """Find the first layer whose keys and values are needed. Generation needs them all."""
        return 0 if self.new_tokens > 1 else self.entries[0]

    @cached_property
    def groups(self) -> dict[Positions, list[int]]:
        """Group the indices of the branches by positions, in the order of their entry layers."""
        groups: dict[Positions, list[int]] = {}
        for index in sorted(range(len(self.branches)), key=lambda i: self.entry(self.branches[i])):
            positions = tuple(sorted({site.position for site in self.branches[index]}))
            groups.setdefault(positions, []).append(index)
        return groups


Vectors = Mapping[Site, Tensor]
"""Vectors [the position's tokens, width] at some sites."""

Wanted = Mapping[str, Sequence[Tokens]]
"""For each position, its tokens in each of some prompts."""


class BaseTrace(NamedTuple):
    """Holds a base's activations. Bases that were recorded together share the first two."""

    keys_values: Tensor  # [rows, cached layers * 2, kv_heads, d_head], as projected
    stream: Tensor  # [rows, entries, d_model]: the residual that enters each entry layer
    rows: Tensor  # [the base's tokens]


@dataclass(frozen=True, eq=False)
class TracedBatch:
    """Joins pairs with their traces, which may have been recorded at different times."""

    engine: "Engine"
    plan: PatchPlan
    pairs: Sequence[PatchPair]
    sources: Sequence[Vectors]
    bases: Sequence[BaseTrace]
    """Empty if the engine runs every base again from its start."""

    def passes(self, among: Sequence[int] | None = None) -> Iterator[tuple[list[int], "Branches"]]:
        """Yield the branches that run together, with their indices: all, or those `among` some."""
        groups = {
            positions: [index for index in group if among is None or index in among]
            for positions, group in self.plan.groups.items()
        }
        return self.engine.passes(self, {key: group for key, group in groups.items() if group})

    def swap(self, branch: Branch, site: Site, base: Tensor) -> Tensor:
        """Patch the bases' vectors [tokens, width] at a site, one pair's after another's."""
        source = torch.cat([vectors[site.alone] for vectors in self.sources])
        shape = base.shape if site.by_token else (len(self.pairs), -1)
        return branch[site](base.reshape(shape), source.reshape(shape)).reshape(base.shape)


class Branches(ABC):
    """Runs some branches on one batch."""

    @abstractmethod
    def logits(self, counts: Sequence[int] | None = None) -> Tensor:
        """Compute the logits [rows, branches, vocabulary].

        `counts` says how many of each base's last tokens to return; by default one.
        """

    def logits_of(self, tokens: Tensor) -> Tensor:
        """Compute the last logits of only these tokens [pairs, n]: [pairs, branches, n]."""
        logits = self.logits()
        chosen = logits.gather(-1, tokens[:, None].expand(-1, logits.shape[1], -1))
        return chosen.to(wide(chosen.dtype))

    @abstractmethod
    def generate(self) -> tuple[Tensor, Tensor]:
        """Return the greedy tokens and their logits, both [pairs, branches, new tokens].

        The patch holds for all of them.
        """


class Engine(Protocol):
    """Runs patches on one kind of network."""

    def read(
        self, sites: Sequence[Site], prompts: Sequence[Tokens], wanted: Wanted, start: int = 0
    ) -> dict[Site, Tensor]:
        """Read the wanted tokens' vectors, prompt after prompt. `start` is the first position."""

    def record(self, plan: PatchPlan, bases: Sequence[Tokens]) -> list[BaseTrace]:
        """Run the bases once, and keep whatever the branches need not compute again."""

    def passes(
        self, batch: TracedBatch, groups: Mapping[Positions, list[int]]
    ) -> Iterator[tuple[list[int], Branches]]:
        """Yield the branches of these groups, as many at a time as run together."""

    def sizer(
        self, plan: PatchPlan, pairs: Sequence[PatchPair], training: bool
    ) -> Callable[[PatchPair, int], int]:
        """Return a rough count of one pair's bytes, given those of its logits in one branch."""
