"""`steelyard robustness check`."""

from typing import Annotated

from typer import Argument, Typer

from steelyard.cli import options as o
from steelyard.core.files import check_outputs

app = Typer()


@app.command()
def check(
    model: Annotated[str, Argument(help="A hub id or a folder.")],
    revision: o.Revision = None,
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
) -> None:
    """Check that a model can be submitted to SCORE's leaderboard. No weights are loaded."""
    check_outputs([out, report])
    from steelyard.cli.output import show
    from steelyard.robustness.precheck import check_model, require_passed
    from steelyard.robustness.views import check_view

    result = check_model(model, revision)
    show(result, check_view(result), as_json=as_json, out=out, report=report)
    require_passed(result)
