"""Reduce a reply to a code by word patterns alone, with the coder that its experiment uses."""

import math
import string
from collections.abc import Callable, Mapping

from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.result import choose_protocol
from steelyard.humanlike.coding.closed import read_choice, read_objection
from steelyard.humanlike.coding.datives import read_structure, read_trial
from steelyard.humanlike.coding.inputs import (
    ANSWERS,
    OTHER,
    AnyStimulus,
    Coding,
    Fields,
    holders_and_heads,
    stem,
)
from steelyard.humanlike.coding.single_word import read_associate, read_cause, read_gender

Coder = Callable[[Fields, str], Coding]
MAX_ANSWERS = 1000


def _closed(answers: Callable[[Fields], dict[str, str]], *echoed: str) -> Coder:
    return lambda fields, reply: read_choice(answers(fields), reply, shown=map(fields.get, echoed))


def _read_word_form(fields: Fields, reply: str) -> Coding:
    fragment = stem(fields.get("fragment"))
    ending = " ".join(fragment.split()[-3:])  # still there when the rest is reworded
    return read_choice(ANSWERS["E3"](fields), reply, shown=(fragment, ending), numbered=True)


CODERS: dict[str, Coder] = {
    "E1": _closed(ANSWERS["E1"]),
    "E2": read_gender,
    "E3": _read_word_form,
    "E4": read_associate,
    "E5": read_structure,
    "E6": _closed(holders_and_heads, "sentence", "question"),
    "E7": _closed(ANSWERS["E7"], "sentence", "question"),
    "E8": read_objection,
    "E9": read_cause,
    "E10": _closed(ANSWERS["E10"], "passage", "question"),
}


def code_reply(
    experiment: str, stimulus: AnyStimulus, reply: str, *, protocol: str = "corrected"
) -> str:
    """Code one reply to a stimulus of one of the experiments `E1` to `E10`.

    The protocol "upstream" changes E1 and E10, the two whose published rules are known to differ.
    """
    return read_reply(experiment, stimulus, reply, protocol=protocol).code


def read_reply(
    experiment: str, stimulus: AnyStimulus, reply: str, *, protocol: str = "corrected"
) -> Coding:
    """Code a reply as `code_reply` does, and tell whether more text could change the code."""
    known = isinstance(experiment, str) and experiment in CODERS
    key = experiment if known else choose("experiment", experiment, CODERS)
    fields, text = Fields(key, stimulus), _text(reply)
    strict = protocol != "corrected" and choose_protocol(protocol) == "upstream"
    if strict and key == "E1":
        return _read_whole_shape(text)
    reading = CODERS[key](fields, text)
    if strict and key == "E10" and reading.code == OTHER:
        return reading._replace(code="0")
    return reading


def _read_whole_shape(reply: str) -> Coding:
    """Code E1 as upstream does: the whole reply must be an option, quotes and full stop aside."""
    answer = reply.strip(string.whitespace + "\"'.").capitalize()
    shapes = ("Round", "Spiky")
    if answer in shapes:
        return Coding(answer)
    return Coding(OTHER, not any(shape.startswith(answer) for shape in shapes))


def code_trial(stimulus: AnyStimulus, reply: str) -> tuple[str, str]:
    """Code both the prime and the target in a reply that completes E5's two fragments."""
    trial = read_trial(Fields("E5", stimulus), _text(reply))
    return trial.prime, trial.target


def code_closed(answers: Mapping[str, str], reply: str) -> str:
    """Code a reply to any closed question, given its `answers` as text -> code."""
    return read_closed(answers, reply).code


def read_closed(answers: Mapping[str, str], reply: str) -> Coding:
    """Code a reply as `code_closed` does, and tell whether more text could change the code."""
    if not 0 < len(answers) <= MAX_ANSWERS:
        raise SteelyardError(
            f"A closed question has 1 to {MAX_ANSWERS:,} answers, not {len(answers):,}."
        )
    codes: dict[str, str] = {}
    for text, code in answers.items():
        if not isinstance(text, str) or not any(map(str.isalnum, text)):
            raise SteelyardError(
                f"An answer needs a letter or a digit, and {quote(text)} has none."
            )
        if codes.setdefault(text.strip().casefold(), code) != code:
            raise SteelyardError(f"The answer {quote(text)} is listed twice, with different codes.")
    return read_choice(answers, _text(reply))


def _text(reply: object) -> str:
    """Read a reply as text. A table may give None or NaN for none, or an option's number."""
    if reply is None or (isinstance(reply, float) and math.isnan(reply)):
        return ""
    if type(reply) is int:
        return str(reply)
    if not isinstance(reply, str):
        raise SteelyardError(f"A reply should be text, not {quote(reply)}.")
    return reply
