"""Compares saved runs on the pairs that all of them scored, with the leaderboard's paired test."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np

from steelyard.causal.options import FULL_VECTOR, CausalCompareOptions
from steelyard.causal.results import (
    CausalComparison,
    CausalResult,
    CausalSubmissionResult,
    Difference,
    sites_of,
)
from steelyard.causal.scoring import ScoredPairs, deciding, estimates
from steelyard.causal.sites import Site, spell
from steelyard.core import gate
from steelyard.core.errors import IncomparableError, SteelyardError, choose, quote, warn
from steelyard.core.files import StrPath
from steelyard.core.intervals import (
    ALPHA,
    Estimate,
    Keys,
    difference,
    interval,
    item_keys,
    outcome,
)
from steelyard.core.options import accepts, command_line
from steelyard.core.result import Result, Score
from steelyard.tasks.mib import shared_provenance

Input = Result | StrPath


@dataclass(frozen=True)
class _EstimatedRun:
    """Holds a run's scores on the shared pairs, overall and for each patch."""

    name: str
    result: CausalResult
    scores: dict[str, Estimate]
    patches: dict[frozenset[Site], tuple[str, Estimate]]
    """Each patch's spelling and score, by its sites."""


@accepts(CausalCompareOptions)
@gate.gated("causal")
def compare(
    runs: Sequence[Input] | Mapping[str, Input], *, options: CausalCompareOptions
) -> CausalComparison:
    """Give each later run's scores less each earlier one's, on the pairs that all of them scored.

    `scores` has `<name>/selected` and `<second> - <first>/selected`, and likewise `best` and
    `average`. `to_frame("differences")` and `to_frame("sites")` say which run is `ahead`.

    Args:
        runs: Results of `sweep`, `train` or `evaluate`, or their files. A mapping names them.
    """
    given = _named(runs, options.names or ())
    files = {name: _cells(name, item) for name, item in given.items()}
    results = _on_one_variable(files, options)
    options.check_is_pair(len(results))
    _check_comparable(results)
    estimated, n_pairs = _on_shared_pairs(results)
    scores = {f"{r.name}/{key}": interval(e) for r in estimated for key, e in r.scores.items()}
    overall: list[Difference] = []
    by_site: list[Difference] = []
    for first, second in combinations(estimated, 2):
        shared = [sites for sites in first.patches if sites in second.patches]
        # `average` takes each layer's luckiest site, so it favours the run that has more.
        is_alike = shared and first.patches.keys() == second.patches.keys()
        for key in ("selected", "best", "average") if is_alike else ("selected", "best"):
            if key in first.scores and key in second.scores:
                sides = deciding(key, first.scores), deciding(key, second.scores)
                overall.append(_difference(first, second, key, *sides))
                scores[f"{second.name} - {first.name}/{key}"] = Score.model_validate(overall[-1])
        for sites in shared:
            (patch, ours), (_, theirs) = first.patches[sites], second.patches[sites]
            alpha = ALPHA / len(shared)  # Bonferroni's correction for the number of sites
            by_site.append(_difference(first, second, patch, [ours], [theirs], alpha))
    if not overall and not by_site:
        raise IncomparableError("The runs share no held-out score and no site. Score more rows.")

    paths = [os.fspath(item) for item in given.values() if not isinstance(item, Result)]
    words, flags = ["causal", "compare", *paths], options.replace(names=list(given)).flags()
    command = command_line(words, flags) if len(paths) == len(given) else None
    details = estimated[0].result.details
    result = CausalComparison(
        benchmark="causal",
        scores=scores,
        details={
            "variable": details["variable"],
            "metric": details["metric"],
            "pairs": n_pairs,
            "compared": {name: _record(result) for name, result in results.items()},
            "differences": overall,
            "site_differences": by_site,
            "warnings": list(map(warn, _remarks(results, n_pairs))),
        },
        provenance=shared_provenance(results.values(), command),
    )
    if options.fail_if_worse:
        gaps = list(_gaps(files, estimated[0], n_pairs, options))
        result.details["gate"] = _judged(*estimated, overall=overall, gaps=gaps, options=options)
    return result


