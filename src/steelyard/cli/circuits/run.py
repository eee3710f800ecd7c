"""Many methods, tasks and models at once."""

from typer import Typer

app = Typer()
