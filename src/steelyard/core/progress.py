"""Progress with time left, on stderr: a bar in a terminal, an occasional line in a log."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from steelyard.core.errors import printable

Advance = Callable[[float], None]

LOG_EVERY_SECONDS = 5.0


def note(message: str) -> None:
    """Print to stderr, escaping whatever could drive the terminal."""
    print(printable(message), file=sys.stderr, flush=True)


def say(text: str, end: str = "\n") -> None:
    """Print to stdout, escaping whatever could drive the terminal."""
    print(printable(text), end=end, flush=True)


@contextmanager
def track(description: str, total: float, *, show: bool = True) -> Iterator[Advance]:
    """Show progress towards `total`. Yields the function to call with each amount done."""
    console = Console(stderr=True)
    if not show:
        yield lambda amount: None
    elif console.is_terminal or console.is_jupyter:
        with Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            refresh_per_second=4,
            redirect_stdout=False,
        ) as bar:
            task = bar.add_task(printable(description), total=total)
            yield lambda amount: bar.advance(task, amount)
            bar.update(task, completed=total)
    else:
        yield _log_lines(description, total)


def _log_lines(description: str, total: float) -> Advance:
    started = logged = monotonic()
    done = 0.0
    lock = threading.Lock()

    def advance(amount: float) -> None:
        nonlocal done, logged
        with lock:
            done += amount
        now = monotonic()
        # Lines thin out as the run grows long, so that hours of work do not flood a log.
        if 0 < done < total and now - logged >= max(LOG_EVERY_SECONDS, (now - started) / 10):
            logged = now
            left = timedelta(seconds=round((now - started) * (total - done) / done))
            note(f"{description}: {done / total:.0%}, {left} left")

    return advance
