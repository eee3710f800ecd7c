"""A submission's content, frozen: uploads by their hashes and hub addresses by their commits.

Uploads are repacked as one plain zip, so no name that a stranger chose is given to a file before
it has been checked. Requests go only to the hub that the operator configured.
"""

import hashlib
import io
import os
import re
import stat
import tarfile
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, NamedTuple, Self

from steelyard.core import downloads
from steelyard.core.board import Board, Form
from steelyard.core.downloads import UNPRINTABLE, hub_address, is_hidden, list_source
from steelyard.core.errors import SteelyardError, count, first_line, quote
from steelyard.core.files import as_path, file_hash, is_folder
from steelyard.core.guides import Guided
from steelyard.core.hashing import digest
from steelyard.server.config import UploadLimits
from steelyard.server.records import BadInput, Draft, Refusal, TooLarge, Unavailable

MB = 2**20
_TARS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_OTHER_ARCHIVES = (".7z", ".rar", ".tar.zst")
_FILE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".json", ".jsonl", ".csv", ".xlsx", ".pt")
_FAULTS_SHOWN = 100
_JUNK = ("thumbs.db", "desktop.ini", "__pycache__")

_Members = Iterator[tuple[str, Iterator[bytes]]]
"""The path of each file in an upload, with its content in chunks."""


@dataclass(frozen=True)
class Upload:
    """A seekable file, with an archive's name or with its path inside the chosen folder."""

    name: str
    file: IO[bytes]


@contextmanager
def open_source(
    draft: Draft, source: str, board: Board | None = None
) -> Iterator[tuple[Draft, list[Upload]]]:
    """Turn the folder, file or hub address that a submitter names into a draft and its uploads."""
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
        with TemporaryDirectory() as scratch:
            path = board.gather(path, Path(scratch)) if isinstance(board, Guided) else path
            if is_folder(folder := path):
                with (path := Path(scratch, "folder.zip")).open("wb") as file:
                    pack_folder(folder, file)
            with path.open("rb") as opened:
                yield draft, [Upload(path.name, opened)]
    except OSError as error:
        message = f"Cannot read {error.filename or source}: {error.strerror}."
        raise SteelyardError(message) from error


def write_zip(target: IO[bytes]) -> zipfile.ZipFile:
    """Open a zip for writing, with fast compression and files of any date."""
    return zipfile.ZipFile(
        target, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    )


def pack(uploads: Sequence[Upload], target: IO[bytes], form: Form, limits: UploadLimits) -> str:
    """Check uploads and write them as one zip. Give a digest that ignores how they were sent.

    One refusal lists every fault, unless a limit ends the reading.
    """
    if sum(upload.file.seek(0, os.SEEK_END) for upload in uploads) > limits.upload_mb * MB:
        raise TooLarge(f"The upload is larger than this server's limit of {limits.upload_mb} MB.")
    hashes: dict[PurePosixPath, str] = {}
    reading = _Reading(limits)
    with write_zip(target) as packed:
        for name, chunks in _members(uploads, reading):
            with reading.noting():
                path = _safe_path(name)
                if is_hidden(path) or any(part.lower() in _JUNK for part in path.parts):
                    continue
                if path in hashes:
                    raise BadInput(f"The upload has {quote(name)} twice.")
                running, hashes[path] = hashlib.sha256(), ""
                with packed.open(str(path), "w", force_zip64=True) as file:
                    for chunk in chunks:
                        running.update(chunk)
                        file.write(chunk)
                hashes[path] = running.hexdigest()
    for both in sorted({parent for path in hashes for parent in path.parents} & hashes.keys()):
        reading.faults.append(f"The upload has {quote(str(both))} as a file and as a folder.")
    if reading.faults or not hashes:
        raise BadInput(reading.listed() if reading.faults else "The upload holds no files.")
    return _content_digest(hashes, form)


def pack_folder(folder: Path, target: IO[bytes]) -> None:
    """Zip a trusted folder under its own name, following links."""
    top = folder.resolve().name.lstrip(".") or "submission"
    with write_zip(target) as packed:
        for path, size in list_source(folder, lambda path: True).entries.items():
            if size is not None and (folder / path).is_file():
                packed.write(folder / path, f"{top}/{path}")


