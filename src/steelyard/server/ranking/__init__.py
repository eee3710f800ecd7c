"""Rows' measures as ranked tables. Nothing here reads a file or the database."""

from steelyard.server.ranking.comparing import Difference, compare
from steelyard.server.ranking.figures import Cell, Figure
from steelyard.server.ranking.tables import Cells, Line, Table, rank

__all__ = ["Cell", "Cells", "Difference", "Figure", "Line", "Table", "compare", "rank"]
