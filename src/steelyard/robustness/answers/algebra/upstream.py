"""lm-eval's last resort, which reads an answer as Python or else as LaTeX, without running it."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from math import inf, isclose
from typing import ClassVar

from steelyard.robustness.answers.algebra.latex import LONGEST, Parser, UnknownCharacterError
from steelyard.robustness.answers.algebra.limit import check_time
from steelyard.robustness.answers.algebra.tree import (
    Call,
    NoValueError,
    Tree,
    Variable,
    call,
    negative,
    variables,
)
from steelyard.robustness.answers.algebra.values import FUNCTIONS, equal, inexact, samples

_CONSTANTS = {"pi": "pi", "E": "e", "I": "i", "oo": "infinity"}
_FUNCTIONS = {name: name for name in FUNCTIONS} | {
    "log": "ln",
    "abs": "abs",
    "Abs": "abs",
    "floor": "floor",
    "ceiling": "ceil",
    "factorial": "!",
    "binomial": "binomial",
    "Rational": "/",
}
_ARITHMETIC = {ast.Add: "+", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}
_BITWISE: dict[type, Callable[[int, int], int]] = {
    ast.BitXor: operator.xor,
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
}
# Strings, backslashes and a digit before a keyword would make Python's parser print warnings.
_NOT_PYTHON = re.compile(r"""["'\\#]|\d\.?(?:and|else|for|if|in|is|not|or)""")
_FACTORIAL = re.compile(r"(?<![\w.])(\w+|\([^()]*\))!(?![!=])")
_IGNORED = re.compile(r"""(?<!\\)\\(?:[,:;!*\-./"(=]|q?quad(?![A-Za-z]))""")
_OBJECT = Call("object")
"""What Python accepts but is not a number: a tuple, a set, a truth value. It equals nothing."""


def symbolically_equal(prediction: str, reference: str, tolerance: float) -> bool:
    """Whether the two are the same expression, or real numbers within a relative tolerance."""
    try:
        a, b = _parse(prediction), _parse(reference)
        if _OBJECT in (a, b):
            return False
        x, y = map(inexact, samples(a, b)[0])
        if any(variables(a)) or any(variables(b)):
            # Infinity less infinity does not simplify to zero.
            return abs(x) < inf and equal(a, b)
        if equal(a, b):
            return True
        return x.imag == y.imag == 0 and isclose(float(x.real), float(y.real), rel_tol=tolerance)
    except NoValueError:
        return False


def _parse(text: str) -> Tree:
    try:
        return _as_python(text)
    except NoValueError:
        return _as_latex(text)


def _as_latex(text: str) -> Tree:
    """SymPy reads the longest beginning that makes sense, so `1,2` and `1+` are both 1."""
    text = re.sub(r"(?<=\d) +(?=\d)", "", _IGNORED.sub(" ", text))
    while True:
        check_time()
        parser = _SympyLatex(text)
        try:
            return parser.parse()
        except NoValueError as error:
            text = parser.read_before_last_token()
            if isinstance(error, UnknownCharacterError) or not text:
                raise


def _as_python(text: str) -> Tree:
    if len(text) > LONGEST or _NOT_PYTHON.search(text):
        raise NoValueError
    try:
        # Parsing runs nothing, and only the nodes below are given a meaning.
        return _tree(ast.parse(_FACTORIAL.sub(r"factorial(\1)", text), mode="eval").body)
    except (SyntaxError, ValueError, MemoryError) as error:
        raise NoValueError from error


