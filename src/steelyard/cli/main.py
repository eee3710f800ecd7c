"""The `steelyard` command: its subcommands, its messages and its exit status."""

import atexit
import gc
import io
import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any

from cyclopts import App, CycloptsError, Parameter
from pydantic import ValidationError

import steelyard
from steelyard.core.errors import (
    SteelyardError,
    SteelyardWarning,
    explain_option,
    first_line,
    printable,
)
from steelyard.core.files import ran_out_of_room
from steelyard.core.progress import note

app = App(
    name="steelyard",
    help="Steelyard measures what one accuracy number hides.",
    version=lambda: f"steelyard {steelyard.__version__}",
    default_parameter=Parameter(
        negative=(),  # only an option that is on by default gets a --no- form
        allow_repeating=True,  # the last one wins, so a recorded command can be amended
        json_list=False,
    ),
)

_SPINS = "3000"

# Each module is imported only when its command runs or shows its help.
_COMMANDS = {
    "demo": "starting:demo",
    "report": "starting:report",
    "doctor": "starting:doctor",
    "circuits": "circuits:app",
    "causal": "causal:app",
    "robustness": "robustness:app",
    "humanlike": "humanlike:app",
    "agreement": "agreement:app",
    "show": "starting:show",
    "view": "starting:view",
    "data": "starting:data",
    "serve": "server:serve",
    "submit": "server:submit",
    "status": "server:status",
    "withdraw": "server:withdraw",
    "admin": "server:admin",
}
for _place, (_name, _target) in enumerate(_COMMANDS.items()):
    app.command(f"steelyard.cli.{_target}", name=_name, sort_key=_place)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 0 if it went well, and with 2 after a user's mistake.

    Only a gate exits with 1 or 3, so a bug exits with 70 and a closed pipe with 141.
    """
    if arguments is None:  # so the process is the command's own
        _tune_process()
    words = sys.argv[1:] if arguments is None else list(arguments)
    with plain_messages():
        parse(words)()
    _, groups, rest = app.parse_commands(words)
    lacks_command = groups[-1].default_command is None and not rest  # so it printed only its help
    raise SystemExit(2 if lacks_command else 0)


def _tune_process() -> None:
    """Cut what a command spends beside its work. This must come before torch is imported."""
    # GNU OpenMP's threads spin for milliseconds after each operation. On a busy machine that takes
    # the core from the very thread that they wait for.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)
    # Importing torch and transformers makes 400,000 lasting objects, and each full collection
    # goes through them all. So the first is put off, and the last is left out.
    usual = gc.get_threshold()
    gc.set_threshold(*usual[:2], 200)
    gc.callbacks.append(lambda _, about: gc.set_threshold(*usual) if about["generation"] > 1 else 0)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    """Leave the objects to the system, unless a user's code has a file that is still to flush."""
    import psutil

    with suppress(psutil.Error, OSError):
        if all(file.fd in (0, 1, 2) for file in psutil.Process().open_files()):
            gc.freeze()


def parse(words: Sequence[str]) -> Callable[[], object]:
    """Check a command's words, and return a function that runs it."""
    if not words or words[0] in app.help_flags:
        for name in _COMMANDS:
            app[name]  # imports the command, so that the list of commands has its description
    words = _attach_values(words)
    try:
        command, bound, _ = app.parse_args(words, print_error=False, exit_on_error=False)
    except CycloptsError as error:
        if isinstance(error.__cause__, ValidationError):
            raise SteelyardError(explain_option(error.__cause__)) from None
        error.verbose = False
        usage = " ".join(["steelyard", *app.parse_commands(words)[0], "--help"])
        raise SteelyardError(f"{error} See `{usage}`.") from None
    return partial(command, *bound.args, **bound.kwargs)


def _attach_values(words: Sequence[str]) -> list[str]:
    """Write `--name -x` as `--name=-x`, so that a value with one hyphen is not taken for a flag."""
    names = list(takewhile(lambda word: not word.startswith("-"), words))
    command, attached = app.parse_commands(names)[1][-1], list[str]()
    for word in words:
        if re.match(r"-[^-]", word) and command.default_command and "--" not in attached:
            options = command.assemble_argument_collection()
            if any(attached[-1] in option.names and not option.is_flag() for option in options):
                word = f"{attached.pop()}={word}"
        attached.append(word)
    return attached


@contextmanager
def plain_messages() -> Iterator[None]:
    """Print warnings and users' mistakes as plain lines on stderr. A bug keeps its traceback."""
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
            raise SystemExit(error.exit_status) from None
        except KeyboardInterrupt:
            raise SystemExit(130) from None
        except BrokenPipeError:  # as after `steelyard ... | head`
            sys.stdout = None  # or Python would try the pipe again as it exits
            raise SystemExit(141) from None
        except Exception as error:
            if ran_out_of_room(error):
                note(f"Error: A disk is full ({first_line(error)}). Make room and try again.")
                raise SystemExit(2) from None
            note("".join(traceback.format_exception(error)))
            raise SystemExit(70) from error
        finally:
            logging.setLogRecordFactory(usual_record)


class _PrintableRecord(logging.LogRecord):
    """A log record that cannot drive the terminal. Libraries log users' names too."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        if self.exc_info:
            self.exc_text = printable("".join(traceback.format_exception(*self.exc_info)).rstrip())

    def getMessage(self) -> str:
        return printable(super().getMessage())
