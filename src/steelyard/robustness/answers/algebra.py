"""Parsing the expressions that a model wrote, and comparing them by their values.

SymPy's and math-verify's parsers hand text to Python's `eval`, and only killing a process stops
their work on a tower of powers. Here text is never run and every operation has a bounded cost, so
a time limit needs neither a signal nor a second process.

A value is an exact fraction where it can be, and otherwise a complex number to 100 digits.
"""

import math
import re
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from fractions import Fraction
from math import inf
from typing import Any, ClassVar

import mpmath


class NoValueError(Exception):
    """The text is not an expression, or its value is undefined or too large to compute."""


@dataclass(frozen=True)
class Variable:
    """A symbol that has no fixed value."""

    name: str


@dataclass(frozen=True)
class Operation:
    """An operator or a function of any name. With no arguments it is a constant."""

    name: str
    arguments: tuple["Tree", ...] = ()


Tree = Fraction | Variable | Operation


def call(name: str, *arguments: Tree) -> Operation:
    """Make the tree that applies an operator or a function to its arguments."""
    return Operation(name, arguments)


def negative(tree: Tree) -> Tree:
    """Make the tree of an expression with its sign changed."""
    return -tree if isinstance(tree, Fraction) else call("*", Fraction(-1), tree)


def variables(tree: Tree) -> Iterator[str]:
    """Yield the name of each variable in a tree."""
    if isinstance(tree, Variable):
        yield tree.name
    elif isinstance(tree, Operation):
        for argument in tree.arguments:
            yield from variables(argument)


SECONDS = 2.0

_deadline = ContextVar("deadline", default=inf)


class OutOfTimeError(Exception):
    """A comparison has used up its time."""


@contextmanager
def time_limit() -> Iterator[None]:
    """Limit a comparison by this thread's processor time, which a busy machine does not change."""
    token = _deadline.set(time.thread_time() + SECONDS)
    try:
        yield
    finally:
        _deadline.reset(token)


def check_time() -> None:
    """Raise if the enclosing `time_limit` has run out."""
    if time.thread_time() > _deadline.get():
        raise OutOfTimeError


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
    """Evaluate the trees at a few fixed points, or at one if they have no variables."""
    constant = not any(any(variables(tree)) for tree in trees)
    try:
        return [
            [_value(tree, point) for tree in trees]
            for point in range(1 if constant else len(_USUAL_POINTS))
        ]
    except (ArithmeticError, ValueError, TypeError) as error:
        raise NoValueError from error


def equal(a: Tree, b: Tree) -> bool:
    """Tell whether two expressions agree at the usual points, where they may be complex."""
    return a == b or all(_close(*pair) for pair in samples(a, b))


def equal_where_real(a: Tree, b: Tree) -> bool:
    """Tell whether two expressions agree where both are real, as `\\sqrt{x^3}` and `x^{3/2}` do."""
    return a == b or all(_close(*pair) for pair in _real_samples(a, b))


def constant_ratio(a: Tree, b: Tree) -> Value | None:
    """Find the factor that turns `b` into `a`, if there is one and it is not zero."""
    pairs = list(_real_samples(a, b))
    if not all(x and y for x, y in pairs):
        return None
    first, *others = (_divide(x, y) for x, y in pairs)
    return first if all(_close(first, other) for other in others) else None


def _close(a: Value, b: Value) -> bool:
    if _exact(a, b):
        return a == b
    a, b = inexact(a), inexact(b)
    if _mp().isinf(a) or _mp().isinf(b):
        return a == b
    return abs(a - b) <= _NOISE * max(abs(a), abs(b))


def inexact(value: Value) -> Value:
    """Convert a fraction to one of mpmath's numbers."""
    return _mp().mpf(value.numerator) / value.denominator if _exact(value) else value


def _real_samples(a: Tree, b: Tree) -> Iterator[list[Value]]:
    """Evaluate both trees where both are real, or at the usual points if that is too seldom."""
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
    return isinstance(tree, Operation) and (
        tree.name == "abs" or any(map(_has_bars, tree.arguments))
    )


