"""Uploads, repacked as one plain zip. No name that a stranger chose touches the server's disk."""

import hashlib
import io
import json
import os
import re
import stat
import tarfile
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Self

from steelyard.core.board import Form
from steelyard.core.errors import first_line, quote
from steelyard.core.files import file_hash
from steelyard.core.sources import UNPRINTABLE, is_hidden, list_source
from steelyard.server.config import Limits
from steelyard.server.refusals import BadInput, Refusal, TooLarge

MB = 2**20
_TAR = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_UNREAD = (".7z", ".rar", ".tar.zst")
_LITTER = ("thumbs.db", "desktop.ini", "__pycache__")


@dataclass(frozen=True)
class Upload:
    name: str
    """An archive's name, or a file's path from the folder that was chosen."""
    file: IO[bytes]
    """Seekable."""


def pack(uploads: Sequence[Upload], target: IO[bytes], form: Form, limits: Limits) -> str:
    """Writes the zip, and gives a digest that is the same however the files were sent."""
    if sum(upload.file.seek(0, os.SEEK_END) for upload in uploads) > limits.upload_mb * MB:
        raise TooLarge(f"The upload is larger than this server's limit of {limits.upload_mb} MB.")
    hashes: dict[PurePosixPath, str] = {}
    budget = _Budget(limits)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as packed:
        for name, chunks in _members(uploads, budget):
            path = _safe_path(name)
            if is_hidden(path) or any(part.lower() in _LITTER for part in path.parts):
                continue
            if path in hashes:
                raise BadInput(f"The upload has {quote(name)} twice.")
            running = hashlib.sha256()
            with packed.open(str(path), "w", force_zip64=True) as file:
                for chunk in chunks:
                    running.update(chunk)
                    file.write(chunk)
            hashes[path] = running.hexdigest()
    if not hashes:
        raise BadInput("The upload holds no files.")
    if both := {parent for path in hashes for parent in path.parents} & hashes.keys():
        raise BadInput(f"The upload has {quote(str(min(both)))} as a file and as a folder.")
    return _digest(hashes, form)


