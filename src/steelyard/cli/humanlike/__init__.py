"""`steelyard humanlike`."""

from typer import Typer

app = Typer(
    help="Does the model use language as people do? (Humanlikeness)",
    no_args_is_help=True,
)
