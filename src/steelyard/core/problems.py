"""What can be wrong with a submission."""

from collections.abc import Sequence
from dataclasses import dataclass

from steelyard.core.errors import SteelyardError


@dataclass(frozen=True)
class Problem:
    file: str
    """The file or the folder, from the top of the submission."""
    expected: str
    found: str
    rule: bool = False
    """It breaks a rule of the leaderboard, and the submission can be evaluated all the same."""

    def __str__(self) -> str:
        where = "The folder" if self.file == "." else self.file
        return f"{where}: expected {self.expected}; found {self.found}."


def refuse(name: str, problems: Sequence[Problem]) -> None:
    """One error that lists every problem, if there is any."""
    if problems:
        lines = "".join(f"\n  {problem}" for problem in problems)
        raise SteelyardError(f"{name} has {count(len(problems), 'problem')}:{lines}")


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"
