"""Single values: numbers and expressions with their units, numerals in a base, and words."""

import re
from dataclasses import dataclass

from steelyard.robustness.answers.algebra.latex import parse
from steelyard.robustness.answers.algebra.tree import NoValueError, Tree
from steelyard.robustness.answers.algebra.values import equal
from steelyard.robustness.answers.notation import UNIT_MARK, standard_name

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
    "rad": "rad|radians?",
}
_UNIT = re.compile("|".join(f"(?P<{name}>{spellings})" for name, spellings in _UNITS.items()))
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# Words that make the number before them something other than the answer.
_NOT_A_UNIT = re.compile(
    r"\b(?:not|or|more|less|fewer|least|most|than|plus|minus|squared|cubed|factorial|halves|"
    r"thirds?|quarters|fourths?|fifths?|tenths?|hundredths?)\b"
)
_WORDS = r"(?P<words>[A-Za-z](?:[A-Za-z ./'-]|\^ ?\{?-?[123]\}?)*)"
_MARKED_UNIT = re.compile(rf"(?P<value>.+?){UNIT_MARK} ?{_WORDS}")
_BARE_UNIT = re.compile(rf"(?P<value>.*?(?:[\d}})\]!%\u00b0]|\\pi)) ?{_WORDS}")
# A run of letters that is more likely a word than a product such as `abc` or `xy`.
_WORD = re.compile(r"(?i:no|(?=\w{3})\w*[eiou]\w*|(?=\w{4})\w+a\w*)|[A-Z][a-z]{2,}")
_MODULUS = re.compile(r"(.+?) ?\(?(?:\\[pb]?mod|\bmod) ?\{?(\d+)\}?\)?")
_BASE = re.compile(
    r"\(?(-?[0-9A-Za-f]+(?:\.[0-9A-Z]+)?)\)? ?(?:_ ?\{? ?(\w+) ?\}?|\(?base (\d+)\)?)"
)
_REPEATING = re.compile(r"(?<!\d)(\d*)\.(\d*) ?\\(?:overline|bar|dot) ?(?:\{(\d+)\}|(\d))")
_MIXED = re.compile(
    r"(?<![\w.^_/}])(\d+)(?: ?\\frac ?(?:\{(\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))| (\d+)/(\d+))"
)


@dataclass(frozen=True)
class Quantity:
    text: str
    """Without its unit."""
    unit: str | None = None
    """Only a unit that we know, a modulus, or the base of a numeral."""


def same_quantity(first: str, second: str) -> bool:
    """A unit or a base may be left out, but two that are given must be the same."""
    if _is_prose(first) or _is_prose(second):
        return _letters(first) == _letters(second)
    a, b = _quantity(first), _quantity(second)
    if a.unit and b.unit and a.unit != b.unit:
        return False
    if any((one.unit or "").startswith("base") for one in (a, b)):
        # As a product, the numeral 1A2 would equal 2A1.
        return a.text.upper().lstrip("0") == b.text.upper().lstrip("0")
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
    text = text.replace(UNIT_MARK, " ")
    return parse(text.replace("%", "(1/100)").replace("\u00b0", "(\\pi/180)"))


def _same_value(a: str, b: str) -> bool:
    if _squeezed(a) == _squeezed(b):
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
        return Quantity(numeral[1], f"base {standard_name(numeral[2] or numeral[3])}")
    if residue := _MODULUS.fullmatch(text):
        return Quantity(residue[1], f"mod {residue[2]}")
    found = _MARKED_UNIT.fullmatch(text) or _BARE_UNIT.fullmatch(text)
    if found is None:
        return Quantity(text)
    value, words = found["value"], re.findall(r"[a-z]+(?:\.m)?", found["words"].lower())
    if words[0] in _SCALES:
        return Quantity(f"({value})*10^{_SCALES[words[0]]}")
    units = [unit.lastgroup for word in words if (unit := _UNIT.fullmatch(word))]
    if not units and _NOT_A_UNIT.search(" ".join(words)):
        return Quantity(text)
    if found.re is _BARE_UNIT and not _is_unit(text, words, len(units)):
        return Quantity(text)
    return Quantity(value, units[0] if units else None)


def _is_unit(text: str, words: list[str], known: int) -> bool:
    """`5 m`, `5cm` and `5 apples` have units; `5m` and `\\frac12 m v^2` are products."""
    if _WORD.fullmatch(words[0]) or words[0] in ("sq", "mph") or "\u00b0" in text:
        return True
    return known == len(words) and (len(words[0]) > 1 or bool(re.match(r"-?[\d.]+ [a-z]", text)))


def _is_prose(text: str) -> bool:
    """Words, or the label of an option. As products, `east` and `seat` would be equal."""
    if re.fullmatch(r"\( ?[A-Za-z] ?\)|[A-D]", text):
        return True
    words = text.split() if re.fullmatch(r"[A-Za-z][A-Za-z' -]*", text) else []
    return any(map(_WORD.fullmatch, words))


def _letters(text: str) -> str:
    return re.sub(r"^(?:an?|the|option) +|[\s()'-]", "", text.casefold())


def _squeezed(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", text.replace(UNIT_MARK, ""))


def _mixed_number(found: re.Match[str]) -> str:
    whole, numerator, denominator = filter(None, found.groups())
    return f"({whole}+{numerator}/{denominator})"


def _repeating_decimal(found: re.Match[str]) -> str:
    whole, fixed, period = found[1] or "0", found[2], found[3] or found[4]
    return f"({whole}.{fixed}0+{period}/{'9' * len(period)}{'0' * len(fixed)})"
