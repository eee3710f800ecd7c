"""`steelyard causal`."""

from typer import Typer

app = Typer(
    help="Where does the model hold a variable? (MIB's causal variable track)",
    no_args_is_help=True,
)
