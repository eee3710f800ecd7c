"""Joining the logs of Inspect or lm-eval into one model's replies.

Logs that ask the same questions become variants of them, and other logs become subjects. Epochs,
repeats and runs that differ only in their seed become samples.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from steelyard.core.errors import SteelyardError, count, first_line, quote
from steelyard.core.hashing import digest
from steelyard.core.progress import Advance, track
from steelyard.core.result import Provenance
from steelyard.models.generation import Outcome, Request
from steelyard.robustness.answer_keys import final_value
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.graders import dataset_for
from steelyard.robustness.options import RescoreOptions
from steelyard.robustness.questions import Question
from steelyard.robustness.recorded import (
    ONLY_VARIANT,
    UNLISTED,
    Record,
    Source,
    are_letters,
    arrange,
    letter_of,
    one_model,
    reconcile,
)

USE_A_GRADER = "If its targets are short answers all the same, say how to grade with --grader"

_SHORT = re.compile(r"\S{1,24}")


class UngradableError(SteelyardError):
    """A log's task is not graded by comparing a reply with an answer."""


class Sample(NamedTuple):
    """One reply in a log."""

    id: str
    number: int
    """The epoch or the repeat, from 1."""
    identity: str
    """What the question is, apart from its id and the order of its options."""
    text: str
    options: tuple[str, ...]
    targets: tuple[str, ...]
    """The answers, any one of which is right."""
    subject: str
    outcome: Outcome
    request: Request | None
    verdict: bool | None = None
    """Whether the log takes the reply for right."""


@dataclass(frozen=True)
class Log:
    """One task as one model was asked it. Its samples are read only if they are wanted."""

    path: Path
    program: str
    version: str
    task: str
    model: str | None
    stamp: str
    """When it was made, in a form that sorts."""
    setup: Mapping[str, Any]
    """All that says how the task was asked, apart from the seed."""
    seed: object
    settings: Mapping[str, Any]
    """The decoding settings that it records, under a Result's names."""
    samples: Callable[[Advance], Iterable[Sample]]
    """Reads the samples, and advances by the size of the file."""
    unfinished: str | None = None
    """If it did not finish, how it ended."""


@contextmanager
def reading(where: object) -> Iterator[None]:
    """Turn the errors that a record of an unexpected shape causes into one that names it."""
    try:
        yield
    except KeyError as error:
        raise SteelyardError(f"{where}: the field {error} is missing.") from error
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SteelyardError(f"{where}: not valid JSON. Was the file cut short?") from error
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        if isinstance(error, UngradableError) or str(where) in str(error):
            raise
        raise SteelyardError(f"{where}: {first_line(error).rstrip('.')}.") from error


def request_of(messages: Sequence[tuple[str, str]]) -> Request | None:
    """Make a request of the roles and texts of a chat, up to the user's last message."""
    system = "\n\n".join(text for role, text in messages if role == "system")
    asked = [at for at, (role, _) in enumerate(messages) if role == "user"]
    if not asked:
        return None
    turns = [(messages[at][1], messages[at + 1][1]) for at in asked[:-1]]
    return Request(messages[asked[-1]][1], system or None, turns=tuple(turns))


def join_logs(logs: Sequence[Log], path: Path, options: RescoreOptions, progress: bool) -> Source:
    """Read one model's logs. Those that cannot be graded are left out, if any other can be."""
    model = one_model((log.model for log in logs), options.model, path)
    notes: list[str] = []
    wanted = _latest([log for log in logs if log.model in (model, None)], notes)
    runs = _read(wanted, options, notes, progress)
    groups: list[_Group] = []
    for run in runs:
        if not any(group.take(run) for group in groups):
            groups.append(_Group())
            groups[-1].take(run)
    for name, uses in Counter(group.name for group in groups).items():
        twins = [group for group in groups if group.name == name and uses > 1]
        for group, label in zip(twins, _labels([g.runs[0].logs[0] for g in twins]), strict=True):
            group.name = f"{name} {label}"
    records, verdicts = [], {}
    for group in groups:
        for record, verdict in group.records(is_alone=len(groups) == 1):
            records.append(record)
            if verdict is not None:
                verdicts[record.place] = verdict
    _check_pooling(groups, path, notes)
    reconcile(records, notes)
    used = [log for run in runs for log in run.logs]
    provenance = Provenance(model=model, data=str(path), settings=_settings(used, notes))
    gaps = [f"{log.path.name} is unfinished ({log.unfinished})" for log in used if log.unfinished]
    return Source(provenance, arrange(records, notes), notes, gaps, verdicts)


