"""Running batches side by side on a CPU.

A pass is thousands of small operations. When all threads share each one, they wait for each other
after it and for Python before the next. Two batches at once, with half the threads each, do not.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TypeVar

import torch

A = TypeVar("A")
B = TypeVar("B")

Poll = Callable[[], None]
"""For long work to call now and then. It raises once nobody waits for the result."""


def n_workers(device: torch.device) -> int:
    return 2 if device.type == "cpu" and torch.get_num_threads() % 2 == 0 else 1


@contextmanager
def default_modes(device: torch.device) -> Iterator[None]:
    """Without the caller's autocast and inference mode, as a new thread would be."""
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        yield


def side_by_side(work: Callable[[A, Poll], B], items: Iterable[A], workers: int) -> Iterator[B]:
    """`map`, in order, with torch's threads shared out among the workers."""
    if workers == 1:
        yield from (work(item, lambda: None) for item in items)
        return
    threads, abandoned = torch.get_num_threads(), threading.Event()

    started = threading.Barrier(workers)

    def take_share() -> None:
        torch.get_num_threads()  # torch sets a new thread's count on first use; get that over with
        torch.set_num_threads(threads // workers)
        started.wait()

    def poll() -> None:
        if abandoned.is_set():
            raise CancelledError

    pool = ThreadPoolExecutor(workers)
    try:
        wait([pool.submit(take_share) for _ in range(workers)])
        torch.set_num_threads(threads)  # the workers' calls also set the default for new threads
        futures: deque[Future[B]] = deque(pool.submit(work, item, poll) for item in items)
        while futures:
            yield futures.popleft().result()
    finally:
        abandoned.set()
        started.abort()
        pool.shutdown(cancel_futures=True)
