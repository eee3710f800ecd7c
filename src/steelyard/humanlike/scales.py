"""Tell which closed questions are rating scales, and the order of their points.

None of the built-in experiments is one. A user's question is one if its table says so, or else if
its answers show it.
"""

import re
from collections.abc import Collection, Mapping, Sequence

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.rows import vocabulary
from steelyard.humanlike.coding.inputs import OTHER, words

SCALE_COLUMN = "Rating scale"
MAX_POINTS = 101

Scale = tuple[str, ...]
"""The codes of a scale's points, from one end to the other. Answers with no order have none."""

_ADVICE = (
    f"In a column {SCALE_COLUMN!r}, list the points in order, as in 1 to 5 or Low|Medium|High, "
    "or write no"
)
_YES, _NO = vocabulary("yes y true"), vocabulary("no n false none")
_RANGE = re.compile(r"([+-]?\d{1,9}) ?(?:-|\u2013|\.\.|to) ?([+-]?\d{1,9})")
_LEADING_NUMBER = re.compile(r"[+-]?\d+(?:\.\d+)?(?![\w.,]?\d)(?!\w)")
_NO_RATING = re.compile(
    r"(?:i )?(?:don't|dont|do not) know|(?:can't|cannot) (?:say|tell)|n ?a|not applicable|"
    r"no (?:opinion|answer)|not sure|unsure|prefer not to \w+|refused"
)
_NEGATIONS = ("un", "dis", "im", "in", "il", "ir")
# Only a word of judgement has degrees: "side" and "inside" are no ends of a scale.
_JUDGEMENT = re.compile(
    r"\w{3,}(?:ble|al|ly|ied|[ae]nt|ate|ful|ive|iar|ous|ing)|"
    r"agree|approve|like|sure|certain|correct|true|clear|fair|happy|polite|safe|interested"
)
_POLES = (
    *(("never", "always"), ("poor", "excellent"), ("poor", "good"), ("bad", "good")),
    *(("low", "high"), ("negative", "positive"), ("not", "extremely"), ("not", "very")),
)


def scale_of(answers: Mapping[str, str], stated: str) -> Scale:
    """Find the scale of a question with these `answers`, as text -> code in the order listed.

    `stated` is its entry in `SCALE_COLUMN`. Without one, three or more numbers are a scale, and so
    are words that run from one opposite to the other. A "Don't know" stands beside the scale.
    """
    if stated.casefold() in _NO:
        return ()
    if stated and stated.casefold() not in _YES:
        known = {text.casefold(): code for text, code in answers.items()}
        known |= {code.casefold(): code for code in answers.values()}
        points = _listed(stated)
        if absent := [point for point in points if known.get(point.casefold(), OTHER) == OTHER]:
            raise SteelyardError(
                f"Its {SCALE_COLUMN!r} has the point {quote(absent[0])}, which is not an option"
            )
        return tuple(dict.fromkeys(known[point.casefold()] for point in points))
    rated = [(text, code) for text, code in answers.items() if code != OTHER]
    for end in (0, -1):  # in the middle, "Not sure" is a point
        while rated and _NO_RATING.fullmatch(" ".join(words(_plain(rated[end][0])))):
            del rated[end]
    codes = tuple(dict.fromkeys(code for _, code in rated))
    numbers = {_number(code): code for code in codes}
    if len(codes) < 3:
        return codes if stated and len(codes) == 2 else ()
    if None not in numbers and len(numbers) == len(codes):
        return tuple(sorted(codes, key=lambda code: _number(code) or 0))
    if stated or _are_opposites(rated[0][0], rated[-1][0]):
        return codes
    if len(numbers.keys() - {None}) >= 3:
        raise SteelyardError(f"Its answers mix numbers and words, and may be ratings. {_ADVICE}")
    return ()


def scale_of_codes(used: Collection[str], stated: str) -> Scale:
    """Read the `stated` scale of a question whose options are not known, only the codes `used`."""
    if stated.casefold() in _NO:
        return ()
    spelled = {code.casefold(): code for code in used}
    points = tuple(spelled.get(point.casefold(), point) for point in _listed(stated))
    if beyond := sorted(code for code in used if code not in points and _number(code) is not None):
        raise SteelyardError(f"Its code {quote(beyond[0])} is not on the scale {quote(stated)}")
    return points


def scale_in_use(used: Collection[str]) -> Scale:
    """Find the scale from the codes that people `used` in an experiment, if nothing states it.

    A scale begins at 0 or 1, or is centred on 0. Other numbers do not show how long it is.
    """
    rated = [code for code in used if not _NO_RATING.fullmatch(" ".join(words(_plain(code))))]
    if not rated or not all(re.fullmatch(r"[+-]?\d{1,9}(?:\.\d+)?", code) for code in rated):
        return ()
    low, high = min(map(float, rated)), max(map(float, rated))
    if len(rated) < 3 and high <= 2:  # as yes and no are often coded
        return ()
    points = tuple(map(str, range(int(low), int(high) + 1)[:MAX_POINTS]))
    if low not in (0, 1, -high) or not set(points) >= set(rated):
        raise SteelyardError(
            f"People's codes are numbers from {low:g} to {high:g}, so they may be ratings, on a "
            f"scale whose ends are not known. {_ADVICE}"
        )
    return points


def scale_text(scale: Sequence[str]) -> str:
    """Write a scale as an entry of `SCALE_COLUMN`."""
    return "|".join(scale) or "no"


def _listed(stated: str) -> list[str]:
    if ends := _RANGE.fullmatch(_plain(stated)):
        low, high = sorted(map(int, ends.groups()))
        points = list(map(str, range(low, high + 1)[: MAX_POINTS + 1]))
    else:
        points = list(filter(None, map(str.strip, stated.split("|"))))
    if not 2 <= len(points) == len(set(map(str.casefold, points))) <= MAX_POINTS:
        raise SteelyardError(
            f"{quote(stated)} does not give 2 to {MAX_POINTS} different points. {_ADVICE}"
        )
    return points


def _plain(text: str) -> str:
    return text.replace("\u2212", "-").replace("\u2019", "'")


def _number(code: str) -> float | None:
    """Read the number that a code begins with, as in "1 (never)"."""
    found = _LEADING_NUMBER.match(_plain(code))
    return float(found[0]) if found else None


def _are_opposites(first: str, last: str) -> bool:
    ends = set(words(first)), set(words(last))
    return any(
        any(
            p + word in low for word in filter(_JUDGEMENT.fullmatch, high - low) for p in _NEGATIONS
        )
        or any(one in low and other in high for one, other in _POLES)
        for low, high in (ends, ends[::-1])
    )
