"""The kinds of Result that the causal track gives, with their details and tidy tables."""

from typing import Any, Final, Literal, NotRequired

from pydantic import ValidationError
from typing_extensions import TypedDict

from steelyard.causal.sites import Run, Site, spell
from steelyard.core.errors import SteelyardError, explain
from steelyard.core.gate import Gate
from steelyard.core.result import Result, ScoreRecord, Tables
from steelyard.core.result import check_finished as check_finished
from steelyard.tasks.mib import SubmissionVerdict, VerdictDetails
from steelyard.tasks.mib import check_valid as check_valid

BASELINES: Final = ("control", "full_vector")
"""Beside a method are scored a random subspace of its size, and the whole vector."""


class SiteScore(ScoreRecord):
    """The score of one patched run, overall and on each counterfactual set."""

    sets: dict[str, float]


class PatchedRun(SiteScore):
    """One patched run, of one site or several. `layer` is the first, or None for MIB's heads."""

    sites: list[str]
    layer: int | None
    position: str
    features: int
    parameters: int
    control: NotRequired[float]
    full_vector: NotRequired[float]


def sites_of(run: PatchedRun) -> Run:
    """Read the sites of a patched run."""
    return tuple(map(Site.parse, run["sites"]))


class SetCounts(TypedDict):
    """How many pairs of a set were read, kept by the filter, and used after balancing."""

    total: int
    kept: int
    used: int


class SiteSelection(TypedDict):
    """How the site of `selected` was chosen. `sites` are indices into the details' `sites`."""

    on: Literal["validation", "other half"] | None
    sites: list[int]
    sets: NotRequired[dict[str, SetCounts]]
    scores: NotRequired[list[float]]


class Coefficients(TypedDict):
    """IOI's linear model and its R²."""

    bias: float
    token_coeff: float
    position_coeff: float
    score: float | None


class PairScores(TypedDict):
    """Each scored pair's row, the index of its set, and its part in the main scores."""

    row: list[int]
    set: list[int]
    selected: NotRequired[list[float]]
    best: NotRequired[list[float]]
    average: NotRequired[list[float]]
    pair: NotRequired[list[str]]
    """A digest of the set, the prompts and the label, by which two Results are paired."""


class TrainingRecord(TypedDict):
    """The training data, and each run's losses. A held-out loss is a [step, loss] pair."""

    data_hash: str
    sets: dict[str, SetCounts]
    steps: int
    losses: list[list[float]]
    held_out_losses: NotRequired[list[list[list[float]]]]
    autoencoders: dict[str, str]


class CellSummary(TypedDict):
    """What every Result of one task and variable says."""

    method: str
    variable: str
    metric: str
    covers_every_layer: bool
    warnings: list[str]


class CellDetails(CellSummary):
    """The details of a sweep, a training run or an evaluation. Redaction drops the optional."""

    sets: dict[str, SetCounts]
    rows_outside_the_task: int
    sites: list[PatchedRun]
    best: int
    selection: SiteSelection | None
    linear_model: Coefficients | None
    model_class: NotRequired[str]
    items: NotRequired[PairScores]
    items_by_site: NotRequired[list[str | list[float]]]
    """Each run's held-out score on each of the `items`. Accuracies are a text of 0 and 1."""
    training: NotRequired[TrainingRecord | None]
    unseen: NotRequired[list[SiteScore] | None]
    """The cross-validated score of each run, if the scored pairs were trained on."""
    trained_on: NotRequired[float]
    """The share of the scored pairs that were trained on, without cross-validation."""


class CausalResult(Result[CellDetails]):
    """The scores of one method for one variable of a task on one model."""

    @property
    def held_out_runs(self) -> list[PatchedRun]:
        """The patched runs, with their cross-validated scores if those pairs were trained on."""
        runs, unseen = self.details["sites"], self.details.get("unseen")
        return [{**a, **b} for a, b in zip(runs, unseen, strict=True)] if unseen else runs

    @property
    def selected_indices(self) -> list[int]:
        """The indices of the selected runs: one, or one for each half of the rows."""
        selection = self.details["selection"]
        return selection["sites"] if selection else [self.details["best"]]

    def tables(self) -> Tables:
        """Add the tables `sites`, `site_sets`, `sets`, `pairs` and `losses`."""
        details, runs = self.details, self.held_out_runs
        names, sets = [" ".join(run["sites"]) for run in runs], list(details["sets"])
        columns: dict[str, Any] = dict(details.get("items", {}))
        pairs = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        curves = training["losses"] if (training := details.get("training")) else []
        return super().tables() | {
            "sites": [
                {"site": name}
                | {k: v for k, v in run.items() if k not in ("sites", "sets")}
                | {"component": "+".join(dict.fromkeys(site.kind for site in sites_of(run)))}
                | {"patch": spell(sites_of(run))}
                for name, run in zip(names, runs, strict=True)
            ],
            "site_sets": [
                {"site": name, "set": key, "value": value}
                for name, run in zip(names, runs, strict=True)
                for key, value in run["sets"].items()
            ],
            "sets": [{"set": name, **counts} for name, counts in details["sets"].items()],
            "pairs": [pair | {"set": sets[pair["set"]]} for pair in pairs],
            "losses": [
                {"site": name, "step": step, "loss": loss}
                for name, curve in zip(names, curves, strict=False)
                for step, loss in enumerate(curve, 1)
            ],
        }


class RedactedCausalResult(CausalResult):
    """A cell as a leaderboard publishes it for private data: rounded, and without its pairs."""


class PublishedSite(ScoreRecord):
    """A site's score in one of MIB's result files."""

    layer: int | None
    position: str


