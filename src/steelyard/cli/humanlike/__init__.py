"""`steelyard humanlike`. Heavy imports wait inside the commands, so that `--help` is quick."""

from typer import Typer

from steelyard.cli.humanlike import run, score

app = Typer(
    help="Does the model use language as people do? (Humanlikeness)",
    no_args_is_help=True,
)
for group in (run, score):
    app.add_typer(group.app)
