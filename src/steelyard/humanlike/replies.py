"""Tables of replies: reading one into tallies of codes, and writing a run's replies.csv."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import NamedTuple

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import too_new, write_atomically
from steelyard.core.options import ProtocolName
from steelyard.core.progress import note
from steelyard.core.rows import TableRow, left_out, names_total, without_totals
from steelyard.core.tables import Table, TableSource, read_table, table_name, to_csv
from steelyard.humanlike.coding import code_trial
from steelyard.humanlike.coding.datives import match_code
from steelyard.humanlike.coding.inputs import OTHER
from steelyard.humanlike.columns import (
    CODE_COLUMNS,
    CONDITION_COLUMNS,
    FORMAT_COLUMN,
    PARTICIPANT_COLUMNS,
    REPLY_COLUMNS,
    ROUNDING,
    first_column,
    row_weights,
    weight_columns,
    without_subtotals,
)
from steelyard.humanlike.experiments import EXPERIMENTS
from steelyard.humanlike.results import MeasureKind
from steelyard.humanlike.scales import SCALE_COLUMN, Scale, scale_text
from steelyard.humanlike.trials import (
    ID_COLUMNS,
    SECOND_COMPLETION,
    CellName,
    NameSpellings,
    OfficialFiles,
    Trial,
    text_of,
    trial_of,
)
from steelyard.models.generation import Response

FORMAT = 1
"""The version of the table that a run writes."""
MATCH_CODES = ("1", "0")
"""Upstream's codes for a trial of E5: its two completions have the same structure, or do not."""

_UNCODED = ("", "na", "n/a", "nan", "#n/a")
_HEADER = (
    *("Experiment", "Question_ID", "Item", "Condition", "Factor 2", "Shown", "Response", "Coding"),
    *("Probability", "Measure", "Model", "Data", FORMAT_COLUMN),
)


class Observation(NamedTuple):
    """One coded reply, a count of equal replies, or the probability of a code."""

    cell: CellName
    code: str
    weight: float = 1
    participant: str = ""
    """An id that only groups rows, and is never written out."""
    item: str = ""
    condition: str = ""
    measure: MeasureKind = "sampled"
    reply: str = ""
    trial: Trial | None = None
    """The trial that the reply answers. Only a run knows this and the reply."""
    scale: str = ""
    """What the row says of its question's rating scale."""
    response: Response | None = None


@dataclass
class Tally:
    """How often each code was given in one cell."""

    counts: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    item: str = ""
    condition: str = ""
    scale: str = ""


@dataclass
class Tallies:
    """How often one side, a model or people, gave each code in each cell."""

    name: str
    """The file, the data set or the model, for messages."""
    cells: dict[CellName, Tally] = field(default_factory=dict)
    measures: dict[str, MeasureKind] = field(default_factory=dict)
    """How each experiment was measured."""
    by_participant: dict[str, list[tuple[int, CellName, str]]] = field(
        default_factory=dict, repr=False
    )
    """By experiment, each reply's participant, cell and code, if all replies name their author."""
    respondents: dict[str, int] = field(default_factory=dict)
    """The people per cell, for an experiment that published only rates among valid replies."""
    uncodable: dict[CellName, SteelyardError] = field(default_factory=dict)
    """Cells with replies but no stimulus to code them by. To score one is an error."""
    notes: list[str] = field(default_factory=list)


def tally(name: str, records: Iterable[Observation]) -> Tallies:
    """Count the codes in each cell."""
    found = Tallies(name)
    named: dict[str, list[tuple[str, CellName, str]]] = defaultdict(list)
    anonymous = set()
    for record in records:
        cell = record.cell
        if not record.weight:
            continue
        counted = found.cells.get(cell) or found.cells.setdefault(cell, Tally())
        counted.counts[record.code] += record.weight
        counted.item = counted.item or record.item
        counted.condition = counted.condition or record.condition
        counted.scale = counted.scale or record.scale
        found.measures[cell.experiment] = record.measure
        if record.participant and record.weight == 1:
            named[cell.experiment].append((record.participant, cell, record.code))
        else:
            anonymous.add(cell.experiment)
    for experiment in named.keys() - anonymous:
        people = sorted({participant for participant, _, _ in named[experiment]})
        numbers = {participant: number for number, participant in enumerate(people)}
        found.by_participant[experiment] = [
            (numbers[who], cell, code) for who, cell, code in named[experiment]
        ]
    return found