def _mp() -> Any:
    """Give this thread's mpmath context. Its functions change the precision as they work."""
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


def _leaves_the_reals(tree: Operation, arguments: list[Value], value: Value) -> bool:
    if not arguments or any(argument.imag for argument in arguments):
        return False
    # x^n is real for every n only where x is positive.
    is_a_power = tree.name == "^" and all(any(variables(one)) for one in tree.arguments)
    return bool(value.imag) or (is_a_power and arguments[0].real < 0)


def _arbitrary(name: str, point: int) -> Fraction:
    """Pick a variable's value: the same on every machine, and unrelated to any other's."""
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
    return Fraction(0) if _close(a, -b) and _mp().isfinite(inexact(a)) else inexact(a) + inexact(b)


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
    """Raise to a power, taking the real one of a negative number's odd roots."""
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
    return Fraction(int(nearest if _close(nearest, value) else _mp().floor(value)))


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


LONGEST = 2000

_GROUPS = {"(": ")", "[": "]", "{": "}", "\\{": "\\}"}
_FENCES = {
    "|": ("|", "abs"),
    "\\lfloor": ("\\rfloor", "floor"),
    "\\lceil": ("\\rceil", "ceil"),
}
_FRACTIONS = ("\\frac", "\\dfrac", "\\tfrac", "\\cfrac")
_BINOMIALS = ("\\binom", "\\dbinom", "\\tbinom")
_OPERATORS = {"*": "*", "\\cdot": "*", "\\times": "*", "/": "/", "\\div": "/", ":": "/"}
_NOT_OPERANDS = re.compile(
    r"\\(?:cdot|times|div|r(?:floor|ceil|angle)|[lg]eq?|[lg]eqslant|neq|to|[rR]ightarrow)"
)
_NAMED_FUNCTIONS = {"\\log": "ln", "\\lg": "ln"} | {
    "\\" + re.sub("^a", "arc", name): name for name in FUNCTIONS
}


class UnknownCharacterError(NoValueError):
    """The text has a character that the grammar does not know."""


