"""The marks around what a reasoning model says to itself, which is never its answer."""

import re
from collections.abc import Iterator
from typing import NamedTuple

THINKING_TOKENS = 16_384
"""The room for thinking that a reply gets beside the default limit of its answer."""

MARK_ENDS = ">]▷"
"""The last characters of the marks that a model can write."""

_NAME = r"(?:\w{1,8}:)?(?:think|thinking|thoughts?|reasoning)"
_CLOSING = (
    rf"<\|?/{_NAME}\|?>|<\|?(?:end_(?:of_)?{_NAME}|{_NAME}_end)\|?>|\[/think\]|◁/think▷"
    r"|<\|inner_suffix\|>|<channel\|>"
    r"|<\|channel\|>\s?final\s?(?:<\|constrain\|>\s?\w{1,16}\s?)?<\|message\|>"
)
_OPENING = (
    rf"<\|?(?:(?:begin|start)_(?:of_)?)?{_NAME}(?:_begin|_start)?\|?>|\[think\]|◁think▷"
    r"|<\|inner_prefix\|>|<\|channel\|?>"
)
# Of gpt-oss's channels, a server that drops special tokens leaves only the names.
_BARE_OPENING, _BARE_CLOSING = re.compile(r"\s*analysis(?=[A-Z])"), "assistantfinal"
# The look-ahead passes quickly over a reply that is nothing but brackets.
_MARK = re.compile(
    rf"(?=<\|?/?\w|\[/?t|◁|as)(?:({_CLOSING}|{_BARE_CLOSING})|{_OPENING})", re.IGNORECASE
)
_FIRST_WORDS = re.compile(r"[\w\s,.']{0,30}(?:<\|message\|>)?\s*")
_PROMPT_END, _NEAR_THE_END = 100, 100_000  # characters


class Mark(NamedTuple):
    start: int
    end: int
    closes: bool


def marks(text: str) -> Iterator[Mark]:
    """Each place where thinking begins or ends, in order."""
    if bare := _BARE_OPENING.match(text):
        yield Mark(*bare.span(), closes=False)
    if any(sign in text for sign in ("<", "[", "◁", _BARE_CLOSING)):  # quicker than the pattern
        for found in _MARK.finditer(text):
            yield Mark(*found.span(), closes=bool(found[1]))


def last_mark(text: str) -> Mark | None:
    """It looks near the end first, since a model that loops may write a million marks."""
    start = len(text) - _NEAR_THE_END
    if start > 0 and (mark := max(marks(text[start:]), default=None)) and mark.start > 0:
        return Mark(start + mark.start, start + mark.end, mark.closes)
    return max(marks(text), default=None)


def after_thinking(text: str) -> str:
    """What follows the last closing mark; nothing if the model never stopped thinking."""
    if (mark := last_mark(text)) is None:
        return text
    return text[mark.end :] if mark.closes else ""


def outside_thinking(text: str) -> str:
    """As `after_thinking`, but what the model said before it began to think is kept."""
    kept: list[str] = []
    start, is_thinking = 0, False
    for mark in marks(text):
        if mark.closes and not is_thinking:  # the chat template opened it
            kept.clear()
        elif not is_thinking:
            kept.append(text[start : mark.start])
        start, is_thinking = mark.end, not mark.closes
    return "\n".join(kept if is_thinking else [*kept, text[start:]])


def opens_thinking(prompt: str) -> bool:
    """Whether a prompt under its chat template leaves the model in the midst of thinking."""
    mark = last_mark(end := prompt[-_PROMPT_END:])
    return bool(mark and not mark.closes and _FIRST_WORDS.fullmatch(end, mark.end))


def ends_in_thinking(reply: str) -> bool:
    mark = last_mark(reply)
    return mark is not None and not mark.closes


def begins_in_thinking(reply: str) -> bool:
    """Whether a reply closes thinking that it never opened."""
    first = next(marks(reply), None)
    return first is not None and first.closes
