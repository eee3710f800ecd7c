"""Decide which columns of a table hold scores, and which rows are models."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import median

from steelyard.agreement import cures
from steelyard.agreement.tables import headings
from steelyard.agreement.tables.header import TextTable
from steelyard.agreement.tables.table import listing
from steelyard.agreement.tables.values import AmbiguousTableError, is_number, is_text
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


class NoScoresError(AmbiguousTableError):
    """The table is about something else. Another table of the same file may hold the scores."""


def prepare(table: TextTable, label: int) -> TextTable:
    """Drop the rows that sum up others, and turn outcomes and counts into scores.

    `label` is the column that names the rows, here and in the functions below.
    """
    summing: dict[int, str] = {}
    for place, name in enumerate(table.names):
        if place == label or headings.word(name) in headings.QUESTION + headings.RUN:
            texts = table.texts(place)
            found = headings.summaries(texts)
            summing |= {row: text for row, text in enumerate(texts) if text in found}
    if 0 < len(summing) < len(table.lines):
        table.say(f"left out as summaries of the other rows: {listing(sorted(summing.values()))}")
        table = table.keep([row for row in range(len(table.lines)) if row not in summing])
    return _with_rate(with_outcomes(table, label), label)


def with_outcomes(table: TextTable, label: int, *, by_name: bool = True) -> TextTable:
    """Rewrite `True` or `pass` as 1, and their opposites as 0, where a row is one question."""
    if by_name and not _repeats(table, label):
        return table
    columns = list(table.columns)
    for place, name in enumerate(table.names):
        if place != label and (headings.is_outcome(name) or not by_name):
            numbers = {cell: _OUTCOMES.get(cell.strip().casefold()) for cell in set(columns[place])}
            if None not in numbers.values():
                columns[place] = [numbers[cell] or "" for cell in columns[place]]
    return replace(table, columns=columns)


def _with_rate(table: TextTable, label: int) -> TextTable:
    """Where a table has only counts of right answers and of questions, take their ratio."""
    counts = _counts(table, [label])
    right = [i for i in counts if _counts_any(table.names[i], headings.SUCCESSES)]
    asked = [i for i in counts if _counts_any(table.names[i], headings.TOTALS) and i not in right]
    if len(right) != 1 or len(asked) != 1 or _may_score(table, [label, *counts]):
        return table
    columns = list(table.columns)
    with suppress(ValueError, ZeroDivisionError):  # they then stay counts, and are named as such
        pairs = zip(columns[right[0]], columns[asked[0]], strict=True)
        columns[right[0]] = [f"{100 * float(k) / float(n):.10f}%" if k else "" for k, n in pairs]
        table.say(f"{quote(table.names[right[0]])} is a share of {quote(table.names[asked[0]])}")
    return replace(table, columns=columns)


def _counts_any(name: str, words: tuple[str, ...]) -> bool:
    return headings.terms(name)[-1:] in [(word,) for word in words]


def _counts(table: TextTable, taken: Collection[int]) -> list[int]:
    return [
        place
        for place, name in enumerate(table.names)
        if place not in taken
        and headings.is_count(name, table.columns[place], table.names)
        and table.kind(place) == "numbers"
    ]


def _may_score(table: TextTable, taken: Collection[int]) -> bool:
    return any(
        place not in taken
        and not headings.is_nameless(name)
        and table.kind(place) == "numbers"
        and not headings.describes_models(name, table.columns[place])
        and not headings.is_spread(name)
        for place, name in enumerate(table.names)
    )


def _repeats(table: TextTable, label: int) -> bool:
    """Tell whether a model has two rows or more, as a rule."""
    return 2 * len(set(table.columns[label])) <= len(table.lines)


def has_questions(table: TextTable, label: int) -> bool:
    """Tell whether a row is one model's answer to one question."""
    return _repeats(table, label) and any(
        (headings.word(name) in headings.QUESTION and len(set(cells)) > 4)
        or (headings.is_outcome(name) and len(cells) > 20 and headings.are_binary(cells))
        for name, cells in zip(table.names, table.columns, strict=True)
    )


