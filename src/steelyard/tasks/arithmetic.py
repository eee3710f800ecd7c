"""Addition and subtraction of numbers of up to two digits, where the answer is one token."""

from collections.abc import Mapping, Sequence
from functools import partial

from steelyard.core.errors import quote
from steelyard.core.rows import Row
from steelyard.tasks import arithmetic_starter, cells
from steelyard.tasks.pairs import Dropped, Pair
from steelyard.tasks.splits import hub_splits
from steelyard.tasks.task import Task

_NEAR_MISSES = (-1, 1, -2, 2, -10, 10)
_NO_SPACE = (
    "As in MIB, the answer follows the prompt with no space, and here it runs into the last word. "
    "If a spreadsheet trimmed the prompts, put their last space back."
)


def to_pairs(
    operator: str, rows: Sequence[Row], *, counterfactual: str | None, verbatim: bool
) -> tuple[list[Pair | Dropped], list[str]]:
    column = f"{counterfactual}_counterfactual"

    def pair(row: Row) -> Pair | Dropped:
        clean = cells.prompt(row, "prompt", verbatim)
        if str(row.get("operator") or operator).strip().replace("\u2212", "-") != operator:
            return Dropped.OTHER_OPERATOR
        if not cells.has_version(row, column):
            return Dropped.NO_COUNTERFACTUAL
        correct = _number(row, "label")
        misses = (int(correct) + step for step in _NEAR_MISSES)
        return Pair(
            clean,
            cells.prompt(row, f"{column}.prompt", verbatim),
            correct,
            _number(row, f"{column}.label"),
            rivals=tuple(str(miss) for miss in misses if miss >= 0),
            labels="single_token",
            where=row.where,
        )

    read = [pair(row) for row in rows]
    joined = [p.where for p in read if isinstance(p, Pair) and str(p.clean)[-1].isalnum()]
    return read, [f"{where}: {_NO_SPACE}" for where in joined[:1]]


def _number(row: Row, name: str) -> str:
    number = cells.digits(row.require(name))
    if number is None:
        raise row.error(f"{name!r} should be a whole number, not {quote(row.get(name))}")
    return number


def _task(operator: str, repo: str, commit: str, rows: Mapping[str, int]) -> Task:
    return Task(
        columns={"prompt": (), "label": ()},
        to_pairs=partial(to_pairs, operator),
        counterfactuals=arithmetic_starter.COUNTERFACTUALS,
        official=hub_splits(repo, commit),
        official_rows=rows,
        starter=partial(arithmetic_starter.generate, operator),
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
