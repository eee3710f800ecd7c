"""Tables pasted from a README or a paper. Markup inside the cells is left to the caller."""

import re
from collections.abc import Iterator

from steelyard.core.rows import Line

_MARKDOWN_RULE = re.compile(r"(?=.*[|+])(?=.*[-=])[\s|:+=-]+")
_TABULAR = re.compile(r"\\begin\{(?:tabular|longtable|tblr)[x*]?\}")
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"  # braces, up to three deep
_LATEX_LAYOUT = re.compile(
    r"\\(?:toprule|midrule|bottomrule|hline|hdashline|addlinespace|endhead|endfirsthead)\b(?:\[[^\]]*\])?"
    rf"|\\(?:cmidrule|cline|rowcolor|cellcolor|noalign|label|caption)(?:\([^)]*\)|\[[^\]]*\])*{_GROUP}"
)
_MULTICOLUMN = re.compile(rf"\\multicolumn\{{(\d\d?)\}}{_GROUP}\s*\{{(.*)\}}")
_MULTIROW = re.compile(rf"\\multirow(?:\[\w\])?\{{(\d\d?)\}}(?:{_GROUP}|\*)\s*\{{(.*)\}}")


def pasted_lines(text: str) -> tuple[str, Iterator[Line]] | None:
    """The form's name and its rows, if the text is Markdown or LaTeX."""
    top = text[: 2**16].splitlines()[:200]
    if _TABULAR.search(text) or sum("&" in x and x.rstrip().endswith("\\\\") for x in top) > 1:
        return "LaTeX", _latex(text)
    ruled = any("--" in line and _MARKDOWN_RULE.fullmatch(line) for line in top)
    if sum(line.lstrip().startswith("|") and line.rstrip().endswith("|") for line in top) > 1 or (
        ruled and sum("|" in line for line in top) > 2
    ):
        return "Markdown", _markdown(text)
    return None


def _markdown(text: str) -> Iterator[Line]:
    for number, line in enumerate(text.splitlines(), 1):
        if not _MARKDOWN_RULE.fullmatch(line):
            cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))
            yield number, tuple(cell.replace(r"\|", "|").strip() for cell in cells)


def _latex(text: str) -> Iterator[Line]:
    text = re.sub(r"(?<![\\\d])%.*", "", text)  # after a digit it is a forgotten backslash
    number = 1
    if begin := _TABULAR.search(text):
        columns = re.compile(rf"(?:\[\w\]|{_GROUP})*").match(text, begin.end())
        start = columns.end() if columns else begin.end()
        number += text.count("\n", 0, start)
        text = re.split(r"\\end\{(?:tabular|longtable|tblr)", text[start:], maxsplit=1)[0]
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
    """A line break inside braces belongs to its cell."""
    depth = start = 0
    for mark in re.finditer(r"\\\\(?:\[[\d.\-]+\w\w\])?|\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if mark[0].startswith("\\\\") and depth <= 0:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]
