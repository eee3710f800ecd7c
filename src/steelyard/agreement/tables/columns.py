"""Decide which columns of a table hold scores, and which rows are models."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import median

from steelyard.agreement.tables import headings
from steelyard.agreement.tables.header import TextTable
from steelyard.agreement.tables.table import listing
from steelyard.agreement.tables.values import is_number, is_text
from steelyard.core.errors import SteelyardError, quote

MOST_NAMELESS = 0.1
_OUTCOMES = {
    **dict.fromkeys(
        ("true", "yes", "y", "correct", "right", "pass", "passed", "✓", "✔", "✅"), "1"
    ),
    **dict.fromkeys(("false", "no", "n", "incorrect", "wrong", "fail", "failed", "✗", "❌"), "0"),
    "": "",
}
_WHY = {
    "numbers": "left out as no benchmarks, by their names",
    "counts": "left out as counts",
    "spreads": "left out as measures of uncertainty",
    "index": "left out as the same numbers for every model",
    "text": "left out as text",
    "empty": "left out as empty",
}


class NoScoresError(SteelyardError):
    """The table is about something else. Another table of the same file may hold the scores."""


def prepare(frame: TextTable, label: int) -> TextTable:
    """Drop the rows that sum up others, and turn outcomes and counts into scores.

    `label` is the column that names the rows, here and in the functions below.
    """
    summing: dict[int, str] = {}
    for place, name in enumerate(frame.names):
        if place == label or headings.word(name) in headings.QUESTION + headings.RUN:
            texts = frame.texts(place)
            found = headings.summaries(texts)
            summing |= {row: text for row, text in enumerate(texts) if text in found}
    if 0 < len(summing) < len(frame.lines):
        frame.say(f"left out as summaries of the other rows: {listing(sorted(summing.values()))}")
        frame = frame.keep([row for row in range(len(frame.lines)) if row not in summing])
    return _with_rate(with_outcomes(frame, label), label)


def with_outcomes(frame: TextTable, label: int, *, by_name: bool = True) -> TextTable:
    """Rewrite `True` or `pass` as 1, and their opposites as 0, where a row is one question."""
    if by_name and not _repeats(frame, label):
        return frame
    columns = list(frame.columns)
    for place, name in enumerate(frame.names):
        if place != label and (headings.is_outcome(name) or not by_name):
            numbers = {cell: _OUTCOMES.get(cell.strip().casefold()) for cell in set(columns[place])}
            if None not in numbers.values():
                columns[place] = [numbers[cell] or "" for cell in columns[place]]
    return replace(frame, columns=columns)


def _with_rate(frame: TextTable, label: int) -> TextTable:
    """Where a table has only counts of right answers and of questions, take their ratio."""
    counts = _counts(frame, [label])
    right = [i for i in counts if _counts_any(frame.names[i], headings.SUCCESSES)]
    asked = [i for i in counts if _counts_any(frame.names[i], headings.TOTALS) and i not in right]
    if len(right) != 1 or len(asked) != 1 or _may_score(frame, [label, *counts]):
        return frame
    columns = list(frame.columns)
    with suppress(ValueError, ZeroDivisionError):  # they then stay counts, and are named as such
        pairs = zip(columns[right[0]], columns[asked[0]], strict=True)
        columns[right[0]] = [f"{100 * float(k) / float(n):.10f}%" if k else "" for k, n in pairs]
        frame.say(f"{quote(frame.names[right[0]])} is a share of {quote(frame.names[asked[0]])}")
    return replace(frame, columns=columns)


def _counts_any(name: str, words: tuple[str, ...]) -> bool:
    return headings.terms(name)[-1:] in [(word,) for word in words]


def _counts(frame: TextTable, taken: Collection[int]) -> list[int]:
    return [
        place
        for place, name in enumerate(frame.names)
        if place not in taken
        and headings.is_count(name, frame.columns[place], frame.names)
        and frame.kind(place) == "numbers"
    ]


def _may_score(frame: TextTable, taken: Collection[int]) -> bool:
    return any(
        place not in taken
        and not headings.is_nameless(name)
        and frame.kind(place) == "numbers"
        and not headings.describes_models(name, frame.columns[place])
        and not headings.is_spread(name)
        for place, name in enumerate(frame.names)
    )


def _repeats(frame: TextTable, label: int) -> bool:
    """Tell whether a model has two rows or more, as a rule."""
    return 2 * len(set(frame.columns[label])) <= len(frame.lines)


def has_questions(frame: TextTable, label: int) -> bool:
    """Tell whether a row is one model's answer to one question."""
    return _repeats(frame, label) and any(
        (headings.word(name) in headings.QUESTION and len(set(cells)) > 4)
        or (headings.is_outcome(name) and len(cells) > 20 and headings.are_binary(cells))
        for name, cells in zip(frame.names, frame.columns, strict=True)
    )


