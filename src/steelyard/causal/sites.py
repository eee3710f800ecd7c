"""The places in a model where an intervention is made, and choosing, grouping and naming them."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, groupby
from typing import Self

from steelyard.causal.options import SiteOptions
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.hashing import digest

ALL = "all"
"""The position that stands for every token. Prompts of unequal length are aligned at their ends."""

RESIDUAL = "residual"
COMPONENTS = {"attention": "AttentionOutput", "mlp": "MLPOutput", RESIDUAL: "ResidualStream"}
"""A block's outputs in the order in which they are computed, with their names in files."""

# Any one character may follow Layer, Head and Token: file systems differ in which they allow.
_NAME = re.compile(
    rf"(?P<kind>AttentionHead|{'|'.join(COMPONENTS.values())})\(Layer.(?P<layer>\d{{1,6}}),"
    r"(?:Head.(?P<head>\d{1,6}),)?(?:Joint.(?P<joint>[\w.-]+),)?Token.(?P<position>.+)\)",
    re.ASCII,
)
_SPELLING = re.compile(
    r"(?P<kind>[a-z]+)\.(?P<first>\d{1,4})(?:-(?P<last>\d{1,4}))?(?:\.(?P<head>\d{1,4}))?"
    r"(?:@(?P<position>.+))?",
    re.ASCII | re.IGNORECASE,
)


@dataclass(frozen=True)
class Site:
    """Names an output of block `layer` or, with `head`, that head's part of the attention output.

    A head is patched before the output projection. `str(site)` is the site's name in files, which
    is MIB's if MIB has such a site.
    """

    layer: int
    position: str = ALL
    head: int | None = None
    component: str = RESIDUAL
    """The block's own output, or what its `attention` or its `mlp` adds to the residual stream."""
    joint: str | None = None
    """Sites with the same name here are patched together. So are all heads that have none."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "component", choose("component", self.component, COMPONENTS))
        if isinstance(self.head, str) or (self.head is not None and self.component != RESIDUAL):
            raise SteelyardError("A site has either a head's number or a `component=`.")
        if self.joint is not None and not re.fullmatch(r"[\w.-]+", str(self.joint), re.ASCII):
            raise SteelyardError(f"Name a joint patch in one word, not {quote(self.joint)}.")

    @classmethod
    def parse(cls, name: str) -> Self:
        """Read a site's name in a file."""
        found = _NAME.fullmatch(name)
        if found is None or (found["kind"] == "AttentionHead") != bool(found["head"]):
            raise SteelyardError(
                f"{quote(name, 100)} is not a site. Sites are named like "
                f"{cls(7, 'last_token')} or {cls(7, head=3)}."
            )
        component = next((c for c, kind in COMPONENTS.items() if kind == found["kind"]), RESIDUAL)
        head = int(found["head"]) if found["head"] else None
        return cls(int(found["layer"]), found["position"], head, component, found["joint"])

    def __str__(self) -> str:
        kind = COMPONENTS[self.component] if self.head is None else "AttentionHead"
        parts = {"Layer": self.layer, "Head": self.head, "Joint": self.joint}
        where = "".join(f"{key}-{value}," for key, value in parts.items() if value is not None)
        return f"{kind}({where}Token-{self.position})"

    @property
    def kind(self) -> str:
        """Give the component, or `head`."""
        return self.component if self.head is None else "head"

    @property
    def alone(self) -> Self:
        """Give the same place, outside any joint patch."""
        return self if self.joint is None else replace(self, joint=None)

    @property
    def is_mibs(self) -> bool:
        """Say whether MIB has such a site: the residual stream alone, or one of a set of heads."""
        return self.component == RESIDUAL and self.joint is None

    @property
    def is_mibs_head(self) -> bool:
        """Say whether this is a head that is patched with all others, as MIB does it."""
        return self.head is not None and self.joint is None

    @property
    def by_token(self) -> bool:
        """Say whether each token is featurized alone. Otherwise a position's tokens are joined."""
        return self.head is not None or self.position == ALL

    def check(self, n_layers: int, n_heads: int) -> None:
        """Raise if a model of this size has no such site. With no heads, it has only a stream."""
        if not n_heads and self.kind != RESIDUAL:
            raise SteelyardError(
                f"Only the residual stream of this model can be patched, not {spell([self])}."
            )
        for kind, index, count in (("layer", self.layer, n_layers), ("head", self.head, n_heads)):
            if index is not None and not 0 <= index < count:
                raise SteelyardError(
                    f"There is no {kind} {index}: the model's {kind}s are 0 to {count - 1}."
                )


