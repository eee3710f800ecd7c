"""Cells and trials, how a row of a table becomes one, and the official files that complete it.

A cell is an item in one condition, the unit that is scored. A trial is one prompt of a cell.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self
from unicodedata import normalize

from steelyard.core.downloads import Dataset, HubFile, fetch
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.options import ProtocolName
from steelyard.core.rows import TableRow, column_key
from steelyard.core.tables import read_table
from steelyard.humanlike.coding import read_closed, read_reply
from steelyard.humanlike.coding.inputs import Coding, Stimulus
from steelyard.humanlike.experiments import EXPERIMENTS, ExperimentDesign
from steelyard.humanlike.scales import SCALE_COLUMN

ID_COLUMNS = ("Question_ID", "Cell", "Cell_ID", "ID")
PROMPT_COLUMNS = ("Prompt", "Prompt0", "User_prompt")
SYSTEM_COLUMNS = ("System", "System prompt", "System message")
CUSTOM = "custom"
"""The experiment of a table that names none."""
SECOND_COMPLETION = "E51"
"""Upstream's name for the second of the two rows that one trial of E5 makes."""

_SUFFIXED = re.compile(r"(.+)_(E\d{1,3})", re.IGNORECASE | re.DOTALL)
_BUILT_IN = {
    column_key(name): key for key, design in EXPERIMENTS.items() for name in (key, design.column)
} | {column_key(SECOND_COMPLETION): SECOND_COMPLETION}
_SHOWN = ("prime", "prime_fragment", "word", "cue", "fragment", "sentence", "passage", "question")
# Neither an answer nor a participant's id may pass for part of a stimulus. Nor is its scale a part,
# so that stating one asks for no reply again.
_NOT_STIMULUS = set(
    map(column_key, ("Response", "Reply", "Coding", "Code", "Subject ID", "Participant ID"))
) | {column_key(SCALE_COLUMN)}


class CellName(NamedTuple):
    """The name of a cell, which is written `126_E6`."""

    experiment: str
    number: str
    """Any text, though upstream's are numbers."""

    @property
    def id(self) -> str:
        return f"{self.number}_{self.experiment}"

    def order(self) -> tuple[object, ...]:
        """Give the key that sorts cells by experiment, and then by number."""
        return experiment_order(self.experiment), self.experiment, _natural_order(self.number)


