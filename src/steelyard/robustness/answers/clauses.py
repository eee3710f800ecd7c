"""Splitting a free-text reply into clauses, and finding what each offers as an answer.

The question shows which words of a reply only repeat it. What is left over is offered, and its
place in the clause shows how firmly. The key serves only to keep its own words together.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from steelyard.robustness.answers import vocabulary as known
from steelyard.robustness.answers.wording import (
    LONGEST,
    Word,
    is_english,
    split_words,
    stem,
    typed,
)

BOX = "\u2610"
"""Stands in a text where a box or an answer tag began."""
GIVEN, LOOSE, TIED, APART = range(4)
"""How a phrase stands in its clause: "it is Oslo", "in Oslo", "a suburb of Oslo", "near Oslo"."""

_ENDS, _PAUSES = frozenset(".!?\n"), frozenset(",;()\u2014-")
_MARKS = _ENDS | _PAUSES | {":", "=", "/", BOX}
_OPENERS = known.ASIDES | known.CONTRASTS | {"and", "or", "so", "instead", "rather"}
_BEFORE_AN_ANSWER = known.COPULAS | known.NAMING | {BOX}


@dataclass(frozen=True)
class Asked:
    """What a question and its keys show about how to read the replies."""

    text: str
    keys: tuple[str, ...]
    spellings: tuple[tuple[str, ...], ...]
    """The words of each key."""
    echoes: frozenset[str]
    """The stems of the question's words, apart from the candidates that it names."""
    asking: frozenset[str]
    """The stems of the words in the sentence that asks."""
    pairs: frozenset[tuple[str, str]]
    """Each word of that sentence that follows a preposition, with that preposition."""
    translate: bool


@lru_cache(maxsize=1 << 10)
def asked(question: str, keys: tuple[str, ...], translate: bool) -> Asked:
    """Study a question once, for all of its replies."""
    text = typed(question[-LONGEST:])
    words = split_words(text, translate=translate)
    spellings = [_spelling(key, translate) for key in keys]
    spellings += [key[1:] for key in spellings if key[1:] and key[0] == "the" != key[1]]
    end = max((at for at, w in enumerate(words) if w.plain == "?"), default=len(words) - 1)
    start = max((at + 1 for at, w in enumerate(words[:end]) if w.plain in _ENDS), default=0)
    last = words[start : end + 1]
    # A passage that holds the key holds its rivals too.
    has_key = any(_mentions(words, spellings))
    offered = _candidates(last) if has_key else set()

    def stems(of: Sequence[Word]) -> frozenset[str]:
        said = (w.plain for w in of if w.plain[0].isalnum() and w.plain not in known.SMALL)
        return frozenset(stem(plain) for plain in said if plain not in offered)

    pairs = frozenset(
        (one.plain, other.plain)
        for one, other in zip(last, last[1:], strict=False)
        if one.plain in known.OBLIQUE | known.PLACING and other.plain not in offered
    )
    echoes = stems(last if has_key else words)
    return Asked(text, keys, tuple(spellings), echoes, stems(last), pairs, translate)


def _spelling(key: str, translate: bool) -> tuple[str, ...]:
    words = split_words(typed(key[:LONGEST]), translate=translate)
    return tuple(word.plain for word in words[:-1] + [w for w in words[-1:] if w.plain != "."])


def _candidates(question: Sequence[Word]) -> set[str]:
    """Find the words of the candidates that a question names, as in "..., Mars or Venus?"."""
    plains = [word.plain for word in question]
    if ":" in plains:
        return set(plains[plains.index(":") :])
    found: set[str] = set()
    for at in (at for at, plain in enumerate(plains) if plain == "or"):
        for side in (question[at + 1 :], question[:at][::-1]):
            rest = [word for word in side if word.plain not in (*known.ARTICLES, *known.PLACING)]
            # A name may have several words, and a list several names.
            more = (word.text[0].isupper() and word.start or word.plain == "," for word in rest)
            size = next((at for at, goes_on in enumerate(more) if not goes_on), len(rest))
            found.update(word.plain for word in rest[: max(size, 1)])
    return found


