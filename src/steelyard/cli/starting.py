"""`steelyard demo`, `report` and `doctor`."""

import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

import steelyard
from steelyard.cli import generation as g
from steelyard.cli import options as o
from steelyard.cli.cluster import executor_at
from steelyard.core import defaults
from steelyard.core.files import check_outputs
from steelyard.core.progress import note

app = Typer()


@app.command()
def demo(
    home: Annotated[
        Path, Option(help="The folder for the runs, the leaderboard and its static site.")
    ] = Path(defaults.DEMO_HOME),
    serve: Annotated[bool, Option("--serve", help="Serve the leaderboard afterwards.")] = False,
    port: Annotated[int, Option(min=0, max=65535, help="Of --serve; 0 takes a free one.")] = 8000,
    model: o.Model = defaults.MODEL,
    chat_model: Annotated[
        str, Option(help="A second model, for the boards of models.", rich_help_panel="Model")
    ] = defaults.CHAT_MODEL,
    revision: o.Revision = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "float32",
    limit: Annotated[
        int, Option(min=1, help="Pairs of the MIB tracks. The other benchmarks grow with it.")
    ] = defaults.DEMO_PAIRS,
    seed: o.Seed = 0,
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = Path(defaults.DEMO_REPORT),
) -> None:
    """Run all five benchmarks on small models, and put the scores on a leaderboard.

    Running it again reuses what is there.
    """
    check_outputs([out, report])
    from steelyard.cli.output import show
    from steelyard.web import create_app, export_site

    result = steelyard.app.run_demo(
        home,
        model,
        chat_model,
        revision=revision,
        device=device,
        dtype=dtype,
        limit=limit,
        seed=seed,
        protocol=protocol,
    )
    with steelyard.server.Server(home, steelyard.app.boards()) as server:
        note("Writing the static site")
        index = export_site(server, server.home.folder / "site")
        result.details["site"] = str(index)
        show(result, steelyard.app.view(result), as_json=as_json, out=out, report=report)
        steelyard.app.check_finished(result)
        (note if as_json else print)(_what_next(home, index, port))
        if serve:
            steelyard.server.serve(server, create_app(server), port=port)


def _what_next(home: Path, index: Path, port: int) -> str:
    from steelyard.core.downloads import DATA_VARIABLE

    folder = os.environ.get(DATA_VARIABLE)
    setting = f"{DATA_VARIABLE}={shlex.quote(folder)} " if folder else ""
    command = shlex.join([_program(), "serve", "--home", str(home), "--port", str(port)])
    return f"\nOpen the static site:  {index.as_uri()}\nServe the leaderboard: {setting}{command}"


def _program() -> str:
    """`scripts/demo` runs from an environment that the user has not activated."""
    beside = Path(sys.executable).with_name("steelyard")
    return "steelyard" if shutil.which("steelyard") or not beside.exists() else str(beside)


@app.command("report")
def report_(
    context: Context,
    model: Annotated[
        str, Argument(help="A hub id or a folder; with --endpoint, the server's name for it.")
    ],
    benchmark: Annotated[
        list[str] | None,
        Option(help="Only these of circuits, causal, robustness and humanlike."),
    ] = None,
    data: Annotated[
        str, Option(help="starter for a first look, or official for the whole benchmarks.")
    ] = "starter",
    limit: Annotated[
        int | None,
        Option(
            min=1,
            help="Pairs, questions or items in each benchmark; by default a few starter ones, or "
            "all official ones.",
        ),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        Option(
            min=1,
            help="The most tokens in a whole SCORE response. Default: 1,024 beside any thinking.",
        ),
    ] = None,
    samples: Annotated[
        int | None,
        Option(min=1, help="Replies to a sampled stimulus; by default 10, or 100 if official."),
    ] = None,
    seed: o.Seed = 0,
    protocol: o.Protocol = "corrected",
    revision: o.Revision = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "float32",
    cluster: o.Cluster = None,
    chat_template: g.ChatTemplate = True,
    cache_mb: g.CacheMb = None,
    endpoint: g.Endpoint = None,
    key_variable: g.KeyVariable = None,
    concurrency: g.Concurrency = None,
    requests_per_minute: g.RequestsPerMinute = None,
    timeout: g.Timeout = None,
    reuse: g.Reuse = False,
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = Path(defaults.MODEL_REPORT),
    runs: Annotated[
        Path | None,
        Option(
            help="The folder that keeps the runs; by default one under steelyard-runs.",
            rich_help_panel="Output",
        ),
    ] = None,
) -> None:
    """Run the benchmarks that apply to one model, and write one page.

    Running it again carries on where it stopped.
    """
    check_outputs([out, report])
    from steelyard.cli.output import show

    executor = executor_at(context, cluster)
    backend = g.backend(
        model,
        revision=revision,
        device=device,
        dtype=dtype,
        chat_template=chat_template,
        cache_mb=cache_mb,
        endpoint=endpoint,
        key_variable=key_variable,
        concurrency=concurrency,
        requests_per_minute=requests_per_minute,
        timeout=timeout,
        executor=executor,
    )
    result = steelyard.app.report_model(
        backend,
        data,
        benchmarks=benchmark,
        limit=limit,
        max_new_tokens=max_new_tokens,
        samples=samples,
        folder=runs,
        reuse=reuse,
        executor=executor,
        seed=seed,
        protocol=protocol,
    )
    show(result, steelyard.app.view(result), as_json=as_json, out=out, report=report)
    steelyard.app.check_finished(result)


@app.command()
def doctor(as_json: o.Json = False, out: o.Out = None) -> None:
    """Say what this machine has: device, memory, sandbox, cached models and data."""
    check_outputs([out])
    from steelyard.cli.output import show

    result = steelyard.app.examine()
    show(result, steelyard.app.view(result), as_json=as_json, out=out)
