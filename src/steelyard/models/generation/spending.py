"""Counting the tokens that a run uses, and what they cost."""

from typing_extensions import TypedDict


class Usage(TypedDict, total=False):
    """The tokens of a run, and their cost if prices were given."""

    prompt_tokens: int
    answer_tokens: int
    thinking_tokens: int
    cost: float
