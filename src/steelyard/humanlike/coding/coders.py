"""The coder of each experiment."""

import math
import string
from collections.abc import Callable, Mapping

from steelyard.core.errors import SteelyardError, choose, quote
from steelyard.core.result import choose_protocol
from steelyard.humanlike.coding import options
from steelyard.humanlike.coding.associates import read_associate
from steelyard.humanlike.coding.closed import read_choice
from steelyard.humanlike.coding.illusions import read_objection
from steelyard.humanlike.coding.priming import read_structure, read_trial
from steelyard.humanlike.coding.pronouns import read_cause, read_gender
from steelyard.humanlike.coding.reading import OTHER, Reading
from steelyard.humanlike.coding.stimulus import Fields, Stimulus, stem

Coder = Callable[[Fields, str], Reading]
MAX_ANSWERS = 1000


def _closed(answers: Callable[[Fields], dict[str, str]], *echoed: str) -> Coder:
    def read(fields: Fields, reply: str) -> Reading:
        return read_choice(answers(fields), reply, shown=map(fields.get, echoed))

    return read


def _read_word_form(fields: Fields, reply: str) -> Reading:
    fragment = stem(fields.get("fragment"))
    ending = " ".join(fragment.split()[-3:])  # still there when the rest is reworded
    return read_choice(options.word_forms(fields), reply, shown=(fragment, ending), numbered=True)


CODERS: dict[str, Coder] = {
    "E1": _closed(options.shapes),
    "E2": read_gender,
    "E3": _read_word_form,
    "E4": read_associate,
    "E5": read_structure,
    "E6": _closed(options.holders_and_heads, "sentence", "question"),
    "E7": _closed(options.yes_no, "sentence", "question"),
    "E8": read_objection,
    "E9": read_cause,
    "E10": _closed(options.yes_no_unknown, "passage", "question"),
}


def code_reply(
    experiment: str,
    stimulus: Stimulus | Mapping[str, object],
    reply: str,
    *,
    protocol: str = "corrected",
) -> str:
    """The code of one reply to a stimulus of the experiment `E1` to `E10`.

    The protocol "upstream" changes E1 and E10, the two whose published rules are known to differ.
    """
    return read_reply(experiment, stimulus, reply, protocol=protocol).code


def read_reply(
    experiment: str,
    stimulus: Stimulus | Mapping[str, object],
    reply: str,
    *,
    protocol: str = "corrected",
) -> Reading:
    """The code of a reply, and whether more text could still change it."""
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


def _read_whole_shape(reply: str) -> Reading:
    """Upstream's E1: the whole reply is one option, give or take quotes and a stop."""
    answer = reply.strip(string.whitespace + "\"'.").capitalize()
    shapes = ("Round", "Spiky")
    if answer in shapes:
        return Reading(answer)
    return Reading(OTHER, not any(shape.startswith(answer) for shape in shapes))


def code_trial(stimulus: Stimulus | Mapping[str, object], reply: str) -> tuple[str, str]:
    """The structures of the prime and the target, in a reply that completes both of E5's."""
    trial = read_trial(Fields("E5", stimulus), _text(reply))
    return trial.prime, trial.target


def code_closed(answers: Mapping[str, str], reply: str) -> str:
    """The code of the answer that a reply asserts, given any question's answers as text -> code."""
    return read_closed(answers, reply).code


def read_closed(answers: Mapping[str, str], reply: str) -> Reading:
    """As `code_closed`, with whether more text could still change the code."""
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
    """Tables hand over an empty reply as None or NaN, and an option's number as an integer."""
    if reply is None or (isinstance(reply, float) and math.isnan(reply)):
        return ""
    if type(reply) is int:
        return str(reply)
    if not isinstance(reply, str):
        raise SteelyardError(f"A reply should be text, not {quote(reply)}.")
    return reply
