"""Cleaning a response before it is read: thinking, special tokens, loops, markup and braces."""

import re
import unicodedata

from steelyard.core.errors import SteelyardError, quote
from steelyard.models.generation.thinking import after_thinking

_KEPT, _BLOCK = 100_000, 200
_TOKEN = re.compile(
    r"<[|\uff5c][^<>\s]{1,40}(?:>|$)|<\w{1,20}\|>|\[\|\w{1,20}\|\]|\[(?:/?INST|EOS|PAD|SEP)\]"
    r"|<(?i:/?s|[be]os(?:_token)?|pad|eo[adt]|(?:start|end)_of_\w{1,10}|seed:eos|extra_id_\d)>"
)
_END_TOKEN = re.compile(
    r"(?i)eo[adst]|im_end|return|</s>|\|end\||turn\||end.?of.?(?:te|tu|sen|mes)"
)

# Other commands stay as words, so that the H of `\Delta H` does not stand alone.
_COMMAND = re.compile(
    r"\\(?:(?:text[a-z]*|math[a-z]+|boxed|ce|[fm]box|boldsymbol|bf|bm|rm|underline|displaystyle|left|"
    r"right|q?quad|[Ll]arge)(?![A-Za-z])|[()\[\],;:!])"
)
_UNIT = re.compile(
    r"(\d\}?|\\mu|\\circ\}?)(?:[ $~]|\\[,; ]){0,4}"
    r"(?:\\(?:text|mathrm)\{[ ~]?([A-Z])\}|(?<=\$)([A-Z])(?=\$))"
)
_TAG = re.compile(r"</?[a-z]{1,8} ?/?>")
_SUPERSCRIPT = re.compile("[\u207a\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_FRACTION = re.compile(r"\\[dt]?frac ?(?:\{([^{}]{1,40})\}|(\d)) ?(?:\{([^{}]{1,40})\}|(\d))")
# A label that is set off by any markup is as unmistakable as one in brackets, unless it is a
# symbol, as in `\mathrm{C}_2` and `$I$ = 2`.
_SET_OFF = re.compile(
    r"""([*_`$"'{<])(?<![A-Za-z0-9^_].)([A-Za-z]|\d\d?|[IVX]{2,4})"""
    r"""(?:(?!\$)\1|>|[$}](?![_^]| ?=))(?![A-Za-z0-9])"""
)
# Only a subscript's underscore, a negation's tilde and a product's star say something.
_UNDERSCORE = re.compile(r"_(?:(?<![A-Z}]_)(?<!\b[a-z]_)|(?![A-Za-z0-9{\\]))")
_TILDE = re.compile(r"~(?:(?<![ (~]~)(?<!^~)(?<!^\{~)|(?!~{0,3}(?:[A-Z(]|[a-z]\b)))")
_TIMES = re.compile(r"\*(?<=[\d)]\*)(?=[\d(])")
# The marks of A*, C# and B' get characters that are not markup.
_SUFFIX = re.compile(r"(?<![\w*])[A-Z](?:\*(?![*\w])|#|'(?=[$}]))")
_SUFFIXES = str.maketrans("*#'", "\u204e\u266f\u2032")
# Each pattern begins with a fixed character, which lets the search skip ahead.
_QUOTE = re.compile(r"'(?:(?<![A-Za-z]')|(?![A-Za-z]))")
_EMOJI = re.compile("[\u2600-\u27bf\ufe0f\u200b]")
_SPACES, _OPENING, _CLOSING = (
    re.compile("  +"),
    re.compile(r"\( ?\([( ]*"),
    re.compile(r"\)(?: ?\))+"),
)
_MARKS = str.maketrans("[]\t\r", "()  ", '*`${}"\\#|')
_TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb\u2013\u2212\u2044\u3010\u3011\u300c\u300d\u3002",
    '\'\'"""""--/()().',
)


def reply_text(response: str | None) -> str:
    """Drop a response's thinking, its special tokens and whatever follows an end token.

    A very long response is cut to its end and, without repetitions, its beginning. That bounds the
    time that reading it takes.
    """
    if not isinstance(response, str | None):
        raise SteelyardError(f"A response is text or None, not {quote(response)}.")
    text = after_thinking(response or "")
    if len(text) > 2 * _KEPT:
        body = text[:-_KEPT]
        blocks = dict.fromkeys(body[at : at + _BLOCK] for at in range(0, len(body), _BLOCK))
        text = "".join(blocks)[:_KEPT] + text[-_KEPT:]
    pieces, reached, has_begun, struck = [], 0, False, False
    for token in _TOKEN.finditer(text):
        pieces.append(text[reached : token.start()])
        reached, has_begun = token.end(), has_begun or bool(pieces[-1].strip())
        # `</s>` also closes HTML's strikethrough.
        if has_begun and not struck and _END_TOKEN.search(token[0]):
            return "".join(pieces).strip()
        struck = has_begun and token[0] == "<s>"
    return "".join([*pieces, text[reached:]]).strip()


def plain(text: str) -> str:
    """Strip markup, so that `**Answer:** $\\boxed{\\text{C}}$` becomes `Answer: (C)`."""
    if not text.isascii():
        text = _SUPERSCRIPT.sub(r"^\g<0>", _EMOJI.sub("", text).replace("\u2014", " - "))
        text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    if "\\" in text or "$" in text:
        text = _COMMAND.sub("", _FRACTION.sub(_quotient, _UNIT.sub(r"\1 \2\3", text)))
    text = _SET_OFF.sub(r"(\2)", _TAG.sub("", _TIMES.sub("\u00d7", text)))
    text = _SUFFIX.sub(lambda found: found[0].translate(_SUFFIXES), text)
    text = _TILDE.sub(" ", _UNDERSCORE.sub(" ", text))
    text = _SPACES.sub(" ", _QUOTE.sub("", text.translate(_MARKS)))
    return _CLOSING.sub(")", _OPENING.sub("(", text))


def _quotient(fraction: re.Match[str]) -> str:
    return "{}/{}".format(*(part.strip() for part in fraction.groups() if part))


_BRACE = re.compile(r"[{}]")
_BRACE_OR_ESCAPE = re.compile(r"\\[\\{}]|[{}]")


def closing_braces(text: str, *, escapes: bool = True) -> dict[int, int]:
    """Map the position of each opening brace that is closed to that of its closing brace.

    With `escapes`, `\\{` and `\\}` are characters and not braces, as they are for TeX.
    """
    opened, closing = [], {}
    for found in (_BRACE_OR_ESCAPE if escapes else _BRACE).finditer(text):
        if found[0] == "{":
            opened.append(found.start())
        elif found[0] == "}" and opened:
            closing[opened.pop()] = found.start()
    return closing


def outermost(text: str, opener: re.Pattern[str], *, escapes: bool = True) -> list[str]:
    """List the contents of the complete groups that `opener` begins. It must end in `{`."""
    closing = closing_braces(text, escapes=escapes)
    contents, reached = [], 0
    for found in opener.finditer(text):
        if found.start() >= reached and found.end() - 1 in closing:
            reached = closing[found.end() - 1]
            contents.append(text[found.end() : reached])
    return contents
