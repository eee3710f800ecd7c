"""Warnings and errors, as plain lines on stderr."""

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from steelyard.core.errors import SteelyardError, SteelyardWarning
from steelyard.core.progress import note


@contextmanager
def plain_messages() -> Iterator[None]:
    """A user's mistake ends in one message and exit status 2; a bug keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the locale's may not hold users' names
    with warnings.catch_warnings():
        usual = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
            if issubclass(category, SteelyardWarning):
                note(f"Warning: {message}")
            else:
                usual(message, category, *rest, **named)

        warnings.showwarning = show
        warnings.simplefilter("default", SteelyardWarning)
        try:
            yield
        except SteelyardError as error:
            note(f"Error: {error}")
            raise SystemExit(2) from None
