"""`steelyard robustness`."""

from typer import Typer

app = Typer(
    help="Does the answer survive rewording, reordering and resampling? (SCORE)",
    no_args_is_help=True,
)
