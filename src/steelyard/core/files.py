"""Reading users' files within a size limit, and writing files and folders whole or not at all."""

import codecs
import errno
import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from steelyard.core.errors import SteelyardError, causes, first_line

StrPath = str | os.PathLike[str]

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
FALLBACK_ENCODING = "Windows-1252"

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# SQLite reports a quota or a limit on a file's size as a failed write. The number is PostgreSQL's.
_NO_ROOM_IN_DATABASE = ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE", "53100")
_RESERVE = 64 * 2**20

_stand_ins: dict[str, Path] = {}


def as_path(path: StrPath) -> Path:
    """With `~` expanded, unless it only begins a file's name."""
    own = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises for those)
    return _stand_ins.get(os.fspath(path), own)


@contextmanager
def standing_in(copies: Mapping[str, Path]) -> Iterator[None]:
    """On a cluster's worker a user's names lead to copies, and Results keep the names."""
    _stand_ins.update(copies)
    try:
        yield
    finally:
        _stand_ins.clear()


def is_stand_in(name: str) -> bool:
    return name in _stand_ins


def existing(*names: object) -> list[str]:
    """Those that name a file or a folder on this machine."""
    paths = (os.fspath(name) for name in names if isinstance(name, str | os.PathLike))
    return [name for name in paths if name and os.path.lexists(as_path(name))]


def is_folder(path: Path) -> bool:
    """False, not an error, for a name that no file could have."""
    return os.path.isdir(path)  # noqa: PTH112


def read_bytes(path: Path, *, limit_mb: int) -> bytes:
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
    """The text of a file as editors and spreadsheets save it, and the encoding it was in."""
    encodings = [name for mark, name in _MARKS if data.startswith(mark)][:1]
    # UTF-16 without a mark: every ASCII character has a zero in its high byte. A stray one is not.
    even, odd = data[0:256:2].count(0), data[1:256:2].count(0)
    if not encodings and abs(even - odd) > len(data[:256]) / 16:
        encodings = ["utf-16-le" if odd > even else "utf-16-be"]
    for encoding in encodings or ["utf-8", FALLBACK_ENCODING]:
        with suppress(UnicodeDecodeError):
            text = data.decode(encoding)
            if "\0" not in text:
                # DOS tools end a file with Ctrl-Z; joined files carry a mark at each seam.
                return text.rstrip("\x1a").replace("\ufeff", ""), encoding
    raise SteelyardError(f"{path} is not text in any encoding that we know. Save it as UTF-8.")


def read_json(path: Path, *, limit_mb: int) -> Any:
    text, _ = decode(read_bytes(path, limit_mb=limit_mb), path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SteelyardError(f"{path} is not valid JSON: {first_line(error)}.") from error


def check_writable(path: StrPath) -> None:
    """Fail now rather than after the work whose output goes to `path`."""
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
    """Each output can be written, and would overwrite neither an input nor another output."""
    taken = {os.path.realpath(as_path(path)) for path in inputs}
    for path in outputs:
        if path is None:
            continue
        check_writable(path)
        target = os.path.realpath(as_path(path))
        if target in taken:
            raise SteelyardError(f"Cannot write {path}: this command also reads or writes it.")
        taken.add(target)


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


def _is_stream(path: Path) -> bool:
    """A device or a pipe is written to; renaming a file over it would destroy it."""
    return path.exists() and not path.is_file()


@contextmanager
def _explained(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SteelyardError(f"Cannot write {path}: {error.strerror}.") from error


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SteelyardError(f"Cannot make the folder {folder}: {error.strerror}.") from error


def ran_out_of_room(error: BaseException) -> bool:
    """Whether a full disk led to it. Codes alone count, since words can come from a user's file."""
    return any(
        getattr(cause, "errno", None) in _NO_ROOM
        or getattr(cause, "sqlite_errorname", getattr(cause, "sqlstate", None))
        in _NO_ROOM_IN_DATABASE
        for cause in causes(error)
    )


def is_disk_full(folder: StrPath) -> bool:
    """Whether it takes no more files, or has less than 64 MB and less than a twentieth free."""
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"0")
        disk = shutil.disk_usage(folder)
    except OSError as error:
        return ran_out_of_room(error)
    return disk.free < min(_RESERVE, disk.total / 20)


def file_hash(path: Path) -> str | None:
    """The SHA-256 of a file; None if it cannot be read."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


def check_vacant(out: StrPath) -> None:
    target = as_path(out).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise SteelyardError(f"{out} is already there. Move it away, or name a new folder.")


@contextmanager
def drafting(out: StrPath) -> Iterator[Path]:
    """The path of a folder to make, which becomes `out` if the block ends well."""
    target = as_path(out).resolve()
    make_folder(target.parent)
    check_writable(target.with_name(f".{target.name}.part"))
    with TemporaryDirectory(prefix=".steelyard-", dir=target.parent) as scratch:
        draft = Path(scratch) / "submission"
        yield draft
        try:
            draft.rename(target)  # which fails rather than replace a folder that holds anything
        except OSError as error:
            raise SteelyardError(f"Cannot write {out}: {error.strerror}.") from error


R = TypeVar("R", bound=BaseModel)

_SUFFIXES = {
    "JSON": ".json",
    "HTML": ".html .htm",
    "CSV": ".csv",
    "LaTeX": ".tex",
    "a zip archive": ".zip",
    "a folder": "",
}
_OTHER_SUFFIXES = """
    .pdf .png .svg .jpg .jpeg .gif .webp .bmp .tif .tiff .eps .ps .pgf .dot .gv
    .md .markdown .rst .rtf .doc .docx .odt .ppt .pptx .ipynb .xml .yaml .yml .toml
    .tsv .xls .xlsx .xlsm .ods .jsonl .ndjson .parquet .feather .arrow .db .sqlite .sql
    .pt .pth .safetensors .pkl .pickle .npy .npz .h5 .hdf5 .mat .rds
    .tar .gz .tgz .bz2 .xz .zst .7z .rar
"""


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
            advice += " The camera button on a chart saves it as SVG, and a browser prints to PDF."
        elif suffix in (".html", ".pdf", ".png", ".svg"):
            advice += " Pictures go to --report FILE.html."
        raise SteelyardError(f"Cannot write {path}: this output is {written}. {advice}")


def too_new(path: object, kind: str, written: object, known: int) -> SteelyardError:
    return SteelyardError(
        f"{path} is in {kind} format {written}, and this version reads up to {known}. "
        "Upgrade Steelyard."
    )


def load_record(shape: type[R], path: Path, kind: str, known: int, *, limit_mb: int) -> R:
    record = read_json(path, limit_mb=limit_mb)
    written = record.get("format") if isinstance(record, dict) else None
    if not isinstance(written, int):
        raise SteelyardError(f"{path} is not a Steelyard {kind}: it has no format number.")
    if written > known:
        raise too_new(path, kind, written, known)
    try:
        return shape.model_validate(record)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        # A stranger's keys are printed, and must not be able to drive the terminal.
        shown = field if field.isprintable() else ascii(field)
        raise SteelyardError(f"{path}, field {shown}: {problem['msg']}.") from error
