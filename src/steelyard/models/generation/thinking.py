"""Finding the marks, such as `<think>`, that separate a model's thinking from its answer."""

import re
from collections.abc import Iterator
from typing import NamedTuple

THINKING_TOKENS = 16_384
"""The default number of tokens that a reply may spend on thinking, beside those of its answer."""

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
# A server that drops special tokens leaves only the names of gpt-oss's channels.
_BARE_OPENING, _BARE_CLOSING = re.compile(r"\s*analysis(?=[A-Z])"), "assistantfinal"
# The look-ahead passes quickly over a reply that is nothing but brackets.
_MARK = re.compile(
    rf"(?=<\|?/?\w|\[/?t|◁|as)(?:({_CLOSING}|{_BARE_CLOSING})|{_OPENING})", re.IGNORECASE
)
_FIRST_WORDS = re.compile(r"[\w\s,.']{0,30}(?:<\|message\|>)?\s*")
# What is left of a channel's header after its opening mark, and before the next mark.
_HEADER = re.compile(r"\s?(?:(?:analysis|commentary)\s?<\|message\|>|thought\n)")
_TRAILER = "<|end|><|start|>assistant"
_PROMPT_END, _NEAR_THE_END = 100, 100_000  # characters


class ThinkingMark(NamedTuple):
    """The span of a mark in a text, and whether it closes thinking or opens it."""

    start: int
    end: int
    closes: bool


def marks(text: str) -> Iterator[ThinkingMark]:
    """Yield each mark that opens or closes thinking, in order."""
    if bare := _BARE_OPENING.match(text):
        yield ThinkingMark(*bare.span(), closes=False)
    if any(sign in text for sign in ("<", "[", "◁", _BARE_CLOSING)):  # quicker than the pattern
        for found in _MARK.finditer(text):
            yield ThinkingMark(*found.span(), closes=bool(found[1]))


def last_mark(text: str) -> ThinkingMark | None:
    """Find the last mark, looking near the end first: a model that loops may write millions."""
    start = len(text) - _NEAR_THE_END
    if start > 0 and (mark := max(marks(text[start:]), default=None)) and mark.start > 0:
        return ThinkingMark(start + mark.start, start + mark.end, mark.closes)
    return max(marks(text), default=None)


def after_thinking(text: str) -> str:
    """Return the text after the last closing mark, or nothing if the thinking never ended."""
    if (mark := last_mark(text)) is None:
        return text
    return text[mark.end :] if mark.closes else ""


def outside_thinking(text: str) -> str:
    """Return all the text outside thinking, including any that came before it began."""
    kept: list[str] = []
    start, is_thinking = 0, False
    for mark in marks(text):
        if mark.closes and not is_thinking:  # the chat template opened it
            kept.clear()
        elif not is_thinking:
            kept.append(text[start : mark.start])
        start, is_thinking = mark.end, not mark.closes
    return "\n".join(kept if is_thinking else [*kept, text[start:]])


def without_marks(thought: str) -> str:
    """Return thinking as a reader would want it, with a blank line where a mark was within it."""
    if thought.endswith(_BARE_CLOSING):
        thought = thought.removeprefix("analysis")
    pieces, start = [], 0
    for mark in marks(thought):
        pieces.append(thought[start : mark.start].removesuffix(_TRAILER))
        header = _HEADER.match(thought, mark.end)
        start = header.end() if header else mark.end
    return "\n\n".join(filter(None, map(str.strip, [*pieces, thought[start:]])))


def opens_thinking(prompt: str) -> bool:
    """Tell whether a prompt under its chat template ends inside an open mark."""
    mark = last_mark(end := prompt[-_PROMPT_END:])
    return bool(mark and not mark.closes and _FIRST_WORDS.fullmatch(end, mark.end))


def ends_in_thinking(reply: str) -> bool:
    """Tell whether a reply's last mark leaves its thinking open."""
    mark = last_mark(reply)
    return mark is not None and not mark.closes


def begins_in_thinking(reply: str) -> bool:
    """Tell whether a reply closes thinking that it never opened."""
    first = next(marks(reply), None)
    return first is not None and first.closes
