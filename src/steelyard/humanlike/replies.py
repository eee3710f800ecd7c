"""Reads one side's table, of replies, codes, counts or probabilities, into tallies."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar, cast, get_args

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath, too_new
from steelyard.core.result import ProtocolName
from steelyard.core.rows import (
    Role,
    Row,
    Unread,
    column_key,
    left_out,
    names_total,
    refuse_unread,
    unread_columns,
    vocabulary,
    without_totals,
)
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

CODE_COLUMNS = ("Coding", "Code")
REPLY_COLUMNS = ("Response", "Reply")
PARTICIPANT_COLUMNS = (
    *("Subject ID", "Participant", "Participant ID"),
    *("SubjID", "Respondent", "Respondent ID", "Worker ID", "Prolific PID"),
)
_CONDITION = ("Factor 1", "Condition")
_COUNT = ("count", "counts")
_PROBABILITY = ("Probability", "Proportion", "Rate")
# Beside single replies these mean other things, such as a trial's number or a word's frequency.
_LIKELY_COUNT = ("n", "frequency", "freq", "total", "tally", "votes")
_LIKELY_PROBABILITY = ("prob", "probs", "p", "prop", "share", "percent", "percentage", "pct")
_READ = (
    *(*ID_COLUMNS, *CODE_COLUMNS, *REPLY_COLUMNS, *PARTICIPANT_COLUMNS, *_CONDITION),
    *("Experiment", "Item", "Factor 2", "Stimuli 1", "Stimuli 2", "Measure", "Steelyard format"),
)
_WEIGHTS = {*_COUNT, *_LIKELY_COUNT, *_LIKELY_PROBABILITY} | vocabulary(
    "probability proportion responses respondents participants people occurrences"
)
_PEOPLE = vocabulary("subject subj person rater annotator worker user pid")
_SOURCES = {
    name + ending
    for name in ("model", "llm", "checkpoint", "engine", "experiment", "exp", "study", "task")
    for ending in ("", "name", "id", "version")
} - {"taskid"}  # on a crowd platform, each reply has its own
_CODINGS = vocabulary("code codes coded coding label category annotation")
_UNCODED = ("", "na", "n/a", "nan", "#n/a")
_FRACTION = re.compile(r"0?[.,]\d+|[\d.,]+ ?%")
_ROUNDING = 0.02

T = TypeVar("T")


def read_rows(path: StrPath) -> Table:
    answers = (*CODE_COLUMNS[1:], *REPLY_COLUMNS)
    table = read_table(path, {ID_COLUMNS[0]: ID_COLUMNS[1:], CODE_COLUMNS[0]: answers})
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

    def read(
        self, name: str, table: Table, *, recode: bool = False, whole: bool = False
    ) -> Tallies:
        """A table that is taken `whole` is the benchmark's own, in which every row counts."""
        has_replies = bool(_first_column(table.rows, REPLY_COLUMNS))
        if recode and not has_replies:
            raise SteelyardError(f"{name} has no column 'Response', so it cannot be coded again.")
        self._uncodable, notes = {}, list(table.notes)
        keys = (*ID_COLUMNS, *PARTICIPANT_COLUMNS, "Experiment")
        listed = {
            cell.number.casefold() for cell in self._trials if names_total(cell[1], last=True)
        }
        rows = without_totals(
            table.rows, keys, notes, lambda row: text_of(row, *ID_COLUMNS).casefold() in listed
        )
        cells = list(map(self._names.cell, rows))
        counts, shares = (None, None) if whole else _weight_columns(rows, cells)
        rows, cells = self._without_subtotals(rows, cells, counts or shares, notes)
        weights = _counts(rows, cells, counts, shares) if counts else _shares(rows, cells, shares)
        records = [
            self._record(row, cell, *weight, has_replies, recode)
            for row, cell, weight in zip(rows, cells, weights, strict=True)
        ]
        if counts and not has_replies:
            _refuse_repeats(rows, records)
        _check_probabilities(rows, records)
        if not whole:
            _refuse_mixed_cells(rows, records)
        if not (whole or counts or shares) and self._protocol == "corrected":
            records = _once_each(rows, records, notes)
        records, unpaired = priming.merge(records, name, self._protocol)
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

    def _without_subtotals(
        self, rows: list[Row], cells: list[Cell], column: str | None, notes: list[str]
    ) -> tuple[list[Row], list[Cell]]:
        """Without a row `Total` in each cell, which holds the sum of the cell's other rows."""
        if column is None:
            return rows, cells
        named = [
            names_total(answer, last=True) and not self._is_code(cell, answer)
            for cell, answer in zip(cells, map(_answer, rows), strict=True)
        ]
        weights = [_number(text_of(row, column).removesuffix("%")) for row in rows]
        totals = [at for at, is_total in enumerate(named) if is_total]
        others = _by_cell(cells, (0 if n else w for n, w in zip(named, weights, strict=True)))
        wrong = [
            rows[at]
            for at in totals
            if not math.isclose(weights[at], sum(others[cells[at]]), rel_tol=_ROUNDING)
        ]
        for row in wrong:
            if names_total(text_of(row, *CODE_COLUMNS)):
                raise row.error(
                    f"{quote(_answer(row))} is not the sum of its cell's other rows. Delete the "
                    "row, or if it is a code, list it in a table of stimuli (--data)"
                )
        # Beside a single other answer, an "All" of the same size is no evidence of a sum.
        is_sure = any(names_total(_answer(rows[at])) or len(others[cells[at]]) > 2 for at in totals)
        if wrong or not is_sure:  # they are answers, such as "All" or "Average"
            return rows, cells
        notes += left_out([rows[at] for at in totals], "with totals")
        kept = [at for at, is_total in enumerate(named) if not is_total]
        return [rows[at] for at in kept], [cells[at] for at in kept]

    def _record(
        self, row: Row, cell: Cell, measure: Measure, weight: float, has_replies: bool, recode: bool
    ) -> Coded:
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
        return Coded(
            cell,
            code,
            weight,
            participant=text_of(row, *PARTICIPANT_COLUMNS),
            item=self._names.spell("item", text_of(row, "Item")),
            condition=self._names.spell("condition", text_of(row, *_CONDITION)),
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


def _answer(row: Row) -> str:
    return text_of(row, *REPLY_COLUMNS, *CODE_COLUMNS).casefold()


def _first_column(rows: Sequence[Row], names: Iterable[str]) -> str | None:
    present = {key for row in rows for key in row.cells}
    return next((name for name in names if column_key(name) in present), None)


def _by_cell(cells: Iterable[Hashable], values: Iterable[T]) -> dict[Hashable, list[T]]:
    found = defaultdict(list)
    for cell, value in zip(cells, values, strict=True):
        found[cell].append(value)
    return found


def _varies_within(cells: Iterable[Hashable], values: Iterable[str]) -> bool:
    return any(len(set(some) - {""}) > 1 for some in _by_cell(cells, values).values())


def _weight_columns(rows: Sequence[Row], cells: Sequence[Cell]) -> tuple[str | None, str | None]:
    """The columns of counts and of probabilities. With neither, each row is one reply.

    A column that would change the tallies if we understood it stops the reading.
    """
    counts, shares = (_first_column(rows, names) for names in (_COUNT, _PROBABILITY))
    if text_of(rows[0], "Steelyard format"):
        return counts, shares
    unread = unread_columns(rows, (*_READ, *filter(None, (counts, shares))), _SOURCES)
    answers = list(map(_answer, rows))
    people = [text_of(row, *PARTICIPANT_COLUMNS) for row in rows]
    # Either a row is someone's one reply, or it stands for all who gave that answer.
    is_trials = all(people) and not _varies_within(zip(cells, people, strict=True), answers)
    is_summary = not is_trials and _lists_answers_once(rows, cells, answers)
    numbers = [c for c in unread if _holds_weights(c, cells) and c.noun not in _PEOPLE]
    if is_summary:
        counts = counts or _first_named(numbers, _LIKELY_COUNT)
        shares = shares or _first_named(numbers, _LIKELY_PROBABILITY)
        blank = _first_column(rows, (*_PROBABILITY, *_LIKELY_COUNT, *_LIKELY_PROBABILITY))
        is_filled = counts or (shares and text_of(rows[0], shares))
        if blank and not is_filled and not _first_column(rows, REPLY_COLUMNS):
            rows[0].require(rows[0].spelled(blank))  # or its codes would count alike
    # The same count in every row of a cell may be the cell's size.
    is_weighed = shares or (counts and _varies_within(cells, (text_of(r, counts) for r in rows)))
    taken = {column_key(name) for name in (counts, shares) if name}

    def holds_weights(column: Unread) -> bool:
        if column_key(column.name) in taken or not _is_numeric(column):
            return False
        if column.noun in ("weight", "weights"):
            return column.varies
        is_named = not _WEIGHTS.isdisjoint(column.words) and not is_trials
        if len(set(cells)) == len(cells):  # such as the share of Yes alone
            return not is_weighed and is_summary and all(map(_FRACTION.fullmatch, column.texts))
        # A number that is the same throughout each cell would change no proportion.
        differs = _varies_within(cells, column.texts)
        return not is_weighed and differs and (is_named or (is_summary and column in numbers))

    def holds_codes(column: Unread) -> bool:
        coded = any(text_of(row, *CODE_COLUMNS) for row in rows)
        return column.noun in _CODINGS and not coded and _varies_within(cells, column.texts)

    refuse_unread(
        rows,
        unread,
        Role("counts or probabilities", "Name it count or Probability", holds_weights),
        Role("the codes of the replies", "Name it Coding", holds_codes),
        Role(
            "more replies",
            "Give each reply a row of its own",
            lambda column: re.fullmatch(r"(?:response|reply)\d+", column_key(column.name)),
        ),
        Role(
            "several models or experiments",
            "Score one at a time, or name the column Experiment",
            lambda c: column_key(c.name) in _SOURCES and _varies_within(cells, c.texts),
        ),
    )
    return counts, shares


def _lists_answers_once(rows: Sequence[Row], cells: Sequence[Cell], answers: Sequence[str]) -> bool:
    """Whether no answer comes twice in a cell, or twice in a cell's group such as a country."""
    if len(set(zip(cells, answers, strict=True))) == len(cells):
        return True
    groups = ([str(row.cells.get(key)) for row in rows] for key in rows[0].cells)
    return any(
        len(set(zip(cells, group, strict=True))) <= len(cells) / 2
        and len(set(zip(cells, answers, group, strict=True))) == len(cells)
        for group in groups
    )


def _is_numeric(column: Unread) -> bool:
    """Mostly so, since one `n/a` among counts is no reason to pass over them all."""
    texts = list(filter(None, column.texts))
    return 2 * sum(bool(re.fullmatch(r"[\d.,eE+ %-]+", text)) for text in texts) >= len(texts)


def _holds_weights(column: Unread, cells: Sequence[Cell]) -> bool:
    """Whether it holds numbers that do not just number the rows, of the table or of each cell."""

    def counts_up(texts: Sequence[str]) -> bool:
        return any(texts == [str(start + n) for n in range(len(texts))] for start in (0, 1))

    groups = [column.texts], _by_cell(cells, column.texts).values()
    return _is_numeric(column) and not any(
        all(map(counts_up, group)) and max(map(len, group)) > 2 for group in groups
    )


def _first_named(columns: Sequence[Unread], names: Sequence[str]) -> str | None:
    spelled = {column_key(column.name): column.name for column in columns}
    return next((spelled[name] for name in names if name in spelled), None)


def _counts(
    rows: Sequence[Row], cells: Sequence[Cell], column: str, shares: str | None
) -> list[tuple[Measure, float]]:
    """Where there are `shares` too, both must tell the same."""
    if shares and not _varies_within(cells, (text_of(row, column) for row in rows)):
        return _shares(rows, cells, shares)  # the count is then the size of the cell
    counts = [_count(row, column) for row in rows]
    if shares and any(row.get(shares) is not None for row in rows):
        stated = [share for _, share in _shares(rows, cells, shares)]
        sizes, wholes = (
            {cell: sum(some) or 1 for cell, some in _by_cell(cells, numbers).items()}
            for numbers in (counts, stated)
        )
        for row, cell, count, share in zip(rows, cells, counts, stated, strict=True):
            if abs(count / sizes[cell] - share / wholes[cell]) > _ROUNDING:
                raise row.error(
                    f"{row.spelled(column)!r} and {row.spelled(shares)!r} give different shares "
                    f"of {quote(cell.id)}. Delete one of the two columns"
                )
    return [("sampled", count) for count in counts]


def _count(row: Row, column: str) -> float:
    text = "" if (cell := row.get(column)) is None else str(cell).strip()
    # 1,000 and 1.000 may each be a thousand or one.
    count = math.nan if re.search(r"[.,]\d{3}$", text) else _number(text)
    if not (0 <= count <= MAX_COUNT and count.is_integer()):
        raise row.error(
            f"a count is a whole number from 0 to {MAX_COUNT:,} in bare digits, not {quote(text)} "
            f"as in {row.spelled(column)!r}"
        )
    return count


def _shares(
    rows: Sequence[Row], cells: Sequence[Cell], column: str | None
) -> list[tuple[Measure, float]]:
    """A row without a probability is one reply."""
    texts = [text_of(row, column) if column else "" for row in rows]
    # Whether a cell's numbers are fractions or percentages shows in what they add up to.
    limits = {
        cell: min((math.inf, 0, 1), key=lambda above: abs(sum(_share(t, above) for t in some) - 1))
        for cell, some in _by_cell(cells, texts).items()
    }
    found: list[tuple[Measure, float]] = []
    for row, cell, text in zip(rows, cells, texts, strict=True):
        if not 0 <= (share := _share(text, limits[cell])) <= 1:
            raise row.error(f"a probability is from 0 to 1, or from 0% to 100%, not {quote(text)}")
        named = text_of(row, "Measure").casefold()
        measure = cast(Measure, named if named in get_args(Measure)[1:] else "exact")
        found.append((measure, share) if text else ("sampled", 1))
    return found


def _share(text: str, above: float) -> float:
    """A bare number is a percentage if it is `above` this limit."""
    number = _number(text.removesuffix("%") or "0")
    return number / 100 if text.endswith("%") or number > above else number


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


def _refuse_mixed_cells(rows: Sequence[Row], records: Sequence[Coded]) -> None:
    """An id that spans two items or conditions is not a cell's, and would pool them."""
    first: dict[tuple[Cell, str], str] = {}
    for row, record in zip(rows, records, strict=True):
        for kind, name in (("items", record.item), ("conditions", record.condition)):
            if name and (earlier := first.setdefault((record.cell, kind), name)) != name:
                raise row.error(
                    f"{quote(record.cell.id)} has the {kind} {quote(earlier)} and {quote(name)}. "
                    "Give each item in each condition a Question_ID of its own"
                )


def _once_each(rows: Sequence[Row], records: Sequence[Coded], notes: list[str]) -> list[Coded]:
    """A participant counts once in a cell, unless the study asked everyone several times."""
    first: dict[tuple[Cell, str], int] = {}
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
