"""Reading users' files within a size limit, and writing files and folders whole or not at all."""

import errno
import hashlib
import json
import math
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from steelyard.core.errors import SteelyardError, causes, explain, first_line

StrPath = str | os.PathLike[str]

RecordT = TypeVar("RecordT", bound=BaseModel)

_UNMARKED_UTF_16 = ("utf_16_le", "utf_16_be")
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", *_UNMARKED_UTF_16]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# SQLite reports a quota or a limit on a file's size as a failed write. The number is PostgreSQL's.
_NO_ROOM_IN_DATABASE = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "53100")
_RESERVE = 64 * 2**20

_stand_ins: dict[str, Path] = {}

_FIGURE_SUFFIXES = (".svg", ".pdf", ".png")
_SUFFIXES = {
    "JSON": ".json",
    "HTML": ".html .htm",
    "CSV": ".csv",
    "LaTeX": ".tex",
    "Markdown": ".md .markdown",
    "a zip archive": ".zip",
    "a folder": "",
}
_OTHER_SUFFIXES = """
    .pdf .png .svg .jpg .jpeg .gif .webp .bmp .tif .tiff .eps .ps .pgf .dot .gv
    .rst .rtf .doc .docx .odt .ppt .pptx .ipynb .xml .yaml .yml .toml
    .tsv .xls .xlsx .xlsm .ods .jsonl .ndjson .parquet .feather .arrow .db .sqlite .sql
    .pt .pth .safetensors .pkl .pickle .npy .npz .h5 .hdf5 .mat .rds
    .tar .gz .tgz .bz2 .xz .zst .7z .rar
"""


def as_path(path: StrPath) -> Path:
    """Turn a user's name into a path, expanding `~` unless it only begins a file's name."""
    expanded = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for `~draft`)
    return _stand_ins.get(os.fspath(path), expanded)


@contextmanager
def standing_in(copies: Mapping[str, Path]) -> Iterator[None]:
    """Make `as_path` lead from the user's names to a cluster worker's copies of those files.

    The work then handles the same names as it would on the user's machine, and records them.
    """
    _stand_ins.update(copies)
    try:
        yield
    finally:
        _stand_ins.clear()


def existing(*names: object) -> list[str]:
    """Keep those of `names` that name a file or a folder on this machine."""
    paths = (os.fspath(name) for name in names if isinstance(name, str | os.PathLike))
    return [name for name in paths if name and os.path.lexists(as_path(name))]


def is_folder(path: Path) -> bool:
    """Tell whether a path is a folder, without raising for a name that no file could have."""
    return os.path.isdir(path)  # noqa: PTH112


def read_bytes(path: Path, *, limit_mb: int) -> bytes:
    """Read a file, refusing one that is empty, too large or only a Git LFS pointer."""
    limit = limit_mb * 2**20
    try:
        # A pipe has no size until it is read, so the read is bounded as well.
        too_large = path.stat().st_size > limit
        with path.open("rb") as file:
            data = b"" if too_large else file.read(limit + 1)
    except OSError as error:
        raise SteelyardError(f"Cannot read {path}: {error.strerror}.") from error
    if too_large or len(data) > limit:
        raise SteelyardError(f"{path} is larger than the limit of {limit_mb} MB.")
    if not data.strip():
        raise SteelyardError(f"{path} is empty.")
    if data.startswith(b"version https://git-lfs"):
        raise SteelyardError(f"{path} is only a Git LFS pointer. Run `git lfs pull` for the file.")
    return data


def decode(data: bytes, path: Path) -> tuple[str, str]:
    """Decode a file as editors and spreadsheets save it. Gives the text and its encoding."""
    from charset_normalizer import from_bytes

    matches = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # The library's own ranking takes UTF-8 tables with Cyrillic or symbols for Windows-1252.
    for match in sorted(matches, key=lambda match: _ENCODINGS.index(match.encoding)):
        text = str(match)
        # Almost any bytes decode as UTF-16, but then into text without a line break.
        if "\0" not in text and (match.encoding not in _UNMARKED_UTF_16 or "\n" in text):
            # DOS tools end a file with Ctrl-Z; joined files carry a mark at each seam.
            return text.rstrip("\x1a").replace("\ufeff", ""), match.encoding
    raise SteelyardError(f"{path} is not text in any encoding that we know. Save it as UTF-8.")


