"""`steelyard causal aggregate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from steelyard import causal
from steelyard.cli import options as o
from steelyard.core.files import check_outputs, write_atomically

app = Typer()


@app.command()
def aggregate(
    paths: Annotated[list[Path], Argument(help="MIB's result files, or folders of them.")],
    private: Annotated[bool, Option("--private", help="Use the private test sets.")] = False,
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = None,
    mib_out: Annotated[
        Path | None,
        Option(
            help="Write MIB's aggregated JSON.", callback=o.writes("JSON"), rich_help_panel="Output"
        ),
    ] = None,
    latex: Annotated[
        Path | None,
        Option(
            help="Write a booktabs table.", callback=o.writes("LaTeX"), rich_help_panel="Output"
        ),
    ] = None,
) -> None:
    """The selected site, the mean and the best layer of each method in MIB's result files."""
    from steelyard.cli.output import show

    check_outputs([out, report, mib_out, latex], paths)
    result = causal.aggregate_upstream_results(*paths, private=private)
    if mib_out is not None:
        causal.write_upstream_aggregate(result, mib_out)
    if latex is not None:
        write_atomically(latex, causal.latex_table(result))
    show(result, causal.view(result), as_json=as_json, out=out, report=report)
