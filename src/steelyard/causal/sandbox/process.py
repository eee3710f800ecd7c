"""The child process, and the limits that it is held to."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, cast

import psutil
import torch

from steelyard.causal.sandbox import bubblewrap, wire
from steelyard.causal.sandbox.policy import CodePolicy
from steelyard.causal.sandbox.wire import Message

STARTUP_SECONDS = 300
"""For our own imports, which a cold disk makes slow."""
MAX_PROCESSES = 16

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from steelyard.causal.sandbox.child import main; main()"
)

Answer = Callable[[dict[str, Any]], dict[str, Any]]
"""The parent's reply to something that the child asks in the middle of a step."""


class Stopped(Exception):
    """The child is gone. The text, which is ours, completes "The script ..."."""


class Child:
    def __init__(self, folder: Path, policy: CodePolicy) -> None:
        self.policy = policy
        self.printed = b""
        """The end of what the latest step printed."""
        self._n_printed, self._seconds, self._deadline = 0, 0.0, float("inf")
        self._reason: str | None = None
        self._own_memory = float("inf")
        self._ended = threading.Event()

        if policy.trusted:
            python, path = [sys.executable], [str(Path(entry).absolute()) for entry in sys.path]
        else:
            python, path = bubblewrap.python_command(folder), bubblewrap.import_path()
        self._process = psutil.Popen(
            [*python, "-B", "-u", "-X", "utf8", "-c", _START, json.dumps(path)],
            env=None if policy.trusted else {},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        for job in (self._watch, self._drain):
            threading.Thread(target=job, daemon=True).start()
        self._folder = str(folder) if policy.trusted else bubblewrap.FOLDER

    def start(self, tokenizes: bool) -> None:
        """Wait for its imports, after which it limits itself. No script has run yet."""
        settings = {
            "folder": self._folder,
            "tokenizes": tokenizes,
            "threads": min(torch.get_num_threads(), 8),
            "memory": None if self.policy.trusted else int(self.policy.memory_gb * 2**30),
        }
        self.call(Message(settings), seconds=STARTUP_SECONDS)
        if not self.policy.trusted:
            self._own_memory = _resident(self._family())

    def call(
        self, message: Message, answer: Answer | None = None, seconds: float | None = None
    ) -> Message:
        self.printed, self._n_printed = b"", 0
        self._seconds = seconds or self.policy.seconds
        self._deadline = time.monotonic() + self._seconds
        try:
            while True:
                reply = self._exchange(message)
                if answer is None or "ask" not in reply.fields:
                    return reply
                message = Message(answer(reply.fields))
        finally:
            self._deadline = float("inf")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The parent's slow work does not count against the step."""
        left, self._deadline = self._deadline - time.monotonic(), float("inf")
        try:
            yield
        finally:
            self._deadline = time.monotonic() + left

    def close(self) -> None:
        self._stop("was stopped")
        self._process.wait()
        for pipe in (self._requests, self._replies):
            with suppress(OSError):
                pipe.close()

    def _exchange(self, message: Message) -> Message:
        try:
            if self._reason is None:
                wire.send(self._requests, message)
                return wire.receive(self._replies)
        except (EOFError, OSError):
            self._ended.wait(2)  # for its last words
            self._stop("ended its process")
        except ValueError:
            self._stop("sent a reply that is damaged or too long")
        raise Stopped(self._reason)

    def _stop(self, reason: str) -> None:
        self._reason = self._reason or reason
        for process in self._family():
            with suppress(psutil.Error):
                process.kill()

    def _family(self) -> list[psutil.Process]:
        try:
            return [self._process, *self._process.children(recursive=True)]
        except psutil.Error:
            return []

    def _watch(self) -> None:
        """The child's own limit on memory holds for each process, and this one for all of them."""
        while self._reason is None:
            family = [] if self.policy.trusted else self._family()
            if time.monotonic() > self._deadline:
                self._stop(f"did not finish a step in {self._seconds:g} seconds (--code-seconds)")
            elif len(family) > MAX_PROCESSES:
                self._stop(f"started more than {MAX_PROCESSES} processes")
            elif _resident(family) - self._own_memory > self.policy.memory_gb * 2**30:
                self._stop(f"used more than {self.policy.memory_gb:g} GB (--code-memory)")
            time.sleep(0.2)

    def _drain(self) -> None:
        with cast(Any, self._process.stderr) as output:
            while chunk := output.read1(2**16):
                self._n_printed += len(chunk)
                self.printed = (self.printed + chunk)[-1000:]
                if self._n_printed > self.policy.output_kb * 1024:
                    self._stop(f"printed more than {self.policy.output_kb:,} KB in one step")
                    break
        self._ended.set()


def _resident(family: list[psutil.Process]) -> int:
    total = 0
    for process in family:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total
