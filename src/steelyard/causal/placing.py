"""Choosing sites, and grouping them into the runs that are scored."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import combinations

from steelyard.causal.sites import ALL, Site
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.errors import SteelyardError, choose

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
    """By default the task's heads if it has some, and else every layer at each of its positions."""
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
    try:
        check_sites(task, list(dict.fromkeys(sites)), n_layers, n_heads)
    except SteelyardError as error:
        if heads is None and chosen:
            raise SteelyardError(f"{error} The default heads are GPT-2's; use --heads.") from None
        raise
    return list(dict.fromkeys(sites))


def check_sites(task: CausalTask, sites: Sequence[Site], n_layers: int, n_heads: int) -> None:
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
    """Heads are patched together, and residual sites one at a time."""
    return [(site,) for site in sites] if next(iter(sites)).head is None else [tuple(sites)]


def subsets_of(heads: Sequence[Site]) -> list[tuple[Site, ...]]:
    if heads[0].head is None or len(heads) > MAX_SEARCHED_HEADS:
        raise SteelyardError(f"A search is over heads, and at most {MAX_SEARCHED_HEADS} of them.")
    return [own for size in range(len(heads), 0, -1) for own in combinations(heads, size)]
