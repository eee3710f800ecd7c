"""Submissions to MIB's leaderboard."""

from typing import Annotated

from typer import Argument, Option, Typer

from steelyard import circuits
from steelyard.cli import options as o
from steelyard.core.files import check_outputs

app = Typer()

StandIns = Annotated[
    list[str] | None,
    Option(
        "--model", help="LABEL=SOURCE, as in gpt2=FOLDER: hold its cells to that model's shape."
    ),
]


@app.command()
def verify(
    source: Annotated[
        str, Argument(help="A folder, a hub repository, or the address of a folder in one.")
    ],
    level: o.Level = None,
    model: StandIns = None,
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
) -> None:
    """Check a submission against MIB's rules, and list every problem. No model is needed."""
    check_outputs([out, report])
    from steelyard.circuits.submissions.sources import check_outside
    from steelyard.cli.output import show

    check_outside(source, [out, report])
    result = circuits.verify_submission(source, level=level, model=model or ())
    show(result, circuits.view(result), as_json=as_json, out=out, report=report)
    circuits.check_valid(result)
