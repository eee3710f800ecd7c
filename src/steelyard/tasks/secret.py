"""A private split: the starter generators, drawn from a secret."""

from collections.abc import Mapping
from typing import Any

from steelyard.core.errors import SteelyardError
from steelyard.tasks.sources import RowSource


def secret_rows(source: RowSource, split: str, secret: int) -> list[dict[str, Any]]:
    """The split's templates and words, combined as in no starter row."""
    if source.starter is None:
        raise SteelyardError("This task has no generator.")
    public = set(map(_item, source.starter(split)))
    return [row for row in source.starter(split, secret=secret) if _item(row) not in public]


def _item(row: Mapping[str, Any]) -> str:
    """With its first counterfactual, since a task with few prompts has them all in public."""
    others = [cell for name, cell in row.items() if name.endswith("_counterfactual")]
    return repr((row["prompt"], others[0]["prompt"]) if others else row)
