"""Reduces a free reply to a code, by word patterns alone."""

from steelyard.humanlike.coding.coders import (
    code_closed,
    code_reply,
    code_trial,
    read_closed,
    read_reply,
)
from steelyard.humanlike.coding.priming import match_code
from steelyard.humanlike.coding.reading import OTHER, Reading
from steelyard.humanlike.coding.stimulus import Stimulus

__all__ = [
    "OTHER",
    "Reading",
    "Stimulus",
    "code_closed",
    "code_reply",
    "code_trial",
    "match_code",
    "read_closed",
    "read_reply",
]
