"""The places in a model where an intervention is made, and choosing and grouping them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self

from steelyard.causal.tasks.task import CausalTask
from steelyard.core.errors import SteelyardError, choose, quote

ALL = "all"
"""The position that stands for every token. Prompts of unequal length are aligned at their ends."""

# Any one character may follow Layer, Head and Token: file systems differ in which they allow.
_NAME = re.compile(
    r"ResidualStream\(Layer.(\d{1,6}),Token.(.+)\)"
    r"|AttentionHead\(Layer.(\d{1,6}),Head.(\d{1,6}),Token.(.+)\)",
    re.ASCII,
)


@dataclass(frozen=True)
class Site:
    """Names the output of block `layer` or, with `head`, that head's part of the attention output.

    A head is patched before the output projection. `str(site)` is MIB's name for the site.
    """

    layer: int
    position: str = ALL
    head: int | None = None

    @classmethod
    def parse(cls, name: str) -> Self:
        """Read MIB's name for a site."""
        match = _NAME.fullmatch(name)
        if match is None:
            raise SteelyardError(
                f"{quote(name, 100)} is not a site. Sites are named like "
                f"{cls(7, 'last_token')} or {cls(7, head=3)}."
            )
        if match[1] is not None:
            return cls(int(match[1]), match[2])
        return cls(int(match[3]), match[5], int(match[4]))

    def __str__(self) -> str:
        if self.head is None:
            return f"ResidualStream(Layer-{self.layer},Token-{self.position})"
        return f"AttentionHead(Layer-{self.layer},Head-{self.head},Token-{self.position})"

    @property
    def by_token(self) -> bool:
        """Say whether each token is featurized alone. Otherwise a position's tokens are joined."""
        return self.head is not None or self.position == ALL

    @property
    def residual_layer(self) -> int | None:
        """Give the layer of a residual site, or None for a head: heads count as one layer."""
        return self.layer if self.head is None else None

    def check(self, n_layers: int, n_heads: int) -> None:
        """Raise if a model of this size has no such layer or head."""
        for kind, index, count in (("layer", self.layer, n_layers), ("head", self.head, n_heads)):
            if index is not None and not 0 <= index < count:
                raise SteelyardError(
                    f"There is no {kind} {index}: the model's {kind}s are 0 to {count - 1}."
                )


MAX_SEARCHED_HEADS = 8

Head = tuple[int, int]


def choose_sites(
    task: CausalTask,
    n_layers: int,
    n_heads: int,
    layers: Iterable[int] | None = None,
    positions: Iterable[str] | None = None,
    heads: Iterable[Head] | None = None,
) -> list[Site]:
    """List the sites to study: by default the task's heads, or else every layer and position."""
    names = [choose("position", name, [*task.positions, ALL]) for name in positions or ()]
    chosen = list(task.heads if heads is None else heads)
    if chosen and layers is not None:
        raise SteelyardError(
            f"{task.name} is studied at heads here, so choose with --heads and not --layers."
        )
    if chosen:
        sites = [Site(layer, name, head) for name in names or [ALL] for layer, head in chosen]
    else:
        layers = range(n_layers) if layers is None else layers
        sites = [Site(layer, name) for layer in sorted(layers) for name in names or task.positions]
    sites = list(dict.fromkeys(sites))
    try:
        check_sites(task, sites, n_layers, n_heads)
    except SteelyardError as error:
        if heads is None and chosen:
            raise SteelyardError(f"{error} The default heads are GPT-2's; use --heads.") from None
        raise
    return sites


def check_sites(task: CausalTask, sites: Sequence[Site], n_layers: int, n_heads: int) -> None:
    """Raise unless the model and the task have these sites, and they can be scored together."""
    if not sites:
        raise SteelyardError("There is no site to intervene at.")
    for site, count in Counter(sites).items():
        site.check(n_layers, n_heads)
        if site.position != ALL and site.position not in task.positions:
            known = ", ".join([*task.positions, ALL])
            raise SteelyardError(f"{site} has an unknown position. {task.name} has: {known}.")
        if count > 1:
            raise SteelyardError(f"{site} is given {count} times.")
    heads = [site for site in sites if site.head is not None]
    if len(heads) < len(sites) and (heads or task.rivals):
        reason = f"{task.name} is scored at heads" if task.rivals else "Heads are patched jointly"
        raise SteelyardError(f"{reason}, so there can be no residual site among them.")
    if len({site.position for site in heads}) > 1:
        raise SteelyardError("Heads are patched jointly, so they must share one position.")


def runs_of(sites: Collection[Site]) -> list[tuple[Site, ...]]:
    """Group sites into patched runs: heads all together, and residual sites one at a time."""
    return [(site,) for site in sites] if next(iter(sites)).head is None else [tuple(sites)]


def subsets_of(heads: Sequence[Site]) -> list[tuple[Site, ...]]:
    """List every non-empty subset of the heads, largest first."""
    if heads[0].head is None or len(heads) > MAX_SEARCHED_HEADS:
        raise SteelyardError(f"A search is over heads, and at most {MAX_SEARCHED_HEADS} of them.")
    return [subset for size in range(len(heads), 0, -1) for subset in combinations(heads, size)]
