"""Finding where a reply gives the answer that was read in it, so that a page can mark it."""

import re
from collections.abc import Callable, Sequence

from steelyard.models.generation.thinking import last_mark

Span = tuple[int, int]

_SEARCHED, _MOST_TRIED, _LONGEST, _LEAD = 20_000, 30, 300, 200
_MARKUP = r"[\s*_`$\"'{}]{0,6}"
_SENTENCE_END = re.compile(r"[.!?](?=\s|$)|\n|$")
_SENTENCE_START = re.compile(r"(?s).*(?:[.!?]\s|[^\s:][ *]*\n)")


def answer_start(reply: str) -> int:
    """Give the position at which a reply's thinking is over."""
    mark = last_mark(reply)
    return mark.end if mark else 0


def locate(reply: str, spellings: Sequence[str], says_it: Callable[[str], bool]) -> Span | None:
    """Find the last mention of the answer whose sentence, read alone, gives that answer.

    Failing that, a mention is taken if it is the only one. `spellings` are in order of preference.
    """
    start = max(answer_start(reply), len(reply) - _SEARCHED)
    only = None
    for spelling in spellings:
        mentions = [found.span() for found in _loosely(spelling).finditer(reply, start)]
        for begins, ends in reversed(mentions[-_MOST_TRIED:]):
            earliest = max(start, begins - _LEAD)
            before = _SENTENCE_START.match(reply, earliest, begins)
            after = _SENTENCE_END.search(reply, ends, ends + _LEAD)
            if after and says_it(reply[before.end() if before else earliest : after.end()]):
                return begins, ends
        if len(mentions) == 1:
            only = only or mentions[0]
    return only


def _loosely(spelling: str) -> re.Pattern[str]:
    """Match an answer as a whole word, with any spacing and markup between its parts."""
    parts = re.findall(r"\w+|\S", spelling) if len(spelling) <= _LONGEST else []
    if not parts:
        return re.compile("(?!)")
    escaped = ("['\u2019]" if part == "'" else re.escape(part) for part in parts)
    before = r"(?<![A-Za-z0-9])" if re.match("[A-Za-z0-9]", parts[0]) else ""
    after = r"(?![A-Za-z0-9])" if re.match("[A-Za-z0-9]", parts[-1][-1]) else ""
    return re.compile(before + _MARKUP.join(escaped) + after)