def read_json(path: Path, *, limit_mb: int) -> Any:
    """Read a JSON file in any encoding that `decode` knows."""
    text, _ = decode(read_bytes(path, limit_mb=limit_mb), path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SteelyardError(f"{path} is not valid JSON: {first_line(error)}.") from error


def load_record(
    shape: type[RecordT], path: Path, kind: str, known: int, *, limit_mb: int
) -> RecordT:
    """Read one of Steelyard's versioned JSON files. `known` is the newest format it reads."""
    record = read_json(path, limit_mb=limit_mb)
    written = record.get("format") if isinstance(record, dict) else None
    if not isinstance(written, int):
        raise SteelyardError(f"{path} is not a Steelyard {kind}: it has no format number.")
    if written > known:
        raise too_new(path, kind, written, known)
    try:
        return shape.model_validate(record)
    except ValidationError as error:
        raise SteelyardError(f"{path}, {explain(error)}.") from error


def too_new(path: object, kind: str, written: object, known: int) -> SteelyardError:
    """Make the error for a file that a newer Steelyard wrote."""
    return SteelyardError(
        f"{path} is in {kind} format {written}, and this version reads up to {known}. "
        "Upgrade Steelyard."
    )


def file_hash(path: Path) -> str | None:
    """Give the SHA-256 of a file, or None if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def check_name(path: StrPath | None, written: str) -> None:
    """Refuse to write one of the `_SUFFIXES` formats under a name that promises another.

    A name that promises nothing, such as `scores`, `run.v2` or `/dev/stdout`, will do.
    """
    if path is None or is_folder(as_path(path)):
        return
    suffix, fitting = Path(path).suffix.lower(), _SUFFIXES[written].split()
    if suffix in " ".join([*_SUFFIXES.values(), _OTHER_SUFFIXES]).split() and suffix not in fitting:
        advice = f"End the name in {fitting[0]}." if fitting else f"Leave out the {suffix}."
        if written == "HTML":
            advice += " For the main figure alone, end it in .svg, .pdf or .png."
        elif is_figure(path):
            advice += f" For a figure, use --figure {path}, or `save_figure` in Python."
        elif suffix == ".html":
            advice += f" For a page, use --report {path}, or `write_report` in Python."
        elif suffix in _SUFFIXES["Markdown"].split():
            advice += f" For Markdown, use --markdown {path}, or `to_markdown` in Python."
        raise SteelyardError(f"Cannot write {path}: this output is {written}. {advice}")


def is_figure(path: StrPath) -> bool:
    """Tell whether a name ends as that of a figure does."""
    return Path(path).suffix.lower() in _FIGURE_SUFFIXES


def figure_format(path: StrPath) -> str:
    """Give the format that a figure's name asks for: svg, pdf or png."""
    if not is_figure(path):
        raise SteelyardError(
            f"Cannot write {path}: this output is a figure. End the name in .svg, .pdf or .png."
        )
    return Path(path).suffix.lower()[1:]


def check_writable(path: StrPath) -> None:
    """Raise if `path` cannot be written, so that a command fails before its work."""
    target = as_path(path)
    with _explained(path):
        if target.is_dir():
            raise SteelyardError(f"Cannot write {path}: it is a folder. Give a file name.")
        if target.exists() and not os.access(target, os.W_OK):
            raise SteelyardError(f"Cannot write {path}: the file is read-only.")
        if _is_stream(target):
            return
        folder = Path(os.path.realpath(target)).parent
        if not folder.is_dir():
            raise SteelyardError(f"Cannot write {path}: there is no folder {target.parent}.")
        tempfile.TemporaryFile(dir=folder).close()


def check_outputs(outputs: Iterable[StrPath | None], inputs: Iterable[StrPath] = ()) -> None:
    """Raise unless each output can be written and overwrites no input or other output."""
    taken = {os.path.realpath(as_path(path)) for path in inputs}
    for path in outputs:
        if path is None:
            continue
        check_writable(path)
        target = os.path.realpath(as_path(path))
        if target in taken:
            raise SteelyardError(f"Cannot write {path}: this command also reads or writes it.")
        taken.add(target)


def check_vacant(out: StrPath) -> None:
    """Raise unless `out` is absent or an empty folder."""
    target = as_path(out).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise SteelyardError(f"{out} is already there. Move it away, or name a new folder.")


def make_folder(folder: Path) -> None:
    """Make a folder and its parents, unless it is there already."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SteelyardError(f"Cannot make the folder {folder}: {error.strerror}.") from error


def write_atomically(path: StrPath, data: bytes | str) -> None:
    """Replace `path` in one step, so that an interrupted write leaves the old file whole."""
    check_writable(path)
    target = as_path(path)
    content = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    with _explained(path):
        if _is_stream(target):
            target.write_bytes(content)
            return
        target = Path(os.path.realpath(target))
        draft = target.with_name(f".steelyard-{secrets.token_hex(8)}.part")
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def drafting(out: StrPath) -> Iterator[Path]:
    """Yield the path of a folder to make, which becomes `out` if the block succeeds."""
    target = as_path(out).resolve()
    make_folder(target.parent)
    check_writable(target.with_name(f".{target.name}.part"))
    with tempfile.TemporaryDirectory(prefix=".steelyard-", dir=target.parent) as scratch:
        draft = Path(scratch) / "submission"
        yield draft
        with _explained(out):
            draft.rename(target)  # which fails rather than replace a folder that holds anything


def ran_out_of_room(error: BaseException) -> bool:
    """Tell whether a full disk led to an error.

    Only error codes count, since a message's words can come from a user's file.
    """
    return any(
        getattr(cause, "errno", None) in _NO_ROOM
        or getattr(cause, "sqlite_errorname", getattr(cause, "sqlstate", None))
        in _NO_ROOM_IN_DATABASE
        for cause in causes(error)
    )


def is_disk_full(folder: StrPath) -> bool:
    """Tell whether a disk takes no more files, or has under 64 MB and under 5% free."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"0")
        disk = shutil.disk_usage(folder)
    except OSError as error:
        return ran_out_of_room(error)
    return disk.free < min(_RESERVE, disk.total / 20)


def _is_stream(path: Path) -> bool:
    """Devices and pipes are written in place, since a rename would destroy them."""
    return path.exists() and not path.is_file()


@contextmanager
def _explained(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SteelyardError(f"Cannot write {path}: {error.strerror}.") from error
