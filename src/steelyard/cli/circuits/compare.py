"""Comparing, combining and drawing circuits."""

from typer import Typer

app = Typer()
