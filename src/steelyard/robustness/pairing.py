"""One dataset in two runs, paired question by question: in all, and in each of its parts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import comb
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from steelyard.core.gate import Contest
from steelyard.core.intervals import Estimate, Floats, Keys, item_keys
from steelyard.core.options import ProtocolName
from steelyard.robustness.marks import Marks, TaskMarks, stored_marks
from steelyard.robustness.options import DESIGNS, TASKS
from steelyard.robustness.results import (
    MISSING,
    RIGHT,
    VARIANTS,
    ComparedPart,
    DatasetDetails,
    FlippedQuestion,
    LostReply,
    variant_name,
)
from steelyard.robustness.scoring import Key, Rates, Weighting

_N_EXAMPLES = 3


@dataclass(frozen=True)
class _Side:
    """One run's marks on the shared questions."""

    asked: Marks
    scored: Marks
    """Those of `asked` that the other run has too."""
    weighting: Weighting
    keys: Keys

    @cached_property
    def rates(self) -> Rates:
        return self.weighting.rates(self.scored)

    @cached_property
    def averages(self) -> dict[Key, Estimate]:
        """Accuracy and consistency, in all and by task."""
        return self.weighting.estimates(self.scored, self.asked, self.keys)

    def where(self, grade: str) -> NDArray[np.bool_]:
        """Find the scored responses that have a grade, as a mask [questions, all variants]."""
        return np.hstack([marks.where(grade) for marks in self.scored.values()])

    def variant(self, key: Key) -> Estimate:
        """Estimate the accuracy under one variant."""
        right, weights = _ratio(self.rates, key)
        ends = (
            top.sum() / bottom.sum() for top, bottom in (_ratio(e, key) for e in self._extremes)
        )
        return Estimate.of_mean(right / weights.clip(1e-300), self.keys, weights).within(*ends)

    def subject(self, rows: Sequence[int]) -> Estimate | None:
        """Estimate the accuracy on some of the questions, if any of them was answered."""
        answered = self._is_answered[rows].astype(float)
        if not answered.any():
            return None
        scores = self.averages["accuracy",].scores[rows].astype(float)
        ends = (by_question[rows].mean() for by_question in self._extreme_accuracies)
        return Estimate.of_mean(scores, self.keys[rows], answered).within(*ends)

    @cached_property
    def _is_answered(self) -> NDArray[np.bool_]:
        return np.asarray(~self.where(MISSING).all(axis=1))

    @cached_property
    def _extremes(self) -> list[Rates]:
        """The worst and the best rates that the run could have had, had every reply finished."""
        both = {task: marks.extremes() for task, marks in self.asked.items()}
        return [self.weighting.rates({task: both[task][end] for task in both}) for end in (0, 1)]

    @cached_property
    def _extreme_accuracies(self) -> list[Floats]:
        with np.errstate(invalid="ignore"):  # a question may have no pairs, and so no consistency
            return [end.averages(end.columns)["accuracy",] for end in self._extremes]


def _ratio(rates: Rates, key: Key) -> tuple[Floats, Floats]:
    index = rates.keys.index(key)
    return rates.columns[:, index], rates.columns[:, len(rates.keys) + index]


class Part(NamedTuple):
    """Both runs' accuracy under one variant of a task, or in one subject."""

    task: str | None
    label: str
    first: Estimate
    second: Estimate


