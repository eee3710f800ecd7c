"""The kinds of Result that SCORE's commands give, with their details and their tidy tables."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NotRequired, get_args

from typing_extensions import TypedDict

from steelyard.core.gate import Gate
from steelyard.core.options import ProtocolName
from steelyard.core.result import Result, ScoreRecord, Tables
from steelyard.core.result import check_finished as check_finished
from steelyard.core.runs import unanswered
from steelyard.models.generation.spending import Usage

BENCHMARK = "robustness"

Headline = Literal["accuracy", "min", "max", "consistency"]
HEADLINES: tuple[Headline, ...] = get_args(Headline)
PROTOCOLS: tuple[ProtocolName, ...] = get_args(ProtocolName)

RIGHT, WRONG, UNREADABLE, MISSING = "10?-"
"""The grade of one response, as it is stored."""

VARIANTS = {
    "prompt": "prompt",
    "choice_order": "slot",
    "non_greedy": "sample",
    "paraphrase": "paraphrase",
}
"""What one variant of each task is called."""


def variant_name(task: str, label: str, wording: str | None = None) -> str:
    """Name a variant for a reader, as in "slot B". A prompt may have the start of its wording."""
    return f"{VARIANTS[task]} {label}" + f" (“{wording}”)" * bool(wording)


class Figures(TypedDict, total=False):
    """The scores of a dataset, a task or a subject. One that no response bears on is absent."""

    accuracy: ScoreRecord
    min: ScoreRecord
    max: ScoreRecord
    consistency: ScoreRecord
    unreadable: float
    """The share of responses in which no answer could be read."""
    questions: int
    variants: dict[str, ScoreRecord]
    """A task's accuracy under each of its variants."""
    tasks: dict[str, "Figures"]
    subjects: dict[str, "Figures"]


class MarksRecord(TypedDict):
    """A `marks.TaskMarks` as JSON."""

    variants: list[str]
    grades: list[str]
    agreeing: list[int]
    pairs: list[int]
    cut_off: NotRequired[list[list[int]] | None]


class MarkedQuestions(TypedDict):
    """Every question that was asked, with its marks by task under each protocol."""

    id: list[str]
    subject: list[str]
    digest: list[str]
    corrected: dict[str, MarksRecord]
    upstream: dict[str, MarksRecord]


class AnswerGroup(TypedDict):
    """The responses to one question that gave the same answer."""

    answer: str | None
    variants: dict[str, list[str]]
    response: str
    """The end of the first of those responses."""
    count: int


class UnstableQuestion(TypedDict):
    """A question on which the model contradicted itself."""

    id: str
    question: str
    options: list[str]
    gold: str
    consistency: float
    answers: list[AnswerGroup]


class DatasetSummary(TypedDict):
    """The figures of one dataset, which reveal no question."""

    questions: int
    responses: int
    cut_off: float | None
    """The share of responses that ended at the token limit, if that was recorded."""
    corrected: Figures
    upstream: Figures


class Wording(TypedDict, total=False):
    """How one variant was put, as far as that is known."""

    start: str
    """The first words of its template."""
    template: str
    """A hash of the template."""
    question: str
    sent: dict[str, str]
    """For the question of that hash, hashes of the messages that asked it, by their condition."""


class DatasetDetails(DatasetSummary):
    """All that a run found on one dataset."""

    available: dict[str, int]
    """How many questions each subject had before any were drawn."""
    least_stable: list[UnstableQuestion]
    items: MarkedQuestions
    wordings: NotRequired[dict[str, dict[str, Wording]]]
    """By task, and then by the variant's label."""


class FailedRequests(TypedDict):
    """The number of requests that failed in one way, and the message of the first."""

    count: int
    message: str


class RobustnessDetails(TypedDict):
    """The details of `run` and `rescore`."""

    official: bool
    partial: bool
    gaps: list[str]
    """What is missing from a whole row of SCORE's leaderboard."""
    departures: list[str]
    """What was done otherwise than in SCORE."""
    failures: dict[str, dict[str, FailedRequests]]
    """The failed requests by dataset, and then by kind."""
    warnings: list[str]
    datasets: dict[str, DatasetDetails]
    folder: NotRequired[str]
    files_hash: NotRequired[str]
    """A hash of the folder's plan and responses, and of the code that scored them."""
    usage: NotRequired[Usage]
    conditions: NotRequired[str]
    """On a board, the conditions that another row must share to be ranked with this one."""


