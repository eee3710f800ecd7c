"""Addition and subtraction of numbers of up to two digits, where the answer is one token."""

from collections.abc import Mapping, Sequence
from functools import partial

from steelyard.core.errors import quote
from steelyard.core.rows import Row
from steelyard.tasks import arithmetic_starter, cells
from steelyard.tasks.pairs import Dropped, Pair
from steelyard.tasks.sources import refuse_unsent
from steelyard.tasks.splits import hub_splits
from steelyard.tasks.task import Task
from steelyard.tasks.typography import RepairedRow

_NEAR_MISSES = (-1, 1, -2, 2, -10, 10)
_SPACED = (
    "A space was put after prompts whose answer would run into the last word. "
    "--verbatim takes them as written."
)


def to_pairs(
    operator: str, rows: Sequence[Row], *, counterfactual: str | None, verbatim: bool
) -> tuple[list[Pair | Dropped], list[str]]:
    column = f"{counterfactual}_counterfactual"
    spaced: list[str] = []

    def prompt(row: Row, name: str) -> str:
        """Spreadsheets trim a prompt's last space. Official text is never repaired."""
        text = cells.prompt(row, name, verbatim)
        if isinstance(row, RepairedRow) and text[-1].isascii() and text[-1].isalnum():
            spaced.append(row.where)
            return text + " "
        return text

    def pair(row: Row) -> Pair | Dropped:
        clean = prompt(row, "prompt")
        if str(row.get("operator") or operator).strip().replace("\u2212", "-") != operator:
            return Dropped.OTHER_OPERATOR
        if not cells.has_version(row, column):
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


def _number(row: Row, name: str) -> str:
    number = cells.digits(row.require(name))
    if number is None:
        raise row.error(f"{name!r} should be a whole number, not {quote(row.get(name))}")
    return number


def _task(operator: str, repo: str, commit: str, rows: Mapping[str, int]) -> Task:
    return Task(
        columns={"prompt": (), "label": ()},
        to_pairs=partial(to_pairs, operator),
        check=refuse_unsent,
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
