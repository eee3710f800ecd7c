"""Reading tables pasted from a README or a paper, and stripping the markup from cells."""

import html
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import groupby

from steelyard.core.rows import Line

_MARKDOWN_RULE = re.compile(r"(?=.*[|+])(?=.*[-=])[\s|:+=-]+")
_HEADING = re.compile(r"#{1,6} .{1,200}|\*\*.{1,200}\*\*:?")
_TABULAR = re.compile(r"\\begin\{(?:tabular|longtable|tblr)[x*]?\}")
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"  # braces, up to three deep
_LATEX_LAYOUT = re.compile(
    r"\\(?:toprule|midrule|bottomrule|hline|hdashline|addlinespace|endhead|endfirsthead)\b(?:\[[^\]]*\])?"
    rf"|\\(?:cmidrule|cline|rowcolor|cellcolor|noalign|label|caption)(?:\([^)]*\)|\[[^\]]*\])*{_GROUP}"
)
_MULTICOLUMN = re.compile(rf"\\multicolumn\{{(\d\d?)\}}{_GROUP}\s*\{{(.*)\}}")
_MULTIROW = re.compile(rf"\\multirow(?:\[\w\])?\{{(\d\d?)\}}(?:{_GROUP}|\*)\s*\{{(.*)\}}")


PastedTables = list[tuple[str, list[Line]]]
"""Each table of a document, with the heading that it stands under if it has one."""


def pasted_tables(text: str, *, is_document: bool = False) -> tuple[str, PastedTables] | None:
    """Give the format's name and its tables if the text is Markdown or LaTeX, or else None.

    A table must begin near the top unless the text `is_document`, since a CSV cell may hold one.
    """
    top = text[: 2**22].splitlines() if is_document else text[: 2**16].splitlines()[:200]
    if _TABULAR.search(text) or sum("&" in x and x.rstrip().endswith("\\\\") for x in top) > 1:
        return "LaTeX", list(_latex_tables(text))
    ruled = any("--" in line and _MARKDOWN_RULE.fullmatch(line) for line in top)
    if sum(line.lstrip().startswith("|") and line.rstrip().endswith("|") for line in top) > 1 or (
        ruled and sum("|" in line for line in top) > 2
    ):
        return "Markdown", _markdown_tables(text)
    return None


def _markdown_tables(text: str) -> PastedTables:
    """Rows with a rule among them begin a table. Others continue one, unless they are prose."""
    tables: PastedTables = []
    heading, bordered = "", True
    lines = enumerate(map(str.strip, text.splitlines()), 1)
    for in_table, group in groupby(lines, lambda line: "|" in line[1] or "+-" in line[1][:2]):
        block = list(group)
        if not in_table:
            headings = [line.strip("#*: ") for _, line in block if _HEADING.fullmatch(line)]
            heading = headings[-1] if headings else heading
            continue
        rows = [(n, _cells(line)) for n, line in block if not _MARKDOWN_RULE.fullmatch(line)]
        if rows and len(rows) < len(block):
            tables.append((heading, rows))
            bordered = block[0][1].startswith(("|", "+"))
        elif rows and (block[0][1].startswith("|") or not bordered):
            tables = tables or [(heading, [])]
            tables[-1][1].extend(rows)
    return tables


def _cells(line: str) -> tuple[str, ...]:
    cells = re.split(r"(?<!\\)\|", line.removeprefix("|").removesuffix("|"))
    return tuple(cell.replace(r"\|", "|").strip() for cell in cells)


def _latex_tables(text: str) -> Iterator[tuple[str, list[Line]]]:
    text = re.sub(r"(?<![\\\d])%.*", "", text)  # after a digit it is a forgotten backslash
    number = 1
    for part in re.split(r"\\end\{(?:tabular|longtable|tblr)", text):
        if begin := _TABULAR.search(part):
            columns = re.compile(rf"(?:\[\w\]|{_GROUP})*").match(part, begin.end())
            start = columns.end() if columns else begin.end()
            yield "", list(_latex(part[start:], number + part.count("\n", 0, start)))
        elif number == 1 and not _TABULAR.search(text):
            yield "", list(_latex(part, number))
        number += part.count("\n")


def _latex(text: str, number: int) -> Iterator[Line]:
    spanning: dict[int, list[str]] = {}  # by column, a cell for each row that it has yet to cover
    for row in _latex_rows(text):
        content = _LATEX_LAYOUT.sub("", row)
        cells: list[str] = []
        for written in re.split(r"(?<!\\)&", content):
            cell, width = " ".join(written.split()), 1
            if wide := _MULTICOLUMN.fullmatch(cell):
                cell, width = wide[2], int(wide[1])
            if tall := _MULTIROW.fullmatch(cell):
                cell, spanning[len(cells)] = tall[2], [tall[2]] * (int(tall[1]) - 1)
            elif spanning.get(len(cells)):
                above = spanning[len(cells)].pop()
                cell = cell or above
            cells += [cell] + [""] * (width - 1)
        yield number + content.count("\n", 0, len(content) - len(content.lstrip())), tuple(cells)
        number += row.count("\n")


def _latex_rows(text: str) -> Iterator[str]:
    """Split at each `\\\\`, except inside braces, where it belongs to a cell."""
    depth = start = 0
    for mark in re.finditer(r"\\\\(?:\[[\d.\-]+\w\w\])?|\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if mark[0].startswith("\\\\") and depth <= 0:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]


MAX_LENGTH = 2_000
"""A longer cell is no name or score, and is left as it is."""

_MARKED = re.compile(r"[\[<*`\\&$=_]")
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\xad\u200b\u200e\u200f\u2060]")
_FOOTNOTE = r"[\d*†‡§, ]{1,3}|[a-z]"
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
    """Keep a link's text, unless it is only an icon."""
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
    """Give the text that a reader would see in a cell with HTML, Markdown or LaTeX markup."""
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
