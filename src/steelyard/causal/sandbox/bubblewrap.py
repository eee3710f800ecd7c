"""The sandbox: no network, no environment, and only Python and the scripts to read."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import steelyard
from steelyard.core.errors import first_line

VARIABLE = "STEELYARD_SANDBOX"
FOLDER = "/run/steelyard/given"
"""Where the child finds its folder. No Python is installed there, so the mount hides none."""
SCRATCH_BYTES = 2**28

_PACKAGE = "/run/steelyard/source"
_SYSTEM = ("/usr", "/bin", "/lib", "/lib32", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")
_ISOLATION = (
    *("--unshare-all", "--die-with-parent", "--new-session", "--clearenv", "--cap-drop", "ALL"),
    *("--proc", "/proc", "--dev", "/dev", "--size", str(SCRATCH_BYTES), "--tmpfs", "/tmp"),
)
_READ_ONLY = ("--remount-ro", "/proc", "--remount-ro", "/dev", "--remount-ro", "/")


def why_unavailable() -> str | None:
    """None if a sandbox can be started here. Containers often forbid the namespaces it needs."""
    if program := _program():
        return _probe(program)
    if named := os.environ.get(VARIABLE):
        return f"{VARIABLE} names {named}, which is not a program"
    return "bubblewrap is not installed (on Debian or Ubuntu: apt install bubblewrap)"


def python_command(folder: Path) -> list[str]:
    """Starts a bare Python in the sandbox. It needs `import_path` to find any package."""
    return _command(str(_program()), "--ro-bind", str(folder), FOLDER)


def import_path() -> list[str]:
    return [_PACKAGE, *_libraries()]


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
    """Not the rest of `sys.path`, which may be a project's folder with its data."""
    for entry in sys.path:
        standard = Path(entry).is_relative_to(Path(sys.base_prefix, sys.platlibdir))
        if standard or Path(entry).name in ("site-packages", "dist-packages"):
            yield entry
