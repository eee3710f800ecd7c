"""The one rule by which a comparison passes or fails a check in continuous integration.

A benchmark lists its scores as `Contest`s, and `judge` tests them all, with Bonferroni's correction
for their number. The verdict is stored as `details["gate"]`, for which `Result.check` raises.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from statistics import NormalDist
from typing import Any, Literal, ParamSpec, TypeVar, cast

import numpy as np
from typing_extensions import TypedDict

from steelyard.core.errors import IncomparableError, choose, count, quote
from steelyard.core.intervals import ROUNDING, Estimate, margins, measured_difference
from steelyard.core.options import GateOptions
from steelyard.core.result import Provenance, Result, ScoreRecord
from steelyard.core.view import Grid, View

P = ParamSpec("P")
ResultT = TypeVar("ResultT", bound=Result)

Verdict = Literal["passed", "failed", "undecided"]
EXIT_STATUS: dict[Verdict, int] = {"passed": 0, "failed": 1, "undecided": 3}

FALSE_ALARMS = 0.04
"""The chance of failing a run that is as good. 5% is promised, and the intervals are not exact."""

POWER = 0.8
"""How often the gate fails on a drop as large as the one that it says it could have missed."""

NEGLIGIBLE = 0.005
MOST_CANCELLED = 0.05
"""Unfinished replies count at their worst, less an allowance: the negligible part of a score, or as
much as both runs leave open, up to this. Without it, no large run could pass."""

MOST_OPEN = 0.1
"""Unfinished replies that could make a larger drop in a whole score leave it undecided, even in a
run too small to show that drop."""

_SURE = NormalDist().inv_cdf(POWER)
_SHOWN = 6


@dataclass(frozen=True)
class Contest:
    """One score of two runs, on the same items. Each side has an estimate for each repeat."""

    name: str
    first: Sequence[Estimate]
    second: Sequence[Estimate]
    part: str = ""
    """The kind of part that it scores, such as "prompt". A score of the whole has none."""
    higher_wins: bool = True
    paired: bool = True
    """Whether the repeats of the two sides share their luck."""


class TestedScore(ScoreRecord):
    """The second run's score less the first's, with the interval that the gate allows it."""

    score: str
    part: str
    first: float
    second: float
    verdict: Verdict
    excess: float | None
    """How far the drop is shown to exceed the tolerance, before unfinished replies are counted."""
    missed: float | None
    """The largest drop that could have been missed. None means any."""


class Gate(TypedDict):
    """The verdict on a comparison, as its details store it."""

    verdict: Verdict
    exit_status: int
    message: str
    tolerance: float
    reasons: list[str]
    """A sentence on each thing that keeps the runs from being judged."""
    in_points: bool
    """Whether the scores are shown in percentage points."""
    scores: list[TestedScore]


def judge(
    contests: Sequence[Contest],
    options: GateOptions,
    *,
    in_points: bool = False,
    unlike: Sequence[str] = (),
    gaps: Sequence[str] = (),
    note: str = "",
) -> Gate:
    """Decide whether the second run is shown to be worse than the first.

    Args:
        in_points: whether the benchmark shows its scores as percentages.
        unlike: a sentence on each condition in which the runs differ. Any of them stops the tests.
        gaps: a sentence on each thing that the second run lacks. A gap keeps the gate from passing,
            but a drop in the rest still fails it.
        note: what else a reader must know of a verdict, such as what it does not cover.
    """
    if contests and all(contest.first[0].is_rate for contest in contests):
        options.check_is_share()
    tolerance, reasons = options.tolerance or 0.0, [*unlike, *gaps]
    levels = zip(contests, _levels(contests), strict=True)
    scores = [] if unlike else [_test(contest, alpha, tolerance) for contest, alpha in levels]
    verdicts = Counter(score["verdict"] for score in scores)
    if verdicts["undecided"]:
        reasons.append(
            f"Replies that were cut off, failed or are missing could change the verdict on "
            f"{_listed(scores, 'undecided')}. Finish the runs, or give the replies more tokens."
        )
    if not scores and not reasons:
        reasons.append("The runs have no score in common.")
    verdict: Verdict = "failed" if verdicts["failed"] else "undecided" if reasons else "passed"
    gate: Gate = {
        "verdict": verdict,
        "exit_status": EXIT_STATUS[verdict],
        "message": "",
        "tolerance": tolerance,
        "reasons": reasons,
        "in_points": in_points,
        "scores": scores,
    }
    sentences = [_explained(gate), note * bool(scores)]
    if verdict == "passed" and any(max(_spans(contest)) > ROUNDING for contest in contests):
        sentences.insert(1, "Those sizes allow for replies that were cut off or failed.")
    gate["message"] = f"Gate {verdict}: {' '.join(filter(None, sentences))}"
    return gate


def unlike_conditions(
    first: Mapping[str, Any], second: Mapping[str, Any], vary: Collection[str] = ()
) -> dict[str, str]:
    """Say, by the name of each condition that both runs state, how they differ in it.

    The sentences have no full stop. Conditions that the user means to `vary` are left out.
    """
    return {
        name: f"The runs differ in {name.replace('_', ' ')} "
        f"({_stated(first[name])} and {_stated(second[name])})"
        for name in first
        if name in second and name not in vary and first[name] != second[name]
    }


def choose_conditions(vary: Sequence[str], known: Collection[str]) -> list[str]:
    """Find the conditions that `--vary` spells, among those that a benchmark lets vary."""
    return [choose("condition", name, known) for name in vary]


def advised(unlike: Mapping[str, str]) -> list[str]:
    """Finish the sentences of `unlike_conditions` with the way to compare such runs on purpose."""
    advice = f"If that is what you are comparing, add --vary {','.join(unlike).replace('_', '-')}."
    return [*(f"{sentence}." for sentence in unlike.values()), advice] if unlike else []


def gated(benchmark: str) -> Callable[[Callable[P, ResultT]], Callable[P, ResultT]]:
    """Let a `compare` that is asked for a verdict give one even where it refuses the runs.

    Its `IncomparableError` then becomes a plain Result, with no scores and an undecided gate.
    """

    def decorate(compare: Callable[P, ResultT]) -> Callable[P, ResultT]:
        @wraps(compare)
        def call(*arguments: P.args, **keywords: P.kwargs) -> ResultT:
            options = cast(GateOptions, keywords["options"])
            try:
                return compare(*arguments, **keywords)
            except IncomparableError as error:
                if not options.fail_if_worse:
                    raise
                details = {"gate": judge([], options, unlike=[str(error)]), "warnings": []}
            source = Provenance(settings=options.part(GateOptions).settings())
            refused = Result(benchmark=benchmark, scores={}, details=details, provenance=source)
            return cast(ResultT, refused)

        return call

    return decorate


def with_gate(view: View, gate: Gate | None) -> View:
    """Put the verdict, if there is one, at the head of a comparison's View."""
    if gate is None:
        return view
    scores = gate["scores"]
    deciding = _ranked(scores, gate["verdict"]) if gate["verdict"] != "passed" else []
    # Where the gate passes, the whole's scores show how near it came.
    shown = deciding[:_SHOWN] or [score for score in scores if not score["part"]]
    said = gate["message"].partition(": ")[2]
    verdict = _grid(f"Gate {gate['verdict']}", shown, gate, said[:1].upper() + said[1:])
    caption = (
        "These intervals allow for the number of scores, so they are wider than the others here, "
        "and the gate may pass a score in which the first run is ahead."
    )
    every = [_grid("Every score that the gate tested", scores, gate, caption)] * bool(scores)
    return replace(view, verdict=verdict, details=[*view.details[:-1], *every, *view.details[-1:]])