def merge_priming(
    records: Sequence[Observation], name: str, protocol: ProtocolName
) -> tuple[list[Observation], int]:
    """Merge the two rows of each E5 trial, `n_E5` and `n_E51`, and count those left unpaired.

    Upstream codes a trial by whether its two completions match. Two rows belong together if they
    are one participant's, or else if they have the same position in their cells.
    """
    if all(record.cell.experiment != SECOND_COMPLETION for record in records):
        return list(records), 0
    merged, unpaired = [], 0
    groups: dict[tuple[str, str], tuple[list[Observation], list[Observation]]] = defaultdict(
        lambda: ([], [])
    )
    for record in records:
        if record.cell.experiment not in ("E5", SECOND_COMPLETION):
            merged.append(record)
            continue
        if record.weight != 1 or record.code in MATCH_CODES:
            raise SteelyardError(
                f"{name} has rows for E51, so E5 and E51 need one row for each completion, coded "
                f"PO, DO or Other. {record.cell.id} is already counted or merged."
            )
        group = groups[record.cell.number, record.participant]
        group[record.cell.experiment == SECOND_COMPLETION].append(record)
    for firsts, seconds in groups.values():
        if firsts and seconds and len(firsts) != len(seconds) and not firsts[0].participant:
            raise SteelyardError(
                f"{name} has {len(firsts):,} rows for {firsts[0].cell.id} but {len(seconds):,} for "
                f"{seconds[0].cell.id}, so the two completions of a trial cannot be paired."
            )
        unpaired += abs(len(firsts) - len(seconds))
        for first, second in zip(firsts, seconds, strict=False):
            # Upstream takes two refusals for a match.
            invalid = protocol == "corrected" and OTHER in (first.code, second.code)
            merged.append(
                first._replace(code=OTHER if invalid else match_code(first.code, second.code))
            )
    return merged, unpaired


def write_replies(
    path: Path,
    replies: Sequence[Observation],
    model: str,
    data: str,
    scales: Mapping[CellName, Scale],
) -> None:
    """Write a run's replies. An earlier table may hold someone's corrections, so it is kept."""
    rows = (
        (
            *(one.cell.experiment, one.cell.id, trial.stimulus.item, trial.stimulus.condition),
            *(trial.stimulus.factor, trial.shown, one.reply.replace("\0", ""), one.code),
            *(None if one.measure == "sampled" else one.weight, one.measure, model, data, FORMAT),
            *([scale_text(scales.get(one.cell, ()))] if scales else []),
        )
        for one in replies
        if (trial := one.trial)
    )
    header = (*_HEADER, SCALE_COLUMN) if scales else _HEADER
    # Excel needs the byte order mark.
    content = to_csv([header, *rows]).encode("utf-8-sig", errors="backslashreplace")
    set_aside(path, unless=content)
    write_atomically(path, content)


def set_aside(path: Path, unless: bytes | None = None) -> None:
    """Give an earlier table of replies a numbered name, `unless` it has this content."""
    try:
        if path.is_file() and path.read_bytes() != unless:
            names = (path.with_stem(f"{path.stem}.{number}") for number in count(1))
            kept = path.rename(next(name for name in names if not name.exists()))
            note(f"Kept the earlier {path.name} as {kept}")
    except OSError as error:
        raise SteelyardError(f"Cannot replace {path}: {error.strerror}.") from error


def read_replies(source: TableSource) -> Table:
    """Read the rows of a table of replies, codes, counts or probabilities."""
    answers = (*CODE_COLUMNS[1:], *REPLY_COLUMNS)
    table = read_table(source, {ID_COLUMNS[0]: ID_COLUMNS[1:], CODE_COLUMNS[0]: answers})
    written = text_of(table.rows[0], FORMAT_COLUMN)
    if written not in ("", str(FORMAT)):
        raise too_new(table_name(source), "reply", quote(written), FORMAT)
    return table


