"""The Result of each circuit command: the shape of its details, and its tidy tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, NotRequired

from pydantic import PrivateAttr
from typing_extensions import TypedDict

from steelyard.circuits.cells import INTERPBENCH, Cell, last_name, slug
from steelyard.circuits.records import (
    CellFields,
    CircuitDifference,
    FaithfulnessCurve,
    GridCell,
    GridFailure,
    GridMethod,
    MeasuredDetails,
    NamedScore,
    PartScore,
    PictureRecord,
    RepeatsRecord,
    ScoredRepeats,
    SizePoint,
    SubmittedCircuits,
    TaskAccuracy,
)
from steelyard.circuits.scoring import REPEATED, SIZES
from steelyard.core.errors import SteelyardError
from steelyard.core.gate import Gate
from steelyard.core.result import DetailsT, Result, Tables
from steelyard.core.result import check_finished as check_finished
from steelyard.models.names import short_name
from steelyard.tasks.mib import SubmissionVerdict, VerdictDetails
from steelyard.tasks.mib import check_valid as check_valid
from steelyard.tasks.tokens import UsedPairs

if TYPE_CHECKING:
    from steelyard.circuits.circuit import Circuit


class ScoredEdge(TypedDict):
    """One edge and its score."""

    source: str
    receiver: str
    score: float


class ScoredNode(TypedDict):
    """One node and its score, which is that of its strongest edge in a circuit of edges."""

    node: str
    score: float | None
    total: NotRequired[float]
    """The sum over its outgoing edges, where their scores can be added up."""


class CircuitSketch(TypedDict):
    """Enough of a circuit to draw it without its file."""

    strongest_edges: list[ScoredEdge]
    nodes: NotRequired[list[ScoredNode]]
    picture: NotRequired[PictureRecord]


class _ScoredDetails(TypedDict):
    """What the details of any scored circuit may hold."""

    warnings: list[str]
    submission: NotRequired[SubmittedCircuits]
    label: NotRequired[str]  # a user may set this, to name the circuit in tables and charts
    # A board adds these.
    cell: NotRequired[str]
    conditions: NotRequired[str]
    digits: NotRequired[int]


class DiscoveryDetails(CircuitSketch):
    """The details of a `Discovery`."""

    task: NotRequired[TaskAccuracy]
    repeats: NotRequired[RepeatsRecord]
    n_edges: int
    pairs: UsedPairs
    warnings: list[str]


class EvaluationDetails(CircuitSketch, _ScoredDetails, MeasuredDetails):
    """The details of an `Evaluation`: `curves` for a ranking, or the edge counts of one circuit."""

    curves: NotRequired[dict[str, FaithfulnessCurve]]
    sizes: NotRequired[list[SizePoint]]
    edges: NotRequired[float]
    flagged_edges: NotRequired[float]
    repeats: NotRequired[ScoredRepeats]
    circuit_hash: str | dict[str, str]


class MeasurementDetails(MeasuredDetails):
    """The details of a `Measurement`. `edges` counts the circuit's, after pruning."""

    action: Literal["keep", "knock_out"]
    named: list[str]
    counts: dict[str, int]
    edges: float
    random: list[float]
    """The faithfulness of each random circuit."""
    effects: NotRequired[list[NamedScore]]


class SmallestDetails(CircuitSketch, MeasuredDetails):
    """The details of `SmallestCircuit`. The task and the metric are those of the reported pairs."""

    search: list[SizePoint]
    count: int
    edges: float
    choosing_pairs: list[int]
    """The places, among the kept pairs, of those that chose the size."""
    verdict: Literal["within", "outside", "unclear"]


class PositionDetails(TypedDict):
    """The details of `PositionScores`. `positions` has the nodes' parts, in order."""

    parts: list[str]
    positions: list[PartScore]
    task: NotRequired[TaskAccuracy]
    pairs: UsedPairs
    warnings: list[str]


