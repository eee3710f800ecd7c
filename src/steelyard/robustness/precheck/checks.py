"""The six checks as one Result."""

import os
import shlex

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath
from steelyard.core.result import Provenance, Result
from steelyard.robustness.precheck.card import check_card
from steelyard.robustness.precheck.findings import TITLES, Finding
from steelyard.robustness.precheck.repository import Repository, open_repository
from steelyard.robustness.precheck.weights import check_weights


def check_model(model: StrPath, revision: str | None = None) -> Result:
    """Hold a model to the six conditions of SCORE's leaderboard, without loading its weights.

    `details["checks"]` has each one's status and reason, and `details["passed"]` is false if any
    failed.

    Args:
        model: a hub id or a folder.
        revision: a branch, tag or commit on the hub.
    """
    repository = open_repository(os.fspath(model), revision)
    weights, parameters = check_weights(repository)
    found = {"public": _public(repository), "safetensors": weights, **_contents(repository)}
    pinned = ["--revision", repository.commit] if repository.commit else []
    return Result(
        benchmark="robustness",
        scores={},
        details={
            "checks": {name: found[name]._asdict() for name in TITLES},
            "passed": all(finding.status != "failed" for finding in found.values()),
            "parameters": parameters,
        },
        provenance=Provenance(
            model=repository.name,
            model_commit=repository.commit,
            command=shlex.join(["steelyard", "robustness", "check", repository.name, *pinned]),
        ),
    )


def require_passed(result: Result) -> None:
    """Raise one error that names the failed checks in a Result of `check_model`, if any."""
    checks = result.details["checks"]
    if failed := [name for name, check in checks.items() if check["status"] == "failed"]:
        raise SteelyardError(
            f"{result.provenance.model} fails {len(failed)} of the {len(checks)} checks: "
            f"{', '.join(name.replace('_', ' ') for name in failed)}."
        )


def _public(repository: Repository) -> Finding:
    if repository.commit is None:
        return Finding("skipped", "This is a folder. Upload it, then check its hub id.")
    if repository.private:
        return Finding("failed", "The repository is private.")
    if repository.gated:
        return Finding("failed", "The repository is gated, so not everyone can download it.")
    return Finding("passed", "Anyone can download it.")


def _contents(repository: Repository) -> dict[str, Finding]:
    if repository.folder is None:
        unread = Finding("failed", "The repository has no config.json and no README.md.")
        if repository.gated:
            unread = Finding("skipped", "Set HF_TOKEN to a token of an account that has access.")
        return dict.fromkeys(("loads", "no_remote_code", "licence", "model_card"), unread)
    from steelyard.robustness.precheck.loading import check_loading

    return check_loading(repository.folder) | check_card(repository.folder / "README.md")