class LatexParser:
    """A recursive-descent parser for answers in LaTeX or plain text.

    It reads as a mathematician would. `upstream.py` overrides the public methods.
    """

    token = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+|\\[A-Za-z]+|\\?\S|)")
    constants: ClassVar[Mapping[str, str]] = {
        "\\pi": "pi",
        "\\infty": "infinity",
        "e": "e",
        "i": "i",
    }
    exponentiation = "^"

    def __init__(self, text: str) -> None:
        if len(text) > LONGEST:
            raise NoValueError
        self._text, self._position, self._open_bars = text, 0, 0

    def parse(self) -> Tree:
        """Parse the whole text into a tree."""
        tree = self._sum()
        if self._peek():
            raise NoValueError
        return tree

    def number(self, digits: str) -> Tree:
        """Convert the digits of a number."""
        return Fraction(digits)

    def symbol(self, name: str) -> Tree:
        """Parse a constant or a variable, with its subscript."""
        if self._take("_"):
            return Variable(f"{name}_{{{self.script()}}}")
        return call(self.constants[name]) if name in self.constants else Variable(name)

    def script(self) -> Tree:
        """Parse what follows `^` or `_`."""
        if self._take("-"):
            return negative(self.script())
        token = self._peek()
        if self._is_symbol(token):
            self._next()
            return call(self.constants[token]) if token in self.constants else Variable(token)
        return self._primary()

    def power(self) -> Tree:
        """Parse an operand with its factorials and its exponent."""
        tree = self._primary()
        while self._take("!"):
            if self._peek() == "!":
                raise NoValueError
            tree = call("!", tree)
        return call(self.exponentiation, tree, self._tower()) if self._take("^") else tree

    def root(self, degree: Tree) -> Tree:
        """Parse what stands under a root of this degree."""
        return call(self.exponentiation, self.script(), call("/", Fraction(1), degree))

    def _tower(self) -> Tree:
        exponent = self.script()
        return call(self.exponentiation, exponent, self._tower()) if self._take("^") else exponent

    def _sum(self) -> Tree:
        tree = self._product()
        while sign := self._take("+", "-"):
            term = self._product()
            tree = call("+", tree, term if sign == "+" else negative(term))
        return tree

    def _product(self, *, in_argument: bool = False) -> Tree:
        tree = self._signed(in_argument)
        while operator := self._take(*_OPERATORS):
            tree = call(_OPERATORS[operator], tree, self._signed(in_argument))
        return tree

    def _signed(self, in_argument: bool) -> Tree:
        if sign := self._take("+", "-"):
            tree = self._signed(in_argument)
            return tree if sign == "+" else negative(tree)
        tree = self.power()
        # In sin x cos x, the sine's argument ends at the next function.
        while self._starts_operand(token := self._peek()):
            if in_argument and token in _NAMED_FUNCTIONS:
                break
            factor = self.power()
            if isinstance(tree, Fraction) and isinstance(factor, Fraction) and token[0].isdigit():
                raise NoValueError
            tree = call("*", tree, factor)
        return tree

    def _primary(self) -> Tree:
        token = self._next()
        if token in _GROUPS:
            return self._until(_GROUPS[token])
        if token in _FENCES:
            closer, name = _FENCES[token]
            self._open_bars += token == "|"
            inside = self._until(closer)
            self._open_bars -= token == "|"
            return call(name, inside)
        if token in _FRACTIONS or token in _BINOMIALS:
            name = "/" if token in _FRACTIONS else "binomial"
            return call(name, self._argument(), self._argument())
        if token == "\\sqrt":
            return self.root(self._until("]") if self._take("[") else Fraction(2))
        if token in _NAMED_FUNCTIONS:
            return self._function(token)
        if _is_number(token):
            return self.number(token)
        if self._is_symbol(token):
            return self.symbol(token)
        raise NoValueError

    def _argument(self) -> Tree:
        """Parse a group or, as in `\\frac12`, one character."""
        token = self._peek()
        if not token[:1].isdecimal():
            return self.script()
        self._position = self._text.index(token, self._position) + 1
        return Fraction(token[0])

    def _function(self, token: str) -> Tree:
        name = _NAMED_FUNCTIONS[token]
        base = self.script() if self._take("_") else Fraction(10) if token == "\\lg" else None
        exponent = self.script() if self._take("^") else None
        if exponent == -1 and "a" + name in FUNCTIONS:
            name, exponent = "a" + name, None
        argument = self._until(")") if self._take("(") else self.bare_argument()
        tree = call(name, argument)
        if base is not None:
            tree = call("/", tree, call("ln", base))
        return tree if exponent is None else call(self.exponentiation, tree, exponent)

    def bare_argument(self) -> Tree:
        """Parse the argument of a function that has no parentheses."""
        return self._signed(in_argument=True)

    def _until(self, closer: str) -> Tree:
        tree = self._sum()
        if not self._take(closer):
            raise NoValueError
        return tree

    def _starts_operand(self, token: str) -> bool:
        if token == "|":
            return not self._open_bars
        return token in _GROUPS or _is_number(token) or _is_word(token)

    def _is_symbol(self, token: str) -> bool:
        special = (*_FRACTIONS, *_BINOMIALS, *_FENCES, *_NAMED_FUNCTIONS, "\\sqrt")
        return _is_word(token) and token not in special

    def _peek(self) -> str:
        found = self.token.match(self._text, self._position)
        if found is None:
            raise UnknownCharacterError
        self._end_of_token = found.end()
        return found[1]

    def _next(self) -> str:
        token = self._peek()
        self._position = self._end_of_token
        return token

    def _take(self, *tokens: str) -> str | None:
        return self._next() if self._peek() in tokens else None


def _is_number(token: str) -> bool:
    return token.removeprefix(".")[:1].isdecimal()


def _is_word(token: str) -> bool:
    return token.removeprefix("\\").isalpha() and not _NOT_OPERANDS.fullmatch(token)