def _tree(node: ast.expr) -> Tree:
    match node:
        case ast.Constant(value=bool()) | ast.Name(id="N" | "O" | "Q" | "S"):
            return _OBJECT
        case ast.Constant(value=int(number)):
            return Fraction(number)
        case ast.Constant(value=float(number)):
            return Fraction(repr(number))
        case ast.Name(id=name):
            return call(_CONSTANTS[name]) if name in _CONSTANTS else Variable(name)
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            tree = _operand(operand)
            return negative(tree) if isinstance(sign, ast.USub) else tree
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _BITWISE:
            return _bitwise(_BITWISE[type(op)], left, right)
        case ast.BinOp(left=left, op=ast.Sub(), right=right):
            return call("+", _operand(left), negative(_operand(right)))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
            return call(_ARITHMETIC[type(op)], _operand(left), _operand(right))
        case ast.Call(func=ast.Name(id=name), args=arguments) if name not in _CONSTANTS:
            return _applied(name, [_operand(argument) for argument in arguments])
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
            for item in items:
                _tree(item)
            return _OBJECT
    raise NoValueError


def _operand(node: ast.expr) -> Tree:
    if (tree := _tree(node)) == _OBJECT:
        raise NoValueError
    return tree


def _applied(name: str, arguments: list[Tree]) -> Tree:
    if name == "sqrt":
        return call("**", *arguments, Fraction(1, 2))
    if name == "log" and len(arguments) == 2:
        return call("/", *(call("ln", argument) for argument in arguments))
    return call(_FUNCTIONS.get(name, f"{name}()"), *arguments)


def _bitwise(operation: Callable[[int, int], int], left: ast.expr, right: ast.expr) -> Tree:
    """`2^3` is 1. Between two variables, `^` is SymPy's exclusive or, which is no number."""
    trees = [_tree(left), _tree(right)]
    if all(isinstance(tree, Variable) for tree in trees):
        return _OBJECT
    if _OBJECT in trees or any(any(variables(tree)) for tree in trees):
        raise NoValueError
    a, b = samples(*trees)[0]
    if not all(isinstance(value, Fraction) and value.denominator == 1 for value in (a, b)):
        raise NoValueError
    return Fraction(operation(int(a), int(b)))


class _SympyLatex(Parser):
    """SymPy's grammar, in which pi, e and i are mere variables and `x(x+1)` is a function."""

    token = re.compile(
        r"\s*+(\d++(?:,\d{3})*+(?:\.\d+|(?!\.))|\\[A-Za-z]+|d?[A-Za-z]|"
        r"\\[{}]|[-+*/(){}\[\]|_^:=<>!',.]|&=|$)"
    )
    constants: ClassVar[Mapping[str, str]] = {"\\infty": "infinity"}
    exponentiation = "**"

    def parse(self) -> Tree:
        tree = self._sum()
        relation = re.fullmatch(r"&?=|[<>]|\\[lg]eq?|\\[lg]eqslant|\\neq", self._peek())
        return _OBJECT if relation else tree

    def read_before_last_token(self) -> str:
        return re.sub(r"(?:\\[A-Za-z]+|\\?.)$", "", self._text[: self._position + 1].rstrip())

    def number(self, digits: str) -> Tree:
        if re.fullmatch(r"0+[1-9]\d*", digits := digits.replace(",", "")):
            raise UnknownCharacterError
        return Fraction(digits)

    def symbol(self, name: str) -> Tree:
        tree = super().symbol(name)
        if not isinstance(tree, Variable):
            return tree
        name = tree.name.removeprefix("\\")
        while self._take("'"):
            name += "'"
        if not self._take("("):
            return Variable(name)
        arguments = [self._sum()]
        while self._take(","):
            arguments.append(self._sum())
        if not self._take(")"):
            raise NoValueError
        return call(f"{name}()", *arguments)

    def script(self) -> Tree:
        if self._peek() in ("-", "(", "[", "\\sqrt"):
            raise NoValueError
        return super().script()

    def power(self) -> Tree:
        tree = self._primary()
        while self._take("^"):
            tree = call("**", tree, self.script())
        while self._take("!"):
            tree = call("!", tree)
        return tree

    def root(self, degree: Tree) -> Tree:
        if self._peek() != "{":
            raise NoValueError
        return super().root(degree)

    def bare_argument(self) -> Tree:
        return self._product(in_argument=True)