def _mentions(words: Sequence[Word], spellings: Sequence[tuple[str, ...]]) -> Iterator[range]:
    plains = [word.plain for word in words]
    firsts = {spelling[0] for spelling in spellings if spelling}
    for at in (at for at, plain in enumerate(plains) if plain in firsts):
        for spelling in spellings:
            if spelling and tuple(plains[at : at + len(spelling)]) == spelling:
                yield range(at, at + len(spelling))


class Offer(NamedTuple):
    """A phrase that could be the answer."""

    words: Sequence[Word]
    standing: int
    is_name: bool


@dataclass
class Clause:
    """The words between two marks or conjunctions."""

    sentence: int
    opener: str
    """The mark before it, or a full stop at the start of a sentence."""
    words: list[Word] = field(default_factory=list)
    closer: str = "."
    offers: list[Offer] = field(default_factory=list)
    joints: list[str] = field(default_factory=list)
    """The words that only hold it together, with `_` for each of the others."""

    @property
    def is_bare(self) -> bool:
        """Whether it is one phrase and no more, as the members of a list are."""
        others = {"_", "and", "or", "maybe", "perhaps", "possibly", "also", BOX, *known.ARTICLES}
        return len(self.offers) == 1 and others.issuperset(self.joints)


def clauses_of(text: str, question: str, keys: tuple[str, ...]) -> tuple[list[Clause], Asked]:
    """Split a reply that has no markup into its clauses."""
    about = asked(question, keys, not is_english(f"{question[-LONGEST:]} {text[:LONGEST]}"))
    words = split_words(text, translate=about.translate)
    _keep_keys_whole(words, about)
    words = _with_roles(words, about)
    clauses = [Clause(0, ".")]
    for word in words:
        clause, plain = clauses[-1], "" if word.role else word.plain
        if plain in _ENDS or plain in _PAUSES:
            is_end = plain in _ENDS
            if clause.words:
                clause.closer = plain
                clauses.append(Clause(clause.sentence + is_end, "." if is_end else plain))
            elif is_end and clause.opener != ".":
                clause.sentence, clause.opener = clause.sentence + 1, "."
            elif plain == "(":
                clause.opener = plain if clause.opener != "." else "."
            continue
        if clause.words and (plain in _OPENERS or (plain == "not" and _ends_a_claim(clause))):
            clause.closer = ""
            clauses.append(clause := Clause(clause.sentence, ""))
        clause.words.append(word)
    clauses = [clause for clause in clauses if clause.words]
    for clause in clauses:
        clause.joints = ["_" if word.role else word.plain for word in clause.words]
        clause.offers = list(_offers(clause.words))
    return clauses, about


def _ends_a_claim(clause: Clause) -> bool:
    """Tell "It is Oslo not Bergen" from "Oslo is not the capital"."""
    return clause.words[-1].role in ("new", "key")


def _keep_keys_whole(words: list[Word], about: Asked) -> None:
    """Mark where a key is mentioned, so that its own "and", "not" or full stop splits nothing."""
    for mention in _mentions(words, about.spellings):
        found = words[mention.start : mention.stop]
        before = words[mention.start - 1].plain if mention.start else "."
        after = words[mention.stop].plain if mention.stop < len(words) else "."
        if (before, found[0].plain) in about.pairs:
            continue
        if len(found) == 1 and found[0].plain in known.SMALL:
            # The keys "A", "It" and "US" are also words of any sentence.
            is_written_so = found[0].text in about.keys and before not in _ENDS
            is_subject = after == "is" and found[0].plain != "it"
            is_alone = after in _ENDS and (before in _ENDS or before in _BEFORE_AN_ANSWER)
            if not (is_written_so or is_subject or is_alone):
                continue
        is_name = any(word.text[0].isupper() for word in found)
        for word in found:
            word.role, word.is_name = "key", is_name


