"""Executors that make calls in this process or in a child. `cluster.py` has the one for Dask."""

import gc
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath

WORKER_VARIABLE = "STEELYARD_WORKER"

T = TypeVar("T")


@dataclass(frozen=True)
class Call(Generic[T]):
    """A function with no arguments, and what it needs in order to run on another machine."""

    function: Callable[[], T]
    reads: Sequence[StrPath] = ()
    """The files to copy there. `as_path` then leads from each name to its copy."""
    writes: Sequence[StrPath] = ()
    device: str | None = None
    """The device of the call's model, if it has one."""

    def __call__(self) -> T:
        return self.function()


class ExecutorLost(SteelyardError):
    """The executor went away. No call is at fault, and each can be made again."""


class Executor(Protocol):
    """Makes calls somewhere."""

    def map(self, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
        """Yield what the calls return, in any order, each as soon as it is ready."""


class LocalExecutor(AbstractContextManager["LocalExecutor"]):
    """Makes the calls in turn in this process, and frees their model when its block ends."""

    def map(self, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
        return (call() for call in calls)

    def __exit__(self, *error: object) -> None:
        if not is_worker():
            _evict()


def using(executor: Executor | None) -> AbstractContextManager[Executor]:
    """Use the caller's executor, which stays open, or else a local one for this block."""
    return LocalExecutor() if executor is None else nullcontext(executor)


_resident: dict[Hashable, Any] = {}


def is_worker() -> bool:
    """Tell whether this process makes a cluster's calls, and so keeps its model between them."""
    return os.environ.get(WORKER_VARIABLE) == str(os.getppid())


def resident(key: Hashable, load: Callable[[], T]) -> T:
    """Give the one model that this process keeps. A new key frees the last before loading."""
    if key not in _resident:
        _evict()
        _resident[key] = load()
    return _resident[key]


def _evict() -> None:
    if _resident:
        _resident.clear()
        gc.collect()  # a module's cycles would keep its weights


class ChildDied(SteelyardError):
    """A child process ended before it answered."""

    @property
    def category(self) -> str:
        """The cause as a fixed phrase, which may be shown to anyone."""
        return self.args[0]

    def __str__(self) -> str:
        return f"A job's process ended ({self.category}). What was finished is kept."


class ChildExecutor(AbstractContextManager["ChildExecutor"]):
    """Makes calls in a child process. Leaving the block, from any thread, kills the child.

    What the child prints goes to `log`. With `keep`, one child makes all the calls.
    """

    def __init__(
        self,
        log: Path | None = None,
        *,
        keep: bool = False,
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        self._log, self._keep, self._environment = log, keep, environment
        self._lock, self._is_closed = threading.Lock(), False
        self._child: subprocess.Popen[bytes] | None = None

    def map(self, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
        return (self._call(call) for call in calls)

    def kill(self) -> None:
        """Kill the child and all that it started."""
        with self._lock:
            if self._child is not None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._child.pid, signal.SIGKILL)
                self._child.wait()
                self._child = None

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._is_closed = True
        self.kill()

    def _call(self, call: Callable[[], Any]) -> Any:
        child, is_kept = self._spawn(), False
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            pickle.dump(pickle.dumps(call), child.stdin)
            child.stdin.flush()
            reply, is_kept = pickle.load(child.stdout), self._keep
            return reply
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                child.wait(5)
            killed = child.returncode == -signal.SIGKILL
            raise ChildDied("killed, perhaps for memory" if killed else "crashed") from None
        finally:
            if not is_kept:
                self.kill()
                child.stdout.close()
                with suppress(BrokenPipeError):
                    child.stdin.close()

    def _spawn(self) -> subprocess.Popen[bytes]:
        with self._lock, self._log.open("ab") if self._log else nullcontext() as log:
            if self._is_closed:
                raise ChildDied("stopped")
            if self._child is None or self._child.poll() is not None:
                self._child = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env={**self._environment, "PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,  # out of Ctrl-C's reach, and one group to kill
                )
            return self._child


def _serve() -> None:
    """Run in the child: read pickled calls from stdin, and write their values to stdout."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    os.nice(10)  # pages and heartbeats come first
    with suppress(OSError):  # and when memory runs out, Linux takes the job rather than its parent
        Path("/proc/self/oom_score_adj").write_text("1000")
    calls: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                calls.put(pickle.load(requests))
        finally:  # the parent's end has closed, however it ended
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=listen, daemon=True).start()
    while True:
        pickle.dump(pickle.loads(calls.get())(), replies)
        replies.flush()


if __name__ == "__main__":
    try:
        _serve()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)  # a normal exit would wait for the listener's lock on the pipe
