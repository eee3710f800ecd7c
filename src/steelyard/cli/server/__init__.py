"""The leaderboard's commands. Heavy imports wait inside them, so that `--help` is quick."""

from typer import Typer

from steelyard.cli.server import admin, hosting, submitting

app = Typer()
app.add_typer(hosting.app)
app.add_typer(submitting.app)
app.add_typer(admin.app, name="admin")