def _with_roles(words: list[Word], about: Asked) -> list[Word]:
    """Give each word its role, and drop the marks that neither end nor split a sentence."""
    kept: list[Word] = []
    is_shouted = not any(word.text.islower() for word in words)
    blank = Word("\n", "\n", -1, -1)
    for word, after in zip(words, [*words[1:], blank], strict=False):
        before = kept[-1] if kept else blank
        if not word.role and not _has_letters(word):
            if mark := _mark(before, word, after):
                word.plain = mark
                kept.append(word)
            continue
        is_first = before.plain in _ENDS or before.plain in (":", BOX, "(")
        is_capital = word.text[0].isupper()
        if word.plain == "'s" and not word.role:
            word.plain = "'s" if before.role else "is"
        elif not word.role:
            word.is_name = is_capital
            if word.plain in known.SMALL or (
                word.plain == "1" and _is_a_pronoun(before, word, after)
            ):
                # "Vitamin A", "in May" and "Great Britain" are names, but "It" is not.
                is_a_letter = len(word.text) == 1 and (before.role or not _has_letters(after))
                begins_a_name = word.plain in known.DISTINCTIONS and after.text[0].isupper()
                is_marked = not (is_first or is_shouted or word.plain in ("i", "the", "answer"))
                is_part = is_marked and word.plain not in _BEFORE_AN_ANSWER
                is_a_numeral = word.text == "I" and not before.is_name and _has_letters(after)
                word.is_name = is_capital and bool(is_a_letter or begins_a_name or is_part)
                word.is_name &= not is_a_numeral
                if not word.is_name:
                    word.plain = "one" if word.plain == "1" else word.plain
                    kept.append(word)
                    continue
            word.role = "echo" if _is_an_echo(word, about) else "new"
        kept.append(word)
    return kept


def _has_letters(word: Word) -> bool:
    return word.plain[0].isalnum() or len(word.plain) > 1 or word.plain in "+^"


def _is_a_pronoun(before: Word, one: Word, after: Word) -> bool:
    is_one_of = after.plain == "of" or before.plain in known.SMALL - known.COPULAS - {"only", "has"}
    return one.text.lower() == "one" and is_one_of


def _is_an_echo(word: Word, about: Asked) -> bool:
    # Chinese and Thai have no spaces, so a piece of a reply may be any piece of the question.
    is_unspaced = word.text[0] >= "\u0e00" and word.text in about.text
    return stem(word.plain) in about.echoes or (is_unspaced and "or" not in about.asking)


def _mark(before: Word, mark: Word, after: Word) -> str | None:
    """Give what a mark does to its sentence, or None if it does nothing."""
    plain, is_tight = mark.plain, before.end == mark.start and mark.end == after.start
    if plain == "-" and is_tight:
        return "or" if before.is_number and after.is_number else None
    if plain == "." and len(before.text) == 1 and before.is_name and after.text[0].isupper():
        return "." if after.plain in known.SMALL else None  # the initial in "John F. Kennedy"
    if plain == "." and is_tight and after.text.isascii() and after.text.islower():
        return None  # Node.js
    if plain in ("\n", "-") and not before.role and before.plain in _BEFORE_AN_ANSWER:
        return None
    if plain in ("\n", "-") and before.plain == "answer":
        return ":"
    if plain == "," and _is_dated(before, after):
        return None
    return "or" if plain == "/" else plain if plain in _MARKS else None


def _is_dated(before: Word, after: Word) -> bool:
    """Tell whether a comma is the one in "July 20, 1969"."""
    is_a_day = re.fullmatch(r"\d\d?(?:st|nd|rd|th)?", before.plain) or before.plain in known.MONTHS
    return bool(is_a_day and re.fullmatch(r"\d{4}", after.text))


