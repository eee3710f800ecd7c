"""Questions and sets of them, and reading a question's options from the cells of a table."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product, takewhile
from typing import Any, Self

from steelyard.core.errors import quote
from steelyard.core.hashing import digest
from steelyard.core.rows import TableRow, column_key, is_blank
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.options import DESIGNS, DatasetDesign


@dataclass(frozen=True)
class Question:
    """One question, with its right answer."""

    id: str
    """A name that is unique within its dataset."""
    subject: str
    text: str
    gold: str
    """The right option's letter, or the value that a problem asks for."""
    upstream_gold: str
    """The right answer after lm-eval's lossy normalisation of mathematics."""
    options: tuple[str, ...] = ()
    category: str = ""
    """What a template's `{category}` becomes."""
    level: int | None = None
    aliases: tuple[str, ...] = ()
    """Other answers that are right too."""
    paraphrases: tuple[str, ...] = ()
    """Other wordings of `text`."""
    system: str | None = None
    """The system message that goes with this question."""
    working: str = ""
    """The steps to the answer, which are shown where the question is a shot."""

    @property
    def wordings(self) -> tuple[str, ...]:
        """The question as it was written, and then its paraphrases."""
        return (self.text, *self.paraphrases)

    @property
    def answer(self) -> str:
        """The right answer itself: an option's text, and not its letter."""
        return self.options[LETTERS.index(self.gold)] if self.options else self.gold

    @cached_property
    def digest(self) -> str:
        """A hash that is the same for the same question in any file or position."""
        more = [self.aliases, self.paraphrases, self.system]
        return digest([self.text, self.options, self.upstream_gold, *more * any(more)], 12)


@dataclass(frozen=True)
class QuestionSet:
    """The questions of one dataset, or a sample of them."""

    dataset: str
    questions: tuple[Question, ...]
    available: Mapping[str, int]
    """For each subject, how many questions there were before any sampling."""
    grader: str | None = None
    """The user's choice of grader. None means the one that suits the questions."""

    @classmethod
    def whole(cls, dataset: str, questions: Sequence[Question]) -> Self:
        """Make the set of all of a dataset's questions."""
        return cls(dataset, tuple(questions), dict(Counter(q.subject for q in questions)))

    @property
    def design(self) -> DatasetDesign:
        """How this dataset is asked and averaged."""
        return DESIGNS[self.dataset]

    @property
    def has_paraphrases(self) -> bool:
        """Whether any question has another wording, and so there is a paraphrase task."""
        return any(question.paraphrases for question in self.questions)

    def sample(self, size: int | None, seed: int) -> Self:
        """Draw one question of each subject first, then more in proportion to the subjects' sizes.

        Every sample holds the smaller ones of the same seed, so a longer run reuses a shorter.
        """
        if size is None or size >= len(self.questions):
            return self
        shuffled = sorted(self.questions, key=lambda q: digest([seed, q.digest]))
        drawn: Counter[str] = Counter()
        turns = {}
        for question in shuffled:
            rank = drawn[question.subject]
            # Sainte-Laguë's divisors keep every prefix of the order close to proportional.
            turns[question.id] = (rank + 0.5) / self.available[question.subject] if rank else 0
            drawn[question.subject] += 1
        chosen = {q.id for q in sorted(shuffled, key=lambda q: turns[q.id])[:size]}
        return replace(self, questions=tuple(q for q in self.questions if q.id in chosen))


_LIST_COLUMNS = ("options", "choices", "answer_options", "answer_choices", "alternatives")
_PREFIXES = (
    *("", "option", "choice", "answer", "opt", "op", "alternative"),
    *("mc answer", "mc option", "mc choice", "answer option", "answer choice"),
)
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LABEL = re.compile(r"\(([A-Za-z])\)\s*|([A-Za-z])(?:\)\s*|[.:]\s+)")


def as_text(value: object) -> str:
    """Give a cell as it was typed. Spreadsheets and pandas turn 49 into 49.0."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).replace("\r\n", "\n").strip()


def whole_number(value: object) -> int | None:
    """Read a cell as a whole number that is not negative, or give None."""
    match = re.fullmatch(r"(\d{1,9})(?:[.,]0+)?", as_text(value), re.ASCII)
    return int(match[1]) if match else None


def first_column(rows: Sequence[TableRow], names: Sequence[str]) -> str | None:
    """Give the first of `names` whose column holds anything."""
    return next((name for name in names if any(row.get(name) is not None for row in rows)), None)


def read_level(row: TableRow) -> int | None:
    """Read the number in a row's `level`, as in "Level 3"."""
    found = re.search(r"\d{1,3}", as_text(row.get("level")))
    return int(found[0]) if found else None


