"""The rows in a result file, or in a folder of them."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from steelyard.core.board import Board, Row
from steelyard.core.errors import SteelyardError, first_line, warn
from steelyard.core.files import as_path, is_folder, read_json
from steelyard.core.result import MAX_MB, Result

MAX_FILES = 10_000
RUN_RESULT = "result.json"
"""The Result of a run's folder, which stands for everything else in that folder."""


@dataclass(frozen=True)
class Readers:
    """Each gives no rows for a file that is not of its kind."""

    benchmark: str
    ours: Callable[[Result, Path], Iterable[Row]]
    published: Callable[[Mapping[str, Any], Path], Iterable[Row]]


def read_rows(board: Board, path: Path, readers: Readers) -> list[Row]:
    """The files of one method or model, under the same conditions, make one row."""
    path = as_path(path)
    rows = [row for file in result_files(path) for row in _rows(board, file, readers)]
    if not rows:
        raise SteelyardError(
            f"{path} holds no scores for the {board.name} board: neither a Result of "
            f"`steelyard {readers.benchmark}` with scores, nor a published board's result file."
        )
    return _merged(board, rows)


def result_files(path: Path) -> list[Path]:
    if not is_folder(path):
        return [path]
    every = (file for file in path.rglob("*") if file.suffix.lower() == ".json" and file.is_file())
    shown = (f for f in every if not any(p.startswith(".") for p in f.relative_to(path).parts))
    files = sorted(islice(shown, MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise SteelyardError(f"{path} has more than the limit of {MAX_FILES:,} JSON files.")
    runs = {f.parent for f in files if f.name == RUN_RESULT and _is_ours(_record(f))}
    return [file for file in files if file.name == RUN_RESULT or runs.isdisjoint(file.parents)]


def _record(file: Path) -> Any:
    return read_json(file, limit_mb=MAX_MB)


def _is_ours(record: Any) -> bool:
    return isinstance(record, dict) and {"format", "benchmark"} <= record.keys()


def _rows(board: Board, file: Path, readers: Readers) -> list[Row]:
    record = _record(file)
    try:
        if not _is_ours(record):
            rows = list(readers.published(record, file)) if isinstance(record, dict) else []
        elif (result := Result.load(file)).benchmark == readers.benchmark and result.scores:
            rows = list(readers.ours(result, file))
        else:
            rows = []
        # `details` has no schema, so a damaged one must show here rather than on a page.
        for result in (result for row in rows for result in row.results):
            board.measures(result), board.conditions(result), board.view(result)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])) or error.title
        raise SteelyardError(f"{file}, field {field}: {problem['msg']}.") from error
    except SteelyardError as error:
        raise SteelyardError(
            str(error) if str(file) in str(error) else f"{file}: {error}"
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise SteelyardError(
            f"{file} is not a whole result ({type(error).__name__}: {first_line(error)})."
        ) from error
    return rows


def _merged(board: Board, rows: Iterable[Row]) -> list[Row]:
    found: dict[tuple[str, Hashable], dict[frozenset[tuple[str, str]], Result]] = {}
    descriptions: dict[str, str] = {}
    for row in rows:
        descriptions[row.name] = row.description or descriptions.get(row.name, "")
        for result in row.results:
            source = result.provenance
            model = (source.model, source.model_commit, source.dtype)
            version = model if board.subject == "model" else None
            held = found.setdefault((row.name, (version, board.conditions(result))), {})
            columns = frozenset((m.column.metric, m.column.key) for m in board.measures(result))
            for earlier in [own for own in held if own & columns]:
                if held.pop(earlier).scores != result.scores:
                    warn(f"{row.name} has {min(earlier)[1]} twice. The last by file name is kept.")
            if columns:
                held[columns] = result
    return [
        Row(name, list(held.values()), descriptions[name])
        for (name, _), held in found.items()
        if held
    ]
