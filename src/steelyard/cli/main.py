"""`steelyard`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Exit, Option, Typer

import steelyard
from steelyard.cli import agreement, causal, circuits, data, humanlike, robustness, server
from steelyard.cli import options as o
from steelyard.cli.messages import plain_messages
from steelyard.core import defaults
from steelyard.core.files import check_outputs
from steelyard.core.progress import note

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(circuits.app, name="circuits")
app.add_typer(causal.app, name="causal")
app.add_typer(robustness.app, name="robustness")
app.add_typer(humanlike.app, name="humanlike")
app.add_typer(agreement.app, name="agreement")
app.add_typer(data.app, name="data")
app.add_typer(server.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"steelyard {steelyard.__version__}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Steelyard measures what one accuracy number hides."""


@app.command()
def demo(
    model: o.Model = defaults.MODEL,
    revision: o.Revision = None,
    device: o.Device = "auto",
    dtype: o.Dtype = "float32",
    limit: o.Limit = defaults.DEMO_PAIRS,
    seed: o.Seed = 0,
    protocol: o.Protocol = "corrected",
    as_json: o.Json = False,
    out: o.Out = None,
    report: o.Report = Path(defaults.DEMO_REPORT),
) -> None:
    """Find a circuit on starter IOI, score it beside a random one, and write a report."""
    check_outputs([out, report])
    from steelyard.cli.output import show
    from steelyard.core.result import choose_protocol

    protocol = choose_protocol(protocol)
    note(f"Loading {model}")
    loaded = steelyard.load_model(model, revision=revision, device=device, dtype=dtype)
    result = steelyard.app.run_demo(
        loaded, limit=limit or defaults.DEMO_PAIRS, seed=seed, protocol=protocol
    )
    show(result, steelyard.circuits.view(result), as_json=as_json, out=out, report=report)


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_messages():
        app(arguments, prog_name="steelyard")
