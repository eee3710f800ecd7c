"""Guessing a greedy reply's next tokens, so that one step can confirm several.

Replies quote their prompts, repeat themselves, and resemble the replies to other wordings of the
question. A guess is what followed the longest earlier occurrence of the reply's last tokens. The
model still chooses every token, so a wrong guess costs time and nothing else.
"""

from collections.abc import Sequence

_LEAST_MATCH = 3
_MOST_TOKENS = 12
_REMEMBERED_TOKENS = 20_000


class Drafter:
    """Tokens are held as characters, for the sake of `str.rfind`."""

    def __init__(self) -> None:
        self._replies = ""

    def remember(self, tokens: Sequence[int]) -> None:
        self._replies = (self._replies + _text(tokens))[-_REMEMBERED_TOKENS:]

    def guess(self, tokens: Sequence[int]) -> list[int]:
        """The longer the match, the further it is trusted."""
        text = self._replies + _text(tokens)
        matched, end = 0, len(text) - 1
        for length in range(_LEAST_MATCH, min(2 * _MOST_TOKENS, len(tokens)) + 1):
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                break
            matched, end = length, start + length
        # A match that runs into the present is a loop, and goes round again.
        following = text[end : end + _MOST_TOKENS] * _MOST_TOKENS
        return [ord(character) for character in following[: matched // 2]]


def _text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))
