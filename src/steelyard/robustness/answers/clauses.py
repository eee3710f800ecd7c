"""Splitting a free-text reply into clauses, and finding what each offers as an answer.

The question shows which words of a reply only repeat it. What is left over is offered, and its
place in the clause shows how firmly. The key serves only to keep its own words together.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby, pairwise, takewhile
from typing import NamedTuple

from steelyard.robustness.answers import vocabulary as known
from steelyard.robustness.answers.vocabulary import BOX
from steelyard.robustness.answers.wording import (
    LONGEST,
    Word,
    is_english,
    split_words,
    stem,
    typed,
)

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
    topic: str
    """The stem of its first such word, which says what is asked for."""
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

    def stems(of: Sequence[Word]) -> list[str]:
        said = (w.plain for w in of if w.plain[0].isalnum() and w.plain not in known.SMALL)
        return [stem(plain) for plain in said if plain not in offered]

    pairs = frozenset(
        (one.plain, other.plain)
        for one, other in pairwise(last)
        if one.plain in known.OBLIQUE | known.PLACING and other.plain not in offered
    )
    echoes, asking = frozenset(stems(last if has_key else words)), stems(last)
    topic = "".join(asking[:1])
    return Asked(text, keys, tuple(spellings), echoes, frozenset(asking), topic, pairs, translate)


def _spelling(key: str, translate: bool) -> tuple[str, ...]:
    words = split_words(typed(key[:LONGEST]).removesuffix("."), translate=translate)
    return tuple(word.plain for word in words if word.plain not in ",-")


def _candidates(question: Sequence[Word]) -> set[str]:
    """Find the words of the candidates that a question names, as in "..., Mars or Venus?"."""
    plains = [word.plain for word in question]
    found = set(plains[plains.index(":") :] if ":" in plains else ())
    for at in (at for at, plain in enumerate(plains) if plain == "or"):
        for side in (question[at + 1 :], question[:at][::-1]):
            rest = [word for word in side if word.plain not in (*known.ARTICLES, *known.PLACING)]
            # A name may have several words, and a list several names.
            more = ((w.text[0].isupper() and w.start > 0) or w.plain == "," for w in rest)
            size = next((at for at, goes_on in enumerate(more) if not goes_on), len(rest))
            found.update(word.plain for word in rest[: max(size, 1)])
    return found


def _mentions(words: Sequence[Word], spellings: Sequence[tuple[str, ...]]) -> Iterator[range]:
    """Find where the words spell a key, whatever commas and hyphens either has."""
    places = [at for at, word in enumerate(words) if word.plain not in ",-"]
    plains = [words[at].plain for at in places]
    firsts = {spelling[0] for spelling in spellings if spelling}
    for at in (at for at, plain in enumerate(plains) if plain in firsts):
        for spelling in spellings:
            if spelling and tuple(plains[at : at + len(spelling)]) == spelling:
                yield range(places[at], places[at + len(spelling) - 1] + 1)


class Offer(NamedTuple):
    """A phrase that could be the answer."""

    words: Sequence[Word]
    standing: int
    is_name: bool
    before: str = ""
    """The word before it in its clause, other than an article."""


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
    repeated: frozenset[str] = frozenset()
    """The stems that it shares with the sentence that asks."""
    coverage: float = 0
    """The share of that sentence's stems that it repeats."""

    @property
    def is_bare(self) -> bool:
        """Whether it is one phrase and no more, as the members of a list are."""
        others = {"_", "and", "or", "maybe", "perhaps", "possibly", "also", BOX, *known.ARTICLES}
        return len(self.offers) == 1 and others.issuperset(self.joints)

    @property
    def is_stated(self) -> bool:
        """Whether it is like "The answer is ..." or has a box."""
        if "answer" not in self.joints:
            return BOX in self.joints
        at = self.joints.index("answer")
        before, after = self.joints[max(0, at - 3) : at], self.joints[at:]
        if "the" not in before and known.OTHER_ANSWERS.intersection(before):
            return BOX in after or ":" in after
        return "is" in before or not {BOX, *known.COPULAS}.isdisjoint(after)

    @property
    def is_aside(self) -> bool:
        """Whether it explains, concedes or adds to another clause."""
        is_relative = self.joints[0] in known.RELATIVES and self.opener != "."
        is_bracketed = self.opener == "(" or is_relative
        return self.joints[0] in known.ASIDES or (is_bracketed and not self.is_stated)

    @property
    def is_about_itself(self) -> bool:
        """Whether the speaker is its subject, as in "I recommend a map", and offers nothing."""
        return "i" in self.joints and (_BEFORE_AN_ANSWER | known.OPINIONS).isdisjoint(self.joints)


