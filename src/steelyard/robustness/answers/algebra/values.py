"""The value of a tree: an exact fraction where it can be, else a complex number to 100 digits."""

import math
import threading
import zlib
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import mpmath

from steelyard.robustness.answers.algebra.limit import check_time
from steelyard.robustness.answers.algebra.tree import Call, NoValueError, Tree, Variable, variables

Value = Any
"""A Fraction, or one of mpmath's numbers."""

_DIGITS, _NOISE = 100, 1e-80
# With these bounds no single operation takes more than a few hundredths of a second.
_MAX_BITS, _MAX_FACTORIAL, _MAX_ARGUMENT = 1 << 17, 10_000, 10**9
# The sign and size of the variables at each point where expressions are compared; 0 mixes signs.
_USUAL_POINTS = ((1, 1), (-1, 1), (0, 3), (0, 40))
# The corrected protocol tries more, since a root or a logarithm may be real at few of them.
_SIZES = (Fraction(1, 4), 1, 3, 10, 40, 300)
_POINTS = (*_USUAL_POINTS, *((sign, size) for sign in (1, -1, 0, 0, 0) for size in _SIZES))
_ENOUGH_POINTS = 20

_TRIGONOMETRIC = ("sin", "cos", "tan", "sec", "csc", "cot", "sinh", "cosh", "tanh")
FUNCTIONS = frozenset({"exp", "ln", *_TRIGONOMETRIC, *("a" + name for name in _TRIGONOMETRIC)})

_local = threading.local()


def samples(*trees: Tree) -> list[list[Value]]:
    """The trees' values at each of a few fixed points; at one, if they have no variables."""
    constant = not any(any(variables(tree)) for tree in trees)
    try:
        return [
            [_value(tree, point) for tree in trees]
            for point in range(1 if constant else len(_USUAL_POINTS))
        ]
    except (ArithmeticError, ValueError, TypeError) as error:
        raise NoValueError from error


def equal(a: Tree, b: Tree) -> bool:
    return a == b or all(close(*pair) for pair in samples(a, b))


def equal_where_real(a: Tree, b: Tree) -> bool:
    """Whether two expressions agree wherever both are real: `\\sqrt{x^3}` and `x^{3/2}` do."""
    return a == b or all(close(*pair) for pair in _real_samples(a, b))


def constant_ratio(a: Tree, b: Tree) -> Value | None:
    """The factor that turns `b` into `a`, if there is one and it is not zero."""
    pairs = list(_real_samples(a, b))
    if not all(x and y for x, y in pairs):
        return None
    first, *others = (_divide(x, y) for x, y in pairs)
    return first if all(close(first, other) for other in others) else None


def close(a: Value, b: Value) -> bool:
    if _exact(a, b):
        return a == b
    a, b = inexact(a), inexact(b)
    if _mp().isinf(a) or _mp().isinf(b):
        return a == b
    return abs(a - b) <= _NOISE * max(abs(a), abs(b))


def inexact(value: Value) -> Value:
    return _mp().mpf(value.numerator) / value.denominator if _exact(value) else value


def _real_samples(a: Tree, b: Tree) -> Iterator[list[Value]]:
    """Both values at the points of their common real domain; with too few, at the usual points."""
    # Only to widen the domain does one write ln|x|, so that it is not ln x.
    domains_count = _has_bars(a) != _has_bars(b)
    found = 0
    for point in range(len(_POINTS) if any(variables(a)) or any(variables(b)) else 0):
        pair = [_real_value(a, point), _real_value(b, point)]
        if None not in pair:
            found += 1
            yield pair
        elif domains_count and pair[_has_bars(b)] is not None:
            raise NoValueError
        if found == _ENOUGH_POINTS:
            return
    if found < 2:
        yield from samples(a, b)


def _real_value(tree: Tree, point: int) -> Value | None:
    try:
        return _value(tree, point, stay_real=True)
    except (NoValueError, ArithmeticError, ValueError, TypeError):
        return None


def _has_bars(tree: Tree) -> bool:
    return isinstance(tree, Call) and (tree.name == "abs" or any(map(_has_bars, tree.arguments)))


def _mp() -> Any:
    """mpmath's functions change their context's precision as they work, so each thread has one."""
    if not hasattr(_local, "context"):
        _local.context = mpmath.MPContext()
        _local.context.dps = _DIGITS
    return _local.context


def _value(tree: Tree, point: int, *, stay_real: bool = False) -> Value:
    if isinstance(tree, Fraction):
        return tree
    if isinstance(tree, Variable):
        return _arbitrary(tree.name, point)
    arguments = [_value(argument, point, stay_real=stay_real) for argument in tree.arguments]
    check_time()
    if tree.name in FUNCTIONS:
        value = _function(tree.name, *arguments)
    elif tree.name in _OPERATIONS:
        value = _OPERATIONS[tree.name](*arguments)
    else:
        value = _unknown_function(tree.name, arguments)
    if _bits(value) > _MAX_BITS or (stay_real and _leaves_the_reals(tree, arguments, value)):
        raise NoValueError
    return value


