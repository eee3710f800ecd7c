"""Single values: numbers and expressions with their units, numerals in a base, and words."""

import re
import unicodedata
from dataclasses import dataclass

from steelyard.robustness.answers.algebra.latex import parse
from steelyard.robustness.answers.algebra.tree import NoValueError, Tree
from steelyard.robustness.answers.algebra.values import equal_where_real, samples
from steelyard.robustness.answers.languages import MULTIPLIER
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
    "bc": r"b\.?ce?",
    "ad": r"ad|ce",
} | {
    # These tell one date, or one direction, from another.
    word: word
    for word in re.findall(
        r"\w+",
        "january february march april may june july august september october november december "
        "north south east west",
    )
}
_UNIT = re.compile("|".join(f"(?P<{name}>{spellings})" for name, spellings in _UNITS.items()))
_SYMBOL = re.compile(r"[kMGmn]?(?:[JNWVAKCF]|Pa|Hz|eV|cal|mol)\b|m[sg]\b|n[ms]\b")
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# Words that make the number before them something other than the answer.
_NOT_A_UNIT = re.compile(
    r"\b(?:not|or|more|less|fewer|least|most|than|plus|minus|squared|cubed|factorial|halves|"
    r"thirds?|quarters|fourths?|fifths?|tenths?|hundredths?)\b"
)
_WORDS = r"(?P<words>[A-Za-z](?:[A-Za-z ./'-]|\^ ?\{?-?[123]\}?)*)"
_MARKED_UNIT = re.compile(rf"(?P<value>.+?){UNIT_MARK} ?{_WORDS}")
_BARE_UNIT = re.compile(rf"(?P<value>.*?(?:[\d}})\]!%\u00b0]|\\pi)) ?{_WORDS}")
_FOREIGN_UNIT = re.compile(
    r"(?P<value>-?[\d./]+)[ \u2063]*(?P<words>(?=.*[^\0-\x7f])[^\W\d][^\d\\^=+]*)"
)
# A run of letters that is more likely a word than a product such as `abc` or `xy`.
_WORD = re.compile(r"(?i:no|(?=\w{3})\w*[eiou]\w*|(?=\w{4})\w+a\w*)|[A-Z][a-z]{2,}")
_RUN = re.compile(r"(?:[A-Za-z](?:_?\d+|_\{\d+\})?|\)_?\{?\d\}?|\()+")
# Among such runs: an acronym, a code, a chemical formula, or a word of three letters.
_NAME = re.compile(
    r".*(?:[A-Z]{2}|[A-Za-z]\d|[HCNO]_|[A-Z][a-z][A-Z_]).*"
    r"|(?!abc|bac|cab|cba|bca|acb)(?=.*a)[a-z]{3}"
)
# Symbols of two letters, less those that are words or usual products, such as `No` and `Pt`.
_ELEMENT = re.compile(
    r"A[glru]|B[air]|C[adlorsu]|Fe|G[ae]|Hg|Kr|Li|M[gno]|N[aei]|Pb|S[ein]|Ti|Xe|Zn"
)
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
    units: tuple[str, ...] = ()
    """Only units that we know, a modulus, or the base of a numeral."""


def same_quantity(first: str, second: str) -> bool:
    """A unit or a base may be left out, but two that are given must be the same."""
    if (first + second).isalpha() and any(map(_ELEMENT.fullmatch, (first, second))):
        # `Fe` is no product, and `Co` is not `CO`.
        return first in (second, second.lower()) or second == first.lower()
    if _is_prose(first) or _is_prose(second):
        return _letters(first) == _letters(second)
    a, b = _quantity(first), _quantity(second)
    if any(one != other for one, other in zip(a.units, b.units, strict=False)):
        return False
    if _are_names(a.text, b.text):
        return _letters(a.text) == _letters(b.text)
    if any(unit.startswith("base") for unit in a.units + b.units):
        # As a product, the numeral 1A2 would equal 2A1.
        return a.text.upper().lstrip("0") == b.text.upper().lstrip("0")
    if ":" in a.text and ":" in b.text:
        # As quotients, the times 4:30 and 2:15 would be equal.
        left, right = a.text.split(":"), b.text.split(":")
        return len(left) == len(right) and all(map(_same_value, left, right))
    return _same_value(a.text, b.text) or _same_value(first, second)


