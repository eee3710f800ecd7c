"""Reading and grading answers exactly as lm-eval 0.4.13 does, with its faults."""

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from functools import lru_cache
from math import inf, isclose
from typing import ClassVar

from steelyard.core.errors import SteelyardError, quote
from steelyard.robustness.answers.algebra import (
    FUNCTIONS,
    LONGEST,
    LatexParser,
    NoValueError,
    Operation,
    OutOfTimeError,
    Tree,
    UnknownCharacterError,
    Variable,
    call,
    check_time,
    equal,
    inexact,
    negative,
    samples,
    time_limit,
    variables,
)
from steelyard.robustness.answers.labels import LABELS, LETTERS
from steelyard.robustness.answers.text import closing_braces, outermost

_CUE = "the best answer is"


def read_choice(response: str | None, options_format: str | None = None) -> str:
    """Give the word after "the best answer is", or else the whole response, in capitals."""
    answer = response or ""
    if _CUE in (lower := answer.lower()):
        word = re.split("[\n ]", lower.rpartition(_CUE + " ")[2], maxsplit=1)[0]
        answer = re.sub("[^a-z0-9]", "", word)
    answer = answer.upper()
    if options_format and "numeral" in options_format:
        shown = LABELS["roman" if "roman" in options_format else "numeral"][:10]
        if answer in shown:
            return LETTERS[shown.index(answer)]
    return answer


_TOLERANCE = 1e-4
_LONGEST = 1000
_BOX = re.compile(r"\\boxed\{")
_ASKS_FOR_EQUATION = re.compile("(?:Find|Enter|What is|described by) the equation|Find an equation")
_INTERVALS = {"": "[]", ".Ropen": "[)", ".Lopen": "(]", ".open": "()"}


def read_math(response: str | None) -> str | None:
    """Give the contents of the last box, or None if that box is not complete."""
    _, box, rest = (response or "").rpartition("\\boxed")
    end = closing_braces(rest, escapes=False).get(0) if box else None
    return None if end is None else rest[1:end]


def math_gold(solution: str, problem: str, fixes: Iterable[Mapping[str, str]] = ()) -> str:
    """Give a MATH row's reference answer. `fixes` are the rows of `to_be_fixed_questions.json`."""
    boxes = [_normal_form(box) for box in outermost(solution, _BOX, escapes=False)]
    if not boxes:
        raise SteelyardError(f"The solution of {quote(problem)} has no \\boxed{{}} answer.")
    gold = boxes[0]
    if len(set(boxes)) > 1:
        gold = next((fix["answer"] for fix in fixes if fix["problem"] == problem), ", ".join(boxes))
    if gold.count("=") == 1 and not _ASKS_FOR_EQUATION.search(problem):
        return gold.partition("=")[2]
    return gold


@lru_cache(maxsize=1 << 14)
def same_math(prediction: str | None, reference: str | None) -> bool:
    """Tell whether lm-eval takes two answers as equal. That is neither symmetric nor transitive."""
    if prediction is None:
        return False
    try:
        with time_limit():
            if reference is None:
                # lm-eval compares with the word that Python prints for a missing answer.
                return _same_structure(_prepared(prediction)[:_LONGEST].strip(), "None")
            return _same(prediction, reference)
    except (OutOfTimeError, RecursionError):
        return False


def _same(prediction: str, reference: str) -> bool:
    check_time()
    prediction, reference = _prepared(prediction)[:_LONGEST], _prepared(reference)
    if prediction.strip().lower() == reference.strip().lower():
        return True
    given, wanted = _float(prediction), _float(reference)
    if given is not None and wanted is not None:
        scaled = (wanted / 100, wanted, wanted * 100)
        return any(isclose(given, value, rel_tol=_TOLERANCE) for value in scaled)
    return _same_structure(prediction.strip(), reference.strip())


def _same_structure(prediction: str, reference: str) -> bool:
    if not prediction:
        return False
    if interval := re.fullmatch(r"Interval(|\.Ropen|\.Lopen|\.open)\((.*)\)", prediction):
        prediction = interval[2].join(_INTERVALS[interval[1]])
    if _same_without_brackets(prediction, reference):
        return True
    ends = prediction[0] + prediction[-1]
    bracketed = ends in _INTERVALS.values() and ends == reference[:1] + reference[-1:]
    if bracketed and _same_parts(prediction[1:-1], reference[1:-1]):
        return True
    if 0 < prediction.count(",") == reference.count(","):
        return _same_parts(prediction, reference)
    point = prediction.startswith("Point") and reference[:1] + reference[-1:] == "()"
    if point and _same_parts(prediction[prediction.find("(") + 1 : -1], reference[1:-1]):
        return True
    return _symbolically_equal(prediction, reference, _TOLERANCE)


def _same_without_brackets(prediction: str, reference: str) -> bool:
    other_bracket = {"[]": "(", "()": "["}.get(prediction[0] + prediction[-1])
    if other_bracket and not reference.startswith(other_bracket):
        prediction, reference = prediction.strip("[]()"), reference.strip("[]()")
    return re.sub("[{}()]", "", prediction) == re.sub("[{}()]", "", reference)


