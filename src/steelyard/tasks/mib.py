"""What MIB's two tracks share: the citation, the tasks' titles, and how submissions are scored.

Each track reads its own file formats and lists what is wrong with them as `Problem`s.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Generic

from typing_extensions import TypedDict

from steelyard.core.board import Problem, refuse
from steelyard.core.errors import SteelyardError, count, warn
from steelyard.core.executor import Executor
from steelyard.core.files import StrPath, as_path
from steelyard.core.result import DetailsT, Provenance, Result, Tables, provenance_grid
from steelyard.core.units import Unit, cell_store, run_units
from steelyard.core.view import Grid, View

CITATION = r"""@inproceedings{mueller2025mib,
  title = {{MIB}: A Mechanistic Interpretability Benchmark},
  author = {Mueller, Aaron and Geiger, Atticus and Wiegreffe, Sarah and Arad, Dana and
    Arcuschin, Iv{\'a}n and Belfki, Adam and Chan, Yik Siu and Fiotto-Kaufman, Jaden and
    Haklay, Tal and Hanna, Michael and Huang, Jing and Gupta, Rohan and Nikankin, Yaniv and
    Orgad, Hadas and Prakash, Nikhil and Reusch, Anja and Sankaranarayanan, Aruna and
    Shao, Shun and Stolfo, Alessandro and Tutek, Martin and Zur, Amir and Bau, David and
    Belinkov, Yonatan},
  booktitle = {Proceedings of the 42nd International Conference on Machine Learning},
  year = {2025},
  eprint = {2504.13151},
  archivePrefix = {arXiv}
}"""

_TITLES = {
    "ioi": "IOI",
    "mcqa": "MCQA",
    "arithmetic_addition": "Arithmetic (+)",
    "arithmetic_subtraction": "Arithmetic (-)",
    "arc_easy": "ARC (Easy)",
    "arc_challenge": "ARC (Challenge)",
    "ravel": "RAVEL",
}


def task_title(task: str) -> str:
    """Spell a task as MIB's paper does, or return any other name unchanged."""
    return _TITLES.get(task, task)


class ProblemRecord(TypedDict):
    """A `Problem` as a Result stores it."""

    file: str
    expected: str
    found: str
    rule: bool


class VerdictDetails(TypedDict):
    """The details of any verdict. A track adds `submission`, which has at least a `source`."""

    valid: bool
    problems: list[ProblemRecord]
    warnings: list[str]


class SubmissionVerdict(Result[DetailsT], Generic[DetailsT]):
    """The Result of verifying a submission. Its `check` raises if the submission is not valid."""

    @property
    def problems(self) -> list[Problem]:
        """Everything that is wrong with the submission."""
        return [Problem(**record) for record in _details(self)["problems"]]

    @property
    def failures(self) -> list[str]:
        """A sentence for each problem."""
        return list(map(str, self.problems))

    def check(self) -> None:
        """Raise one error that lists the problems, if there are any."""
        check_valid(self)

    def tables(self) -> Tables:
        """Add the table `problems`."""
        return super().tables() | {"problems": _details(self)["problems"]}

    def _subject(self) -> str:
        verdict = count(len(self.problems), "problem") if self.problems else "valid"
        return f"{_details(self)['submission']['source']}, {verdict}"


def verdict_details(problems: Sequence[Problem], notes: Iterable[str]) -> VerdictDetails:
    """Record a submission's problems, and issue the notes as warnings."""
    records: list[Any] = list(map(asdict, problems))
    return {"valid": not problems, "problems": records, "warnings": list(map(warn, notes))}


def check_valid(result: Result) -> None:
    """Raise one error that lists the problems in a Result of `verify_submission`, if it has any."""
    problems = [Problem(**record) for record in result.details["problems"]]
    refuse(result.details["submission"]["source"], problems)


def verdict_view(result: Result, valid_cells: Grid, *facts: str | None) -> View:
    """Show a verdict, with the track's table of valid cells and `facts` in the subtitle."""
    details = result.details
    # A terminal gets the problems as the command's error, so only a report has this table.
    rows = [[record["file"], record["expected"], record["found"]] for record in details["problems"]]
    wrong = [Grid("Problems", ["File", "Expected", "Found"], rows, numeric=False)] if rows else []
    return View(
        f"Not a valid submission: {count(len(rows), 'problem')}" if rows else "A valid submission",
        " · ".join(filter(None, [details["submission"]["source"], *facts])),
        [valid_cells] if valid_cells.rows else [],
        [*wrong, provenance_grid(result.provenance)],
        details["warnings"],
    )


def check_outside(
    source: StrPath,
    outputs: Iterable[StrPath | None],
    is_read: Callable[[Path], bool] = lambda path: True,
) -> None:
    """Refuse an output inside the submission, if `is_read` says that it would pass for a part."""
    root = as_path(source).resolve()
    for output in filter(None, outputs):
        path = as_path(output).resolve()
        if root.is_dir() and path.is_relative_to(root) and is_read(path):
            raise SteelyardError(f"Cannot write {output}: it lies in the submission {source}.")


def score_cells(
    units: Sequence[Unit], executor: Executor | None, progress: bool
) -> tuple[dict[str, Result], dict[str, str]]:
    """Run one unit for each cell. Return the Results and the reasons for failures, by unit name.

    A failure stops no other cell. Finished cells are stored until all have finished, so that
    running again tries only the rest. Put the units of one model side by side.
    """
    results: dict[str, Result] = {}
    failures: dict[str, str] = {}
    with cell_store() as store:
        for outcome in run_units(units, store, executor, progress=progress):
            if outcome.failure is None:
                results[units[outcome.index].name] = Result(**outcome.value).typed()
            else:
                failures[units[outcome.index].name] = outcome.failure
        if not failures:
            store.forget(units)
    return dict(sorted(results.items())), failures


def shared_provenance(cells: Iterable[Result], command: str | None) -> Provenance:
    """Keep the provenance on which all cells agree. The rest stays in each cell's Result."""
    records = [cell.provenance.model_dump() for cell in cells]
    nested = {
        key: _common([r[key] for r in records]) for key in ("settings", "versions") if records
    }
    return Provenance.model_validate(_common(records) | nested | {"command": command})


def _common(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    first = records[0] if records else {}
    return {key: value for key, value in first.items() if all(r.get(key) == value for r in records)}


def _details(result: Result) -> Any:
    return result.details
