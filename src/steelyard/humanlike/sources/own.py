"""A lab's table of stimuli: its own items for the ten experiments, or any closed question."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.rows import (
    Role,
    Row,
    Unread,
    column_key,
    refuse_unread,
    unread_columns,
    unsent_text,
    without_totals,
)
from steelyard.core.tables import read_table
from steelyard.humanlike.cells import ID_COLUMNS, Cell, Names, text_of
from steelyard.humanlike.experiments import OTHER
from steelyard.humanlike.sources import official
from steelyard.humanlike.sources.rows import PROMPT_COLUMNS, Keys, trial_of
from steelyard.humanlike.sources.source import Source
from steelyard.humanlike.trials import Trial

MAX_OPTIONS = 50

_FIELDS = (
    *("stimulus", "Stimuli", "Stimuli 1", "Stimuli 2", "Field 1", "fragment", "prime"),
    *("prime_fragment", "prime_ending", "sentence", "passage", "question"),
)
"""Text that the ten experiments read, for their prompts or their coders."""


def load(path: Path, experiments: Sequence[str] | None) -> Source:
    table, names, keys = read_table(path, {ID_COLUMNS[0]: ID_COLUMNS[1:]}), Names(), Keys()
    # A stimulus may have "total" for its id, but it has a prompt or an experiment too.
    kept = without_totals(table.rows, ID_COLUMNS, table.notes, _has_stimulus)
    rows = [(names.cell(row), row) for row in kept]
    if column_key("User_prompt") in table.rows[0].cells:  # upstream's raw replies
        trials, notes = official.trials(rows, keys, experiments)
        return Source(str(path), trials, notes=[*table.notes, *notes])
    first: dict[Cell, Row] = {}
    for cell, row in rows:
        if (earlier := first.setdefault(cell, row)) is not row:
            raise row.error(f"duplicate id {quote(cell.id)}; the first is at {earlier.where}")
    trials = [_trial(*pair, keys, names) for pair in rows]
    _refuse_unread(kept, trials)
    return Source(str(path), trials, notes=table.notes)


def _has_stimulus(row: Row) -> bool:
    return any(map(str.isalpha, text_of(row, *PROMPT_COLUMNS, "Experiment")))


def _refuse_unread(rows: Sequence[Row], trials: Sequence[Trial]) -> None:
    read = [*ID_COLUMNS, "Experiment", "Item", "Condition", "Factor 1", "Factor 2", "Factor"]
    read += ["Options", "Codes", *(_FIELDS if any(trial.design for trial in trials) else ())]
    sent = [" ".join(filter(None, trial.messages(chat=True))) for trial in trials]

    def holds_options(column: Unread) -> bool:
        return column.noun in ("option", "choice", "choices") and any(
            not trial.design and not set(map(str.strip, text.split("|"))) <= {"", *trial.answers}
            for trial, text in zip(trials, column.texts, strict=True)
        )

    refuse_unread(
        rows,
        unread_columns(rows, read),
        Role("options", "List them all in Options, with | between them", holds_options),
        unsent_text(sent, "Put its text in Prompt or in System"),
    )


def _trial(cell: Cell, row: Row, keys: Keys, names: Names) -> Trial:
    try:
        trial = trial_of(row, cell, keys)
        condition = names.spell("condition", trial.stimulus.condition)
        trial = replace(trial, stimulus=replace(trial.stimulus, condition=condition))
        if trial.design is None:
            if trial.prompt is None:
                raise SteelyardError(
                    f"{cell.experiment} is not one of the ten, so it needs a Prompt."
                )
            answers = _answers(row).items()
            kind = f"code of {cell.experiment}"
            trial = replace(trial, answers={text: names.spell(kind, c) for text, c in answers})
        trial.check()
        trial.messages(chat=True)
    except SteelyardError as error:
        raise SteelyardError(f"{row.where}: {error}") from error
    return trial


def _answers(row: Row) -> dict[str, str]:
    options, codes = _listed(row, "Option"), _listed(row, "Code")
    if not 2 <= len(options) <= MAX_OPTIONS:
        raise SteelyardError(
            f"A closed question needs 2 to {MAX_OPTIONS} answers: in 'Options' with | between "
            "them, or in the columns 'Option 1', 'Option 2' and so on."
        )
    if len(set(map(str.casefold, options))) < len(options):
        raise SteelyardError(f"Two of the options {quote(options)} are the same.")
    if codes and len(codes) != len(options):
        raise SteelyardError(f"There are {len(options)} options but {len(codes)} codes.")
    spelled = [OTHER if code.casefold() == OTHER.casefold() else code for code in codes or options]
    return dict(zip(options, spelled, strict=True))


def _listed(row: Row, name: str) -> list[str]:
    """From the column `Options`, or from `Option 1`, `Option 2` and so on."""
    if isinstance(value := row.get(f"{name}s"), list):
        return [text for entry in value if (text := str(entry).strip())]
    if joined := text_of(row, f"{name}s"):
        return list(filter(None, map(str.strip, joined.split("|"))))
    return list(takewhile(bool, (text_of(row, f"{name} {number}") for number in count(1))))
