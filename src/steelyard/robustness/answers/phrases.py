"""Finding the answer that a reply gives in words, and grading it.

A stated answer comes first, then a clause that answers the question in so many words, and then the
first thing that the reply offers. A wrong answer is found by the same rules as a right one.
"""

import re
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from steelyard.core.errors import SteelyardError, quote
from steelyard.robustness.answers import vocabulary as known
from steelyard.robustness.answers.clauses import (
    APART,
    GIVEN,
    LOOSE,
    TIED,
    Clause,
    Offer,
    clauses_of,
)
from steelyard.robustness.answers.maths import grade_math, read_math, same_math
from steelyard.robustness.answers.text import reply_text
from steelyard.robustness.answers.vocabulary import BOX
from steelyard.robustness.answers.wording import (
    LONGEST,
    Word,
    is_formula,
    is_namesake,
    is_verbal,
    same_text,
    says,
    terms,
    typed,
)

_ASKS_WHERE = re.compile(
    r"(?i)^$|\b(?:where|when|(?:in|on|at) wh(?:ich|at)|city|town|state|country|continent|place)\b"
)
# A reply of one small word, such as the "Maybe" of a key with yes, no and maybe, is an answer too.
_ONE_WORD = re.compile(r"(?i)(?:^\W*|\banswer(?: is|:)\W+(?=yes|no\b|maybe))([a-z]+)[ .*!]*$")
_HAVE_STATES = frozenset(("america", "us", "usa", "canada", "australia"))
_ALSO_CITIES = ("washington", "new york")
_MOST_OFFERS, _NEARBY, _ENDING, _SENTENCE = 40, 12, 60, 200


class Phrase(NamedTuple):
    """The words in which a reply gives its answer."""

    text: str
    is_right: bool


def grade_text(
    response: str | None, gold: str, *, aliases: Sequence[str] = (), question: str = ""
) -> bool:
    """Tell whether a response gives `gold` as its answer, in words or in a short statement.

    Args:
        response: the model's text.
        gold: the right answer.
        aliases: other answers that are right too.
        question: what was asked. With it, a reply's answer is better told from its other words.
    """
    keys = [str(key) for key in (gold, *([aliases] if isinstance(aliases, str) else aliases))]
    if gold is None or not keys[0].strip():
        raise SteelyardError(f"The right answer should be text, not {quote(gold)}.")
    phrase = read_text(response, keys, question)
    return phrase is not None and phrase.is_right


def read_text(response: str | None, keys: Sequence[str], question: str = "") -> Phrase | None:
    """Give a reply's answer, or None if it commits to none. The first of `keys` shows its kind."""
    text = reply_text(response)
    if is_formula(keys[0]) and (value := read_math(text, keys[0])):
        return Phrase(value, is_key(value, keys))
    text = typed(text)
    if (bare := text.strip(" *.")) and bare.casefold() in (key.casefold() for key in keys):
        return Phrase(bare, True)
    reader = _Reader(text := _plainly(text, keys), question, tuple(keys))
    phrase = reader.answer() if _polarity(keys[0]) is None else reader.yes_or_no()
    if phrase is None and (word := _ONE_WORD.search(text[-_ENDING:])):
        return Phrase(word[1], is_key(word[1], keys))
    if phrase and not phrase.is_right and BOX in text:  # it may be typeset, as \mathrm{H_2O} is
        return Phrase(phrase.text, any(grade_math(response, key) for key in keys))
    return phrase


def read_number(response: str | None, gold: str, question: str) -> str | None:
    """Read the value in a reply of one sentence, such as "The sum is 42", that states no answer."""
    text = reply_text(response).rstrip(".")
    if len(text) > _SENTENCE or re.search(r"\n|[.!:]\s|\?|boxed", text):
        return None
    if value := read_math(f"So {text}.", gold):
        return None if known.DOUBT.search(text.casefold()) else value
    # Only the question shows which of a sentence's numbers are given.
    phrase = read_text(text, [gold], question) if question and gold.isdigit() else None
    number = " ".join(terms(phrase.text)) if phrase else ""
    return number if number.isdigit() and not re.search(r"[-+*/^=\\]", text) else None


