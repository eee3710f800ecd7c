"""Markdown, LaTeX, HTML and typography taken off a short piece of a multiple-choice response."""

import re
import unicodedata

# Other commands stay as words, so that the H of `\Delta H` does not stand alone.
_COMMAND = re.compile(
    r"\\(?:(?:text[a-z]*|math[a-z]+|boxed|[fm]box|boldsymbol|bf|bm|rm|underline|displaystyle|left|"
    r"right|q?quad|[Ll]arge)(?![A-Za-z])|[()\[\],;:!])"
)
_UNIT = re.compile(r"(\d)(?:[ $~]|\\[,; ]){0,3}\\(?:text|mathrm)\{[ ~]?([A-Z])\}")
_TAG = re.compile(r"<(?:/?[a-z]{1,8} ?/?|\|\w{1,20}\|)>")
# A label that is set off by any markup is as unmistakable as one in brackets.
_SET_OFF = re.compile(
    r"""[*_`$"'{<](?<![A-Za-z0-9].)([A-Za-z]|\d\d?|[IVX]{2,4})[*_`$"'}>](?![A-Za-z0-9])"""
)
# Each pattern begins with a fixed character, which lets the search skip ahead.
_QUOTE = re.compile(r"'(?:(?<![A-Za-z]')|(?![A-Za-z]))")
_EMOJI = re.compile("[\u2600-\u27bf\ufe0f\u200b]")
_SPACES, _OPENING, _CLOSING = (
    re.compile("  +"),
    re.compile(r"\( ?\([( ]*"),
    re.compile(r"\)(?: ?\))+"),
)
_MARKS = str.maketrans("[]\t\r_", "()   ", '*`${}"\\#~|')
_TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u201c\u201d\u2013\u2014\u3010\u3011\u300c\u300d\u3002", "''\"\"--()()."
)


def plain(text: str) -> str:
    """`**Answer:** $\\boxed{\\text{C}}$` becomes `Answer: (C)`."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _EMOJI.sub("", text).replace("\u2014", " - "))
        text = text.translate(_TYPOGRAPHY)
    text = _TAG.sub("", _COMMAND.sub("", _UNIT.sub(r"\1 \2", text) if "\\" in text else text))
    text = _SET_OFF.sub(r"(\1)", text)
    text = _SPACES.sub(" ", _QUOTE.sub("", text.translate(_MARKS)))
    return _CLOSING.sub(")", _OPENING.sub("(", text))
