"""The circuit track as a leaderboard."""

from steelyard.circuits.board import about, offered, reading, scores
from steelyard.circuits.views import view
from steelyard.core.board import Board
from steelyard.core.hosting import AssembledBoard

BOARD: Board = AssembledBoard(
    name="circuits",
    title="Circuits",
    subject="method",
    about=about.ABOUT,
    metrics=scores.METRICS,
    forms=("files", "repository"),
    default=offered.DEFAULT,
    columns=offered.columns,
    measures=scores.measures,
    conditions=scores.conditions,
    redact=scores.redact,
    view=view,
    readers=reading.READERS,
    jobs=f"{__name__}.jobs",
)
