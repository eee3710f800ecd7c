"""The errors and warnings that users see, and the helpers that word them."""

import difflib
import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError

# Control characters, marks that reverse the text after them, and bytes that were not UTF-8.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PROXY_VARIABLES = ("all_proxy", "https_proxy", "http_proxy")
_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


class SteelyardError(ValueError):
    """A mistake that the user can put right. The command line prints it and exits with 2."""

    exit_status = 2


class DownloadError(SteelyardError):
    """A model or a data file could not be downloaded."""


class IncomparableError(SteelyardError):
    """Two runs cannot be compared. To a gate this is a verdict, and not a mistake."""


class GateError(SteelyardError):
    """A gate did not pass: its `exit_status` is 1 if it failed, and 3 if it is undecided."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class SteelyardWarning(UserWarning):
    """The run went on, but its numbers may not mean what the user thinks."""


def warn(message: str) -> str:
    """Issue a warning and return its text, so that the caller can keep it in a Result."""
    warnings.warn(printable(message), SteelyardWarning, stacklevel=3)
    return message


def choose(
    kind: str, name: str, known: Collection[str], aliases: Mapping[str, str] | None = None
) -> str:
    """Find the member of `known` that `name` spells, whatever its case, hyphens or underscores."""
    if not isinstance(name, str):
        raise SteelyardError(f"The {kind} should be one of {', '.join(known)}, not {quote(name)}.")
    spellings = {_fold(key): key for key in known}
    spellings |= {_fold(alias): key for alias, key in (aliases or {}).items()}
    if _fold(name) in spellings:
        return spellings[_fold(name)]
    hint = suggest(name, known, aliases)
    raise SteelyardError(f"Unknown {kind} {quote(name)}.{hint} Choose from: {', '.join(known)}.")


def suggest(name: str, known: Collection[str], aliases: Mapping[str, str] | None = None) -> str:
    """Write " Did you mean ...?" if a known name is close to `name`, and otherwise nothing."""
    spellings = {_fold(key): key for key in known}
    spellings |= {_fold(alias): key for alias, key in (aliases or {}).items()}
    near = difflib.get_close_matches(_fold(name), spellings, n=1)
    return f" Did you mean {spellings[near[0]]!r}?" if near else ""


def explain(error: "ValidationError") -> str:
    """Word the first problem that pydantic found in a record, as "field a.b: what is wrong"."""
    problem = error.errors()[0]
    cause = problem.get("ctx", {}).get("error")
    message = str(cause if isinstance(cause, ValueError) else problem["msg"]).rstrip(".")
    if problem["type"] == "extra_forbidden":
        message = "there is no such field"
    field = ".".join(map(str, problem["loc"]))
    return printable(f"field {field}: {message}" if field else message)


def explain_option(error: "ValidationError") -> str:
    """Word the first problem that pydantic found in a command's options, as a whole sentence."""
    problem = error.errors()[0]
    context = problem.get("ctx", {})
    if isinstance(context.get("error"), ValueError):
        return str(context["error"])
    name = str(problem["loc"][0] if problem["loc"] else "options").replace("_", " ")
    if problem["type"] == "missing":
        return f"The option {name} (--{name.replace(' ', '-')}) is required."
    for bound in _BOUNDS.keys() & context.keys():
        relation, limit = _BOUNDS[bound], context[bound]
        if bound == "gt" and isinstance(limit, int):
            relation, limit = "at least", limit + 1
        shown = str(limit).removesuffix(".0")
        return f"The {name} must be {relation} {shown}, not {problem['input']}."
    rule = problem["msg"].removeprefix("Input ").partition(", unable")[0]
    if not rule.startswith(("must", "should")):
        rule = f"is not valid ({rule})"
    return f"The {name} {rule}, not {quote(problem['input'])}."


def require_at_least(name: str, value: int | None, least: int) -> None:
    """Refuse a number below `least`. None passes."""
    if value is not None and value < least:
        raise SteelyardError(f"The {name} must be at least {least}, not {value}.")


def quote(value: object, width: int = 60) -> str:
    """Write a user's value for a message: escaped, and cut short if it is long."""
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def count(n: int, noun: str) -> str:
    """Write a number with its noun, as in "1 row" and "2 rows"."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def first_line(error: BaseException) -> str:
    """Take enough of a library's error to name its cause."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


def printable(text: str) -> str:
    """Escape whatever could drive a terminal. The escapes are JSON's, so JSON stays valid."""
    return _CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error and then each error that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        yield error
        seen.add(id(error))
        error = error.__cause__ or error.__context__


def network_cause(error: BaseException) -> str:
    """Say why a request got no answer. A proxy's variable is named, but never its secret value."""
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