def _levels(contests: Sequence[Contest]) -> list[float]:
    """Share out the chance of a false alarm: half to the whole, and half among the kinds of part.

    A hundred subjects thus cost the prompts nothing. No score gets as much as one side of a 95%
    interval has, so the gate never fails a score in which that interval shows no lead.
    """
    sizes = Counter(contest.part for contest in contests)
    kinds = len(sizes.keys() - {""})
    return [FALSE_ALARMS / 2 / (kinds if one.part else 1) / sizes[one.part] for one in contests]


def _spans(contest: Contest) -> list[float]:
    """Measure how much of the score each run's unfinished replies leave open."""
    return [side[0].could_fall + side[0].could_rise for side in (contest.first, contest.second)]


def _test(contest: Contest, alpha: float, tolerance: float) -> TestedScore:
    """Test one score, such that runs of equal quality fail with a chance of at most `alpha`."""
    gap = measured_difference(contest.first, contest.second, paired=contest.paired, alpha=2 * alpha)
    good, bad = contest.first[0], contest.second[0]
    if not contest.higher_wins:
        good, bad = bad, good
    # How much of a drop unfinished replies could hide, and how much they could account for.
    hidden = max(good.could_rise + bad.could_fall, 0)
    excused = max(good.could_fall + bad.could_rise, 0)
    spans = _spans(contest)
    allowance = max(min(sum(spans), NEGLIGIBLE), min(*spans, MOST_CANCELLED))

    drop = -gap.value if contest.higher_wins else gap.value
    at_worst = drop + hidden - allowance - tolerance
    is_open = not contest.part and min(at_worst, max(spans)) > MOST_OPEN
    verdict: Verdict = "undecided" if is_open else "passed"
    excess = missed = None
    if gap.low is not None and gap.high is not None:
        margin = gap.high - gap.value if contest.higher_wins else gap.value - gap.low
        excess = drop - margin - tolerance
        if excess - excused > ROUNDING:
            verdict = "failed"
        elif at_worst - margin > ROUNDING:
            verdict = "undecided"
        if good.is_rate:
            missed = _missed_in_rate(good, bad, alpha, tolerance + allowance)
        else:
            missed = tolerance + margin * (1 + _SURE / NormalDist().inv_cdf(1 - alpha))
    return {
        "score": contest.name,
        "part": contest.part,
        "first": float(np.mean([one.value for one in contest.first])),
        "second": float(np.mean([one.value for one in contest.second])),
        **gap.record(),
        "verdict": verdict,
        "excess": excess,
        "missed": missed,
    }


