"""Arranging replies that were recorded elsewhere by question and variant, as a run's are.

The readers of tables and logs each give a flat list of `Record`. Unlike a run's variants, theirs
may show the options in any order, or not say what the options were.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple
from unicodedata import normalize

from steelyard.core.errors import SteelyardError, choose, count, quote
from steelyard.core.hashing import digest
from steelyard.core.result import Provenance
from steelyard.models.generation import Outcome, Request, Response, thinking
from steelyard.robustness.answer_keys import fold
from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.answers.maths import same_math
from steelyard.robustness.marks import ReplyText, Responses, count_failures
from steelyard.robustness.options import DESIGNS, TASKS
from steelyard.robustness.questions import Question, QuestionSet
from steelyard.robustness.variants import OPTIONS_FORMAT, Template, Variant

MAX_VARIANTS = 2000
UNLISTED = ("",) * 10
"""The options of a question whose key is a letter from A to J, and whose options are not known."""
ONLY_VARIANT = ("prompt", "0")

_OUT_OF_TOKENS = ("length", "maxtokens", "maxoutputtokens", "maxnewtokens", "modellength", "cutoff")

Place = tuple[str, str, str, str]
"""Names a reply by its dataset, question, task and variant."""


@dataclass
class Source:
    """All that was read from a run, a table or some logs, before any of it is graded."""

    provenance: Provenance
    per_dataset: list[Responses]
    notes: list[str]
    gaps: list[str] = field(default_factory=list)
    """What the source says is missing from it."""
    verdicts: dict[Place, bool] = field(default_factory=dict)
    """Whether the program that wrote a log took each reply for right."""
    is_of_score: bool = False
    """Whether SCORE's procedure made it, so that both protocols apply and copies are counted."""


@dataclass(frozen=True)
class RecordedQuestion(Question):
    """A question whose reader knows better than its text what tells it from the others."""

    fingerprint: str = ""

    @cached_property
    def digest(self) -> str:
        """A hash that is the same for the same question in any file or position."""
        return self.fingerprint


class Shown(NamedTuple):
    """How one variant showed a question."""

    options: tuple[str, ...] = ()
    exchange: Mapping[str, str] = {}
    """For each letter that stood for another option than usual, that option's usual letter."""
    is_comparable: bool = True
    """Whether the answer counts towards consistency."""


_AS_USUAL = Shown()


@dataclass(frozen=True)
class RecordedVariant(Variant):
    """A variant that says for each question how it was shown, where a run's follows a rule."""

    shown: dict[str, Shown] = field(default_factory=dict, compare=False)
    """By the id of the question."""

    def is_padding(self, question: Question) -> bool:
        """Tell whether the reply to this question counts towards accuracy alone."""
        return not self.shown.get(question.id, _AS_USUAL).is_comparable

    def exchange(self, question: Question) -> dict[str, str]:
        """Map the letters that were shown to the question's own, where they differ."""
        return dict(self.shown.get(question.id, _AS_USUAL).exchange)

    def options(self, question: Question) -> list[str]:
        """List the options in the order in which they were shown."""
        return list(self.shown.get(question.id, _AS_USUAL).options or question.options)


@dataclass(slots=True)
class Record:
    """One reply, with its question and its variant."""

    where: str
    """The file and the place in it, for messages."""
    dataset: str
    question: Question
    task: str
    variant: str
    outcome: Outcome | None
    request: Request | None = None
    identity: str = ""
    """What tells the question from others, if not its text."""
    shown: Shown = _AS_USUAL
    options_format: str = OPTIONS_FORMAT
    reply: ReplyText | None = None
    """What is graded, if the outcome does not say it all."""

    @property
    def place(self) -> Place:
        return self.dataset, self.question.id, self.task, self.variant


def letter_of(key: str) -> str | None:
    """Read a key such as `b` or `(B)` as a capital letter, or give None."""
    match = re.fullmatch(r"\s*\(?([A-Za-z])[).]?\s*", key)
    return match[1].upper() if match else None


def are_letters(keys: Iterable[str], grader: object) -> bool:
    """Tell whether keys that come without options are the letters of options all the same."""
    usual = tuple(LETTERS[: len(UNLISTED)])
    return grader not in ("math", "text") and all(letter_of(key) in usual for key in keys)


def finish_of(reason: str) -> str:
    """Spell a reason for stopping as `Response.finish` does. It is empty if it is not known."""
    word = re.sub(r"[\W_]", "", reason.casefold())
    return "length" if word in _OUT_OF_TOKENS else "" if word == "unknown" else reason


