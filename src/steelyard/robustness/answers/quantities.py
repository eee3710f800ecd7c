"""Single values: numbers and expressions with their units, numerals in a base, and words."""

import re
from dataclasses import dataclass

from steelyard.robustness.answers.algebra.latex import parse
from steelyard.robustness.answers.algebra.tree import NoValueError, Tree
from steelyard.robustness.answers.algebra.values import equal

_UNITS = {
    "mm": "mm|millimet(?:er|re)s?",
    "cm": "cm|centimet(?:er|re)s?",
    "m": "m|met(?:er|re)s?",
    "km": "km|kilomet(?:er|re)s?",
    "in": "in|inch(?:es)?",
    "ft": "ft|f(?:oo|ee)t",
    "yd": "yds?|yards?",
    "mi": "mi|miles?",
    "g": "g|grams?",
    "kg": "kg|kilograms?",
    "lb": "lbs?|pounds?",
    "oz": "oz|ounces?",
    "ml": "ml|millilit(?:er|re)s?",
    "l": "l|lit(?:er|re)s?",
    "s": "s|secs?|seconds?",
    "min": "mins?|minutes?",
    "h": "h|hrs?|hours?",
    "day": "days?",
    "week": "weeks?",
    "month": "months?",
    "year": "years?",
    "cent": "cents?",
    "dollar": "dollars?|usd",
    "am": r"a\.?m",
    "pm": r"p\.?m",
    "mph": "mph",
    "rad": "rad|radians?",
    "sq": "sq",
}
_UNIT = re.compile(
    "|".join(f"(?P<_{name}>{spellings})" for name, spellings in _UNITS.items()), re.I
)
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# Words that make the number before them something other than the answer.
_NOT_A_UNIT = re.compile(
    r"\b(?:not|or|more|less|fewer|least|most|than|plus|minus|squared|cubed|factorial|halves|"
    r"thirds?|quarters|fourths?|fifths?|tenths?|hundredths?)\b"
)
_TRAILING_WORDS = re.compile(
    r"(?P<value>.*?[\d})\]!%\u00b0]|.*?\\pi) ?(?P<words>[A-Za-z](?:[A-Za-z ./'-]|\^ ?\{?[23]\}?)*)"
)
_BASE = re.compile(r"\(?(-?[0-9A-Z]+(?:\.[0-9A-Z]+)?)\)? ?(?:_ ?\{? ?(\w+) ?\}?|\(?base (\d+)\)?)")
_REPEATING = re.compile(r"(?<!\d)(\d*)\.(\d*) ?\\(?:overline|bar|dot) ?(?:\{(\d+)\}|(\d))")
_MIXED = re.compile(
    r"(?<![\w.^_/}])(\d+)(?: ?\\frac ?(?:\{(\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))| (\d+)/(\d+))"
)


@dataclass(frozen=True)
class Quantity:
    text: str
    """Without its unit."""
    unit: str | None = None
    """Only a unit that we know, or the base of a numeral."""


def same_quantity(first: str, second: str) -> bool:
    """A unit or a base may be left out, but two that are given must be the same."""
    if _is_prose(first) or _is_prose(second):
        return _letters(first) == _letters(second)
    if first.replace(" ", "") == second.replace(" ", ""):
        return True
    a, b = _quantity(first), _quantity(second)
    if a.unit and b.unit and a.unit != b.unit:
        return False
    if ":" in a.text and ":" in b.text:
        # As quotients, the times 4:30 and 2:15 would be equal.
        left, right = a.text.split(":"), b.text.split(":")
        return len(left) == len(right) and all(map(_same_value, left, right))
    return _same_value(a.text, b.text) or _same_value(first, second)


def expression(text: str) -> Tree:
    """The tree of a tidied answer, in which a percentage is a fraction and angles are radians."""
    text = _MIXED.sub(_mixed_number, _REPEATING.sub(_repeating_decimal, text))
    # Whoever writes 3/4x means three quarters of x.
    text = re.sub(r"(?<![\w.^/])(\d+)/(\d+)(?= ?(?:[a-z(]|\\pi|\\sqrt))", r"(\1/\2)", text)
    return parse(text.replace("%", "(1/100)").replace("\u00b0", "(\\pi/180)"))


def _same_value(a: str, b: str) -> bool:
    if a.replace(" ", "") == b.replace(" ", ""):
        return True
    readings = [(a, b)]
    # 50% is 1/2, and also 50 where the question asks for a percentage; so too for degrees.
    for sign in "%\u00b0":
        if (sign in a) != (sign in b):
            readings.append((a.replace(sign, ""), b.replace(sign, "")))
    return any(_equal(*reading) for reading in readings)


def _equal(a: str, b: str) -> bool:
    try:
        return equal(expression(a), expression(b))
    except NoValueError:
        return False


def _quantity(text: str) -> Quantity:
    if (numeral := _BASE.fullmatch(text)) and re.search(r"\d|[A-F]{2}", numeral[1]):
        return Quantity(numeral[1], f"base {numeral[2] or numeral[3]}")
    found = _TRAILING_WORDS.fullmatch(text)
    if found is None:
        return Quantity(text)
    value, words = found["value"], re.findall(r"[a-z]+(?:\.m)?", found["words"].lower())
    if words[0] in _SCALES:
        return Quantity(f"({value})*10^{_SCALES[words[0]]}")
    units = [unit.lastgroup for word in words if (unit := _UNIT.fullmatch(word))]
    set_off = text[len(value)] == " " or len(words[0]) > 1
    is_unit = (units and set_off) or _is_prose(words[0]) or value.endswith("\u00b0")
    if not is_unit or (not units and _NOT_A_UNIT.search(" ".join(words))):
        return Quantity(text)
    return Quantity(value, next((unit for unit in units if unit not in ("_sq", "_mph")), None))


def _is_prose(text: str) -> bool:
    """Words, or the label of an option; `abc` and `xy` are products, and `east` is not `seat`."""
    if re.fullmatch(r"\( ?[A-Za-z] ?\)|[A-H]", text):
        return True
    words = re.fullmatch(r"[A-Za-z][A-Za-z' -]*", text) and re.findall("[A-Za-z]+", text)
    return any(
        (re.search("[eiou]", word, re.I) and len(word) > 2) or word.lower() == "no"
        for word in words or ()
    )


def _letters(text: str) -> str:
    return re.sub(r"^(?:an?|the|option) |[\s()'-]", "", text.casefold())


def _mixed_number(found: re.Match[str]) -> str:
    whole, numerator, denominator = filter(None, found.groups())
    return f"({whole}+{numerator}/{denominator})"


def _repeating_decimal(found: re.Match[str]) -> str:
    whole, fixed, period = found[1] or "0", found[2], found[3] or found[4]
    return f"({whole}.{fixed}0+{period}/{'9' * len(period)}{'0' * len(fixed)})"
