"""Warnings and errors, as plain lines on stderr."""

import io
import logging
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from steelyard.core.errors import SteelyardError, SteelyardWarning, first_line, printable
from steelyard.core.files import ran_out_of_room
from steelyard.core.progress import note


class _PrintableRecord(logging.LogRecord):
    """Libraries log users' names too, each through a handler of its own."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        if self.exc_info:
            self.exc_text = printable("".join(traceback.format_exception(*self.exc_info)).rstrip())

    def getMessage(self) -> str:
        return printable(super().getMessage())


@contextmanager
def plain_messages() -> Iterator[None]:
    """A user's mistake ends in one message and exit status 2; a bug keeps its traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # the locale's may not hold users' names
    usual_record = logging.getLogRecordFactory()
    logging.setLogRecordFactory(_PrintableRecord)
    with warnings.catch_warnings():
        usual = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *rest: Any, **named: Any) -> None:
            if issubclass(category, SteelyardWarning):
                note(f"Warning: {message}")
            else:
                usual(printable(str(message)), category, *rest, **named)

        warnings.showwarning = show
        warnings.simplefilter("default", SteelyardWarning)
        try:
            yield
        except SteelyardError as error:
            note(f"Error: {error}")
            raise SystemExit(2) from None
        except Exception as error:
            if ran_out_of_room(error):
                note(f"Error: A disk is full ({first_line(error)}). Make room and try again.")
                raise SystemExit(2) from None
            # Typer has set a hook of its own by now, which would print the message as it is.
            sys.excepthook = lambda *bug: note("".join(traceback.format_exception(*bug)))
            raise
        finally:
            logging.setLogRecordFactory(usual_record)
