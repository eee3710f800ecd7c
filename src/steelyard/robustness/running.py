"""Running SCORE on a model: load the questions, plan their variants, ask, and score the replies."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

from steelyard.core.cluster import remote
from steelyard.core.errors import warn
from steelyard.core.executor import Executor
from steelyard.core.options import DECLARED, accepts
from steelyard.core.progress import note
from steelyard.core.runs import RunFolder, check_run_outputs
from steelyard.core.tables import TableSource
from steelyard.models.generation import Failure, Outcome, Request, Response, estimate
from steelyard.models.generation.asking import Asker, Readability
from steelyard.models.generation.backend import ModelLike
from steelyard.models.generation.running import backend_from, confirm_server
from steelyard.models.generation.store import RunStores
from steelyard.models.options import run_title
from steelyard.robustness.data import LoadedQuestions, load_data
from steelyard.robustness.marks import Judge, ReplyText, Responses, mark
from steelyard.robustness.options import PLAN, RobustnessOptions
from steelyard.robustness.plan import DatasetPlan, Outcomes, RunPlan, plan_run
from steelyard.robustness.results import (
    BENCHMARK,
    HEADLINES,
    UNREADABLE,
    DryRun,
    DryRunDetails,
    RobustnessScores,
    RunCost,
)
from steelyard.robustness.scoring import Weighting

FIRST_DRAW = 50
"""The questions that a margin starts with. Fewer could give a narrow interval by luck."""

# The widest margin that one question can give: that of the lowest of 25 variants, all at one half.
_WIDEST = 0.5 * (1.96 + 3.09) / 2


@accepts(RobustnessOptions)
def run(
    model: ModelLike = DECLARED,
    data: TableSource | LoadedQuestions = DECLARED,
    *,
    options: RobustnessOptions,
    executor: Executor | None = None,
    progress: bool = True,
) -> RobustnessScores | DryRun:
    """Ask each question in many ways that should not matter, and score how the answers vary.

    Responses are stored as they arrive, so calling this again resumes a run that was stopped.

    Args:
        model: a hub id, a folder, a loaded model, or a back end of `steelyard.models.generation`.
        data: `official`, `starter`, or your own questions as a file, a folder or a DataFrame.
        executor: where a local model runs, in place of `cluster`.
    """
    check_run_outputs(options.out, [], [data, options.templates, options.shot_data], [PLAN])
    loaded = data if isinstance(data, LoadedQuestions) else load_data(options=options)
    with remote(executor, options.cluster) as workers:
        backend = backend_from(options, workers)
        plan = plan_run(backend, loaded, options)
        folder = RunFolder.choose(options.out, "score", _title(plan), loaded.source)
        renews = plan.description.is_endpoint
        stores = RunStores(folder.path, options.responses, renews=renews, reuse=options.reuse)
        results = [folder.result_file, folder.copy]
        asker = Asker(backend, options, plan.decoding.thinking_tokens, results, progress=progress)
        drawer = _Drawer(plan, asker, folder.path, stores, options, progress)
        if options.dry_run:
            folder.save_copy(cost := drawer.cost(), progress=progress)
            return cost
        earlier = RunPlan.read(folder.path) if (folder.path / PLAN).exists() else None
        folder.claim(_title(plan), _title(earlier) if earlier else None)
        plan.keep_verdicts(folder.path)
        if progress:
            note(f"Keeping this run in {folder.path}. If it stops, the same command resumes it.")
        plan, outcomes = stores.fill(drawer.ask, drawer.confirm, progress=progress)
    with stores.marking_finished(outcome for part in outcomes for outcome in part.graded):
        result = plan.score(outcomes, folder.path, progress)
        result.details["usage"] = asker.usage(_requests(plan))
        folder.save(result, progress=progress)
    return result


def _title(plan: RunPlan) -> str:
    return run_title(plan.description.model, plan.description.settings)


def _requests(plan: RunPlan) -> list[Request]:
    return [request for part in plan.parts for request in part.requests(plan.decoding)]


def _readability(plan: RunPlan) -> Readability:
    """Say how to tell whether an answer can be read in the reply to each of a plan's requests."""
    protocol = plan.provenance.protocol
    asked = [
        (judge, question, variant)
        for part in plan.parts
        for judge in [Judge(part.questions, protocol)]
        for question in part.questions.questions
        for variant in part.variants
    ]

    def is_readable(index: int, response: Response) -> bool:
        judge, question, variant = asked[index]
        reply = ReplyText(response.marked, response.is_cut_off, ReplyText(response.text, None))
        return judge.read(reply, question, variant).grade != UNREADABLE

    return Readability(
        [variant.template for _, _, variant in asked],
        is_readable,
        limit_flag="--max-new-tokens",
        cure="Ask for another form of answer with --templates, or choose another --grader",
    )


