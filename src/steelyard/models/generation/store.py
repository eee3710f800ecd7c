"""A folder of responses that only ever grows.

    <folder>/<hash of the back end's identity>/<time>-<random>.jsonl

A file's first line holds the format and the identity; each later one a request's key and its
response. Every run appends to a file of its own, so runs share a folder without a lock, and a line
that a crash has torn is never written after.
"""

import json
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

from pydantic import BaseModel

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, as_path, check_writable, make_folder
from steelyard.core.formats import too_new
from steelyard.models.generation.requests import Response, digest

FORMAT = 1
FOLDER_VARIABLE = "STEELYARD_RESPONSES"
SYNC_EVERY_SECONDS = 10.0


class _Header(BaseModel):
    format: int
    backend: Any = None


class _Line(BaseModel):
    key: str
    response: Response


class ResponseStore:
    def __init__(self, folder: StrPath) -> None:
        self.folder = as_path(folder)

    @classmethod
    def default(cls) -> Self:
        """The folder that STEELYARD_RESPONSES names, or else one in the user's cache."""
        import platformdirs

        named = os.environ.get(FOLDER_VARIABLE)
        return cls(named or platformdirs.user_cache_path("steelyard") / "responses")

    def read(self, identity: Mapping[str, Any]) -> dict[str, Response]:
        """One back end's responses by `Request.key`. Of two for one request, the earlier run's."""
        found: dict[str, Response] = {}
        for path in sorted((self.folder / digest(identity)).glob("*.jsonl")):
            with _explained("read", path), path.open("rb") as file:
                for line in _intact_lines(file, path):
                    found.setdefault(line.key, line.response)
        return found

    @contextmanager
    def appending(self, identity: Mapping[str, Any]) -> Iterator[Callable[[str, Response], None]]:
        """Yields the function that stores a response under a key. It outlives this process."""
        name = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(4)}.jsonl"
        path = self.folder / digest(identity) / name
        make_folder(path.parent)
        check_writable(path)
        file: BinaryIO | None = None
        synced = time.monotonic()

        def append(key: str, response: Response) -> None:
            nonlocal file, synced
            with _explained("write", path):
                if file is None:
                    file = stack.enter_context(path.open("xb"))
                    file.write(_encoded({"format": FORMAT, "backend": identity}))
                file.write(_encoded({"key": key, "response": vars(response)}))
                file.flush()
                if time.monotonic() - synced >= SYNC_EVERY_SECONDS:  # against a power cut
                    os.fsync(file.fileno())
                    synced = time.monotonic()

        with ExitStack() as stack:
            try:
                yield append
            finally:
                with _explained("write", path):
                    stack.close()


def _encoded(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"


def _intact_lines(file: BinaryIO, path: Path) -> Iterator[_Line]:
    """A damaged line is passed over, and so its request is asked again."""
    try:
        header = _Header.model_validate(json.loads(file.readline()))
    except (ValueError, RecursionError):
        return
    if header.format > FORMAT:
        raise too_new(path, "response", header.format, FORMAT)
    if digest(header.backend) != path.parent.name:  # moved here from another model's folder
        return
    for line in file:
        with suppress(ValueError, RecursionError):
            yield _Line.model_validate(json.loads(line))


@contextmanager
def _explained(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SteelyardError(f"Cannot {verb} {path}: {error.strerror}.") from error
