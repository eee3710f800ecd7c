"""The causal variable track as a leaderboard."""

from steelyard.causal.board import about, offered, reading, scores
from steelyard.causal.views import view
from steelyard.core.board import Board
from steelyard.core.hosting import AssembledBoard

BOARD: Board = AssembledBoard(
    name="causal",
    title="Causal variables",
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
