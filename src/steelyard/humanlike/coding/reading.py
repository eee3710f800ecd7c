"""What a coder returns."""

from typing import NamedTuple

OTHER = "Other"
"""The code of a reply that gives both answers or neither, refuses, or is empty."""


class Reading(NamedTuple):
    code: str
    decided: bool = False
    """Whether the code stands whatever text is appended to the reply."""
