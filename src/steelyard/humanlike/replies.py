"""Reads one side's table, of replies, codes, counts or probabilities, into tallies."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import cast, get_args

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath
from steelyard.core.formats import too_new
from steelyard.core.result import ProtocolName
from steelyard.core.rows import Row, column_key
from steelyard.core.tables import Table, read_table
from steelyard.humanlike import priming
from steelyard.humanlike.cells import ID_COLUMNS, SECOND_COMPLETION, Cell, Names, text_of
from steelyard.humanlike.coding import code_trial
from steelyard.humanlike.experiments import EXPERIMENTS, OTHER
from steelyard.humanlike.sources.rows import Keys, trial_of
from steelyard.humanlike.tallies import Coded, Measure, Tallies, tally
from steelyard.humanlike.trials import Trial

FORMAT = 1
"""Of the table of replies that a run writes."""
MAX_COUNT = 10**9

_CODE = ("Coding", "Code")
_REPLY = ("Response", "Reply")
_COUNT = ("count", "counts", "n", "frequency", "freq")
_PROBABILITY = ("Probability", "Proportion", "Rate")
_PARTICIPANT = ("Subject ID", "Participant", "Participant ID")
_UNCODED = ("", "na", "n/a", "nan", "#n/a")
_ROUNDING = 0.02


def read_rows(path: StrPath) -> Table:
    table = read_table(path, {ID_COLUMNS[0]: ID_COLUMNS[1:], _CODE[0]: (*_CODE[1:], *_REPLY)})
    written = text_of(table.rows[0], "Steelyard format")
    if written not in ("", str(FORMAT)):
        raise too_new(path, "reply", quote(written), FORMAT)
    return table


class Reader:
    """Reads the tables of one job, so that both sides agree on how names are spelled.

    A reply with no code is coded here: against `trials`, or else against its row's own stimulus.
    """

    def __init__(self, trials: Sequence[Trial], protocol: ProtocolName) -> None:
        self._names, self._protocol, self._keys = Names(), protocol, Keys()
        self._trials: dict[Cell, list[Trial]] = defaultdict(list)
        self._uncodable: dict[Cell, SteelyardError] = {}
        self._codes = {key: _spellings(one.codes) for key, one in EXPERIMENTS.items()}
        self._codes["E5"] |= _spellings(priming.MATCH_CODES)
        self._codes[SECOND_COMPLETION] = self._codes["E5"]
        for trial in trials:
            self._trials[self._names.known(trial.cell)].append(trial)
            self._codes.setdefault(trial.cell.experiment, {}).update(_spellings(trial.codes))

    def know(self, tallies: Tallies) -> None:
        """Spell the cells of later tables as these are spelled."""
        for cell in tallies.cells:
            self._names.known(cell)

    def read(self, name: str, table: Table, *, recode: bool = False) -> Tallies:
        columns = {key for row in table.rows for key in row.cells}
        has_replies, counted = (
            not columns.isdisjoint(map(column_key, names)) for names in (_REPLY, _COUNT)
        )
        if recode and not has_replies:
            raise SteelyardError(f"{name} has no column 'Response', so it cannot be coded again.")
        self._uncodable = {}
        records = [self._record(row, has_replies, counted, recode) for row in table.rows]
        repeats = [] if counted else _repeated_trials(table.rows, records)
        if counted and not has_replies:
            _refuse_repeats(table.rows, records)
        _check_probabilities(table.rows, records)
        records, unpaired = priming.merge(records, name, self._protocol)
        found = tally(name, records)
        if not found.cells:
            raise SteelyardError(f"{name} holds no reply that can be counted.")
        found.uncodable = self._uncodable
        found.notes += table.notes
        if repeats:
            found.notes.append(
                f"Counted {len(repeats):,} duplicate rows, in which a participant answers a cell "
                f"again. The first is at {repeats[0].where}."
            )
        if unpaired:
            found.notes.append(
                f"Left out {unpaired:,} rows of E5 in {name} that lack the trial's other row."
            )
        return found

    def _record(self, row: Row, has_replies: bool, counted: bool, recode: bool) -> Coded:
        cell = self._names.cell(row)
        measure, weight = _weight(row, counted)
        written = text_of(row, *_CODE)
        uncoded = written.casefold() in _UNCODED and not self._is_code(cell, written)
        if not (uncoded or (recode and measure == "sampled")):
            code = self._spelled(row, cell, written)
        elif has_replies:
            try:
                code = self._coded(row, cell)
            except SteelyardError as error:
                if not self._trials or cell in self._trials or cell.experiment == SECOND_COMPLETION:
                    raise
                code = OTHER
                self._uncodable.setdefault(cell, error)
        else:
            raise row.error("'Coding' is empty, and there is no 'Response' to code")
        return Coded(
            cell,
            code,
            weight,
            participant=text_of(row, *_PARTICIPANT),
            item=self._names.spell("item", text_of(row, "Item")),
            condition=self._names.spell("condition", text_of(row, "Factor 1", "Condition")),
            measure=measure,
        )

    def _is_code(self, cell: Cell, written: str) -> bool:
        return written.casefold() in self._codes.get(cell.experiment, ())

    def _spelled(self, row: Row, cell: Cell, written: str) -> str:
        if written.casefold() == OTHER.casefold():
            return OTHER
        if (known := self._codes.get(cell.experiment)) is None:
            return self._names.spell(f"code of {cell.experiment}", written)
        if written.casefold() not in known:
            raise row.error(
                f"{quote(written)} is not a code of {cell.experiment}. "
                f"Its codes are {', '.join(known.values())} and {OTHER}"
            )
        return known[written.casefold()]

    def _coded(self, row: Row, cell: Cell) -> str:
        second = cell.experiment == SECOND_COMPLETION
        own = cell._replace(experiment="E5") if second else cell
        if own not in self._trials and own.experiment not in EXPERIMENTS:
            raise row.error(
                f"the reply to {quote(cell.id)} has no code, and its options are not known. "
                "Fill in 'Coding', or list the cell in a table of stimuli (--data)"
            )
        try:
            trial, reply = self._trial(row, own), text_of(row, *_REPLY)
            if trial.paired:
                return code_trial(trial.stimulus, reply)[second]
            return trial.read(reply, self._protocol).code
        except SteelyardError as error:
            raise row.error(f"cannot code this reply. {str(error).rstrip('.')}") from error

    def _trial(self, row: Row, cell: Cell) -> Trial:
        if cell not in self._trials:
            return trial_of(row, cell, self._keys)
        trials, order = self._trials[cell], text_of(row, "Factor 2").casefold()
        matching = [trial for trial in trials if trial.stimulus.factor.casefold() == order]
        if len(trials) > 1 and not matching:
            orders = " or ".join(trial.stimulus.factor for trial in trials)
            raise SteelyardError(f"Its 'Factor 2' must say which order was shown: {orders}.")
        return (matching or trials)[0]


def _spellings(codes: Sequence[str]) -> dict[str, str]:
    return {code.casefold(): code for code in codes if code != OTHER}


def _weight(row: Row, counted: bool) -> tuple[Measure, float]:
    if text := text_of(row, *_PROBABILITY):
        share = _number(text[:-1]) / 100 if text.endswith("%") else _number(text)
        if not 0 <= share <= 1:
            raise row.error(f"a probability is a number from 0 to 1, not {quote(text)}")
        named = text_of(row, "Measure").casefold()
        return cast(Measure, named if named in get_args(Measure)[1:] else "exact"), share
    if not counted:
        return "sampled", 1
    text = str(next((cell for name in _COUNT if (cell := row.get(name)) is not None), "")).strip()
    # 1,000 and 1.000 may each be a thousand or one.
    count = math.nan if re.search(r"[.,]\d{3}$", text) else _number(text)
    if not (0 <= count <= MAX_COUNT and count.is_integer()):
        raise row.error(
            f"a count is a whole number from 0 to {MAX_COUNT:,} in bare digits, not {quote(text)}"
        )
    return "sampled", count


def _number(text: str) -> float:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan


def _refuse_repeats(rows: Sequence[Row], records: Sequence[Coded]) -> None:
    first: dict[object, Row] = {}
    for row, record in zip(rows, records, strict=True):
        if (earlier := first.setdefault((*record[:2], record.participant), row)) is not row:
            raise row.error(
                f"duplicate count of {quote(record.code)} in {quote(record.cell.id)}; "
                f"the first is at {earlier.where}"
            )


def _repeated_trials(rows: Sequence[Row], records: Sequence[Coded]) -> list[Row]:
    first: dict[tuple[Cell, str], Row] = {}
    return [
        row
        for row, record in zip(rows, records, strict=True)
        if record.participant
        and record.measure == "sampled"
        and first.setdefault((record.cell, record.participant), row) is not row
    ]


def _check_probabilities(rows: Sequence[Row], records: Sequence[Coded]) -> None:
    measures: dict[str, Measure] = {}
    totals: dict[Cell, float] = defaultdict(float)
    last: dict[Cell, Row] = {}
    for row, record in zip(rows, records, strict=True):
        cell = record.cell
        if measures.setdefault(cell.experiment, record.measure) != record.measure:
            raise row.error(f"{cell.experiment} mixes replies and probabilities of different kinds")
        if record.measure != "sampled":
            totals[cell] += record.weight
            last[cell] = row
    for cell, total in totals.items():
        if abs(total - 1) > _ROUNDING:
            raise last[cell].error(
                f"the probabilities of {quote(cell.id)} add up to {total:.3g}, not 1. "
                f"Give a row for every code, {OTHER} included"
            )