def _same_parts(prediction: str, reference: str) -> bool:
    given, wanted = prediction.split(","), reference.split(",")
    return len(given) == len(wanted) and all(
        _same(one.strip(), other.strip()) for one, other in zip(given, wanted, strict=True)
    )


def _prepared(answer: str) -> str:
    return _normal_form(answer[1:] if re.match(r"\$\d", answer) else answer)


def _float(text: str) -> float | None:
    try:
        return float(text.replace("{,}" if "{,}" in text else ",", ""))
    except ValueError:
        return None


# lm-eval's normal form of an answer

_WRAPPERS = ("text", "mathrm", "mathcal", "textbf", "textit")
_REPLACEMENTS = {
    "\\!": "",
    "\\%": "%",
    "\\$": "$",
    "$": "",
    "%": "",
    "^{\\circ}": "",
    " or ": " , ",
    " and ": " , ",
    "million": "*10^6",
    "billion": "*10^9",
    "trillion": "*10^12",
}
# Removed one after another, even from inside words. The dots of p.m. match any character.
_UNITS = [
    re.compile(unit + r"(?:es)?s? *(?:\^[0-9]+)?")
    for unit in re.findall(
        r"\S+",
        "degree cm centimeter meter mile second minute hour week month year foot feet inch yard "
        "p.m. PM",
    )
]
_WEEKDAY = re.compile("(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


def _normal_form(answer: str) -> str:
    """Reduce an answer as lm-eval does, even where that loses information."""
    text = _without_text(answer.replace("\\left", "").replace("\\right", ""))
    if "\\in " in text:
        text = text.split("\\in ")[1].strip()
    for wrapper in _WRAPPERS:
        text = text.replace("\\\\" + wrapper, "")
        if whole := re.match(rf"\\{wrapper}\{{(.+)\}}$", text):
            text = whole[1]
    text = _without_units(text)
    if text.startswith("{") and text.endswith("}"):
        text = text[1:-1]
    text = _braced_fractions(re.sub(r"\\sqrt(\s*\w+)", r"\\sqrt{\1}", text))
    text = re.sub("([0-9]) +([0-9])", r"\1+\2", re.sub("- +", "-", text))
    text = re.sub(r"(?<!\d)(\d+) *\\frac\{(\d+)\}\{(\d+)\}", r"\1+\2/\3", text)
    return _as_integer(text.replace(" ", ""))


def _without_text(text: str) -> str:
    pieces = re.split(r"\\text\{\s*(?:or|and)\s*\}\s*", text)
    text = ",".join([*(piece.rstrip() for piece in pieces[:-1]), pieces[-1]])
    text = re.sub(r",\s*,", ",", text)
    value, *units = re.split(r"\\text\s*\{\s*", text)
    if len(units) == 1 and value not in ("", "("):
        return value
    if "\\text{" in text:
        closed = text.rfind("}") + 1
        return re.sub(r"\\text\{([^}]+)\}", r"\1", text[:closed]) + text[closed:]
    # lm-eval stops with an error at a second \mbox.
    return text.partition("\\mbox{")[0]


def _without_units(text: str) -> str:
    for old, new in _REPLACEMENTS.items():
        text = text.replace(old, new)
    for unit in _UNITS:
        text = unit.sub("", text)
    if not _WEEKDAY.search(text):
        text = re.sub("days?", "", text)
    return re.sub(r"\^ *\\circ", "", text)


def _braced_fractions(text: str) -> str:
    text = re.sub(r"\\frac +", r"\\frac", text)
    head, *tails = text.split("\\frac")
    if any(len(tail) < 2 and tail != "{" for tail in tails):
        return text
    return "\\frac".join([head, *map(_braced_arguments, tails)])


def _braced_arguments(tail: str) -> str:
    if tail[0] == "{":
        return tail
    return f"{{{tail[0]}}}" + (tail[1:] if tail[1] == "{" else f"{{{tail[1]}}}{tail[2:]}")


def _as_integer(text: str) -> str:
    try:
        value = float(_THOUSANDS.sub("", text))
        if abs(value - round(value)) > 1e-7:
            return text
        return str(int(float(text.replace(",", "").partition("_")[0])))
    except (ValueError, OverflowError):
        return text


# lm-eval's last resort, which reads an answer as Python or else as LaTeX. Nothing is run here.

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
_OBJECT = Operation("object")
"""What Python accepts but is not a number: a tuple, a set, a truth value. It equals nothing."""


def _symbolically_equal(prediction: str, reference: str, tolerance: float) -> bool:
    """Tell whether two texts are one expression, or real numbers within a relative tolerance."""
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
    """Parse the longest beginning that makes sense, as SymPy does. `1,2` and `1+` are both 1."""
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
    """Apply a bitwise operator, so `2^3` is 1. On two variables it gives SymPy's Xor, no number."""
    trees = [_tree(left), _tree(right)]
    if all(isinstance(tree, Variable) for tree in trees):
        return _OBJECT
    if _OBJECT in trees or any(any(variables(tree)) for tree in trees):
        raise NoValueError
    a, b = samples(*trees)[0]
    if not all(isinstance(value, Fraction) and value.denominator == 1 for value in (a, b)):
        raise NoValueError
    return Fraction(operation(int(a), int(b)))


class _SympyLatex(LatexParser):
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
