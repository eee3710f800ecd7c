"""The coder of each experiment."""

import re
from collections.abc import Callable, Mapping

from steelyard.core.errors import choose
from steelyard.humanlike.coding import options
from steelyard.humanlike.coding.reading import OTHER, Reading
from steelyard.humanlike.coding.stimulus import Fields, Stimulus, stem


def _first(answers: Mapping[str, str], reply: str) -> Reading:
    codes = {text.casefold(): code for text, code in answers.items()}
    found = re.search(rf"\b({'|'.join(map(re.escape, codes))})\b", reply.casefold())
    return Reading(codes[found[1]], found.end() < len(reply)) if found else Reading(OTHER)


def _dative(fields: Fields, reply: str) -> Reading:
    rest = reply.split(stem(fields.text("fragment")))[-1]
    double = re.search(r"\w (?:a|an|the|his|her) ", rest)
    return Reading("PO" if " to " in rest else "DO" if double else OTHER)


def _associate(fields: Fields, reply: str) -> Reading:
    senses = dict.fromkeys(fields.words("unprimed_words"), "0")
    return _first(senses | dict.fromkeys(fields.words("primed_words"), "1"), reply)


CODERS: dict[str, Callable[[Fields, str], Reading]] = {
    "E1": lambda fields, reply: _first(options.shapes(fields), reply),
    "E2": lambda fields, reply: _first(options.name_pronouns(fields), reply),
    "E3": lambda fields, reply: _first(options.word_forms(fields), reply),
    "E4": _associate,
    "E5": _dative,
    "E6": lambda fields, reply: _first(options.holders(fields), reply),
    "E7": lambda fields, reply: _first(options.yes_no(fields), reply),
    "E8": lambda _, reply: Reading("1" if "wrong" in reply.lower() else "0" if reply else OTHER),
    "E9": lambda fields, reply: _first(options.role_pronouns(fields), reply),
    "E10": lambda fields, reply: _first(options.yes_no_unknown(fields), reply),
}


def read_reply(experiment: str, stimulus: Stimulus | Mapping[str, object], reply: str) -> Reading:
    """The code of a reply, and whether more text could still change it."""
    key = choose("experiment", experiment, CODERS)
    return CODERS[key](Fields(key, stimulus), reply)


def code_reply(experiment: str, stimulus: Stimulus | Mapping[str, object], reply: str) -> str:
    """The code of one reply to a stimulus of the experiment `E1` to `E10`."""
    return read_reply(experiment, stimulus, reply).code


def read_closed(answers: Mapping[str, str], reply: str) -> Reading:
    """Read a reply to any closed question, given its answers as text -> code."""
    return _first(answers, reply)


def code_closed(answers: Mapping[str, str], reply: str) -> str:
    """The code of the answer that a reply asserts, given the answers as text -> code."""
    return read_closed(answers, reply).code


def match_code(prime: str, target: str) -> str:
    """Upstream's code for a priming trial: whether both completions have the same structure."""
    return "1" if prime == target else "0"