class PublishedCurvesDetails(_ScoredDetails):
    """The details of `PublishedCurves`."""

    curves: dict[str, FaithfulnessCurve]
    task: NotRequired[TaskAccuracy]
    pairs: NotRequired[UsedPairs]
    seen_pairs: NotRequired[int | None]


class RocRates(TypedDict):
    """True and false positive rates along an ROC curve."""

    tpr: list[float]
    fpr: list[float]


class RocPoints(RocRates):
    """MIB's ten greedy circuits, measured against the true edges."""

    sizes: list[float]
    edges: list[int]
    precision: list[float | None]
    recall: NotRequired[list[float]]


class RecoveryDetails(_ScoredDetails):
    """The details of a `Recovery`. Redaction leaves out the hash."""

    roc: RocPoints
    rank_roc: RocRates
    n_edges: int
    n_true_edges: int
    circuit_hash: NotRequired[str]


class DrawingDetails(CircuitSketch):
    """The details of a `Drawing`."""

    file: str | None
    graph: str
    circuit_hash: str
    ranked: bool
    n_flagged: int
    warnings: list[str]


class EnsembleMember(TypedDict):
    """One of the circuits that were averaged."""

    name: str
    hash: str
    weight: float
    mean_magnitude: float


class EnsembleDetails(CircuitSketch):
    """The details of an `EnsembleDiscovery`."""

    graph: str
    members: list[EnsembleMember]
    warnings: list[str]


class SublayerLoss(TypedDict):
    """The cross-entropy with one sublayer replaced by its mean, and by its trained vectors."""

    sublayer: str
    mean: float
    optimal: float


class AblationDetails(TypedDict):
    """The details of an `AblationTraining`."""

    losses: list[SublayerLoss]
    pairs: UsedPairs
    warnings: list[str]


class CircuitComparisonDetails(TypedDict):
    """The details of a `CircuitComparison`. `runs` holds each circuit's whole Result."""

    runs: dict[str, dict[str, Any]]
    differences: list[CircuitDifference]
    models: NotRequired[dict[str, str]]
    """The label of each run's model, if there are several models."""
    warnings: list[str]
    gate: NotRequired[Gate]


class GridDetails(_ScoredDetails):
    """The details of a `GridResult`. A run has `methods`, and a submission has `submission`."""

    rows: list[str | None]
    columns: list[CellFields]
    cells: list[GridCell]
    failures: list[GridFailure]
    skipped: NotRequired[list[CellFields]]
    methods: NotRequired[dict[str, GridMethod]]
    revisions: NotRequired[dict[str, str]]
    """The revision behind each label of a model, if the run has several."""


class CircuitVerdictDetails(VerdictDetails):
    """The details of a `CircuitVerdict`."""

    submission: SubmittedCircuits


_LISTS = ("members", "losses", "sizes", "effects", "search", "positions")


class CircuitResult(Result[DetailsT], Generic[DetailsT]):
    """The base of the Results here, which makes tables of whatever their details hold."""

    benchmark: str = "circuits"

    def tables(self) -> Tables:
        """Add those that the details hold, such as `curve`, `pairs`, `edges` and `stability`."""
        details: Any = self.details
        tables = super().tables()
        if "curves" in details:
            tables["curve"] = _curve_rows(details["curves"])
        if "per_example" in details:
            tables["pairs"] = list(_pair_rows(details["per_example"]))
        if "repeats" in details:
            tables["stability"] = details["repeats"]["stability"]
        if areas := details.get("repeats", {}).get("areas"):
            each = enumerate(zip(*areas.values(), strict=True))
            tables["repeats"] = [{"repeat": i, **dict(zip(areas, v, strict=True))} for i, v in each]
        if "roc" in details:
            tables["roc"] = _by_size(details["roc"])
        if "nodes" in details:
            tables["nodes"] = [{"rank": i, **n} for i, n in enumerate(ranked(details["nodes"]), 1)]
        listed = {"edges": "strongest_edges"} | {key: key for key in _LISTS}
        return tables | {name: details[key] for name, key in listed.items() if details.get(key)}


