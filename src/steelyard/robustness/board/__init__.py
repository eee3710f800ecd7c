"""SCORE as a leaderboard."""

from steelyard.core.board import Board
from steelyard.core.hosting import AssembledBoard
from steelyard.robustness.board import about, offered, reading, scores
from steelyard.robustness.views import view

BOARD: Board = AssembledBoard(
    name="robustness",
    title="SCORE",
    subject="model",
    about=about.ABOUT,
    metrics=scores.METRICS,
    forms=("model", "responses"),
    default=offered.DEFAULT,
    columns=offered.columns,
    measures=scores.measures,
    conditions=scores.conditions,
    redact=scores.redact,
    view=view,
    readers=reading.READERS,
    jobs=f"{__name__}.jobs",
)
