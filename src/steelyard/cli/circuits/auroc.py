"""Scoring against a known circuit."""

from typer import Typer

app = Typer()
