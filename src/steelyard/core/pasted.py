"""Tables pasted from a README or a paper. Markup inside the cells is left to the caller."""

import re
from collections.abc import Iterator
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


Tables = list[tuple[str, list[Line]]]
"""Each table of a document, with the heading that it stands under if it has one."""


def pasted_tables(text: str, *, is_document: bool = False) -> tuple[str, Tables] | None:
    """The form's name and its tables, if the text is Markdown or LaTeX.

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


def _markdown_tables(text: str) -> Tables:
    """Rows with a rule among them begin a table. Others continue one, unless they are prose."""
    tables: Tables = []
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
    """A line break inside braces belongs to its cell."""
    depth = start = 0
    for mark in re.finditer(r"\\\\(?:\[[\d.\-]+\w\w\])?|\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
        if mark[0].startswith("\\\\") and depth <= 0:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]
