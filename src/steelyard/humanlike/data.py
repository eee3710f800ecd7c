"""Load stimuli, and people's replies to them: the official, open, starter or the user's own."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from pathlib import Path
from statistics import fmean
from typing import Self

from steelyard.core.errors import DownloadError, SteelyardError, choose, quote
from steelyard.core.files import is_folder, read_bytes
from steelyard.core.options import ProtocolName, split_names
from steelyard.core.rows import (
    Role,
    Sheet,
    TableRow,
    Unread,
    column_key,
    refuse_unread,
    unread_columns,
    unsent_text,
    without_totals,
)
from steelyard.core.table_formats import DataFrameLike, read_workbook
from steelyard.core.tables import MAX_MB, Table, TableSource, read_table, table_name
from steelyard.humanlike import starter
from steelyard.humanlike.coding.inputs import OTHER, Stimulus
from steelyard.humanlike.columns import CODE_COLUMNS, REPLY_COLUMNS
from steelyard.humanlike.experiments import ALIASES, EXPERIMENTS
from steelyard.humanlike.open_data import OPEN_DATA, STUDIES, load_studies
from steelyard.humanlike.options import HumanlikeOptions
from steelyard.humanlike.replies import ReplyReader, Tallies, Tally, read_replies
from steelyard.humanlike.scales import SCALE_COLUMN, Scale, scale_of
from steelyard.humanlike.trials import (
    HUMAN_DATA,
    ID_COLUMNS,
    MATERIALS,
    OFFICIAL_DATA,
    PROMPT_COLUMNS,
    SECOND_COMPLETION,
    SYSTEM_PROMPT,
    CellName,
    NameSpellings,
    OfficialFiles,
    Trial,
    line_breaks,
    text_of,
    trial_of,
)

DATASETS = {"humanlike": OFFICIAL_DATA, "humanlike-open": OPEN_DATA}
BUILT_IN = ("official", "open", "starter")
MAX_OPTIONS = 50

# In the other closed experiments, the order of the options is a factor with cells of its own.
_POOLED_ORDERS = ("E1", "E7", "E10")
_FIELDS = (
    *("stimulus", "Stimuli", "Stimuli 1", "Stimuli 2", "Field 1", "fragment", "prime"),
    *("prime_fragment", "prime_ending", "sentence", "passage", "question"),
)
"""The columns of text that the prompts or the coders of the ten experiments read."""
_SHEET = re.compile(r"(?:e|exp|experiment)?(\d{1,2})")
_AUTHOR = re.compile(r"(?:subj|subject|participant|respondent|worker|prolific)(?:p?id|no)?|p?id")
_ID_NAMES = ("QID", "Question", *ID_COLUMNS)
_SAMPLED_ROWS, _FITTING_SHARE = 500, 0.8


@dataclass(frozen=True)
class StimulusSet:
    """Trials, with people's replies to them where there are any."""

    name: str
    """One of `BUILT_IN`, or the user's path."""
    trials: Sequence[Trial] = ()
    people: Tallies | None = None
    credit: str | None = None
    notes: Sequence[str] = ()
    stated_scales: Mapping[CellName, str] = field(default_factory=dict)
    """The entries of the column that says which of a user's questions are rating scales."""

    def scales(self, protocol: ProtocolName) -> dict[CellName, Scale]:
        """Find the scale of each question of the user's own. Upstream's protocol knows none."""
        if protocol == "upstream" or self.name in BUILT_IN:
            return {}
        found, tallies = {}, self.people.cells if self.people else {}
        for trial in (trial for trial in self.trials if trial.answers):
            cell = trial.cell
            stated = self.stated_scales.get(cell) or tallies.get(cell, Tally()).scale
            try:
                found[cell] = scale_of(trial.answers, stated)
            except SteelyardError as error:
                raise SteelyardError(f"{quote(cell.id)} in {self.name}: {error}.") from error
        return found

    def select(self, experiments: Sequence[str] | None, limit: int | None) -> Self:
        """Keep the first `limit` items of each of these experiments, in all their conditions."""
        ranks: dict[str, dict[str, int]] = defaultdict(dict)
        kept, left_out = [], set()
        for trial in self.trials:
            seen = ranks[trial.cell.experiment]
            rank = seen.setdefault(trial.stimulus.item or trial.cell.number, len(seen))
            wanted = experiments is None or trial.cell.experiment in experiments
            if wanted and (limit is None or rank < limit):
                kept.append(trial)
            else:
                left_out.add(trial.cell)
        if self.people is None:
            return replace(self, trials=kept)
        cells = {
            cell: tally
            for cell, tally in self.people.cells.items()
            if cell not in left_out and (experiments is None or cell.experiment in experiments)
        }
        return replace(self, trials=kept, people=replace(self.people, cells=cells))

    def with_people(self, human: TableSource, reader: ReplyReader) -> Self:
        """Take the people of a table, or the official ones, in place of the set's own."""
        name = built_in(human)
        label = self.name if self.trials else name or source_name(human)
        if name is None:
            table = read_replies(human)
            if not any(text_of(row, *CODE_COLUMNS, *REPLY_COLUMNS) for row in table.rows):
                raise SteelyardError(f"Every reply in {source_name(human)} is empty.")
            people = reader.read(source_name(human), table)
            return replace(self, name=label, people=people, credit=None)
        if name == "starter":
            raise SteelyardError("No person has answered the starter stimuli. Leave out --human.")
        if name == self.name:
            return self
        if self.name in BUILT_IN or name == "open":
            raise SteelyardError(f"The {name} participants did not see the stimuli of {self.name}.")
        people = official_people(OfficialFiles(), reader.protocol)
        return replace(self, name=label, people=people, credit=OFFICIAL_DATA.credit)


