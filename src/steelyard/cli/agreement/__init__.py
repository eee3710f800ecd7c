"""`steelyard agreement`. Heavy imports wait inside the commands, so that `--help` is quick."""

from typer import Typer

from steelyard.cli.agreement import clean, compare

app = Typer(
    help="Does a benchmark rank models as the others do? (BenchBench)",
    no_args_is_help=True,
)
for group in (compare, clean):
    app.add_typer(group.app)
