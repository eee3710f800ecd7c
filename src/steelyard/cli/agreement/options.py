"""The options that `rank`, `matrix` and `recommend` share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_DATA, _AGGREGATE, _MEASURE = "Data", "Aggregate", "Correlation"
_READING = "Where the file leaves it open"

Tables = Annotated[
    list[Path] | None,
    Argument(
        metavar="[TABLE]...",
        help="Your scores, wide or long: CSV, TSV or xlsx. `starter` is a simulated table.",
        show_default=False,
    ),
]
Data = Annotated[
    str,
    Option(
        "--data",
        help="official for the catalog, starter for a simulated example, or a table.",
        rich_help_panel=_DATA,
    ),
]
Catalog = Annotated[
    str | None,
    Option(
        "--catalog",
        help="2024-11 (the default), 2024-07, holistic, epoch, livebench, or none to test your "
        "columns against each other.",
        rich_help_panel=_DATA,
    ),
]
Aliases = Annotated[
    Path | None,
    Option(
        "--aliases",
        help="A table with the columns alias and model, for names that do not match.",
        rich_help_panel=_DATA,
    ),
]
LowerIsBetter = Annotated[
    list[str] | None,
    Option(
        "--lower-is-better",
        metavar="A,B",
        help="Benchmarks on which the lowest score is best.",
        rich_help_panel=_DATA,
    ),
]
HigherIsBetter = Annotated[
    list[str] | None,
    Option(
        "--higher-is-better",
        metavar="A,B",
        help="Benchmarks on which the highest score is best, whatever their names imply.",
        rich_help_panel=_DATA,
    ),
]

Column = Annotated[
    list[str] | None,
    Option(
        "--column",
        help="Keep only this benchmark, whatever it is called. Repeat for several.",
        rich_help_panel=_READING,
    ),
]
ModelColumn = Annotated[
    str | None,
    Option("--model-column", help="The column of models' names.", rich_help_panel=_READING),
]
Layout = Annotated[
    str | None,
    Option(
        "--layout",
        help="wide, long, or transposed for benchmarks in rows.",
        rich_help_panel=_READING,
    ),
]
Sheet = Annotated[
    str | None,
    Option("--sheet", help="A workbook's sheet, or a document's table.", rich_help_panel=_READING),
]
Decimal = Annotated[
    str | None,
    Option("--decimal", help="The decimal mark: point or comma.", rich_help_panel=_READING),
]

Members = Annotated[
    list[str] | None,
    Option(
        "--members",
        metavar="A,B",
        help="The benchmarks of the aggregate, or all; by default the catalog's choice.",
        rich_help_panel=_AGGREGATE,
    ),
]
MinMembers = Annotated[
    int | None,
    Option(
        "--min-members",
        min=0,
        help="How many members must score a model for it to enter the aggregate.",
        rich_help_panel=_AGGREGATE,
    ),
]
Aggregate = Annotated[
    str,
    Option(
        "--aggregate",
        help="mean-win-rate or bradley-terry; auto takes the second if most cells are empty.",
        rich_help_panel=_AGGREGATE,
    ),
]

Correlation = Annotated[
    str, Option("--correlation", help="kendall, pearson or spearman.", rich_help_panel=_MEASURE)
]
Strategy = Annotated[
    str,
    Option(
        "--strategy",
        help="Which k models: random, top, middle, bottom or adjacent.",
        rich_help_panel=_MEASURE,
    ),
]
K = Annotated[
    int | None,
    Option(
        "--k",
        "--granularity",
        help="Models in one correlation; by default all that are shared, or 5 if not random.",
        rich_help_panel=_MEASURE,
    ),
]
MinShared = Annotated[
    int,
    Option("--min-shared", help="Test no pair that shares fewer models.", rich_help_panel=_MEASURE),
]
