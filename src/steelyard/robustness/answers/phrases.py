"""Finding the answer that a reply gives in words, and grading it.

A stated answer comes first, then a clause that answers the question in so many words, and then the
first thing that the reply offers. A wrong answer is found by the same rules as a right one.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from steelyard.core.errors import SteelyardError, quote
from steelyard.robustness.answers import vocabulary as known
from steelyard.robustness.answers.clauses import (
    APART,
    BOX,
    GIVEN,
    TIED,
    Clause,
    Offer,
    clauses_of,
)
from steelyard.robustness.answers.maths import grade_math, read_math, same_math
from steelyard.robustness.answers.text import reply_text
from steelyard.robustness.answers.wording import (
    LONGEST,
    Word,
    is_formula,
    is_verbal,
    same_text,
    says,
    stem,
    terms,
    typed,
)

_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        # A model that goes on to set itself further questions has finished.
        (r"(?s)(?<=\S)[ \t]{0,9}\n[\n *#]{0,9}(?:Q|Question|User|Human)(?: ?\d{1,3})?\**:.*", ""),
        (r"\\?(?:boxed|fbox) ?\{|(?i:<answer>)", f" {BOX} "),
        (r"\\(?:text[a-z]{0,6}|math[a-z]{2,4}|mbox)\b|\\[()\[\], ]|</?[a-z]{1,8} ?/?>", " "),
        (r"(?<=\])\(http[^()\s]{1,300}\)|\[\d{1,3}\]", ""),
        (r"(?m)^ {0,8}(?:\d{1,2}[.)]|[-*\u2022]|A:|[A-D]\)) +(?=\S)", ""),
        (r"(?i)\bI(?:'ll| will|'d| would)? (?:go with|choose|pick)\b|\bmy guess\b", "answer:"),
        (r"(?i)\b(?:none|no) other than\b|\b(?:without a|no) doubt\b|\bnot only\b", ""),
        (r"(?i)\b(?:many|some|most|people|you|often|one)(?: \w+){0,2} (?:think|believe|say|guess|"
         r"expect|thought)\b", "assume"),
    )
]  # fmt: skip
_MOST_OFFERS, _NEARBY = 40, 12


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
        return Phrase(value, any(same_math(value, key) or says(value, key) for key in keys))
    text = typed(text)
    if (bare := text.strip(" *.")) and bare.casefold() in (key.casefold() for key in keys):
        return Phrase(bare, True)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    reader = _Reader(text, question, tuple(keys))
    phrase = reader.yes_or_no() if _polarity(keys[0].casefold().strip(".")) else reader.answer()
    if phrase and not phrase.is_right and BOX in text:  # it may be typeset, as \mathrm{H_2O} is
        return Phrase(phrase.text, any(grade_math(response, key) for key in keys))
    return phrase


def _polarity(plain: str) -> str | None:
    return "yes" if plain in known.YES else "no" if plain in known.NO else None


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
        if claim is None or self._is_in_doubt(claim):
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
        """Read a yes or a no, or the question repeated as a statement."""
        said: list[tuple[int, str, str]] = []
        for at, clause in enumerate(self.clauses):
            last = clause.words[-1]
            is_stated = self._is_stated(clause)
            is_alone = len(clause.words) < 3 or clause.words[-2].plain in known.COPULAS
            if clause.sentence in self.questions or clause.joints[0] in known.ASIDES:
                continue
            if (polarity := _polarity(last.plain)) and (is_alone or is_stated):
                if not {"not", "or", "and"}.isdisjoint(clause.joints):
                    return None
                is_turned = is_stated or self._follows(at, known.CORRECTIONS | known.CONCLUSIONS)
                said.insert(0 if is_turned else len(said), (at, polarity, last.text))
            elif at == 0 and (polarity := _polarity(clause.words[0].plain)):
                if clause.words[1].plain in ("it", "they", "he", "she", "there", *known.ARTICLES):
                    said.append((at, polarity, clause.words[0].text))
        for at, clause in enumerate(self.clauses if not said else ()):
            repeats = self._coverage(clause) == 1 and not clause.offers
            if repeats and clause.sentence not in self.questions and not self._is_aside(clause):
                polarity = "no" if known.DENIALS.intersection(clause.joints) else "yes"
                said.append((at, polarity, polarity))
        if not said or self._is_in_doubt(_Claim(said[0][0], Offer((), GIVEN, False))):
            return None
        _, polarity, written = said[0]
        return Phrase(written, polarity == _polarity(self.keys[0].casefold().strip(".")))

    # Choosing a claim

    def _last_statement(self) -> int:
        """Find the last clause like "The answer is ..." that goes on to give one."""
        for at in reversed(range(len(self.clauses))):
            clause = self.clauses[at]
            if self._is_stated(clause) and clause.offers and not self._is_void(clause):
                return at
        return 0

    def _claims(self, start: int, *, is_strict: bool) -> list[_Claim]:
        """List each clause's best offer. Strictly, that must be of the kind that is asked for."""
        claims = []
        for at, clause in enumerate(self.clauses[start:], start):
            if self._is_void(clause):
                continue
            offers = [o for o in self._compared(clause)[:_MOST_OFFERS] if o.standing != APART]
            is_stated = at == start and self._is_stated(clause)
            if is_strict:
                offers = self._of_the_kind(offers) or (
                    offers if is_stated and clause.closer != "," else []
                )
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
        if places := [o for o in offers if " ".join(terms(self._written(o.words))) in self.regions]:
            return [offer._replace(standing=GIVEN) for offer in places]
        if self.regions and any(" ".join(terms(key)) in self.regions for key in self.keys):
            return [offer for offer in offers if self._is_key(offer.words)]
        return [o for o in offers if o.is_name or not self.wants_a_name or self._is_key(o.words)]

    def _numbers(self, offer: Offer) -> list[Offer]:
        """Narrow "eight long legs" to its number, and a date to its year."""
        words = offer.words
        if offer.is_name and not any(word.plain in known.MONTHS for word in words):
            return [offer] if self._is_key(words) else []
        found = [at for at, word in enumerate(words) if word.plain.lstrip("-")[:1].isdigit()]
        if not found:
            return [offer] if self._is_key(words) else []
        at = max(found, key=lambda at: len(words[at].plain)) if offer.is_name else found[0]
        size = 2 if [word.plain for word in words[at + 1 : at + 2]] == ["bc"] else 1
        return [Offer(words[at : at + size], min(offer.standing, TIED - 1), False)]

    def _compared(self, clause: Clause) -> list[Offer]:
        """Turn "Saturn is smaller than Jupiter" round, if the question asks which is larger."""
        if "than" in clause.joints and " or " in self.asked.text and clause.offers:
            is_lesser = any(word.plain in known.LESSER for word in clause.words)
            if is_lesser != bool(known.LESSER.intersection(terms(self.asked.text))):
                return [clause.offers[-1]._replace(standing=GIVEN)]
        return clause.offers

    def _chosen(self, claims: list[_Claim]) -> _Claim | None:
        """Take the first claim that answers directly, unless the reply then changes its mind."""
        chosen, best = None, -1
        for claim in claims:
            weight = self._weight(claim)
            is_plain = self._is_plain(claim)
            if is_plain and self._follows(claim.at, known.CORRECTIONS):
                chosen, best = claim, 4
            elif is_plain and best < 4 and self._follows(claim.at, known.CONCLUSIONS):
                chosen, best = claim, 3
            elif is_plain and best < 3 and self._follows(claim.at, known.CONTRASTS):
                chosen, best = claim, 3
            elif weight > best:
                chosen, best = claim, weight
        return chosen

    def _weight(self, claim: _Claim) -> int:
        """Rate how directly a claim answers the question, from 0 to 4."""
        clause, offer = self.clauses[claim.at], claim.offer
        if offer.standing >= TIED:
            return 0
        if self._is_stated(clause) and offer.standing == GIVEN:
            return 4
        if clause.is_bare and not any(word.role == "echo" for word in clause.words):
            # A lone word may also be a greeting, or a remark on what came before.
            is_a_sentence = clause.opener == "." and clause.closer in (".", "\n")
            if is_a_sentence or (clause.opener == "." and self._is_key(offer.words)):
                return 3 if claim.at == 0 or offer.is_name else 1
            return 2 if clause.opener == "." and offer.is_name and claim.at == 0 else 1
        is_pointed_at = clause.joints[0] in ("it", "that", *known.COPULAS) and self._is_plain(claim)
        if self._coverage(clause) >= 0.75 or (is_pointed_at and (offer.is_name or not claim.at)):
            return 3
        if not self.question and self._is_plain(claim):
            return 3 if claim.at == 0 else 1
        return 2 if self._coverage(clause) >= 0.5 and claim.at == 0 else 1

    def _is_plain(self, claim: _Claim) -> bool:
        """Tell whether a clause says nothing but its offer, as "it is Oslo" does."""
        clause, offer = self.clauses[claim.at], claim.offer
        is_last = offer.words[-1] is clause.words[-1]
        if not self.question and is_last and known.COPULAS.intersection(clause.joints):
            return offer.standing == GIVEN
        is_placed = known.PLACING.intersection(clause.joints) and self._coverage(clause) < 0.5
        return len(clause.offers) == 1 and offer.standing < TIED and not is_placed

    def _follows(self, at: int, cues: frozenset[str]) -> bool:
        """Tell whether a clause has one of the cues, or comes after one that stands alone."""
        before = self.clauses[at - 1] if at else None
        lead = before.joints if before and "_" not in before.joints else []
        return not cues.isdisjoint([*lead, *self.clauses[at].joints[:4]])

    def _coverage(self, clause: Clause) -> float:
        """Give the share of the question's words that a clause repeats."""
        asking = self.asked.asking
        repeated = asking.intersection(stem(word.plain) for word in clause.words if word.role)
        return len(repeated) / len(asking) if asking else 0

    def _is_stated(self, clause: Clause) -> bool:
        joints = clause.joints
        return BOX in joints or ("answer" in joints and not known.COPULAS.isdisjoint(joints))

    def _is_aside(self, clause: Clause) -> bool:
        first = clause.joints[0]
        is_relative = (
            first in known.RELATIVES and clause.opener != "." and not self._is_stated(clause)
        )
        return is_relative or first in known.ASIDES or clause.opener == "("

    def _is_void(self, clause: Clause) -> bool:
        """Tell whether a clause asks, denies, explains or reports what others believe."""
        if clause.sentence in self.questions or self._is_aside(clause):
            return True
        # The words of "Which city is not in Norway?" deny nothing when they are repeated.
        turning = (known.DENIALS | known.HEARSAY).intersection(clause.joints)
        if turning and self._coverage(clause) >= 0.5:
            turning -= set(terms(self.asked.text))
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
            if at > claim.at and self._takes_back(claim, clause):
                return True
        return False

    def _rivals(self, claim: _Claim, clause: Clause) -> bool:
        offer = clause.offers[0]
        is_alike = offer.is_name == claim.offer.is_name and offer.standing == GIVEN
        return len(clause.offers) == 1 and is_alike and clause.joints[0] not in known.RELATIVES

    def _takes_back(self, claim: _Claim, clause: Clause) -> bool:
        if known.DENIALS.isdisjoint(clause.joints) or len(clause.offers) > 1:
            return False
        if not clause.offers:
            return clause.joints[0] in ("that", "this", "which") and "_" not in clause.joints
        written = self._written(claim.offer.words), self._written(clause.offers[0].words)
        is_about_it = self._coverage(clause) >= 0.5 or clause.joints.count("_") <= len(
            claim.offer.words
        )
        return is_about_it and self._is_void(clause) and same_text(*written)

    def _listed_with(self, claim: _Claim) -> list[_Claim]:
        """Give the claim with the offers that stand beside it in a list, in their order."""
        members = [claim]
        while len(members) < _NEARBY and (other := self._neighbour(members[-1], 1)):
            members.append(other)
        while len(members) < 2 * _NEARBY and (other := self._neighbour(members[0], -1)):
            members.insert(0, other)
        first = self._written(claim.offer.words)
        others = [m for m in members if not same_text(self._written(m.offer.words), first)]
        return members if others else [claim]

    def _neighbour(self, member: _Claim, step: int) -> _Claim | None:
        """Find the next or the previous member of a list."""
        if not 0 <= (at := member.at + step) < len(self.clauses):
            return None
        clause = self.clauses[at]
        offers = self._of_the_kind(clause.offers) if self.wants_a_number else clause.offers
        if not offers or self._is_stated(clause) > (BOX in clause.joints or step < 0):
            return None
        other = _Claim(at, offers[0 if step > 0 else -1])
        left, right = sorted((member, other), key=lambda claim: claim.at)
        first, second = self.clauses[left.at], self.clauses[right.at]
        if second.joints[0] == "or":
            return other
        if left.offer.is_name != right.offer.is_name and left.offer.words[0] is not first.words[0]:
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
        is_a_greeting = first.opener == "." and first.is_bare and first.closer == "!"
        return second.words[0] is right.offer.words[0] and not is_a_greeting

    def _lies_in(self, inner: Offer, outer: Offer) -> bool:
        """Tell whether the second of two names can be where the first is, as in "Rome, Italy"."""
        names = [" ".join(terms(self._written(offer.words))) for offer in (inner, outer)]
        small, large = (
            [n for n, kind in enumerate(known.REGIONS) if name in kind] for name in names
        )
        if large == [0] and known.COUNTRIES.intersection(terms(self.asked.text)) - _HAVE_STATES:
            return False  # "Paris, Texas" is not the capital of France
        return bool(large) and (min(small, default=-1) < max(large) or names[0] in _ALSO_CITIES)

    def _written(self, words: Sequence[Word]) -> str:
        return (
            " ".join(self.text[words[0].start : words[-1].end][: LONGEST + 1].split())
            if words
            else ""
        )

    def _is_key(self, words: Sequence[Word]) -> bool:
        written = self._written(words)
        return any(
            says(written, key, self.asked.text)
            or (key.isalpha() and not is_verbal(key) and same_math(written, key))
            for key in self.keys
        )


_HAVE_STATES = frozenset(("america", "us", "usa", "canada", "australia"))
_ALSO_CITIES = ("washington", "new york")