def is_key(answer: str, keys: Sequence[str], question: str = "") -> bool:
    """Tell whether an answer is one of the keys, each compared in the way that suits it."""
    return any(
        (not is_formula(key) and says(answer, key, question) and not is_namesake(answer, key, keys))
        or (not is_verbal(key) and (key.isalpha() or is_formula(key)) and same_math(answer, key))
        for key in keys
    )


def _plainly(text: str, keys: Sequence[str]) -> str:
    """Drop a reply's markup, and reword its idioms unless a key has them, as "No Doubt" does."""
    for pattern, replacement in known.MARKUP:
        text = pattern.sub(replacement, text)
    for pattern, replacement in known.IDIOMS:
        if not any(map(pattern.search, keys)):
            text = pattern.sub(replacement, text)
    return text


def _polarity(word: str) -> bool | None:
    plain = word.casefold().strip(".")
    return True if plain in known.YES else False if plain in known.NO else None


def _yes_or_no(clause: Clause) -> Word | None:
    """Find a yes or a no that ends a short clause or begins a reply, unlike "No one knows"."""
    first, last = clause.words[0], clause.words[-1]
    is_alone = len(clause.words) < 3 or clause.words[-2].plain in known.COPULAS
    if _polarity(last.plain) is not None and (is_alone or clause.is_stated):
        return None if clause.is_aside else last
    goes_on = clause.words[1:] and clause.words[1].plain in (*known.PRONOUNS, *known.ARTICLES)
    return first if goes_on and not clause.sentence and _polarity(first.plain) is not None else None


def _frame(clause: Clause) -> list[str]:
    """List the words around a clause's one offer, if they say that it is something."""
    if len(clause.offers) != 1 or clause.offers[0].standing != GIVEN:
        return []
    offered = {word.start for word in clause.offers[0].words}
    words = [w.plain for w in clause.words if w.start not in offered and w.plain != "and"]
    return [] if known.COPULAS.isdisjoint(words) else words


class _Firmness(IntEnum):
    """How firmly a clause gives its offer as the answer to "What is the capital of Norway?"."""

    IN_PASSING = 0  # deep in a reply, with no tie to the question
    BY_THE_WAY = 1  # Norway is in Europe.
    MENTIONED = 2  # Oslo has a palace.
    OPENING = 3  # Oslo is in Norway, as a reply's first words.
    ON_TOPIC = 4  # The capital is Oslo.
    DIRECT = 5  # It is Oslo.
    STATED = 6  # The answer is Oslo.


class _Claim(NamedTuple):
    """The offer that a clause puts forward."""

    at: int
    offer: Offer


