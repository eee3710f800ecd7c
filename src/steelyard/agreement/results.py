"""Define the Results of the `agreement` commands, and the details of each."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any, Literal, NotRequired

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import TypedDict

from steelyard.core.result import Result, Tables
from steelyard.core.tables import to_csv

MAX_MAPPED = 80
"""More benchmarks than this cannot be read on a heat map."""

Verdict = Literal["agrees", "disagrees", "unclear"]
Cells = list[list[float | None]]


class ColumnRecord(TypedDict):
    """A benchmark, and where its scores come from."""

    name: str
    source: str
    tag: str
    lower_is_better: bool


class BenchmarkRecord(ColumnRecord):
    """A benchmark of the user's or of the catalog."""

    yours: bool


class IntervalRecord(TypedDict):
    """A value and its 95% interval."""

    value: float
    low: float | None
    high: float | None


class CorrelatedBenchmark(BenchmarkRecord, IntervalRecord):
    """A benchmark's correlation with the aggregate; see `pairs.PairCorrelations`."""

    shared: int
    # 0.1.0 did not record these one-sided 95% bounds.
    at_least: NotRequired[float | None]
    at_most: NotRequired[float | None]
    p: float
    subset_sd: float | None
    sampling_error: float | None


class Disagreement(TypedDict):
    """A model whose rank in a benchmark is far from its rank in the aggregate. 1 is best."""

    model: str
    score: float
    rank: float
    aggregate_rank: float


class ModelRanks(TypedDict):
    """Each shared model's rank in a benchmark (`own`) and in the aggregate."""

    models: list[str]
    own: list[float]
    aggregate: list[float]


class RankedBenchmark(CorrelatedBenchmark):
    """A benchmark's place among its peers. A `firm` verdict holds over the whole interval."""

    member: bool
    z: float | None
    verdict: Verdict | None
    firm: bool | None
    # 0.1.0 did not record the next five.
    models: NotRequired[int]
    """How many of the shared models enter the correlation."""
    more_models: NotRequired[int | None]
    """How many more would settle an unclear verdict, if the correlation stayed as it is."""
    rank: NotRequired[int]
    best_rank: NotRequired[int]
    worst_rank: NotRequired[int]
    disagreements: list[Disagreement]
    ranks: NotRequired[ModelRanks]


class UntestedBenchmark(BenchmarkRecord):
    """A benchmark that has no correlation, with the reason and the models to `add`."""

    shared: int
    reason: str
    add: list[str]


class PeerRecord(TypedDict):
    """The spread of all correlations, and the correlation at which the verdict changes."""

    mean: float
    sd: float
    cut: float
    benchmarks: NotRequired[int]
    """How many benchmarks these figures are of: the catalog's, or all that were tested."""
    sources: NotRequired[int | None]
    """How many sources had a vote, or None if every benchmark had one."""


def line_of(peers: PeerRecord, *, by_interval: bool) -> float:
    """Give the correlation that a benchmark must exceed to agree."""
    # Among peers that are all noise, an average place is no agreement.
    return max(peers["cut"], 0) if by_interval else peers["cut"]


class AggregateRanking(TypedDict):
    """The aggregate's members, and its models' scores with the best first."""

    members: list[str]
    empty_share: float
    scores: dict[str, float]


class SuiteScore(IntervalRecord):
    """Diversity or separability, with how many models and benchmarks it was measured on."""

    benchmarks: NotRequired[int]
    models: int


class PairSquares(TypedDict):
    """Tables [benchmarks, benchmarks]. Only `shared` has a diagonal: each one's models."""

    benchmarks: list[BenchmarkRecord]
    shared: list[list[int]]
    value: Cells
    low: Cells
    high: Cells
    p: Cells
    sampling_error: Cells


class TopModels(TypedDict):
    """Tau among the best models, beside that of normal scores that agree as well overall."""

    sizes: list[int]
    tau: list[float | None]
    expected: list[float]
    expected_low: list[float]
    expected_high: list[float]


class Granularity(TypedDict):
    """Mean tau on random and on adjacent models, for each number of models."""

    sizes: list[int]
    pairs: int
    random: float
    adjacent: list[float | None]
    random_sd: list[float | None]


