"""Tables of models' scores on benchmarks, and reading them as people save them."""

from steelyard.agreement.tables.reading import EXAMPLE, read_scores
from steelyard.agreement.tables.table import Column, ScoreTable

__all__ = ["EXAMPLE", "Column", "ScoreTable", "read_scores"]
