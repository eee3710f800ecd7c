"""Upstream's stimuli and participants. Only the headers of these files are known to us."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from steelyard.core.errors import DownloadError, SteelyardError, quote
from steelyard.core.files import read_bytes
from steelyard.core.result import ProtocolName
from steelyard.core.rows import Row, Sheet, column_key
from steelyard.core.table_formats import read_workbook
from steelyard.core.tables import MAX_MB, Table, read_table
from steelyard.humanlike import downloads
from steelyard.humanlike.cells import ID_COLUMNS, SECOND_COMPLETION, Cell, Names, text_of
from steelyard.humanlike.experiments import EXPERIMENTS, OTHER
from steelyard.humanlike.replies import CODE_COLUMNS, REPLY_COLUMNS, Reader
from steelyard.humanlike.sources.rows import PROMPT_COLUMNS, Keys, line_breaks, official_trial
from steelyard.humanlike.sources.source import Source
from steelyard.humanlike.tallies import Tallies
from steelyard.humanlike.trials import Trial

_SHEET = re.compile(r"(?:e|exp|experiment)?(\d{1,2})")
_AUTHOR = re.compile(r"(?:subj|subject|participant|respondent|worker|prolific)(?:p?id|no)?|p?id")
_ID_NAMES = ("QID", "Question", *ID_COLUMNS)
_SAMPLE = 500
_MOST = 0.8


def people(protocol: ProtocolName, folder: Path | None = None) -> Tallies:
    table = _by_meaning(Keys(folder).path(downloads.HUMAN_DATA))
    return Reader((), protocol).read("the official human data", table, whole=True)


def _by_meaning(path: Path) -> Table:
    """The participants' rows, with each column that we need under the name that we know.

    We have seen the header of an earlier revision only, so a column's content decides first.
    """
    marks = (*ID_COLUMNS[1:], *CODE_COLUMNS, *REPLY_COLUMNS, "Experiment", "Item", "Condition")
    table = read_table(path, {ID_COLUMNS[0]: marks})
    rows, keys = table.rows, list(table.rows[0].cells)
    sample = rows[:: len(rows) // _SAMPLE + 1]

    def holding(name: str, others: Sequence[str], fits: Callable[[Row, str], object]) -> str | None:
        """The column of which most cells fit; else the one that has one of the names."""
        shares = {k: fmean(bool(fits(row, text_of(row, k))) for row in sample) for k in keys if k}
        named = [key for key in map(column_key, (name, *others)) if key in keys]
        fitting = [key for key in (*named, *shares) if shares[key] >= _MOST]
        return next(iter(fitting or named), None)

    def experiment_of(row: Row) -> str:
        text = text_of(row, *filter(None, (ids, experiments))).upper()
        return text.rpartition("_")[2] if "_" in text else text_of(row, experiments or "").upper()

    ids = holding("Question_ID", _ID_NAMES, lambda _, text: re.fullmatch(r"\w+_E\d+", text))
    experiments = holding("Experiment", (), lambda _, text: re.fullmatch(r"E\d+", text))
    codes = holding("Coding", CODE_COLUMNS, lambda row, text: _is_code(experiment_of(row), text))
    replies = holding("Response", ("Reply", "Answer"), lambda *_: False)
    if ids is None or not (codes or replies):
        raise SteelyardError(
            f"No column of {path} holds {'the codes or replies' if ids else 'ids such as 126_E6'}. "
            f"It has {quote(', '.join(rows[0].names), 200)}."
        )
    found = {"Question_ID": ids, "Experiment": experiments, "Coding": codes, "Response": replies}
    authors = (key for key in keys if _AUTHOR.fullmatch(key) and key not in found.values())
    found["Subject ID"] = next(authors, None)
    moves = {column_key(name): key for name, key in found.items() if key}
    renamed = [
        Row(row.where, {**row.cells, **{new: row.cells.get(old) for new, old in moves.items()}})
        for row in rows
    ]
    return Table(renamed, table.notes)


def _is_code(experiment: str, text: str) -> bool:
    design = EXPERIMENTS.get("E5" if experiment == SECOND_COMPLETION else experiment)
    return design is not None and text.casefold() in map(str.casefold, (*design.codes, OTHER))


def load(
    experiments: Sequence[str] | None, protocol: ProtocolName, folder: Path | None = None
) -> Source:
    keys, humans = Keys(folder), people(protocol, folder)
    rows = _material_rows(keys.path(downloads.MATERIALS))
    found, notes = trials(rows, keys, experiments)
    name = "official" if folder is None else str(folder)
    return Source(name, found, humans, downloads.OFFICIAL_CREDIT, notes)


def trials(
    rows: Iterable[tuple[Cell, Row]], keys: Keys, experiments: Sequence[str] | None
) -> tuple[list[Trial], list[str]]:
    """A trial for each cell, and a note on the cells whose replies could not be coded."""
    system = _system_message(keys.path(downloads.SYSTEM_PROMPT))
    prompts: dict[Cell, str] = {}
    found, problems = [], {}
    for cell, row in rows:
        if cell.experiment == SECOND_COMPLETION or cell.experiment not in (
            experiments or EXPERIMENTS
        ):
            continue
        prompt = text_of(row, *PROMPT_COLUMNS)
        if cell in prompts:
            if prompts[cell] != prompt:
                raise row.error(f"duplicate id {quote(cell.id)}, with another prompt")
            continue
        prompts[cell] = prompt
        try:
            trial = official_trial(row, cell, keys, system)
            trial.check()
            found.append(trial)
        except DownloadError:
            raise
        except SteelyardError as error:
            problems[cell] = f"{row.where}: {error}"
    usable = {trial.cell.experiment for trial in found}
    for cell, problem in problems.items():
        if cell.experiment not in usable:
            raise SteelyardError(
                f"No stimulus of {cell.experiment} can be used. {problem} "
                "To run the others, name them with --experiments."
            )
    first = next(iter(problems.values()), None)
    return found, [f"{len(problems):,} stimuli cannot be used. The first: {first}"] if first else []


def _system_message(path: Path) -> str:
    rows = read_table(path, {"SystemPrompt": ()}).rows
    if text := next(filter(None, (text_of(row, "SystemPrompt") for row in rows)), None):
        return line_breaks(text)
    raise SteelyardError(f"The column 'SystemPrompt' of {path} is empty.")


def _material_rows(path: Path) -> Iterator[tuple[Cell, Row]]:
    sheets, names = read_workbook(read_bytes(path, limit_mb=MAX_MB), path), Names()
    prompts = set(map(column_key, PROMPT_COLUMNS))
    for experiment, sheet in _by_experiment(sheets, path).items():
        lines = iter(sheet.lines)
        keyed = (list(map(column_key, cells)) for _, cells in lines)
        header = next((keys for keys in keyed if "id" in keys and prompts & set(keys)), None)
        if header is None:
            raise SteelyardError(f"{sheet.where} needs the columns ID and Prompt0.")
        for number, cells in lines:
            row = Row(sheet.place(number), dict(zip(header, cells, strict=False)))
            yield names.cell(row, experiment), row


def _by_experiment(sheets: Sequence[Sheet], path: Path) -> dict[str, Sheet]:
    """By their names, or by their places if there are ten."""
    numbered = [(_SHEET.fullmatch(column_key(sheet.name)), sheet) for sheet in sheets]
    named = {f"E{int(match[1])}": sheet for match, sheet in numbered if match}
    if named := {key: sheet for key, sheet in named.items() if key in EXPERIMENTS}:
        return named
    if len(sheets) == len(EXPERIMENTS):
        return dict(zip(EXPERIMENTS, sheets, strict=True))
    raise SteelyardError(
        f"Cannot tell the experiment of each sheet of {path}: "
        f"{quote([sheet.name for sheet in sheets], 200)}. They should be named E1 to E10."
    )
