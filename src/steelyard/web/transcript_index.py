"""The index from which the viewer draws a run. It is built once, and kept in the user's cache.

    about.json        the model, and the sizes and times of the files that were read
    items.parquet     one row an item, and replies.parquet one row a reply: all that filters need
    text              every question, reply and thought, case-folded, for searching
    records           each item's whole rows, as compressed JSON

It is never kept in the run's folder, which may be read-only or come from someone else.
"""

import json
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import pandas
import pyarrow
from platformdirs import user_cache_path

from steelyard.core.errors import SteelyardError, printable
from steelyard.core.files import StrPath, as_path, existing
from steelyard.core.hashing import code_hash, digest
from steelyard.core.progress import track
from steelyard.core.transcripts import Item, Row, Transcripts
from steelyard.humanlike import transcribing as humanlike
from steelyard.robustness import transcribing as robustness
from steelyard.robustness.options import PLAN, TranscriptOptions

FACETS = ("dataset", "subject", "task", "variant", "verdict", "finish")
"""The columns by which replies are filtered."""

SCORE = "SCORE"
KEPT_DAYS = 14
_OF_A_REPLY = ("item", "start", "middle", "end", "weight", *FACETS)
_EXCERPT = 240
_CODEC = pyarrow.Codec("zstd", 1)


class TranscriptIndex:
    """One run, ready to be filtered, searched and shown."""

    def __init__(self, folder: Path, name: str) -> None:
        about = _about(folder)
        self.name, self.model, self.benchmark = name, about["model"], about["benchmark"]
        self.roles: dict[str, str] = about["roles"]
        self.items = pandas.read_parquet(folder / "items.parquet")
        """In `text`, a question lies from `start` to `middle`, and its replies up to `end`."""
        self.replies = pandas.read_parquet(folder / "replies.parquet")
        """In `text`, a reply lies from `start` to `middle`, and its thinking up to `end`."""
        self.text, self._records = _mapped(folder / "text"), _mapped(folder / "records")

    def rows(self, item: int, *, marked: bool = True) -> list[Row]:
        """Read the rows of an item, by its position, under the viewer's names for the columns."""
        start, packed, size = (int(self.items[name].iat[item]) for name in ("at", "packed", "size"))
        rows: list[Row] = json.loads(
            _CODEC.decompress(self._records[start : start + packed], size, asbytes=True)
        )
        if marked and self.benchmark == SCORE:
            robustness.mark_answers(rows)
        return rows


def open_index(source: StrPath, options: TranscriptOptions, progress: bool) -> TranscriptIndex:
    """Open a run's index, and build it first unless it is there and the run has not changed."""
    name, path, home = os.fspath(source), as_path(source).resolve(), _home()
    folder = home / digest([str(path), repr(options)])
    # A function's code may have changed, so a grader that is named grades afresh.
    if options.grader is None and _is_current(folder):
        with suppress(OSError, ValueError):  # it is damaged, so it is built again
            os.utime(folder)
            return TranscriptIndex(folder, name)
    started = time.time_ns()
    benchmark, transcripts = _read(source, options, progress)
    sources = [str(place.absolute()) for place in (path, *transcripts.sources)]
    files = _files(sources)
    about = {"model": transcripts.model, "benchmark": benchmark, "roles": dict(transcripts.roles)}
    is_still = all(changed < started for *_, changed in files)
    draft = Path(tempfile.mkdtemp(dir=home))
    try:
        _write(transcripts, draft, progress)
        stamp = {"sources": sources, "stamp": is_still and digest([files, code_hash()])}
        (draft / "about.json").write_text(json.dumps(about | stamp))
        index = TranscriptIndex(draft, name)
        shutil.rmtree(folder, ignore_errors=True)
        with suppress(OSError):  # another viewer was quicker
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return index


def folded(text: str) -> bytes:
    """Give text as it is searched."""
    return text.casefold().encode(errors="surrogatepass")


def _read(source: StrPath, options: TranscriptOptions, progress: bool) -> tuple[str, Transcripts]:
    if not is_humanlike(source):
        found = robustness.read_transcripts(source, options, progress=progress, to_view=True)
        return SCORE, found
    if given := [options.flag_of(name) for name, _ in options if options.is_changed(name)]:
        raise SteelyardError(f"{given[0]} is for SCORE, and {source} is a run of Humanlikeness.")
    return "Humanlikeness", humanlike.read_transcripts(source, progress=progress)


