"""A task's pairs from the official files, the starter generator or a user's rows."""

import os
from pathlib import Path

from steelyard.core.defaults import BUILT_IN_DATA
from steelyard.core.downloads import fetch
from steelyard.core.errors import SteelyardError, choose, require_at_least, warn
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.rows import Row, column_key
from steelyard.core.tables import SUFFIXES, Table, read_table
from steelyard.tasks import custom, ioi
from steelyard.tasks.pairs import Pairs
from steelyard.tasks.task import Task

TASKS: dict[str, Task] = {"ioi": ioi.TASK, "custom": custom.TASK}

SPLITS = ("train", "validation", "test")
_SPLIT_ALIASES = {"dev": "validation", "val": "validation", "valid": "validation"}


def load(
    task: str,
    data: StrPath = "official",
    *,
    split: str = "validation",
    limit: int | None = None,
    counterfactual: str | None = None,
    verbatim: bool = False,
) -> Pairs:
    """Load a task's pairs.

    Args:
        task: `ioi`, or `custom` for rows of clean, counterfactual, correct and incorrect.
        data: `official`, `starter`, a file (used whole, whatever the split), or a folder of files
            named for their splits.
        limit: use the first so many pairs that the model's tokenizer does not rule out.
        counterfactual: which of the row's counterfactuals; by default the benchmark's.
        verbatim: take text exactly as written, with no space trimmed or added.
    """
    name = choose("task", task, TASKS)
    split = choose("split", split, SPLITS, _SPLIT_ALIASES)
    require_at_least("limit", limit, 1)
    counterfactual = _counterfactual(name, counterfactual)
    source = os.fspath(data)

    used_split: str | None
    if isinstance(data, str) and data in BUILT_IN_DATA:
        tables, used_split = [_built_in(name, data, split)], split
    else:
        path = as_path(source)
        source = f"./{source}" if source in BUILT_IN_DATA else source
        if not source or not os.path.lexists(path):
            raise SteelyardError(
                f"There is no file or folder {source!r}. The data is official, starter or a path."
            )
        files, used_split = (
            (_split_files(path, split), split) if is_folder(path) else ([path], None)
        )
        tables = [read_table(file, TASKS[name].columns) for file in files]

    rows = [row for table in tables for row in table.rows]
    pairs, guesses = TASKS[name].to_pairs(rows, counterfactual=counterfactual, verbatim=verbatim)
    notes = [*(note for table in tables for note in table.notes), *guesses]
    cut = limit or len(pairs)
    return Pairs(
        tuple(pairs[:cut]),
        tuple(pairs[cut:]),
        task=name,
        data=source,
        split=used_split,
        options={"limit": cut, "counterfactual": counterfactual, "verbatim": verbatim},
        reloadable=True,
        warnings=tuple(map(warn, notes)),
    )


def _counterfactual(task: str, name: str | None) -> str | None:
    kinds = TASKS[task].counterfactuals
    if name is None:
        return next(iter(kinds), None)
    if not kinds:
        raise SteelyardError(f"The task {task} has one counterfactual a row, so none to choose.")
    return choose("counterfactual", name, kinds, {f"{kind}_counterfactual": kind for kind in kinds})


def _built_in(name: str, data: str, split: str) -> Table:
    task = TASKS[name]
    if data == "official" and task.official:
        path = fetch(task.official[split])
        table = read_table(path, task.columns)
        if len(table.rows) != task.official_rows[split]:
            table.notes.append(
                f"{path} has {len(table.rows):,} rows, and the official {split} split has "
                f"{task.official_rows[split]:,}. These scores are not official ones."
            )
        return table
    if data == "starter" and task.starter:
        rows = [
            Row(f"starter {split}, row {number}", {column_key(k): v for k, v in record.items()})
            for number, record in enumerate(task.starter(split), 1)
        ]
        return Table(rows, [])
    raise SteelyardError(
        f"The task {name} has no {data} data. Name your own rows with --data FILE."
    )


def local_files(data: StrPath) -> list[Path]:
    """The user's files that `data` stands for, in any split."""
    path = as_path(data)
    if not is_folder(path):
        return [path]
    return [file for split in SPLITS for files in _candidates(path, split) for file in files]


def _candidates(folder: Path, split: str) -> tuple[list[Path], list[Path]]:
    """Files such as `dev.json`, and shards such as `data/validation-00000-of-00002.parquet`."""
    names = [split, *(alias for alias, full in _SPLIT_ALIASES.items() if full == split)]
    paths = sorted((*folder.glob("*"), *folder.glob("data/*")))
    tables = [path for path in paths if path.suffix.lower() in SUFFIXES]
    return (
        [path for path in tables if path.stem.lower() in names],
        [path for path in tables if path.match(f"{split}-[0-9]*-of-[0-9]*")],
    )


def _split_files(folder: Path, split: str) -> list[Path]:
    whole, shards = _candidates(folder, split)
    if len(whole) + bool(shards) > 1:
        found = ", ".join(path.name for path in whole + shards)
        raise SteelyardError(f"{folder} has several {split} files ({found}). Name one of them.")
    if not whole and not shards:
        raise SteelyardError(
            f"{folder} has no file for the {split} split, such as {split}.jsonl or {split}.csv."
        )
    return whole or shards
