"""What a command does with its Result: print it, save it, write its report and figures."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import model_validator
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from steelyard.core.errors import GateError, SteelyardError, printable
from steelyard.core.files import (
    StrPath,
    check_name,
    check_outputs,
    figure_format,
    is_figure,
    write_atomically,
)
from steelyard.core.hashing import digest
from steelyard.core.markdown import markdown
from steelyard.core.options import Options, command_line, flag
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

        `outputs` are the files that the command writes besides its own `files`.
        """
        check_name(self._files()[0], "JSON")
        check_outputs([*outputs, *self.files], filter(None, inputs))

    @property
    def files(self) -> list[Path]:
        """The files that `show` will write."""
        return [*filter(None, self._files()), *(path for _, path in self._figures())]

    def show(self, result: Result, view: View | None = None, *, check: bool = True) -> None:
        """Print and save the Result, and then raise if a part of the run failed."""
        out, report, comment = self._files()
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
            if comment is not None:
                _write_markdown(view or result.view(), comment)
                note(f"Wrote the Markdown to {comment}")
            if self._figures():
                self._save_figures(result, view or result.view())
        if check:
            _conclude(result)

    def _files(self) -> list[Path | None]:
        return [getattr(self, name, None) for name in ("out", "report", "markdown")]

    def _figures(self) -> list[tuple[str | None, Path]]:
        return [_named(request) for request in getattr(self, "figure", ())]

    def _save_figures(self, result: Result, view: View) -> None:
        """Save each figure that can be. Names are known only now, so a slip must not cost a run."""
        problems = []
        for name, path in self._figures():
            try:
                view.figure(name).save(path, bare=getattr(self, "bare", False))
                note(f"Saved the figure to {path}")
            except SteelyardError as error:
                problems.append((path, str(error)))
        if problems:
            lines = list(dict.fromkeys(message for _, message in problems))
            if (kept := self._keep(result, problems[0][0])) and view.figures():
                command = command_line(["show", str(kept)], {"figure": "NAME=FILE"})
                lines.append(f"Nothing needs to run again. Use `{command}`.")
            raise SteelyardError("\n".join(lines))

    def _keep(self, result: Result, figure: Path) -> Path | None:
        """Find the file that holds the Result, or write one beside a figure that failed."""
        if (path := self._files()[0]) is None:
            path = figure.with_name(f"steelyard-result-{digest(result.to_json())[:8]}.json")
            result.save(path)
            note(f"Saved the result to {path}")
        return path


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
    markdown: Path | None = None
    """Write the tables to this file as Markdown for a pull request, or add them to
    $GITHUB_STEP_SUMMARY."""
    figure: tuple[str, ...] = ()
    """Save the main figure to this .svg, .pdf or .png file, or another as NAME=FILE. Repeat it for
    several."""
    bare: bool = False
    """Leave the title and the caption out of saved figures."""

    @model_validator(mode="before")
    @classmethod
    def _read_names(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Take a figure's name after `--report` or `--out` as if it came after `--figure`.

        The figure then stands in for the report of a command that writes one by default.
        """
        for key in ("report", "out"):
            if values.get(key) and is_figure(values[key]):
                figures = (*values.get("figure", ()), f"={values[key]}")
                values = {"report": None} | values | {key: None, "figure": figures}
        check_name(values.get("report") or None, "HTML")
        check_name(values.get("markdown") or None, "Markdown")
        for request in values.get("figure", ()):
            figure_format(_named(request)[1])
        return values


class SavedOutput(ReportOutput, JsonOutput):
    """The output of most commands."""


def _conclude(result: Result) -> None:
    """Raise if a part of the run failed. A gate ends with its verdict, which is no error."""
    try:
        result.check()
    except GateError as verdict:
        note(str(verdict))
        raise SystemExit(verdict.exit_status) from None
    if gate := result.details.get("gate"):
        note(gate["message"])


def _write_markdown(view: View, path: Path) -> None:
    text = markdown(view)
    # Every command of a step shares its summary.
    if path.is_file() and path == Path(os.environ.get("GITHUB_STEP_SUMMARY", "")):
        text = f"{path.read_text('utf-8', errors='replace')}\n{text}".lstrip("\n")
    write_atomically(path, text)


def _named(request: str) -> tuple[str | None, Path]:
    """Read `NAME=FILE` or `FILE`. A folder before it, as in `./a=1.svg`, marks a plain file."""
    found = re.fullmatch(r"([\w-]*)=(.+)", request, re.DOTALL)
    return (found[1] or None, Path(found[2])) if found else (None, Path(request))


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Leave the exit status to `main`. Rich would exit with 1, as a failed gate does."""
        raise BrokenPipeError


def print_view(view: View) -> None:
    """Print a View's title and summary tables, and any findings, verdict and command."""
    console = _Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 400  # a pipe gets whole lines
    console.print(_line(view.title), style="bold")
    console.print(_line(view.subtitle))
    for grid in (*view.background, *view.summary):
        console.print()
        console.print(_table(grid))
        if grid.caption:
            console.print(printable(grid.caption), style="dim")
    for heading, sentence in view.findings:  # last, where a long output leaves the reader
        console.print()
        console.print(Text.assemble((f"{heading}. ", "bold"), _line(sentence)))
    if view.verdict and view.verdict.rows:  # its sentence follows on stderr, as with --json
        console.print()
        console.print(_table(view.verdict))
    if view.command:
        console.print(f"\n{view.command.purpose}:")
        console.print(printable(view.command.text), soft_wrap=True)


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
