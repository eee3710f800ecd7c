"""Showing a table as it was understood."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from steelyard.cli import options as o
from steelyard.core.files import check_name, check_outputs, write_atomically
from steelyard.core.progress import note, say

app = Typer()

_READING = "Where the file leaves it open"


@app.command()
def clean(
    table: Annotated[Path, Argument(help="Your scores, or starter for a simulated table.")],
    lower_is_better: Annotated[
        list[str] | None,
        Option(
            help="A benchmark on which less is more. Repeat for several.", rich_help_panel=_READING
        ),
    ] = None,
    higher_is_better: Annotated[
        list[str] | None,
        Option(
            help="A benchmark on which more is better, whatever its name implies.",
            rich_help_panel=_READING,
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(
            help="Keep only this benchmark, whatever it is called. Repeat for several.",
            rich_help_panel=_READING,
        ),
    ] = None,
    model_column: Annotated[
        str | None, Option(help="The column of models' names.", rich_help_panel=_READING)
    ] = None,
    layout: Annotated[
        str | None,
        Option(help="wide, long, or transposed for benchmarks in rows.", rich_help_panel=_READING),
    ] = None,
    sheet: Annotated[
        str | None,
        Option(help="A workbook's sheet, or a document's table.", rich_help_panel=_READING),
    ] = None,
    decimal: Annotated[
        str | None, Option(help="The decimal mark: point or comma.", rich_help_panel=_READING)
    ] = None,
    as_json: o.Json = False,
    out: Annotated[
        Path | None,
        Option(
            help="Save the CSV, or the Result if the name ends in .json.", rich_help_panel="Output"
        ),
    ] = None,
) -> None:
    """Print a table of scores as it was understood, as wide CSV. Notes go to stderr."""
    check_outputs([out], [table])
    saves_json = out is not None and out.suffix.lower() == ".json"
    check_name(out, "JSON" if saves_json else "CSV")
    from steelyard.agreement.tables.export import table_result, wide_csv
    from steelyard.agreement.tables.reading import read_scores

    scores = read_scores(
        table,
        lower_is_better=lower_is_better or (),
        higher_is_better=higher_is_better or (),
        columns=column or (),
        model_column=model_column,
        layout=layout,
        sheet=sheet,
        decimal=decimal,
    )
    for remark in scores.notes:
        note(remark)
    note(f"Read {len(scores.models):,} x {len(scores.columns):,} (models x benchmarks).")

    def written(json: bool) -> str:
        return table_result(scores, str(table)).to_json() + "\n" if json else wide_csv(scores)

    if out is not None:
        write_atomically(out, written(saves_json))
        note(f"Saved the table to {out}")
    say(written(as_json), end="")
