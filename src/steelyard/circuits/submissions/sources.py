"""Which of a folder's or a repository's files are circuits."""

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.sources import Source, list_source, names_repository

SUFFIXES = (".json", ".pt")


def open_source(source: StrPath) -> Source:
    return list_source(source, is_circuit_file)


def is_submission(source: StrPath) -> bool:
    """Whether this names a folder or a hub repository, rather than one circuit file."""
    name, path = os.fspath(source), as_path(source)
    if os.path.lexists(path):
        return is_folder(path)
    return names_repository(name, is_circuit_file)


def check_outside(source: StrPath, outputs: Iterable[StrPath | None]) -> None:
    """Refuse an output that would replace one of the submission's circuits, or pass for one."""
    root = as_path(source).resolve()
    for output in filter(None, outputs):
        path = as_path(output).resolve()
        if root in path.parents and is_circuit_file(path):
            raise SteelyardError(f"Cannot write {output}: it would lie among the circuits.")


def is_circuit_file(path: Path | PurePosixPath) -> bool:
    return path.suffix.lower() in SUFFIXES
