"""Token positions, found in the base and in the source separately."""

from collections.abc import Callable, Sequence

from steelyard.causal.causal_model import Setting

Encode = Callable[[str], Sequence[int]]
Position = Callable[[Setting, Encode], Sequence[int]]
"""From all of a prompt's variables and the tokenizer to indices into the unpadded prompt."""


def last_token(setting: Setting, encode: Encode) -> list[int]:
    return [len(encode(setting["raw_input"])) - 1]


def ending_at(end: Callable[[Setting], int], offset: int = 0) -> Position:
    """The last token of the prompt when it is cut after `end` characters, or one so far on."""

    def position(setting: Setting, encode: Encode) -> list[int]:
        return [len(encode(setting["raw_input"][: end(setting)])) - 1 + offset]

    return position
