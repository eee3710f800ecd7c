"""The English that surrounds a choice. Text must have been through `markup.plain`."""

import re
from collections.abc import Sequence

from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.answers.markup import plain

BEFORE, AFTER = 70, 260
"""Patterns see only so many characters round a cue, which keeps reading linear in time."""

ADVERB = (
    r"(?:therefore|thus|then|hence|here|clearly|(?:most )?(?:definitely|certainly|likely|probably)|"
    r"actually|indeed|still|simply|just|obviously|really|now|in fact|of course|I think|I believe)"
)
PRAISE = (
    r"(?:best|correct|right|final|closest|(?:most|more) (?:\w+ly \w+|likely|accurate|appropriate|"
    r"suitable|fitting|plausible|reasonable|logical|probable))"
)
DENIAL = re.compile(r"\b(?:not|none|neither|either|no|cannot|one of|between|except)\b|n't", re.I)

_FILLER = re.compile(
    rf"(?:[-\s:=,>\u2192\u2022]|\.\.\.|{ADVERB}\b|as follows|\(?(?:the )?answer letter\b\)?|"
    r"\(?(?:the )?(?:option|choice|letter|answer|statement)\b(?: (?:labell?ed|marked)\b)?)*+",
    re.IGNORECASE,
)
_CONDITION = re.compile(
    r"\b(?:if|unless|suppose|otherwise|(?:might|may|could) (?:think|say|argue|assume))\b"
)


def past_filler(text: str, start: int) -> int:
    """Where the label would begin after "is: option"."""
    found = _FILLER.match(text, start)
    return found.end() if found else start


def is_supposed(before: str) -> bool:
    """Whether what follows hangs on a condition, as after "If the gas were ideal,"."""
    before = before.lower()
    return bool(
        _CONDITION.search(before)
        and _CONDITION.search(re.split(r"[.\n]|\b(?:so|therefore|thus|hence)\b", before)[-1])
    )


def quoted_option(text: str, options: Sequence[str]) -> str | None:
    """The letter of the one option whose whole text this is, with or without that letter."""
    wanted = text.strip(" .").casefold()
    same = [
        letter
        for letter, option in zip(LETTERS, options, strict=False)
        if (shown := plain(option).strip(" .").casefold())
        and wanted in (shown, f"{letter.lower()} {shown}")
    ]
    return same[0] if len(same) == 1 else None