def score_columns(
    frame: TextTable, taken: Sequence[int], wanted: Collection[str] = (), *, of_models: bool = False
) -> dict[int, int | None]:
    """Map each column of scores to its column of standard errors, or to None.

    `taken` are the columns that have another use, the rows' names first. `wanted` names columns
    that hold scores whatever they are called. With `of_models`, the headings name models.
    """
    forced = {name.casefold() for name in wanted}
    left_out = _left_out(frame, taken, of_models)
    scores: dict[int, int | None] = {}
    others: dict[str, list[str]] = defaultdict(list)
    for place, name in enumerate(frame.names):
        if place in taken:
            continue
        kind = frame.kind(place)
        if headings.is_nameless(name):
            _pass_over_nameless(frame, place, kind, min(taken))
        elif name.casefold() in forced:
            scores[place] = None
        elif (owner := _owner_of_errors(frame, place, scores)) is not None and kind != "text":
            scores[owner] = place
            others["read as standard errors"].append(name)
        elif kind != "numbers" or place in left_out:
            others[_WHY[left_out[place] if kind == "numbers" else kind]].append(name)
        elif _is_margin(frame, place, scores):
            others[_WHY["spreads"]].append(name)
        else:
            scores[place] = None
    if not scores:
        raise _no_scores(frame, others)
    for why, names in others.items():
        frame.say(f"{why}: {listing(names, 50)}")
    return scores


def _left_out(frame: TextTable, taken: Sequence[int], of_models: bool) -> dict[int, str]:
    """Map each column whose numbers would be no scores to its reason, a key of `_WHY`."""
    rest = {place: name for place, name in enumerate(frame.names) if place not in taken}
    beside = [] if of_models else list(rest.values())[:200]
    per_question = has_questions(frame, taken[0])
    found = {}
    for place, name in rest.items():
        if headings.describes_models(name, frame.columns[place], beside) or (
            per_question and headings.word(name) in headings.OF_QUESTION
        ):
            found[place] = "numbers"
        elif headings.is_spread(name):
            found[place] = "spreads"
        elif not of_models and _numbers_rows(frame, place, taken[0]):
            found[place] = "index"
    counts = [place for place in _counts(frame, taken) if place not in found]
    if len(counts) == 1:
        # `Total` beside its parts is their sum, and `Solved` on its own is the score.
        name, cells = frame.names[counts[0]], frame.columns[counts[0]]
        is_alone = not _may_score(frame, [*taken, *found, *counts])
        is_sum = headings.word(name) == "total" and len(set(cells)) > len(cells) / 2
        if is_sum or (is_alone and not _counts_any(name, (*headings.TOTALS, "votes"))):
            return found
    return found | dict.fromkeys(counts, "counts")


def _numbers_rows(frame: TextTable, place: int, label: int) -> bool:
    """Tell whether a column gives every model the same whole numbers, as an index does."""
    cells = frame.columns[place]
    if not all(cell.strip().isdigit() for cell in cells[:200]) or not _repeats(frame, label):
        return False
    by_model = defaultdict(list)
    for model, cell in zip(frame.columns[label], cells, strict=True):
        by_model[model].append(cell)
    first, *rest = map(sorted, by_model.values())
    return len(rest) > 1 and len(set(first)) > 1 and all(other == first for other in rest)


def _is_margin(frame: TextTable, place: int, scores: Collection[int]) -> bool:
    """Tell whether `MMLU error`, after `MMLU`, is small enough to be a margin and no error rate."""
    stem = re.fullmatch(r"(.*?)[\W_]*err(?:or)?\W*", frame.names[place], re.IGNORECASE)
    before = max(scores, default=None)
    if not stem or before is None or stem[1] not in ("", frame.names[before]):
        return False
    with suppress(ValueError):
        margin, score = (
            median(abs(float(cell.strip("% "))) for cell in frame.columns[i][:200] if cell.strip())
            for i in (place, before)
        )
        return margin < score / 10
    return False


def _pass_over_nameless(frame: TextTable, place: int, kind: str, first_label: int) -> None:
    is_index = all(not cell.strip() or cell.strip().isdigit() for cell in frame.columns[place])
    if kind == "numbers" and not (place < first_label or (is_index and frame.names[place])):
        raise SteelyardError(
            f"{frame.sheet.where}: column {place + 1} holds numbers and has no name. "
            "Name it or remove it."
        )
    if kind != "empty":
        frame.say(f"column {place + 1} has no name, and was left out{' as an index' * is_index}")


