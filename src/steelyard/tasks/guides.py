"""What the guides of MIB's two boards have in common."""

from collections.abc import Collection, Mapping

from steelyard.core import hosting
from steelyard.core.board import Offer


def data_flag(offer: Offer, task: str, built_in: Collection[str]) -> str:
    """Give the `--data` to make an entry on. A task without public rows needs the entrant's own."""
    return hosting.public_data(offer, built_in) or f"{task}.jsonl"


def own_rows(data: Mapping[str, str]) -> str:
    """Say which tasks have no public rows, given the `--data` of each."""
    return "".join(
        f" The task {task} has no public rows, so put your own in `{name}`."
        for task, name in data.items()
        if name not in hosting.PUBLIC
    )