def unpack(data: bytes, folder: Path, form: Form | None = None) -> tuple[Path, str]:
    """Extract a zip that this module wrote. Give the top of its content, and its digest."""
    with zipfile.ZipFile(io.BytesIO(data)) as packed:
        paths = [PurePosixPath(name) for name in packed.namelist()]
        folder.mkdir(parents=True)
        packed.extractall(folder)
    hashes = {path: str(file_hash(folder / path)) for path in paths}
    return folder / _top_folder(paths, form), _content_digest(hashes, form)


def _top_folder(paths: Collection[PurePosixPath], form: Form | None) -> str:
    """Name the one folder that holds everything, as when a folder is zipped or chosen."""
    if form == "files" and all(len(path.parts) <= 2 for path in paths):
        return ""  # such a submission has a folder for each cell, and this is its only cell
    firsts = {path.parts[0] if len(path.parts) > 1 else "" for path in paths}
    return firsts.pop() if len(firsts) == 1 else ""


def _content_digest(hashes: Mapping[PurePosixPath, str], form: Form | None) -> str:
    top = _top_folder(hashes, form)
    return digest(sorted((str(path.relative_to(top)), hashes[path]) for path in hashes), 64)


@dataclass
class _Reading:
    """The faults and the sizes that the reading of an upload has met so far."""

    limits: UploadLimits
    files: int = 0
    size: int = 0
    faults: list[str] = field(default_factory=list)

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Let a fault end the block, and go on to look for others."""
        try:
            yield
        except BadInput as error:
            self.faults.append(str(error))

    def listed(self, *last: str) -> str:
        """Word every fault in one message."""
        faults = list(dict.fromkeys([*self.faults, *last]))
        if len(faults) == 1:
            return faults[0]
        shown = f", of which these are the first {_FAULTS_SHOWN}" * (len(faults) > _FAULTS_SHOWN)
        heading = f"The upload has {count(len(faults), 'problem')}{shown}:"
        return "\n  ".join([heading, *faults[:_FAULTS_SHOWN]])

    def charge(self, size: int) -> None:
        """Count a header's size before anything is inflated. Readers stop at that size."""
        self.files += 1
        self.size += max(size, 0)
        if self.files > self.limits.files:
            limit = f"{self.limits.files:,} files"
            raise TooLarge(self.listed(f"The upload has more than this server's limit of {limit}."))
        if self.size > self.limits.unpacked_mb * MB:
            limit = f"this server's limit of {self.limits.unpacked_mb:,} MB"
            raise TooLarge(self.listed(f"Unpacked, the upload is larger than {limit}."))


def _members(uploads: Sequence[Upload], reading: _Reading) -> _Members:
    for upload in uploads:
        size, name = upload.file.seek(0, os.SEEK_END), upload.name.lower()
        upload.file.seek(0)
        # Archives are told by name, since .pt and .xlsx files are zips too, and only at the top.
        if "/" not in name and name.endswith(_OTHER_ARCHIVES):
            message = f"{quote(upload.name)} is an archive of another kind. Send a zip or tar."
            reading.faults.append(message)
        elif "/" not in name and name.endswith((".zip", *_TARS)):
            members = _zip_members if name.endswith(".zip") else _tar_members
            with reading.noting(), _refusing_damage(upload.name):
                yield from members(upload, reading)
        else:
            reading.charge(size)
            yield upload.name, _chunks(upload.name, upload.file)


def _zip_members(upload: Upload, reading: _Reading) -> _Members:
    with zipfile.ZipFile(upload.file) as archive:
        for member in archive.infolist():
            reading.charge(member.file_size)
        for member in archive.infolist():
            if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
                reading.faults.append(_not_a_file(member.filename))
            elif member.flag_bits & 1:
                reading.faults.append(f"{quote(upload.name)} is locked with a password.")
            elif member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # zipfile inflates the other methods without a bound on memory.
                reading.faults.append(f"{quote(upload.name)} should be compressed with Deflate.")
            elif not (name := member.filename).endswith(("/", "\\")):
                with reading.noting(), _refusing_damage(name), archive.open(member) as file:
                    yield name, _chunks(name, file)


class _StrictTarHeader(tarfile.TarInfo):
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


def _tar_members(upload: Upload, reading: _Reading) -> _Members:
    with tarfile.open(fileobj=upload.file, mode="r:*", tarinfo=_StrictTarHeader) as archive:
        for member in archive:
            reading.charge(member.size)
            if member.isfile() and (file := archive.extractfile(member)):
                yield member.name, _chunks(upload.name, file)
            elif not member.isdir():
                reading.faults.append(_not_a_file(member.name))
        archive.fileobj.read(MB)  # a compressed stream's checksum comes after the padding


