"""The errors and warnings that are meant for a user's eyes."""

import difflib
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping

# Besides the controls: what reverses the text after it, and the bytes of a name that is no UTF-8.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PROXY_VARIABLES = ("all_proxy", "https_proxy", "http_proxy")
_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")


class SteelyardError(ValueError):
    """Something the user can put right. The command line prints the message and exits with 2."""


class DownloadError(SteelyardError):
    """A model or a data file could not be had."""


class SteelyardWarning(UserWarning):
    """The run went on, but its numbers may not mean what the user thinks."""


def warn(message: str) -> str:
    """Issue a warning and hand it back, so that the caller can keep it in a Result."""
    warnings.warn(printable(message), SteelyardWarning, stacklevel=3)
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


def count(n: int, noun: str) -> str:
    """Write a number with its noun, as in "1 row" and "2 rows"."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """Enough of a library's error to name the cause."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def printable(text: str) -> str:
    """Text that cannot drive a terminal. Controls are spelled as in JSON, which so stays valid."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__ or error.__context__


def network_cause(error: BaseException) -> str:
    """Why a request got no answer. It names a proxy's variable, but never its secret value."""
    proxies = {
        name: value
        for name, value in sorted(os.environ.items())
        if value and name.lower() in _PROXY_VARIABLES
    }
    for name, value in proxies.items():
        scheme, is_named, _ = value.lower().partition("://")
        if is_named and scheme not in _PROXY_SCHEMES:
            return (
                f"{name} names a proxy of the kind {quote(scheme)}, which cannot be used; "
                "give it as socks5://, socks5h:// or http://, or unset it"
            )
    cause = first_line(error).rstrip(".")
    return f"{cause}, with a proxy set in {' and '.join(proxies)}" if proxies else cause


def _fold(name: str) -> str:
    return name.strip().casefold().replace("-", "_")
