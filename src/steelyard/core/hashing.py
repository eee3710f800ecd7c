"""Which Steelyard this is: its version for people, and a hash of its source for stored work."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

__version__ = version("steelyard")


@cache
def code_hash() -> str:
    """The key of all resumable work, since the version stays the same while a checkout changes."""
    digest = hashlib.sha256()
    # An editor's lock file may be a broken link that is named like a module.
    for path in filter(Path.is_file, sorted(Path(__file__).parents[1].rglob("*.py"))):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()
