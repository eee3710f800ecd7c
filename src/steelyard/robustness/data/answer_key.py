"""Which option a user's answer column names: by letter, by text or by position."""

import re
from collections.abc import Callable, Sequence

from steelyard.core.errors import quote
from steelyard.core.rows import Row
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.data.cells import as_text, split_label, whole_number

Options = Sequence[str]


def _by_letter(answer: str, options: Options) -> int | None:
    bare = re.fullmatch(r"(?:option|choice)?\s*[(\[]?([a-z])[)\].:]?", answer, re.I | re.ASCII)
    letter, text = (bare[1].upper(), None) if bare else split_label(answer)
    if letter is None or letter not in LETTERS[: len(options)]:
        return None
    index = LETTERS.index(letter)
    return index if text is None or _fold(text) == _fold(options[index]) else None


def _by_text(answer: str, options: Options) -> int | None:
    for spell in (str, _fold):
        found = [i for i, option in enumerate(options) if spell(option) == spell(answer)]
        if found:
            return found[0] if len(found) == 1 else None
    return None


def _by_position(first: int) -> Callable[[str, Options], int | None]:
    def read(answer: str, options: Options) -> int | None:
        number = whole_number(answer)
        return number - first if number is not None and 0 <= number - first < len(options) else None

    return read


# A column under one of these names is read in that way alone.
READINGS = {
    "answer_index": ("a position counted from 0", _by_position(0)),
    "answer_number": ("a position counted from 1", _by_position(1)),
    "answer_letter": ("an option's letter", _by_letter),
    "answer_text": ("an option's text", _by_text),
}


def right_options(rows: Sequence[Row], column: str, options: Sequence[Options]) -> list[int]:
    """The index of each row's right option, by the reading that fits the whole column."""
    answers = [as_text(row.require(column)) for row in rows]
    read = {
        name: list(map(READINGS[name][1], answers, options))
        for name in ([column] if column in READINGS else READINGS)
    }
    fitting = {name: found for name, found in read.items() if None not in found}
    if not fitting and column not in READINGS:
        letters, texts = read["answer_letter"], read["answer_text"]
        mixed = list(zip(letters, texts, strict=True))
        if (None, None) not in mixed:
            fitting = {"answer_letter": letters, "answer_text": texts}
    if not fitting:
        nearest = min(read, key=lambda name: (read[name].count(None), name != "answer_letter"))
        at = read[nearest].index(None)
        raise rows[at].error(
            f"{column!r} is {quote(answers[at])}, which as {READINGS[nearest][0]} does not name "
            f"one of the {len(options[at])} options"
        )
    indices: list[int] = []
    for at, row in enumerate(rows):
        meanings = {i: name for name, found in fitting.items() if (i := found[at]) is not None}
        if len(meanings) > 1:
            either = ", or ".join(
                f"{quote(options[at][i], 30)}, as {READINGS[name][0]}"
                for i, name in meanings.items()
            )
            raise row.error(
                f"{column!r} is {quote(answers[at])}, which could mean {either}. "
                f"Say which by naming the column {' or '.join(meanings.values())}"
            )
        indices += meanings
    return indices


def _fold(text: str) -> str:
    return " ".join(text.casefold().split())
