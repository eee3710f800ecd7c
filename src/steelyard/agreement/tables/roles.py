"""Which columns hold scores, and which rows are models."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from steelyard.agreement.tables import headings
from steelyard.agreement.tables.cells import is_number, is_text
from steelyard.agreement.tables.frame import Frame
from steelyard.agreement.tables.table import listing
from steelyard.core.errors import SteelyardError, quote

MOST_NAMELESS = 0.1


def score_columns(
    frame: Frame, taken: Collection[int], wanted: Collection[str] = ()
) -> dict[int, int | None]:
    """Each column of scores, with its column of standard errors if it has one.

    `wanted` names columns that hold scores whatever they are called.
    """
    forced = {name.casefold() for name in wanted}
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
        elif kind == "numbers" and not headings.describes_models(name, frame.columns[place]):
            scores[place] = None
        else:
            others[_WHY[kind]].append(name)
    if not scores:
        raise _no_scores(frame, others)
    for why, names in others.items():
        frame.say(f"{why}: {listing(names, 50)}")
    return scores


_WHY = {
    "numbers": "left out as no benchmarks, by their names",
    "text": "left out as text",
    "empty": "left out as empty",
}


def _pass_over_nameless(frame: Frame, place: int, kind: str, first_label: int) -> None:
    is_index = all(not cell.strip() or cell.strip().isdigit() for cell in frame.columns[place])
    if kind == "numbers" and not (place < first_label or (is_index and frame.names[place])):
        raise SteelyardError(
            f"{frame.sheet.where}: column {place + 1} holds numbers and has no name. "
            "Name it or remove it."
        )
    if kind != "empty":
        frame.say(f"column {place + 1} has no name, and was left out{' as an index' * is_index}")


def _owner_of_errors(frame: Frame, place: int, scores: dict[int, int | None]) -> int | None:
    rest = headings.error_of(frame.names[place])
    if rest is None or not scores:
        return None
    free = [column for column, errors in scores.items() if errors is None]
    if not rest:
        # SE and SD may be benchmarks in their own right among many others.
        return free[-1] if free and (len(scores) == 1 or _is_spread(frame, place)) else None
    stem = headings.word(rest)
    forms = {stem + suffix for suffix in ("", "none", "mean", "score", "acc", "avg")}
    return next((i for i in reversed(free) if headings.word(frame.names[i]) in forms), None)


def _is_spread(frame: Frame, place: int) -> bool:
    name = frame.names[place]
    return headings.word(name) not in ("se", "sd", "sem") or frame.names.count(name) > 1


def _no_scores(frame: Frame, others: dict[str, list[str]]) -> SteelyardError:
    texts = [name for name in others.get(_WHY["text"], []) if not headings.describes_models(name)]
    if texts:
        cells = frame.columns[frame.names.index(texts[-1])]
        row = next(row for row, cell in enumerate(cells) if is_text(cell))
        return SteelyardError(
            f"{frame.place(row)}, column {quote(texts[-1])}: {quote(cells[row])} is not a number, "
            "and no other column holds scores."
        )
    numeric = others.get(_WHY["numbers"])
    hint = (
        f" If {listing(numeric)} does, name it with `steelyard agreement clean --column`."
        if numeric
        else ""
    )
    return SteelyardError(f"{frame.sheet.where} has no column that holds scores.{hint}")


def model_rows(frame: Frame, names: Sequence[str], scores: Collection[int]) -> list[int]:
    """Without headings of sections, summaries, and the odd row that names nothing."""
    summaries = headings.summaries(names)
    written = [
        any(map(str.strip, cells))
        for cells in zip(*(frame.columns[i] for i in scores), strict=True)
    ]
    rows = [
        row for row, name in enumerate(names) if name and written[row] and name not in summaries
    ]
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
    if summaries:
        frame.say(f"left out as summaries of the other rows: {listing(sorted(summaries))}")
    if bare := [name for name in names if name and name not in kept and name not in summaries]:
        frame.say(f"left out for having no scores: {listing(bare, 50)}")
    if not rows:
        raise SteelyardError(f"{frame.sheet.where} has no row with both a name and a score.")
    return rows


def told_apart(frame: Frame, label: int, words: tuple[str, ...]) -> list[str]:
    """A column's names. One that stands for several sizes or settings gets each in brackets."""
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
