"""Braces and boxes in LaTeX, found in one pass."""

import re

_BRACE = re.compile(r"[{}]")
_BRACE_OR_ESCAPE = re.compile(r"\\[\\{}]|[{}]")


def closing_braces(text: str, *, escapes: bool = True) -> dict[int, int]:
    """The position of each opening brace that is closed, to that of its closing brace.

    With `escapes`, `\\{` and `\\}` are characters and not braces, as they are for TeX.
    """
    opened, closing = [], {}
    for found in (_BRACE_OR_ESCAPE if escapes else _BRACE).finditer(text):
        if found[0] == "{":
            opened.append(found.start())
        elif found[0] == "}" and opened:
            closing[opened.pop()] = found.start()
    return closing


def closing_brace(text: str) -> int | None:
    """Where the brace that begins the text is closed. An escaped brace counts as a brace."""
    depth = 0
    for found in _BRACE.finditer(text if text.startswith("{") and "}" in text else ""):
        depth += 1 if found[0] == "{" else -1
        if depth == 0:
            return found.start()
    return None


def outermost(text: str, opener: re.Pattern[str], *, escapes: bool = True) -> list[str]:
    """The contents of each complete group that `opener`, which ends in `{`, begins."""
    closing = closing_braces(text, escapes=escapes)
    contents, reached = [], 0
    for found in opener.finditer(text):
        if found.start() >= reached and found.end() - 1 in closing:
            reached = closing[found.end() - 1]
            contents.append(text[found.end() : reached])
    return contents
