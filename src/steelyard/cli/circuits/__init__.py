"""`steelyard circuits`. Heavy imports wait inside the commands, so that `--help` is quick."""

from typer import Typer

from steelyard.cli.circuits import auroc, compare, find, run, submit

app = Typer(
    help="Which edges of the model do the task? (MIB's circuit track)", no_args_is_help=True
)
for group in (find, run, compare, auroc, submit):
    app.add_typer(group.app)