class RobustnessScores(Result[RobustnessDetails]):
    """One model's scores, with the tables datasets, tasks, variants, subjects and questions."""

    @property
    def failures(self) -> list[str]:
        """A sentence on the requests that got no response, if another try could get one."""
        by_dataset = self.details["failures"].values()
        return unanswered(sum(k["unavailable"]["count"] for k in by_dataset if "unavailable" in k))

    def tables(self) -> Tables:
        """Give the scores at each level, and each question's marks in each task."""
        datasets = self.details["datasets"]
        questions = [
            {"dataset": name, "protocol": protocol, **row}
            for name, dataset in datasets.items()
            for protocol in PROTOCOLS
            for row in _question_rows(dataset["items"], protocol)
        ]
        return super().tables() | _figure_tables(datasets) | {"questions": questions}


class RedactedRobustnessDetails(TypedDict):
    """What a board may publish of a run on private questions."""

    official: bool
    partial: bool
    warnings: list[str]
    datasets: dict[str, DatasetSummary]
    conditions: str
    digits: int


class RedactedRobustness(Result[RedactedRobustnessDetails]):
    """One model's rounded scores on private questions."""

    def tables(self) -> Tables:
        """Give the scores by dataset, task and variant."""
        return super().tables() | _figure_tables(self.details["datasets"])


class PublishedRobustnessDetails(TypedDict):
    """The details of scores that were imported from SCORE's leaderboard, whose files have none."""

    published: bool
    warnings: list[str]


class PublishedRobustness(Result[PublishedRobustnessDetails]):
    """Scores as SCORE's leaderboard published them."""


class ComparedPart(ScoreRecord):
    """The second model's accuracy less the first's, under one variant or in one subject."""

    task: str | None
    label: str
    """The variant's label, or the subject."""
    wording: str | None
    """The start of a prompt's template."""
    first: float
    second: float
    ahead: str


class FlippedQuestion(TypedDict):
    """A question to which some reply is right in one run only."""

    id: str
    digest: str
    subject: str
    question: str | None
    """Its text, cut short. None if neither run's replies could be found."""
    replies: int
    first: int
    second: int
    """How many of those replies are right in each run."""
    lost_under: str
    """The variants under which only the first run is right."""


class LostReply(TypedDict):
    """One variant of a question to which only the first run's reply is right."""

    id: str
    digest: str
    task: str
    label: str
    question: NotRequired[str]
    key: NotRequired[str]
    first: NotRequired[str]
    second: NotRequired[str]
    """The end of each run's reply, where it could be found."""


class ComparedDataset(TypedDict):
    """Two models on the questions of one dataset that both answered."""

    questions: int
    first: Figures
    second: Figures
    difference: Figures
    ahead: NotRequired[dict[str, str]]
    """For each score, `first`, `second` or why neither is ahead. Release 0.1.0 did not store it."""
    variants: NotRequired[list[ComparedPart]]
    """Each prompt, slot and paraphrase."""
    worst_variant: NotRequired[ComparedPart | None]
    """The variant whose accuracy fell most, if any fell."""
    subjects: NotRequired[list[ComparedPart]]
    flipped: NotRequired[list[FlippedQuestion]]
    """The question that lost the most right replies comes first."""
    examples: NotRequired[list[LostReply]]


class RobustnessComparisonDetails(TypedDict):
    """The details of `compare`."""

    compared: list[dict[str, Any]]
    """The provenance of each run."""
    official: bool
    warnings: list[str]
    datasets: dict[str, ComparedDataset]
    view_command: NotRequired[str]
    """The command that shows the replies, if they could be found."""
    gate: NotRequired[Gate]


class RobustnessComparison(Result[RobustnessComparisonDetails]):
    """The second model's lead over the first."""

    def tables(self) -> Tables:
        """Give the `differences` in all and by task, then `variants`, `subjects` and `flipped`."""
        rows = []
        for name, dataset in self.details["datasets"].items():
            for task in (None, *dataset["difference"]["tasks"]):
                first, second, difference = sides(dataset, task)
                rows += [
                    {"dataset": name, "task": task or "all", "score": score}
                    | {"first": first[score]["value"], "second": second[score]["value"]}
                    | dict(difference[score])
                    | {"ahead": ahead_in(dataset, task, score)}
                    for score in HEADLINES
                    if score in difference
                ]
        datasets: Mapping[str, Any] = self.details["datasets"]
        parts: Tables = {
            table: [{"dataset": n, **row} for n in datasets for row in datasets[n].get(table, ())]
            for table in ("variants", "subjects", "flipped")
        }
        return super().tables() | {"differences": rows} | parts


class RunCost(TypedDict):
    """What a run would take. The tokens are those of the requests that are not stored yet."""

    questions: int
    requests: int
    distinct: int
    stored: int
    to_ask: int
    prompt_tokens: int
    max_new_tokens: int
    exact: NotRequired[bool]
    """Whether the model's own tokenizer counted the tokens."""
    too_long: NotRequired[int | None]


class DryRunDetails(TypedDict):
    """The details of `run` with `dry_run`."""

    estimate: RunCost
    datasets: dict[str, RunCost]
    usage: NotRequired[Usage]
    warnings: list[str]


