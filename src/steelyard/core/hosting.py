"""What the built-in leaderboards share: the standard `Board`, offers and imported results."""

import json
import shlex
import urllib.parse
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from steelyard.core.board import (
    About,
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
    explain,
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
from steelyard.core.guides import Guide
from steelyard.core.options import BOARD, OptionsT
from steelyard.core.result import MAX_MB, Provenance, Result
from steelyard.core.runs import RESULT
from steelyard.core.view import View

PUBLIC = ("starter", "open", "official")
"""The kinds of data that anyone can have, from the cheapest to run to the dearest."""
GENERATED, PRIVATE, PUBLISHED = "generated", "private", "published"
"""Items drawn from the server's secret, the operator's own, and a published board's."""

_DATA = {
    "official": "official data",
    "starter": "starter data",
    "open": "open human data",
    GENERATED: "generated private data",
    PRIVATE: "the operator's private data",
    PUBLISHED: "as published",
}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

MAX_FILES = 10_000


@dataclass(frozen=True)
class Readers:
    """How a board imports our Results and the published board's files.

    Each function gives no rows for a file that is not of its kind.
    """

    benchmark: str
    ours: Callable[[Result, Path], Iterable[Row]]
    published: Callable[[Mapping[str, Any], Path], Iterable[Row]]


@dataclass(kw_only=True, eq=False)
class AssembledBoard:
    """A `Board` made of a benchmark's own functions, which adds what all boards do alike."""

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
    """The name of the module that has the functions `verify` and `run`."""
    guides: str | None = None
    """The name of the module that has `guide` and `write_example`, and perhaps `gather`."""
    task_aliases: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Other names by which an address may ask for a task."""

    def is_private(self, offer: Offer, form: Form) -> bool:
        """Tell whether a run sees private items. Uploaded responses are to public ones."""
        return is_private(offer) and form != "responses"

    def verify(self, entry: Entry, offer: Offer) -> Verdict:
        """Check a submission. The server's own faults are raised, and its paths left out."""
        if entry.form not in self.forms:
            return Verdict((), [Problem(".", " or ".join(self.forms), entry.form)])
        faults: list[Problem] = []
        verdict = Verdict((), faults)
        with collecting(faults), quietly():
            verdict = import_module(self.jobs).verify(entry, offer)

        def public(text: str) -> str:
            if entry.folder is None:
                return text
            folder = source_of(entry)
            name = "The submission" if text.startswith(folder) else "the submission"
            return text.replace(f"{folder}/", "").replace(folder, name)

        return replace(
            verdict,
            cells=() if verdict.problems else verdict.cells,
            problems=[
                replace(p, file=public(p.file), expected=public(p.expected), found=public(p.found))
                for p in verdict.problems
            ],
            warnings=list(map(public, verdict.warnings)),
        )

    def run(self, entry: Entry, cell: str, offer: Offer, workplace: Workplace) -> Result:
        """Run one cell, and keep the server's paths out of the Result's provenance."""
        with quietly():
            result: Result = import_module(self.jobs).run(entry, cell, offer, workplace)
        source = result.provenance
        if self.is_private(offer, entry.form):
            source.data, source.command = data_kind(offer), None
        elif source.command and entry.folder is not None:
            words = shlex.split(source.command)
            source.command = shlex.join(word.replace(source_of(entry), "FOLDER") for word in words)
        return result

    def read(self, path: Path) -> Sequence[Row]:
        """Import a file or a folder. One method's or model's files make one row."""
        path = as_path(path)
        rows = [row for file in _result_files(path) for row in _rows(self, file)]
        if not rows:
            raise SteelyardError(
                f"{path} holds no scores for the {self.name} board: neither a Result of `steelyard "
                f"{self.readers.benchmark}` with scores, nor a published board's result file."
            )
        return _merged(self, rows)

    def guide(self, offer: Offer) -> Guide:
        """Explain how to enter under a public offer."""
        return import_module(self.guides).guide(offer) if self.guides else Guide()

    def write_example(self, offer: Offer, folder: Path) -> None:
        """Write an upload that `verify` accepts."""
        with quietly():
            import_module(str(self.guides)).write_example(offer, folder)

    def gather(self, source: Path, scratch: Path) -> Path:
        """Give what to send for a file or a folder."""
        gather = getattr(import_module(self.guides), "gather", None) if self.guides else None
        return gather(source, scratch) if gather else source


@contextmanager
def collecting(problems: list[Problem]) -> Iterator[None]:
    """Let a submission's fault end the block and join `problems`. The server's own is raised."""
    try:
        yield
    except SteelyardError as error:
        if isinstance(error, DownloadError) or ran_out_of_room(error):
            raise
        if (problem := Problem(".", "", str(error))) not in problems:
            problems.append(problem)


def read_settings(kind: type[OptionsT], offer: Offer, **defaults: Any) -> OptionsT:
    """Make options from an offer's settings, which may name only the fields marked `BOARD`.

    `defaults` gives any other field, or the board's default where it differs from the command's.
    """
    for name in offer.settings:
        if choose("setting", name, kind.marked(BOARD)) != name:
            raise SteelyardError(
                f"Write the setting {quote(name)} in lower case, with underscores."
            )
    return kind(**{**defaults, **offer.settings})


def is_private(offer: Offer) -> bool:
    """Tell whether an offer's items are secret."""
    return offer.data not in PUBLIC


def public_data(offer: Offer, available: Collection[str]) -> str | None:
    """Choose the data to prepare an entry on: the offer's if it is public, or else the cheapest."""
    return next(
        (name for name in (offer.data, *PUBLIC) if name in PUBLIC and name in available), None
    )


def data_kind(offer: Offer) -> str:
    """Give the public name of an offer's data, which is never a path."""
    return offer.data if offer.data in (*PUBLIC, GENERATED) else PRIVATE


def require_data(offer: Offer, available: Collection[str], subject: str) -> None:
    """Refuse built-in data that `subject` lacks. A private folder is always allowed."""
    if data_kind(offer) not in (*available, PRIVATE):
        choices = "".join(f"{name}, " for name in available)
        raise SteelyardError(
            f"{subject} has no {offer.data} data. Offer {choices}{'or ' * bool(choices)}a folder."
        )


def coverage(
    cells: Collection[tuple[str, str]], what: str, min_tasks: int, min_models: int
) -> Iterator[Problem]:
    """Yield a problem if `cells`, as pairs of task and model, cover too few of either."""
    for index, (kind, least) in enumerate((("task", min_tasks), ("model", min_models))):
        names = sorted({cell[index] for cell in cells})
        if len(names) < least:
            found = f"only {', '.join(names)}" if names else "none"
            yield Problem(".", f"valid {what} for at least {count(least, kind)}", found, True)


def require_satisfiable(cells: Collection[tuple[str, str]], offer: Offer) -> None:
    """Refuse an offer whose own cells could not meet its rule of coverage."""
    for problem in coverage(cells, "cells", offer.min_tasks, offer.min_models):
        raise SteelyardError(
            f"A submission needs {problem.expected}, and the offer has {problem.found}. Offer more "
            "cells, or lower min_tasks and min_models."
        )


def conditions(
    protocol: str, data: str | None, split: str | None, limit: int | None, *others: str | None
) -> str:
    """Word the conditions under which rows may be ranked together."""
    parts = (
        f"{protocol} protocol",
        _DATA.get(data or "", "own data"),
        split and f"{split} split",
        limit and f"limit {limit}",
        *others,
    )
    return ", ".join(part for part in parts if isinstance(part, str))


def locate_data(
    offer: Offer,
    workplace: Workplace,
    generate: Callable[[int], Mapping[str, Iterable[Mapping[str, Any]]]],
) -> str:
    """Give a benchmark's `data` for an offer. `generate` makes each file's rows from a seed."""
    if offer.data == GENERATED:
        folder = workplace.scratch / GENERATED
        for name, rows in generate(workplace.seed).items():
            make_folder((folder / name).parent)
            write_atomically(folder / name, "".join(json.dumps(row) + "\n" for row in rows))
        return str(folder)
    return private_folder(offer, workplace) if is_private(offer) else offer.data


def private_folder(offer: Offer, workplace: Workplace) -> str:
    """Give the operator's folder of private data, which must exist."""
    if workplace.private is None or not is_folder(workplace.private):
        raise SteelyardError(
            f"There is no folder {workplace.private or offer.data} of private data."
        )
    return str(workplace.private.absolute())


def source_of(entry: Entry) -> str:
    """Give the uploaded folder, or the address of the hub's folder at its commit."""
    if entry.folder is not None:
        return str(entry.folder.absolute())
    # An address, unlike a bare id, can never be taken for a folder on this machine.
    parts = (entry.address or "").strip("/").split("/")
    path = [*parts[:2], "tree", entry.commit or "main", *parts[2:]]
    return "https://huggingface.co/" + "/".join(urllib.parse.quote(part, safe="") for part in path)


def quietly() -> AbstractContextManager[None]:
    """Silence warnings, which a Result keeps anyway and which may quote private items."""
    return warnings.catch_warnings(action="ignore", category=SteelyardWarning)


class _TemplateConfig(BaseModel):
    model_name: str = Field(min_length=1)
    model_sha: str | None = None
    model_dtype: str | None = None


class _TemplateFile(BaseModel):
    config: _TemplateConfig


def template_results(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give the scores in a result file of Hugging Face's leaderboard template, if it is one."""
    results = record.get("results")
    return results if "config" in record and isinstance(results, dict) else {}


def template_provenance(record: Mapping[str, Any]) -> Provenance:
    """Make the provenance of a result file of that template."""
    config = _TemplateFile.model_validate(record).config
    dtype = (config.model_dtype or "").strip().lower().removeprefix("torch.")
    return Provenance(
        model=config.model_name,
        model_commit=config.model_sha or None,
        dtype=_DTYPES.get(dtype, dtype) or None,
        data=PUBLISHED,
        protocol="upstream",
        versions={},
    )


def _result_files(path: Path) -> list[Path]:
    if not is_folder(path):
        return [path]
    every = (file for file in path.rglob("*") if file.suffix.lower() == ".json" and file.is_file())
    shown = (f for f in every if not any(p.startswith(".") for p in f.relative_to(path).parts))
    files = sorted(islice(shown, MAX_FILES + 1))
    if len(files) > MAX_FILES:
        raise SteelyardError(f"{path} has more than the limit of {MAX_FILES:,} JSON files.")
    runs = {f.parent for f in files if f.name == RESULT and _is_ours(_record(f))}
    return [file for file in files if file.name == RESULT or runs.isdisjoint(file.parents)]


def _record(file: Path) -> Any:
    return read_json(file, limit_mb=MAX_MB)


def _is_ours(record: Any) -> bool:
    return isinstance(record, dict) and {"format", "benchmark"} <= record.keys()


def _rows(board: AssembledBoard, file: Path) -> list[Row]:
    record, readers = _record(file), board.readers
    try:
        if not _is_ours(record):
            rows = list(readers.published(record, file)) if isinstance(record, dict) else []
        elif (result := Result.load(file)).benchmark == readers.benchmark and result.scores:
            rows = list(readers.ours(result, file))
        else:
            rows = []
        # Any damage must show here, rather than later on a page.
        for result in (result for row in rows for result in row.results):
            board.measures(result), board.conditions(result), board.view(result)
    except ValidationError as error:
        raise SteelyardError(f"{file}, {explain(error)}.") from error
    except SteelyardError as error:
        raise SteelyardError(
            str(error) if str(file) in str(error) else f"{file}: {error}"
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise SteelyardError(
            f"{file} is not a whole result ({type(error).__name__}: {first_line(error)})."
        ) from error
    return rows


def _merged(board: AssembledBoard, rows: Iterable[Row]) -> list[Row]:
    """Join the rows of one name and equal conditions. A later score replaces an earlier."""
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
            for earlier in [keys for keys in held if keys & columns]:
                if held.pop(earlier).scores != result.scores:
                    warn(f"{row.name} has {min(earlier)[1]} twice. The last by file name is kept.")
            if columns:
                held[columns] = result
    return [
        Row(name, list(held.values()), descriptions[name])
        for (name, _), held in found.items()
        if held
    ]