@dataclass(frozen=True)
class Trial:
    """One prompt, and how a reply to it is coded. A cell that pools two orders has two trials."""

    # The names of these fields, and of a Stimulus's, are hashed into the keys of stored replies.
    cell: CellName
    stimulus: Stimulus
    prompt: str | None = None
    """The wording that came with the stimulus. Without one, the experiment's template is used."""
    system: str | None = None
    answers: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Text -> code, for a closed question that is not one of the ten experiments."""
    paired: bool = False
    """Whether both completions of E5 are coded, and the trial by whether they match."""

    @classmethod
    def of(
        cls, cell: CellName, item: str, condition: str, factor: str = "", **fields: object
    ) -> Self:
        """Make a trial from the fields of its stimulus."""
        return cls(cell, Stimulus(cell.experiment, cell.id, item, condition, factor, fields))

    @property
    def design(self) -> ExperimentDesign | None:
        """The trial's experiment, if it is one of the ten."""
        return EXPERIMENTS.get(self.cell.experiment)

    @property
    def kind(self) -> str:
        return self.design.kind if self.design else "closed"

    @property
    def codes(self) -> tuple[str, ...]:
        return self.design.codes if self.design else tuple(dict.fromkeys(self.answers.values()))

    @property
    def options(self) -> Mapping[str, str]:
        """The closed answers or pronouns whose probabilities can be computed, as text -> code."""
        if self.design is None:
            return self.answers
        return self.design.options(self.stimulus) or self.design.pronouns(self.stimulus)

    @property
    def digest(self) -> str:
        """A hash of the whole trial. Fields that are not JSON, such as dates, count as text."""
        text = json.dumps(asdict(self), sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    @property
    def shown(self) -> str:
        """The stimulus on one line, for someone who checks the codes."""
        fields = self.stimulus.fields
        parts = [str(fields[name]) for name in _SHOWN if fields.get(name)]
        text = " / ".join(parts) or str(fields.get("stimuli1") or self.prompt or "")
        return " ".join(text.split())

    def is_plain(self, chat: bool) -> bool:
        """Tell whether the model continues a text, instead of answering a message."""
        return not chat and (self.prompt is None or self.design is None)

    def messages(self, chat: bool) -> tuple[str, str | None]:
        """Write the prompt and the system message."""
        if self.prompt is not None or self.design is None:
            prompt = self.prompt or ""
            return (f"{prompt}\nAnswer:", None) if self.is_plain(chat) else (prompt, self.system)
        if chat:
            return self.design.message(self.stimulus), self.system or self.design.system
        return self.design.continuation(self.stimulus), None

    def read(self, reply: str, protocol: ProtocolName = "corrected") -> Coding:
        """Code a reply to this trial."""
        if self.design is None:
            return read_closed(self.answers, reply)
        return read_reply(self.design.key, self.stimulus, reply, protocol=protocol)

    def check(self) -> None:
        """Refuse a stimulus that lacks what its coder needs, before any model is run."""
        self.read("a reply")


class NameSpellings:
    """Spells each name as it was first met, so that the tables of one job agree."""

    def __init__(self) -> None:
        self._spellings: dict[tuple[str, str], str] = {}

    def spell(self, kind: str, name: str) -> str:
        """Give the first spelling of a name. Case and the encoding of accents do not count."""
        return self._spellings.setdefault((kind, normalize("NFC", name.casefold())), name)

    def spell_cell(self, cell: CellName) -> CellName:
        """Give the first spelling of a cell's name."""
        experiment = self.spell("experiment", cell.experiment)
        return CellName(experiment, self.spell(f"cell of {experiment}", cell.number))

    def cell_of(self, row: TableRow, experiment: str = "") -> CellName:
        """Name a row's cell, from an id such as `126_E6`, or from `126` and the experiment."""
        number = text_of(row, *ID_COLUMNS)
        if not number:
            raise row.error("'Question_ID' is missing or empty")
        named = experiment or text_of(row, "Experiment")
        named = _BUILT_IN.get(column_key(named), named)
        if suffixed := _SUFFIXED.fullmatch(number):
            suffix = suffixed[2].upper()
            priming = {named, suffix} == {"E5", SECOND_COMPLETION}
            if named.upper() not in ("", suffix, suffix[1:]) and not priming:
                raise row.error(f"{quote(number)} is not a cell of the experiment {quote(named)}")
            number, named = suffixed[1], SECOND_COMPLETION if priming else suffix
        elif number.casefold().endswith(f"_{(named or CUSTOM).casefold()}"):
            number = number[: -len(named or CUSTOM) - 1]
        if named.casefold() == "overall":
            raise row.error("'overall' names the mean of the experiments, so no experiment can")
        return self.spell_cell(CellName(named or CUSTOM, number))


def _official(name: str) -> HubFile:
    commit = "d0d56603ef6d4add3c0a6adb6c80eff88afe8a95"
    return HubFile("XufengDuan/HumanLikeness", commit, f"src/datasets/{name}", "space")


HUMAN_DATA = _official("human_data.csv")
MATERIALS = _official("Material_Llama2_0603.xlsx")
SYSTEM_PROMPT = _official("prompt.csv")
WORD_FORMS = _official("Experiment_3_Items.csv")
ASSOCIATES = _official("associataion_dataset.csv")  # upstream's spelling
PRIMES = _official("Items_5.csv")
OFFICIAL_DATA = Dataset(
    [HUMAN_DATA, MATERIALS, SYSTEM_PROMPT, WORD_FORMS, ASSOCIATES, PRIMES],
    "Duan, Xiao, Tang and Cai (2024), arXiv 2409.15890, Apache-2.0 licence",
)


class OfficialFiles:
    """Upstream's files, with its tables of E3's options, E4's senses and E5's fragments.

    Each is read when it is first needed: from `folder` if there is one, and otherwise downloaded.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._rows_by_id: dict[str, dict[str, TableRow]] = {}

    def path(self, file: HubFile) -> Path:
        """Find one of the files on this machine, downloading it if need be."""
        if self._folder is None:
            return fetch(file)
        name = Path(file.filename).name
        if found := min(self._folder.rglob(name), default=None):
            return found
        raise SteelyardError(f"{self._folder} holds no {name}, which the official layout has.")

    def word_forms(self, cell: CellName, prompt: str) -> dict[str, object]:
        """Look up the fields of a stimulus of E3."""
        row = self._row(WORD_FORMS, cell, "Field 1", "Field 2", "Field 3")
        first, second = text_of(row, "Field 2"), text_of(row, "Field 3")
        options = _undoubled(first, second, prompt), _undoubled(second, first, prompt)
        return {"fragment": text_of(row, "Field 1"), "options": options}

    def senses(self, cue: str) -> dict[str, object]:
        """Look up the fields of a stimulus of E4."""
        if not (senses := self._associates.get(cue.casefold())):
            raise SteelyardError(f"{ASSOCIATES.name} has no associates of {quote(cue)}.")
        return {"cue": cue, "primed_words": senses["1"], "unprimed_words": senses["0"]}

    def fragments(self, cell: CellName) -> dict[str, object]:
        """Look up the fields of a stimulus of E5."""
        row = self._row(PRIMES, cell, "Stimuli-1", "Stimuli-2")
        names = {"prime_fragment": "Stimuli-1", "fragment": "Stimuli-2", "verb": "Verb2"}
        return {name: text_of(row, column) for name, column in names.items()}

    @cached_property
    def _associates(self) -> dict[str, dict[str, list[str]]]:
        columns = {"Pair": ("Associate", "Response"), "Coding": ("Code",)}
        found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for row in read_table(self.path(ASSOCIATES), columns).rows:
            cue, word = text_of(row, "Cue", "Factor 2"), text_of(row, "Associate", "Response")
            if not (cue and word):
                cue, word, *_ = [*re.split(r"[_\s,;+]+", text_of(row, "Pair"), maxsplit=1), ""]
            found[cue.casefold()][text_of(row, "Coding", "Code")].append(word)
        return found

    def _row(self, file: HubFile, cell: CellName, *columns: str) -> TableRow:
        if (rows := self._rows_by_id.get(file.name)) is None:
            rows = {}
            for row in read_table(self.path(file), dict.fromkeys(("ID", *columns), ())).rows:
                if rows.setdefault(text_of(row, "ID"), row) is not row:
                    raise row.error(f"duplicate ID {quote(text_of(row, 'ID'))}")
            self._rows_by_id[file.name] = rows
        if cell.number not in rows:
            raise SteelyardError(f"{file.name} has no row for {quote(cell.id)}.")
        return rows[cell.number]


def trial_of(row: TableRow, cell: CellName, official: OfficialFiles) -> Trial:
    """Make a trial whose fields are a row's columns, and those of a record in `stimulus`.

    A row in upstream's layout is completed from the `official` tables.
    """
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
            fields |= official.word_forms(cell, prompt)
        elif cell.experiment == "E4" and "primedwords" not in fields:
            fields |= official.senses(factor)
    item, condition = text_of(row, "Item"), text_of(row, "Condition", "Factor 1")
    stimulus = Stimulus(cell.experiment, cell.id, item, condition, factor, fields)
    return Trial(cell, stimulus, prompt or None, text_of(row, *SYSTEM_COLUMNS) or None)


def text_of(row: TableRow, *columns: str) -> str:
    """Read the first of these columns that is filled. A spreadsheet's 3.0 is read as 3."""
    value = next((cell for name in columns if (cell := row.get(name)) is not None), "")
    text = str(value).strip()
    return text.partition(".")[0] if re.fullmatch(r"\d+[.]0+", text) else text


def line_breaks(text: str) -> str:
    """Restore the line breaks that upstream's tables write as a backslash and an n."""
    return text.replace("\\n", "\n")


def experiment_order(name: str) -> tuple[object, ...]:
    """Give the key that sorts the ten experiments by number, and any others after them."""
    return name not in EXPERIMENTS, _natural_order(name)


def _natural_order(name: str) -> tuple[object, ...]:
    parts = re.split(r"([0-9]+)", name.casefold())
    return tuple((len(part), part) if i % 2 else part for i, part in enumerate(parts))


def _undoubled(option: str, other: str, prompt: str) -> str:
    """Mend the short form that is typed twice over in upstream's table."""
    half = option[: len(option) // 2]
    is_doubled = option == half * 2 and other.startswith(half) and option not in prompt
    return half if is_doubled else option
