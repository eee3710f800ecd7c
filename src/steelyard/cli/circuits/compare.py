"""Comparing, combining and drawing circuits."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from steelyard import circuits
from steelyard.cli import options as o
from steelyard.core import defaults
from steelyard.core.errors import SteelyardError
from steelyard.core.files import check_outputs

app = Typer()


@app.command()
def draw(
    file: Annotated[Path, Argument(help="A circuit file, .json or .pt.")],
    top: Annotated[int, Option(help="How many edges at most.")] = defaults.DRAWN_EDGES,
    signed: Annotated[
        bool, Option("--signed", help="Take the highest scores, not the largest magnitudes.")
    ] = False,
    pruned: Annotated[
        bool, Option("--pruned", help="Keep only edges on a path from the input to the logits.")
    ] = False,
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = Path(defaults.DRAWING),
) -> None:
    """Draw a circuit's strongest edges, and a heat map of its heads. No model is needed."""
    if out is not None and out.suffix.lower() in (".html", ".svg", ".png", ".pdf"):
        raise SteelyardError(
            "--out saves the Result as JSON. The picture goes to --report FILE.html, whose camera "
            "button saves it as SVG."
        )
    check_outputs([out, report], [file])
    from steelyard.cli.output import show

    result = circuits.draw(file, top=top, signed=signed, pruned=pruned)
    show(result, circuits.view(result), as_json=as_json, out=out, report=report)