def _chunks(name: str, file: IO[bytes]) -> Iterator[bytes]:
    with _refusing_damage(name):
        while chunk := file.read(MB):
            yield chunk


@contextmanager
def _refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # zipfile, tarfile and their codecs share no base class
        cause = first_line(error).rstrip(":.")
        raise BadInput(f"{quote(name)} is damaged, or not what its name says: {cause}.") from error


def _not_a_file(name: str) -> str:
    return f"{quote(name)} is a link or a device. Send only files and folders."


def _safe_path(name: str) -> PurePosixPath:
    path = PurePosixPath(name.replace("\\", "/"))  # some Windows tools write backslashes
    if path.is_absolute() or ".." in path.parts or re.match(r"[A-Za-z]:", name):
        raise BadInput(f"The path {quote(name)} leads out of the upload.")
    if not path.parts or UNPRINTABLE.search(name):
        raise BadInput(f"The name {quote(name)} is not plain text. Rename it.")
    if len(name.encode()) > 1000 or any(len(part.encode()) > 255 for part in path.parts):
        raise BadInput(f"The path {quote(name)} is too long.")
    return path


class HubCommit(NamedTuple):
    """A model or a folder on the hub, at one commit."""

    address: str
    commit: str
    parameters: int | None = None
    licence: str | None = None


def pin_address(form: Form, address: str, revision: str, limits: UploadLimits) -> HubCommit:
    """Ask the hub which commit a revision names, and refuse what is private or too large."""
    from huggingface_hub import HfApi, constants
    from huggingface_hub.errors import HFValidationError

    repo, revision, folder = _parse_address(form, address, revision, constants.ENDPOINT)
    unknown = BadInput(
        f"The hub has no public model repository {quote(repo)} with a revision {quote(revision)}."
    )
    try:
        info = HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=30)
    except Exception as error:  # the HTTP clients share no base class
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, HFValidationError) or status in (400, 401, 403, 404):
            raise unknown from error
        cause = downloads.explain(error)
        raise Unavailable(f"The server cannot reach the hub ({cause}). Try again later.") from error
    if info.private or not info.sha:  # the operator's own token may open private repositories
        raise unknown
    if form == "repository":
        files = [f for f in info.siblings or () if folder in PurePosixPath(f.rfilename).parents]
        if not files:
            raise BadInput(f"The repository {repo} has no files in {quote(str(folder))}.")
        if len(files) > limits.files or sum(f.size or 0 for f in files) > limits.unpacked_mb * MB:
            raise TooLarge(
                f"{quote(address)} is past this server's limit of {limits.files:,} files and "
                f"{limits.unpacked_mb:,} MB. Name the submission's own folder."
            )
        return HubCommit(str(info.id / folder), info.sha)
    licence = info.card_data.get("license") if info.card_data else None
    if isinstance(licence, list):
        licence = ", ".join(map(str, licence))
    parameters = info.safetensors.total if info.safetensors else None
    return HubCommit(info.id, info.sha, parameters, str(licence)[:100] if licence else None)


def _parse_address(
    form: Form, address: str, revision: str, endpoint: str
) -> tuple[str, str, PurePosixPath]:
    """Split an address into its repository, its revision and its folder."""
    example = "OWNER/NAME" if form == "model" else "OWNER/NAME or OWNER/NAME/tree/REVISION/FOLDER"
    wrong = BadInput(f"{quote(address)} is not an address on the hub, such as {example}.")
    if len(address + revision) > 1000 or UNPRINTABLE.search(address + revision):
        raise wrong
    parts = address.strip("/").split("/")
    is_short = "://" not in address and len(parts) > 2 and parts[2] not in ("tree", "blob")
    in_full = "/".join([*parts[:2], "tree/main", *parts[2:]]) if is_short else address.rstrip("/")
    try:
        repo, named, folder = hub_address(in_full, endpoint, lambda path: False)
    except SteelyardError as error:
        raise wrong from error
    if ".." in folder.parts or folder.is_absolute() or (form == "model" and folder.parts):
        raise wrong
    if revision and named not in ("main", revision):
        raise BadInput(f"The address names the revision {quote(named)}, not {quote(revision)}.")
    if ".." in (revision := revision or named):
        raise BadInput(f"{quote(revision)} is not a revision.")
    return repo, revision, folder
