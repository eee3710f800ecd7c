"""What a submitter names on the command line: a folder, a file, or an address on the hub."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryFile

from steelyard.core.errors import SteelyardError
from steelyard.core.files import as_path, is_folder
from steelyard.server.content.archives import Upload, pack_folder
from steelyard.server.records import Draft

_FILE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".json", ".jsonl", ".csv", ".xlsx")


@contextmanager
def opened(draft: Draft, source: str) -> Iterator[tuple[Draft, list[Upload]]]:
    """The draft with its address, or else with the uploads that go with it."""
    path = as_path(source)
    if not (source and os.path.lexists(path)):
        is_path = source.startswith((".", "/", "~")) or source.lower().endswith(_FILE_SUFFIXES)
        if is_path or "/" not in source:
            raise SteelyardError(
                f"There is no file or folder {source!r}. An id on the hub is OWNER/NAME."
            )
        yield draft.model_copy(update={"address": source}), []
        return
    if draft.revision:
        raise SteelyardError(f"{source} is on this machine, so it has no revision to choose.")
    draft = draft.model_copy(update={"name": draft.name or path.resolve().name})
    try:
        with TemporaryFile() if is_folder(path) else path.open("rb") as file:
            if is_folder(path):
                pack_folder(path, file)
                file.seek(0)
            yield draft, [Upload("folder.zip" if is_folder(path) else path.name, file)]
    except OSError as error:
        raise SteelyardError(
            f"Cannot read {error.filename or source}: {error.strerror}."
        ) from error