def score_columns(
    table: TextTable, taken: Sequence[int], wanted: Collection[str] = (), *, of_models: bool = False
) -> dict[int, int | None]:
    """Map each column of scores to its column of standard errors, or to None.

    `taken` are the columns that have another use, the rows' names first. `wanted` names columns
    that hold scores whatever they are called. With `of_models`, the headings name models.
    """
    forced = {name.casefold() for name in wanted}
    left_out = _left_out(table, taken, of_models)
    scores: dict[int, int | None] = {}
    others: dict[str, list[str]] = defaultdict(list)
    for place, name in enumerate(table.names):
        if place in taken:
            continue
        kind = table.kind(place)
        if headings.is_nameless(name):
            _pass_over_nameless(table, place, kind, min(taken))
        elif name.casefold() in forced:
            scores[place] = None
        elif (owner := _owner_of_errors(table, place, scores)) is not None and kind != "text":
            scores[owner] = place
            others["read as standard errors"].append(name)
        elif kind != "numbers" or place in left_out:
            others[_WHY[left_out[place] if kind == "numbers" else kind]].append(name)
        elif _is_margin(table, place, scores):
            others[_WHY["spreads"]].append(name)
        else:
            scores[place] = None
    if not scores:
        raise _no_scores(table, others)
    for why, names in others.items():
        table.say(f"{why}: {listing(names, 50)}")
    return scores


def _left_out(table: TextTable, taken: Sequence[int], of_models: bool) -> dict[int, str]:
    """Map each column whose numbers would be no scores to its reason, a key of `_WHY`."""
    rest = {place: name for place, name in enumerate(table.names) if place not in taken}
    beside = [] if of_models else list(rest.values())[:200]
    per_question = has_questions(table, taken[0])
    found = {}
    for place, name in rest.items():
        if headings.describes_models(name, table.columns[place], beside) or (
            per_question and headings.word(name) in headings.OF_QUESTION
        ):
            found[place] = "numbers"
        elif headings.is_spread(name):
            found[place] = "spreads"
        elif not of_models and _numbers_rows(table, place, taken[0]):
            found[place] = "index"
    counts = [place for place in _counts(table, taken) if place not in found]
    if len(counts) == 1:
        # `Total` beside its parts is their sum, and `Solved` on its own is the score.
        name, cells = table.names[counts[0]], table.columns[counts[0]]
        is_alone = not _may_score(table, [*taken, *found, *counts])
        is_sum = headings.word(name) == "total" and len(set(cells)) > len(cells) / 2
        if is_sum or (is_alone and not _counts_any(name, (*headings.TOTALS, "votes"))):
            return found
    return found | dict.fromkeys(counts, "counts")


def _numbers_rows(table: TextTable, place: int, label: int) -> bool:
    """Tell whether a column gives every model the same whole numbers, as an index does."""
    cells = table.columns[place]
    if not all(cell.strip().isdigit() for cell in cells[:200]) or not _repeats(table, label):
        return False
    by_model = defaultdict(list)
    for model, cell in zip(table.columns[label], cells, strict=True):
        by_model[model].append(cell)
    first, *rest = map(sorted, by_model.values())
    return len(rest) > 1 and len(set(first)) > 1 and all(other == first for other in rest)


def _is_margin(table: TextTable, place: int, scores: Collection[int]) -> bool:
    """Tell whether `MMLU error`, after `MMLU`, is small enough to be a margin and no error rate."""
    stem = re.fullmatch(r"(.*?)[\W_]*err(?:or)?\W*", table.names[place], re.IGNORECASE)
    before = max(scores, default=None)
    if not stem or before is None or stem[1] not in ("", table.names[before]):
        return False
    with suppress(ValueError):
        margin, score = (
            median(abs(float(cell.strip("% "))) for cell in table.columns[i][:200] if cell.strip())
            for i in (place, before)
        )
        return margin < score / 10
    return False


def _pass_over_nameless(table: TextTable, place: int, kind: str, first_label: int) -> None:
    is_index = all(not cell.strip() or cell.strip().isdigit() for cell in table.columns[place])
    if kind == "numbers" and not (place < first_label or (is_index and table.names[place])):
        raise SteelyardError(
            f"{table.sheet.where}: column {place + 1} holds numbers and has no name. "
            "Name it or remove it."
        )
    if kind != "empty":
        table.say(f"column {place + 1} has no name, and was left out{' as an index' * is_index}")