Run = tuple[Site, ...]
"""The sites that are patched in one run of the model."""

MAX_SEARCHED_HEADS = 8


def choose_sites(task: CausalTask, n_layers: int, n_heads: int, wanted: SiteOptions) -> list[Site]:
    """List the sites to study: by default the task's heads, or else every layer and position."""
    given = [wanted.flag_of(name) for name in SiteOptions.model_fields if wanted.is_changed(name)]
    names = [choose("position", name, [*task.positions, ALL]) for name in wanted.positions]
    heads = list(task.heads if wanted.heads is None else wanted.heads)
    if wanted.sites:
        if others := [flag for flag in given if flag != "--sites"]:
            raise SteelyardError(f"--sites says all that is patched, so leave out {others[0]}.")
        joined = [patch for patch in wanted.sites if isinstance(patch, Site) and patch.joint]
        patches = [*(patch for patch in wanted.sites if patch not in joined), *runs_of(joined)]
        runs = [_read_run(task, patch) for patch in patches]
        if not all(runs):
            raise SteelyardError("A patch needs at least one site.")
    elif heads:
        if others := [flag for flag in given if flag not in ("--heads", "--positions")]:
            raise SteelyardError(
                f"{task.name} is studied at heads here, so choose with --heads or --sites, and "
                f"not {others[0]}."
            )
        runs = [[Site(layer, name, head) for name in names or [ALL] for layer, head in heads]]
    else:
        layers = sorted(set(range(n_layers) if wanted.layers is None else wanted.layers))
        windows = [range(first, first + (wanted.window or 1)) for first in layers]
        runs = [
            [Site(layer, name, component=component) for layer in window]
            for window in windows
            if all(layer in layers for layer in window)
            for component in wanted.components or [RESIDUAL]
            for name in names or task.positions
        ]
        if wanted.window and not runs:
            raise SteelyardError(f"The layers include no {wanted.window} in a row for --window.")
    is_heads = len(runs) == 1 and all(site.head is not None for site in runs[0])
    if is_heads and (not wanted.sites or len({site.position for site in runs[0]}) == 1):
        sites = list(dict.fromkeys(site.alone for site in runs[0]))  # as MIB has them
    else:
        sites = list(dict.fromkeys(site for run in runs for site in _together(run)))
    try:
        check_sites(task, sites, n_layers, n_heads)
    except SteelyardError as error:
        if heads and wanted.heads is None and not wanted.sites:
            cure = "--heads" if n_heads else "a joint patch such as --sites residual.1-2"
            raise SteelyardError(f"{error} The default heads are GPT-2's; use {cure}.") from None
        raise
    return sites


def _read_run(task: CausalTask, patch: object) -> list[Site]:
    """Read one patch of `--sites`: a text such as `mlp.2-4@last+head.7.3`, a Site or a list."""
    if isinstance(patch, Site):
        return [patch]
    if isinstance(patch, list | tuple):
        return [site for part in patch for site in _read_run(task, part)]
    sites = []
    for part in str(patch).split("+"):
        found = _SPELLING.fullmatch(part.strip())
        layers = (
            range(int(found["first"]), 1 + int(found["last"] or found["first"])) if found else ()
        )
        if not found or not layers or (found["kind"].lower() == "head") != bool(found["head"]):
            raise SteelyardError(
                "A site is written as residual.5@POSITION, mlp.2-4@POSITION, attention.7@POSITION "
                f"or head.7.3@POSITION, not as {quote(part)}."
            )
        position = choose("position", found["position"] or ALL, [*task.positions, ALL])
        head, component = (int(found["head"]), RESIDUAL) if found["head"] else (None, found["kind"])
        sites += [Site(layer, position, head, component) for layer in layers]
    return sites


