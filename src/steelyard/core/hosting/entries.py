"""From a submission's frozen content to what a benchmark's own functions take, and back."""

import shlex
import warnings
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import replace
from urllib.parse import quote

from steelyard.core.board import Entry, Form, Verdict
from steelyard.core.errors import DownloadError, SteelyardError, SteelyardWarning
from steelyard.core.files import ran_out_of_room
from steelyard.core.problems import Problem


def source_of(entry: Entry) -> str:
    """The uploaded folder, or the address of the hub's folder at its commit."""
    if entry.folder is not None:
        return str(entry.folder.absolute())
    # An address, unlike a bare id, can never be taken for a folder on this machine.
    parts = (entry.address or "").strip("/").split("/")
    path = [*parts[:2], "tree", entry.commit or "main", *parts[2:]]
    return "https://huggingface.co/" + "/".join(quote(part, safe="") for part in path)


def public_command(command: str, entry: Entry) -> str:
    """With FOLDER for the place where the server keeps an upload."""
    if entry.folder is None:
        return command
    return shlex.join(word.replace(source_of(entry), "FOLDER") for word in shlex.split(command))


def quietly() -> AbstractContextManager[None]:
    """A job's warnings are in its Result, and may quote items that no log should hold."""
    return warnings.catch_warnings(action="ignore", category=SteelyardWarning)


def verdict_of(entry: Entry, forms: Collection[Form], check: Callable[[], Verdict]) -> Verdict:
    """What `check` finds, with no path of the server's. The server's own faults are raised."""
    if entry.form not in forms:
        return Verdict((), [Problem(".", " or ".join(forms), entry.form)])
    try:
        with quietly():
            verdict = check()
    except SteelyardError as error:
        if isinstance(error, DownloadError) or ran_out_of_room(error):
            raise
        found = f"a fault. {str(error).rstrip('.')}"
        verdict = Verdict((), [Problem(".", "a submission that can be read", found)])

    def public(text: str) -> str:
        if entry.folder is None:
            return text
        folder = source_of(entry)
        return text.replace(f"{folder}/", "").replace(folder, "the submission")

    return replace(
        verdict,
        cells=() if verdict.problems else verdict.cells,
        problems=[
            replace(p, file=public(p.file), expected=public(p.expected), found=public(p.found))
            for p in verdict.problems
        ],
        warnings=list(map(public, verdict.warnings)),
    )