def _owner_of_errors(table: TextTable, place: int, scores: dict[int, int | None]) -> int | None:
    rest = headings.error_of(table.names[place])
    if rest is None or not scores:
        return None
    free = [column for column, errors in scores.items() if errors is None]
    if not rest:
        # SE and SD may be benchmarks in their own right among many others.
        return free[-1] if free and (len(scores) == 1 or _is_spread(table, place)) else None
    stem = headings.word(rest)
    forms = {stem + suffix for suffix in ("", "none", "mean", "score", "acc", "avg")}
    forms |= {"mean" + stem, "avg" + stem}
    owner = next((i for i in reversed(free) if headings.word(table.names[i]) in forms), None)
    if owner is None and place - 1 in free and headings.is_spread(table.names[place]):
        # `adj_stderr` after `adjusted_rate`, or `lc_stderr` after `length_controlled_rate`
        words = headings.terms(table.names[place - 1])
        spellings = ("".join(words), "".join(word[0] for word in words))
        return place - 1 if any(text.startswith(stem) for text in spellings) else None
    return owner


def _is_spread(table: TextTable, place: int) -> bool:
    name = table.names[place]
    return headings.word(name) not in ("se", "sd", "sem") or table.names.count(name) > 1


def _no_scores(table: TextTable, others: dict[str, list[str]]) -> SteelyardError:
    texts = [name for name in others.get(_WHY["text"], []) if not headings.describes_models(name)]
    numeric = [name for why in ("numbers", "counts") for name in others.get(_WHY[why], ())]
    if texts and _WHY["counts"] not in others:
        cells = table.columns[table.names.index(texts[-1])]
        row = next(row for row, cell in enumerate(cells) if is_text(cell))
        return NoScoresError(
            f"{table.place(row)}, column {quote(texts[-1])}: {quote(cells[row])} is not a number, "
            "and no other column holds scores."
        )
    message = f"{table.sheet.where} has no column that holds scores."
    if not numeric:
        return NoScoresError(message)
    hint = f"If {listing(numeric)} does, {cures.COLUMN}"
    return NoScoresError(f"{message} {hint}", "column", numeric)


def model_rows(table: TextTable, names: Sequence[str], scores: Collection[int]) -> list[int]:
    """List the rows that are models, leaving out sections' headings and the odd nameless row."""
    written = [
        any(map(str.strip, cells))
        for cells in zip(*(table.columns[i] for i in scores), strict=True)
    ]
    rows = [row for row, name in enumerate(names) if name and written[row]]
    if len(rows) == len(names):
        return rows
    nameless = [
        row
        for row, name in enumerate(names)
        if not name and any(is_number(table.columns[i][row]) for i in scores)
    ]
    if len(nameless) > max(1, MOST_NAMELESS * len(names)):
        raise SteelyardError(
            f"{table.place(nameless[0])} has a score and no name, as {len(nameless) - 1:,} more "
            "rows do. Where cells are merged, write the name in every row."
        )
    kept = {names[row] for row in rows}
    if nameless:
        lines = ", ".join(str(table.lines[row]) for row in nameless[:50])
        table.say(f"left out for want of a name: {table.sheet.unit} {lines}")
    if bare := [name for name in names if name and name not in kept]:
        table.say(f"left out for having no scores: {listing(bare, 50)}")
    if not rows:
        raise SteelyardError(f"{table.sheet.where} has no row with both a name and a score.")
    return rows


def distinct_names(table: TextTable, label: int, words: tuple[str, ...]) -> list[str]:
    """Give the rows' names. One that stands for several sizes or settings gets each in brackets.

    `words` are the headings of the columns that may hold such sizes or settings.
    """
    names = table.texts(label)
    for place, heading in enumerate(table.names):
        if place == label or headings.first_of([heading], words) is None:
            continue
        if headings.word(heading) == "precision" and table.kind(place) == "numbers":
            continue
        details = table.texts(place)
        seen = defaultdict(set)
        for name, detail in set(zip(names, details, strict=True)):
            if name and detail:
                seen[name].add(detail)
        if several := {name for name, values in seen.items() if len(values) > 1}:
            names = [
                f"{n} ({d})" if d and n in several else n
                for n, d in zip(names, details, strict=True)
            ]
            table.say(
                f"the column {quote(heading)} tells apart the rows of {listing(sorted(several))}"
            )
    return names
