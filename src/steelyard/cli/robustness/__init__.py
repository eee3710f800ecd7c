"""`steelyard robustness`. Heavy imports wait inside the commands, so that `--help` is quick."""

from typer import Typer

from steelyard.cli.robustness import check, run, stored

app = Typer(
    help="Does the answer survive rewording, reordering and resampling? (SCORE)",
    no_args_is_help=True,
)
for group in (run, stored, check):
    app.add_typer(group.app)
