"""The commands of no one benchmark: `demo`, `report`, `doctor`, `show`, `view` and `data`."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import App
from pydantic import Field

import steelyard
from steelyard.app.options import DemoOptions, ModelReportOptions
from steelyard.cli.output import JsonOutput, ReportOutput, SavedOutput
from steelyard.core.downloads import DATA_VARIABLE
from steelyard.core.errors import SteelyardError, warn
from steelyard.core.files import as_path, is_folder
from steelyard.core.options import Options
from steelyard.core.progress import note, say
from steelyard.core.result import Result
from steelyard.core.runs import RESULT
from steelyard.robustness.options import TranscriptOptions


class DemoOutput(SavedOutput):
    """What the demo writes and serves."""

    heading = "Output"

    report: Path | None = Path("steelyard-demo.html")
    serve: bool = False
    """Serve the leaderboard afterwards."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8000
    """The port to serve the leaderboard on. With 0, a free one is taken."""


class ModelReportOutput(SavedOutput):
    """What a report on one model writes."""

    heading = "Output"

    report: Path | None = Path("steelyard-report.html")


def demo(*, options: DemoOptions = DemoOptions(), output: DemoOutput = DemoOutput()) -> None:
    """Run all five benchmarks on small models, and put the scores on a leaderboard.

    Running it again reuses what is there.
    """
    from steelyard.web import create_app, export_site

    output.check()
    result = steelyard.app.run_demo(options=options)
    with steelyard.server.Server(options.home, steelyard.app.boards()) as server:
        note("Writing the static site")
        index = export_site(server, server.home.folder / "site")
        result.details["site"] = str(index)
        output.show(result)
        tell = note if output.as_json else say
        tell(f"\nOpen the static site:  {index.as_uri()}")
        tell(f"Serve the leaderboard: {_serve_command(options.home, output.port)}")
        if output.serve:
            steelyard.server.serve(server, create_app(server), port=output.port)


def report(
    model: str,
    /,
    *,
    options: ModelReportOptions = ModelReportOptions(),
    output: ModelReportOutput = ModelReportOutput(),
) -> None:
    """Run the benchmarks that apply to one model, and write one page.

    Running it again carries on where it stopped.

    Args:
        model: A hub id or a folder. With an endpoint, it is the server's name for the model.
    """
    output.check()
    output.show(steelyard.app.report_model(model, options=options))


def doctor(*, output: JsonOutput = JsonOutput()) -> None:
    """Say what this machine has: device, memory, sandbox, cached models and data."""
    output.check()
    output.show(steelyard.app.examine())


def _serve_command(home: Path, port: int) -> str:
    # `scripts/demo` runs from an environment that the user has not activated.
    beside = Path(sys.executable).with_name("steelyard")
    program = "steelyard" if shutil.which("steelyard") or not beside.exists() else str(beside)
    folder = os.environ.get(DATA_VARIABLE)
    setting = f"{DATA_VARIABLE}={shlex.quote(folder)} " if folder else ""
    return setting + shlex.join([program, "serve", "--home", str(home), "--port", str(port)])


data = App(name="data", help="Download the benchmarks' files, and see which are here.")


@data.command
def fetch(*names: str, output: JsonOutput = JsonOutput()) -> None:
    """Download datasets into the folder STEELYARD_DATA, or into the cache if it is not set.

    Args:
        names: The datasets to download, as `steelyard data list` names them. By default, all.
    """
    output.check()
    output.show(steelyard.app.fetch_data(names))


@data.command(name="list")
def list_(*, output: JsonOutput = JsonOutput()) -> None:
    """List every file that can be downloaded, and where it is on this machine."""
    output.check()
    output.show(steelyard.app.list_data())


class ShownOutput(ReportOutput):
    """The output of `show`, whose Result is in a file already."""

    def _keep(self, result: Result, figure: Path) -> None:
        return None


def show(source: Path, /, *, output: ShownOutput = ShownOutput()) -> None:
    """Print a saved Result, and write its figures or its report. Nothing is run again.

    Args:
        source: A Result that --out saved, or the folder of a run.
    """
    file = source / RESULT if is_folder(as_path(source)) else source
    output.check([file])
    result = Result.load(file)
    view = result.view()
    for warning in view.warnings:
        warn(warning)
    output.show(result, view)
    if not output.files and (figures := view.figures()):
        note("\nFigures, for --figure NAME=FILE:")
        for name, chart in figures.items():
            note(f"  {name:{max(map(len, figures))}}  {chart.title}")


class ViewerOutput(Options):
    """Where the viewer is served."""

    heading = "Output"

    port: Annotated[int, Field(ge=0, le=65535)] = 0
    """The port on 127.0.0.1 to serve on. With 0, a free one is taken."""


def view(
    first: Path,
    second: Path | None = None,
    /,
    *,
    options: TranscriptOptions = TranscriptOptions(),
    output: ViewerOutput = ViewerOutput(),
) -> None:
    """Search and read the replies of a run in a browser, or of two runs side by side.

    Args:
        first: The folder of a run of SCORE or Humanlikeness, or whatever `robustness rescore`
            reads.
        second: A later run. The viewer then opens on the questions that flipped, worst first.
    """
    from steelyard.core.tables import MissingColumnsError
    from steelyard.humanlike.transcribing import is_run_table
    from steelyard.web.viewer import serve_runs

    sources = [first] if second is None else [first, second]
    try:
        serve_runs(sources, options, output.port)
    except MissingColumnsError:
        for file in filter(is_run_table, sources):
            raise SteelyardError(
                f"{file} is a table of Humanlikeness replies. Name the folder of its run instead."
            ) from None
        raise
