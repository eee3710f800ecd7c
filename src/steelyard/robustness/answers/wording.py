"""Deciding whether two answers in words are the same."""

import re

from steelyard.robustness.answers.equivalence import is_words
from steelyard.robustness.answers.notation import tidy


def is_verbal(key: str) -> bool:
    """Tell a key of words from mathematics."""
    return "\\" not in key and is_words(tidy(key[:1000]))


def same_text(a: str, b: str) -> bool:
    """Tell whether two answers are the same."""
    return re.findall(r"\w+", a.casefold()) == re.findall(r"\w+", b.casefold())


def is_plain(key: str) -> bool:
    """Tell whether a key has no mathematics in it, as a year or a letter has none."""
    return not re.search(r"[\\^=+*/<>|]", key)
