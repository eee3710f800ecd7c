"""An expression as a tree."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction


class NoValueError(Exception):
    """The text is not an expression, or its value is undefined or too large to compute."""


@dataclass(frozen=True)
class Variable:
    name: str


@dataclass(frozen=True)
class Call:
    """An operator, a function or, with no arguments, a constant. Any name is allowed."""

    name: str
    arguments: tuple["Tree", ...] = ()


Tree = Fraction | Variable | Call


def call(name: str, *arguments: Tree) -> Call:
    return Call(name, arguments)


def negative(tree: Tree) -> Tree:
    return -tree if isinstance(tree, Fraction) else call("*", Fraction(-1), tree)


def variables(tree: Tree) -> Iterator[str]:
    if isinstance(tree, Variable):
        yield tree.name
    elif isinstance(tree, Call):
        for argument in tree.arguments:
            yield from variables(argument)
