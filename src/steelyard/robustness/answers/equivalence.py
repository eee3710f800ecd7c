"""Deciding whether two mathematical answers say the same, under the corrected protocol.

An answer is split into lists, sets, intervals, matrices and relations. These are compared part by
part, down to single values with their units. The comparison is symmetric.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations

from steelyard.robustness.answers.algebra import (
    LatexParser,
    NoValueError,
    Tree,
    call,
    check_time,
    constant_ratio,
    equal_where_real,
    negative,
    samples,
)
from steelyard.robustness.answers.languages import MULTIPLIER
from steelyard.robustness.answers.notation import UNIT_MARK, standard_name


@dataclass(frozen=True)
class Compound:
    """An answer that is made of several values."""

    kind: str
    """`list`, `set`, `union`, `matrix`, `row`, or the two brackets of a tuple or an interval."""
    items: tuple["Shape", ...]


@dataclass(frozen=True)
class Relation:
    """An equation or an inequality."""

    left: "Shape"
    sign: str
    """`=`, or an inequality that has been turned to face `<`."""
    right: "Shape"


Shape = str | Compound | Relation
"""The structure of an answer. A string is a single value."""

_COMMA = r"[,;](?: ?(?:and|or)\b)?|\b(?:and|or)\b|\\(?:lor|vee)\b"
_RELATION = r"[=<>\u2264\u2265\u2260]|\\(?:approx|in)(?![A-Za-z])"
_INTERVALS = ("()", "(]", "[)", "[]")
_TURNED = {">": "<", "\u2265": "\u2264"}
_MATRIX = re.compile(
    r"(?P<factor>.*?)[(\[]? ?\\begin\{(?:[pbB]?matrix|smallmatrix|array\} ?\{[lcr| ]*)\}"
    r"(?P<rows>.*)\\end\{\w+\} ?[)\]]?",
    re.DOTALL,
)
_VARIABLE = re.compile(r"[A-Za-z]|\\(?!pi|infty)[a-z]+")


# Splitting an answer into its parts


def shape(text: str) -> Shape:
    """Parse a tidied answer into its structure."""
    check_time()
    text = standard_name(text.strip())
    items = _items(text)
    if len(items) > 1:
        shapes = tuple(map(shape, items))
        return _ranges(text, shapes) or Compound("list", shapes)
    sides, signs = _split(text, _RELATION)
    if signs:
        return _relation(sides, signs)
    if len(pieces := _split(text, r"\\cup(?![A-Za-z])")[0]) > 1:
        return Compound("union", tuple(map(shape, pieces)))
    if matrix := _MATRIX.fullmatch(text):
        return _matrix(matrix["factor"].strip(), matrix["rows"])
    return _bracketed(text)


def _items(text: str) -> list[str]:
    """List the members of a list, with each plus-or-minus written out."""
    items = [item for item in _split(text, _COMMA)[0] if item]
    return [choice for item in items for choice in _both_signs(item)] or [text]


def _both_signs(text: str) -> list[str]:
    signs = re.findall(r"\\(?:pm|mp)(?![A-Za-z])", text)
    if not signs or text.startswith("\\{"):
        return [text]
    if "\\mp" in signs:
        return [text.replace("\\pm", a).replace("\\mp", b) for a, b in ("+-", "-+")]
    check_time()
    return [choice for sign in "+-" for choice in _both_signs(text.replace("\\pm", sign, 1))]


def _split(text: str, separator: str) -> tuple[list[str], list[str]]:
    """Split at the separators outside every bracket. Give the pieces and those separators."""
    pieces, separators, depth, start = [], [], 0, 0
    for found in re.finditer(rf"(?P<opens>[(\[{{])|(?P<closes>[)\]}}])|{separator}", text):
        if found.lastgroup:
            depth += 1 if found["opens"] else -1
        elif depth == 0:
            pieces.append(text[start : found.start()].strip())
            separators.append(found[0])
            start = found.end()
    return [*pieces, text[start:].strip()], separators


def _bracketed(text: str) -> Shape:
    found = re.fullmatch(r"(\\\{|[(\[{])(.*?)(\\\}|[)\]}])", text, re.DOTALL)
    if found is None or not _balanced(inside := found[2].strip()):
        return text
    if found[1].endswith("{"):
        # Set-builder notation stands for its condition.
        if builder := re.fullmatch(r"[a-z] ?(?:\\in[^|:]*)?[|:](.*[<>\u2264\u2265].*)", inside):
            return shape(builder[1])
        return Compound("set", tuple(dict.fromkeys(map(shape, _items(inside)))) if inside else ())
    entries = _split(inside, "[,;]")[0]
    return Compound(found[1] + found[3], tuple(map(shape, entries))) if entries[1:] else text


def _balanced(text: str) -> bool:
    depth = 0
    for character in text:
        depth += (character in "([{") - (character in ")]}")
        if depth < 0:
            return False
    return depth == 0


def _matrix(factor: str, body: str) -> Shape:
    scale = "-1" if factor == "-" else factor.removesuffix("*")

    def scaled(entry: str) -> str:
        return f"({scale})*({entry})" if scale else entry.strip()

    rows = [
        Compound("row", tuple(map(scaled, row.split("&"))))
        for row in body.split("\n")
        if row.strip()
    ]
    return Compound("matrix", tuple(rows))


def _relation(sides: list[str], signs: list[str]) -> Shape:
    if signs[-1] == "\\approx" and (len(signs) > 1 or re.search(r"\d|\\pi", sides[0])):
        # An exact value, followed by its decimal.
        return _relation(sides[:-1], signs[:-1]) if signs[1:] else shape(sides[0])
    if signs == ["\\in"]:
        return shape(sides[1])
    if set(signs) <= {"=", "\\approx"}:
        return Relation(shape(sides[0]), "=", shape(sides[-1])) if sides[0] else shape(sides[-1])
    if set(signs) <= set(_TURNED):
        sides, signs = sides[::-1], [_TURNED[sign] for sign in reversed(signs)]
    if set(signs) <= set(_TURNED.values()) and (interval := _interval(sides, signs)):
        return interval
    if signs == ["\u2260"] and _VARIABLE.fullmatch(sides[0]):
        return shape(f"(-\\infty,{sides[1]})\\cup({sides[1]},\\infty)")
    steps = zip(sides, signs, sides[1:], strict=False)
    relations = tuple(Relation(left, sign, right) for left, sign, right in steps)
    return Compound("set", relations) if relations[1:] else relations[0]


def _interval(sides: list[str], signs: list[str]) -> Compound | None:
    """Turn rising inequalities in one variable into the interval that they allow."""
    free = [index for index, side in enumerate(sides) if _VARIABLE.fullmatch(side)]
    if len(free) != 1:
        return None
    if len(sides) == 2 and free == [0]:
        sides, signs = ["-\\infty", *sides], ["<", *signs]
    elif len(sides) == 2:
        sides, signs = [*sides, "\\infty"], [*signs, "<"]
    elif len(sides) > 3 or free != [1]:
        return None
    brackets = ("(" if signs[0] == "<" else "[") + (")" if signs[1] == "<" else "]")
    return Compound(brackets, (sides[0], sides[2]))


def _ranges(text: str, shapes: tuple[Shape, ...]) -> Compound | None:
    """Read `x < 1 or x > 2` as a union. With no sign of a range, `(1,2), (3,4)` is two points."""
    ranges = [one for one in shapes if isinstance(one, Compound) and one.kind in _INTERVALS]
    if len(ranges) < len(shapes) or not re.search(r"[<>\u2264\u2265\[\]]|\\in", text):
        return None
    if "and" not in text:
        return Compound("union", shapes)
    for low, high in permutations(ranges[:2]):
        if len(ranges) == 2 and (low.items[-1], high.items[0]) == ("\\infty", "-\\infty"):
            return Compound(low.kind[0] + high.kind[1], (low.items[0], high.items[-1]))
    return None


# Comparing answers part by part

_UNORDERED = ({"list"}, {"set"}, {"union"}, {"list", "set"})
_VALUE_NAME = re.compile(r"\\?[A-Za-z ]+'*(?:_\S+)?(?:\^\{-1\})? ?(?:\([^()]*\)|[a-z])?")


def equivalent(a: Shape, b: Shape) -> bool:
    """Tell whether two parsed answers say the same."""
    check_time()
    if a == b:
        return True
    if isinstance(a, Relation) and isinstance(b, Relation):
        return _same_relation(a, b)
    if isinstance(a, Relation):
        return _names_a_value(a) and equivalent(a.right, b)
    if isinstance(b, Relation):
        return equivalent(b, a)
    if isinstance(a, Compound) and isinstance(b, Compound):
        return _same_collection(a, b)
    if isinstance(a, Compound):
        return a.kind == "set" and len(a.items) == 1 and equivalent(a.items[0], b)
    return equivalent(b, a) if isinstance(b, Compound) else _same_quantity(a, b)


def _names_a_value(relation: Relation) -> bool:
    """Tell an equation that gives a value, `x = 5` or `a + b = 5`, from a line, `2x + y = 5`."""
    if relation.sign != "=" or not isinstance(left := relation.left, str):
        return relation.sign == "="
    coordinates = re.search("[xyz]", re.sub(r"\\[A-Za-z]+", "", left))
    return not coordinates or bool(_VALUE_NAME.fullmatch(left))


def _same_relation(a: Relation, b: Relation) -> bool:
    if a.sign != b.sign:
        return False
    if equivalent(a.left, b.left) and equivalent(a.right, b.right):
        return True
    try:
        factor = constant_ratio(_difference(a), _difference(b))
    except NoValueError:
        return False
    # Multiplying an inequality by a negative number would turn it round.
    return factor is not None and (a.sign in "=\u2260" or (factor.imag == 0 and factor.real > 0))


def _difference(relation: Relation) -> Tree:
    if not (isinstance(relation.left, str) and isinstance(relation.right, str)):
        raise NoValueError
    return call("+", _expression(relation.left), negative(_expression(relation.right)))


def _same_collection(a: Compound, b: Compound) -> bool:
    kinds = {a.kind, b.kind}
    if kinds in _UNORDERED:
        return _same_in_any_order(a.items, b.items)
    if len(kinds) == 1:
        return _same_in_order(a.items, b.items)
    if kinds == {"list", "()"}:
        return _same_in_order(_by_name(a.items), _by_name(b.items))
    if "matrix" in kinds and kinds & {"()", "[]", "list"}:
        return _same_in_order(_entries(a), _entries(b))
    return any(
        one.kind == "set" and len(one.items) == 1 and equivalent(one.items[0], other)
        for one, other in ((a, b), (b, a))
    )


def _by_name(items: Sequence[Shape]) -> Sequence[Shape]:
    """Sort named values, so that `y = 2, x = 1` is the point (1, 2)."""
    named = [item for item in items if isinstance(item, Relation)]
    return sorted(named, key=lambda item: str(item.left)) if len(named) == len(items) else items


def _entries(vector: Compound) -> Sequence[Shape]:
    """Flatten a row or a column. A wider matrix becomes a sequence of bracketed rows."""
    if vector.kind != "matrix":
        return vector.items
    rows = [row.items for row in vector.items if isinstance(row, Compound)]
    if len(rows) == 1 or all(len(row) == 1 for row in rows):
        return [entry for row in rows for entry in row]
    return [Compound("[]", row) for row in rows]


def _same_in_order(a: Sequence[Shape], b: Sequence[Shape]) -> bool:
    return len(a) == len(b) and all(map(equivalent, a, b))


def _same_in_any_order(a: Sequence[Shape], b: Sequence[Shape]) -> bool:
    if len(a) != len(b):
        return False
    unmatched = list(b)
    for item in a:
        partner = next((other for other in unmatched if equivalent(item, other)), None)
        if partner is None:
            return False
        unmatched.remove(partner)
    return True


# Comparing single values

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
ELEMENT = re.compile(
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
    """A single value and its units."""

    text: str
    """The value without its unit."""
    units: tuple[str, ...] = ()
    """Its known units, its modulus or its base. Other words are dropped."""


def _same_quantity(first: str, second: str) -> bool:
    """Compare two values. A unit or a base may be left out, but two that are given must match."""
    if (first + second).isalpha() and any(map(ELEMENT.fullmatch, (first, second))):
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
    """Tell whether `decimal` equals `exact`, which is not a decimal, to its last place."""
    digits = re.fullmatch(r"-?\d*\.(\d{1,50})", decimal)
    if digits is None or re.fullmatch(r"-?[\d.]+", exact):
        return False
    try:
        (value,) = samples(_expression(f"({exact})-({decimal})"))[0]
    except (NoValueError, RecursionError):
        return False
    return abs(value) < 10 ** -len(digits[1])


def _expression(text: str) -> Tree:
    """Parse a tidied answer, taking a percentage as a fraction and degrees as radians."""
    text = _MIXED.sub(_mixed_number, _REPEATING.sub(_repeating_decimal, text))
    # Whoever writes 3/4x means three quarters of x.
    text = re.sub(r"(?<![\w.^/])(\d+)/(\d+)(?= ?(?:[a-z(]|\\pi|\\sqrt))", r"(\1/\2)", text)
    text = text.replace(UNIT_MARK, " ")
    return LatexParser(text.replace("%", "(1/100)").replace("\u00b0", "(\\pi/180)")).parse()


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
        return equal_where_real(_expression(a), _expression(b))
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
    """Tell the units in `5 m`, `5cm` and `5 apples` from the products `5m` and `\\frac12 m v^2`."""
    if _WORD.fullmatch(words[0]) or words[0] in ("sq", "mph") or "\u00b0" in text:
        return True
    return known == len(words) and (len(words[0]) > 1 or bool(re.match(r"-?[\d.]+ [a-z]", text)))


def _is_prose(text: str) -> bool:
    """Recognise words and option labels. Read as products, `east` and `seat` would be equal."""
    if re.fullmatch(r"\( ?[A-Za-z] ?\)|[A-D]", text):
        return True
    words = text.split() if re.fullmatch(r"[A-Za-z][A-Za-z' -]*", text) else []
    return any(map(_WORD.fullmatch, words))


def is_words(text: str) -> bool:
    """Tell whether a tidied answer is a word or a name, like `St. Louis`, `Apollo 11` or `H2O`."""
    if re.search(r"[\\^=+*/<>|]", text) or re.match(r"-?[\d.]+(?: |$)", text):
        return False
    if any(character.isalpha() for character in text if not character.isascii()):
        return True
    is_a_name = _RUN.fullmatch(text) and _NAME.fullmatch(text)
    return bool(is_a_name) or any(map(_WORD.fullmatch, re.findall(r"\b[A-Za-z]+\b", text)))


def _are_names(a: str, b: str) -> bool:
    """Recognise names, since `H2O` and `O2H` are equal as products. `IR` is still `I \\cdot R`."""
    return (is_words(a) or is_words(b)) and not re.search(r"[\\^+*/]", a + b)


def _letters(text: str) -> str:
    """Drop case, accents on Latin letters, and punctuation that is not part of a number."""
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
