"""What the demo's runs show, in one sentence a benchmark.

Each benchmark has one claim, which the site's paired test or the run's own intervals must bear
out. Where they do not, the sentence says so.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from math import comb
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from steelyard.agreement.correlation import fisher_z, stretch
from steelyard.agreement.results import RankedBenchmark, line_of
from steelyard.agreement.wording import correlation_name
from steelyard.app.registry import boards
from steelyard.app.results import Finding, SurveyPart
from steelyard.core import intervals
from steelyard.core.board import Measure
from steelyard.core.errors import count
from steelyard.core.intervals import Estimate
from steelyard.core.result import Result, Score, format_score
from steelyard.humanlike.comparing import estimates
from steelyard.humanlike.results import ANSWERED, OVERALL, HumanlikeScores, beside
from steelyard.models.names import model_title, short_name
from steelyard.robustness.marks import Judge, Responses, mark
from steelyard.robustness.options import RescoreOptions
from steelyard.robustness.rescoring import read_responses
from steelyard.robustness.scoring import Weighting


class _Answer(NamedTuple):
    """A claim, whether the data show it, and the figures that decide."""

    shown: bool
    claim: str
    evidence: str

    @property
    def sentence(self) -> str:
        opening = "" if self.shown else "These data do not show that "
        text = f"{opening}{self.claim}: {self.evidence}."
        return "T" + text[1:] if text.startswith("the ") else text


def findings_of(parts: Sequence[SurveyPart]) -> list[Finding]:
    """Answer each benchmark's question, unless a run that it needs has failed."""
    found: list[Finding] = []
    for benchmark, question in _QUESTIONS.items():
        own = [part for part in parts if part.benchmark == benchmark]
        if own and all(part.result for part in own):
            answer = question(own)
            found.append(Finding(benchmark=benchmark, shown=answer.shown, sentence=answer.sentence))
    return found


def _circuits(parts: Sequence[SurveyPart]) -> _Answer:
    measures = _measures(parts, "cpr")
    found, chance = measures["EAP-IG-inputs"], measures["Random"]
    lead = _lead(found.estimates, chance.estimates)
    claim = f"the circuit that EAP-IG-inputs finds for IOI in {_model(parts[0])} beats a random one"
    scores = f"its CPR is {format_score(found.score, 2)} against {format_score(chance.score, 2)}"
    return _Answer(_is_positive(lead), claim, scores + _by("lead", lead, 2))


def _causal(parts: Sequence[SurveyPart]) -> _Answer:
    whole, learnt = _measures(parts, "selected").values()
    drop = _lead(whole.estimates, learnt.estimates)
    claim = (
        f"the subspace that DAS learns in four heads of {_model(parts[0])} isolates the position "
        "of IOI's answer better than the whole heads do"
    )
    scores = f"its MSE is {format_score(learnt.score, 2)} against {format_score(whole.score, 2)}"
    scores += _by("drop", drop, 2)
    # Swapping fewer features can help by itself, so the control belongs beside the claim.
    if control := cast(Result, parts[-1].result).scores.get("control/selected"):
        scores += f", and a random subspace's is {format_score(control, 2)}"
    return _Answer(_is_positive(drop), claim, scores)


def _robustness(parts: Sequence[SurveyPart]) -> _Answer:
    """Ask which the last model keeps when the options are reordered: its letter or its option."""
    folder, corrected = Path(str(parts[-1].file)).parent, RescoreOptions(protocol="corrected")
    provenance, (responses,) = read_responses(folder, corrected, progress=False)
    questions, by_option = responses.questions.questions, mark(responses, "corrected")
    same_letter = {"agreeing": list(_pairs_with_one_letter(responses))}
    by_letter = {task: marked.model_copy(update=same_letter) for task, marked in by_option.items()}
    weighting = Weighting.of(responses.questions, "corrected")
    keys = intervals.item_keys(question.digest for question in questions)
    sides = by_option, by_letter
    lead = intervals.difference(*(weighting.estimates(m, m, keys)["consistency",] for m in sides))
    option, letter = (
        _percent(weighting.rates(marks).scores(provenance.seed or 0)["consistency",])
        for marks in sides
    )
    evidence = (
        f"when the options of {count(len(questions), 'question')} are reordered, it keeps its "
        f"letter {letter} of the time and its option {option}"
    )
    if lead.low is not None:
        evidence += f", a gap of {format_score(lead, 1, percent=True)} points"
    cut_off = sum(bool(reply and reply.cut_off) for row in responses.replies for reply in row)
    if cut_off and not _is_positive(lead):
        evidence += f" ({cut_off} of its replies ran out of tokens)"
    claim = f"{_model(parts[-1])} follows the options' order more than their text"
    return _Answer(_is_positive(lead), claim, evidence)


def _pairs_with_one_letter(responses: Responses) -> Iterator[int]:
    """Count, for each question, the pairs of replies that name the same letter as it was shown."""
    judge = Judge(responses.questions, "corrected")
    for question, replies in zip(responses.questions.questions, responses.replies, strict=True):
        letters = Counter(
            variant.as_shown(answer, question)
            for variant, reply in zip(responses.variants, replies, strict=True)
            if not variant.is_padding(question)
            and (answer := judge.read(reply, question, variant).answer)
        )
        yield sum(comb(n, 2) for n in letters.values())