class ReplyReader:
    """Reads a model's table and people's, so that both agree on how names are spelled.

    A reply without a code is coded here: against `trials`, or else against the stimulus in its row.
    """

    def __init__(self, trials: Sequence[Trial], protocol: ProtocolName) -> None:
        self._names, self.protocol, self._official = NameSpellings(), protocol, OfficialFiles()
        self._trials: dict[CellName, list[Trial]] = defaultdict(list)
        self._uncodable: dict[CellName, SteelyardError] = {}
        self._codes = {key: _spellings(design.codes) for key, design in EXPERIMENTS.items()}
        self._codes["E5"] |= _spellings(MATCH_CODES)
        self._codes[SECOND_COMPLETION] = self._codes["E5"]
        for trial in trials:
            self._trials[self._names.spell_cell(trial.cell)].append(trial)
            self._codes.setdefault(trial.cell.experiment, {}).update(_spellings(trial.codes))

    def know(self, tallies: Tallies) -> None:
        """Spell the cells of later tables as these tallies spell them."""
        for cell in tallies.cells:
            self._names.spell_cell(cell)

    def read(
        self, name: str, table: Table, *, recode: bool = False, trusted: bool = False
    ) -> Tallies:
        """Tally a table. In a `trusted` one, the benchmark's own, every row counts as one reply."""
        has_replies = bool(first_column(table.rows, REPLY_COLUMNS))
        if recode and not has_replies:
            raise SteelyardError(f"{name} has no column 'Response', so it cannot be coded again.")
        self._uncodable, notes = {}, list(table.notes)
        keys = (*ID_COLUMNS, *PARTICIPANT_COLUMNS, "Experiment")
        listed = {
            cell.number.casefold() for cell in self._trials if names_total(cell.number, last=True)
        }
        rows = without_totals(
            table.rows, keys, notes, lambda row: text_of(row, *ID_COLUMNS).casefold() in listed
        )
        cells = list(map(self._names.cell_of, rows))
        counts, shares = (None, None) if trusted else weight_columns(rows, cells)
        if column := counts or shares:
            rows, cells = without_subtotals(rows, cells, column, self._is_code, notes)
        weights = row_weights(rows, cells, counts, shares)
        records = [
            self._record(row, cell, *weight, has_replies, recode)
            for row, cell, weight in zip(rows, cells, weights, strict=True)
        ]
        if counts and not has_replies:
            _refuse_repeats(rows, records)
        _check_probabilities(rows, records)
        if not trusted:
            _refuse_mixed_cells(rows, records)
        if not (trusted or counts or shares) and self.protocol == "corrected":
            records = _once_each(rows, records, notes)
        records, unpaired = merge_priming(records, name, self.protocol)
        found = tally(name, records)
        if not found.cells:
            raise SteelyardError(f"{name} holds no reply that can be counted.")
        found.uncodable = self._uncodable
        found.notes += notes
        if unpaired:
            found.notes.append(
                f"Left out {unpaired:,} rows of E5 in {name} that lack the trial's other row."
            )
        return found

    def _record(
        self,
        row: TableRow,
        cell: CellName,
        measure: MeasureKind,
        weight: float,
        has_replies: bool,
        recode: bool,
    ) -> Observation:
        written = text_of(row, *CODE_COLUMNS)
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
        return Observation(
            cell,
            code,
            weight,
            participant=text_of(row, *PARTICIPANT_COLUMNS),
            item=self._names.spell("item", text_of(row, "Item")),
            condition=self._names.spell("condition", text_of(row, *CONDITION_COLUMNS)),
            measure=measure,
            scale=text_of(row, SCALE_COLUMN),
        )

    def _is_code(self, cell: CellName, written: str) -> bool:
        return written.casefold() in self._codes.get(cell.experiment, ())

    def _spelled(self, row: TableRow, cell: CellName, written: str) -> str:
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

    def _coded(self, row: TableRow, cell: CellName) -> str:
        if isinstance(several := row.get("Response") or row.get("Reply"), list | dict):
            raise row.error(f"a row holds one reply, as text, not {quote(several)}")
        second = cell.experiment == SECOND_COMPLETION
        asked = cell._replace(experiment="E5") if second else cell
        if asked not in self._trials and asked.experiment not in EXPERIMENTS:
            raise row.error(
                f"the reply to {quote(cell.id)} has no code, and its options are not known. "
                "Fill in 'Coding', or list the cell in a table of stimuli (--data)"
            )
        try:
            trial, reply = self._trial(row, asked), text_of(row, *REPLY_COLUMNS)
            if trial.paired:
                return code_trial(trial.stimulus, reply)[second]
            return trial.read(reply, self.protocol).code
        except SteelyardError as error:
            raise row.error(f"cannot code this reply. {str(error).rstrip('.')}") from error

    def _trial(self, row: TableRow, cell: CellName) -> Trial:
        if cell not in self._trials:
            return trial_of(row, cell, self._official)
        trials, order = self._trials[cell], text_of(row, "Factor 2").casefold()
        matching = [trial for trial in trials if trial.stimulus.factor.casefold() == order]
        if len(trials) > 1 and not matching:
            orders = " or ".join(trial.stimulus.factor for trial in trials)
            raise SteelyardError(f"Its 'Factor 2' must say which order was shown: {orders}.")
        return (matching or trials)[0]


