"""The `steelyard data` commands."""

from cyclopts import App

import steelyard
from steelyard.cli.output import JsonOutput

app = App(name="data", help="Download the benchmarks' files, and see which are here.")


@app.command
def fetch(*names: str, output: JsonOutput = JsonOutput()) -> None:
    """Download datasets into the folder STEELYARD_DATA, or into the cache if it is not set.

    Args:
        names: The datasets to download, as `steelyard data list` names them. By default, all.
    """
    output.check()
    output.show(steelyard.app.fetch_data(names))


@app.command(name="list")
def list_(*, output: JsonOutput = JsonOutput()) -> None:
    """List every file that can be downloaded, and where it is on this machine."""
    output.check()
    output.show(steelyard.app.list_data())