def _leaves_the_reals(tree: Call, arguments: list[Value], value: Value) -> bool:
    if not arguments or any(argument.imag for argument in arguments):
        return False
    # x^n is real for every n only where x is positive.
    is_a_power = tree.name == "^" and all(any(variables(one)) for one in tree.arguments)
    return bool(value.imag) or (is_a_power and arguments[0].real < 0)


def _arbitrary(name: str, point: int) -> Fraction:
    """The same on every machine, and for no two variables in a simple relation."""
    # Squaring undoes the checksum's linearity.
    draw = zlib.crc32(str(zlib.crc32(f"{point} {name!a}".encode()) ** 2).encode())
    sign, size = _POINTS[point]
    return (sign or (-1) ** draw) * size * Fraction(2**29 + draw, 2**32 + 15)


def _unknown_function(name: str, arguments: list[Value]) -> Value:
    value = _arbitrary(name, 0)
    for argument in arguments:
        shifted = _add(_multiply(value, argument), _arbitrary(name, 1))
        value = _multiply(shifted, _add(argument, _arbitrary(name, 2)))
        if _bits(value) > _MAX_BITS:
            raise NoValueError
    return value


def _exact(*values: Value) -> bool:
    return all(isinstance(value, Fraction) for value in values)


def _bits(value: Value) -> int:
    if _exact(value):
        return max(value.numerator.bit_length(), value.denominator.bit_length())
    return abs(_mp().mag(value)) if value and _mp().isfinite(value) else 0


def _moderate(value: Value) -> Value:
    if abs(value := inexact(value)) > _MAX_ARGUMENT:
        raise NoValueError
    return value


def _add(a: Value, b: Value) -> Value:
    if _exact(a, b):
        return a + b
    # What is left after cancellation is rounding, and must not pass for a tiny number.
    return Fraction(0) if close(a, -b) and _mp().isfinite(inexact(a)) else inexact(a) + inexact(b)


def _multiply(a: Value, b: Value) -> Value:
    return a * b if _exact(a, b) else inexact(a) * inexact(b)


def _divide(a: Value, b: Value) -> Value:
    return a / b if _exact(a, b) else inexact(a) / inexact(b)


def _power(base: Value, exponent: Value) -> Value:
    if _exact(base, exponent) and exponent.denominator == 1:
        if (_bits(base) - 1) * abs(exponent) > _MAX_BITS:
            raise NoValueError
        return base**exponent.numerator
    return _mp().power(inexact(base), _moderate(exponent))


def _real_power(base: Value, exponent: Value) -> Value:
    """An odd root of a negative number is the real one."""
    if _exact(exponent) and exponent.denominator % 2 and base.imag == 0 and base.real < 0:
        return _multiply(Fraction(-1) ** (exponent.numerator % 2), _power(-base, exponent))
    return _power(base, exponent)


def _factorial(value: Value) -> Value:
    if abs(value) > _MAX_FACTORIAL:
        raise NoValueError
    if _exact(value) and value.denominator == 1:
        return Fraction(math.factorial(value.numerator))
    return _mp().factorial(inexact(value))


def _binomial(n: Value, k: Value) -> Value:
    if _exact(n, k) and n.denominator == k.denominator == 1 and n >= 0:
        if min(k, n - k) * _bits(n) > _MAX_BITS:
            raise NoValueError
        return Fraction(math.comb(n.numerator, k.numerator))
    return _divide(_factorial(n), _multiply(_factorial(k), _factorial(_add(n, -k))))


def _floor(value: Value) -> Fraction:
    if _exact(value):
        return Fraction(math.floor(value))
    nearest = _mp().nint(_moderate(value))
    return Fraction(int(nearest if close(nearest, value) else _mp().floor(value)))


def _function(name: str, argument: Value) -> Value:
    argument = inexact(argument) if name == "ln" else _moderate(argument)
    value = getattr(_mp(), name)(argument)
    # sin(pi) comes out as rounding noise.
    vanishes = name != "exp" and abs(value) < _NOISE < abs(argument)
    return Fraction(0) if vanishes else value


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "+": _add,
    "*": _multiply,
    "/": _divide,
    "^": _real_power,
    "**": _power,
    "!": _factorial,
    "abs": abs,
    "binomial": _binomial,
    "floor": _floor,
    "ceil": lambda value: -_floor(-value),
    "pi": lambda: +_mp().pi,
    "e": lambda: +_mp().e,
    "i": lambda: _mp().j,
    "infinity": lambda: _mp().inf,
}
