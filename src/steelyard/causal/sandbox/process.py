"""Starts the child process under bubblewrap, and holds it to its limits.

The sandbox has no network and no environment, and can read only Python and the scripts.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any, cast

import psutil
import torch

import steelyard
from steelyard.causal.options import CodePolicy
from steelyard.causal.sandbox import wire
from steelyard.causal.sandbox.wire import SCRATCH_BYTES, WireMessage
from steelyard.core.errors import first_line

VARIABLE = "STEELYARD_SANDBOX"
FOLDER = "/run/steelyard/given"
"""Where the child finds its folder. No Python is installed there, so the mount hides none."""

_PACKAGE = "/run/steelyard/source"
_SYSTEM = ("/usr", "/bin", "/lib", "/lib32", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_ISOLATION = (
    *("--unshare-all", "--die-with-parent", "--new-session", "--clearenv", "--cap-drop", "ALL"),
    *("--proc", "/proc", "--dev", "/dev", "--size", str(SCRATCH_BYTES), "--tmpfs", "/tmp"),
)
_READ_ONLY = ("--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/")


def why_unavailable() -> str | None:
    """Say why no sandbox can start here, if none can. Containers often forbid its namespaces."""
    if program := _program():
        return _probe(program)
    if named := os.environ.get(VARIABLE):
        return f"{VARIABLE} names {named}, which is not a program"
    return "bubblewrap is not installed (on Debian or Ubuntu: apt install bubblewrap)"


def _program() -> str | None:
    return shutil.which(os.environ.get(VARIABLE) or "bwrap")


@cache
def _probe(program: str) -> str | None:
    try:
        trial = [*_command(program), "-c", "print('ready')"]
        ran = subprocess.run(trial, env={}, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{program} does not run ({first_line(error)})"
    if ran.stdout.strip() == "ready":
        return None
    said = ran.stderr.strip()[-300:] or f"exit status {ran.returncode}"
    return f"{program} cannot start one ({said}); it needs version 0.8 and user namespaces"


def _command(program: str, *mounts: str) -> list[str]:
    """Make the command that starts a bare Python in the sandbox."""
    python = os.path.realpath(sys.executable)
    base = (sysconfig.get_config_var("LIBDIR") or "/usr/lib", str(Path(sys.base_prefix, "lib")))
    shown = dict.fromkeys([*_SYSTEM, *base, *_libraries(), python])
    return [
        program,
        *_ISOLATION,
        *(word for path in shown for word in ("--ro-bind-try", path, path)),
        *("--ro-bind", str(Path(steelyard.__file__).parent), f"{_PACKAGE}/steelyard"),
        *mounts,
        *_READ_ONLY,
        *("--chdir", "/tmp", python, "-I", "-S"),
    ]


def _libraries() -> Iterator[str]:
    """List the libraries in `sys.path`. The rest may be a project's folder, with its data."""
    for entry in sys.path:
        standard = Path(entry).is_relative_to(Path(sys.base_prefix, sys.platlibdir))
        if standard or Path(entry).name in ("site-packages", "dist-packages"):
            yield entry


STARTUP_SECONDS = 300
"""The time allowed for Steelyard's own imports, which a cold disk makes slow."""
MAX_PROCESSES = 16

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from steelyard.causal.sandbox.child import main; main()"
)

AnswerChild = Callable[[dict[str, Any]], dict[str, Any]]
"""The parent's reply to something that the child asks in the middle of a step."""


class ScriptStopped(Exception):
    """Says that the child is gone. The text is ours, and completes "The script ..."."""


class SandboxProcess:
    """Runs the child, and stops it if it takes too long, grows too large or prints too much."""

    def __init__(self, folder: Path, policy: CodePolicy) -> None:
        self.policy = policy
        self.printed = b""
        """The end of what the latest step printed."""
        self._n_printed, self._seconds, self._deadline = 0, 0.0, float("inf")
        self._reason: str | None = None
        self._memory_at_start = float("inf")
        self._ended = threading.Event()

        if policy.trusted:
            python, path = [sys.executable], [str(Path(entry).absolute()) for entry in sys.path]
        else:
            python = _command(str(_program()), "--ro-bind", str(folder), FOLDER)
            path = [_PACKAGE, *_libraries()]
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
        self._folder = str(folder) if policy.trusted else FOLDER

    def start(self, tokenizes: bool) -> None:
        """Wait for the child's imports, after which it limits itself. No script has run yet."""
        settings = {
            "folder": self._folder,
            "tokenizes": tokenizes,
            "threads": min(torch.get_num_threads(), 8),
            "memory": None if self.policy.trusted else int(self.policy.memory_gb * 2**30),
        }
        self.call(WireMessage(settings), seconds=STARTUP_SECONDS)
        if not self.policy.trusted:
            self._memory_at_start = _resident(self._process_tree())

    def call(
        self, message: WireMessage, answer: AnswerChild | None = None, seconds: float | None = None
    ) -> WireMessage:
        """Send one step and return its reply, answering the child's questions meanwhile."""
        self.printed, self._n_printed = b"", 0
        self._seconds = seconds or self.policy.seconds
        self._deadline = time.monotonic() + self._seconds
        try:
            while True:
                reply = self._exchange(message)
                if answer is None or "ask" not in reply.fields:
                    return reply
                message = WireMessage(answer(reply.fields))
        finally:
            self._deadline = float("inf")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the step's clock while the parent does slow work."""
        left, self._deadline = self._deadline - time.monotonic(), float("inf")
        try:
            yield
        finally:
            self._deadline = time.monotonic() + left

    def close(self) -> None:
        """Kill the child and every process that it started."""
        self._stop("was stopped")
        self._process.wait()
        for pipe in (self._requests, self._replies):
            with suppress(OSError):
                pipe.close()

    def _exchange(self, message: WireMessage) -> WireMessage:
        try:
            if self._reason is None:
                wire.send(self._requests, message)
                return wire.receive(self._replies)
        except (EOFError, OSError):
            self._ended.wait(2)  # for its last words
            self._stop("ended its process")
        except ValueError:
            self._stop("sent a reply that is damaged or too long")
        raise ScriptStopped(self._reason)

    def _stop(self, reason: str) -> None:
        self._reason = self._reason or reason
        for process in self._process_tree():
            with suppress(psutil.Error):
                process.kill()

    def _process_tree(self) -> list[psutil.Process]:
        try:
            return [self._process, *self._process.children(recursive=True)]
        except psutil.Error:
            return []

    def _watch(self) -> None:
        """Enforce the limits. The child's own limit on memory covers only one process."""
        while self._reason is None:
            processes = [] if self.policy.trusted else self._process_tree()
            if time.monotonic() > self._deadline:
                self._stop(f"did not finish a step in {self._seconds:g} seconds (--code-seconds)")
            elif len(processes) > MAX_PROCESSES:
                self._stop(f"started more than {MAX_PROCESSES} processes")
            elif _resident(processes) - self._memory_at_start > self.policy.memory_gb * 2**30:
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


def _resident(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total
