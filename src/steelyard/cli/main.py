"""`steelyard`."""

from collections.abc import Sequence
from typing import Annotated

from typer import Exit, Option, Typer

import steelyard
from steelyard.cli import agreement, causal, circuits, data, humanlike, robustness, server, starting
from steelyard.cli.messages import plain_messages
from steelyard.core.progress import say

app = Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(starting.app)
app.add_typer(circuits.app, name="circuits")
app.add_typer(causal.app, name="causal")
app.add_typer(robustness.app, name="robustness")
app.add_typer(humanlike.app, name="humanlike")
app.add_typer(agreement.app, name="agreement")
app.add_typer(data.app, name="data")
app.add_typer(server.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"steelyard {steelyard.__version__}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Steelyard measures what one accuracy number hides."""


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_messages():
        app(arguments, prog_name="steelyard")