def rounds_to(exact: str, decimal: str) -> bool:
    """Whether `decimal` is the value of `exact`, itself no decimal, to its last place."""
    digits = re.fullmatch(r"-?\d*\.(\d{1,50})", decimal)
    if digits is None or re.fullmatch(r"-?[\d.]+", exact):
        return False
    try:
        (value,) = samples(expression(f"({exact})-({decimal})"))[0]
    except (NoValueError, RecursionError):
        return False
    return abs(value) < 10 ** -len(digits[1])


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
        return equal_where_real(expression(a), expression(b))
    except NoValueError:
        return False


def _quantity(text: str) -> Quantity:
    if (numeral := _BASE.fullmatch(text)) and re.search(r"\d|[A-F]{2}", numeral[1]):
        return Quantity(numeral[1], (f"base {standard_name(numeral[2] or numeral[3])}",))
    if residue := _MODULUS.fullmatch(text):
        return Quantity(residue[1], (f"mod {residue[2]}",))
    if (counted := _FOREIGN_UNIT.fullmatch(text)) and not MULTIPLIER.search(text.lower()):
        return Quantity(counted["value"])
    found = _MARKED_UNIT.fullmatch(text) or _BARE_UNIT.fullmatch(text)
    if found is None:
        return Quantity(text)
    value, words = found["value"], re.findall(r"[a-z]+(?:\.m)?", found["words"].lower())
    if words[0] in _SCALES:
        return Quantity(f"({value})*10^{_SCALES[words[0]]}")
    units = [str(unit.lastgroup) for word in words if (unit := _UNIT.fullmatch(word))]
    symbol = _SYMBOL.match(found["words"])
    if symbol and (found.re is _MARKED_UNIT or re.fullmatch(r"-?[\d.]+ \S+", text)):
        return Quantity(value, (symbol[0], *units))
    if not units and (_NOT_A_UNIT.search(" ".join(words)) or MULTIPLIER.match(words[0])):
        return Quantity(text)
    if found.re is _BARE_UNIT and not _is_unit(text, words, len(units)):
        return Quantity(text)
    return Quantity(value, tuple(units))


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


def is_words(text: str) -> bool:
    """Whether a tidied answer is a word or a name, such as `St. Louis`, `Apollo 11` or `H2O`."""
    if re.search(r"[\\^=+*/<>|]", text) or re.match(r"-?[\d.]+(?: |$)", text):
        return False
    if any(character.isalpha() for character in text if not character.isascii()):
        return True
    is_a_name = _RUN.fullmatch(text) and _NAME.fullmatch(text)
    return bool(is_a_name) or any(map(_WORD.fullmatch, re.findall(r"\b[A-Za-z]+\b", text)))


def _are_names(a: str, b: str) -> bool:
    """As products, `H2O` and `O2H` would be equal. `IR` is still `I \\cdot R`."""
    return (is_words(a) or is_words(b)) and not re.search(r"[\\^+*/]", a + b)


def _letters(text: str) -> str:
    """Without case, accents on Latin letters, or punctuation that is not part of a number."""
    text = re.sub("(?<=[a-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFD", text.casefold()))
    text = re.sub(r"(?<=[a-z]{2})[-!]|(?<=[a-z])-(?=[a-z]{2})|\.(?!\d)", "", text)
    return re.sub(r"^(?:an?|the|option) +|[\s()'\u2019\u2063\"_{}]", "", text)


def _squeezed(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", text.replace(UNIT_MARK, ""))


def _mixed_number(found: re.Match[str]) -> str:
    whole, numerator, denominator = filter(None, found.groups())
    return f"({whole}+{numerator}/{denominator})"


def _repeating_decimal(found: re.Match[str]) -> str:
    whole, fixed, period = found[1] or "0", found[2], found[3] or found[4]
    return f"({whole}.{fixed}0+{period}/{'9' * len(period)}{'0' * len(fixed)})"
