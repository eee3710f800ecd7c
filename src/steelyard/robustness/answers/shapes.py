"""The structure of an answer: lists, sets, tuples, intervals, matrices and relations."""

import re
from dataclasses import dataclass
from itertools import permutations

from steelyard.robustness.answers.algebra.limit import check_time
from steelyard.robustness.answers.notation import standard_name


@dataclass(frozen=True)
class Collection:
    kind: str
    """`list`, `set`, `union`, `matrix`, `row`, or the two brackets of a tuple or an interval."""
    items: tuple["Shape", ...]


@dataclass(frozen=True)
class Relation:
    left: "Shape"
    sign: str
    """`=`, or an inequality that has been turned to face `<`."""
    right: "Shape"


Shape = str | Collection | Relation
"""A string is a single value."""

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


def shape(text: str) -> Shape:
    """The structure of a tidied answer."""
    check_time()
    text = standard_name(text.strip())
    items = _items(text)
    if len(items) > 1:
        shapes = tuple(map(shape, items))
        return _ranges(text, shapes) or Collection("list", shapes)
    sides, signs = _split(text, _RELATION)
    if signs:
        return _relation(sides, signs)
    if len(pieces := _split(text, r"\\cup(?![A-Za-z])")[0]) > 1:
        return Collection("union", tuple(map(shape, pieces)))
    if matrix := _MATRIX.fullmatch(text):
        return _matrix(matrix["factor"].strip(), matrix["rows"])
    return _bracketed(text)


def _items(text: str) -> list[str]:
    """The members of a list, with each plus-or-minus written out."""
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
    """The pieces between separators that are outside every bracket, and those separators."""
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
        return Collection("set", tuple(dict.fromkeys(map(shape, _items(inside)))) if inside else ())
    entries = _split(inside, "[,;]")[0]
    return Collection(found[1] + found[3], tuple(map(shape, entries))) if entries[1:] else text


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
        Collection("row", tuple(map(scaled, row.split("&"))))
        for row in body.split("\n")
        if row.strip()
    ]
    return Collection("matrix", tuple(rows))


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
    return Collection("set", relations) if relations[1:] else relations[0]


def _interval(sides: list[str], signs: list[str]) -> Collection | None:
    """The interval that rising inequalities leave to their one variable."""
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
    return Collection(brackets, (sides[0], sides[2]))


def _ranges(text: str, shapes: tuple[Shape, ...]) -> Collection | None:
    """As in `x < 1 or x > 2`. Without a sign of that, `(1,2), (3,4)` is two points."""
    ranges = [one for one in shapes if isinstance(one, Collection) and one.kind in _INTERVALS]
    if len(ranges) < len(shapes) or not re.search(r"[<>\u2264\u2265\[\]]|\\in", text):
        return None
    if "and" not in text:
        return Collection("union", shapes)
    for low, high in permutations(ranges[:2]):
        if len(ranges) == 2 and (low.items[-1], high.items[0]) == ("\\infty", "-\\infty"):
            return Collection(low.kind[0] + high.kind[1], (low.items[0], high.items[-1]))
    return None