def load_data(options: HumanlikeOptions) -> StimulusSet:
    """Load the trials that a run asks, with the people that it is scored against."""
    names = experiment_names(options.experiments)
    data = load_stimuli(options.data, names, options.protocol)
    if options.human is not None:
        data = data.with_people(options.human, ReplyReader(data.trials, options.protocol))
    present = list(dict.fromkeys(trial.cell.experiment for trial in data.trials))
    data = data.select(names and [choose("experiment", n, present) for n in names], options.limit)
    if not data.trials:
        raise SteelyardError(f"{data.name} holds no stimulus.")
    if data.people and data.people.cells.keys().isdisjoint(trial.cell for trial in data.trials):
        raise SteelyardError(
            f"{data.people.name} has no reply to any stimulus of {data.name}, such as "
            f"{data.trials[0].cell.id}. Both need the same Experiment and Question_ID."
        )
    data.scales(options.protocol)  # a wrong one is refused before any request
    return data


def load_stimuli(
    data: TableSource, experiments: Sequence[str] | None, protocol: ProtocolName
) -> StimulusSet:
    """Load stimuli with their own people, if any. Only these experiments' files are needed."""
    name, path = built_in(data), table_name(data)
    if name == "open":
        chosen = [choose("experiment", one, STUDIES) for one in experiments or STUDIES]
        return StimulusSet(name, *load_studies(chosen))
    if isinstance(data, DataFrameLike):
        return _user_stimuli(data, experiments)
    if name is None and not os.path.lexists(path):
        raise SteelyardError(
            f"There is no file {quote(os.fspath(data), 200)}. The data is official, open, starter, "
            "a table of stimuli, or a folder of the official files."
        )
    if name is None and not is_folder(path):
        return _user_stimuli(path, experiments)
    keys = [choose("experiment", one, EXPERIMENTS) for one in experiments or EXPERIMENTS]
    if name == "starter":
        stimuli = (one for key in EXPERIMENTS if key in keys for one in starter.stimuli(key))
        return StimulusSet(name, [trial for one in stimuli for trial in _starter_trials(one)])
    official = OfficialFiles(None if name else path)
    people = official_people(official, protocol)
    rows = _material_rows(official.path(MATERIALS))
    trials, notes = _official_trials(rows, official, keys)
    return StimulusSet(name or str(path), trials, people, OFFICIAL_DATA.credit, notes)


def built_in(data: TableSource | None) -> str | None:
    """Give the built-in data set that `data` names, if any. A file of that name is `./open`."""
    return data.casefold() if isinstance(data, str) and data.casefold() in BUILT_IN else None


def source_name(source: TableSource) -> str:
    """Name a table as the user gave it."""
    return str(table_name(source)) if isinstance(source, DataFrameLike) else os.fspath(source)


