"""A run's transcripts, with one row a reply: as a file, as a frame and for `steelyard view`.

A benchmark names its own columns. The viewer shows these, where a benchmark has them:

    of an item    dataset, subject, id, question, options, answer, aliases
    of a reply    task, variant, system, shots, prompt, thinking, reply, answer_read, verdict,
                  probability, finish, error, prompt_tokens, new_tokens, thinking_tokens,
                  answer_tokens

A row may also hold `span`, the place of the answer in `reply`, and `wording`, a paraphrase of its
question. These are not exported.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, check_writable, drafting
from steelyard.core.progress import track
from steelyard.core.tables import to_csv

if TYPE_CHECKING:
    import pandas
    import pyarrow

FORMAT = 1
FORMAT_COLUMN = "transcript_format"
"""The last column of every export. It tells a reader to `unescape` the text."""
NO_RESPONSE = "no_response"
"""How a request ended that has no stored reply: it failed, or it has not been asked yet."""
TOKENS = ("prompt_tokens", "new_tokens", "thinking_tokens", "answer_tokens")
"""The columns that count a reply's tokens. A `Response` has them under the same names."""

Row = dict[str, Any]
Columns = Mapping[str, type]
"""Each column's type: str, int, float, bool or list. A list is written as JSON."""

_BATCH_ROWS, _NAMES_BYTES = 2000, 1 << 24
# Parquet and UTF-8 cannot hold half a surrogate pair, and readers of CSV drop or refuse the rest.
_CODE = r"u(00[01][0-9a-f]|005c|feff|d[89a-f][0-9a-f]{2})"
_UNWRITABLE = re.compile(
    rf"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufeff\\](?:(?<!\\)|(?={_CODE}))"
)
_ESCAPED = re.compile(rf"\\{_CODE}")


@dataclass(frozen=True)
class Item:
    """A question or a stimulus, with its replies in all variants."""

    key: str
    """A name that is unique in its run, and the same for the same item in another run."""
    rows: list[Row]
    """One for each reply, and for each request without one. A column that is left out is empty."""
    consistency: float | None = None
    """The share of pairs of its answers that agree."""
    score: float | None = None
    """How good the replies are together, where they are not right or wrong. Higher is better."""


@dataclass(frozen=True)
class Transcripts:
    """All the replies of one run."""

    model: str
    columns: Columns
    size: int
    """The number of items."""
    items: Iterable[Item]
    """They may be made one by one, and are gone through only once."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """The column that stands for one of the viewer's, such as `{"verdict": "code"}`."""
    sources: Sequence[Path] = ()
    """Files and folders that were read, beside the one that the user named."""

    def to_frame(self, *, progress: bool = False) -> "pandas.DataFrame":
        """Give the table that `write` would save."""
        import pandas
        import pyarrow

        schema = _schema(self.columns)
        batches = [_arrow(batch, schema) for batch in self._batches(progress)]
        nullable = {pyarrow.int64(): pandas.Int64Dtype(), pyarrow.bool_(): pandas.BooleanDtype()}
        return pyarrow.Table.from_batches(batches, schema).to_pandas(types_mapper=nullable.get)

    def write(self, path: StrPath, *, progress: bool = False) -> None:
        """Write a .csv, .parquet or .jsonl file, whole or not at all, a few rows at a time."""
        with drafting(path) as draft, draft.open("xb") as file:
            _WRITERS[Path(path).suffix.lower()](file, self.columns, self._batches(progress))
            file.flush()
            os.fsync(file.fileno())

    def _batches(self, progress: bool) -> Iterator[list[list[Any]]]:
        batch: list[list[Any]] = []
        with track("Writing the transcripts", self.size, show=progress) as advance:
            for item in self.items:
                for row in item.rows:
                    batch.append([*(_cell(row.get(name)) for name in self.columns), FORMAT])
                if len(batch) >= _BATCH_ROWS:
                    yield batch
                    batch = []
                advance(1)
        if batch:
            yield batch


def check_export(path: StrPath) -> None:
    """Refuse, before any work, a file that `Transcripts.write` could not or should not write."""
    if Path(path).suffix.lower() not in _WRITERS:
        raise SteelyardError(f"Cannot write {path}: end the name in .csv, .parquet or .jsonl.")
    check_writable(path)
    if Path(path).is_file() and Path(path).stat().st_size and not _is_export(Path(path)):
        raise SteelyardError(
            f"Cannot write {path}: it is not an earlier export, and would be lost."
        )


def _is_export(path: Path) -> bool:
    """Look for the last column's name in the first line, or in a Parquet file's footer."""
    with path.open("rb") as file:
        if path.suffix.lower() == ".parquet":
            file.seek(max(path.stat().st_size - _NAMES_BYTES, 0))
            return FORMAT_COLUMN.encode() in file.read()
        return FORMAT_COLUMN.encode() in file.readline(_NAMES_BYTES)


def escape(text: str) -> str:
    r"""Write a character that a table cannot hold as, say, `\u0000`. Other text stays as it is."""
    return _UNWRITABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def unescape(text: str) -> str:
    """Give back the very text that `escape` was given."""
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), text)


def _cell(value: Any) -> Any:
    if isinstance(value, list | tuple):
        value = json.dumps(value, ensure_ascii=False) if value else None
    return escape(value) if isinstance(value, str) else value


_Batches = Iterable[Sequence[Sequence[Any]]]


def _write_csv(file: BinaryIO, columns: Columns, batches: _Batches) -> None:
    # Without a byte order mark, Excel takes a CSV for Windows-1252.
    file.write(to_csv([[*columns, FORMAT_COLUMN]]).encode("utf-8-sig"))
    file.writelines(to_csv(batch).encode() for batch in batches)


def _write_jsonl(file: BinaryIO, columns: Columns, batches: _Batches) -> None:
    names = [*columns, FORMAT_COLUMN]
    records = (dict(zip(names, row, strict=True)) for batch in batches for row in batch)
    file.writelines(json.dumps(record).encode() + b"\n" for record in records)


def _write_parquet(file: BinaryIO, columns: Columns, batches: _Batches) -> None:
    from pyarrow.parquet import ParquetWriter

    with ParquetWriter(file, schema := _schema(columns), compression="zstd") as writer:
        for batch in batches:
            writer.write_batch(_arrow(batch, schema))


def _schema(columns: Columns) -> "pyarrow.Schema":
    import pyarrow

    types = {int: pyarrow.int64(), float: pyarrow.float64(), bool: pyarrow.bool_()}
    every = {**columns, FORMAT_COLUMN: int}
    return pyarrow.schema({n: types.get(kind, pyarrow.large_string()) for n, kind in every.items()})


def _arrow(batch: Sequence[Sequence[Any]], schema: "pyarrow.Schema") -> "pyarrow.RecordBatch":
    import pyarrow

    return pyarrow.record_batch(list(map(list, zip(*batch, strict=True))), schema=schema)


_WRITERS: dict[str, Callable[[BinaryIO, Columns, _Batches], None]] = {
    ".csv": _write_csv,
    ".parquet": _write_parquet,
    ".jsonl": _write_jsonl,
}