def clauses_of(text: str, question: str, keys: tuple[str, ...]) -> tuple[list[Clause], Asked]:
    """Split a reply that has no markup into its clauses."""
    # The "no" that answers a question is not Spanish for "not".
    is_polar = keys[0].casefold().strip(".") in known.YES | known.NO
    is_foreign = not (is_polar or is_english(f"{question[-LONGEST:]} {text[:LONGEST]}"))
    about = asked(question, keys, is_foreign)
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
        if clause.words and _opens_a_clause(plain, clause.words[-1]):
            clause.closer = ""
            clauses.append(clause := Clause(clause.sentence, ""))
        clause.words.append(word)
    clauses = [clause for clause in clauses if clause.words]
    for clause in clauses:
        _pass_over_the_verb(clause.words)
        clause.joints = ["_" if word.role else word.plain for word in clause.words]
        clause.repeated = about.asking.intersection(stem(w.plain) for w in clause.words if w.role)
        clause.coverage = len(clause.repeated) / max(len(about.asking), 1)
        clause.offers = list(_offers(clause.words))
        is_said = clause.is_stated or clause.joints == ["it", "is", "_"]
        if not clause.offers and clause.closer in _ENDS and is_said:
            # "The answer is blue" and "It is blue" are answers even if the question has that word.
            last = list(takewhile(lambda word: word.role, reversed(clause.words)))[::-1]
            is_given = last and clause.joints[-len(last) - 1] in _BEFORE_AN_ANSWER
            clause.offers = [Offer(last, GIVEN, last[0].is_name)] if is_given else []
    return clauses, about


def _pass_over_the_verb(words: list[Word]) -> None:
    """Take the word after a known subject for its verb, as in "It points north" or "is made in"."""
    for before, verb, after in zip(words, words[1:], words[2:], strict=False):
        is_passive = before.plain in known.COPULAS and re.fullmatch("[a-z]{3,}ed", verb.text)
        if is_passive and verb.role == "new" and not after.role:
            verb.role = ""
    lead = list(takewhile(lambda w: w.role == "echo" or w.plain in ("the", *known.PRONOUNS), words))
    has_subject = lead and lead[-1].plain != "the" and len(words) > len(lead) + 1
    if has_subject and not any(word.plain in known.COPULAS for word in words):
        verb = words[len(lead)]
        if verb.role == "new" and verb.text.isalpha() and verb.text.islower():
            verb.role = ""


def _opens_a_clause(plain: str, before: Word) -> bool:
    if plain == "not":  # "It is Oslo not Bergen", but "Oslo is not the capital"
        return before.role in ("new", "key")
    return plain in _OPENERS and not (plain == "and" and before.role == "echo")


def _keep_keys_whole(words: list[Word], about: Asked) -> None:
    """Mark where a key is mentioned, so that its own "and", "not" or full stop splits nothing."""
    for mention in _mentions(words, about.spellings):
        found = words[mention.start : mention.stop]
        before = words[mention.start - 1].plain if mention.start else "."
        after = words[mention.stop].plain if mention.stop < len(words) else "."
        if (before, found[0].plain) in about.pairs or _is_a_pronoun(before, found[-1], after):
            continue
        if len(found) == 1 and found[0].plain in known.SMALL:
            # The keys "A", "It" and "US" are also words of any sentence.
            is_written_so = before not in _ENDS and (
                found[0].text in about.keys or found[0].text.isupper()
            )
            is_subject = after == "is" and found[0].plain != "it"
            is_alone = after in _ENDS | _PAUSES and (before in _ENDS or before in _BEFORE_AN_ANSWER)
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
    for word, after in pairwise([*words, blank]):
        before = kept[-1] if kept else blank
        if word.role:
            pass
        elif not _has_letters(word):
            if (mark := _mark(before, word, after)) is None:
                continue
            word.plain = mark
        elif word.plain == "'s":
            word.plain = "'s" if before.role else "is"
        elif _is_a_pronoun(before.plain, word, after.plain):
            word.plain = "one"
        elif _is_an_adverb(word, after):
            continue
        elif word.plain not in known.SMALL or _is_a_name_here(before, word, after, is_shouted):
            word.role = "echo" if _is_an_echo(word, about) else "new"
            word.is_name = word.text[0].isupper()
        kept.append(word)
    return kept


