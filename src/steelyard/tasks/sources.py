"""A task's rows from the official files, the starter generator or a user's files."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from steelyard.core.defaults import BUILT_IN_DATA
from steelyard.core.downloads import RemoteFile, fetch
from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.rows import (
    Role,
    Row,
    column_key,
    refuse_unread,
    unread_columns,
    unsent_text,
    vocabulary,
    without_totals,
)
from steelyard.core.tables import Columns, Table, read_table
from steelyard.tasks.splits import split_files
from steelyard.tasks.typography import RepairedRow

_LEADS = vocabulary("system prompt message instruction instructions prefix suffix context passage")
_OTHER_VERSION = re.compile(r"\.|counterfactual|corrupt", re.IGNORECASE)


class Generator(Protocol):
    def __call__(self, split: str, *, secret: int | None = None) -> list[dict[str, Any]]:
        """A split's rows in the official layout: the public ones, or others for each secret."""


@dataclass(frozen=True, kw_only=True)
class RowSource:
    columns: Columns
    official: Mapping[str, RemoteFile] = field(default_factory=dict)
    official_rows: Mapping[str, int] = field(default_factory=dict)
    """Both by split. A known count exposes a file that only has the official name."""
    starter: Generator | None = None
    credit: str = ""
    check: Callable[[Sequence[Row]], None] | None = None
    """Refuses a user's rows if a column that the task does not read could change its scores."""

    @property
    def built_in(self) -> list[str]:
        """The kinds of data that need no files of the user's."""
        return ["official"] * bool(self.official) + ["starter", "generated"] * bool(self.starter)


@dataclass(frozen=True)
class Rows:
    rows: Sequence[Row]
    data: str
    """`official`, `starter`, or the user's path."""
    split: str | None
    """None for a single file, which is used whole."""
    guesses: Sequence[str] = ()
    repairs: Mapping[str, str] = field(default_factory=dict)
    """Grows as the cells are read."""

    @property
    def notes(self) -> list[str]:
        return [*self.guesses, *self.repairs.values()]


def read_rows(
    task: str, source: RowSource, data: StrPath, split: str, *, verbatim: bool = False
) -> Rows:
    if isinstance(data, str) and data in BUILT_IN_DATA:
        table = _built_in(task, source, data, split)
        return Rows(table.rows, data, split, table.notes)  # official text must stay MIB's
    name = os.fspath(data)
    path = as_path(name)
    name = f"./{name}" if name in BUILT_IN_DATA else name
    if not name or not os.path.lexists(path):
        raise SteelyardError(
            f"There is no file or folder {name!r}. The data is official, starter or a path."
        )
    files, used_split = (split_files(path, split), split) if is_folder(path) else ([path], None)
    tables = [read_table(file, source.columns) for file in files]
    notes = [note for table in tables for note in table.notes]
    prompt = list(source.columns)[:1]
    rows = [row for t in tables for row in without_totals(t.rows, prompt, notes, _has_prompts)]
    if source.check:
        source.check(rows)
    repairs: dict[str, str] = {}
    if not verbatim:
        rows = [RepairedRow(row.where, row.cells, repairs) for row in rows]
    return Rows(rows, name, used_split, notes, repairs)


def _has_prompts(row: Row) -> bool:
    """Whether there is text beside a row's first, as there is in a pair and not in a total."""
    texts = [cell for cell in row.cells.values() if any(map(str.isalpha, str(cell or "")))]
    return len(texts) > 1


def refuse_unsent(rows: Sequence[Row], prompt: str = "prompt", *roles: Role) -> None:
    """The check of the built-in tasks, which send a row's prompt alone and count each row once."""
    sent = [str(row.get(prompt)) for row in rows]
    text = unsent_text(sent, f"Put its text in {prompt!r} and in the counterfactual")
    refuse_unread(
        rows,
        # The fields of a record, and the other versions of a prompt, are no part of this one.
        [c for c in unread_columns(rows, [prompt]) if not _OTHER_VERSION.search(c.name)],
        *roles,
        text._replace(fits=lambda column: column.noun in _LEADS and text.fits(column)),
        Role("weights", "Every row counts once", lambda c: c.noun == "weight" and c.varies),
    )


def as_rows(records: Iterable[Mapping[str, Any]], origin: str) -> list[Row]:
    return [
        Row(f"{origin}, row {number}", {column_key(key): cell for key, cell in record.items()})
        for number, record in enumerate(records, 1)
    ]


def counterfactual_keys(rows: Iterable[Row]) -> list[str]:
    """The column key of X for each column `X_counterfactual`."""
    suffix = column_key("counterfactual")
    columns = dict.fromkeys(key.split(".")[0] for row in rows for key in row.cells)
    return [key.removesuffix(suffix) for key in columns if key.endswith(suffix) and key != suffix]


def _built_in(task: str, source: RowSource, data: str, split: str) -> Table:
    if data == "official" and source.official:
        path = fetch(source.official[split])
        table = read_table(path, source.columns)
        if len(table.rows) != source.official_rows.get(split, len(table.rows)):
            table.notes.append(
                f"{path} has {len(table.rows):,} rows, and the official {split} split has "
                f"{source.official_rows[split]:,}. These scores are not official ones."
            )
        return table
    if data == "starter" and source.starter:
        return Table(as_rows(source.starter(split), f"starter {split}"), [])
    hint = ", or choose a task that has some, such as ioi or mcqa" if source.official else ""
    raise SteelyardError(
        f"The task {task} has no {data} data. Name your own rows with --data FILE{hint}."
    )
