"""The choices that go into a test of agreement."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import cast, get_args

from steelyard.agreement.catalogs import Catalog
from steelyard.agreement.stats.aggregates import AggregateKind
from steelyard.agreement.stats.correlation import CorrelationName
from steelyard.agreement.stats.pairs import MIN_SHARED, CorrelationSpec, Strategy
from steelyard.core.errors import SteelyardError, choose, require_at_least
from steelyard.core.files import StrPath
from steelyard.core.result import choose_protocol

STRATEGY_ALIASES = {
    "top_aggregate": "top",
    "middle_aggregate": "middle",
    "bottom_aggregate": "bottom",
    "somewhere_aggregate": "adjacent",
    "somewhere": "adjacent",
    "all": "random",
}
_KIND_ALIASES = {"mwr": "mean-win-rate", "bt": "bradley-terry"}
_USUAL_K = 5
"""The granularity of BenchBench's leaderboard."""
MAX_K = 200


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keyword arguments of `rank`, `matrix` and `recommend`."""

    catalog: str | Catalog | None = None
    """By default `2024-11`. `none` tests the user's columns against each other."""
    aliases: StrPath | Mapping[str, str] | None = None
    """From a model's name as some table writes it to the name that it stands for."""
    lower_is_better: str | Sequence[str] = ()
    higher_is_better: str | Sequence[str] = ()
    """These two overrule what a benchmark's name implies."""
    column: str | Sequence[str] = ()
    """This and the next four settle what a file leaves open; see `read_scores`."""
    model_column: str | None = None
    layout: str | None = None
    sheet: str | None = None
    decimal: str | None = None
    members: str | Sequence[str] = ()
    """The benchmarks of the aggregate, or `all`; by default the catalog's own choice."""
    min_members: int | None = None
    """How many of them must score a model for it to enter the aggregate."""
    aggregate: str = "auto"
    correlation: str = "kendall"
    strategy: str = "random"
    k: int | None = None
    """How many models enter one correlation. By default all, or 5 if they are not random."""
    min_shared: int = MIN_SHARED
    one_vote_per_source: bool = False
    """Lets a source's sub-scores count as one peer together in the z-score."""
    protocol: str = "corrected"
    seed: int = 0

    def __post_init__(self) -> None:
        require_at_least("minimum number of members", self.min_members, 0)
        require_at_least("minimum number of shared models", self.min_shared, 3)
        require_at_least("seed", self.seed, 0)
        if self.k and not 2 <= self.k <= MAX_K:
            raise SteelyardError(f"k must be from 2 to {MAX_K}, or 0 for all models, not {self.k}.")
        # A mistyped name should not have to wait for a download.
        _ = self.measure, self.kind

    @property
    def upstream(self) -> bool:
        return choose_protocol(self.protocol) == "upstream"

    @property
    def measure(self) -> CorrelationSpec:
        method = choose("correlation", self.correlation, get_args(CorrelationName))
        strategy = choose("strategy", self.strategy, get_args(Strategy), STRATEGY_ALIASES)
        k = (0 if strategy == "random" else _USUAL_K) if self.k is None else self.k
        return CorrelationSpec(
            cast(CorrelationName, method),
            cast(Strategy, strategy),
            k,
            self.min_shared,
            permute=not self.upstream,
            seed=self.seed,
        )

    @property
    def kind(self) -> AggregateKind | None:
        """None where the share of empty cells decides."""
        kind = choose(
            "aggregate", self.aggregate, ("auto", *get_args(AggregateKind)), _KIND_ALIASES
        )
        if kind == "bradley-terry" and self.upstream:
            raise SteelyardError(
                "BenchBench has no Bradley-Terry aggregate. Drop it, or the upstream protocol."
            )
        if kind == "auto":
            return "mean-win-rate" if self.upstream else None
        return cast(AggregateKind, kind)

    def options(self) -> list[str] | None:
        """The same on the command line; None if something exists only in memory."""
        words = []
        for field in fields(self):
            value, flag = getattr(self, field.name), f"--{field.name.replace('_', '-')}"
            if value == field.default:
                continue
            if isinstance(value, Catalog | Mapping):
                return None
            words += [flag] if value is True else repeated(flag, value)
        return words


def repeated(flag: str, values: StrPath | int | Sequence[str]) -> list[str]:
    each = [values] if isinstance(values, str | int | os.PathLike) else values
    return [f"{flag} {shlex.quote(str(one))}" for one in each]
