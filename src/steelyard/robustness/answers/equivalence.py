"""When two answers of any shape say the same. The relation is symmetric."""

import re
from collections.abc import Sequence

from steelyard.robustness.answers.algebra.limit import check_time
from steelyard.robustness.answers.algebra.tree import NoValueError, Tree, call, negative
from steelyard.robustness.answers.algebra.values import constant_ratio
from steelyard.robustness.answers.quantities import expression, same_quantity
from steelyard.robustness.answers.shapes import Collection, Relation, Shape

_UNORDERED = ({"list"}, {"set"}, {"union"}, {"list", "set"})
_NAME = re.compile(r"\\?[A-Za-z ]+'*(?:_\S+)?(?:\^\{-1\})? ?(?:\([^()]*\)|[a-z])?")


def equivalent(a: Shape, b: Shape) -> bool:
    check_time()
    if a == b:
        return True
    if isinstance(a, Relation) and isinstance(b, Relation):
        return _same_relation(a, b)
    if isinstance(a, Relation):
        return _names_a_value(a) and equivalent(a.right, b)
    if isinstance(b, Relation):
        return equivalent(b, a)
    if isinstance(a, Collection) and isinstance(b, Collection):
        return _same_collection(a, b)
    if isinstance(a, Collection):
        return a.kind == "set" and len(a.items) == 1 and equivalent(a.items[0], b)
    return equivalent(b, a) if isinstance(b, Collection) else same_quantity(a, b)


def _names_a_value(relation: Relation) -> bool:
    """`x = 5` and `a + b = 5` give the value asked for; `2x + y = 5` is a line."""
    if relation.sign != "=" or not isinstance(left := relation.left, str):
        return relation.sign == "="
    coordinates = re.search("[xyz]", re.sub(r"\\[A-Za-z]+", "", left))
    return not coordinates or bool(_NAME.fullmatch(left))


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
    return call("+", expression(relation.left), negative(expression(relation.right)))


def _same_collection(a: Collection, b: Collection) -> bool:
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
    """`y = 2, x = 1` is the point (1, 2)."""
    named = [item for item in items if isinstance(item, Relation)]
    return sorted(named, key=lambda item: str(item.left)) if len(named) == len(items) else items


def _entries(vector: Collection) -> Sequence[Shape]:
    """A row or a column as a flat sequence; a wider matrix as a sequence of bracketed rows."""
    if vector.kind != "matrix":
        return vector.items
    rows = [row.items for row in vector.items if isinstance(row, Collection)]
    if len(rows) == 1 or all(len(row) == 1 for row in rows):
        return [entry for row in rows for entry in row]
    return [Collection("[]", row) for row in rows]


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