def _spellings(codes: Sequence[str]) -> dict[str, str]:
    return {code.casefold(): code for code in codes if code != OTHER}


def _refuse_repeats(rows: Sequence[TableRow], records: Sequence[Observation]) -> None:
    first: dict[object, TableRow] = {}
    for row, record in zip(rows, records, strict=True):
        if (earlier := first.setdefault((*record[:2], record.participant), row)) is not row:
            raise row.error(
                f"duplicate count of {quote(record.code)} in {quote(record.cell.id)}; "
                f"the first is at {earlier.where}"
            )


def _refuse_mixed_cells(rows: Sequence[TableRow], records: Sequence[Observation]) -> None:
    """Refuse an id that spans two items or conditions, since it would pool them."""
    first: dict[tuple[CellName, str], str] = {}
    for row, record in zip(rows, records, strict=True):
        named = {"items": record.item, "conditions": record.condition, "scales": record.scale}
        for kind, name in named.items():
            if name and (earlier := first.setdefault((record.cell, kind), name)) != name:
                raise row.error(
                    f"{quote(record.cell.id)} has the {kind} {quote(earlier)} and {quote(name)}. "
                    "Give each item in each condition a Question_ID of its own"
                )


def _once_each(
    rows: Sequence[TableRow], records: Sequence[Observation], notes: list[str]
) -> list[Observation]:
    """Count a participant once in a cell, unless the study asked most of them several times."""
    first: dict[tuple[CellName, str], int] = {}
    repeats = {
        at: earlier
        for at, record in enumerate(records)
        if record.participant
        and (earlier := first.setdefault((record.cell, record.participant), at)) != at
    }
    asked = Counter(cell.experiment for cell, _ in first)
    again = Counter(records[at].cell.experiment for at in set(repeats.values()))
    differ = {
        records[a].cell.experiment for a, b in repeats.items() if rows[a].cells != rows[b].cells
    }
    by_design = {name for name in differ if 2 * again[name] > asked[name]}
    extra = {at for at in repeats if records[at].cell.experiment not in by_design}
    for at in sorted(extra):
        if records[at].code != records[repeats[at]].code:
            raise rows[at].error(
                f"this participant answers {quote(records[at].cell.id)} otherwise at "
                f"{rows[repeats[at]].where}. Delete one of the two rows"
            )
    notes += left_out([rows[at] for at in sorted(extra)], "with a participant's duplicate reply")
    return [record for at, record in enumerate(records) if at not in extra]


def _check_probabilities(rows: Sequence[TableRow], records: Sequence[Observation]) -> None:
    measures: dict[str, MeasureKind] = {}
    totals: dict[CellName, float] = defaultdict(float)
    last: dict[CellName, TableRow] = {}
    for row, record in zip(rows, records, strict=True):
        cell = record.cell
        if measures.setdefault(cell.experiment, record.measure) != record.measure:
            raise row.error(f"{cell.experiment} mixes replies and probabilities of different kinds")
        if record.measure != "sampled":
            totals[cell] += record.weight
            last[cell] = row
    for cell, total in totals.items():
        if abs(total - 1) > ROUNDING:
            raise last[cell].error(
                f"the probabilities of {quote(cell.id)} add up to {total:.3g}, not 1. "
                f"Give a row for every code, {OTHER} included"
            )