class RemedyAblation(TypedDict):
    """The deviation of one benchmark's correlations under each remedy, averaged over `targets`."""

    targets: int
    baseline: float
    aggregate_reference: float
    one_metric: float
    random_models: float
    all_three: float


class PooledScores(TypedDict):
    """The benchmarks, and the number of models, behind the granularity and the ablation."""

    benchmarks: list[str]
    models: int


class PaperAnalyses(TypedDict):
    """What a report shows beyond the ranking."""

    matrix: PairSquares
    top: dict[str, TopModels]
    pooled: PooledScores
    granularity: Granularity | None
    ablation: RemedyAblation | None


class DroppedColumn(TypedDict):
    """A catalog's copy of a benchmark, which gave way to that of another source."""

    benchmark: str
    source: str
    kept_source: str


class SourceRecord(TypedDict):
    """Where some of a catalog's scores come from. `date` is the day of the table, as YYYY-MM-DD."""

    name: str
    date: str
    licence: str
    credit: str
    added: bool


class JoinDetails(TypedDict):
    """All that was inferred, merged or dropped while the tables were read and joined."""

    notes: list[str]
    # 0.1.0 did not record the next four.
    chat_twins: NotRequired[dict[str, str]]
    """The user's names that match a base model, each with the chat model that it might mean."""
    matches: NotRequired[dict[str, list[str]]]
    """The catalog's entries for each of the user's models that it has."""
    overlaps: NotRequired[dict[str, int]]
    """How many of the user's models each catalog's aggregate holds, if one had to be chosen."""
    sources: NotRequired[list[SourceRecord]]
    unmatched: dict[str, list[str]]
    merged: dict[str, list[str]]
    dropped: list[DroppedColumn]
    catalog_notes: list[str]
    credit: str
    warnings: list[str]


class SuiteDetails(JoinDetails):
    """What the details of a ranking and of a matrix have in common."""

    untested: list[UntestedBenchmark]
    diversity: SuiteScore | None
    separability: dict[str, SuiteScore]


class RankingDetails(SuiteDetails):
    """The details of `rank`. Benchmarks come in the order of their ranks."""

    kind: Literal["rank"]
    benchmarks: list[RankedBenchmark]
    your_models: NotRequired[dict[str, list[str]]]  # 0.1.0 did not record them
    peers: PeerRecord | None
    aggregate: AggregateRanking
    analyses: NotRequired[PaperAnalyses]


class MatrixDetails(SuiteDetails, PairSquares):
    """The details of `matrix`."""

    kind: Literal["matrix"]


class RecommendedModel(TypedDict):
    """A model to evaluate, and how many references share enough models once it is added."""

    name: str
    benchmarks: int
    tier: int | None
    references_reached: int


class RecommendationDetails(JoinDetails):
    """The details of `recommend`. The counts are from before any model is added."""

    kind: Literal["recommend"]
    models: list[RecommendedModel]
    references: int
    references_reached: int
    evaluated: int
    aggregate: AggregateRanking


class CleanedDetails(TypedDict):
    """The details of `clean`. Scores and errors are [models, benchmarks]."""

    models: list[str]
    benchmarks: list[ColumnRecord]
    scores: Cells
    standard_errors: Cells | None
    notes: list[str]


class SourcesDetails(TypedDict):
    """The details of `add`, `remove` and `sources`. `folder` holds the added tables."""

    kind: Literal["sources"]
    sources: list[SourceRecord]
    folder: str
    notes: list[str]