def _owner_of_errors(frame: TextTable, place: int, scores: dict[int, int | None]) -> int | None:
    rest = headings.error_of(frame.names[place])
    if rest is None or not scores:
        return None
    free = [column for column, errors in scores.items() if errors is None]
    if not rest:
        # SE and SD may be benchmarks in their own right among many others.
        return free[-1] if free and (len(scores) == 1 or _is_spread(frame, place)) else None
    stem = headings.word(rest)
    forms = {stem + suffix for suffix in ("", "none", "mean", "score", "acc", "avg")}
    forms |= {"mean" + stem, "avg" + stem}
    owner = next((i for i in reversed(free) if headings.word(frame.names[i]) in forms), None)
    if owner is None and place - 1 in free and headings.is_spread(frame.names[place]):
        # `adj_stderr` after `adjusted_rate`, or `lc_stderr` after `length_controlled_rate`
        words = headings.terms(frame.names[place - 1])
        spellings = ("".join(words), "".join(word[0] for word in words))
        return place - 1 if any(text.startswith(stem) for text in spellings) else None
    return owner


def _is_spread(frame: TextTable, place: int) -> bool:
    name = frame.names[place]
    return headings.word(name) not in ("se", "sd", "sem") or frame.names.count(name) > 1


def _no_scores(frame: TextTable, others: dict[str, list[str]]) -> SteelyardError:
    texts = [name for name in others.get(_WHY["text"], []) if not headings.describes_models(name)]
    numeric = [name for why in ("numbers", "counts") for name in others.get(_WHY[why], ())]
    if texts and _WHY["counts"] not in others:
        cells = frame.columns[frame.names.index(texts[-1])]
        row = next(row for row, cell in enumerate(cells) if is_text(cell))
        return NoScoresError(
            f"{frame.place(row)}, column {quote(texts[-1])}: {quote(cells[row])} is not a number, "
            "and no other column holds scores."
        )
    hint = (
        f" If {listing(numeric)} does, name it with `steelyard agreement clean --column`."
        if numeric
        else ""
    )
    return NoScoresError(f"{frame.sheet.where} has no column that holds scores.{hint}")


def model_rows(frame: TextTable, names: Sequence[str], scores: Collection[int]) -> list[int]:
    """List the rows that are models, leaving out sections' headings and the odd nameless row."""
    written = [
        any(map(str.strip, cells))
        for cells in zip(*(frame.columns[i] for i in scores), strict=True)
    ]
    rows = [row for row, name in enumerate(names) if name and written[row]]
    if len(rows) == len(names):
        return rows
    nameless = [
        row
        for row, name in enumerate(names)
        if not name and any(is_number(frame.columns[i][row]) for i in scores)
    ]
    if len(nameless) > max(1, MOST_NAMELESS * len(names)):
        raise SteelyardError(
            f"{frame.place(nameless[0])} has a score and no name, as {len(nameless) - 1:,} more "
            "rows do. Where cells are merged, write the name in every row."
        )
    kept = {names[row] for row in rows}
    if nameless:
        lines = ", ".join(str(frame.lines[row]) for row in nameless[:50])
        frame.say(f"left out for want of a name: {frame.sheet.unit} {lines}")
    if bare := [name for name in names if name and name not in kept]:
        frame.say(f"left out for having no scores: {listing(bare, 50)}")
    if not rows:
        raise SteelyardError(f"{frame.sheet.where} has no row with both a name and a score.")
    return rows


def distinct_names(frame: TextTable, label: int, words: tuple[str, ...]) -> list[str]:
    """Give the rows' names. One that stands for several sizes or settings gets each in brackets.

    `words` are the headings of the columns that may hold such sizes or settings.
    """
    names = frame.texts(label)
    for place, heading in enumerate(frame.names):
        if place == label or headings.first_of([heading], words) is None:
            continue
        if headings.word(heading) == "precision" and frame.kind(place) == "numbers":
            continue
        details = frame.texts(place)
        seen = defaultdict(set)
        for name, detail in set(zip(names, details, strict=True)):
            if name and detail:
                seen[name].add(detail)
        if several := {name for name, values in seen.items() if len(values) > 1}:
            names = [
                f"{n} ({d})" if d and n in several else n
                for n, d in zip(names, details, strict=True)
            ]
            frame.say(
                f"the column {quote(heading)} tells apart the rows of {listing(sorted(several))}"
            )
    return names
