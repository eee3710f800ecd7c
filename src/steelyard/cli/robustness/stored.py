"""The commands that work from stored responses, and need no model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from steelyard import robustness
from steelyard.cli import options as o
from steelyard.core.files import check_outputs

app = Typer()

Run = Annotated[Path, Argument(help="A run's folder, ours or lm-eval's, or a saved Result.")]


@app.command()
def rescore(
    folder: Annotated[Path, Argument(help="A run's folder, or lm-eval's output for one model.")],
    seed: Annotated[
        int | None, Option(min=0, help="For the intervals; by default the run's own.")
    ] = None,
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
) -> None:
    """Score stored responses again, under both protocols."""
    from steelyard.cli.output import show

    check_outputs([out, report], [folder, folder / "run.json"])
    result = robustness.rescore(folder, protocol=protocol, seed=seed)
    show(result, robustness.view(result), as_json=as_json, out=out, report=report)


@app.command()
def compare(
    first: Run,
    second: Run,
    seed: o.Seed = 0,
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
) -> None:
    """Compare two models on the questions that both answered, with paired intervals."""
    from steelyard.cli.output import show

    check_outputs([out, report], [first, second, first / "run.json", second / "run.json"])
    result = robustness.compare(first, second, protocol=protocol, seed=seed)
    show(result, robustness.view(result), as_json=as_json, out=out, report=report)