class _Reader:
    """Reads one reply."""

    def __init__(self, text: str, question: str, keys: tuple[str, ...]) -> None:
        self.text, self.question, self.keys = text, question, keys
        self.clauses, self.asked = clauses_of(text, question, keys)
        self.questions = {clause.sentence for clause in self.clauses if clause.closer == "?"}
        self.wants_a_number = bool(re.fullmatch(r"-?[\d.]+", " ".join(terms(keys[0]))))
        mentions = [word for clause in self.clauses for word in clause.words if word.role == "key"]
        self.wants_a_name = all(w.is_name for w in mentions) if mentions else not keys[0].islower()
        kinds = zip(("state", "country", "continent"), known.REGIONS, strict=True)
        pattern = r"(?i)\b(?:which|what) (?:\S+ ){0,2}"
        self.regions = next(
            (of for kind, of in kinds if re.search(pattern + kind, self.asked.text)), ()
        )

    def answer(self) -> Phrase | None:
        """Choose among the claims, and then see whether the reply stands by that one."""
        start = self._last_statement()
        claim = self._chosen(self._claims(start, is_strict=True))
        claim = claim or self._chosen(self._claims(start, is_strict=False))
        if claim is None or self._is_in_doubt(claim) or self._has_an_alternative(claim):
            return None
        members = self._listed_with(claim)
        if all(self._is_key(member.offer.words) for member in members):
            return Phrase(self._written(claim.offer.words), True)
        if any("or" in self.clauses[member.at].joints[:1] for member in members):
            return None
        if self.clauses[members[0].at].sentence != self.clauses[members[-1].at].sentence:
            return None
        words = [*members[0].offer.words, *members[-1].offer.words]
        return Phrase(self._written(words), len(members) > 1 and self._is_key(words))

    def yes_or_no(self) -> Phrase | None:
        """Read a yes or a no, or else the question repeated as a statement."""
        said: tuple[int, str] | None = None
        for at, clause in enumerate(self.clauses):
            if clause.sentence in self.questions or not (word := _yes_or_no(clause)):
                continue
            if at and self.clauses[at - 1].closer == "?" and self.clauses[at - 1].offers:
                continue  # it answers a question of the reply's own, such as "Is it odd?"
            if not {"not", "or", "and"}.isdisjoint(clause.joints[-2:]):
                return None
            is_final = clause.is_stated or self._follows(at, known.CORRECTIONS | known.CONCLUSIONS)
            said = (at, word.text) if is_final or not said else said
        said = said or next(filter(None, map(self._repetition, range(len(self.clauses)))), None)
        if not said or self._is_in_doubt(_Claim(said[0], Offer((), GIVEN, False))):
            return None
        return Phrase(said[1], _polarity(said[1]) == _polarity(self.keys[0]))

    def _repetition(self, at: int) -> tuple[int, str] | None:
        """Take "A whale is not a fish" for a no, and so too "A whale is a mammal, not a fish"."""
        clause = self.clauses[at]
        is_denied = not known.DENIALS.isdisjoint(clause.joints)
        lead = self.clauses[at - 1].repeated if is_denied and clause.opener != "." else frozenset()
        if not clause.repeated or clause.repeated | lead != self.asked.asking or clause.is_aside:
            return None
        # It may trail off, as in "... in the usual sense", but may add nothing else.
        trails = known.APART | known.PLACING
        if clause.sentence in self.questions or any(o.before not in trails for o in clause.offers):
            return None
        return at, "no" if is_denied else "yes"

    # Choosing a claim

    def _last_statement(self) -> int:
        """Find the last clause like "The answer is ..." that goes on to give one."""
        for at in reversed(range(len(self.clauses))):
            clause = self.clauses[at]
            if clause.is_stated and clause.offers and not self._is_void(clause):
                return at
        return 0

    def _claims(self, start: int, *, is_strict: bool) -> list[_Claim]:
        """List each clause's best offer. Strictly, that must be of the kind that is asked for."""
        claims = []
        for at, clause in enumerate(self.clauses[start:], start):
            if self._is_void(clause):
                continue
            offers = [o for o in self._compared(clause)[:_MOST_OFFERS] if o.standing != APART]
            is_stated = at == start and clause.is_stated
            if is_strict:
                # "The answer is blue" stands, whatever was asked, but not "The answer is a city".
                is_final = is_stated and clause.closer != "," and not {"a", "an"} & {*clause.joints}
                offers = self._of_the_kind(offers) or (offers if is_final else [])
            if offers:
                # Between equals, as in "Hamlet is by Shakespeare", only the key can decide.
                best = min(offers, key=lambda o: (o.standing, not self._is_key(o.words)))
                if best.standing == TIED and self._is_key(best.words):
                    best = best._replace(words=clause.words)
                claims.append(_Claim(at, best))
        return claims

    def _of_the_kind(self, offers: list[Offer]) -> list[Offer]:
        if self.wants_a_number:
            return [number for offer in offers for number in self._numbers(offer)]
        if self.regions and (places := list(filter(None, map(self._region, offers)))):
            return places
        if self.regions and any(" ".join(terms(key)) in self.regions for key in self.keys):
            return [offer for offer in offers if self._is_key(offer.words)]
        return [o for o in offers if o.is_name or not self.wants_a_name or self._is_key(o.words)]

    def _region(self, offer: Offer) -> Offer | None:
        """Narrow "the Andes of Peru" to the country, if that is what the question asks for."""
        plains = [word.plain for word in offer.words]
        is_a_part = "of" in plains and "republic" not in plains
        for words in (offer.words, offer.words[plains.index("of") + 1 :] if is_a_part else ()):
            if " ".join(terms(self._written(words))) in self.regions:
                return Offer(words, GIVEN, True, offer.before)
        return None

    def _numbers(self, offer: Offer) -> list[Offer]:
        """Narrow "eight long legs" to its number, and a date to its year."""
        words = offer.words
        if offer.is_name and not any(word.plain in (*known.MONTHS, "bc", "ad") for word in words):
            return [offer] if self._is_key(words) else []
        found = [at for at, word in enumerate(words) if word.plain.lstrip("-")[:1].isdigit()]
        if not found:
            return [offer] if self._is_key(words) else []
        at = max(found, key=lambda at: len(words[at].plain)) if offer.is_name else found[0]
        size = 2 if [word.plain for word in words[at + 1 : at + 2]] == ["bc"] else 1
        return [Offer(words[at : at + size], min(offer.standing, LOOSE), False, offer.before)]

    def _compared(self, clause: Clause) -> list[Offer]:
        """Turn "Saturn is smaller than Jupiter" round, if the question asks which is larger."""
        if "than" in clause.joints and " or " in self.asked.text and clause.offers:
            is_lesser = any(word.plain in known.LESSER for word in clause.words)
            if is_lesser != bool(known.LESSER.intersection(terms(self.asked.text))):
                return [clause.offers[-1]._replace(standing=GIVEN)]
        return clause.offers

    def _chosen(self, claims: list[_Claim]) -> _Claim | None:
        """Take the first of the firmest claims, unless the reply then changes its mind."""
        chosen, best = None, _Firmness.IN_PASSING
        for claim in claims:
            firmness, is_plain = self._firmness(claim), self._is_plain(claim)
            is_concluded = best < _Firmness.STATED and self._follows(claim.at, known.CONCLUSIONS)
            is_turned = best < _Firmness.DIRECT and self._follows(claim.at, known.TURNS)
            if is_plain and self._follows(claim.at, known.CORRECTIONS):
                chosen, best = claim, _Firmness.STATED
            elif is_plain and (is_concluded or is_turned):
                chosen, best = claim, _Firmness.DIRECT
            elif firmness > best:
                chosen, best = claim, firmness
        if chosen and best <= _Firmness.OPENING:
            return None if any(self._is_parallel(chosen, claim) for claim in claims) else chosen
        return chosen

    def _is_parallel(self, one: _Claim, other: _Claim) -> bool:
        """Tell whether two sentences say as much of two names, so that neither is chosen."""
        first, second = self.clauses[one.at], self.clauses[other.at]
        offers = one.offer, other.offer
        are_subjects = all(offer.is_name and not offer.before for offer in offers)
        is_as_close = first.sentence < second.sentence and second.coverage >= first.coverage > 0
        return are_subjects and is_as_close and not self._are_same(*offers)

    def _firmness(self, claim: _Claim) -> _Firmness:
        clause, offer = self.clauses[claim.at], claim.offer
        is_opening, is_plain = claim.at == 0, self._is_plain(claim)
        is_linked = clause.is_bare or clause.is_stated or clause.joints[0] in known.PRONOUNS
        if clause.sentence > 1 and not (is_linked or clause.repeated):
            return _Firmness.IN_PASSING
        is_placed = offer.is_name and offer.before in known.PLACING
        if offer.standing >= TIED or (is_placed and not _ASKS_WHERE.search(self.asked.text)):
            return _Firmness.BY_THE_WAY
        if clause.is_stated and offer.standing == GIVEN:
            return _Firmness.STATED
        if clause.is_bare and not any(word.role == "echo" for word in clause.words):
            return self._firmness_alone(claim)
        is_pointed_at = is_plain and clause.joints[0] in ("it", "that", *known.COPULAS)
        if clause.coverage >= 0.75 or (is_pointed_at and (offer.is_name or is_opening)):
            return _Firmness.DIRECT
        if not self.question and is_plain and is_opening:
            return _Firmness.DIRECT
        is_close = clause.coverage >= 0.5
        is_equated = offer.standing == GIVEN and not known.COPULAS.isdisjoint(clause.joints)
        if self.asked.topic in clause.repeated and (is_opening or (is_equated and is_close)):
            return _Firmness.ON_TOPIC
        return _Firmness.OPENING if is_close and is_opening else _Firmness.MENTIONED

    def _firmness_alone(self, claim: _Claim) -> _Firmness:
        """Rate a phrase with nothing around it, which may also be a greeting or a remark."""
        clause, offer = self.clauses[claim.at], claim.offer
        if clause.opener != "." or not (claim.at == 0 or offer.is_name):
            return _Firmness.MENTIONED
        if clause.closer in (".", "\n") or (clause.closer and self._is_key(offer.words)):
            return _Firmness.DIRECT
        return _Firmness.OPENING if offer.is_name and claim.at == 0 else _Firmness.MENTIONED

    def _is_plain(self, claim: _Claim) -> bool:
        """Tell whether a clause says nothing but its offer, as "it is Oslo" does."""
        clause, offer = self.clauses[claim.at], claim.offer
        is_last = offer.words[-1] is clause.words[-1]
        if not self.question and is_last and known.COPULAS.intersection(clause.joints):
            return offer.standing == GIVEN
        is_placed = known.PLACING.intersection(clause.joints) and clause.coverage < 0.5
        return len(clause.offers) == 1 and offer.standing < TIED and not is_placed

    def _follows(self, at: int, cues: frozenset[str]) -> bool:
        """Tell whether a clause has one of the cues, or comes after one that stands alone."""
        before = self.clauses[at - 1] if at else None
        lead = before.joints if before and "_" not in before.joints else []
        return not cues.isdisjoint([*lead, *self.clauses[at].joints[:4]])

    def _is_void(self, clause: Clause) -> bool:
        """Tell whether a clause asks, denies, explains or reports what others believe."""
        if clause.sentence in self.questions or clause.is_aside or clause.is_about_itself:
            return True
        # The words of "Which city is not in Norway?" deny nothing when they are repeated.
        turning = (known.DENIALS | known.HEARSAY).intersection(clause.joints)
        if turning and clause.coverage >= 0.5:
            turning -= set(terms(self.asked.text.replace(" or not", "")))
        return bool(turning) or clause.joints[:2] == ["instead", "of"]

    # Whether the reply stands by it

    def _is_in_doubt(self, claim: _Claim) -> bool:
        """Look for a hedge in the claim's sentence or the next, and for a later denial."""
        sentence = self.clauses[claim.at].sentence
        for at, clause in enumerate(self.clauses):
            is_before = clause.sentence == sentence and at <= claim.at
            is_after = at > claim.at and clause.sentence <= sentence + 1
            if (is_before or is_after) and known.DOUBT.search(" ".join(clause.joints)):
                # "It is Oslo, which may be cold" doubts something else.
                is_on_topic = not clause.offers or self._rivals(claim, clause)
                if at == claim.at or (is_on_topic and (is_after or not clause.offers)):
                    return True
            if at == claim.at + 1 and clause.joints in (["or"], ["or", "not"]):
                return True
            if at > claim.at and self._takes_back(claim, clause):
                return True
        return False

    def _has_an_alternative(self, claim: _Claim) -> bool:
        """Look past small remarks for a second answer, as in "Oslo, Norway or Bergen, Norway"."""
        own, is_beside = self.clauses[claim.at], True
        cues, frame = (("or", "unless"), _frame(own)) if claim.offer.is_name else (("or",), [])
        for clause in self.clauses[claim.at + 1 : claim.at + _NEARBY]:
            is_beside = is_beside and clause.sentence == own.sentence
            is_offered = is_beside and clause.joints[0] in cues
            # So too if it is said again of another, as in "It is Oslo. It is Bergen."
            is_restated = frame and _frame(clause) == frame
            if (is_offered or is_restated) and clause.offers:
                other = clause.offers[0]
                are_right = self._is_key(claim.offer.words) and self._is_key(other.words)
                is_same = are_right or self._are_same(claim.offer, other)
                if other.is_name == claim.offer.is_name and not is_same:
                    return True
            is_a_name = clause.is_bare and clause.joints[0] == "_"
            is_beside = is_beside and (is_a_name or clause.opener == "(" or not clause.offers)
        return False

    def _rivals(self, claim: _Claim, clause: Clause) -> bool:
        offer = clause.offers[0]
        is_alike = offer.is_name == claim.offer.is_name and offer.standing == GIVEN
        return len(clause.offers) == 1 and is_alike and clause.joints[0] not in known.RELATIVES

    def _takes_back(self, claim: _Claim, clause: Clause) -> bool:
        if known.DENIALS.isdisjoint(clause.joints) or len(clause.offers) > 1:
            return False
        if not clause.offers:
            return clause.joints[0] in ("that", "this", "which", "is") and "_" not in clause.joints
        is_short = clause.joints.count("_") <= len(claim.offer.words)
        is_about_it = (is_short or clause.coverage >= 0.5) and self._is_void(clause)
        return is_about_it and self._are_same(claim.offer, clause.offers[0])

    def _listed_with(self, claim: _Claim) -> list[_Claim]:
        """Give the claim with the offers that stand beside it in a list, in their order."""
        members = [claim]
        while len(members) < _NEARBY and (other := self._neighbour(members[-1], 1)):
            members.append(other)
        while len(members) < 2 * _NEARBY and (other := self._neighbour(members[0], -1)):
            members.insert(0, other)
        is_repeated = all(self._are_same(member.offer, claim.offer) for member in members)
        return [claim] if is_repeated else members

    def _neighbour(self, member: _Claim, step: int) -> _Claim | None:
        """Find the next or the previous member of a list."""
        if not 0 <= (at := member.at + step) < len(self.clauses):
            return None
        clause = self.clauses[at]
        offers = self._of_the_kind(clause.offers) if self.wants_a_number else clause.offers
        if not offers or (step > 0 and clause.is_stated and BOX not in clause.joints):
            return None
        other = _Claim(at, offers[0 if step > 0 else -1])
        left, right = sorted((member, other), key=lambda claim: claim.at)
        first, second = self.clauses[left.at], self.clauses[right.at]
        if second.joints[0] == "or":
            return other
        # A capital at the start of a sentence shows nothing.
        if left.offer.is_name != right.offer.is_name and left.offer.words[-1] is not first.words[0]:
            return None
        touches = left.offer.words[-1] is first.words[-1] or self.wants_a_number
        if not touches or second.opener == "(" or self._is_void(clause):
            return None
        if first.sentence != second.sentence:
            is_a_column = first.is_bare or first.closer == "\n"
            return other if is_a_column and second.is_bare and self._is_alike(left, right) else None
        if second.joints[0] == "and":
            lead = second.words[: second.words.index(right.offer.words[0])]
            is_next = all(word.plain in ("and", BOX, *known.ARTICLES) for word in lead)
            return other if second.is_bare or (is_next and first.is_bare) else None
        is_listed = second.is_bare and second.opener in ",;" and self._is_alike(left, right)
        return other if is_listed and not self._lies_in(left.offer, right.offer) else None

    def _is_alike(self, left: _Claim, right: _Claim) -> bool:
        """Tell a further member of a list from a description, as in "the lion, a big cat"."""
        first, second = self.clauses[left.at], self.clauses[right.at]
        if second.words[-1] is not right.offer.words[-1] or len(right.offer.words) > 4:
            return False
        if second.joints[0] in known.ARTICLES:
            return first.joints[-len(left.offer.words) - 1 :][0] == second.joints[0]
        return second.words[0] is right.offer.words[0] and not (
            first.is_bare and first.closer == "!"
        )

    def _lies_in(self, inner: Offer, outer: Offer) -> bool:
        """Tell whether the second of two names can be where the first is, as in "Rome, Italy"."""
        names = [" ".join(terms(self._written(offer.words))) for offer in (inner, outer)]
        small, large = (
            [n for n, kind in enumerate(known.REGIONS) if name in kind] for name in names
        )
        if large == [0] and known.COUNTRIES.intersection(terms(self.asked.text)) - _HAVE_STATES:
            return False  # "Paris, Texas" is not the capital of France
        if any("," in key for key in self.keys):  # then the key says where
            return False
        return bool(large) and (min(small, default=-1) < max(large) or names[0] in _ALSO_CITIES)

    def _written(self, words: Sequence[Word]) -> str:
        start, end = (words[0].start, words[-1].end) if words else (0, 0)
        return " ".join(self.text[start : min(end, start + LONGEST + 1)].replace("**", "").split())

    def _are_same(self, one: Offer, other: Offer) -> bool:
        return same_text(self._written(one.words), self._written(other.words))

    def _is_key(self, words: Sequence[Word]) -> bool:
        return is_key(self._written(words), self.keys, self.asked.text)