def _together(sites: list[Site]) -> list[Site]:
    """Make sites one patch, whose name comes from them, so that a later run finds it again."""
    places = list(dict.fromkeys(site.alone for site in sites))
    if len(places) == 1 and places[0].head is None:
        return places
    name = digest(sorted(map(str, places)), 8)
    return [replace(site, joint=name) for site in places]


def check_sites(task: CausalTask, sites: Sequence[Site], n_layers: int, n_heads: int) -> None:
    """Raise unless the model and the task have these sites, and they can be scored together."""
    if not sites:
        raise SteelyardError("There is no site to intervene at.")
    for site, count in Counter(sites).items():
        if not isinstance(site, Site):
            raise SteelyardError(f"An intervention needs a causal.Site, not {quote(site)}.")
        site.check(n_layers, n_heads)
        if site.position != ALL and site.position not in task.positions:
            known = ", ".join([*task.positions, ALL])
            raise SteelyardError(f"{site} has an unknown position. {task.name} has: {known}.")
        if count > 1:
            raise SteelyardError(f"{site} is given {count} times.")
    heads = [site for site in sites if site.is_mibs_head]
    if task.rivals and any(site.is_mibs and site.head is None for site in sites):
        raise SteelyardError(
            f"{task.name} is scored at heads, so there can be no residual site among them."
        )
    if 0 < len(heads) < len(sites):
        raise SteelyardError(
            "Heads are patched jointly, so there can be no other site among them unless each site "
            "names its `joint` patch."
        )
    if len({site.position for site in heads}) > 1:
        raise SteelyardError("Heads are patched jointly, so they must share one position.")
    if task.rivals and len(runs_of(sites)) > 1:
        raise SteelyardError(
            f"The target of {task.name} is fitted to one patch, so join the sites with +."
        )


def check_mibs(sites: Iterable[Site], advice: str) -> None:
    """Raise if MIB's files have no name for one of these sites."""
    for run in runs_of(sites):
        if not run[0].is_mibs:
            raise SteelyardError(
                "MIB's files hold the residual stream, a site at a time, or one set of heads. They "
                f"cannot hold {spell(run)}. {advice}"
            )


def runs_of(sites: Iterable[Site]) -> list[Run]:
    """Group sites into patched runs: each joint patch, MIB's heads, and every other site alone."""
    runs: dict[object, list[Site]] = {}
    for site in sites:
        runs.setdefault(site.joint or (None if site.is_mibs_head else site), []).append(site)
    return list(map(tuple, runs.values()))


def subsets_of(heads: Sequence[Site]) -> list[Run]:
    """List every non-empty subset of the heads, largest first."""
    if not heads[0].is_mibs_head or len(heads) > MAX_SEARCHED_HEADS:
        raise SteelyardError(f"A search is over heads, and at most {MAX_SEARCHED_HEADS} of them.")
    return [subset for size in range(len(heads), 0, -1) for subset in combinations(heads, size)]


def layer_of(run: Sequence[Site]) -> int | None:
    """Give the layer at which a run counts: its first, or None for MIB's heads."""
    return None if run[0].is_mibs_head else min(site.layer for site in run)


def spell(run: Iterable[Site]) -> str:
    """Write a run as `--sites` takes it, with its sites in their order."""

    def stretch(numbered: tuple[int, Site]) -> tuple[str, int | None, str, int]:
        index, site = numbered
        return site.kind, site.head, site.position, site.layer - index

    parts = []
    for (kind, head, position, _), members in groupby(enumerate(run), stretch):
        layers = span([site.layer for _, site in members])
        parts.append(f"{kind}.{layers}{'' if head is None else f'.{head}'}@{position}")
    return "+".join(parts)


def span(layers: Collection[int]) -> str:
    """Write layers that follow one another as 2-4, or one layer as its number."""
    return "-".join(map(str, sorted({min(layers), max(layers)})))
