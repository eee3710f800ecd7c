"""The command that repeats a Result."""

import shlex
from collections.abc import Mapping, Sequence


def command_line(words: Sequence[str], flags: Mapping[str, object]) -> str:
    """A flag that is None or False is left out, and a list gives its flag once for each member."""
    arguments = []
    for name, value in flags.items():
        flag = "--" + name.replace("_", "-")
        for member in value if isinstance(value, list) else [value]:
            if member is not None and member is not False:
                arguments += [flag] if member is True else [flag, str(member)]
    return shlex.join(["steelyard", *words, *arguments])