def pack_folder(folder: Path, target: IO[bytes]) -> None:
    """A folder of one's own under its name, as `unpack` expects it. Links are followed."""
    top = folder.resolve().name.lstrip(".") or "submission"
    with zipfile.ZipFile(
        target, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as packed:
        for path, size in list_source(folder, lambda path: True).entries.items():
            if size is not None and (folder / path).is_file():
                packed.write(folder / path, f"{top}/{path}")


def unpack(data: bytes, folder: Path, form: Form | None = None) -> tuple[Path, str]:
    """One of our own zips into a new folder: the top of its content, and its digest."""
    with zipfile.ZipFile(io.BytesIO(data)) as packed:
        paths = [PurePosixPath(name) for name in packed.namelist()]
        folder.mkdir(parents=True)
        packed.extractall(folder)
    hashes = {path: str(file_hash(folder / path)) for path in paths}
    return folder / _top(paths, form), _digest(hashes, form)


def _top(paths: Collection[PurePosixPath], form: Form | None) -> str:
    """The one folder that holds everything, as when a folder is zipped or chosen in a browser."""
    if form == "files" and all(len(path.parts) <= 2 for path in paths):
        return ""  # such a submission has a folder for each cell, and this is its only cell
    firsts = {path.parts[0] if len(path.parts) > 1 else "" for path in paths}
    return firsts.pop() if len(firsts) == 1 else ""


def _digest(hashes: Mapping[PurePosixPath, str], form: Form | None) -> str:
    top = _top(hashes, form)
    listing = sorted((str(path.relative_to(top)), value) for path, value in hashes.items())
    return hashlib.sha256(json.dumps(listing).encode()).hexdigest()


class _Budget:
    """Charged by the headers, before anything is inflated. The readers stop at those sizes."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self._entries, self._bytes = limits, 0, 0

    def charge(self, size: int) -> None:
        self._entries += 1
        self._bytes += max(size, 0)
        if self._entries > self._limits.files:
            raise TooLarge(
                f"The upload has more than this server's limit of {self._limits.files:,} files."
            )
        if self._bytes > self._limits.unpacked_mb * MB:
            raise TooLarge(
                "Unpacked, the upload is larger than this server's limit of "
                f"{self._limits.unpacked_mb:,} MB."
            )


Members = Iterator[tuple[str, Iterator[bytes]]]


def _members(uploads: Sequence[Upload], budget: _Budget) -> Members:
    for upload in uploads:
        size, name = upload.file.seek(0, os.SEEK_END), upload.name.lower()
        upload.file.seek(0)
        # By name, since .pt and .xlsx files are zips too; and never inside a chosen folder.
        if "/" not in name and name.endswith(_UNREAD):
            raise BadInput(
                f"{quote(upload.name)} is an archive of another kind. Send a zip or tar."
            )
        if "/" not in name and name.endswith((".zip", *_TAR)):
            with _readable(upload):
                yield from (_zip if name.endswith(".zip") else _tar)(upload, budget)
        else:
            budget.charge(size)
            yield upload.name, _chunks(upload, upload.file)


def _zip(upload: Upload, budget: _Budget) -> Members:
    with zipfile.ZipFile(upload.file) as archive:
        for member in archive.infolist():
            budget.charge(member.file_size)
        for member in archive.infolist():
            if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
                raise _not_a_file(member.filename)
            if member.flag_bits & 1:
                raise BadInput(f"{quote(upload.name)} is locked with a password.")
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # zipfile inflates the other methods without a bound on memory.
                raise BadInput(f"{quote(upload.name)} should be compressed with Deflate.")
            if not member.filename.endswith(("/", "\\")):
                with archive.open(member) as file:
                    yield member.filename, _chunks(upload, file)


class _TarHeader(tarfile.TarInfo):
    """Stricter than tarfile, which takes a damaged header for the end and trusts any size."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from error

    def _proc_member(self, archive: tarfile.TarFile) -> Self:
        # A long name or an extended header is read into memory whole.
        if self.size < 0 or (self.type not in tarfile.REGULAR_TYPES and self.size > MB):
            raise tarfile.ReadError("a header has an impossible size")
        return super()._proc_member(archive)  # type: ignore[misc]


def _tar(upload: Upload, budget: _Budget) -> Members:
    with tarfile.open(fileobj=upload.file, mode="r:*", tarinfo=_TarHeader) as archive:
        for member in archive:
            budget.charge(member.size)
            if member.isfile() and (file := archive.extractfile(member)):
                yield member.name, _chunks(upload, file)
            elif not member.isdir():
                raise _not_a_file(member.name)
        archive.fileobj.read(MB)  # a compressed stream's checksum comes after the padding


def _chunks(upload: Upload, file: IO[bytes]) -> Iterator[bytes]:
    with _readable(upload):
        while chunk := file.read(MB):
            yield chunk


@contextmanager
def _readable(upload: Upload) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # zipfile, tarfile and their codecs share no base class
        raise BadInput(
            f"{quote(upload.name)} is damaged, or not what its name says: "
            f"{first_line(error).rstrip(':.')}."
        ) from error


def _not_a_file(name: str) -> BadInput:
    return BadInput(f"{quote(name)} is a link or a device. Send only files and folders.")


def _safe_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name.replace("\\", "/"))  # as some Windows tools write it
    if path.is_absolute() or ".." in path.parts or re.match(r"[A-Za-z]:", name):
        raise BadInput(f"The path {quote(name)} leads out of the upload.")
    if not path.parts or UNPRINTABLE.search(name):
        raise BadInput(f"The name {quote(name)} is not plain text. Rename it.")
    if len(name.encode()) > 1000 or any(len(part.encode()) > 255 for part in path.parts):
        raise BadInput(f"The path {quote(name)} is too long.")
    return path
