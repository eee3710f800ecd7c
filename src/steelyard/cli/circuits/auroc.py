"""Scoring against a known circuit."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from steelyard import circuits
from steelyard.cli import options as o
from steelyard.core.files import check_outputs

app = Typer()


@app.command("auroc")
def score_against_truth(
    file: Annotated[Path, Argument(help="A circuit file with scores, .json or .pt.")],
    truth: Annotated[
        Path | None,
        Option(help="A circuit file whose flags mark the true edges; by default InterpBench's."),
    ] = None,
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
) -> None:
    """Measure how well a circuit's scores find the edges of a known circuit. No model is run."""
    check_outputs([out, report], [file] if truth is None else [file, truth])
    from steelyard.cli.output import show

    result = circuits.auroc(file, truth, protocol=protocol)
    show(result, circuits.view(result), as_json=as_json, out=out, report=report)
