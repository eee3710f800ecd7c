"""What a command does with its Result: print it, save it, write its report and check it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from steelyard.core.errors import printable
from steelyard.core.files import StrPath, check_name, check_outputs
from steelyard.core.options import Options, flag
from steelyard.core.progress import note, say
from steelyard.core.result import Result, write_report
from steelyard.core.view import Grid, View


class PrintedOutput(Options):
    """The output of a command that only prints its Result."""

    heading = "Output"

    as_json: Annotated[bool, flag("--json")] = False
    """Print the Result as JSON, and nothing else."""

    def check(
        self, inputs: Iterable[StrPath | None] = (), outputs: Iterable[StrPath | None] = ()
    ) -> None:
        """Before any work, refuse a file that cannot be written or that the command also reads.

        `outputs` are the files that the command writes besides the Result and its report.
        """
        out, report = self._files()
        check_name(out, "JSON")
        check_name(report, "HTML")
        check_outputs([*outputs, out, report], filter(None, inputs))

    def show(self, result: Result, view: View | None = None, *, check: bool = True) -> None:
        """Print and save the Result, and then raise if a part of the run failed."""
        out, report = self._files()
        # The numbers are printed even if saving fails, and saved even if nobody reads the pipe.
        try:
            if self.as_json:
                say(result.to_json())
            else:
                view = view or result.view()
                print_view(view)
        finally:
            if out is not None:
                result.save(out)
                note(f"Saved the result to {out}")
            if report is not None:
                write_report(view or result, report)
                note(f"Wrote the report to {report}")
        if check:
            result.check()

    def _files(self) -> tuple[Path | None, Path | None]:
        return getattr(self, "out", None), getattr(self, "report", None)


class JsonOutput(PrintedOutput):
    """The output of a command that has no report."""

    heading = "Output"

    out: Path | None = None
    """Save the Result to this JSON file."""


class ReportOutput(PrintedOutput):
    """The output of a command whose `--out` names something other than its Result."""

    heading = "Output"

    report: Path | None = None
    """Write the tables and charts to this HTML file, which opens without a network."""


class SavedOutput(ReportOutput, JsonOutput):
    """The output of most commands."""


def print_view(view: View) -> None:
    """Print a View's title and summary tables."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 400  # a pipe gets whole lines
    console.print(_line(view.title), style="bold")
    console.print(_line(view.subtitle))
    for grid in view.summary:
        console.print()
        console.print(_table(grid))
        if grid.caption:
            console.print(printable(grid.caption), style="dim")


def _table(grid: Grid) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, name in enumerate(grid.header):
        table.add_column(
            _line(name), justify="right" if grid.numeric and index else "left", overflow="fold"
        )
    for index, row in enumerate(grid.rows):
        table.add_row(*map(_line, row), style="bold" if index in grid.marked else None)
    return table


def _line(text: str) -> Text:
    # A name with a line break must not pass for two rows.
    return Text(printable(" ".join(text.split("\n")).replace("\t", " ")))
