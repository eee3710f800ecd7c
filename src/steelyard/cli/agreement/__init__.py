"""`steelyard agreement`."""

from typer import Typer

app = Typer(
    help="Does a benchmark rank models as the others do? (BenchBench)",
    no_args_is_help=True,
)
