"""The errors and warnings that are meant for a user's eyes."""

import difflib
import warnings
from collections.abc import Collection, Mapping


class SteelyardError(ValueError):
    """Something the user can put right. The command line prints the message and exits with 2."""


class DownloadError(SteelyardError):
    """A model or a data file could not be had."""


class SteelyardWarning(UserWarning):
    """The run went on, but its numbers may not mean what the user thinks."""


def warn(message: str) -> str:
    """Issue a warning and hand it back, so that the caller can keep it in a Result."""
    warnings.warn(message, SteelyardWarning, stacklevel=3)
    return message


def choose(
    kind: str, name: str, known: Collection[str], aliases: Mapping[str, str] | None = None
) -> str:
    """The member of `known` that `name` spells, whatever its case, hyphens or underscores."""
    if not isinstance(name, str):
        raise SteelyardError(f"The {kind} should be one of {', '.join(known)}, not {quote(name)}.")
    spellings = {_fold(key): key for key in known}
    spellings |= {_fold(alias): key for alias, key in (aliases or {}).items()}
    if _fold(name) in spellings:
        return spellings[_fold(name)]
    near = difflib.get_close_matches(_fold(name), spellings, n=1)
    hint = f" Did you mean {spellings[near[0]]!r}?" if near else ""
    raise SteelyardError(f"Unknown {kind} {quote(name)}.{hint} Choose from: {', '.join(known)}.")


def require_at_least(name: str, value: int | None, least: int) -> None:
    if value is not None and value < least:
        raise SteelyardError(f"The {name} must be at least {least}, not {value}.")


def quote(value: object, width: int = 60) -> str:
    """A user's value as it appears in a message: escaped, and cut if long."""
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def first_line(error: BaseException) -> str:
    """Enough of a library's error to name the cause."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def _fold(name: str) -> str:
    return name.strip().casefold().replace("-", "_")
