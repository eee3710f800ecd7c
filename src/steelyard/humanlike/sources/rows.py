"""A row of a table as a trial, completed from upstream's keys where the row is upstream's."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from steelyard.core.downloads import HubFile, fetch
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.rows import Row, column_key
from steelyard.core.tables import read_table
from steelyard.humanlike import downloads
from steelyard.humanlike.cells import Cell, text_of
from steelyard.humanlike.experiments import Stimulus
from steelyard.humanlike.trials import Trial

PROMPT_COLUMNS = ("Prompt", "Prompt0", "User_prompt")
SYSTEM_COLUMNS = ("System", "System prompt", "System message")

# Nothing that a person or a model answered, and no one's id, may pass for part of a stimulus.
_NOT_STIMULUS = set(
    map(column_key, ("Response", "Reply", "Coding", "Code", "Subject ID", "Participant ID"))
)


class Keys:
    """Upstream's tables of options, senses and fragments. Each is read when first needed."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder

    def path(self, file: HubFile) -> Path:
        """In the user's copy of the official folder, if there is one."""
        if self._folder is None:
            return fetch(file)
        name = Path(file.filename).name
        if found := min(self._folder.rglob(name), default=None):
            return found
        raise SteelyardError(f"{self._folder} holds no {name}, which the official layout has.")

    def word_forms(self, cell: Cell, prompt: str) -> dict[str, object]:
        row = self._row(self._word_forms, cell, downloads.WORD_FORMS)
        first, second = text_of(row, "Field 2"), text_of(row, "Field 3")
        options = _undoubled(first, second, prompt), _undoubled(second, first, prompt)
        return {"fragment": text_of(row, "Field 1"), "options": options}

    def senses(self, cue: str) -> dict[str, object]:
        if not (senses := self._associates.get(cue.casefold())):
            raise SteelyardError(f"{downloads.ASSOCIATES.name} has no associates of {quote(cue)}.")
        return {"cue": cue, "primed_words": senses["1"], "unprimed_words": senses["0"]}

    def fragments(self, cell: Cell) -> dict[str, object]:
        row = self._row(self._primes, cell, downloads.PRIMES)
        names = {"prime_fragment": "Stimuli-1", "fragment": "Stimuli-2", "verb": "Verb2"}
        return {name: text_of(row, column) for name, column in names.items()}

    @cached_property
    def _word_forms(self) -> dict[str, Row]:
        return self._by_id(downloads.WORD_FORMS, "Field 1", "Field 2", "Field 3")

    @cached_property
    def _primes(self) -> dict[str, Row]:
        return self._by_id(downloads.PRIMES, "Stimuli-1", "Stimuli-2")

    @cached_property
    def _associates(self) -> dict[str, dict[str, list[str]]]:
        columns = {"Pair": ("Associate", "Response"), "Coding": ("Code",)}
        found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for row in read_table(self.path(downloads.ASSOCIATES), columns).rows:
            cue, word = text_of(row, "Cue", "Factor 2"), text_of(row, "Associate", "Response")
            if not (cue and word):
                cue, word, *_ = [*re.split(r"[_\s,;+]+", text_of(row, "Pair"), maxsplit=1), ""]
            found[cue.casefold()][text_of(row, "Coding", "Code")].append(word)
        return found

    def _by_id(self, file: HubFile, *columns: str) -> dict[str, Row]:
        found: dict[str, Row] = {}
        for row in read_table(self.path(file), dict.fromkeys(("ID", *columns), ())).rows:
            if found.setdefault(text_of(row, "ID"), row) is not row:
                raise row.error(f"duplicate ID {quote(text_of(row, 'ID'))}")
        return found

    @staticmethod
    def _row(rows: dict[str, Row], cell: Cell, file: HubFile) -> Row:
        if cell.number not in rows:
            raise SteelyardError(f"{file.name} has no row for {quote(cell.id)}.")
        return rows[cell.number]


def trial_of(row: Row, cell: Cell, keys: Keys) -> Trial:
    """Its columns are the stimulus's fields, as are the fields of a record in `stimulus`."""
    fields = {key: value for key, value in row.cells.items() if key not in _NOT_STIMULUS}
    record = row.get("stimulus")
    if isinstance(record, dict):
        fields |= {column_key(str(name)): value for name, value in record.items()}
    elif record is not None:
        fields.setdefault("stimuli", record)
    prompt, factor = text_of(row, *PROMPT_COLUMNS), text_of(row, "Factor 2", "Factor")
    if column_key("Stimuli 1") in row.cells:
        if prompt and text_of(row, "Stimuli 1") in ("", "0"):  # a prompt ends with its stimulus
            fields["stimuli1"] = line_breaks(prompt).strip().rpartition("\n")[2]
        if cell.experiment == "E3" and not fields.keys() & {"options", "short", "field2"}:
            fields |= keys.word_forms(cell, prompt)
        elif cell.experiment == "E4" and "primedwords" not in fields:
            fields |= keys.senses(factor)
    item, condition = text_of(row, "Item"), text_of(row, "Condition", "Factor 1")
    stimulus = Stimulus(cell.experiment, cell.id, item, condition, factor, fields)
    return Trial(cell, stimulus, prompt or None, text_of(row, *SYSTEM_COLUMNS) or None)


def official_trial(row: Row, cell: Cell, keys: Keys, system: str) -> Trial:
    """From a row of upstream's materials or raw replies."""
    trial = trial_of(row, cell, keys)
    if not trial.prompt:
        raise SteelyardError(f"{quote(cell.id)} has no prompt.")
    trial = replace(trial, prompt=line_breaks(trial.prompt), system=system)
    if cell.experiment != "E5":
        return trial
    stimulus = replace(trial.stimulus, fields=keys.fragments(cell))
    return replace(trial, stimulus=stimulus, paired=True)


def line_breaks(text: str) -> str:
    return text.replace("\\n", "\n")


def _undoubled(option: str, other: str, prompt: str) -> str:
    """Upstream's key has one short form typed twice over."""
    half = option[: len(option) // 2]
    return (
        half if option == half * 2 and other.startswith(half) and option not in prompt else option
    )
