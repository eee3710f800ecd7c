"""The record that every run returns: its scores, its details and where they came from."""

import json
import platform
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Any, Generic, Self, cast, get_args

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, TypeAdapter, ValidationError
from typing_extensions import TypedDict, TypeVar

from steelyard.core.errors import GateError, SteelyardError, choose, explain
from steelyard.core.files import (
    StrPath,
    as_path,
    check_name,
    is_figure,
    load_record,
    write_atomically,
)
from steelyard.core.markdown import markdown
from steelyard.core.options import Options, ProtocolName
from steelyard.core.tables import to_csv
from steelyard.core.view import Chart, Grid, View, latex_tabular, notebook_html, report_html

if TYPE_CHECKING:
    import pandas as pd

__version__ = version("steelyard")

FORMAT = 1
MAX_MB = 512

DetailsT = TypeVar("DetailsT", default=Any)

Tables = dict[str, Sequence[Mapping[str, Any]]]
"""Tidy tables by name. Each row is one observation, and maps a column's name to its value."""

# The package that knows each benchmark's Results. It is imported only when one is met.
_PACKAGES = {
    **{name: name for name in ("circuits", "causal", "robustness", "humanlike", "agreement")},
    "agreement-table": "agreement",
    **dict.fromkeys(("demo", "report", "doctor", "data"), "app"),
}
_SCORES_IN_REPR = 6


def choose_protocol(name: str) -> ProtocolName:
    """Find the protocol that `name` spells."""
    return cast(ProtocolName, choose("protocol", name, get_args(ProtocolName)))


class Score(BaseModel, frozen=True):
    """A measured value and its 95% interval. The bounds are None where there is no interval."""

    value: FiniteFloat
    low: FiniteFloat | None = None
    high: FiniteFloat | None = None

    def __str__(self) -> str:
        return format_score(self)

    def record(self) -> "ScoreRecord":
        """Give the Score as a Result's details store it."""
        return {"value": self.value, "low": self.low, "high": self.high}


class ScoreRecord(TypedDict):
    """A Score as a Result's details store it."""

    value: float
    low: float | None
    high: float | None


