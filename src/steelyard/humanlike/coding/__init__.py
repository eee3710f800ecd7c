"""Reduces a free reply to a code, by word patterns alone."""

from steelyard.humanlike.coding.coders import (
    code_closed,
    code_reply,
    code_trial,
    read_closed,
    read_reply,
)
from steelyard.humanlike.coding.datives import match_code
from steelyard.humanlike.coding.stimuli import Stimulus
from steelyard.humanlike.coding.text import OTHER, Coding

__all__ = [
    "OTHER",
    "Coding",
    "Stimulus",
    "code_closed",
    "code_reply",
    "code_trial",
    "match_code",
    "read_closed",
    "read_reply",
]
