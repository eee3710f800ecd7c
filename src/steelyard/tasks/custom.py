"""A user's own pairs: rows of clean, counterfactual, correct and incorrect, as text or ids."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from steelyard.core.errors import quote
from steelyard.core.rows import Role, TableRow, column_key
from steelyard.tasks.pairs import Pair, Task
from steelyard.tasks.sources import refuse_unsent

# The other names are those of EAP-IG's CSV files. Columns that end in _idx or _id hold ids.
COLUMNS = {
    "clean": (),
    "counterfactual": ("corrupted",),
    "correct": ("correct_idx", "correct_id"),
    "incorrect": ("incorrect_idx", "incorrect_id"),
}

_ID = r"-?\d{1,12}(?:\.0+)?"  # spreadsheets and pandas turn 49 into 49.0
_IDS = rf"{_ID}(?:[\s,;]++{_ID})*+"
_BRACKETED = re.compile(rf"\s*\[\s*({_IDS})\s*\]\s*")
_BARE = re.compile(rf"\s*({_IDS})\s*")
# Scripts that put spaces between words all lie below the CJK blocks; Thai to Myanmar do not.
_LETTER = r"[^\W\d_\u0e00-\u109f\u2e80-\U0010ffff]"
_NEEDS_SPACE = re.compile(rf"{_LETTER}\d|(?:{_LETTER}|[\d.,;:!?%)\]}}\u201d]){_LETTER}")

_SPACES = " \t"
_SEVERAL = re.compile(
    r"""\s*[\[({]\s*(["']).+\1,?\s*[\])}]\s*"""  # a list, as Python or JSON writes one
    r"|\s*\w+(?:\s*[|;]\s*\w+)+\s*|\s*\w+(?:,\s*\w+){2,}\s*|\s*\d+(?:(?:,\s*|\s+)\d\d?)+\s*"
)
_ANSWER_SET = re.compile(r"(?:in)?correct(?:s|\d+|answers)|(?:wrong)?answers")
# Tokenizers keep their first ids for single bytes, and years are the largest numbers of most tasks.
_FIRST_WORD_ID = 256
_LAST_YEAR = 2100

_GUESSES = {
    "space": "A space was put before answers that would run into the prompt's last word. "
    "--verbatim takes them as written.",
    "bare ids": "Prompts that hold only numbers were read as token ids. Put ids in brackets, "
    "as in [1, 42, 19], or use --verbatim to read them as text.",
    "digits as text": "Answers that are numbers were read as text, like their prompts. If they are "
    "token ids, name the columns correct_idx and incorrect_idx.",
    "numbers as ids": "Answers that are JSON numbers were read as token ids, though their prompts "
    "are text. If they are text too, put them in quotation marks.",
}


def to_pairs(
    rows: Sequence[TableRow], *, counterfactual: str | None, verbatim: bool
) -> tuple[list[Pair], list[str]]:
    """Read each row as text or token ids, and note the first row at which each guess was made."""
    # One prompt of words shows that the file's "2 4 6" is text too.
    prompts = (row.get("clean") for row in rows)
    all_numbers = all(isinstance(cell, str) and _BARE.fullmatch(cell) for cell in prompts)
    if all_numbers and not verbatim:
        _refuse_sequences(rows)
    reader = _PairReader(verbatim, bare_ids=all_numbers and not verbatim)
    pairs = [reader.pair(row) for row in rows]
    return pairs, [f"{where}: {_GUESSES[guess]}" for guess, where in reader.guesses.items()]


@dataclass
class _PairReader:
    verbatim: bool
    bare_ids: bool
    guesses: dict[str, str] = field(default_factory=dict)
    """The place at which each kind of guess was first made."""

    def pair(self, row: TableRow) -> Pair:
        clean, counterfactual = self._prompt(row, "clean"), self._prompt(row, "counterfactual")
        if isinstance(clean, str) != isinstance(counterfactual, str):
            raise row.error("one prompt is text and the other is token ids")
        correct, incorrect = (self._answer(row, name, clean) for name in ("correct", "incorrect"))
        clean, counterfactual = self._tidy(clean), self._tidy(counterfactual)
        return Pair(clean, counterfactual, correct, incorrect, where=row.where)

    def _tidy(self, prompt: str | list[int]) -> str | list[int]:
        if self.verbatim or not isinstance(prompt, str):
            return prompt
        return prompt.strip(_SPACES).replace("\r\n", "\n")

    def _prompt(self, row: TableRow, name: str) -> str | list[int]:
        column = _column(row, name)
        cell = row.require(column)
        if not isinstance(cell, str):
            return _ids(row, column)
        if _BRACKETED.fullmatch(cell) and not self.verbatim:
            return _ids(row, column)
        if self.bare_ids:
            self.guesses.setdefault("bare ids", row.where)
            return _ids(row, column)
        return cell

    def _answer(self, row: TableRow, name: str, prompt: str | list[int]) -> str | int:
        column = _column(row, name)
        cell = row.require(column)
        is_set = isinstance(cell, list) and (len(cell) > 1 or any(isinstance(a, str) for a in cell))
        if is_set or (isinstance(cell, str) and _SEVERAL.fullmatch(cell) and not self.verbatim):
            raise row.error(
                f"{column!r} should be one token id or one text, not the list {quote(cell)}. "
                "Sets of answers cannot be scored"
            )
        if column != name:
            return _id(row, column)
        if isinstance(prompt, str) and not (self.verbatim and isinstance(cell, str)):
            _refuse_unclear_number(row, name, prompt)
        if not isinstance(cell, str):
            if isinstance(prompt, str) and not isinstance(cell, list):
                self.guesses.setdefault("numbers as ids", row.where)
            return _id(row, column)
        if not isinstance(prompt, str):
            # Beside ids, "4.9E+03" or "n/a" is a damaged id. Only " word" is surely text.
            return cell if re.match(rf" {_LETTER}", cell) else _id(row, column)
        if self.verbatim:
            return cell
        if _BRACKETED.fullmatch(cell):
            return _id(row, column)
        if _BARE.fullmatch(cell):
            self.guesses.setdefault("digits as text", row.where)
        word, ending = cell.strip(_SPACES), prompt[-1]
        # Tokenizers attach a space to the word after it, so a prompt's last space moves here.
        if cell[0] in _SPACES or ending in _SPACES:
            return " " + word
        if ending == '"' and prompt.count('"') % 2 == 0:
            ending = "\u201d"  # it closes a quotation
        if _NEEDS_SPACE.fullmatch(ending + word[0]):
            self.guesses.setdefault("space", row.where)
            return " " + word
        return word


def _refuse_sequences(rows: Sequence[TableRow]) -> None:
    """Refuse bare numbers that could be text: ids would share a BOS, or be larger than years."""
    prompts = [_ids(row, "clean") for row in rows]
    prompts += [_ids(row, _column(row, "counterfactual")) for row in rows]
    if len({ids[0] for ids in prompts}) > 1 and max(map(max, prompts)) <= _LAST_YEAR:
        raise rows[0].error(
            f"{quote(rows[0].get('clean'))} could be text or token ids. Put ids in brackets, as in "
            "[1, 42, 19], or use --verbatim to read text"
        )


def _refuse_unclear_number(row: TableRow, name: str, prompt: str) -> None:
    """Refuse a JSON number that looks like text, or a string of digits that looks like an id."""
    cell, about_numbers = row.get(name), any(map(str.isdigit, prompt))
    if type(cell) in (int, float):
        unclear = about_numbers or cell < _FIRST_WORD_ID
    else:
        is_bare = isinstance(cell, str) and re.fullmatch(r"\d{1,7}", cell)
        unclear = bool(is_bare) and not about_numbers and int(cell) > _LAST_YEAR
    if unclear:
        raise row.error(
            f"{name!r} is {cell}, which could be a token id or the text of a number. For ids, name "
            "the columns correct_idx and incorrect_idx. Write text in quotation marks, with any "
            f'space that goes before it: " {cell}"'
        )


def _check(rows: Sequence[TableRow]) -> None:
    more_answers = Role(
        "more answers",
        "Sets of answers cannot be scored",
        lambda column: _ANSWER_SET.fullmatch(column_key(column.name)),
    )
    refuse_unsent(rows, "clean", more_answers)


def _column(row: TableRow, name: str) -> str:
    return next((other for other in (name, *COLUMNS[name]) if row.get(other) is not None), name)


def _ids(row: TableRow, column: str) -> list[int]:
    cell = row.require(column)
    text = f"[{', '.join(map(str, cell))}]" if isinstance(cell, list) else str(cell)
    match = _BRACKETED.fullmatch(text) or _BARE.fullmatch(text)
    if match is None:
        raise row.error(f"{column!r} should hold token ids, not {quote(cell)}")
    return [int(float(number)) for number in re.findall(_ID, match[1])]


def _id(row: TableRow, column: str) -> int:
    ids = _ids(row, column)
    if len(ids) != 1:
        raise row.error(f"{column!r} should be one token id, not {quote(row.get(column))}")
    return ids[0]


TASK = Task(columns=COLUMNS, to_pairs=to_pairs, check=_check)