def one_model(names: Iterable[str | None], wanted: str | None, where: object) -> str | None:
    """Give the only model that is named, or the one that the user wants."""
    known = sorted(set(filter(None, names)))
    if wanted and known:
        return wanted if wanted in known else choose("model", wanted, known)
    if len(known) > 1:
        raise SteelyardError(
            f"{where} holds the output of several models ({', '.join(known[:20])}). "
            "Name one model's files, or choose one with `rescore --model`."
        )
    return known[0] if known else wanted


def loosely(text: str) -> str:
    """Spell a name or an option so that case, spacing, Unicode's forms and a stop do not count."""
    return fold(normalize("NFKC", text)).rstrip(".")


def natural_order(label: str) -> list[tuple[int, str]]:
    """Make a key by which `p2` sorts before `p10`."""
    return [(len(part) * part.isdigit(), part) for part in re.findall(r"\d+|\D+", label)]


def reconcile(records: Sequence[Record], notes: list[str]) -> None:
    """Give all the records of an id one question, and say how each of them showed it.

    The question is that of the first variant. Where the order of the options cannot be undone,
    equal letters are not equal answers, so the whole task is left out of consistency.
    """
    by_id: dict[tuple[str, str], list[Record]] = defaultdict(list)
    ranks = {variant: rank for rank, variant in enumerate(_variants_in(records))}
    for record in records:
        by_id[record.dataset, record.question.id].append(record)
    lost: dict[tuple[str, str], Record] = {}
    for group in by_id.values():
        group.sort(key=lambda record: ranks[record.task, record.variant])
        for record in _note_orders(group):
            lost.setdefault((record.dataset, record.task), record)
    notes += [
        f"{record.where}: the answer or the options differ between the variants of one question, "
        "and nothing says which option went where. Equal letters need not be equal answers, so "
        f"the {TASKS[task].lower()} task has accuracy and no consistency. To get it, list the "
        "options of each reply as they were shown."
        for (_, task), record in lost.items()
    ]
    shuffled = {dataset for dataset, _ in lost}
    prints = [_fingerprint(group[0], group[0].dataset in shuffled) for group in by_id.values()]
    uses = Counter(prints)
    for group, fingerprint in zip(by_id.values(), prints, strict=True):
        first = group[0].question
        fingerprint = digest([fingerprint, first.id], 12) if uses[fingerprint] > 1 else fingerprint
        aliases = tuple(dict.fromkeys(a for record in group for a in record.question.aliases))
        question = RecordedQuestion(
            **vars(replace(first, aliases=aliases)), fingerprint=fingerprint
        )
        for record in group:
            record.question = question
            if (record.dataset, record.task) in lost:
                record.shown = record.shown._replace(is_comparable=False)


def _note_orders(group: Sequence[Record]) -> list[Record]:
    """Set how each record showed the first one's question, and list those that cannot be undone."""
    usual, doubtful = group[0].question, []
    for record in group:
        asked = record.question
        if (asked.gold, asked.options) == (usual.gold, usual.options):
            continue
        if not usual.options:
            is_listed = fold(asked.gold) in map(fold, (usual.gold, *usual.aliases))
            if not (is_listed or same_math(asked.gold, usual.gold)):
                raise SteelyardError(
                    f"{record.where}: the answer is {quote(asked.gold)}, but the same question has "
                    f"{quote(usual.gold)} at {group[0].where}. Give different questions different "
                    "ids."
                )
        elif (order := shown_order(asked, usual)) is not None:
            record.shown = Shown(asked.options, order)
        else:
            # The list is not the one that was shown if the key has moved and the options have not.
            texts = ("",) * len(asked.options) if asked.options == usual.options else asked.options
            record.shown = Shown(texts, {asked.gold: usual.gold, usual.gold: asked.gold})
            peers = (other.question for other in group if other.task == record.task)
            if not all(_is_in_step(asked, peer) for peer in peers):
                doubtful.append(record)
    return doubtful


def shown_order(asked: Question, usual: Question) -> dict[str, str] | None:
    """Map each letter that was shown to the usual one by the options' texts, if they tell."""
    shown, own = (dict(zip(LETTERS, map(loosely, q.options), strict=False)) for q in (asked, usual))
    if not asked.answer or shown.pop(asked.gold) != own.pop(usual.gold):
        return None
    if sorted(shown.values()) != sorted(own.values()):
        return None
    pairs = zip(sorted(shown, key=shown.__getitem__), sorted(own, key=own.__getitem__), strict=True)
    return {asked.gold: usual.gold, **dict(pairs)}


