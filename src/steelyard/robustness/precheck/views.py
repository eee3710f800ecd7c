"""The six checks as a table."""

from steelyard.core.result import Result, provenance_grid
from steelyard.core.view import Grid, View
from steelyard.robustness.precheck.findings import TITLES


def check_view(result: Result) -> View:
    checks, provenance = result.details["checks"], result.provenance
    rows = [[TITLES[name], check["status"], check["message"]] for name, check in checks.items()]
    if not result.details["passed"]:
        title = "Not ready for SCORE's leaderboard"
    elif all(check["status"] == "passed" for check in checks.values()):
        title = "Ready for SCORE's leaderboard"
    else:
        title = "No check failed, but some are left to you"
    return View(
        title,
        " · ".join(filter(None, [provenance.model, provenance.model_commit])),
        [Grid("Checks", ["Check", "Status", "Found"], rows, numeric=False)],
        [provenance_grid(provenance)],
    )