def _latest(logs: Sequence[Log], notes: list[str]) -> list[Log]:
    """Of the logs of one task, setup and seed, keep the last that finished, or else the last."""
    ordered = sorted(logs, key=lambda log: (not log.unfinished, log.stamp))
    latest = {digest([log.task, log.setup, log.seed]): log for log in ordered}
    kept = {log.path for log in latest.values()}
    if older := [log.path for log in logs if log.path not in kept]:
        notes.append(
            f"Left out {count(len(older), 'log')} of a task that was run again in the same way. "
            f"The first is {older[0]}."
        )
    return sorted(latest.values(), key=lambda log: (log.task, digest(log.setup), str(log.seed)))


@dataclass
class _Run:
    """One way of asking a task, with the samples of all its seeds."""

    dataset: str
    logs: list[Log] = field(default_factory=list)
    samples: list[tuple[str, Sample]] = field(default_factory=list)
    """Each with its place, for messages."""
    n_samples: int = 0

    def add(self, log: Log, samples: Sequence[Sample]) -> None:
        before = self.n_samples
        self.logs.append(log)
        self.n_samples += max(sample.number for sample in samples)
        self.samples += [
            (f"{log.path}, sample {s.id}", s._replace(number=before + s.number)) for s in samples
        ]

    def question(self, sample: Sample, name: str, subject: str) -> Question:
        if self.dataset == "custom":
            gold = str(letter_of(sample.targets[0]))
            return Question(name, subject, sample.text, gold, gold, sample.options or UNLISTED)
        gold, *aliases = map(final_value, sample.targets)
        return Question(name, subject, sample.text, gold, gold, aliases=tuple(aliases))


def _read(
    logs: Sequence[Log], options: RescoreOptions, notes: list[str], progress: bool
) -> list[_Run]:
    runs: dict[str, _Run] = {}
    refusals = []
    with track("Reading", sum(log.path.stat().st_size for log in logs), show=progress) as advance:
        for log in logs:
            try:
                samples = list(log.samples(advance))
                dataset = _dataset_of(samples, options.grader)
            except UngradableError as error:
                refusals.append(f"{log.path} cannot be scored: {error}.")
                continue
            runs.setdefault(digest([log.task, log.setup]), _Run(dataset)).add(log, samples)
    if not runs:
        raise SteelyardError(refusals[0])
    notes += [f"Left out {count(len(refusals), 'log')}. {first}" for first in refusals[:1]]
    return list(runs.values())


def _dataset_of(samples: Sequence[Sample], grader: object) -> str:
    """Tell from the targets how a log's replies are graded."""
    if not samples:
        raise UngradableError("it holds no samples")
    if bare := next((sample for sample in samples if not sample.targets), None):
        raise UngradableError(f"sample {bare.id} has no target to compare a reply with")

    def is_choice(sample: Sample) -> bool:
        if len(sample.targets) > 1 or len(sample.options) > len(LETTERS):
            return False
        if not sample.options:
            return are_letters(sample.targets, grader)
        return letter_of(sample.targets[0]) in tuple(LETTERS[: len(sample.options)])

    odd = next((sample for sample in samples if not is_choice(sample)), None)
    n_lettered = sum(bool(s.options) and all(map(letter_of, s.targets)) for s in samples)
    if odd and 2 * n_lettered > len(samples):
        raise UngradableError(
            f"the target of sample {odd.id} is {quote(', '.join(odd.targets))}, and not the letter "
            "of one option"
        )
    return dataset_for([final_value(s.targets[0]) for s in samples], grader) if odd else "custom"


