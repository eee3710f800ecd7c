"""A View as GitHub's Markdown, short enough for a comment on a pull request.

A View holds users' and models' text, so nothing in it may become a link, a tag or a notification.
"""

import re

from steelyard.core.errors import count, printable
from steelyard.core.view import Grid, View

MAX_BYTES = 60_000
"""GitHub takes comments of up to 65,536 characters, and a workflow may add a few lines."""

_MAX_ROWS, _MAX_CELL, _MAX_PARAGRAPH = 30, 200, 2000

# GitHub finds these after it has undone escapes, so only a code span keeps them as they are:
# mentions, references to issues and commits, addresses, emoji and mathematics.
_ACTIVE = re.compile(r"[@#$]|://|www\.|gh-\d|[\da-f]{7}|:[\w+-]+:", re.IGNORECASE)
_MARKUP = re.compile(r"[\\`*~<>&]|\](?=[(\[:])|\[(?=[\^!])|(?<![^\W_])_|_(?![^\W_])")
_BLOCK_MARK = re.compile(r"^(\d*)([-+=.)\[])")


def markdown(view: View) -> str:
    """Write the verdict, or else the first table, and fold the other tables under it."""
    grids = [
        block
        for part in (view, *view.sections)
        for block in (*part.summary, *part.background, *part.details)
        if isinstance(block, Grid)
    ]
    if view.verdict:
        opening = [f"### {_text(view.verdict.title)}", _paragraph(view.verdict.caption)]
        opening += [_table(view.verdict), _paragraph(f"{view.title} · {view.subtitle}".strip(" ·"))]
    else:
        opening = [f"### {_text(view.title)}", _paragraph(view.subtitle)]
        opening += [_paragraph(": ".join(finding)) for finding in view.findings]
        opening += [_section(grids.pop(0))] if grids else []
    opening += [f"> {_paragraph(warning)}" for warning in view.warnings[:3]]
    closing = []
    if view.command:
        command = printable(view.command.text)[:_MAX_PARAGRAPH]
        fence = "``" + _fence(command)
        closing = [_paragraph(f"{view.command.purpose}:"), f"{fence}sh\n{command}\n{fence}"]

    room = MAX_BYTES - len("\n\n".join([*opening, *closing]).encode()) - 200
    folded, left_out = [], 0
    for block in [*(f"> {_paragraph(text)}" for text in view.warnings[3:]), *map(_section, grids)]:
        if (size := len(block.encode()) + 2) <= room:
            folded.append(block)
            room -= size
        else:
            left_out += 1
    if left_out:
        folded.append(f"Left out for length: {count(left_out, 'part')}. The report has them all.")
    if folded:
        folded = ["<details>\n<summary>Details</summary>", *folded, "</details>"]
    return "\n\n".join(filter(None, [*opening, *folded, *closing])) + "\n"


def _section(grid: Grid) -> str:
    parts = [f"#### {_text(grid.title)}", _table(grid), _paragraph(grid.caption)]
    return "\n\n".join(filter(None, parts))


def _table(grid: Grid) -> str:
    if not grid.rows:
        return ""
    header = grid.header or [""] * len(grid.rows[0])
    rule = ["---", *["--:" if grid.numeric else "---"] * (len(header) - 1)]
    lines = [_row([*map(_text, header)]), _row(rule)]
    room = MAX_BYTES // 4
    for row in grid.rows[:_MAX_ROWS]:
        line = _row([*map(_text, row)])
        if (room := room - len(line.encode())) < 0:
            break
        lines.append(line)
    if more := len(grid.rows) + 2 - len(lines):
        lines.append(_row([f"and {more:,} more", *[""] * (len(header) - 1)]))
    return "\n".join(lines)


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _paragraph(text: str) -> str:
    """Escape text that begins a line, where a hyphen or a number could start a list."""
    return _BLOCK_MARK.sub(r"\1\\\2", _text(text, _MAX_PARAGRAPH))


def _text(text: str, width: int = _MAX_CELL) -> str:
    """Escape text so that it shows as it is, on one line."""
    text = printable(" ".join(text.split()))
    text = text if len(text) <= width else text[: width - 1] + "…"
    # A bar would end a table's cell even inside a code span.
    return "&#124;".join(" ".join(map(_word, part.split(" "))) for part in text.split("|"))


def _word(word: str) -> str:
    if not _ACTIVE.search(word):
        return _MARKUP.sub(r"\\\g<0>", word)
    fence, space = _fence(word), " " * ("`" in word)
    return f"{fence}{space}{word}{space}{fence}"


def _fence(text: str) -> str:
    """Give a run of backticks that is longer than any in the text."""
    return "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
