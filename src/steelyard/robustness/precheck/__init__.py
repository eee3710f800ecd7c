"""What SCORE's leaderboard asks of a model before it is submitted."""

from steelyard.robustness.precheck.checks import check_model, require_passed
from steelyard.robustness.precheck.views import check_view

__all__ = ["check_model", "check_view", "require_passed"]
