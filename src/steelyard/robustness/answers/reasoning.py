"""Setting aside what a reasoning model says to itself."""

import re

_OPENS = re.compile(r"<(?:think|thinking|thought|reasoning)>|\[think\]", re.IGNORECASE)
_CLOSES = re.compile(r"</(?:think|thinking|thought|reasoning)>|\[/think\]", re.IGNORECASE)


def after_reasoning(response: str | None) -> str:
    """What follows the last closing think tag; nothing if the model never stopped thinking."""
    if not response:
        return ""
    if "<" not in response and "[" not in response:
        return response
    reply = _CLOSES.split(response)[-1]
    return "" if _OPENS.search(reply) else reply
