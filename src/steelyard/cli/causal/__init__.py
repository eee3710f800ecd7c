"""`steelyard causal`."""

from typer import Typer

from steelyard.cli.causal import aggregate, find, submit

app = Typer(
    help="Where does the model hold a variable? (MIB's causal variable track)",
    no_args_is_help=True,
)
for group in (find, submit, aggregate):
    app.add_typer(group.app)
