"""Setting aside what a reasoning model says to itself."""

import re

from steelyard.core.errors import SteelyardError, quote

_OPENS = re.compile(r"<(?:think|thinking|thought|reasoning)>|\[think\]", re.IGNORECASE)
_CLOSES = re.compile(r"</(?:think|thinking|thought|reasoning)>|\[/think\]", re.IGNORECASE)


def after_reasoning(response: str | None) -> str:
    """What follows the last closing think tag; nothing if the model never stopped thinking."""
    if response is None:
        return ""
    if not isinstance(response, str):
        raise SteelyardError(f"A response is text or None, not {quote(response)}.")
    if "<" not in response and "[" not in response:
        return response
    reply = _CLOSES.split(response)[-1]
    return "" if _OPENS.search(reply) else reply
