"""Upstream's stimuli and participants. Only the headers of these files are known to us."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from steelyard.core.errors import DownloadError, SteelyardError, quote
from steelyard.core.files import read_bytes
from steelyard.core.result import ProtocolName
from steelyard.core.rows import Row, Sheet, column_key
from steelyard.core.tables import MAX_MB, read_table
from steelyard.core.workbooks import read_workbook
from steelyard.humanlike import downloads
from steelyard.humanlike.cells import SECOND_COMPLETION, Cell, Names, text_of
from steelyard.humanlike.experiments import EXPERIMENTS
from steelyard.humanlike.replies import Reader, read_rows
from steelyard.humanlike.sources.rows import PROMPT_COLUMNS, Keys, line_breaks, official_trial
from steelyard.humanlike.sources.source import Source
from steelyard.humanlike.tallies import Tallies
from steelyard.humanlike.trials import Trial

_SHEET = re.compile(r"(?:e|exp|experiment)?(\d{1,2})")


def people(protocol: ProtocolName, folder: Path | None = None) -> Tallies:
    table = read_rows(Keys(folder).path(downloads.HUMAN_DATA))
    return Reader((), protocol).read("the official human data", table)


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
