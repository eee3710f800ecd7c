"""The parts that the built-in boards share: offers, submitted content and imported results."""

import json
import shlex
import urllib.parse
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from steelyard.core.board import (
    About,
    Board,
    Column,
    Entry,
    Form,
    Measure,
    Metric,
    Offer,
    Problem,
    Row,
    Verdict,
    Workplace,
)
from steelyard.core.errors import (
    DownloadError,
    SteelyardError,
    SteelyardWarning,
    choose,
    count,
    first_line,
    quote,
    warn,
)
from steelyard.core.files import (
    as_path,
    is_folder,
    make_folder,
    ran_out_of_room,
    read_json,
    write_atomically,
)
from steelyard.core.options import BOARD, Options, OptionsT
from steelyard.core.result import MAX_MB, Provenance, Result
from steelyard.core.view import View

PUBLIC = ("official", "starter", "open")
GENERATED, PRIVATE, PUBLISHED = "generated", "private", "published"
"""What `provenance.data` says of items from the secret, the operator's, and a published board's."""

_DATA = {
    "official": "official data",
    "starter": "starter data",
    "open": "open human data",
    GENERATED: "generated private data",
    PRIVATE: "the operator's private data",
    PUBLISHED: "as published",
}


def read_settings(kind: type[OptionsT], offer: Offer, **defaults: Any) -> OptionsT:
    """Make options from an offer's settings, which may name only the fields marked `BOARD`.

    `defaults` gives any other field, or the board's default where it differs from the command's.
    """
    for name in offer.settings:
        if choose("setting", name, kind.names(BOARD) if issubclass(kind, Options) else kind.model_fields) != name:
            raise SteelyardError(
                f"Write the setting {quote(name)} in lower case, with underscores."
            )
    try:
        return kind(**{**defaults, **offer.settings})
    except ValidationError as error:
        problem = error.errors()[0]
        raise SteelyardError(f"The setting {problem['loc'][0]}: {problem['msg']}.") from error


def is_private(offer: Offer) -> bool:
    return offer.data not in PUBLIC


def data_kind(offer: Offer) -> str:
    """The data's public name, which is never a path."""
    return offer.data if offer.data in (*PUBLIC, GENERATED) else PRIVATE


def require_data(offer: Offer, available: Collection[str], subject: str) -> None:
    """Refuse built-in data that `subject` lacks. The operator's folder always serves."""
    if data_kind(offer) not in (*available, PRIVATE):
        choices = "".join(f"{name}, " for name in available)
        raise SteelyardError(
            f"{subject} has no {offer.data} data. Offer {choices}{'or ' * bool(choices)}a folder."
        )


def locate_data(
    offer: Offer,
    workplace: Workplace,
    generate: Callable[[int], Mapping[str, Iterable[Mapping[str, Any]]]],
) -> str:
    """What a benchmark takes as `data`. `generate` gives each file's rows from the seed."""
    if offer.data == GENERATED:
        folder = workplace.scratch / GENERATED
        for name, rows in generate(workplace.seed).items():
            make_folder((folder / name).parent)
            write_atomically(folder / name, "".join(json.dumps(row) + "\n" for row in rows))
        return str(folder)
    return private_folder(offer, workplace) if is_private(offer) else offer.data


def private_folder(offer: Offer, workplace: Workplace) -> str:
    if workplace.private is None or not is_folder(workplace.private):
        raise SteelyardError(
            f"There is no folder {workplace.private or offer.data} of private data."
        )
    return str(workplace.private.absolute())


def conditions(
    protocol: str, data: str | None, split: str | None, limit: int | None, *others: str | None
) -> str:
    parts = (
        f"{protocol} protocol",
        _DATA.get(data or "", "own data"),
        split and f"{split} split",
        limit and f"limit {limit}",
        *others,
    )
    return ", ".join(part for part in parts if isinstance(part, str))


def coverage(
    cells: Collection[tuple[str, str]], what: str, min_tasks: int, min_models: int
) -> Iterator[Problem]:
    """`cells` are the task and the model of each valid one."""
    for index, (kind, least) in enumerate((("task", min_tasks), ("model", min_models))):
        names = sorted({cell[index] for cell in cells})
        if len(names) < least:
            found = f"only {', '.join(names)}" if names else "none"
            yield Problem(".", f"valid {what} for at least {count(least, kind)}", found, True)