def is_humanlike(source: StrPath) -> bool:
    """Tell whether a path is a run of Humanlikeness. Anything else is read as one of SCORE."""
    # A folder of SCORE's may hold an export that is named like Humanlikeness's table.
    return humanlike.is_run(as_path(source)) and not (as_path(source) / PLAN).exists()


def _write(transcripts: Transcripts, folder: Path, progress: bool) -> None:
    items: list[Row] = []
    replies: list[tuple[Any, ...]] = []
    with (
        (folder / "text").open("wb") as text,
        (folder / "records").open("wb") as records,
        track("Indexing", transcripts.size, show=progress) as advance,
    ):
        for item in transcripts.items:
            rows = [_renamed(row, transcripts) for row in item.rows]
            first = rows[0]
            wordings = dict.fromkeys(
                row.get(n, "") for row in rows for n in ("question", "wording")
            )
            start, middle = _append(text, [*wordings, *first.get("options", ())])
            record = json.dumps(rows).encode()
            at, packed = records.tell(), records.write(_CODEC.compress(record, asbytes=True))
            places = {
                "start": start,
                "middle": middle,
                "at": at,
                "packed": packed,
                "size": len(record),
            }
            for row in rows:
                start, middle = _append(text, [row.get("reply", "")])
                end = _append(text, [row.get("thinking", "")])[1]
                facets = (row.get(name, "") for name in FACETS)
                replies.append((len(items), start, middle, end, row.get("probability", 1), *facets))
            items.append(_summary(item, first) | places | {"end": text.tell()})
            advance(1)
    if not items:
        raise SteelyardError(f"The run of {transcripts.model} has no replies.")
    columns = zip(_OF_A_REPLY, zip(*replies, strict=True), strict=True)
    table = {name: _labels(cells) if name in FACETS else cells for name, cells in columns}
    pandas.DataFrame(table).to_parquet(folder / "replies.parquet")
    numbers = {"consistency": float, "score": float}
    pandas.DataFrame(items).astype(numbers).to_parquet(folder / "items.parquet")


def _renamed(row: Row, transcripts: Transcripts) -> Row:
    by_role = {role: row.get(column) for role, column in transcripts.roles.items()}
    return {name: cell for name, cell in (row | by_role).items() if cell is not None}


def _summary(item: Item, row: Row) -> Row:
    question = " ".join(str(row.get("question", "")).split())
    if len(question) > _EXCERPT:  # a passage comes before what is asked about it
        question = f"{question[: _EXCERPT // 2]} … {question[-_EXCERPT // 2 :]}"
    texts = {name: row.get(name, "") for name in ("dataset", "subject", "id")}
    texts |= {"key": item.key, "question": question}
    shown = {name: printable(str(text)) for name, text in texts.items()}
    return shown | {"consistency": item.consistency, "score": item.score}


def _labels(cells: Sequence[Any]) -> list[str]:
    """Write values so that they come back unchanged from a page's form."""
    shown = {cell: printable(" ".join(str(cell).split())) for cell in set(cells)}
    return [shown[cell] for cell in cells]


def _append(file: BinaryIO, texts: Iterable[str]) -> tuple[int, int]:
    start = file.tell()
    return start, start + file.write(folded("\n".join(texts) + "\n"))


def _mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _home() -> Path:
    """Make the folder of indexes, and drop those that are long unused or whose run is gone."""
    home = user_cache_path("steelyard") / "viewer"
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=home).close()
    except OSError as error:
        raise SteelyardError(
            f"Cannot keep the viewer's index in {home}: {error.strerror}. "
            "Set XDG_CACHE_HOME to a folder that can be written."
        ) from error
    for folder in home.iterdir():
        with suppress(OSError, ValueError):
            is_old = folder.stat().st_mtime < time.time() - KEPT_DAYS * 86_400
            if is_old or not existing(_about(folder)["sources"][0]):
                shutil.rmtree(folder)
    return home


def _about(folder: Path) -> dict[str, Any]:
    about: dict[str, Any] = json.loads((folder / "about.json").read_bytes())
    return about


def _is_current(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        about = _about(folder)
        return bool(about["stamp"] == digest([_files(about["sources"]), code_hash()]))
    return False


def _files(sources: Iterable[str]) -> list[tuple[str, int, int]]:
    """List each file under the sources, with its size and the time of its last change."""
    found = set()
    for file in (file for name in sources for file in (Path(name), *Path(name).rglob("*"))):
        with suppress(OSError):
            if file.is_file():
                found.add((str(file), file.stat().st_size, file.stat().st_ctime_ns))
    return sorted(found)