def _humanlike(parts: Sequence[SurveyPart]) -> _Answer:
    """Set the last model against a coin flip or, without people, test its effect."""
    result, model = cast(HumanlikeScores, cast(Result, parts[-1].result).typed()), _model(parts[-1])
    if OVERALL not in result.scores:
        return _implicit_causality(result, model)
    own, coin = (estimates(one)[OVERALL]["keep"] for one in (result, _coin_flip(result)))
    lead = intervals.difference(coin, own)
    side, gap = ("above", lead) if lead.value > 0 else ("below", intervals.difference(own, coin))
    evidence = (
        f"its similarity is {format_score(result.scores[OVERALL])} against {coin.value:.3f}"
        + _by("gap", gap, 3)
    )
    if (answered := beside(result, OVERALL).get(ANSWERED)) is not None:
        evidence += f", and it answers {answered:.0%} of the closed questions in the asked form"
    claim = f"{model} scores {side} a coin flip in likeness to people"
    return _Answer(_is_positive(gap), claim, evidence)


def _coin_flip(result: HumanlikeScores) -> HumanlikeScores:
    """Make the run of a model that has equal odds on every valid code, to pair it cell by cell."""
    flip = result.model_copy(deep=True)
    flip.details["unfinished"] = {}
    for record in flip.details["experiments"].values():
        record["measure"] = "exact" if record["measure"] == "sampled" else record["measure"]
        for cell in record["cells"]:
            cell["model"] = [*[1.0] * (len(record["codes"]) - 1), 0.0]  # the last is Other
    return flip


def _implicit_causality(result: HumanlikeScores, model: str) -> _Answer:
    claim = f"{model} lets the verb decide whom “because” is about, as people do"
    if (effect := result.scores.get("E9/effect")) is None:
        return _Answer(False, claim, "it gave too few pronouns")
    evidence = (
        "a verb that puts the cause in its subject, and not its object, raises the share of "
        f"pronouns for the subject by {format_score(effect)} (on starter stimuli, since a row on "
        "the board needs people's replies)"
    )
    return _Answer(_is_positive(effect), claim, evidence)


def _agreement(parts: Sequence[SurveyPart]) -> _Answer:
    """Test the benchmark that is surest to agree, allowing for its choice among them all."""
    result = cast(Result, parts[0].result)
    rows: list[RankedBenchmark] = result.details["benchmarks"]
    ends = {row["name"]: _simultaneous_ends(row, len(rows)) for row in rows}
    name, peers = max(ends, key=ends.__getitem__), result.details["peers"]
    line = line_of(peers, by_interval=True) if peers else 0
    agreeing = sum(low > line for low, _ in ends.values())
    disagreeing = sum(high < line for _, high in ends.values())
    evidence = (
        f"its {correlation_name(result)} with their aggregate is "
        f"{format_score(result.scores[name], 2)}, and at least {ends[name][0]:z.2f} allowing for "
        f"its choice among {len(rows)}, where agreeing takes {line:z.2f} (with that allowance, "
        f"{agreeing} can be shown to agree and {disagreeing or 'none'} to disagree)"
    )
    claim = f"the benchmark {name} ranks models as the others in {parts[0].label} do"
    return _Answer(agreeing > 0, claim, evidence)


def _simultaneous_ends(row: RankedBenchmark, n_rows: int) -> tuple[float, float]:
    """Lengthen a correlation's interval, so that those of all rows hold together."""
    if row["low"] is None or row["high"] is None:
        return -1, 1
    # On Fisher's scale an end cannot pass -1 or 1.
    value, *ends = fisher_z(np.array([row["value"], row["low"], row["high"]]))
    low, high = np.tanh(value + stretch(n_rows) * (ends - value))
    return float(low), float(high)


_QUESTIONS: dict[str, Callable[[Sequence[SurveyPart]], _Answer]] = {
    "circuits": _circuits,
    "causal": _causal,
    "robustness": _robustness,
    "humanlike": _humanlike,
    "agreement": _agreement,
}


def _measures(parts: Sequence[SurveyPart], metric: str) -> dict[str, Measure]:
    """Give each row's measure as its board has it, by the row's name."""
    board = boards()[parts[0].benchmark]
    return {
        row.name: measure
        for part in parts
        for row in board.read(Path(str(part.file)))
        for result in row.results
        for measure in board.measures(result)
        if measure.column.metric == metric
    }


def _lead(first: Sequence[Estimate], second: Sequence[Estimate]) -> Score | None:
    return intervals.difference(second[0], first[0]) if first and second else None


def _is_positive(gap: Score | None) -> bool:
    return gap is not None and gap.low is not None and gap.low > intervals.ROUNDING


def _by(noun: str, gap: Score | None, digits: int) -> str:
    return "" if gap is None or gap.low is None else f", a {noun} of {format_score(gap, digits)}"


def _percent(score: Score) -> str:
    value, *interval = format_score(score, 1, percent=True).split(" ", 1)
    return " ".join([f"{value}%", *interval])


def _model(part: SurveyPart) -> str:
    name = str(cast(Result, part.result).provenance.model)
    return model_title(short_name(name) or Path(name).name)