@dataclass(frozen=True)
class PairedDataset:
    """One dataset in two runs, on the questions, tasks and variants that both have."""

    name: str
    source: DatasetDetails
    """The second run's record, which names the questions and the variants."""
    rows: list[int]
    """The place there of each shared question."""
    first: _Side
    second: _Side

    @classmethod
    def of(
        cls, name: str, one: DatasetDetails, other: DatasetDetails, protocol: ProtocolName
    ) -> Self | None:
        """Match two runs. Give None if they share no response."""
        keys, ours, theirs = np.intersect1d(
            item_keys(one["items"]["digest"]),
            item_keys(other["items"]["digest"]),
            return_indices=True,
        )
        if not len(keys):
            return None
        first, second = stored_marks(one, protocol), stored_marks(other, protocol)
        before: Marks = {}
        after: Marks = {}
        for task in (task for task in first if task in second):
            if labels := [v for v in first[task].variants if v in second[task].variants]:
                before[task] = _part(first[task], ours.tolist(), labels)
                after[task] = _part(second[task], theirs.tolist(), labels)
        subjects = [one["items"]["subject"][row] for row in ours]
        is_one_pool = one["available"] == other["available"]
        available = one["available"] if is_one_pool else Counter(subjects)
        weighting = Weighting(name, subjects, available, protocol)
        sides = [
            _Side(a, {task: _shared_with(a[task], b[task]) for task in a}, weighting, keys)
            for a, b in ((before, after), (after, before))
        ]
        return cls(name, other, theirs.tolist(), *sides) if sides[0].rates.keys else None

    @property
    def digests(self) -> list[str]:
        """The hashes of the shared questions."""
        return [self.source["items"]["digest"][row] for row in self.rows]

    @property
    def averages(self) -> dict[Key, tuple[Estimate, Estimate]]:
        """Both runs' accuracy and consistency, in all and by task."""
        before, after = self.first.averages, self.second.averages
        return {key: (before[key], after[key]) for key in before if key in after}

    @cached_property
    def variants(self) -> list[Part]:
        """The variants to which both runs have replies. Samples differ by luck alone."""
        keys = [key for key in self.first.rates.keys if key[1] == "variants"]
        return [
            Part(key[0], key[2], self.first.variant(key), self.second.variant(key))
            for key in keys
            if key[0] != "non_greedy" and len(keys) > 1
        ]

    @cached_property
    def subjects(self) -> list[Part]:
        """The subjects, if there are several."""
        members: dict[str, list[int]] = {}
        for row, subject in enumerate(self.first.weighting.subjects):
            members.setdefault(subject, []).append(row)
        found = [(s, self.first.subject(r), self.second.subject(r)) for s, r in members.items()]
        parts = [Part(None, subject, a, b) for subject, a, b in found if a and b]
        return sorted(parts, key=lambda part: part.label) if len(members) > 1 else []

    def wording(self, task: str, label: str) -> str | None:
        """Give the start of a prompt's wording, if that is known."""
        wordings = self.source.get("wordings", {}).get(task, {})
        return wordings.get(label, {}).get("start") if task == "prompt" else None

    def contests(self, *, is_alone: bool = True) -> Iterator[Contest]:
        """List the scores that a gate tests. A drop in one part hardly moves the whole's."""
        lead = "" if is_alone else f"{DESIGNS[self.name].title}, "
        for (*task, score), (a, b) in self.averages.items():
            if not task:
                yield Contest(lead + score, [a], [b])
            elif len(self.first.scored) > 1:
                yield Contest(f"{lead}{TASKS[task[0]].lower()} {score}", [a], [b], "task")
        for of_task, label, a, b in self.variants:
            assert of_task is not None
            name = variant_name(of_task, label, self.wording(of_task, label))
            yield Contest(lead + name, [a], [b], VARIANTS[of_task])
        for _, subject, a, b in self.subjects:
            yield Contest(f"{lead}subject {subject}", [a], [b], "subject")

    def unanswered(self) -> list[str]:
        """Name the variants and the subjects in which no question has a reply in both runs."""
        known = set(self.first.rates.keys)
        found = [variant_name(t, v) for t, v in self._columns if (t, "variants", v) not in known]
        if len(subjects := set(self.first.weighting.subjects)) > 1:
            found += [f"subject {s}" for s in sorted(subjects - {p.label for p in self.subjects})]
        return found

    def flipped(self) -> list[FlippedQuestion]:
        """List the questions with a reply that is right in one run only, the worst loss first."""
        before, after, items = (
            self.first.where(RIGHT),
            self.second.where(RIGHT),
            self.source["items"],
        )
        replies, lost = (~self.first.where(MISSING)).sum(axis=1), before & ~after
        order = np.lexsort([self.rows, after.sum(axis=1) - before.sum(axis=1)])
        found: list[FlippedQuestion] = []
        for at in order[(before != after).any(axis=1)[order]]:
            labels: dict[str, list[str]] = {}
            for task, label in (self._columns[column] for column in np.flatnonzero(lost[at])):
                labels.setdefault(task, []).append(label)
            found.append(
                {
                    "id": items["id"][self.rows[at]],
                    "digest": items["digest"][self.rows[at]],
                    "subject": items["subject"][self.rows[at]],
                    "question": None,
                    "replies": int(replies[at]),
                    "first": int(before[at].sum()),
                    "second": int(after[at].sum()),
                    "lost_under": "; ".join(variant_name(t, ", ".join(labels[t])) for t in labels),
                }
            )
        return found

    def examples(self, part: ComparedPart | None) -> list[LostReply]:
        """Pick replies that went wrong in the `part` that is to blame, or else anywhere.

        The last place goes to a question that is lost under most variants, if there is one.
        """
        changes = self.second.where(RIGHT).astype(int) - self.first.where(RIGHT)
        lost, inside = changes < 0, np.ones(changes.shape, bool)
        if part and part["task"]:
            inside &= [column == (part["task"], part["label"]) for column in self._columns]
        elif part:
            inside &= np.c_[[subject == part["label"] for subject in self.first.weighting.subjects]]
        # A question that is lost elsewhere too says less about the part.
        order = np.lexsort(
            [self.rows, (lost & ~inside).sum(axis=1), (changes * inside).sum(axis=1)]
        )
        picked = {at: lost[at] & inside[at] for at in order[(lost & inside).any(axis=1)[order]]}
        worst, shown = changes.sum(axis=1).argmin(), [*picked][:_N_EXAMPLES]
        if worst not in shown and changes[worst].mean() < -0.5:
            picked[worst], shown[_N_EXAMPLES - 1 :] = lost[worst], [worst]
        columns: list[np.intp] = []
        for at in shown:  # under the variants that fell most, and each under another if it can be
            worst_first = sorted(np.flatnonzero(picked[at]), key=changes.sum(axis=0).__getitem__)
            columns.append(min(worst_first, key=columns.count))
        items = self.source["items"]
        return [
            {
                "id": items["id"][self.rows[at]],
                "digest": items["digest"][self.rows[at]],
                "task": self._columns[column][0],
                "label": self._columns[column][1],
            }
            for at, column in zip(shown, columns, strict=True)
        ]

    @cached_property
    def _columns(self) -> list[tuple[str, str]]:
        """The task and the label of each shared variant."""
        return [(task, v) for task, marks in self.first.scored.items() for v in marks.variants]