def _offers(words: list[Word]) -> Iterator[Offer]:
    """Yield the phrases of a clause that do more than repeat the question."""
    for start, end in _phrases(words):
        phrase = words[start:end]
        names = [
            list(run)
            for is_name, run in groupby(range(start, end), lambda at: _in_a_name(words, at, start))
            if is_name
        ]
        # "The Italian painter Raphael" offers its last name, and "Oslo lies" its only one.
        name = words[names[-1][0] : names[-1][-1] + 1] if names else []
        rest = (
            [word for word in phrase[names[-1][-1] + 1 - start :] if word.role != "echo"]
            if names
            else []
        )
        if name and _is_new(name) and not any(word.role == "key" for word in rest):
            is_a_modifier = bool(rest) and start > 0 and not rest[0].plain.endswith(("ed", "s"))
            if not is_a_modifier and not (rest and start == 0 and len(rest) < 2 == len(words)):
                first = names[-1][0]
                is_described = all(word.role == "new" for word in words[start:first])
                lead = start if is_described else first
                yield Offer(name, _standing(words, lead, names[-1][-1] + 1), True)
                continue
        while start < end and words[start].role == "echo":
            start += 1
        while start < end and words[end - 1].role == "echo":
            end -= 1
        if start < end:
            yield Offer(words[start:end], _standing(words, start, end), False)


def _is_new(words: Sequence[Word]) -> bool:
    return any(word.role in ("new", "key") for word in words)


def _phrases(words: list[Word]) -> Iterator[tuple[int, int]]:
    """Yield the runs of words that say something, with the particles inside names and dates."""
    start = None
    for at, word in enumerate([*words, None]):
        is_inside = word is not None and (word.role or (start is not None and _links(words, at)))
        if is_inside and start is None:
            start = at
        elif not is_inside and start is not None:
            yield start, at
            start = None


def _links(words: list[Word], at: int) -> bool:
    """Tell whether a word is a particle within a name or a date, as in "Gulf of Mexico"."""
    if words[at].plain not in known.PARTICLES or not at:
        return False
    before = words[at - 1]
    after = next((w for w in words[at + 1 : at + 3] if w.plain not in known.PARTICLES), None)
    if after is None or not after.is_name:
        return False
    if before.role == "echo" and after.role != "echo" and words[at].plain == "the":
        return False
    return before.is_name or before.plain in known.PARTICLES or after.plain in known.MONTHS


def _in_a_name(words: list[Word], at: int, start: int) -> bool:
    word = words[at]
    if word.is_name or _links(words, at):
        return True
    # Apollo 11 and 20 July
    beside = words[max(at - 1, start) : at] + [
        w for w in words[at + 1 : at + 3] if w.plain in known.MONTHS
    ]
    is_dated = at - 2 >= start and words[at - 2].plain in known.MONTHS
    return word.plain[0].isdigit() and (is_dated or any(other.is_name for other in beside))


def _standing(words: list[Word], start: int, end: int) -> int:
    """Tell how the phrase from `start` to `end` stands in its clause."""
    lead = [w for w in words[max(0, start - 6) : start] if w.role or w.plain not in known.ARTICLES]
    joints = ["_" if word.role else word.plain for word in lead]
    before, after = joints[-1] if joints else "", words[end] if end < len(words) else None
    if before in known.APART and joints[-2:] != ["named", "after"]:
        return APART
    if after and after.plain == "'s":
        return TIED
    if before in known.OBLIQUE:
        head = lead[-2] if len(lead) > 1 else None
        is_tied = head and head.role in ("new", "key") and head.plain not in known.DESCRIPTIONS
        return TIED if is_tied or joints[-2:] == ["according", "to"] else LOOSE
    while joints and joints[-1] not in _BEFORE_AN_ANSWER:
        if joints[-1] == "_" and lead[len(joints) - 1].role != "echo":
            return LOOSE
        joints.pop()
    return GIVEN if joints or (start < 6 and before not in known.PLACING) else LOOSE