def _judged(
    first: _EstimatedRun,
    second: _EstimatedRun,
    *,
    overall: Sequence[Difference],
    gaps: Sequence[str],
    options: CausalCompareOptions,
) -> gate.Gate:
    """Test the overall scores. A variable that moves to another site is no worse located."""
    names = [gap["score"] for gap in overall]
    higher_wins = first.result.details["metric"] != "mse"
    contests = [
        gate.Contest(name, [first.scores[name]], [second.scores[name]], higher_wins=higher_wins)
        for name in names
        if name != "best" or "selected" not in names  # which has to bear out a lead in it
    ]
    note = "This is about these featurizers, and not their methods."
    is_trained = any(run.result.details["method"] != FULL_VECTOR for run in (first, second))
    unlike = _unfairness(first.result, second.result)
    if first.result.provenance.seed != second.result.provenance.seed:
        unlike.append("The runs differ in --seed, whose luck the intervals do not cover.")
    return gate.judge(contests, options, unlike=unlike, gaps=gaps, note=note * is_trained)


def _gaps(
    files: Mapping[str, Mapping[str, CausalResult]],
    first: _EstimatedRun,
    n_pairs: int,
    options: CausalCompareOptions,
) -> Iterator[str]:
    """Name what the first run scored and the second did not."""
    ours, *others = (set(map(_subject, cells.values())) for cells in files.values())
    if (lost := ours.difference(*others) if others else ()) and not (
        options.task or options.variable
    ):
        yield f"The second run lacks {', '.join(map('/'.join, sorted(lost)))}."
    if n_lost := len(first.result.details["items"]["row"]) - n_pairs:
        yield (
            f"The second run lacks {n_lost:,} of the first's pairs. Give both the same --data and "
            "--limit and, for models that get other pairs right, --no-filter."
        )


def _named(runs: Sequence[Input] | Mapping[str, Input], names: Sequence[str]) -> dict[str, Input]:
    """Name the runs by the mapping's keys, by `names`, or else after their files or methods."""
    if isinstance(runs, Mapping):
        names, runs = list(map(str, runs)), list(runs.values())
    listed = runs if isinstance(runs, list | tuple) else ()
    items: list[Any] = [getattr(run, "result", run) for run in listed]  # as `train` returns it
    if not items or not all(isinstance(item, Result | str | os.PathLike) for item in items):
        raise SteelyardError("Give a list of at least two Results, or of their files.")
    if not names:
        short = [
            item.details.get("method", "run") if isinstance(item, Result) else Path(item).stem
            for item in items
        ]
        names = [f"{s} ({n})" if short.count(s) > 1 else s for n, s in enumerate(short, 1)]
    if not len(items) == len(names) == len({name for name in names if name.strip()}):
        raise SteelyardError(f"Each of {len(items)} runs needs a name of its own: {quote(names)}.")
    return dict(zip(names, items, strict=True))


def _cells(name: str, item: Input) -> dict[str, CausalResult]:
    """Read a run. The Result of a whole submission gives one for each of its cells."""
    result = item.typed() if isinstance(item, Result) else Result.load(item)
    if isinstance(result, CausalSubmissionResult):
        return result.cells
    if not isinstance(result, CausalResult):
        raise SteelyardError(f"{name} is not a Result of `causal sweep`, `train` or `evaluate`.")
    return {"": result}


def _subject(result: CausalResult) -> tuple[str, str]:
    return str(result.provenance.task), result.details["variable"]