def _is_a_name_here(before: Word, word: Word, after: Word, is_shouted: bool) -> bool:
    """Tell the small words in "Vitamin A", "in May" and "Great Britain" from a capital "It"."""
    if not word.text[0].isupper() or word.plain in ("the", "answer", *_BEFORE_AN_ANSWER):
        return False
    if len(word.text) == 1:
        return not _has_letters(after) or (
            before.is_name if word.text == "I" else bool(before.role)
        )
    is_first = before.plain in _ENDS or before.plain in (":", BOX, "(")
    begins_a_name = word.plain in known.DISTINCTIONS and after.text[0].isupper()
    return begins_a_name or not (is_first or is_shouted)


def _is_an_adverb(word: Word, after: Word) -> bool:
    """Tell "strongly negative" from "the butterfly is"."""
    are_plain = (word.text + after.text).islower() and known.SMALL.isdisjoint(
        {word.plain, after.plain}
    )
    return word.plain.endswith("ly") and after.text.isalpha() and are_plain


def _has_letters(word: Word) -> bool:
    return word.plain[0].isalnum() or len(word.plain) > 1 or word.plain in "+^"


def _is_a_pronoun(before: str, word: Word, after: str) -> bool:
    """Tell "one of them" and "that one" from the number."""
    return word.text.lower() == "one" and (after == "of" or before in ("the", "that", "this", "no"))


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

    def offer(lead: int, start: int, end: int, *, is_name: bool = False) -> Offer:
        before = (w.plain for w in reversed(words[max(0, start - 2) : start]))
        before_it = next((plain for plain in before if plain not in known.ARTICLES), "")
        return Offer(words[start:end], _standing(words, lead, end), is_name, before_it)

    for start, end in _phrases(words):
        if name := _name_in(words, start, end):
            if name.start > start and words[start].is_number:  # 100 degrees Celsius
                yield offer(start, start, start + 1)
            is_described = all(word.role == "new" for word in words[start : name.start])
            yield offer(start if is_described else name.start, name.start, name.stop, is_name=True)
        elif said := [at for at in range(start, end) if words[at].role in ("new", "key")]:
            yield offer(said[0], said[0], said[-1] + 1)


def _name_in(words: list[Word], start: int, end: int) -> range | None:
    """Find the name that a phrase is about, as in "the Italian painter Raphael" or "Oslo grew"."""
    runs = groupby(range(start, end), lambda at: _in_a_name(words, at, start))
    names = [range(run[0], run[-1] + 1) for is_name, of in runs if is_name and (run := list(of))]
    names = [name for name in names if any(words[at].role in ("new", "key") for at in name)]
    if not names:
        return None
    is_subject = names[1:] and words[names[0].stop].plain.endswith("ed")  # Bergen replaced Oslo
    name = names[0 if is_subject else -1]
    rest = [word for word in words[name.stop : end] if word.role != "echo"]
    if is_subject or not rest:
        return name
    # "An Inca citadel" is about the citadel.
    is_a_modifier = start > 0 and not rest[0].plain.endswith(("ed", "s"))
    is_two_words = len(words) == 2 or any(word.role == "key" for word in rest)
    return None if is_a_modifier or is_two_words else name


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
    beside += [w for w in words[at + 1 : at + 2] if w.plain in ("bc", "ad")]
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
    roles = {word.role for word in words[start:end]}
    if roles == {"echo", "new"} and not before and after and after.plain in known.COPULAS:
        return TIED  # the question's own subject, as "the Louvre Museum" is after "the Louvre"
    if after and after.plain == ":" and any(word.is_name for word in words[end + 1 : end + 2]):
        return LOOSE  # a heading, or half of a title
    head = lead[-2] if len(lead) > 1 else None
    if before == "in" and head and head.is_name and head.role != "echo" and words[start].is_name:
        return GIVEN  # a place within a place, as in "on Liberty Island in New York"
    if before in known.OBLIQUE:
        if head and head.plain.endswith("ed"):  # attributed to Raphael
            return LOOSE
        is_tied = head and head.role in ("new", "key") and head.plain not in known.DESCRIPTIONS
        return TIED if is_tied or joints[-2:] == ["according", "to"] else LOOSE
    while joints and joints[-1] not in _BEFORE_AN_ANSWER:
        if joints[-1] == "_" and lead[len(joints) - 1].role != "echo":
            return LOOSE
        joints.pop()
    return GIVEN if joints or (start < 6 and before not in known.PLACING) else LOOSE
