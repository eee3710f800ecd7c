"""Hashes of JSON values, files and Steelyard's source, and names that are safe for files."""

import hashlib
import json
import re
from functools import cache
from pathlib import Path


def digest(value: object, length: int = 32) -> str:
    """Hash a JSON value, and return the first `length` of the SHA-256's 64 hex digits.

    Stored responses, items and folders are found by these hashes, so they must never change.
    """
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


@cache
def code_hash() -> str:
    """Hash Steelyard's source files.

    Resumable work is keyed by this, since the version stays the same while a checkout changes.
    """
    # An editor's lock file may be a broken link that is named like a module.
    files = sorted(Path(__file__).parents[1].rglob("*.[pch]*"))
    paths = (path for path in files if path.suffix in (".py", ".c", ".h") and path.is_file())
    return digest([hashlib.sha256(path.read_bytes()).hexdigest() for path in paths], 64)


def safe_name(text: str, length: int = 60, *, keep: str = "", trim: bool = True) -> str:
    """Turn text into a file name of at most `length` characters.

    Each run of anything but letters, digits, `_.-` and the characters in `keep` becomes a hyphen.
    `trim` drops dots and hyphens from both ends first, so that the name is not hidden, `..` or
    empty. Turn it off only for a piece of a longer name.
    """
    name = re.sub(rf"[^\w.{re.escape(keep)}-]+", "-", text)
    return (name.strip(".-")[:length] or "unnamed") if trim else name[:length]