def _on_one_variable(
    files: Mapping[str, Mapping[str, CausalResult]], options: CausalCompareOptions
) -> dict[str, CausalResult]:
    """Keep the cells of the one task and variable that every file has."""
    held = {name: set(map(_subject, cells.values())) for name, cells in files.items()}
    shared = sorted(set.intersection(*held.values()))
    if not shared:
        found = (f"{name} has {', '.join(map('/'.join, sorted(s)))}" for name, s in held.items())
        raise IncomparableError(f"The runs share no task and variable: {'; '.join(found)}.")
    for part, kind in enumerate(("task", "variable")):
        if (wanted := getattr(options, kind)) is not None:
            chosen = choose(kind, wanted, dict.fromkeys(both[part] for both in shared))
            shared = [both for both in shared if both[part] == chosen]
    if len(shared) > 1:
        names = ", ".join(map("/".join, shared))
        raise SteelyardError(f"The runs share {names}. Choose one with --task or --variable.")
    results = {}
    for name, cells in files.items():
        kept = {key: cell for key, cell in cells.items() if _subject(cell) in shared}
        for key, cell in kept.items():
            apart = key.removeprefix("/".join(_subject(cell)))
            results[name + apart * (len(kept) > 1)] = cell
    if len(results) < 2:
        raise SteelyardError("Give at least two runs to compare.")
    return results


def _check_comparable(results: Mapping[str, CausalResult]) -> None:
    """Refuse runs that lack their pairs' scores, or that judge an output in different ways."""
    for name, result in results.items():
        details = result.details
        if "items" not in details:
            raise SteelyardError(f"{name} lists no score for each pair, so it cannot be paired.")
        by_site = details.get("items_by_site", [])
        columns: list[Any] = [*details["items"].values(), *by_site]
        indices = [*result.selected_indices, details["best"]]
        if (
            {len(column) for column in columns} != {len(columns[0]) or None}
            or len(by_site) not in (0, len(details["sites"]))
            or any(isinstance(column, str) and column.strip("01") for column in by_site)
            or not all(0 <= index < len(details["sites"]) for index in indices)
        ):
            raise SteelyardError(f"{name} is damaged: its scores do not fit its pairs and sites.")
    terms: dict[str, list[object]] = {
        "protocol": [result.provenance.protocol for result in results.values()],
        "metric": [result.details["metric"] for result in results.values()],
        "--new-tokens": [r.provenance.settings.get("new_tokens") for r in results.values()],
    }
    if len({result.provenance.model for result in results.values()}) > 1:
        del terms["--new-tokens"]  # one answer takes each tokenizer another number of tokens
    for term, values in terms.items():
        if any(value != values[0] for value in values):
            found = ", ".join(f"{v} in {name}" for name, v in zip(results, values, strict=True))
            raise IncomparableError(f"The runs cannot be compared, since the {term} is {found}.")


def _pair_keys(result: CausalResult, by_digest: bool) -> Keys:
    """Identify the pairs. Older Results have only numbers of rows, which hold for the same data."""
    items, sets = result.details["items"], dict(enumerate(result.details["sets"]))
    numbered = zip(items["row"], map(sets.get, items["set"]), strict=True)
    data = result.provenance.data, result.provenance.data_hash
    return item_keys(items["pair"] if by_digest else ((data, pair) for pair in numbered))


def _on_shared_pairs(results: Mapping[str, CausalResult]) -> tuple[list[_EstimatedRun], int]:
    """Estimate every score on the pairs that all runs have, at the sites that each run chose."""
    by_digest = all("pair" in result.details["items"] for result in results.values())
    keys = {name: _pair_keys(result, by_digest).tolist() for name, result in results.items()}
    shared = sorted(set.intersection(*map(set, keys.values())))
    if not shared:
        raise IncomparableError(
            "The runs scored no pair in common, with the same prompts and label. Give them the "
            "same task and --data or, for models that get other pairs right, --no-filter."
        )
    places = {name: {key: at for at, key in enumerate(own)} for name, own in keys.items()}
    kept = {name: [place[key] for key in shared] for name, place in places.items()}
    # The first run's rows and sets serve for all, since another file may number them otherwise.
    first, items = next((name, result.details["items"]) for name, result in results.items())
    scored = ScoredPairs(np.array(items["row"])[kept[first]], np.array(items["set"])[kept[first]])
    estimated = [_estimated(name, result, scored, kept[name]) for name, result in results.items()]
    return estimated, len(shared)


