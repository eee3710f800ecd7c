"""Correlate every two scenarios of a `Benchmark`, under the settings of a `Config`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from steelyard.agreement.correlation import Floats, Ints, Mask
from steelyard.agreement.options import CorrelationOptions
from steelyard.agreement.pairs import agree, agree_both_ways
from steelyard.bat.benchmark import PARTS, Benchmark, rows_of, to_scores
from steelyard.bat.reporter import SETTINGS
from steelyard.core.errors import SteelyardError, choose, quote


@dataclass
class Config:
    """The correlations, strategies and numbers of models that a `Tester` tries.

    Empty lists mean all the shared models. Means over repetitions are exact, so `n_exps` has no
    effect; nor, as in BenchBench, have the fields between `corr_types` and the last.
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
        _settings(self)

    def update_or_add_fields(self, **fields: Any) -> None:
        """Set fields by name, and check the result."""
        vars(self).update(fields)
        _settings(self)


def _settings(config: Config) -> dict[tuple[str, str, int], CorrelationOptions]:
    """Check each combination of correlation, strategy and size, keyed as the config spells it."""
    for k in config.n_models_taken_list:
        if not isinstance(k, Integral):
            raise SteelyardError(f"n_models_taken_list must hold integers, not {quote(k)}.")
    choices: Iterable[tuple[Any, Any, int]] = product(
        config.corr_types or ["kendall"],
        config.model_select_strategy_list or ["random"],
        config.n_models_taken_list or [0],
    )
    return {
        (correlation, strategy, k): CorrelationOptions(
            correlation=correlation,
            strategy=strategy,
            k=int(k),
            min_shared=config.min_n_models_intersect,
            protocol="upstream",
        )
        for correlation, strategy, k in choices
    }


class Tester:
    """Tests the agreement of scenarios."""

    __test__ = False  # pytest would collect it by its name

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg

    @staticmethod
    def fetch_reference_models_names(reference_benchmark: Benchmark, n_models: int) -> list[str]:
        """List the models that have the most scores. Equal ones come in order of name."""
        return list(reference_benchmark.get_model_appearances_count())[:n_models]

    def all_vs_all_agreement_testing(
        self, benchmark: Benchmark, single_source_scenario: str | None = None
    ) -> pd.DataFrame:
        """Give a row for each pair that shares enough models, each way round, under each setting.

        A row holds the exact mean of what BenchBench repeats, so `exp_n` is always 0.
        """
        frame = rows_of(benchmark)
        scenarios, _, scores = to_scores(frame)
        names = np.array(scenarios, dtype=object)
        first = frame.drop_duplicates("scenario").set_index("scenario").loc[scenarios]
        sources = first["source"].to_numpy(dtype=object)
        parts = first.get(PARTS, [None] * len(names))
        leads = np.array([isinstance(members, list) and bool(members) for members in parts])
        leads |= names == "aggregate"
        pairs = np.stack(np.triu_indices(len(names), 1), axis=1)
        if single_source_scenario:
            single = single_source_scenario
            single = single if single in scenarios else choose("scenario", single, scenarios)
            pairs = pairs[(names[pairs] == single).any(1)]

        tables = []
        for setting, options in _settings(self.cfg).items():
            shared, value, p = _against_aggregates(scores, pairs, leads, options)
            enough = shared >= options.models_needed
            for tested, reference in (pairs[enough].T, pairs[enough].T[::-1]):
                columns = {
                    "scenario": names[tested],
                    "scenario_source": sources[tested],
                    "ref_scenario": names[reference],
                    "ref_source": sources[reference],
                    **dict(zip(SETTINGS, setting, strict=True)),
                    "exp_n": 0,
                    "correlation": value[enough],
                    "p_value": p[enough],
                    "n_models": shared[enough].astype(int),
                }
                tables.append(pd.DataFrame(columns))
        return pd.concat(tables, ignore_index=True)


def _against_aggregates(
    scores: Floats, pairs: Ints, leads: Mask, options: CorrelationOptions
) -> Floats:
    """Give [shared models, correlations, p-values]. An aggregate orders its pair's models."""
    led = leads[pairs].sum(1) == 1
    turned = np.where(leads[pairs[:, :1]], pairs[:, ::-1], pairs)
    found = np.empty((3, len(pairs)))
    for which, test in ((led, agree), (~led, agree_both_ways)):
        tested = test(scores, turned[which], options)
        found[:, which] = tested.shared, tested.value, tested.p
    return found