class Discovery(CircuitResult[DiscoveryDetails]):
    """The record of `discover`, which a Circuit holds as its `discovery`."""


class EnsembleDiscovery(CircuitResult[EnsembleDetails]):
    """The record of `ensemble`, which a Circuit holds as its `discovery`."""


class Evaluation(CircuitResult[EvaluationDetails]):
    """The Result of `evaluate` or `evaluate_members`."""


class Measurement(CircuitResult[MeasurementDetails]):
    """The Result of `measure`."""


class SmallestCircuit(CircuitResult[SmallestDetails]):
    """The Result of `smallest`."""

    _circuit: Any = PrivateAttr(None)

    @property
    def circuit(self) -> "Circuit":
        """The circuit that was chosen. It is saved by `out`, and not with the Result."""
        if self._circuit is None:
            raise SteelyardError("A saved Result has no circuit. Load the file that `out` wrote.")
        return self._circuit


class PositionScores(CircuitResult[PositionDetails]):
    """The Result of `score_positions`."""


class PublishedCurves(CircuitResult[PublishedCurvesDetails]):
    """An evaluation that a board has redacted, or has imported from MIB's leaderboard."""


class Recovery(CircuitResult[RecoveryDetails]):
    """The Result of `auroc`."""


class Drawing(CircuitResult[DrawingDetails]):
    """The Result of `draw`."""


class AblationTraining(CircuitResult[AblationDetails]):
    """The record of `train_ablation`."""


class CircuitVerdict(SubmissionVerdict[CircuitVerdictDetails]):
    """The Result of `verify_submission` or `export_submission`."""

    benchmark: str = "circuits"

    def tables(self) -> Tables:
        """Add the table `circuits`, of the valid folders."""
        columns = ("task", "model", "folder", "form")
        circuits: list[Any] = self.details["submission"]["circuits"]
        return super().tables() | {"circuits": [{k: c[k] for k in columns} for c in circuits]}


class CircuitComparison(CircuitResult[CircuitComparisonDetails]):
    """The Result of `compare`."""

    def runs(self) -> dict[str, Evaluation]:
        """Give each circuit's evaluation, by name."""
        return {name: Evaluation(**record) for name, record in self.details["runs"].items()}

    def tables(self) -> Tables:
        """Add each circuit's `curve`, and the `differences` with their overlap at each size."""
        curve = [
            {"circuit": name} | row
            for name, run in self.runs().items()
            for row in _curve_rows(over_repeats(run).details["curves"])
        ]
        differences = [
            {
                "first": pair["first"],
                "second": pair["second"],
                "ranking": ranking,
                **shared,
                **point,
            }
            for pair in self.details["differences"]
            for ranking, points in pair["faithfulness"].items()
            for point, shared in zip(
                points, _by_size((pair["overlap"] or {}).get(ranking, {})), strict=True
            )
        ]
        return super().tables() | {"curve": curve, "differences": differences}


class ScoredCell(NamedTuple):
    """One method's Result on one cell."""

    method: str | None
    cell: Cell
    result: Result


class GridResult(CircuitResult[GridDetails]):
    """The Result of `run_grid` or `evaluate_submission`: a row for each method, over many cells."""

    def cells(self) -> list[ScoredCell]:
        """Give the Result of each method on each cell that it finished."""
        return [
            ScoredCell(entry["method"], Cell.of(entry), Result(**entry["result"]).typed())
            for entry in self.details["cells"]
        ]

    @property
    def failures(self) -> list[str]:
        """A sentence for each cell that failed."""
        failed = self.details["failures"]
        return [f"{score_name(f['method'], Cell.of(f))}: {f['reason']}" for f in failed]

    def check(self) -> None:
        """Raise one error that lists the cells that failed, if any did."""
        if lines := "".join(f"\n  {failure}" for failure in self.failures):
            raise SteelyardError(
                f"Some cells failed. The others are kept, and running again tries these:{lines}"
            )

    def tables(self) -> Tables:
        """Add the scores by method, task and model as `cells`, and their curves as `curve`."""
        scores: list[dict[str, Any]] = []
        curve: list[dict[str, Any]] = []
        for method, cell, result in self.cells():
            place = {"method": method, **cell._asdict()}
            scores += [place | {"score": name, **dict(s)} for name, s in result.scores.items()]
            curve += [place | row for row in _curve_rows(result.details.get("curves", {}))]
        return super().tables() | {"cells": scores, "curve": curve}


