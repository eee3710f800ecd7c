"""The agreement of every two scenarios."""

from dataclasses import dataclass, field
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from steelyard.agreement.settings import Settings
from steelyard.agreement.stats.correlation import Floats, Ints, Mask
from steelyard.agreement.stats.pairs import CorrelationSpec, agree, agree_both_ways
from steelyard.bat import frames
from steelyard.bat.benchmark import Benchmark, rows_of
from steelyard.core.errors import SteelyardError, choose, quote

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


def measures(config: Config) -> dict[tuple[str, str, int], CorrelationSpec]:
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


class Tester:
    __test__ = False  # pytest would collect it by its name

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg

    @staticmethod
    def fetch_reference_models_names(reference_benchmark: Benchmark, n_models: int) -> list[str]:
        """The models with the most scores; equal ones by name."""
        return list(reference_benchmark.get_model_appearances_count())[:n_models]

    def all_vs_all_agreement_testing(
        self, benchmark: Benchmark, single_source_scenario: str | None = None
    ) -> pd.DataFrame:
        """A row for each pair that shares enough models, each way round, under each setting.

        A row holds the exact mean of what BenchBench repeats, so `exp_n` is always 0.
        """
        frame = rows_of(benchmark)
        scenarios, _, scores = frames.to_scores(frame)
        names = np.array(scenarios, dtype=object)
        first = frame.drop_duplicates("scenario").set_index("scenario").loc[scenarios]
        sources = first["source"].to_numpy(dtype=object)
        parts = first.get(frames.PARTS, [None] * len(names))
        leads = np.array([isinstance(members, list) and bool(members) for members in parts])
        leads |= names == "aggregate"
        pairs = np.stack(np.triu_indices(len(names), 1), axis=1)
        if single_source_scenario:
            single = single_source_scenario
            single = single if single in scenarios else choose("scenario", single, scenarios)
            pairs = pairs[(names[pairs] == single).any(1)]

        tables = []
        for setting, measure in measures(self.cfg).items():
            shared, value, p = _against_aggregates(scores, pairs, leads, measure)
            enough = shared >= measure.needed
            for own, other in (pairs[enough].T, pairs[enough].T[::-1]):
                columns = {
                    "scenario": names[own],
                    "scenario_source": sources[own],
                    "ref_scenario": names[other],
                    "ref_source": sources[other],
                    **dict(zip(SETTINGS, setting, strict=True)),
                    "exp_n": 0,
                    "correlation": value[enough],
                    "p_value": p[enough],
                    "n_models": shared[enough].astype(int),
                }
                tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True)


def _against_aggregates(
    scores: Floats, pairs: Ints, leads: Mask, measure: CorrelationSpec
) -> Floats:
    """Shared models, correlations and p-values. Models are sorted by the aggregate of a pair."""
    led = leads[pairs].sum(1) == 1
    turned = np.where(leads[pairs[:, :1]], pairs[:, ::-1], pairs)
    found = np.empty((3, len(pairs)))
    for which, test in ((led, agree), (~led, agree_both_ways)):
        tested = test(scores, turned[which], measure)
        found[:, which] = tested.shared, tested.value, tested.p
    return found
