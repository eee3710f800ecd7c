"""Drawing questions and asking them: a set number, or as many as a margin takes."""

import math
from dataclasses import asdict, dataclass, replace
from functools import partial

from steelyard.core.errors import warn
from steelyard.core.progress import note
from steelyard.core.result import Result, Score
from steelyard.models.generation import Backend, estimate, generate
from steelyard.robustness.plans import Outcomes, Part, Plan
from steelyard.robustness.run_folder import RunFolder
from steelyard.robustness.scoring.marks import mark
from steelyard.robustness.scoring.metrics import HEADLINES
from steelyard.robustness.scoring.responses import Responses
from steelyard.robustness.scoring.results import BENCHMARK, rates_of

FIRST_DRAW = 50
"""Towards a margin. Fewer questions could give a narrow interval by luck, and end the run."""

# Half the widest interval from one question: that of the lowest of 25 variants, all at one half.
_WIDEST = 0.5 * (1.96 + 3.09) / 2
_TOTALS = (
    *("questions", "requests", "distinct", "stored", "to_ask"),
    *("prompt_tokens", "max_new_tokens"),
)


@dataclass(frozen=True)
class Asking:
    plan: Plan
    """It comes with every question, and is left with those that were drawn."""
    backend: Backend
    folder: RunFolder
    limit: int | None
    margin: float | None
    progress: bool

    def outcomes(self) -> list[Outcomes]:
        """For each part of the plan."""
        pools = self.plan.parts
        self.plan.parts = [self._draw(pool, FIRST_DRAW if self.margin else None) for pool in pools]
        outcomes = [
            self._to_margin(index, pool, self.margin) if self.margin else self._ask(index)
            for index, pool in enumerate(pools)
        ]
        self.folder.write_plan(self.plan)
        return outcomes

    def estimate(self) -> Result:
        """Towards a margin, it counts on the worst case."""
        size = max(FIRST_DRAW, math.ceil((_WIDEST / self.margin) ** 2)) if self.margin else None
        store, datasets = self.folder.store(self.plan), {}
        for part in (self._draw(pool, size) for pool in self.plan.parts):
            found = asdict(estimate(part.requests(self.plan.decoding), self.backend, store))
            datasets[part.questions.dataset] = {"questions": len(part.questions.questions), **found}
        notes = list(self.plan.notes)
        if too_long := sum(own["too_long"] or 0 for own in datasets.values()):
            notes.append(f"{too_long:,} prompts are longer than the context and would be left out.")
        details = {
            "estimate": {name: sum(own[name] for own in datasets.values()) for name in _TOTALS},
            "datasets": datasets,
            "warnings": list(map(warn, notes)),
        }
        provenance = self.plan.provenance
        return Result(benchmark=BENCHMARK, scores={}, details=details, provenance=provenance)

    def _draw(self, pool: Part, size: int | None) -> Part:
        size = min(filter(None, (size, self.limit)), default=None)
        return replace(pool, questions=pool.questions.sample(size, self.plan.decoding.seed))

    def _ask(self, index: int) -> Outcomes:
        # Saved first, so that whatever arrives can be rescored even if the run is killed.
        self.folder.write_plan(self.plan)
        part = self.plan.parts[index]
        ask = partial(
            generate,
            model=self.backend,
            store=self.folder.store(self.plan),
            label=part.questions.design.title,
            progress=self.progress,
        )
        return self.plan.outcomes(part, ask)

    def _to_margin(self, index: int, pool: Part, margin: float) -> Outcomes:
        """Each size follows from the responses so far, so a resumed run takes the same steps."""
        while True:
            part, outcomes = self.plan.parts[index], self._ask(index)
            reached = self._widest(part.responses(outcomes))
            if reached is None or reached <= margin:
                return outcomes
            size, title = len(part.questions.questions), part.questions.design.title
            status = f"{title}: {size:,} questions give a margin of {reached:.3f}, not {margin}"
            # An interval narrows with the root of the sample, but an early width is rough.
            larger = self._draw(pool, math.ceil(size * min(max((reached / margin) ** 2, 1.1), 3)))
            if len(larger.questions.questions) == size:
                self.plan.notes.append(f"{status}, and there are no more to draw.")
                return outcomes
            if self.progress:
                note(f"{status}. Drawing more.")
            self.plan.parts[index] = larger

    def _widest(self, responses: Responses) -> float | None:
        """Half the width of a dataset's widest interval. None if nothing was answered."""
        protocol = self.plan.provenance.protocol
        rates = rates_of(responses.questions, mark(responses, protocol), protocol)
        scores = rates.scores(self.plan.decoding.seed)
        return max((_half_width(scores[(n,)]) for n in HEADLINES if (n,) in scores), default=None)


def _half_width(score: Score) -> float:
    return 1.0 if score.low is None or score.high is None else (score.high - score.low) / 2
