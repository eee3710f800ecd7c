"""Tells a double object ("gave her the book") from a prepositional one ("gave the book to her").

It reads the words after the verb from left to right. A second noun phrase directly after the first
makes a double object; "to" and a recipient make a prepositional one.
"""

from collections.abc import Sequence

from steelyard.humanlike.coding import lexicon as lex
from steelyard.humanlike.coding.clause import Clause
from steelyard.humanlike.coding.reading import OTHER


def structure(completion: str, given_object: Sequence[str] = ()) -> str:
    """`PO`, `DO` or `Other`. `given_object` is what the fragment already holds after the verb."""
    clause = Clause(given_object, completion)
    if clause.word(0) in lex.FUNCTION_WORDS and clause.word(0) != "that":
        return OTHER
    head = None  # of the first object, once a preposition or "and" has followed it
    linked = False
    for index in range(1, len(clause)):
        word = clause.word(index)
        person = clause.is_person(index - 1 if head is None else head)
        if word == "to":
            return "PO" if _is_recipient(clause, index + 1, person) else OTHER
        if word in lex.RELATIVES or word in lex.SUBJECT_PRONOUNS:
            return _after_relative(clause, index, person)
        if _ends_objects(clause, index, linked):
            return OTHER
        if _starts_object(clause, index, person, adjacent=head is None):
            return "DO"
        if word in lex.PREPOSITIONS or word in lex.LINKS:
            head = index - 1 if head is None else head
            linked |= word in lex.LINKS
    return OTHER


def _ends_objects(clause: Clause, index: int, linked: bool) -> bool:
    word = clause.word(index)
    if word in lex.PARTICLES or word in lex.PAST_VERBS:
        return linked or clause.is_noun(index - 1)
    return word in lex.BREAKS or (linked and clause.is_past(index))


def _starts_object(clause: Clause, index: int, after_person: bool, *, adjacent: bool) -> bool:
    word, phrase = clause.word(index), clause.phrase(index)
    if not phrase or clause.is_time(index):
        return False
    if word not in lex.OPENERS and not word[0].isdigit():
        return adjacent and _starts_bare_object(clause, index, after_person)
    after_her = index == 1 and clause.word(0) == "her" and word not in lex.NUMBERS
    if not (clause.is_noun(index - 1) or after_her or index == clause.start):
        return False
    # "the vase the director had bought" is one object.
    relative = any(clause.is_past(index + at) for at in range(2, len(phrase)))
    return after_person or (adjacent and not relative)


def _starts_bare_object(clause: Clause, index: int, after_person: bool) -> bool:
    """An object without a determiner, which is hard to tell from the rest of a compound."""
    word, before, phrase = clause.word(index), clause.word(index - 1), clause.phrase(index)
    if clause.is_adverb(index) or clause.is_participle(index):
        return False
    if index == clause.start or (after_person and before in lex.PERSON_PRONOUNS):
        return True
    if clause.is_person(index) or word.endswith("'s"):
        return False
    if not after_person:
        doer = index > 1 and before.removesuffix("s").endswith(("er", "or", "ar", "ant", "ee"))
        described = len(phrase) > 1 and lex.is_adjective(word) and not lex.is_adjective(before)
        if not (doer and (word in lex.MASS_THEMES or described)):
            return False
    # "the visitor log to the inspector" holds a compound; "the man directions to a bank" does not.
    end = index + len(phrase)
    return clause.word(end) != "to" or not (
        clause.holds_person(end + 1) or len(clause.phrase(end + 1)) == 1 < index
    )


def _is_recipient(clause: Clause, index: int, object_is_person: bool) -> bool:
    word = clause.word(index)
    if word in lex.FUNCTION_WORDS:
        return word in ("that", "whom")
    if clause.is_infinitive(index):
        return False
    if object_is_person and clause.word(0) != "them":  # "showed the guests to their seats"
        return clause.holds_person(index)
    return True


def _after_relative(clause: Clause, index: int, after_person: bool) -> str:
    if after_person and clause.word(index) == "that" and len(clause.phrase(index + 1)) == 1:
        return OTHER if clause.is_past(index + 1) else "DO"  # "him that book"
    for at in range(index + 1, len(clause)):
        word = clause.word(at)
        if word in lex.BREAKS or word == "and" or clause.word(0) == "that":
            break
        if after_person and word == clause.word(index - 1) == ",":  # "the man, who fell, a seat"
            return "DO" if clause.word(at + 1) in lex.OPENERS else OTHER
        if not after_person and word == "to" and not clause.is_infinitive(at + 1):
            return "PO" if clause.holds_person(at + 1) else OTHER
    return OTHER
