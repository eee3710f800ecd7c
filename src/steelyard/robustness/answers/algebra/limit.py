"""The time that one comparison may take."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import inf

SECONDS = 2.0

_deadline = ContextVar("deadline", default=inf)


class OutOfTimeError(Exception):
    pass


@contextmanager
def time_limit() -> Iterator[None]:
    """Counts this thread's processor time, so that a busy machine gives the same verdicts."""
    token = _deadline.set(time.thread_time() + SECONDS)
    try:
        yield
    finally:
        _deadline.reset(token)


def check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise OutOfTimeError
