"""A recursive-descent parser for the LaTeX, and the plain text, in which answers are written."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import ClassVar

from steelyard.robustness.answers.algebra.tree import (
    NoValueError,
    Tree,
    Variable,
    call,
    negative,
)
from steelyard.robustness.answers.algebra.values import FUNCTIONS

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
    pass


def parse(text: str) -> Tree:
    return Parser(text).parse()


class Parser:
    """Reads as a mathematician would. The public methods are where lm-eval's reading differs."""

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
        tree = self._sum()
        if self._peek():
            raise NoValueError
        return tree

    def number(self, digits: str) -> Tree:
        return Fraction(digits)

    def symbol(self, name: str) -> Tree:
        if self._take("_"):
            return Variable(f"{name}_{{{self.script()}}}")
        return call(self.constants[name]) if name in self.constants else Variable(name)

    def script(self) -> Tree:
        """What follows `^` or `_`."""
        if self._take("-"):
            return negative(self.script())
        token = self._peek()
        if self._is_symbol(token):
            self._next()
            return call(self.constants[token]) if token in self.constants else Variable(token)
        return self._primary()

    def power(self) -> Tree:
        tree = self._primary()
        while self._take("!"):
            if self._peek() == "!":
                raise NoValueError
            tree = call("!", tree)
        return call(self.exponentiation, tree, self._tower()) if self._take("^") else tree

    def root(self, degree: Tree) -> Tree:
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
        """A group or, as in `\\frac12`, one character."""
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
        """The argument of a function that has no parentheses."""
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