class DryRun(Result[DryRunDetails]):
    """The cost of a run that was not made. Its table is `cost`."""

    def tables(self) -> Tables:
        """Give the cost of each dataset."""
        rows = [{"dataset": name, **cost} for name, cost in self.details["datasets"].items()]
        return super().tables() | {"cost": rows}


CHECKS = {
    "loads": "Loads with the Auto classes",
    "public": "Is public",
    "no_remote_code": "Needs no remote code",
    "safetensors": "Has safetensors weights",
    "licence": "Has an open licence",
    "model_card": "Has a model card",
}
CheckStatus = Literal["passed", "failed", "review", "skipped"]
"""`review` leaves the decision to a person, and `skipped` means that it could not be checked."""


class CheckRecord(TypedDict):
    """The outcome of one check of a model."""

    status: CheckStatus
    message: str


class PrecheckDetails(TypedDict):
    """The details of `check_model`."""

    checks: dict[str, CheckRecord]
    passed: bool
    parameters: int | None


class Precheck(Result[PrecheckDetails]):
    """Whether a model may be submitted to SCORE's leaderboard. Its table is `checks`."""

    @property
    def failures(self) -> list[str]:
        """A sentence that names the failed checks, if there are any."""
        checks = self.details["checks"]
        failed = [name.replace("_", " ") for name in checks if checks[name]["status"] == "failed"]
        count = f"{len(failed)} of the {len(checks)} checks"
        return [f"{self.provenance.model} fails {count}: {', '.join(failed)}."] if failed else []

    def tables(self) -> Tables:
        """Give the status of each check, with its reason."""
        rows = [{"check": name, **check} for name, check in self.details["checks"].items()]
        return super().tables() | {"checks": rows}


# The first of these keys that a Result's details have tells its kind.
_KINDS: dict[str, type[Result]] = {
    "published": PublishedRobustness,
    "checks": Precheck,
    "estimate": DryRun,
    "compared": RobustnessComparison,
    "digits": RedactedRobustness,
    "datasets": RobustnessScores,
}


def kind_of(result: Result) -> type[Result] | None:
    """Tell a Result's subclass from the keys of its details."""
    return next((kind for key, kind in _KINDS.items() if key in result.details), None)


def sides(dataset: ComparedDataset, task: str | None = None) -> list[Figures]:
    """Give the first model's figures, the second's and their difference, in all or in one task."""
    whole = [dataset["first"], dataset["second"], dataset["difference"]]
    return [figures["tasks"][task] for figures in whole] if task else whole


def ahead_in(dataset: ComparedDataset, task: str | None, score: Headline) -> str | None:
    """Give the verdict on a score, in all or in one task, if it was stored."""
    return dataset.get("ahead", {}).get(f"{task}/{score}" if task else score)


def to_blame(dataset: ComparedDataset) -> ComparedPart | None:
    """Find the variant or subject that is shown to fall furthest, if further than the whole."""
    whole = dataset["difference"]["accuracy"]["high"] or 0
    parts = (*dataset.get("variants", ()), *dataset.get("subjects", ()))
    fallen = [part for part in parts if part["ahead"] == "first" and (part["high"] or 0) < whole]
    return min(fallen, key=lambda part: part["high"] or 0, default=None)


def _figure_tables(datasets: Mapping[str, DatasetSummary]) -> Tables:
    tables: dict[str, list[dict[str, Any]]] = {"datasets": [], "tasks": [], "variants": []}

    def add(table: str, figures: Figures, **labels: object) -> None:
        rows = [labels | {"score": name, **figures[name]} for name in HEADLINES if name in figures]
        tables.setdefault(table, []).extend(rows)

    for name, dataset in datasets.items():
        for protocol in PROTOCOLS:
            where = {"dataset": name, "protocol": protocol}
            add("datasets", dataset[protocol], **where)
            for subject, figures in dataset[protocol].get("subjects", {}).items():
                add("subjects", figures, **where, subject=subject, questions=figures["questions"])
            for task, figures in dataset[protocol]["tasks"].items():
                add("tasks", figures, **where, task=task)
                variants = figures["variants"].items()
                tables["variants"] += [
                    {**where, "task": task, "variant": v, **s} for v, s in variants
                ]
    return dict(tables)


def _question_rows(items: MarkedQuestions, protocol: ProtocolName) -> Iterator[dict[str, Any]]:
    for task, marks in items[protocol].items():
        for row, grades in enumerate(marks["grades"]):
            yield {
                "task": task,
                "id": items["id"][row],
                "subject": items["subject"][row],
                "responses": len(grades) - grades.count(MISSING),
                "right": grades.count(RIGHT),
                "unreadable": grades.count(UNREADABLE),
                "pairs": marks["pairs"][row],
                "agreeing": marks["agreeing"][row],
            }
