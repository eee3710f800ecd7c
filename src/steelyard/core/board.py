"""The `Board` protocol and its records: all that a leaderboard server knows of a benchmark.

A board's module loads no torch. `verify` and `run` are jobs: they run in a child process or on a
cluster's worker, and import what they need there.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from pydantic import BaseModel, Field

from steelyard.core.errors import SteelyardError, count
from steelyard.core.intervals import Estimate
from steelyard.core.options import ProtocolName
from steelyard.core.result import Result, Score
from steelyard.core.view import View

DRAWS = 1000
"""How many bootstrap draws a measure has, if it has any."""

Form = Literal["files", "repository", "model", "responses"]
"""An uploaded folder, a folder on the hub, a model on the hub, or a model's uploaded responses."""


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong with a submission."""

    file: str
    """The file or the folder, from the top of the submission."""
    expected: str
    """Empty if `found` says it all, in whole sentences."""
    found: str
    rule: bool = False
    """Whether it only breaks a leaderboard's rule, so that the submission can still be scored."""

    def __str__(self) -> str:
        if not self.expected:
            return self.found if self.file == "." else f"{self.file}: {self.found}"
        where = "The folder" if self.file == "." else self.file
        return f"{where}: expected {self.expected}; found {self.found}."


def refuse(name: str, problems: Sequence[Problem]) -> None:
    """Raise one error that lists every problem, if there is any."""
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise SteelyardError(f"{name} has {count(len(problems), 'problem')}:{lines}")


@dataclass(frozen=True)
class About:
    """The text of a board's About page. A blank line starts a paragraph."""

    question: str
    method: str
    submitting: str
    citation: str
    """The BibTeX of the benchmark's own paper."""


@dataclass(frozen=True)
class Metric:
    """One of a board's tables, such as CPR."""

    key: str
    label: str
    caption: str
    """How the scores are made. Pages add the unit and the direction of the columns they show."""
    percent: bool = False
    digits: int = 2
    """The decimals shown, which are all that is ever published of a score on private data."""
    squashed: bool = False
    """Also show the mean of 1 / (1 + e^-x), which is MIB's "Score"."""
    references: tuple[str, ...] = ()
    """The labels in `Measure.beside` that depend on the items and not on the row, such as the
    score of guessing. A table shows each as a line of its own, without a rank."""
    shares: tuple[str, ...] = ()
    """The labels in `Measure.beside` that are shown in percent, whatever the score's unit."""
    chart: str = ""
    """The name of the chart on which a cell's page opens, if that is not `key`."""

    def unit(self, columns: Sequence["Column"]) -> str:
        """Say what the numbers of these columns are, as in "accuracy in percent"."""
        units = dict.fromkeys(column.unit or self.label for column in columns)
        return " and ".join(units) + " in percent" * self.percent

    def meaning(self, columns: Sequence["Column"]) -> str:
        """Give the unit and the direction of columns that have one direction."""
        return f"{self.unit(columns)}, {columns[0].better} is better"


class Column(BaseModel, frozen=True):
    """One column of a board's table."""

    metric: str
    key: str
    label: str
    task: str | None = None
    model: str | None = None
    """`task` and `model` are what the filters match."""
    better: Literal["higher", "lower"] = "higher"
    role: Literal["averaged", "apart", "overall"] = "averaged"
    """A row's average leaves out columns that stand `apart`, such as an error among accuracies.
    An `overall` column stands for the average while no filter hides a column."""
    unit: str = ""
    """What its numbers are, such as "accuracy". By default it is the metric's label."""


class Measure(BaseModel, frozen=True):
    """What one Result puts in one column."""

    column: Column
    score: Score
    spread: tuple[float, float] | None = None
    """The lowest and the highest of the values that the score averages."""
    items: str | None = None
    """A hash of the items. Measures of different items are never ranked together."""
    estimates: Sequence[Estimate] = Field(default_factory=list)
    """The score item by item, followed by any other score in which a row must lead as well before
    it is called better. Rows with neither these nor `draws` are put in plain order."""
    draws: Sequence[float] | None = None
    """In place of `estimates`, the score on `DRAWS` resamples of the items. The same `items` must
    give the same resamples, so that draws are paired across rows."""
    beside: Mapping[str, float] = Field(default_factory=dict)
    """Figures that are shown wherever the score is, by label. As a rule they have its unit."""


class Offer(BaseModel, frozen=True, extra="forbid"):
    """What an operator offers on one board."""

    cells: Sequence[str] = ()
    """As the board spells them. None named means the board's own default, which a CPU can run."""
    models: Sequence[str] = ()
    """The models that may be submitted, as shell patterns. None named means any."""
    data: str = "generated"
    """`generated` from the server's secret, `starter`, `official`, `open`, or a private folder."""
    protocol: ProtocolName = "corrected"
    limit: int | None = Field(default=None, gt=0)
    min_models: int = Field(default=1, ge=1)
    min_tasks: int = Field(default=1, ge=1)
    allow_code: bool = False
    device: str | None = None
    dtype: str | None = None
    settings: Mapping[str, Any] = Field(default_factory=dict)
    """The board's further options, such as the number of samples."""


@dataclass(frozen=True)
class Entry:
    """A submission's frozen content, as a job finds it."""

    form: Form
    folder: Path | None = None
    """The upload, for the forms `files` and `responses`."""
    address: str | None = None
    """The hub's id of a `model`, or of a `repository` followed by the folder in it, if any."""
    commit: str | None = None


@dataclass(frozen=True)
class Verdict:
    """What verifying a submission found."""

    cells: Sequence[str]
    """The cells to run, as one job each."""
    problems: Sequence[Problem] = ()
    """Any problem rejects the submission."""
    warnings: Sequence[str] = ()
    runs_code: bool = False


@dataclass(frozen=True)
class Workplace:
    """What the server gives a job besides the submission."""

    seed: int
    """Derived from the server's secret. It generates the private split and must reach no Result."""
    private: Path | None
    """The operator's folder, where `Offer.data` names one."""
    scratch: Path
    """A folder that outlives an attempt where it can, so that the next attempt resumes."""


@dataclass(frozen=True)
class Row:
    """A leaderboard row that was imported from files."""

    name: str
    results: Sequence[Result]
    description: str = ""


@runtime_checkable
class Board(Protocol):
    """A benchmark as a leaderboard."""

    name: str
    """`Result.benchmark`, and the path of its page."""
    title: str
    subject: Literal["method", "model"]
    """Whether a row is a method or a model."""
    about: About
    metrics: Sequence[Metric]
    forms: Sequence[Form]
    default: Offer

    def columns(self, offer: Offer) -> Sequence[Column]:
        """List a complete row's columns. Raises if the board cannot serve the offer."""

    def is_private(self, offer: Offer, form: Form) -> bool:
        """Tell whether `run` opens items that nobody but the operator may see."""

    def verify(self, entry: Entry, offer: Offer) -> Verdict:
        """Check a submission as the command line does, on public data alone."""

    def run(self, entry: Entry, cell: str, offer: Offer, workplace: Workplace) -> Result:
        """Score a submission on one cell."""

    def measures(self, result: Result) -> Sequence[Measure]:
        """Give what a Result puts in each column."""

    def conditions(self, result: Result) -> str:
        """Word the protocol, data, split and limit. Only rows with equal words rank together."""

    def redact(self, result: Result) -> Result:
        """Reduce a Result on private items to rounded aggregates, with no item, seed or path."""

    def view(self, result: Result) -> View:
        """Lay out a whole or a redacted Result."""

    def read(self, path: Path) -> Sequence[Row]:
        """Import our own Results or the published board's files, from a file or a folder."""