def _is_in_step(one: Question, other: Question) -> bool:
    """Tell whether options that are reworded or translated seem to have kept their places."""
    pairs = zip(one.options, other.options, strict=False)
    return one.gold == other.gold and not any(a and a != b and a in other.options for a, b in pairs)


def _fingerprint(record: Record, is_shuffled: bool) -> str:
    """Hash a question so that it matches itself in another file, under any order of options."""
    question = record.question
    name = record.identity or question.text or ["id", question.id]
    answer = question.answer or ("" if is_shuffled else question.gold)
    return digest([name, sorted(question.options), answer], 12)


def arrange(records: Sequence[Record], notes: list[str]) -> list[Responses]:
    """Lay the records of each dataset out by question and variant."""
    by_dataset: dict[str, list[Record]] = {name: [] for name in DESIGNS}
    for record in records:
        by_dataset[record.dataset].append(record)
    return [_responses(_without_rare(found, notes)) for found in by_dataset.values() if found]


def _without_rare(records: Sequence[Record], notes: list[str]) -> list[Record]:
    """Leave out the variants that most questions lack, which would weigh as much as the others."""
    n_asked = Counter(task for task, _ in {(r.task, r.question.id) for r in records})
    uses = Counter((record.task, record.variant) for record in records)
    rare = {key: n for key, n in uses.items() if 2 * n < n_asked[key[0]]}
    kept = [record for record in records if (record.task, record.variant) not in rare]
    if len(uses) > len(n_asked) and len(records) == n_asked.total():
        raise SteelyardError(
            f"{records[0].where} and on: there are several variants, but no question has more than "
            "one. Give all the replies to a question the same id, or delete the column of variants."
        )
    if len(uses) > MAX_VARIANTS or len({r.question.id for r in kept}) < max(n_asked.values()):
        raise SteelyardError(
            f"{records[0].where} and on: {max(n_asked.values()):,} questions have {len(uses):,} "
            f"variants between them. There may be up to {MAX_VARIANTS:,}, and the questions should "
            "have the same ones, under the same names."
        )
    notes += [
        f"Left out {count(len(rare), 'variant')} that most questions lack, such as {quote(label)}, "
        f"which only {n:,} of {n_asked[task]:,} have."
        for (task, label), n in list(rare.items())[:1]
    ]
    return kept


def _variants_in(records: Sequence[Record]) -> list[tuple[str, str]]:
    found = {(record.task, record.variant) for record in records}
    return sorted(found, key=lambda key: (list(TASKS).index(key[0]), natural_order(key[1])))


def _responses(records: Sequence[Record]) -> Responses:
    questions = {record.question.id: record.question for record in records}
    columns = {key: column for column, key in enumerate(_variants_in(records))}
    rows: dict[str, list[Record | None]] = {name: [None] * len(columns) for name in questions}
    variants: dict[tuple[str, str], RecordedVariant] = {}
    for record in records:
        row, key = rows[record.question.id], (record.task, record.variant)
        if earlier := row[columns[key]]:
            raise SteelyardError(
                f"{record.where}: question {quote(record.question.id)} has another reply in the "
                f"same variant at {earlier.where}. Delete one, or tell them apart in a column "
                "named variant or sample."
            )
        row[columns[key]] = record
        if key not in variants:
            variants[key] = RecordedVariant(*key, Template("", record.options_format))
        if record.shown != _AS_USUAL:
            variants[key].shown[record.question.id] = record.shown
    grid = list(rows.values())
    return Responses(
        QuestionSet.whole(records[0].dataset, list(questions.values())),
        [variants[key] for key in columns],
        _replies(grid),
        count_failures(record.outcome for record in records),
        [[record.outcome if record else None for record in row] for row in grid],
        lambda row, column: record.request if (record := grid[row][column]) else None,
    )


def _replies(grid: Sequence[Sequence[Record | None]]) -> list[list[ReplyText | None]]:
    """Give the texts to grade. If some are known to be cut off, the others are taken as whole."""
    responses = (r.outcome for row in grid for r in row if r and isinstance(r.outcome, Response))
    is_known = any(one.finish or thinking.ends_in_thinking(one.text) for one in responses)

    def reply(record: Record | None) -> ReplyText | None:
        if record is None or not isinstance(response := record.outcome, Response):
            return None
        is_unsure = not response.finish and thinking.ends_in_thinking(response.text)
        is_cut_off = response.is_cut_off or is_unsure
        return ReplyText(response.marked, is_cut_off if is_known else None)

    return [[(record and record.reply) or reply(record) for record in row] for row in grid]
