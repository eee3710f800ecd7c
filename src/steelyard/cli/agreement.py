"""The `steelyard agreement` commands."""

import datetime
from pathlib import Path

from cyclopts import App

from steelyard import agreement
from steelyard.agreement.options import (
    AddOptions,
    MatrixOptions,
    ReadOptions,
    RecommendOptions,
    Settings,
)
from steelyard.cli.output import PrintedOutput, SavedOutput
from steelyard.core.files import check_name, check_outputs, write_atomically
from steelyard.core.progress import note, say
from steelyard.core.result import Result

app = App(name="agreement", help="Does a benchmark rank models as the others do? (BenchBench)")


class CleanOutput(PrintedOutput):
    """The output of `clean`, which is a table rather than a report."""

    heading = "Output"

    out: Path | None = None
    """Save the table to this CSV file, or the Result if the name ends in .json."""


@app.command
def rank(*tables: str, options: Settings = Settings(), output: SavedOutput = SavedOutput()) -> None:
    """Test each benchmark against an aggregate of the others, and give a verdict.

    Args:
        tables: Your tables of scores, such as CSV or xlsx files. starter is a simulated one.
    """
    output.check([*tables, options.data, options.aliases])
    analyses = output.report is not None or bool(output.figure)
    _show(agreement.rank(tables, analyses=analyses, progress=True, options=options), output)


@app.command
def matrix(
    *tables: str, options: MatrixOptions = MatrixOptions(), output: SavedOutput = SavedOutput()
) -> None:
    """Correlate every benchmark with every other.

    Args:
        tables: Your tables of scores, such as CSV or xlsx files. starter is a simulated one.
    """
    output.check([*tables, options.data, options.aliases])
    _show(agreement.matrix(tables, progress=True, options=options), output)


@app.command
def recommend(
    *tables: str,
    options: RecommendOptions = RecommendOptions(),
    output: SavedOutput = SavedOutput(),
) -> None:
    """Choose the models to evaluate next, beyond those already in your table.

    Args:
        tables: Your tables of scores, such as CSV or xlsx files. starter is a simulated one.
    """
    output.check([*tables, options.data, options.aliases, options.allowed])
    _show(agreement.recommend(tables, options=options), output)


@app.command
def clean(
    table: Path, /, *, options: ReadOptions = ReadOptions(), output: CleanOutput = CleanOutput()
) -> None:
    """Print a table of scores as it was understood, as wide CSV. Notes go to stderr.

    Args:
        table: Your table of scores, or starter for a simulated one.
    """
    saves_json = output.out is not None and output.out.suffix.lower() == ".json"
    check_outputs([output.out], [table])
    check_name(output.out, "JSON" if saves_json else "CSV")
    result = agreement.clean(table, options=options)
    for remark in agreement.remarks(result):
        note(remark)
    if output.out is not None:
        write_atomically(output.out, result.to_json() + "\n" if saves_json else result.wide_csv())
        note(f"Saved the table to {output.out}")
    say(result.to_json() + "\n" if output.as_json else result.wide_csv(), end="")


@app.command
def add(
    source: str,
    table: Path,
    /,
    *,
    options: AddOptions = AddOptions(),
    output: PrintedOutput = PrintedOutput(),
) -> None:
    """Add a newer table of a source to your copy of the catalog recent.

    Args:
        source: Whose table it is: livebench, epoch, lmarena, or the name of a new source.
        table: The table of scores, as the source publishes it or in any layout that rank reads.
    """
    _show(agreement.add(source, table, options=options), output)


@app.command
def remove(
    source: str, /, *, date: datetime.date | None = None, output: PrintedOutput = PrintedOutput()
) -> None:
    """Take the tables that you added to a source out of the catalog recent.

    Args:
        source: The source, as you named it when you added them.
        date: Remove only the table of this day.
    """
    _show(agreement.remove(source, date=date), output)


@app.command
def sources(*, output: PrintedOutput = PrintedOutput()) -> None:
    """List the sources of the catalog recent, with their dates and licences."""
    _show(agreement.sources(), output)


def _show(result: Result, output: PrintedOutput) -> None:
    for remark in agreement.remarks(result):
        note(remark)
    output.show(result)
