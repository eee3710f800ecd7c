"""Stored responses, in a folder that is only ever appended to.

    <folder>/<hash of the back end's identity>/<time>-<random>.jsonl

A file's first line holds the format and the identity; each later one a request's key and its
response. Every run appends to its own file, so runs share a folder without a lock, and
nothing is ever written after a line that a crash left incomplete.

A run's folder has its own store, `responses`. Each time that an endpoint is asked afresh it gets
another: `responses.2`, and so on. A file `state` there says whether the run has finished.
"""

import json
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel

from steelyard.core.errors import SteelyardError
from steelyard.core.files import (
    StrPath,
    as_path,
    check_writable,
    make_folder,
    too_new,
    write_atomically,
)
from steelyard.core.hashing import digest
from steelyard.core.progress import note
from steelyard.core.runs import RESULT
from steelyard.models.generation.backend import Failure, Outcome, Response

FORMAT = 1
FOLDER_VARIABLE = "STEELYARD_RESPONSES"
SYNC_EVERY_SECONDS = 10.0
ELSEWHERE = " Keep this model's responses in another folder."

_RESPONSES, _STATE = "responses", "state"

T = TypeVar("T")


class _FileHeader(BaseModel):
    format: int
    backend: Any = None


class _StoredResponse(BaseModel):
    key: str
    response: Response


class ResponseStore:
    """A folder of responses, filed by the back end's identity and the request's key."""

    def __init__(self, folder: StrPath) -> None:
        self.folder = as_path(folder)

    def read(self, identity: Mapping[str, Any]) -> dict[str, Response]:
        """Read one back end's responses by `Request.key`. Of two for a key, the earlier wins."""
        found: dict[str, Response] = {}
        for path in sorted((self.folder / digest(identity)).glob("*.jsonl")):
            with _explained("read", path), path.open("rb") as file:
                for line in _intact_lines(file, path):
                    found.setdefault(line.key, line.response)
        return found

    @contextmanager
    def appending(self, identity: Mapping[str, Any]) -> Iterator[Callable[[str, Response], None]]:
        """Yield a function that stores a response under a key, and flushes it at once."""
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
                if time.monotonic() - synced >= SYNC_EVERY_SECONDS:  # in case of a power cut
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


def _intact_lines(file: BinaryIO, path: Path) -> Iterator[_StoredResponse]:
    """Skip any damaged line, so that its request is asked again."""
    try:
        header = _FileHeader.model_validate(json.loads(file.readline()))
    except (ValueError, RecursionError):
        return
    if header.format > FORMAT:
        raise too_new(path, "response", header.format, FORMAT)
    if digest(header.backend) != path.parent.name:  # moved here from another model's folder
        return
    for line in file:
        with suppress(ValueError, RecursionError):
            yield _StoredResponse.model_validate(json.loads(line))


class ModelChangedError(SteelyardError):
    """A server's replies come from another model than those that are stored."""


class RunStores:
    """Chooses a run's store: one of those in its folder, or the one that the user named.

    An endpoint's name does not say which weights are behind it. So with `renews`, only an
    unfinished run keeps the replies that it has, unless the user asks to `reuse` them.
    """

    def __init__(
        self, folder: Path | None, responses: StrPath | None, *, renews: bool, reuse: bool
    ) -> None:
        named = responses or os.environ.get(FOLDER_VARIABLE)
        self.is_shared, self._renews = bool(named), renews and not named
        self.path = as_path(named).absolute() if named else folder and latest_store(folder)
        self._is_afresh = self._renews and not reuse and self._has_finished()
        self._reuses = reuse
        if self._is_afresh:
            self.path = self.path and _next_store(self.path)

    def fill(self, ask: Callable[[], T], confirm: Callable[[Path], None], *, progress: bool) -> T:
        """Call `ask`, which stores replies at `path`, and start afresh if the model has changed.

        If `ask` needed no new reply, `confirm` checks that the server still has the same model.
        """
        if not self._renews or self.path is None:
            return ask()
        if self._is_afresh and progress:
            note("The last run here finished, so the endpoint is asked afresh. See --reuse.")
        self.mark(finished=False)
        files = set(self.path.glob("*/*.jsonl"))
        try:
            found = ask()
            if not self._reuses and files == set(self.path.glob("*/*.jsonl")):
                confirm(self.path)
            return found
        except ModelChangedError as change:
            note(f"{str(change).removesuffix(ELSEWHERE)} Asking afresh.")
        self.path = _next_store(self.path)
        self.mark(finished=False)
        return ask()

    @contextmanager
    def marking_finished(self, outcomes: Iterable[Outcome | None]) -> Iterator[None]:
        """Mark the run finished after this block, unless it is interrupted or can be retried."""
        finished = not any(isinstance(o, Failure) and o.kind == "unavailable" for o in outcomes)
        try:
            yield
        except SteelyardError:
            self.mark(finished=finished)
            raise
        self.mark(finished=finished)

    def _has_finished(self) -> bool:
        if self.path is None or not self.path.exists():
            return False
        with _explained("read", state := self.path / _STATE):
            if state.exists():
                return state.read_bytes().strip() == b"finished"
        return self.path.with_name(RESULT).exists()

    def mark(self, *, finished: bool) -> None:
        """Record whether the run has finished, and so whether the next one asks afresh."""
        if self._renews and self.path is not None:
            make_folder(self.path)
            write_atomically(self.path / _STATE, "finished\n" if finished else "unfinished\n")


def latest_store(folder: Path) -> Path:
    """Return a run's last store that holds any reply, so that a false start hides nothing."""
    stores = (file.parents[1] for file in folder.glob(f"{_RESPONSES}.*/*/*.jsonl"))
    later = (path for path in stores if path.suffix[1:].isdecimal())
    return max(later, key=_number, default=folder / _RESPONSES)


def _next_store(store: Path) -> Path:
    return store.with_suffix(f".{_number(store) + 1}")


def _number(store: Path) -> int:
    return int(store.suffix[1:] or 1)


@contextmanager
def _explained(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SteelyardError(f"Cannot {verb} {path}: {error.strerror}.") from error