@cache
def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in ("steelyard", "torch", "transformers", "numpy", "scipy"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


class Provenance(BaseModel):
    """What a Result was measured on, and how to measure it again."""

    model: str | None = None
    model_commit: str | None = None
    """None for a model from a folder or from memory. An adapter's is followed by a colon and the
    commit of its base, if that is on the hub."""
    task: str | None = None
    data: str | None = None
    """`official`, `starter`, or the user's path."""
    data_hash: str | None = None
    """The SHA-256 of the examples that were used, whatever their order or file format."""
    split: str | None = None
    protocol: ProtocolName = "corrected"
    settings: dict[str, Any] = Field(default_factory=dict)
    seed: int | None = None
    dtype: str | None = None
    device: str | None = None
    versions: dict[str, str] = Field(default_factory=lambda: dict(_versions()))
    command: str | None = None
    """None when the model, the data or a circuit existed only in memory."""

    @property
    def is_from_hub(self) -> bool:
        """Whether `model` is a hub id. An adapter in a folder has only its base's commit."""
        return bool((self.model_commit or "").partition(":")[0])

    @classmethod
    def of(cls, words: Sequence[StrPath] | None, options: Options, **facts: Any) -> Self:
        """Record a run from its options.

        Args:
            words: what follows `steelyard` in the command, before the flags. With None, the run
                is recorded as one that no command can repeat.
            facts: what the run found out. A fact may be a field of the provenance, such as
                `data_hash`, or the real value of an option, such as the device that "auto" chose.
                `settings` is added to the settings of the options.
        """
        settings, declared = facts.pop("settings", {}), type(options).model_fields.keys()
        if unknown := facts.keys() - cls.model_fields.keys() - declared:
            raise TypeError(f"Neither an option nor a field of the provenance: {sorted(unknown)}")
        found = {"revision": facts["model_commit"]} | facts if "model_commit" in facts else facts
        used = options.model_copy(update={name: found[name] for name in found.keys() & declared})
        fields = {
            name: value for name, value in [*used, *facts.items()] if name in cls.model_fields
        }
        command = None if words is None else used.command([str(word) for word in words])
        return cls(**{"settings": used.settings() | settings, "command": command} | fields)


class Result(BaseModel, Generic[DetailsT]):
    """The scores of a run, with its details and its provenance.

    Each benchmark's `results.py` has a subclass for each kind of run. The subclass names the
    `TypedDict` of its details, and may add to `tables` and `failures`.
    """

    model_config = ConfigDict(defer_build=True)

    format: int = FORMAT
    benchmark: str
    scores: dict[str, Score]
    if TYPE_CHECKING:
        details: DetailsT = Field(default=cast(Any, None))
    else:
        # Given the TypedDict, pydantic would reorder keys, drop unknown ones and turn 2 into 2.0.
        details: dict[str, Any] = Field(default_factory=dict)
    provenance: Provenance

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Read a saved Result, as the subclass of its kind."""
        plain = load_record(Result, as_path(path), "result", FORMAT, limit_mb=MAX_MB)
        try:
            result = plain.typed()
        except SteelyardError as error:
            raise SteelyardError(f"{path}: {error}") from error
        if not isinstance(result, cls):
            raise SteelyardError(f"{path} holds another kind of result than {cls.__name__}.")
        return result

    def save(self, path: StrPath) -> None:
        """Write the Result to a JSON file, which `Result.load` reads."""
        check_name(path, "JSON")
        write_atomically(path, self.to_json() + "\n")

    def typed(self) -> "Result":
        """Give this Result as the subclass of its kind, after checking its details against it.

        A Result of a kind that Steelyard does not know, such as a plug-in's, stays as it is.
        """
        if self.benchmark not in _PACKAGES:
            return self
        kind = _module(self.benchmark, "results").kind_of(self)
        if kind is None or isinstance(self, kind):
            return self
        result: Result = kind.model_construct(**dict(self))
        result.validate_details()
        return result

    def validate_details(self) -> None:
        """Raise if the details do not fit the `TypedDict` that this subclass names."""
        try:
            _details_adapter(type(self)).validate_python(self.details)
        except ValidationError as error:
            raise SteelyardError(f"The result's details are damaged ({explain(error)}).") from error

    @property
    def failures(self) -> list[str]:
        """A sentence for each part of the run that failed. The scores cover the other parts."""
        return []

    def check(self) -> None:
        """Raise a `SteelyardError` if any part of the run failed, or a gate did not pass."""
        if failures := self.typed().failures:
            raise SteelyardError("\n".join(failures))
        if (gate := self._gate()) and gate["verdict"] != "passed":
            raise GateError(gate["message"], gate["exit_status"])

    def view(self) -> View:
        """Lay the Result out as the tables and charts of the terminal, reports and the site.

        The work is done by `view` in the benchmark's `views.py`, which is imported only now.
        """
        result = self.typed()
        if self.benchmark in _PACKAGES and _module(self.benchmark, "results").kind_of(result):
            return _module(self.benchmark, "views").view(result)
        if gate := self._gate():  # of runs that could not be compared at all
            verdict = Grid(f"Gate {gate['verdict']}", (), [], gate["message"])
            return View(f"{self.benchmark} compare", "", [], verdict=verdict)
        rows = [(name, format_score(score)) for name, score in self.scores.items()]
        scores = Grid("Scores", ("Score", "Value [95% interval]"), rows)
        return View(self.benchmark, self._subject(), [scores], [provenance_grid(self.provenance)])

    def figures(self) -> dict[str, Chart]:
        """Give the Result's charts by their names, with the main one first."""
        return self.view().figures()

    def save_figure(self, path: StrPath, name: str | None = None, *, bare: bool = False) -> None:
        """Write one of the `figures`, by default the main one, as SVG, PDF or PNG by the suffix.

        With `bare`, it has no title or caption, for a paper that gives its own.
        """
        self.view().figure(name).save(path, bare=bare)

    def tables(self) -> Tables:
        """Give the rows of each table that `to_frame`, `to_csv` and `to_latex` can write."""
        named = self.provenance.model_dump(include={"model", "task"}, exclude_none=True)
        rows = [named | {"score": name} | dict(score) for name, score in self.scores.items()]
        gate = self._gate()
        return {"scores": rows} | ({"gate": gate["scores"]} if gate else {})

    def to_frame(self, table: str = "scores") -> "pd.DataFrame":
        """Give the scores, or another of the Result's `tables`, as a tidy pandas DataFrame."""
        import pandas as pd

        header, rows = self._table(table)
        return pd.DataFrame(rows, columns=header)

    def to_csv(self, path: StrPath | None = None, *, table: str = "scores") -> str:
        """Give a table as CSV with every digit, and write it to `path` if there is one."""
        header, rows = self._table(table)
        return _written(path, "CSV", to_csv([header, *rows]))

    def to_latex(
        self, path: StrPath | None = None, *, table: str = "scores", digits: int = 3
    ) -> str:
        """Give a table as a booktabs `tabular`, and write it to `path` if there is one."""
        return _written(path, "LaTeX", latex_tabular(*self._table(table), digits=digits))

    def to_markdown(self, path: StrPath | None = None) -> str:
        """Give the tables as Markdown for a pull request, and write it to `path`, if any."""
        return _written(path, "Markdown", markdown(self.view()))

    def to_json(self) -> str:
        """Give the whole Result as JSON."""
        # pydantic would write a NaN in `details` as null, but a NaN is a bug and must be loud.
        return json.dumps(self.model_dump(), indent=2, allow_nan=False)

    def _gate(self) -> Any:
        """Give the record that `core.gate.judge` made, if this is a comparison that has one."""
        return cast(Any, self.details).get("gate") if self.benchmark in _PACKAGES else None

    def _table(self, name: str) -> tuple[list[str], list[list[Any]]]:
        tables = self.typed().tables()
        rows = tables[choose("table", name, tables)]
        header = list(dict.fromkeys(column for row in rows for column in row))
        if not rows and name == "scores":
            header = ["score", *Score.model_fields]
        return header, [[row.get(column) for column in header] for row in rows]

    def _subject(self) -> str:
        return ", ".join(filter(None, [self.provenance.model, self.provenance.task]))

    def _repr_html_(self) -> str:
        return notebook_html(self.view())

    def __repr__(self) -> str:
        scores = [f"{name} {format_score(score)}" for name, score in self.scores.items()]
        if len(scores) > _SCORES_IN_REPR:
            scores[_SCORES_IN_REPR:] = [f"and {len(scores) - _SCORES_IN_REPR:,} more"]
        parts = filter(None, [self.benchmark, self._subject(), ", ".join(scores)])
        return f"<{type(self).__name__}: {'; '.join(parts)}>"

    __str__ = __repr__

    def __eq__(self, other: object) -> bool:
        """Compare what would be saved, whichever subclass holds it."""
        return isinstance(other, Result) and dict(self) == dict(other)


def check_finished(result: Result) -> None:
    """Raise a `SteelyardError` if any part of a run failed. This is `result.check()`."""
    result.check()


def write_report(view: Result | View, path: StrPath) -> None:
    """Write a Result, or a View of one, as an HTML file that opens without a network.

    A name that ends in .svg, .pdf or .png gets the main figure alone.
    """
    view = view if isinstance(view, View) else view.view()
    if is_figure(path):
        view.figure().save(path)
    else:
        _written(path, "HTML", report_html(view))


def format_score(score: Score, digits: int = 3, *, percent: bool = False) -> str:
    """Write a score as "0.512 [0.480, 0.544]", or in percent as "51.2 [48.0, 54.4]"."""
    ends = score.value, score.low, score.high
    shown = [f"{end * (100 if percent else 1):z.{digits}f}" for end in ends if end is not None]
    return "{} [{}, {}]".format(*shown) if len(shown) == 3 else shown[0]


def provenance_grid(provenance: Provenance) -> Grid:
    """Lay a provenance out as the table at the foot of a report."""

    def lines(record: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for key, value in record.items():
            if key == "versions":
                yield key, ", ".join(f"{name} {number}" for name, number in value.items())
            elif isinstance(value, dict):
                yield from lines(value)
            elif value is not None:
                yield key.replace("_", " "), str(value)

    return Grid("Provenance", (), list(lines(provenance.model_dump())), numeric=False)


def _module(benchmark: str, name: str) -> Any:
    return import_module(f"steelyard.{_PACKAGES[benchmark]}.{name}")


@cache
def _details_adapter(kind: type[Result]) -> TypeAdapter[Any]:
    for base in kind.__mro__:
        if named := getattr(base, "__pydantic_generic_metadata__", {}).get("args"):
            return TypeAdapter(named[0])
    return TypeAdapter(Any)


def _written(path: StrPath | None, format_: str, text: str) -> str:
    if path is not None:
        check_name(path, format_)
        write_atomically(path, text)
    return text
