"""`steelyard data`."""

from typing import Annotated

from typer import Argument, Typer

from steelyard.cli import options as o
from steelyard.core.files import check_outputs

app = Typer(help="Download the benchmarks' files, and see which are here.", no_args_is_help=True)


@app.command()
def fetch(
    names: Annotated[
        list[str] | None, Argument(help="Datasets, as `list` names them; by default all.")
    ] = None,
    as_json: o.Json = False,
    out: o.Out = None,
) -> None:
    """Download datasets into the folder STEELYARD_DATA, or into the cache if it is not set."""
    from steelyard.app import data
    from steelyard.cli.output import show

    check_outputs([out])
    result = data.fetch_data(names or ())
    show(result, data.view(result), as_json=as_json, out=out)


@app.command("list")
def list_(as_json: o.Json = False, out: o.Out = None) -> None:
    """List every file that can be downloaded, and where it is on this machine."""
    from steelyard.app import data
    from steelyard.cli.output import show

    check_outputs([out])
    result = data.list_data()
    show(result, data.view(result), as_json=as_json, out=out)
