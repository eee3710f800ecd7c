"""Setting aside what a reasoning model says to itself."""

from steelyard.core.errors import SteelyardError, quote
from steelyard.models.generation.thinking import after_thinking


def after_reasoning(response: str | None) -> str:
    """What follows the last closing think tag; nothing if the model never stopped thinking."""
    if response is None:
        return ""
    if not isinstance(response, str):
        raise SteelyardError(f"A response is text or None, not {quote(response)}.")
    return after_thinking(response)