class PublishedCellDetails(CellSummary):
    """The details of a cell that was imported from MIB's files."""

    published: bool
    sites: list[PublishedSite]


class PublishedCausalResult(Result[PublishedCellDetails]):
    """What one of MIB's result files says about a cell."""

    def tables(self) -> Tables:
        """Add the table `sites`."""
        return super().tables() | {"sites": self.details["sites"]}


class ValidCellRecord(TypedDict):
    """A cell that passed verification. `official` says whether MIB's leaderboard has it."""

    name: str
    folder: str
    task: str
    variable: str
    method: str
    model: str
    architecture: str
    layout: str
    official: bool
    sites: list[str]
    layers: list[int]
    n_layers: int
    n_parameters: int
    coefficients: Coefficients | None


class CausalSubmissionRecord(TypedDict):
    """Where a submission came from, and what it holds."""

    source: str
    commit: str | None
    scripts: list[str]
    runs_code: NotRequired[bool]
    cells: list[ValidCellRecord]


class CausalVerdictDetails(VerdictDetails):
    """The details of `verify_submission` and `export_submission`."""

    submission: CausalSubmissionRecord


class CausalVerdict(SubmissionVerdict[CausalVerdictDetails]):
    """Whether a submission is valid, and all that is wrong with it."""

    def tables(self) -> Tables:
        """Add the table `cells`."""
        cells = self.details["submission"]["cells"]
        rows = [{k: v for k, v in c.items() if isinstance(v, str | int)} for c in cells]
        return super().tables() | {"cells": rows}


class CausalSubmissionDetails(TypedDict):
    """The details of `evaluate_submission`: each cell's whole Result, or why it has none."""

    submission: CausalSubmissionRecord
    cells: dict[str, dict[str, Any]]
    failures: dict[str, str]
    warnings: list[str]


class CausalSubmissionResult(Result[CausalSubmissionDetails]):
    """The scores of every cell of a submission."""

    @property
    def cells(self) -> dict[str, CausalResult]:
        """The Result of each cell that was scored, by the cell's name."""
        return {name: CausalResult(**record) for name, record in self.details["cells"].items()}

    @property
    def failures(self) -> list[str]:
        """The name of each cell that failed, with the reason."""
        return [f"{name}: {reason}" for name, reason in self.details["failures"].items()]

    def validate_details(self) -> None:
        """Check the details, and those of each cell."""
        super().validate_details()
        try:
            cells = self.cells
        except ValidationError as error:
            raise SteelyardError(f"A cell's result is damaged ({explain(error)}).") from error
        for cell in cells.values():
            cell.validate_details()

    def check(self) -> None:
        """Raise one error that lists the cells that failed, if any did."""
        if self.failures:
            opening = "The other cells are kept. Running again tries those that failed:"
            raise SteelyardError("\n  ".join([opening, *self.failures]))

    def tables(self) -> Tables:
        """Join the tables of all cells, with a column `cell`."""
        joined: dict[str, Any] = {}
        for name, cell in self.cells.items():
            for table, rows in cell.tables().items():
                joined.setdefault(table, []).extend({"cell": name, **row} for row in rows)
        return joined


class MibAggregate(TypedDict):
    """One method's figures for a cell, under MIB's names. Only Steelyard writes the optional."""

    selected: NotRequired[ScoreRecord | None]
    average_accuracy: float
    highest_accuracy: float
    method_name: str
    model_name: str
    task_name: str
    target_variables: str
    layers: NotRequired[int | None]


class AggregatedCell(MibAggregate):
    """A cell of an aggregate, with the name of its metric."""

    metric: str


class AggregateDetails(TypedDict):
    """The details of `aggregate_upstream_results`."""

    aggregated: list[AggregatedCell]
    warnings: list[str]


class CausalAggregate(Result[AggregateDetails]):
    """The figures of MIB's result files."""

    def tables(self) -> Tables:
        """Add the table `cells`."""
        rows = [
            {**cell, "selected": selected["value"] if (selected := cell.get("selected")) else None}
            for cell in self.details["aggregated"]
        ]
        return super().tables() | {"cells": rows}


class Difference(ScoreRecord):
    """The second run's score less the first's, on the pairs that all the runs scored."""

    first: str
    second: str
    score: str
    """`selected`, `best`, `average`, or a site as `--sites` writes it."""
    first_value: float
    second_value: float
    ahead: str


class CausalComparisonDetails(TypedDict):
    """The details of `compare`."""

    variable: str
    metric: str
    pairs: int
    compared: dict[str, dict[str, Any]]
    """Each run's method, number of scored pairs, selected patches and provenance, by its name."""
    differences: list[Difference]
    site_differences: list[Difference]
    warnings: list[str]
    gate: NotRequired[Gate]


class CausalComparison(Result[CausalComparisonDetails]):
    """The paired differences between runs."""

    def tables(self) -> Tables:
        """Add the tables `differences` and `sites`."""
        details = self.details
        found = {"differences": details["differences"], "sites": details["site_differences"]}
        return super().tables() | found


def kind_of(result: Result) -> type[Result] | None:
    """Tell the kind of a causal Result from the keys of its details."""
    kinds: dict[str, type[Result]] = {
        "problems": CausalVerdict,
        "compared": CausalComparison,
        "submission": CausalSubmissionResult,
        "aggregated": CausalAggregate,
        "published": PublishedCausalResult,
        "digits": RedactedCausalResult,
        "sites": CausalResult,
    }
    return next((kind for key, kind in kinds.items() if key in result.details), None)
