"""The command that repeats a Result."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any


def command(words: Sequence[str], flags: Mapping[str, Any]) -> str:
    """Flags without a value are left out, and a list gives its flag once for each member."""
    given = [
        (f"--{name.replace('_', '-')}", member)
        for name, value in flags.items()
        for member in (value if isinstance(value, list) else [value])
        if member is not None and member is not False
    ]
    arguments = [
        word for flag, value in given for word in ([flag] if value is True else [flag, str(value)])
    ]
    return shlex.join(["steelyard", "robustness", *words, *arguments])
