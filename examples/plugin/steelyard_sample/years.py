"""A task of the circuit track: a span of years ends after it begins."""

from dataclasses import replace
from typing import Any

from steelyard.tasks import Draws, custom

_EVENTS = ("war", "siege", "reign", "voyage", "drought", "dispute", "alliance", "famine")


def generate(split: str, *, secret: int | None = None) -> list[dict[str, Any]]:
    draws = Draws(f"years/{split}", secret)

    def row() -> dict[str, Any]:
        event, century = draws.one(_EVENTS), draws.one(range(12, 18))
        year = draws.one(range(20, 80))
        prompt = f"The {event} lasted from the year {century}{{}} to the year {century}"
        return {
            "clean": prompt.format(year),
            "counterfactual": prompt.format("01"),
            "correct": str(year + 5),
            "incorrect": str(year - 5),
        }

    return [row() for _ in range(200)]


TASK = replace(custom.TASK, starter=generate)
