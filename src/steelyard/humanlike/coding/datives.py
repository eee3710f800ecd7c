"""Tells a double object ("gave her the book") from a prepositional one ("gave the book to her").

It reads the words after the verb from left to right. A second noun phrase directly after the first
makes a double object; "to" and a recipient make a prepositional one.
"""

import re
from collections.abc import Sequence

from steelyard.humanlike.coding import lexicon as lex
from steelyard.humanlike.coding.reading import OTHER

_TOKEN = re.compile(r"[^\W_]+(?:['-][^\W_]+)*|(?<!\d),|[;:(]| - ")
_BREAKS = lex.CONJUNCTIONS | {";", ":", "(", " - "}
_LINKS = frozenset({"and", "or", ","})
_OPENERS = lex.DETERMINERS | lex.NUMBERS | lex.THING_PRONOUNS
_FUNCTION_WORDS = (
    _BREAKS | _LINKS | lex.PREPOSITIONS | lex.PARTICLES | lex.RELATIVES | lex.SUBJECT_PRONOUNS
) | {"to", ""}
_LONGEST_CLAUSE = 60


def structure(completion: str, given_object: Sequence[str] = ()) -> str:
    """`PO`, `DO` or `Other`. `given_object` is what the fragment already holds after the verb."""
    written = [*given_object, *_TOKEN.findall(completion)][:_LONGEST_CLAUSE]
    return _Clause(written, len(given_object)).structure()


class _Clause:
    def __init__(self, written: list[str], given: int) -> None:
        self._written = written
        self._words = [word.casefold() for word in written]
        self._given = given

    def structure(self) -> str:
        if self._word(0) in _FUNCTION_WORDS - {"that"}:
            return OTHER
        head = None  # of the first object, once something else has begun
        linked = False
        for index in range(1, len(self._words)):
            word = self._word(index)
            to_person = self._is_person(index - 1 if head is None else head)
            if word == "to":
                return "PO" if self._is_recipient(index + 1, to_person) else OTHER
            if word in _BREAKS or (word in lex.PARTICLES and self._is_noun(index - 1)):
                return OTHER
            if word in lex.RELATIVES or word in lex.SUBJECT_PRONOUNS:
                return self._after_relative(index, to_person)
            if (
                (linked
                and self._is_past(index))
                or (word in lex.PAST_VERBS
                and self._is_noun(index - 1))
            ):
                return OTHER
            if self._starts_object(index, to_person, head is None):
                return "DO"
            if word in lex.PREPOSITIONS or word in _LINKS:
                head = index - 1 if head is None else head
                linked |= word in _LINKS
        return OTHER

    def _starts_object(self, index: int, after_person: bool, adjacent: bool) -> bool:
        word = self._word(index)
        phrase = self._phrase(index)
        if not phrase or self._is_time(phrase):
            return False
        if word in _OPENERS or word[0].isdigit():
            after_her = index == 1 and self._word(0) == "her" and word not in lex.NUMBERS
            if not (self._is_noun(index - 1) or after_her or index == self._given):
                return False
            # "the vase the director had bought" is one object.
            relative = any(self._is_past(index + at) for at in range(2, len(phrase)))
            return after_person or (adjacent and not relative)
        if not adjacent or self._is_adverb(index) or self._is_participle(index, phrase):
            return False
        if index == self._given or self._word(index - 1) in lex.PERSON_PRONOUNS:
            return True
        if self._is_person(index) or word.endswith("'s"):
            return False
        doer = self._word(index - 1).endswith(("er", "or", "ers", "ors")) and index > 1
        if not (after_person or (doer and word in lex.MASS_THEMES)):
            return False
        # In "the visitor log to the inspector" the two nouns are a compound.
        end = index + len(phrase)
        return not (self._word(end) == "to" and self._holds_person(end + 1))

    def _is_recipient(self, index: int, object_is_person: bool) -> bool:
        word = self._word(index)
        if word in _FUNCTION_WORDS - {"that", "whom"} or word in lex.BASE_VERBS:
            return False
        if object_is_person and self._word(0) != "them":  # "showed the guests to their seats"
            return self._holds_person(index)
        if word in _OPENERS or self._is_person(index):
            return True
        return not (
            self._is_adverb(index) or self._word(index + 1) in _OPENERS | lex.PERSON_PRONOUNS
        )

    def _after_relative(self, index: int, after_person: bool) -> str:
        if after_person:
            demonstrative = self._word(index) == "that" and len(self._phrase(index + 1)) == 1
            return "DO" if demonstrative and not self._is_past(index + 1) else OTHER
        for at in range(index + 1, len(self._words)):
            if self._word(at) in _BREAKS or self._word(at) == "and":
                break
            if self._word(at) == "to" and self._word(at + 1) not in lex.BASE_VERBS:
                return "PO" if self._holds_person(at + 1) and self._word(0) != "that" else OTHER
        return OTHER

    def _word(self, index: int) -> str:
        return self._words[index] if 0 <= index < len(self._words) else ""

    def _phrase(self, index: int) -> list[str]:
        """The words from here to the next function word."""
        end = index
        while self._word(end) not in _FUNCTION_WORDS:
            end += 1
        return self._words[index:end]

    def _holds_person(self, index: int) -> bool:
        phrase = self._phrase(index)
        return phrase == ["her"] or any(self._is_person(index + at) for at in range(len(phrase)))

    def _is_person(self, index: int) -> bool:
        word = self._word(index)
        if lex.is_person(word):
            return True
        # A capital marks a name only where no article precedes it: not in "the Bible stories".
        named = self._written[index].istitle() and word not in _OPENERS | _FUNCTION_WORDS
        start = (
            all(other.istitle() for other in self._written[:index]) or self._word(index - 1) == "to"
        )
        return (
            named
            and start
            and self._word(0 if self._word(index - 1) != "to" else index) not in _OPENERS
        )

    def _is_noun(self, index: int) -> bool:
        word = self._word(index)
        if self._is_person(index) or word in lex.THING_PRONOUNS:
            return True
        if word in _FUNCTION_WORDS or word in _OPENERS or word in lex.NEVER_HEADS:
            return False
        verbal = word.endswith(("ing", "ed")) and self._word(index - 1) not in _OPENERS
        return not (verbal or word.endswith("'s") or self._is_adverb(index))

    def _is_adverb(self, index: int) -> bool:
        word = self._word(index)
        looks_like_one = word.endswith("ly") and len(word) > 5 and not lex.is_person(word)
        return looks_like_one or word in lex.ADVERBS

    def _is_past(self, index: int) -> bool:
        word = self._word(index)
        regular = word.endswith("ed") and len(word) > 4 and self._word(index - 1) not in _OPENERS
        attributive = self._word(index - 1) == "," and self._word(index + 1) not in (
            _FUNCTION_WORDS | _OPENERS
        )
        return word in lex.PAST_VERBS or (regular and not attributive)

    def _is_participle(self, index: int, phrase: list[str]) -> bool:
        """As in "the letter demanding change" and "the man packing", not "him used books"."""
        word = self._word(index)
        if word.endswith("ed") and len(word) > 4:
            return len(phrase) == 1 or phrase[1] in _OPENERS
        after_pronoun = self._word(index - 1) in lex.PERSON_PRONOUNS
        return word.endswith("ing") and not (after_pronoun and len(phrase) > 1)

    @staticmethod
    def _is_time(phrase: list[str]) -> bool:
        pointers = {"this", "last", "next", "every", "each", "all", "following", "same", "other"}
        pointers |= {"one", "many", "several"}
        return phrase[-1] in lex.TIMES and not pointers.isdisjoint(phrase[:-1])
