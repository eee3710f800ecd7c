"""Printing and saving a Result."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from steelyard.core.errors import printable
from steelyard.core.progress import note, say
from steelyard.core.result import Result
from steelyard.core.view import Grid, View


def show(
    result: Result,
    view: View,
    *,
    as_json: bool,
    out: Path | None = None,
    report: Path | None = None,
) -> None:
    # The numbers are printed even if saving fails, and saved even if nobody reads the pipe.
    try:
        if as_json:
            say(result.to_json())
        else:
            print_view(view)
    finally:
        if out is not None:
            result.save(out)
            note(f"Saved the result to {out}")
        if report is not None:
            from steelyard.core.view import write_report

            write_report(view, report)
            note(f"Wrote the report to {report}")


def print_view(view: View) -> None:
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
    """A name with a line break must not pass for two rows."""
    return Text(printable(" ".join(text.split("\n")).replace("\t", " ")))