def require_satisfiable(cells: Collection[tuple[str, str]], offer: Offer) -> None:
    for problem in coverage(cells, "cells", offer.min_tasks, offer.min_models):
        raise SteelyardError(
            f"A submission needs {problem.expected}, and the offer has {problem.found}. Offer more "
            "cells, or lower min_tasks and min_models."
        )


def source_of(entry: Entry) -> str:
    """The uploaded folder, or the address of the hub's folder at its commit."""
    if entry.folder is not None:
        return str(entry.folder.absolute())
    # An address, unlike a bare id, can never be taken for a folder on this machine.
    parts = (entry.address or "").strip("/").split("/")
    path = [*parts[:2], "tree", entry.commit or "main", *parts[2:]]
    return "https://huggingface.co/" + "/".join(urllib.parse.quote(part, safe="") for part in path)


def public_command(command: str, entry: Entry) -> str:
    """With FOLDER for the place where the server keeps an upload."""
    if entry.folder is None:
        return command
    return shlex.join(word.replace(source_of(entry), "FOLDER") for word in shlex.split(command))


def quietly() -> AbstractContextManager[None]:
    """A job's warnings are in its Result, and may quote items that no log should hold."""
    return warnings.catch_warnings(action="ignore", category=SteelyardWarning)


def verdict_of(entry: Entry, forms: Collection[Form], check: Callable[[], Verdict]) -> Verdict:
    """What `check` finds, with no path of the server's. The server's own faults are raised."""
    if entry.form not in forms:
        return Verdict((), [Problem(".", " or ".join(forms), entry.form)])
    try:
        with quietly():
            verdict = check()
    except SteelyardError as error:
        if isinstance(error, DownloadError) or ran_out_of_room(error):
            raise
        found = f"a fault. {str(error).rstrip('.')}"
        verdict = Verdict((), [Problem(".", "a submission that can be read", found)])

    def public(text: str) -> str:
        if entry.folder is None:
            return text
        folder = source_of(entry)
        return text.replace(f"{folder}/", "").replace(folder, "the submission")

    return replace(
        verdict,
        cells=() if verdict.problems else verdict.cells,
        problems=[
            replace(p, file=public(p.file), expected=public(p.expected), found=public(p.found))
            for p in verdict.problems
        ],
        warnings=list(map(public, verdict.warnings)),
    )


_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


class _Config(BaseModel):
    model_name: str = Field(min_length=1)
    model_sha: str | None = None
    model_dtype: str | None = None


class _File(BaseModel):
    config: _Config


def template_results(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Its scores; none for any other kind of file."""
    results = record.get("results")
    return results if "config" in record and isinstance(results, dict) else {}


def template_provenance(record: Mapping[str, Any]) -> Provenance:
    config = _File.model_validate(record).config
    dtype = (config.model_dtype or "").strip().lower().removeprefix("torch.")
    return Provenance(
        model=config.model_name,
        model_commit=config.model_sha or None,
        dtype=_DTYPES.get(dtype, dtype) or None,
        data=PUBLISHED,
        protocol="upstream",
        versions={},
    )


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


@dataclass(kw_only=True, eq=False)
class AssembledBoard:
    name: str
    title: str
    subject: Literal["method", "model"]
    about: About
    metrics: Sequence[Metric]
    forms: Sequence[Form]
    default: Offer
    columns: Callable[[Offer], Sequence[Column]]
    measures: Callable[[Result], Sequence[Measure]]
    conditions: Callable[[Result], str]
    redact: Callable[[Result], Result]
    view: Callable[[Result], View]
    readers: Readers
    jobs: str
    """The module that has `verify` and `run`. It may load torch, so only a job imports it."""

    def is_private(self, offer: Offer, form: Form) -> bool:
        """Responses were made elsewhere, so they can only be to public items."""
        return is_private(offer) and form != "responses"

    def verify(self, entry: Entry, offer: Offer) -> Verdict:
        check = partial(import_module(self.jobs).verify, entry, offer)
        return verdict_of(entry, self.forms, check)

    def run(self, entry: Entry, cell: str, offer: Offer, workplace: Workplace) -> Result:
        with quietly():
            result: Result = import_module(self.jobs).run(entry, cell, offer, workplace)
        source = result.provenance
        if self.is_private(offer, entry.form):
            source.data, source.command = data_kind(offer), None
        elif source.command:
            source.command = public_command(source.command, entry)
        return result

    def read(self, path: Path) -> Sequence[Row]:
        return read_rows(self, path, self.readers)
