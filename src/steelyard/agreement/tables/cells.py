"""One score cell taken apart. What its commas and points mean is left to its column."""

import re
from typing import NamedTuple

from steelyard.core.pasted import visible

_MISSING = re.compile(
    r"[-\u2010-\u2015\u2212_./?]{0,3}|#?n[/.]?a\.?|<na>|nan%?|null|none|nil|missing|tb[ad]|pending"
    r"|n[/.][dr]\.?|not (?:available|applicable|reported|evaluated|tested|run)",
    re.IGNORECASE,
)
_NUMBER = r"(?:[0-9]+(?:[.,][0-9]+)*\.?|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?"
_MARKS = r"[\s*†‡§¹²³⁰⁴-⁹↑↓▲▼🥇🥈🥉🏆]*+"
_SCORE = re.compile(
    rf"{_MARKS}'?(?P<score>[+-]?{_NUMBER}) ?(?P<percent>%)?{_MARKS}"
    rf"(?:\(? ?(?:±|\+/?-) ?(?P<error>{_NUMBER}) ?%? ?\)?)?{_MARKS}"
    rf"(?P<aside>\([^()]*\)|\[[^\[\]]*\]|\+{_NUMBER} ?/ ?-{_NUMBER})?{_MARKS}"
)
_GROUPING_SPACE = re.compile(r"(?<=\d)[\xa0\u2009\u202f'\u2019](?=\d{3}(?!\d))")
_SPACED = re.compile(r"-?[1-9]\d? \d{3}(?:[.,]\d+)?")  # a plain space may also part two numbers
# Minus signs, and the full-width forms of ASCII that East Asian keyboards type.
_TO_ASCII = {0x2212: 0x2D, 0x2013: 0x2D} | {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_LONGEST = 200


class Cell(NamedTuple):
    score: str
    """Empty if it is missing."""
    error: str = ""
    percent: bool = False
    aside: bool = False
    """Something in brackets came after it."""


def split_cell(written: str) -> Cell | None:
    """None if the cell is text."""
    found = _SCORE.fullmatch(written) if len(written) < _LONGEST else None
    if not found:
        text = visible(_GROUPING_SPACE.sub("", written)).translate(_TO_ASCII)
        if _MISSING.fullmatch(text):
            return Cell("")
        if _SPACED.fullmatch(text):
            text = text.replace(" ", "")
        found = _SCORE.fullmatch(text) if len(text) < _LONGEST else None
    if not found:
        return None
    return Cell(found["score"], found["error"] or "", bool(found["percent"]), bool(found["aside"]))


def is_number(written: str) -> bool:
    cell = split_cell(written)
    return bool(cell and cell.score)


def is_missing(written: str) -> bool:
    return split_cell(written) == Cell("")


def is_text(written: str) -> bool:
    return split_cell(written) is None
