"""A robustness Result as tables and charts."""

from steelyard.core.result import Result
from steelyard.core.view import View
from steelyard.robustness.views.comparison import comparison_view
from steelyard.robustness.views.estimate import estimate_view
from steelyard.robustness.views.published import published_view
from steelyard.robustness.views.scores import scores_view


def view(result: Result) -> View:
    """For the Result of `run`, `rescore` or `compare`."""
    if "published" in result.details:
        return published_view(result)
    if "estimate" in result.details:
        return estimate_view(result)
    return comparison_view(result) if "compared" in result.details else scores_view(result)
