"""An executor that makes each call in a new process, which cannot outlive this one."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class ChildDied(Exception):
    """Its message is a category, and so may be shown."""


class ChildExecutor(AbstractContextManager["ChildExecutor"]):
    """What the children print goes to `log`. Leaving the block kills them, from any thread."""

    def __init__(self, log: Path) -> None:
        self._log, self._lock, self._is_closed = log, threading.Lock(), False
        self._child: subprocess.Popen[bytes] | None = None

    def map(self, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
        return (self._call(call) for call in calls)

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._is_closed = True
        self._end()

    def _call(self, call: Callable[[], Any]) -> Any:
        child = self._spawn()
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            pickle.dump(call, child.stdin)
            child.stdin.flush()
            return pickle.load(child.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            with suppress(subprocess.TimeoutExpired):
                child.wait(5)
            killed = child.returncode == -signal.SIGKILL
            raise ChildDied("killed, perhaps for memory" if killed else "crashed") from None
        finally:
            self._end()
            child.stdout.close()
            with suppress(BrokenPipeError):
                child.stdin.close()

    def _spawn(self) -> subprocess.Popen[bytes]:
        with self._lock, self._log.open("ab") as log:
            if self._is_closed:
                raise ChildDied("stopped")
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # out of Ctrl-C's reach, and one group to kill
            )
            return self._child

    def _end(self) -> None:
        with self._lock:
            if self._child is not None:
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._child.pid, signal.SIGKILL)
                self._child.wait()
                self._child = None


def _serve_one_call() -> None:
    orders, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    os.nice(10)  # pages come first
    with suppress(OSError):  # and when memory runs out, Linux takes the job rather than the server
        Path("/proc/self/oom_score_adj").write_text("1000")
    call = pickle.load(orders)

    def die_with_parent() -> None:
        os.read(orders.fileno(), 1)  # returns when the parent's end closes, however it ends
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=die_with_parent, daemon=True).start()
    pickle.dump(call(), replies)
    replies.flush()


if __name__ == "__main__":
    _serve_one_call()