def experiment_names(experiments: Sequence[str] | None) -> list[str] | None:
    """Split names at commas, and turn the number or column of one of the ten into its key."""
    keys = {column_key(alias): key for alias, key in ALIASES.items()}
    return [keys.get(column_key(name), name) for name in split_names(experiments)] or None


def _starter_trials(stimulus: Stimulus) -> Iterator[Trial]:
    cell = CellName(stimulus.experiment, stimulus.id.rpartition("_")[0])
    yield Trial(cell, stimulus)
    if cell.experiment in _POOLED_ORDERS and (
        mirrored := EXPERIMENTS[cell.experiment].mirrored(stimulus)
    ):
        yield Trial(cell, replace(mirrored, factor=f"{stimulus.factor} swapped".strip()))


def _user_stimuli(source: TableSource, experiments: Sequence[str] | None) -> StimulusSet:
    """Read a lab's table: its own items for the ten experiments, or any closed question."""
    table = read_table(source, {ID_COLUMNS[0]: ID_COLUMNS[1:]})
    name, names, official = str(table_name(source)), NameSpellings(), OfficialFiles()
    # A stimulus may have "total" for its id, but it has a prompt or an experiment too.
    kept = without_totals(table.rows, ID_COLUMNS, table.notes, _has_stimulus)
    rows = [(names.cell_of(row), row) for row in kept]
    if column_key("User_prompt") in table.rows[0].cells:  # upstream's raw replies
        trials, notes = _official_trials(rows, official, experiments or list(EXPERIMENTS))
        return StimulusSet(name, trials, notes=[*table.notes, *notes])
    first: dict[CellName, TableRow] = {}
    for cell, row in rows:
        if (earlier := first.setdefault(cell, row)) is not row:
            raise row.error(f"duplicate id {quote(cell.id)}; the first is at {earlier.where}")
    trials = [_user_trial(cell, row, official, names) for cell, row in rows]
    _refuse_unread(kept, trials)
    stated = {cell: text_of(row, SCALE_COLUMN) for cell, row in rows}
    return StimulusSet(name, trials, notes=table.notes, stated_scales=stated)


def _has_stimulus(row: TableRow) -> bool:
    return any(map(str.isalpha, text_of(row, *PROMPT_COLUMNS, "Experiment")))


def _refuse_unread(rows: Sequence[TableRow], trials: Sequence[Trial]) -> None:
    read = [*ID_COLUMNS, "Experiment", "Item", "Condition", "Factor 1", "Factor 2", "Factor"]
    read += ["Options", "Codes", SCALE_COLUMN]
    read += _FIELDS if any(trial.design for trial in trials) else ()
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


def _user_trial(
    cell: CellName, row: TableRow, official: OfficialFiles, names: NameSpellings
) -> Trial:
    try:
        trial = trial_of(row, cell, official)
        item = names.spell("item", trial.stimulus.item)
        condition = names.spell("condition", trial.stimulus.condition)
        trial = replace(trial, stimulus=replace(trial.stimulus, item=item, condition=condition))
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


def _answers(row: TableRow) -> dict[str, str]:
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


def _listed(row: TableRow, name: str) -> list[str]:
    """Read a list from a column such as `Options`, or from `Option 1`, `Option 2` and so on."""
    if isinstance(value := row.get(f"{name}s"), list):
        return [text for entry in value if (text := str(entry).strip())]
    if joined := text_of(row, f"{name}s"):
        return list(filter(None, map(str.strip, joined.split("|"))))
    return list(takewhile(bool, (text_of(row, f"{name} {number}") for number in count(1))))


def official_people(official: OfficialFiles, protocol: ProtocolName) -> Tallies:
    """Tally the replies of HLB's participants."""
    table = _by_meaning(official.path(HUMAN_DATA))
    return ReplyReader((), protocol).read("the official human data", table, trusted=True)


