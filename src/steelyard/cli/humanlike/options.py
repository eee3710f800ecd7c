"""The options that `run` and `score` share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from steelyard.cli.options import writes

Human = Annotated[
    str | None,
    Option(
        "--human",
        help="A table of people's replies, codes or counts; by default those of --data.",
        rich_help_panel="Data",
    ),
]
Other = Annotated[
    str, Option("--other", help="keep Other as a third code, or drop it on both sides.")
]
Overall = Annotated[
    str | None,
    Option("--overall", help="The mean of the experiments, which is usual, or of the cells."),
]
UpstreamJson = Annotated[
    Path | None,
    Option(
        "--upstream-json",
        help="Also save the scores as one of upstream's results files.",
        callback=writes("JSON"),
        rich_help_panel="Output",
    ),
]