class _Group:
    """The runs that ask one set of questions."""

    def __init__(self) -> None:
        self.name = ""
        self.runs: list[_Run] = []
        self._ids: list[dict[str, str]] = []  # for each run, the group's id for each of its own
        self._by_content: dict[object, str] = {}
        self._answers: dict[str, str] = {}

    def take(self, run: _Run) -> bool:
        """Add a run if it asks these questions: in the same words, or with the same ids and keys.

        Ids alone prove nothing, since both programs number the samples of every task alike.
        """
        if self.runs and run.dataset != self.runs[0].dataset:
            return False
        contents, answers = {}, {}
        seen: Counter[object] = Counter()
        for sample in {sample.id: sample for _, sample in run.samples}.values():
            question = run.question(sample, "", "")
            content = sample.identity, "" if question.options else question.gold
            seen[content] += 1
            contents[sample.id] = content, seen[content]
            answers[sample.id] = question.answer or question.gold
        ids = {own: self._by_content[c] for own, c in contents.items() if c in self._by_content}
        enough = min(len(answers), len(self._answers)) / 2
        if len(ids) < enough:
            ids = {own: own for own in answers if own in self._answers}
            is_alike = all(answers[own] == self._answers[own] for own in ids)
            if len(ids) < enough or not is_alike or len({answers[own] for own in ids}) < 2:
                return False
        for own in (own for own in answers if own not in ids):
            ids[own] = name = f"{own} ({len(self.runs) + 1})" if own in self._answers else own
            self._by_content[contents[own]], self._answers[name] = name, answers[own]
        self.runs.append(run)
        self._ids.append(ids)
        tasks = [run.logs[0].task for run in self.runs]
        self.name = _shared_start(tasks) or tasks[0]
        return True

    @property
    def variants(self) -> list[list[tuple[str, str]]]:
        """For each run, the task and the variant of each of its samples."""
        sampled = sum(run.n_samples > 1 for run in self.runs)
        is_one_prompt = len(self.runs) - sampled == 1
        found = []
        for run, label in zip(self.runs, _labels([r.logs[0] for r in self.runs]), strict=True):
            numbers = range(1, run.n_samples + 1)
            if run.n_samples == 1:
                found.append([ONLY_VARIANT if is_one_prompt and sampled < 2 else ("prompt", label)])
            elif sampled == 1:
                found.append([("non_greedy", str(number)) for number in numbers])
            else:
                found.append([("prompt", f"{label} #{number}") for number in numbers])
        return found

    def records(self, *, is_alone: bool) -> Iterator[tuple[Record, bool | None]]:
        """Yield each reply, with the log's own verdict on it."""
        group = self.name
        for run, ids, variants in zip(self.runs, self._ids, self.variants, strict=True):
            for where, sample in run.samples:
                name = ids[sample.id] if is_alone else f"{group}/{ids[sample.id]}"
                question = run.question(sample, name, (is_alone and sample.subject) or group)
                task, label = variants[sample.number - 1]
                told = sample.outcome, sample.request, sample.identity
                record = Record(where, run.dataset, question, task, label, *told)
                yield record, sample.verdict


def _labels(logs: Sequence[Log]) -> list[str]:
    """Name each log by what sets it apart, so that another model's logs get the same names."""
    start = _shared_start([log.task for log in logs])
    labels = []
    for log in logs:
        twins = [other.setup for other in logs if other.task == log.task]
        differences = {
            key: value if _SHORT.fullmatch(str(value)) else digest(value, 6)
            for key, value in sorted(log.setup.items())
            if any(twin.get(key) != value for twin in twins)
        }
        if len(differences) > 1:  # a task's arguments show again in its solver
            differences.pop("solver", None)
        words = [
            log.task[len(start) :].lstrip("_-."),
            *(f"{k}={v}" for k, v in differences.items()),
        ]
        labels.append(" ".join(words).strip() or "default")
    # Should two be alike all the same, their order tells them apart.
    return [f"{name} ({at})" if name in labels[:at] else name for at, name in enumerate(labels)]


def _shared_start(names: Sequence[str]) -> str:
    """Give the whole words with which all the names begin."""
    places = zip(*(re.findall(r"[\W_]*[^\W_]+", name) for name in names), strict=False)
    return "".join(words[0] for words in takewhile(lambda words: len(set(words)) == 1, places))


def _check_pooling(groups: Sequence[_Group], path: Path, notes: list[str]) -> None:
    """Let tasks of one kind be subjects of one score, provided that they have the same variants."""
    by_dataset = defaultdict(list)
    for group in groups:
        by_dataset[group.runs[0].dataset].append(group)
        if sum(run.n_samples > 1 for run in group.runs) > 1:
            notes.append(
                f"{group.name}: several prompts were each sampled several times, so consistency "
                "is over prompts and samples together."
            )
    for first, *others in by_dataset.values():
        for other in others:
            if sorted(other.variants) != sorted(first.variants):
                raise SteelyardError(
                    f"{path} holds the tasks {first.name} and {other.name}, whose questions differ "
                    "and which cannot be subjects of one score. For that they need the same "
                    "prompts and epochs. Name one log, or a folder of one task."
                )
        if others:
            names = quote(", ".join(group.name for group in (first, *others)), 200)
            notes.append(f"The tasks {names} are scored together, each as a subject.")


def _settings(logs: Sequence[Log], notes: list[str]) -> dict[str, Any]:
    """Give the settings that the logs record. One in which they differ is a list of its values."""
    program = logs[0].program
    settings: dict[str, Any] = {"imported": program}
    settings["generated_by"] = f"{program} {logs[0].version}".strip()
    for name in dict.fromkeys(name for log in logs for name in log.settings):
        values = [log.settings.get(name) for log in logs]
        spelled = sorted({"unknown" if value is None else str(value) for value in values})
        if any(value is not None for value in values):
            settings[name] = values[0] if len(spelled) == 1 else " or ".join(spelled)
        if len(spelled) > 1:
            notes.append(f"The logs differ in {name.replace('_', ' ')} ({settings[name]}).")
    return settings