def _part(marks: TaskMarks, rows: Sequence[int], labels: Sequence[str]) -> TaskMarks:
    """Take some questions and variants. Consistency stays what it was over all the variants."""
    part, most = marks.part(rows, labels), comb(len(labels), 2)
    if len(labels) == len(marks.variants):
        return part
    # The bounds on unfinished replies count answers from the pairs, so these must fit the labels.
    counts = zip(part.agreeing, part.pairs, strict=True)
    agreeing = [n * most / pairs if pairs > most else n for n, pairs in counts]
    return part.model_copy(
        update={"agreeing": agreeing, "pairs": [min(n, most) for n in part.pairs]}
    )


def _shared_with(marks: TaskMarks, other: TaskMarks) -> TaskMarks:
    """Drop from `marks` the responses that `other` lacks."""
    compared = [bool(pairs) for pairs in other.pairs]
    grades = [
        "".join(MISSING if b == MISSING else a for a, b in zip(ours, theirs, strict=True))
        if MISSING in theirs
        else ours
        for ours, theirs in zip(marks.grades, other.grades, strict=True)
    ]
    counts = {
        name: [n * kept for n, kept in zip(getattr(marks, name), compared, strict=True)]
        for name in ("agreeing", "pairs")
    }
    return marks.model_copy(update={"grades": grades, **counts})