def _missed_in_rate(good: Estimate, bad: Estimate, alpha: float, allowed: float) -> float | None:
    """Find the least drop in a rate that is shown to exceed `allowed` in most samples of items.

    The drop is taken to come from whole items that turn wrong, on top of the noise that the runs
    have now. That is the hardest kind to see: one that is spread over more items varies less.
    """
    residuals = good.residuals.astype(float) - bad.residuals
    drops = np.geomspace(1e-4, max(good.value, 1e-4), 300)
    variance = residuals @ residuals + drops * (1 - drops) / good.size
    differing = np.maximum(np.count_nonzero(good.scores != bad.scores), drops * good.size)
    below, _ = margins(variance, 0, differing, drops, good, 2 * alpha)
    is_shown = drops - _SURE * np.sqrt(variance) - below > allowed
    return float(drops[is_shown.argmax()]) if is_shown.any() else None


def _explained(gate: Gate) -> str:
    scores, tolerance = gate["scores"], gate["tolerance"]
    beyond = f" by more than {_amount(tolerance, gate)}" * bool(tolerance)
    if gate["verdict"] == "undecided":
        return " ".join(["the runs cannot be judged.", *gate["reasons"]])
    if gate["verdict"] == "failed":
        n_failed = sum(score["verdict"] == "failed" for score in scores)
        worst = _ranked(scores, "failed")[0]
        where = f" in {n_failed:,} of {len(scores):,} scores" * (len(scores) > 1)
        return (
            f"the second run is worse{beyond}{where}. "
            f"The clearest drop is {_amount(abs(worst['value']), gate)}, in {worst['score']}."
        )
    missed: dict[str, list[float | None]] = {}
    for score in scores:
        where = f"in one {score['part']}" if score["part"] else "overall"
        missed.setdefault(where, []).append(score["missed"])
    sizes = [
        f"{'any drop' if None in found else _amount(max(filter(None, found), default=0), gate)} "
        f"{where}"
        for where, found in missed.items()
    ]
    tested = scores[0]["score"]
    if len(scores) > 1:
        tested = f"any of {len(scores):,} scores, allowing for their number"
    power = "With this little data it could have missed any drop."
    if any(None not in found for found in missed.values()):
        power = (
            f"With this much data it could have missed {', '.join(sizes)}; drops of that size are "
            "caught about four times in five."
        )
    return f"the second run is not shown to be worse{beyond} in {tested}. {power}"


def _ranked(scores: Sequence[TestedScore], verdict: Verdict) -> list[TestedScore]:
    """List the scores that have a verdict, with the clearest drop first."""
    found = [score for score in scores if score["verdict"] == verdict]
    return sorted(found, key=lambda score: -(score["excess"] or 0))


def _listed(scores: Sequence[TestedScore], verdict: Verdict) -> str:
    first, *others = (score["score"] for score in scores if score["verdict"] == verdict)
    return first + f" and {count(len(others), 'other score')}" * bool(others)


def _stated(value: object) -> str:
    return "none" if value is None else quote(value)


def _number(value: float, gate: Gate, sign: str = "") -> str:
    if not gate["in_points"]:
        return f"{value:{sign}z.3f}"
    return f"{100 * value:{sign}z.{2 if 0 < abs(value) < 0.001 else 1}f}"


def _amount(value: float, gate: Gate) -> str:
    return _number(value, gate) + " points" * gate["in_points"]


def _grid(title: str, scores: Sequence[TestedScore], gate: Gate, caption: str) -> Grid:
    def row(score: TestedScore) -> list[str]:
        ends = [_number(end, gate, "+") for end in (score["low"], score["high"]) if end is not None]
        return [
            score["score"],
            _number(score["first"], gate),
            _number(score["second"], gate),
            _number(score["value"], gate, "+") + f" [{', '.join(ends)}]" * bool(ends),
            score["verdict"],
            "any" if score["missed"] is None else _number(score["missed"], gate),
        ]

    header = ["Tested", "First", "Second", "Change [gate's interval]", "Gate", "Could miss"]
    width = len(header) - (gate["verdict"] != "passed")
    return Grid(title, header[:width], [row(score)[:width] for score in scores], caption)
