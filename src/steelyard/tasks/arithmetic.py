"""Addition and subtraction of numbers of up to two digits, where the answer is one token."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import product
from typing import Any

from steelyard.core.errors import quote
from steelyard.core.rows import TableRow
from steelyard.tasks.pairs import Dropped, Pair, Task
from steelyard.tasks.sources import (
    SPLITS,
    STARTER,
    Draws,
    RepairedRow,
    has_counterfactual,
    hub_splits,
    refuse_unsent,
    untrimmed_prompt,
    whole_number,
)

ROWS = 1000
SMALL_EVERY = 5
"""In every fifth starter row both answers have one digit, and so one token in any tokenizer."""

COUNTERFACTUALS = (
    "random",
    "ones_op1",
    "ones_op2",
    "tens_op1",
    "tens_op2",
    "ones_carry",
    "tens_carry",
)

TEMPLATES = STARTER["arithmetic"]["templates"]

_NEAR_MISSES = (-1, 1, -2, 2, -10, 10)
_SPACED = (
    "A space was put after prompts whose answer would run into the last word. "
    "--verbatim takes them as written."
)

Operands = tuple[int, int]


def to_pairs(
    operator: str, rows: Sequence[TableRow], *, counterfactual: str | None, verbatim: bool
) -> tuple[list[Pair | Dropped], list[str]]:
    """Pair each problem with its counterfactual, whose answer is the incorrect one."""
    column = f"{counterfactual}_counterfactual"
    spaced: list[str] = []

    def prompt(row: TableRow, name: str) -> str:
        """Restore the last space, which spreadsheets trim. Official text is never repaired."""
        text = untrimmed_prompt(row, name, verbatim)
        if isinstance(row, RepairedRow) and text[-1].isascii() and text[-1].isalnum():
            spaced.append(row.where)
            return text + " "
        return text

    def pair(row: TableRow) -> Pair | Dropped:
        clean = prompt(row, "prompt")
        if str(row.get("operator") or operator).strip().replace("\u2212", "-") != operator:
            return Dropped.OTHER_OPERATOR
        if not has_counterfactual(row, column):
            return Dropped.NO_COUNTERFACTUAL
        correct = _number(row, "label")
        misses = (int(correct) + step for step in _NEAR_MISSES)
        return Pair(
            clean,
            prompt(row, f"{column}.prompt"),
            correct,
            _number(row, f"{column}.label"),
            rivals=tuple(str(miss) for miss in misses if miss >= 0),
            labels="single_token",
            where=row.where,
        )

    read = [pair(row) for row in rows]
    return read, [f"{where}: {_SPACED}" for where in spaced[:1]]


def _number(row: TableRow, name: str) -> str:
    number = whole_number(row.require(name))
    if number is None:
        raise row.error(f"{name!r} should be a whole number, not {quote(row.get(name))}")
    return number


def generate(
    sign: str, split: str, n: int = ROWS, *, secret: int | None = None
) -> list[dict[str, Any]]:
    """Generate the first `n` starter rows of a split: sums for `+`, and differences for `-`."""
    draws = Draws(f"arithmetic/{sign}/{split}", secret)
    return [_row(sign, split, index, draws) for index in range(n)]


def _row(sign: str, split: str, index: int, draws: Draws) -> dict[str, Any]:
    template = TEMPLATES[split][index % len(TEMPLATES[split])]
    pool = _problems(sign, split, small=index % SMALL_EVERY == SMALL_EVERY - 1)
    problem = other = draws.one(pool)
    while _answer(sign, other) == _answer(sign, problem):
        other = draws.one(pool)
    word, shown = "plus" if sign == "+" else "minus", _answer(sign, (15, 11))

    def version(operands: Operands) -> dict[str, Any]:
        x, y = operands
        prompt = template.format(x=x, y=y, sign=sign, word=word, shown=shown)
        return {"prompt": prompt, "label": _answer(sign, operands), "operand1": x, "operand2": y}

    row = {"idx": index, "template": template, "operator": sign, **version(problem)}
    row |= {"label": str(row["label"]), "num_digit": len(str(problem[0]))}
    for kind in COUNTERFACTUALS:
        candidates = [other] if kind == "random" else _edits(sign, problem, kind)
        row[f"{kind}_counterfactual"] = version(draws.one(candidates)) if candidates else None
    return row


def _answer(sign: str, problem: Operands) -> int:
    return problem[0] + problem[1] if sign == "+" else problem[0] - problem[1]


@cache
def _problems(sign: str, split: str, small: bool) -> list[Operands]:
    """Return the split's third of the problems whose answers have one digit, or more than one."""
    operands = range(10) if small and sign == "+" else range(10, 100)
    answers = range(10) if small else range(10, 200)
    every = [(x, y) for x in operands for y in operands if x >= y]
    every = [problem for problem in every if _answer(sign, problem) in answers]
    dealt = Draws(f"arithmetic/{sign}").several(every, len(every))
    share = dealt[SPLITS.index(split) :: len(SPLITS)]
    return share + [(y, x) for x, y in share if sign == "+" and x != y]


def _edits(sign: str, problem: Operands, kind: str) -> list[Operands]:
    """List the problems that differ in one operand's digit, or in whether that column carries."""
    column, change = kind.split("_")
    unit = 1 if column == "ones" else 10
    if problem[0] < unit and column == "tens":
        return []

    def variants(operand: int, name: str) -> list[int]:
        if change not in (name, "carry"):
            return [operand]
        rest = operand - operand // unit % 10 * unit
        # The tens of a difference can borrow only if there is a hundred to borrow from.
        end = 20 if (sign, kind, name) == ("-", "tens_carry", "op1") else 10
        return [rest + digit * unit for digit in range(1 if column == "tens" else 0, end)]

    def carries(operands: Operands) -> bool:
        low = (operands[0] % (10 * unit), operands[1] % (10 * unit))
        return _answer(sign, low) not in range(10 * unit)

    return [
        other
        for other in product(variants(problem[0], "op1"), variants(problem[1], "op2"))
        if _answer(sign, other) >= 0
        and other != problem
        and (change != "carry" or carries(other) != carries(problem))
    ]


def _task(operator: str, repo: str, commit: str, rows: Mapping[str, int]) -> Task:
    return Task(
        columns={"prompt": (), "label": ()},
        to_pairs=partial(to_pairs, operator),
        check=refuse_unsent,
        counterfactuals=COUNTERFACTUALS,
        official=hub_splits(repo, commit),
        official_rows=rows,
        starter=partial(generate, operator),
        credit="MIB (Mueller et al., 2025), no licence stated",
    )


ADDITION = _task(
    "+",
    "mib-bench/arithmetic_addition",
    "d56d68b7b1d8f9c7e9a262ec1f89331ed52c7516",
    {"train": 34_440, "validation": 4920, "test": 1000},
)
SUBTRACTION = _task(
    "-",
    "mib-bench/arithmetic_subtraction",
    "9eeb7f0f69c2adc131d81200f501a7f83c06fa8b",
    {"train": 17_424},
)
