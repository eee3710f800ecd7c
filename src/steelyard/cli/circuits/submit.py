"""Submissions to MIB's leaderboard."""

from typer import Typer

app = Typer()
