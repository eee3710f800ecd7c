"""A cell as a reader would see it on the page: no links, emphasis or LaTeX commands."""

import html
import re
import unicodedata
from collections.abc import Callable

MAX_LENGTH = 2_000
"""A longer cell is no name or score, and is left as it is."""

_MARKED = re.compile(r"[\[<*`\\&$=_]")
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\xad\u200b\u200e\u200f\u2060]")
_FOOTNOTE = r"[\d*†‡§, ]{1,3}|[a-z]"
_BRACES = r"\{((?:[^{}]|\{[^{}]*\})*)\}"
_SYMBOLS = {
    "pm": "±",
    "dagger": "†",
    "dag": "†",
    "ddagger": "‡",
    "ast": "*",
    "star": "*",
    "uparrow": "↑",
    "downarrow": "↓",
    "times": "x",
    "alpha": "\u03b1",
    "beta": "β",
    "quad": " ",
}


def _link(match: re.Match[str]) -> str:
    """A link that is only an icon says nothing of the name."""
    return match[1] if re.search(r"\w", match[1]) else ""


Rules = list[tuple[str, str | Callable[[re.Match[str]], str]]]

_WEB: Rules = [
    (r'^=HYPERLINK\("[^"]*"\s*[,;]\s*"([^"]*)"\)$', r"\1"),
    (r"!\[[^\]]*\]\([^)]*\)|\[\^\w+\]", ""),
    (r"\[((?:[^\[\]]|\[[^\[\]]*\])+)\]\((?:[^()]|\([^()]*\))*\)", _link),
    (r"<a\b[^<>]*>(.*?)</a>", _link),
    (rf"<sup>(?:{_FOOTNOTE})</sup>", ""),
    (r"<su[bp]>(.*?)</su[bp]>", r" \1"),  # with a space, or 85.2 and 0.3 would run together
    (r"<(?:br|small)\s*/?>", " "),
    (r"(?<=\d)(?:</?(?:b|i|u|em|strong|span|font)\b[^<>]*>)+(?=\d)", " "),
    (r"</?(?:a|b|i|u|p|em|ins|div|code|font|small|span|strong)(?:\s[^<>]*)?>", ""),
    (r"(?<!\w)(\*\*|`)(?=\S)(.+?)\1(?!\w)", r"\2"),
    (r"^(__|\*|_)(?![*_\s])(.+)\1$", r"\2"),
]
_LATEX: Rules = [
    (r"~?\\(?:cite[a-z]*|footnote|tnote|ref|[hv]?phantom|color)(?:\[[^\]]*\])*\{[^{}]*\}", ""),
    (r"\\(?:href|textcolor|rotatebox|colorbox)(?:\[[^\]]*\])?\{[^{}]*\}", r"\\text"),
    (rf"\\({'|'.join(_SYMBOLS)})(?![a-z])", lambda match: _SYMBOLS[match[1]]),
    (rf"(?:\^|\\textsuperscript)(?:\{{(?:{_FOOTNOTE})\}}|[\d*†‡](?![\d.]))", ""),
    (r"(?:(?<!\\)[_^]|\\textsu(?:per|b)script)(?=\{)", r" \\text"),
    (r"\\(?:tiny|scriptsize|footnotesize|small|bf|bfseries|it|em|tt)\b|\\[,;! \\]|(?<=\S)~", " "),
    (
        r"\\(?:text(?:bf|it|tt|sc|rm|sf)?|math(?:bf|rm|it)|underline|uline|emph|bm|makecell|shortstack)(?:\[\w\])?(?=\{)",
        "",
    ),
    (r"(?<=\d)[{}$]+(?=\d)", " "),
    (r"(?<!\\)[{}$]", ""),
]
_WEB_RULES = [(re.compile(pattern, re.IGNORECASE), to) for pattern, to in _WEB]
_LATEX_RULES = [(re.compile(pattern), to) for pattern, to in _LATEX]
_IS_LATEX = re.compile(
    r"\\[a-z]+[{\[]|\$.+\$|\{\\[a-z]|\\(?:bf|pm|[du][a-z]+arrow|uparrow)(?![a-z])"
)


def visible(cell: str) -> str:
    if len(cell) > MAX_LENGTH:
        return cell.strip()
    text = cell if cell.isprintable() else _INVISIBLE.sub("", cell)
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    if not _MARKED.search(text):
        return text
    for pattern, replacement in _WEB_RULES + (_LATEX_RULES if _IS_LATEX.search(text) else []):
        text = pattern.sub(replacement, text)
    text = re.sub(r"\\([_%&#$*\[\]])", r"\1", text)
    text = re.sub(r"&#?\w+;", lambda entity: html.unescape(entity[0]), text)
    return " ".join(text.split())