def _by_meaning(path: Path) -> Table:
    """Read the official participants' rows, and give each column its usual name.

    Only an earlier revision's header is known, so a column's content counts before its name.
    """
    marks = (*ID_COLUMNS[1:], *CODE_COLUMNS, *REPLY_COLUMNS, "Experiment", "Item", "Condition")
    table = read_table(path, {ID_COLUMNS[0]: marks})
    rows, keys = table.rows, list(table.rows[0].cells)
    sample = rows[:: len(rows) // _SAMPLED_ROWS + 1]

    def holding(
        name: str, others: Sequence[str], fits: Callable[[TableRow, str], object]
    ) -> str | None:
        """Find a column in which most entries fit, or else one with one of the names."""
        shares = {k: fmean(bool(fits(row, text_of(row, k))) for row in sample) for k in keys if k}
        named = [key for key in map(column_key, (name, *others)) if key in keys]
        fitting = [key for key in (*named, *shares) if shares[key] >= _FITTING_SHARE]
        return next(iter(fitting or named), None)

    def experiment_of(row: TableRow) -> str:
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
        TableRow(
            row.where, {**row.cells, **{new: row.cells.get(old) for new, old in moves.items()}}
        )
        for row in rows
    ]
    return Table(renamed, table.notes)


def _is_code(experiment: str, text: str) -> bool:
    design = EXPERIMENTS.get("E5" if experiment == SECOND_COMPLETION else experiment)
    return design is not None and text.casefold() in map(str.casefold, (*design.codes, OTHER))


def _official_trials(
    rows: Iterable[tuple[CellName, TableRow]], official: OfficialFiles, experiments: Sequence[str]
) -> tuple[list[Trial], list[str]]:
    """Make a trial for each cell, and a note on the cells whose replies could not be coded."""
    system = _system_message(official.path(SYSTEM_PROMPT))
    prompts: dict[CellName, str] = {}
    trials, problems = [], {}
    for cell, row in rows:
        if cell.experiment == SECOND_COMPLETION or cell.experiment not in experiments:
            continue
        prompt = text_of(row, *PROMPT_COLUMNS)
        if cell in prompts:
            if prompts[cell] != prompt:
                raise row.error(f"duplicate id {quote(cell.id)}, with another prompt")
            continue
        prompts[cell] = prompt
        try:
            trial = replace(
                trial_of(row, cell, official), prompt=line_breaks(prompt), system=system
            )
            if not prompt:
                raise SteelyardError(f"{quote(cell.id)} has no prompt.")
            if cell.experiment == "E5":
                stimulus = replace(trial.stimulus, fields=official.fragments(cell))
                trial = replace(trial, stimulus=stimulus, paired=True)
            trial.check()
            trials.append(trial)
        except DownloadError:
            raise
        except SteelyardError as error:
            problems[cell] = f"{row.where}: {error}"
    usable = {trial.cell.experiment for trial in trials}
    for cell, problem in problems.items():
        if cell.experiment not in usable:
            raise SteelyardError(
                f"No stimulus of {cell.experiment} can be used. {problem} "
                "To run the others, name them with --experiments."
            )
    first = list(problems.values())[:1]
    return trials, [f"{len(problems):,} stimuli cannot be used. The first: {one}" for one in first]


def _system_message(path: Path) -> str:
    rows = read_table(path, {"SystemPrompt": ()}).rows
    if text := next(filter(None, (text_of(row, "SystemPrompt") for row in rows)), None):
        return line_breaks(text)
    raise SteelyardError(f"The column 'SystemPrompt' of {path} is empty.")


def _material_rows(path: Path) -> Iterator[tuple[CellName, TableRow]]:
    sheets, names = read_workbook(read_bytes(path, limit_mb=MAX_MB), path), NameSpellings()
    prompts = set(map(column_key, PROMPT_COLUMNS))
    for experiment, sheet in _by_experiment(sheets, path).items():
        lines = iter(sheet.lines)
        keyed = (list(map(column_key, cells)) for _, cells in lines)
        header = next((keys for keys in keyed if "id" in keys and prompts & set(keys)), None)
        if header is None:
            raise SteelyardError(f"{sheet.where} needs the columns ID and Prompt0.")
        for number, cells in lines:
            row = TableRow(sheet.place(number), dict(zip(header, cells, strict=False)))
            yield names.cell_of(row, experiment), row


def _by_experiment(sheets: Sequence[Sheet], path: Path) -> dict[str, Sheet]:
    """Tell each sheet's experiment by its name, or by its position if there are ten."""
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