# The first of these keys that a Result's details have tells its kind.
_KINDS: dict[str, type[Result]] = {
    "cells": GridResult,
    "roc": Recovery,
    "ranked": Drawing,
    "members": EnsembleDiscovery,
    "differences": CircuitComparison,
    "problems": CircuitVerdict,
    "losses": AblationTraining,
    "action": Measurement,
    "search": SmallestCircuit,
    "positions": PositionScores,
    "metric": Evaluation,
    "curves": PublishedCurves,
    "strongest_edges": Discovery,
}


def kind_of(result: Result) -> type[Result] | None:
    """Tell a circuit Result's class from the keys of its details."""
    return next((kind for key, kind in _KINDS.items() if key in result.details), None)


def node_scores(nodes: Sequence[ScoredNode]) -> list[ScoredNode]:
    """Give each node the score that ranks it: its total, if it has one."""
    return [{"node": node["node"], "score": node.get("total", node["score"])} for node in nodes]


def ranked(nodes: Sequence[ScoredNode]) -> list[ScoredNode]:
    """Order the heads and MLPs by the magnitude of that score. Those without one come last."""
    listed = [node for node in node_scores(nodes) if node["node"] != "input"]
    return sorted(listed, key=lambda node: 1 if node["score"] is None else -abs(node["score"]))


def over_repeats(run: Result) -> Result:
    """Put the means over a circuit's repeats, if it has any, in place of its scores and curves."""
    if "repeats" not in run.details:
        return run
    scores = {name: run.scores[REPEATED + name] for name in run.details["repeats"]["areas"]}
    details = run.details | {"curves": run.details["repeats"]["curves"]}
    return run.model_copy(update={"scores": scores, "details": details})


def score_name(method: str | None, *parts: object) -> str:
    """Name a score of a grid, such as `eap/ioi/gpt2/cpr`. A submission has no method."""
    return "/".join(map(str, parts if method is None else (method, *parts)))


def cell_of_result(result: Result) -> Cell:
    """Find the cell that one circuit was scored on."""
    details, source = result.details, result.provenance
    if "cell" in details:
        return Cell(*details["cell"].split("/"))
    if "roc" in details:
        return Cell("ioi", INTERPBENCH)
    for circuit in details.get("submission", {}).get("circuits", ()):
        return Cell(str(source.task), circuit["model"])
    model = source.model or "model"
    return Cell(str(source.task), short_name(model) or slug(last_name(model)))


def _by_size(lists: Mapping[str, Any]) -> list[dict[str, Any]]:
    columns = {k: v for k, v in lists.items() if isinstance(v, list) and k != "sizes"}
    return [{"size": size} | {k: v[i] for k, v in columns.items()} for i, size in enumerate(SIZES)]


def _curve_rows(curves: Mapping[str, FaithfulnessCurve]) -> list[dict[str, Any]]:
    return [{"ranking": name} | row for name, curve in curves.items() for row in _by_size(curve)]


def _pair_rows(values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for name, held in values.items():
        by_size = zip(SIZES, held, strict=True) if name in ("cpr", "cmd") else [(None, held)]
        for size, metrics in by_size:
            for pair, metric in enumerate(metrics):
                yield {"pair": pair, "circuit": name, "size": size, "metric": metric}
