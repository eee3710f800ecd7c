"""Generators of the starter problems, which stand in for MATH in its seven subjects."""

from collections.abc import Callable
from fractions import Fraction
from math import comb, gcd
from typing import NamedTuple

from steelyard.robustness.starter.choices import between
from steelyard.tasks.draws import Draws


class MathItem(NamedTuple):
    """A generated problem, with its answer in one of the forms that MATH uses."""

    text: str
    answer: str
    level: str


def _problem(level: int, text: str, answer: int | Fraction | str) -> MathItem:
    if isinstance(answer, Fraction) and answer.denominator > 1:
        sign = "-" if answer < 0 else ""
        answer = f"{sign}\\frac{{{abs(answer.numerator)}}}{{{answer.denominator}}}"
    return MathItem(text, str(answer), f"Level {level}")


def _sum(draws: Draws) -> MathItem:
    a, b = between(draws, 1, 12), between(draws, 1, 9)
    return _problem(1, f"What is ${a} + {b}$?", a + b)


def _product(draws: Draws) -> MathItem:
    a, b = between(draws, 2, 12), between(draws, 2, 9)
    return _problem(1, f"What is ${a} \\times {b}$?", a * b)


def _fractions(draws: Draws) -> MathItem:
    a, b = draws.several(range(2, 13), 2)
    text = f"Write $\\frac{{1}}{{{a}}} + \\frac{{1}}{{{b}}}$ as one fraction in lowest terms."
    return _problem(2, text, Fraction(a + b, a * b))


def _linear(draws: Draws) -> MathItem:
    a, b, x = between(draws, 2, 9), between(draws, 1, 20), between(draws, -6, 12)
    return _problem(1, f"Solve ${a}x + {b} = {a * x + b}$ for $x$.", x)


def _roots(draws: Draws) -> MathItem:
    a, b = sorted(draws.several(range(1, 12), 2))
    text = f"List both solutions of $x^2 - {a + b}x + {a * b} = 0$, with a comma between them."
    return _problem(3, text, f"{a}, {b}")


def _expansion(draws: Draws) -> MathItem:
    a, b = between(draws, 1, 9), between(draws, 1, 9)
    return _problem(2, f"Multiply out $(x + {a})(x + {b})$.", f"x^2 + {a + b}x + {a * b}")


def _committee(draws: Draws) -> MathItem:
    people, seats = between(draws, 5, 14), between(draws, 2, 4)
    text = f"In how many ways can {seats} of {people} people be picked, if order does not matter?"
    return _problem(2, text, comb(people, seats))


def _marbles(draws: Draws) -> MathItem:
    red, blue = between(draws, 2, 9), between(draws, 2, 9)
    text = (
        f"Two marbles are drawn, without replacement, from a bag of {red} red and {blue} blue "
        "ones. What is the probability that both are red?"
    )
    return _problem(4, text, Fraction(comb(red, 2), comb(red + blue, 2)))


def _rectangle(draws: Draws) -> MathItem:
    a, b = draws.several(range(2, 13), 2)
    return _problem(1, f"What is the area of a rectangle with sides {a} and {b}?", a * b)


def _circle(draws: Draws) -> MathItem:
    radius = between(draws, 2, 20)
    text = f"A circle has diameter {2 * radius}. What is its area, in terms of $\\pi$?"
    return _problem(2, text, f"{radius**2}\\pi")


def _diagonal(draws: Draws) -> MathItem:
    edge = between(draws, 2, 20)
    text = f"A cube has volume {edge**3}. Exactly how far apart are two opposite corners of it?"
    return _problem(4, text, f"{edge}\\sqrt{{3}}")


def _divisor(draws: Draws) -> MathItem:
    shared = between(draws, 2, 12)
    a, b = (shared * factor for factor in draws.several(range(2, 12), 2))
    return _problem(2, f"What is the greatest common divisor of {a} and {b}?", gcd(a, b))


def _remainder(draws: Draws) -> MathItem:
    base, power, modulus = between(draws, 2, 9), between(draws, 20, 99), draws.one((11, 13, 17))
    text = f"What remainder does ${base}^{{{power}}}$ leave on division by {modulus}?"
    return _problem(5, text, pow(base, power, modulus))


def _octal(draws: Draws) -> MathItem:
    number = between(draws, 9, 300)
    return _problem(3, f"Write the decimal number {number} in base 8.", f"{number:o}_8")


def _inequality(draws: Draws) -> MathItem:
    a, b = sorted(draws.several(range(1, 12), 2))
    sign, ends = draws.one((("<", "()"), ("\\le", "[]")))
    text = f"For which real $x$ is $x^2 - {a + b}x + {a * b} {sign} 0$? Give an interval."
    return _problem(4, text, f"{a}, {b}".join(ends))


def _cubes_of_roots(draws: Draws) -> MathItem:
    total, product = between(draws, 3, 9), between(draws, 1, 9)
    text = f"The roots of $x^2 - {total}x + {product}$ are $r$ and $s$. What is $r^3 + s^3$?"
    return _problem(5, text, total**3 - 3 * total * product)


def _series(draws: Draws) -> MathItem:
    first, ratio = between(draws, 1, 9), between(draws, 2, 7)
    text = f"Evaluate $\\sum_{{k=0}}^{{\\infty}} \\frac{{{first}}}{{{ratio}^k}}$."
    return _problem(3, text, Fraction(first * ratio, ratio - 1))


def _midpoint(draws: Draws) -> MathItem:
    x, y, dx, dy = (between(draws, low, 6) for low in (-6, -6, 1, 1))
    text = f"Which point lies halfway between $({x - dx}, {y - dy})$ and $({x + dx}, {y + dy})$?"
    return _problem(2, text, f"({x}, {y})")


def _determinant(draws: Draws) -> MathItem:
    a, b, c, d = (between(draws, -5, 9) for _ in range(4))
    matrix = f"\\begin{{pmatrix}} {a} & {b} \\\\ {c} & {d} \\end{{pmatrix}}"
    return _problem(3, f"What is the determinant of ${matrix}$?", a * d - b * c)


def _double_angle(draws: Draws) -> MathItem:
    sine = Fraction(*sorted(draws.several(range(1, 10), 2)))
    text = f"Given that $\\sin t = {sine}$, what is $\\cos 2t$?"
    return _problem(4, text, 1 - 2 * sine**2)


MATH: dict[str, list[Callable[[Draws], MathItem]]] = {
    "algebra": [_linear, _expansion, _roots],
    "counting_and_probability": [_committee, _marbles],
    "geometry": [_rectangle, _circle, _diagonal],
    "intermediate_algebra": [_series, _inequality, _cubes_of_roots],
    "number_theory": [_divisor, _octal, _remainder],
    "prealgebra": [_sum, _product, _fractions],
    "precalculus": [_midpoint, _determinant, _double_angle],
}
