"""The answers that a stimulus allows, as text -> code, in the order in which they are shown."""

import re

from steelyard.core.errors import SteelyardError, quote
from steelyard.humanlike.coding.stimulus import Fields

_INSTRUMENT = re.compile(
    r"\b(?!(?:the|an?) )([\w'-]+) [\w'-]+(?: at| on| to| up| down| out| off| over| for)? "
    r"(?:the|an?|one) (?:[\w'-]+ ){0,3}?([\w'-]+) with\b",
    re.I,
)


def shapes(fields: Fields) -> dict[str, str]:
    return _as_shown(fields, {"Round": "Round", "Spiky": "Spiky"})


def word_forms(fields: Fields) -> dict[str, str]:
    shown = fields.words("options") or tuple(filter(None, map(fields.get, ("field2", "field3"))))
    short, long, order = fields.get("short"), fields.get("long"), fields.get("order").upper()
    if not (short and long):
        if len(shown) != 2:
            raise fields.missing("short", "long")
        by_order = {"SL": shown, "LS": shown[::-1]}
        short, long = by_order.get(order) or sorted(shown, key=len)
    _require_distinct(fields, short, long)
    if not shown and order == "LS":
        return {long: "Long", short: "Short"}
    return _as_shown(fields, {short: "Short", long: "Long"}, shown)


def holders(fields: Fields) -> dict[str, str]:
    """Who had the thing: the subject if "with" attaches to the verb, else the object."""
    subject, patient = fields.get("subject"), fields.get("object")
    if not (subject and patient):
        found = _INSTRUMENT.search(fields.get("sentence")[:2000])
        if not found:
            raise fields.missing("subject", "object")
        subject, patient = found.groups()
    subject, patient = (re.sub(r"(?i)^(?:the|an?) ", "", noun) for noun in (subject, patient))
    _require_distinct(fields, subject, patient)
    return _as_shown(fields, {subject: "VP", patient: "NP"})


def holders_and_heads(fields: Fields) -> dict[str, str]:
    """Also "officer" for "police officer", where the other is no officer."""
    whole = holders(fields)
    heads = {noun.split()[-1].casefold(): code for noun, code in whole.items()}
    return whole | heads if len(heads) == 2 else whole


def yes_no(fields: Fields) -> dict[str, str]:
    return _as_shown(fields, {"Yes": "1", "No": "0"})


def yes_no_unknown(fields: Fields) -> dict[str, str]:
    return yes_no(fields) | {"Don't know": "0"}


def name_pronouns(_: Fields) -> dict[str, str]:
    return {"she": "Female", "her": "Female", "he": "Male", "his": "Male"}


def role_pronouns(fields: Fields) -> dict[str, str]:
    order = fields.text("order")
    if order.upper() not in ("MF", "FM"):
        raise SteelyardError(
            f"The order of an E9 stimulus is MF (a man, then a woman) or FM, not {quote(order)}."
        )
    male, female = ("Subject", "Object") if order.upper() == "MF" else ("Object", "Subject")
    return {"she": female, "her": female, "he": male, "his": male}


def _as_shown(fields: Fields, pair: dict[str, str], shown: tuple[str, ...] = ()) -> dict[str, str]:
    shown = shown or fields.words("options")
    second = list(pair)[1]
    swapped = bool(shown) and shown[0].casefold() == second.casefold()
    return dict(reversed(pair.items())) if swapped else pair


def _require_distinct(fields: Fields, first: str, second: str) -> None:
    if first.casefold() == second.casefold():
        raise SteelyardError(
            f"Both answers of an {fields.experiment} stimulus are {quote(first)}, "
            "so no reply could tell them apart."
        )