def _estimated(
    name: str, result: CausalResult, scored: ScoredPairs, kept: list[int]
) -> _EstimatedRun:
    details = result.details

    def estimate(values: Sequence[Any]) -> Estimate:
        return scored.estimate(np.array(list(values), float)[kept], details["metric"])

    by_site = zip(map(sites_of, details["sites"]), details.get("items_by_site", []), strict=False)
    patches = {frozenset(s.alone for s in run): (spell(run), estimate(v)) for run, v in by_site}
    return _EstimatedRun(name, result, estimates(details, estimate), patches)


def _difference(
    first: _EstimatedRun,
    second: _EstimatedRun,
    score: str,
    ours: Sequence[Estimate],
    theirs: Sequence[Estimate],
    alpha: float = ALPHA,
) -> Difference:
    metric = first.result.details["metric"]
    gap = difference(ours[0], theirs[0])
    ahead: str = outcome(ours, theirs, higher_wins=metric != "mse", alpha=alpha)
    if _unfairness(first.result, second.result):
        gap, ahead = Score(value=gap.value), "incomparable"
    return {
        "first": first.name,
        "second": second.name,
        "score": score,
        "first_value": ours[0].value,
        "second_value": theirs[0].value,
        **gap.record(),
        "ahead": ahead,
    }


def _unfairness(first: CausalResult, second: CausalResult) -> list[str]:
    """List the reasons for which neither run can be called better."""
    reasons = []
    if bool(first.details.get("trained_on")) != bool(second.details.get("trained_on")):
        reasons.append("Only one of the runs was trained on the scored pairs.")
    if _targets_differ(first, second):
        reasons.append("The errors are from different linear models. Give both one --coefficients.")
    return reasons


def _targets_differ(*results: CausalResult) -> bool:
    """Tell whether IOI's errors were measured from different linear models."""
    fits: list[Any] = [result.details["linear_model"] for result in results]
    targets = [[fit["bias"], fit["token_coeff"], fit["position_coeff"]] for fit in fits if fit]
    return bool(targets and np.ptp(targets, axis=0).max() > 1e-3)


def _record(result: CausalResult) -> dict[str, Any]:
    details = result.details
    return {
        "method": details["method"],
        "pairs": len(details["items"]["row"]),
        "patches": len(details["sites"]),
        "selected": [spell(sites_of(details["sites"][i])) for i in result.selected_indices],
        "provenance": result.provenance.model_dump(),
    }


def _remarks(results: Mapping[str, CausalResult], n_pairs: int) -> Iterator[str]:
    """Say what was left out, and what a difference may be due to."""
    details = {name: result.details for name, result in results.items()}
    sizes = {name: len(found["items"]["row"]) for name, found in details.items()}
    if max(sizes.values()) > n_pairs:
        scored = ", ".join(f"{size:,} in {name}" for name, size in sizes.items())
        yield (
            f"The runs scored different pairs ({scored}). Every figure here is for the {n_pairs:,} "
            "that they share, at the sites that each run chose, so it differs from the run's own."
        )
    for name, found in details.items():
        if found.get("unseen"):
            yield f"{name} is cross-validated, so it has no held-out best or average to compare."
        if share := found.get("trained_on"):
            yield f"{name} was trained on {share:.0%} of its pairs, so its scores are too good."
        if "items_by_site" not in found:
            yield f"{name} is from an earlier release. Run it again to compare its sites and mean."
    if _targets_differ(*results.values()):
        yield (
            "Each run's error is from a linear model of its own, so a lower error may mean an "
            "easier target. Give the runs the same --coefficients for one target."
        )
