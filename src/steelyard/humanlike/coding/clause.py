"""The words after a verb, with a guess at each one's class from its form and its neighbours."""

import re
from collections.abc import Sequence

from steelyard.humanlike.coding import lexicon as lex

_TOKEN = re.compile(r"[^\W_]+(?:['-][^\W_]+)*|(?<!\d),|[;:(]| - ")
_LONGEST = 60


class Clause:
    def __init__(self, given: Sequence[str], completion: str) -> None:
        self._written = [*given, *_TOKEN.findall(completion)][:_LONGEST]
        self._words = [word.casefold() for word in self._written]
        self.start = len(given)
        """Where the completion takes over from the fragment."""

    def __len__(self) -> int:
        return len(self._words)

    def word(self, index: int) -> str:
        """In lower case; empty outside the clause."""
        return self._words[index] if 0 <= index < len(self) else ""

    def phrase(self, index: int) -> list[str]:
        """The words from here to the next function word."""
        end = index
        while self.word(end) not in lex.FUNCTION_WORDS:
            end += 1
        return self._words[index:end]

    def holds_person(self, index: int) -> bool:
        phrase = self.phrase(index)
        return phrase == ["her"] or any(self.is_person(index + at) for at in range(len(phrase)))

    def is_person(self, index: int) -> bool:
        if self.word(index) in lex.PERSON_PRONOUNS:
            return self.word(index - 1) not in ("thank", "love")
        return lex.is_person(self.word(index)) or self._is_name(index)

    def is_noun(self, index: int) -> bool:
        """Whether a noun phrase can end here."""
        word = self.word(index)
        if self.is_person(index) or word in lex.THING_PRONOUNS:
            return True
        if word in lex.FUNCTION_WORDS or word in lex.OPENERS or word in lex.NEVER_HEADS:
            return False
        verbal = word.endswith(("ing", "ed")) and self.word(index - 1) not in lex.OPENERS
        return not (verbal or word.endswith("'s") or self.is_adverb(index))

    def is_adverb(self, index: int) -> bool:
        word = self.word(index)
        looks_like_one = word.endswith("ly") and len(word) > 5 and not lex.is_person(word)
        return looks_like_one or word in lex.ADVERBS

    def is_past(self, index: int) -> bool:
        word, before = self.word(index), self.word(index - 1)
        modifies = before in lex.OPENERS or (before == "," and self.is_noun(index + 1))
        return word in lex.PAST_VERBS or (_is_regular_past(word) and not modifies)

    def is_participle(self, index: int) -> bool:
        """As in "the letter demanding change" and "the man packing", not "him used books"."""
        phrase = self.phrase(index)
        if _is_regular_past(phrase[0]):
            return len(phrase) == 1 or phrase[1] in lex.OPENERS
        after_pronoun = self.word(index - 1) in lex.PERSON_PRONOUNS
        return phrase[0].endswith("ing") and not (after_pronoun and len(phrase) > 1)

    def is_infinitive(self, index: int) -> bool:
        """Whether the word after "to" is a verb."""
        word, following = self.word(index), self.word(index + 1)
        if word in lex.OPENERS or self.is_person(index):
            return False
        if word in lex.BASE_VERBS or word.endswith(lex.VERB_ENDINGS):
            return True
        if word.endswith("s") and not word.endswith("ss"):
            return False
        if following in lex.OPENERS or following in lex.PERSON_PRONOUNS:
            return True
        # "to attract buyers", but "to hungry guests" and "to museum staff".
        return following.endswith("s") and not lex.is_modifier(word) and self.is_noun(index + 1)

    def is_time(self, index: int) -> bool:
        *before, head = self.phrase(index)
        return head in lex.TIMES and not lex.TIME_POINTERS.isdisjoint(before)

    def _is_name(self, index: int) -> bool:
        """A run of capitalised words that is a whole argument: not in "the Bible stories"."""
        start = index
        while self._is_capitalised(start):
            start -= 1
        if start == index or self.word(start) not in ("", "to", "and"):
            return False
        return start >= 0 or self.word(index + 1) not in ("to", "")

    def _is_capitalised(self, index: int) -> bool:
        word = self.word(index)
        ordinary = word in lex.OPENERS or word in lex.FUNCTION_WORDS or word.endswith("'s")
        return not ordinary and self._written[index].istitle()


def _is_regular_past(word: str) -> bool:
    return word.endswith("ed") and len(word) > 4