@dataclass(frozen=True)
class _Drawer:
    """Draws questions and asks them: up to the limit, or as many as the margin takes."""

    whole: RunPlan
    """The plan with every question."""
    asker: Asker
    folder: Path
    stores: RunStores
    options: RobustnessOptions
    progress: bool

    def ask(self) -> tuple[RunPlan, list[Outcomes]]:
        """Give the plan with the questions that were drawn, and each dataset's outcomes."""
        plan = self._drawn(FIRST_DRAW if self.options.margin else None)
        most = _requests(self._largest()) if self.options.margin and self.asker.prices else None
        self.asker.begin(_requests(plan), self.folder / plan.store, _readability(plan), most)
        outcomes = [self._ask_dataset(plan, index) for index in range(len(plan.parts))]
        plan.write(self.folder)
        return plan, outcomes

    def confirm(self, store: Path) -> None:
        """Check with one request that the endpoint still serves the model that is stored."""
        first = self.whole.parts[0]
        request = self.whole.decoding.apply(first.request(0, 0), first.variants[0])
        confirm_server(self.asker.backend, request, store)

    def cost(self) -> DryRun:
        """Count what the run would ask. For a margin, count on the worst case."""
        plan, backend = self._largest(), self.asker.backend
        store = self.folder / plan.store
        datasets: dict[str, Any] = {
            part.questions.dataset: {"questions": len(part.questions.questions)}
            | asdict(estimate(part.requests(plan.decoding), backend, store))
            for part in plan.parts
        }
        if too_long := sum(cost["too_long"] or 0 for cost in datasets.values()):
            plan.notes.append(
                f"{too_long:,} prompts are longer than the context and would be left out."
            )
        totalled = [name for name in RunCost.__annotations__ if name not in ("exact", "too_long")]
        total = {name: sum(cost[name] for cost in datasets.values()) for name in totalled}
        details: DryRunDetails = {
            "estimate": cast(RunCost, total),
            "datasets": datasets,
            "warnings": list(map(warn, plan.notes)),
        }
        if self.asker.prices:
            details["usage"] = self.asker.forecast(_requests(plan), store)
        return DryRun(benchmark=BENCHMARK, scores={}, details=details, provenance=plan.provenance)

    def _largest(self) -> RunPlan:
        """Draw as many questions as the run could take."""
        margin = self.options.margin
        return self._drawn(max(FIRST_DRAW, math.ceil((_WIDEST / margin) ** 2)) if margin else None)

    def _drawn(self, size: int | None) -> RunPlan:
        """Copy the plan with at most `size` questions of each dataset, and with its store named."""
        path = self.stores.path or self.folder
        changes = {
            "store": str(path) if self.stores.is_shared else path.name,
            "notes": list(self.whole.notes),
            "parts": [self._draw(part, size) for part in self.whole.parts],
        }
        return self.whole.model_copy(update=changes)

    def _draw(self, whole: DatasetPlan, size: int | None) -> DatasetPlan:
        size = min(filter(None, (size, self.options.limit)), default=None)
        return replace(whole, questions=whole.questions.sample(size, self.options.seed))

    def _ask_dataset(self, plan: RunPlan, index: int) -> Outcomes:
        """Ask one dataset, and draw more of its questions until the margin is reached.

        Each size follows from the responses so far, so a resumed run takes the same steps.
        """
        margin, title = self.options.margin, plan.parts[index].questions.design.title

        def ask(requests: Sequence[Request]) -> Sequence[Outcome | None]:
            outcomes = self.asker.ask(requests, label=title)
            pairs = zip(requests, outcomes, strict=True)
            plan.failures = plan.failures | {r.key: o for r, o in pairs if isinstance(o, Failure)}
            return outcomes

        while True:
            plan.write(self.folder)  # first, so that even a killed run can be rescored
            part = plan.parts[index]
            outcomes = plan.outcomes(part, ask)
            if not margin or (reached := self._margin(part.responses(outcomes))) <= margin:
                return outcomes
            size = len(part.questions.questions)
            status = f"{title}: {size:,} questions give a margin of {reached:.3f}, not {margin}"
            # An interval narrows with the root of the sample, but an early width is rough.
            growth = min(max((reached / margin) ** 2, 1.1), 3)
            plan.parts[index] = self._draw(self.whole.parts[index], math.ceil(size * growth))
            if len(plan.parts[index].questions.questions) == size:
                plan.notes.append(f"{status}, and there are no more to draw.")
                return outcomes
            if self.progress:
                note(f"{status}. Drawing more.")

    def _margin(self, responses: Responses) -> float:
        """Give half the width of a dataset's widest interval, or 0 if nothing was answered."""
        protocol = self.options.protocol
        rates = Weighting.of(responses.questions, protocol).rates(mark(responses, protocol))
        scores = rates.scores(self.options.seed)
        headlines = [scores[(name,)] for name in HEADLINES if (name,) in scores]
        widths = (2 if s.low is None or s.high is None else s.high - s.low for s in headlines)
        return max(widths, default=0) / 2
