"""What a `Tester` computes."""

from dataclasses import dataclass, field
from itertools import product
from numbers import Integral
from typing import Any

from steelyard.agreement.settings import Settings
from steelyard.agreement.stats.pairs import Measure
from steelyard.core.errors import SteelyardError, quote

SETTINGS = ["corr_type", "model_select_strategy", "model_subset_size_requested"]
"""The columns that tell apart the rows of one pair of scenarios."""


@dataclass
class Config:
    """Empty lists mean all the shared models. Means over repetitions are exact, so `n_exps` has
    no effect; nor, as in BenchBench, have the fields between `corr_types` and the last.
    """

    exp_to_run: str
    n_models_taken_list: list[int] = field(default_factory=list)
    model_select_strategy_list: list[str] = field(default_factory=list)
    n_exps: int = 10
    corr_types: list[str] = field(default_factory=lambda: ["kendall"])
    include_aggregate_as_scenario: bool = False
    scenario_blacklist: list[str] = field(default_factory=list)
    aggregate_scenarios: list[str] = field(default_factory=list)
    reference_data_path: str = ""
    external_benchmarks_tested: list[str] = field(default_factory=list)
    min_n_models_intersect: int = 5

    def __post_init__(self) -> None:
        measures(self)

    def update_or_add_fields(self, **fields: Any) -> None:
        vars(self).update(fields)
        measures(self)


def measures(config: Config) -> dict[tuple[str, str, int], Measure]:
    """By correlation, strategy and size, as the config spells them."""
    for k in config.n_models_taken_list:
        if not isinstance(k, Integral):
            raise SteelyardError(f"n_models_taken_list must hold integers, not {quote(k)}.")
    choices = product(
        config.corr_types or ["kendall"],
        config.model_select_strategy_list or ["random"],
        config.n_models_taken_list or [0],
    )
    return {
        (correlation, strategy, k): Settings(
            correlation=correlation,
            strategy=strategy,
            k=int(k),
            min_shared=config.min_n_models_intersect,
            protocol="upstream",
        ).measure
        for correlation, strategy, k in choices
    }
