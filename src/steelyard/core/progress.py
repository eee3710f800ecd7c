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
def track(
    description: str, total: float, *, show: bool = True, open_ended: bool = False
) -> Iterator[Advance]:
    """Show progress towards `total`. Yields the function to call with each amount done.

    Work that is `open_ended` may stop at any point, so no time left is given for it.
    """
    console = Console(stderr=True)
    if not show:
        yield lambda amount: None
    elif console.is_terminal or console.is_jupyter:
        with Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            *([] if open_ended else [TimeRemainingColumn(elapsed_when_finished=True)]),
            console=console,
            refresh_per_second=4,
            redirect_stdout=False,
        ) as bar:
            task = bar.add_task(printable(description), total=total)
            try:
                yield lambda amount: bar.advance(task, amount)
            except Exception:
                bar.live.transient = True  # or it would stay, as if its work still went on
                raise
            bar.update(task, completed=total)
    else:
        yield _log_lines(description, total, open_ended)


def _log_lines(description: str, total: float, open_ended: bool) -> Advance:
    """Log the share that is done and, from the second line on, the time left.

    The pace is measured from the first line. What comes before it is no guide: a model is loaded,
    caches are filled, and many items are begun at once.
    """
    started, done = monotonic(), 0.0
    logged: float | None = None
    first_line: tuple[float, float] | None = None
    lock = threading.Lock()

    def advance(amount: float) -> None:
        nonlocal done, logged, first_line
        with lock:
            done, now = done + amount, monotonic()
            logged = now if logged is None else logged
            # Lines thin out as the run grows long, so that hours of work do not flood a log.
            if not 0 < done < total or now - logged < max(LOG_EVERY_SECONDS, (now - started) / 10):
                return
            logged, line = now, f"{description}: {done / total:.0%}"
            since, before = first_line = first_line or (now, done)
            if done > before and not open_ended:
                left = (now - since) * (total - done) / (done - before)
                line += f", {timedelta(seconds=round(left))} left"
            note(line)

    return advance