class BenchmarkRanking(Result[RankingDetails]):
    """The Result of `rank`. Each benchmark's score is its correlation with the aggregate."""

    def tables(self) -> Tables:
        """Add `benchmarks`, `ranks`, `disagreements`, `aggregate`, `untested` and `models`."""
        rows, aggregate = self.details["benchmarks"], self.details["aggregate"]["scores"]
        return super().tables() | {
            "benchmarks": [_flat(row) for row in rows],
            "ranks": [
                {"benchmark": row["name"], "model": model, "rank": rank, "aggregate_rank": other}
                for row in rows
                if (ranks := row.get("ranks"))
                for model, rank, other in zip(
                    ranks["models"], ranks["own"], ranks["aggregate"], strict=True
                )
            ],
            "disagreements": [
                {"benchmark": row["name"], **far} for row in rows for far in row["disagreements"]
            ],
            "aggregate": [{"model": model, "value": value} for model, value in aggregate.items()],
            "untested": [_flat(row) for row in self.details["untested"]],
            "models": [
                {"model": model, "fate": fate, "taken_for": entry}
                for fate, models in self.details.get("your_models", {}).items()
                for model in models
                for entry in self.details.get("matches", {}).get(model, [None])
            ],
        }


class AgreementMatrix(Result[MatrixDetails]):
    """The Result of `matrix`. The scores are correlations, named `first vs second`."""

    def tables(self) -> Tables:
        """Add `pairs`, with a row for every two benchmarks, and `untested`."""
        names = [benchmark["name"] for benchmark in self.details["benchmarks"]]
        pairs = [
            {"first": names[i], "second": names[j]} | pair_record(self.details, i, j)
            for i, j in combinations(range(len(names)), 2)
        ]
        untested = [_flat(row) for row in self.details["untested"]]
        return super().tables() | {"pairs": pairs, "untested": untested}


class Recommendation(Result[RecommendationDetails]):
    """The Result of `recommend`. A model's score is the number of references that hold it."""

    def tables(self) -> Tables:
        """Add `models`, in the order in which to evaluate them."""
        return super().tables() | {"models": self.details["models"]}


class CleanedTable(Result[CleanedDetails]):
    """The Result of `clean`. Nothing is measured, so the whole table is in `details`."""

    def tables(self) -> Tables:
        """Give `scores`, with a row for each filled cell of the table, and `benchmarks`."""
        benchmarks, errors = self.details["benchmarks"], self.details["standard_errors"]
        scores = [
            {"model": model, "benchmark": benchmarks[j]["name"], "value": value}
            | {"standard_error": errors[i][j] if errors else None}
            for i, model in enumerate(self.details["models"])
            for j, value in enumerate(self.details["scores"][i])
            if value is not None
        ]
        return {"scores": scores, "benchmarks": benchmarks}

    def wide_rows(self) -> Iterator[list[str]]:
        """Yield a header, and then a row for each model with a bare number for each benchmark."""
        yield ["model", *(benchmark["name"] for benchmark in self.details["benchmarks"])]
        for model, scores in zip(self.details["models"], self.details["scores"], strict=True):
            yield [model, *("" if v is None else repr(v).removesuffix(".0") for v in scores)]

    def wide_csv(self) -> str:
        """Write the table as CSV, with a row for each model and a column for each benchmark."""
        return to_csv(self.wide_rows())


class CatalogSources(Result[SourcesDetails]):
    """The Result of `add`, `remove` and `sources`: what the catalog `recent` now holds."""

    def tables(self) -> Tables:
        """Give `sources`, with a row for each table."""
        return {"sources": self.details["sources"]}


def kind_of(result: Result) -> type[Result] | None:
    """Tell which subclass a stored Result of this benchmark belongs to."""
    if result.benchmark == "agreement-table":
        return CleanedTable
    kinds: dict[str, type[Result]] = {
        "rank": BenchmarkRanking,
        "matrix": AgreementMatrix,
        "recommend": Recommendation,
        "sources": CatalogSources,
    }
    return kinds.get(str(result.details.get("kind")))


def pair_record(squares: PairSquares, i: int, j: int) -> Any:
    """Gather what the square tables say of one pair of benchmarks."""
    keys = ("shared", "value", "low", "high", "p", "sampling_error")
    tables: Any = squares
    return {key: tables[key][i][j] for key in keys}


def nulls(values: ArrayLike) -> Any:
    """Turn an array into nested lists with None for NaN, which JSON does not have."""
    return np.where(np.isnan(values), np.array(None), values).tolist()


def _flat(row: BenchmarkRecord) -> dict[str, Any]:
    return {key: value for key, value in row.items() if not isinstance(value, list | dict)}
