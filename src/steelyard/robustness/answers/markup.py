"""Markdown, LaTeX, HTML and typography taken off a short piece of a multiple-choice response."""

import re
import unicodedata

_COMMAND = re.compile(r"\\[A-Za-z]+|\\[()\[\],;:!]|</?[a-z]{1,8} ?/?>|<\|\w{1,20}\|>")
# A label that is set off by any markup is as unmistakable as one in brackets.
_SET_OFF = re.compile(
    r"""(?<![A-Za-z0-9])[*_`$"'{<]([A-Za-z]|\d\d?|[IVX]{2,4})[*_`$"'}>](?![A-Za-z0-9])"""
)
_MARK = re.compile(r"""[*`${}"\\#~|]+|(?<![A-Za-z])'|'(?![A-Za-z])|[\u2600-\u27bf\ufe0f\u200b]""")
_SPACE = re.compile(r"[ \t\r_]{2,}|[\t\r_]")
_NESTED = re.compile(r"\((?: ?\()+|\)(?: ?\))+")
_TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2013\u2014\u3010\u3011\u300c\u300d\u3002", "''\"\"--()()."
)


def plain(text: str) -> str:
    """`**Answer:** $\\boxed{\\text{C}}$` becomes `Answer: (C)`."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.replace("\u2014", " - ")).translate(_TYPOGRAPHY)
    if "\\" in text or "<" in text:
        text = _COMMAND.sub("", text)
    text = _SET_OFF.sub(r"(\1)", text.replace("[", "(").replace("]", ")"))
    text = _SPACE.sub(" ", _MARK.sub("", text))
    return _NESTED.sub(lambda run: run[0][0], text)