def read_list(row: TableRow, name: str) -> list[Any]:
    """Read a cell that must hold a list, or raise an error that names the row."""
    value = row.require(name)
    if (items := as_list(value)) is None:
        raise row.error(
            f'{name!r} should be a list, such as ["red", "blue"] or red|blue, not {quote(value)}'
        )
    return items


def as_list(value: object) -> list[Any] | None:
    """Read a list, also one written out as JSON, Python or NumPy do. Labelled items are sorted."""
    items = _parsed(value.strip()) if isinstance(value, str) else value
    labels: object = None
    if isinstance(items, dict):
        # ARC keeps parallel lists of texts and labels; others map each label to its text.
        parallel = items.get("label"), items.get("text")
        labels, items = parallel if "text" in items else (list(items), list(items.values()))
    if not isinstance(items, list | tuple):
        return None
    labels = labels or [item.get("label") if isinstance(item, dict) else None for item in items]
    texts = [item.get("text", item) if isinstance(item, dict) else item for item in items]
    if not isinstance(labels, list) or len(labels) != len(set(map(str, labels))):
        return texts
    labelled = sorted(zip(labels, texts, strict=False), key=lambda pair: _rank(pair[0]))
    return [text for _, text in labelled] if len(labels) == len(texts) else texts


def checked_options(row: TableRow, name: str, options: Sequence[Any]) -> tuple[str, ...]:
    """Give the options as text, after checking their number and their types."""
    if not 2 <= len(options) <= len(LETTERS):
        raise row.error(f"{name!r} should hold 2 to {len(LETTERS)} options, not {len(options)}")
    if any(option is None or isinstance(option, list | dict) for option in options):
        raise row.error(f"each option in {name!r} should be text, not {quote(options)}")
    return tuple(option if isinstance(option, str) else as_text(option) for option in options)


def option_columns(rows: Sequence[TableRow]) -> list[str]:
    """Find the column that lists the options, or a column for each, such as A or option 1."""
    if name := first_column(rows, _LIST_COLUMNS):
        return [name]
    present = {key for row in rows for key in row.cells}
    for prefix, labels in product(_PREFIXES, (LETTERS, range(27), range(1, 27))):
        names = [f"{prefix} {label}".strip() for label in labels]
        found = list(takewhile(lambda name: column_key(name) in present, names))
        if len(found) < 2:
            continue
        gap, *later = names[len(found) :] or [""]
        if later and column_key(later[0]) in present:
            raise rows[0].error(f"there is a column {later[0]!r} but none for {gap!r}")
        return found
    return []


def read_options(row: TableRow, columns: Sequence[str]) -> tuple[str, ...]:
    """Read a row's options, and strip their labels if these run A, B, C and so on."""
    cells = read_list(row, columns[0]) if len(columns) == 1 else [row.get(name) for name in columns]
    while cells and is_blank(cells[-1]):
        cells.pop()
    for index, cell in enumerate([*cells, None, None][: max(2, len(cells))]):
        if is_blank(cell) and len(columns) > 1:
            raise row.error(f"the option {columns[index]!r} is empty")
        if is_blank(cell) and index < len(cells):
            raise row.error(f"option {LETTERS[index % 26]} in {columns[0]!r} is empty")
    options = [as_text(option) for option in checked_options(row, columns[0], cells)]
    labelled = [split_label(option) for option in options]
    if all(label == due and text for (label, text), due in zip(labelled, LETTERS, strict=False)):
        return tuple(text for _, text in labelled)
    return tuple(options)


def split_label(option: str) -> tuple[str | None, str]:
    """Split an option such as `(b) red` into `B` and `red`."""
    match = _LABEL.match(option)
    return ((match[1] or match[2]).upper(), option[match.end() :]) if match else (None, option)


def _rank(label: object) -> tuple[int, str]:
    return len(str(label)), str(label).casefold()


def _parsed(text: str) -> object:
    # NumPy prints no commas, and Python would read its strings as one.
    if re.fullmatch(rf"\[\s*(?:(?:{_QUOTED})\s*)+\]", text):
        text = f"[{','.join(re.findall(_QUOTED, text))}]"
    if text[:1] + text[-1:] in ("[]", "{}"):
        for parse in (json.loads, ast.literal_eval):
            failures = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
            with suppress(*failures), warnings.catch_warnings(action="ignore"):
                return parse(text)
        if re.match(r"""[\[{]\s*["'\u201c\u2018]""", text):
            return None
    # Commas are too common inside options to be trusted as a separator.
    return next((text.split(mark) for mark in ("\n", "|", ";") if mark in text), None)
