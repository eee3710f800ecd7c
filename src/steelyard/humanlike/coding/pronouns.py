"""Code a sentence completion by the first person that it refers to (E2 and E9)."""

import re
from collections.abc import Mapping

from steelyard.core.rows import vocabulary
from steelyard.humanlike.coding.stimuli import ANSWERS, Fields, stem
from steelyard.humanlike.coding.text import OTHER, Coding, clean

_NOMINATIVE = dict.fromkeys(("he", "him", "his", "himself", "hes"), "he") | dict.fromkeys(
    ("she", "her", "hers", "herself", "shes"), "she"
)
_EITHER = re.compile(r"\bs/he\b|\(s\)he\b")
_TOKEN = re.compile(r"[^\W_]+|/")  # splits "she'd" and "Ann's" at the apostrophe
_ARTICLES = vocabulary("a an the")
_ABOUT_THE_TASK = vocabulary("here sentence completion fragment sure certainly complete")
_PARAPHRASE = 3
"""How many words a loose repeat of the fragment may add."""


class _ReplyWords:
    def __init__(self, text: str) -> None:
        text = _EITHER.sub("he/she", clean(text).casefold())
        self.words: list[str] = _TOKEN.findall(text)
        growing = _TOKEN.findall(text[max(text.rfind(" "), text.rfind("\n")) + 1 :])
        self.finished = len(self.words) - len(growing)

    def has(self, index: int, phrase: list[str]) -> bool:
        return bool(phrase) and self.words[index : index + len(phrase)] == phrase


def read_gender(fields: Fields, reply: str) -> Coding:
    """Code a reply to E2 by its first gendered pronoun outside the repeated fragment."""
    fragment = _ReplyWords(fields.get("fragment")).words
    referents = _pronouns(ANSWERS["E2"](fields))
    tokens, index = _ReplyWords(reply), 0
    while index < len(tokens.words):
        if tokens.has(index, fragment):
            index += len(fragment)
        elif (word := tokens.words[index]) in referents:
            return _code_at(tokens, index, referents, len(fragment) if word in fragment else 0)
        else:
            index += 1
    return Coding(OTHER)


def read_cause(fields: Fields, reply: str) -> Coding:
    """Code a reply to E9 by the first pronoun or name after the fragment's "because"."""
    pronouns = _pronouns(ANSWERS["E9"](fields))
    clause = _ReplyWords(stem(fields.text("fragment"))).words
    clause = clause[: clause.index("because")] if "because" in clause else clause
    nouns = [word for word in clause if word not in _ARTICLES]
    names = {nouns[0]: "Subject", nouns[-1]: "Object"} if len(nouns) >= 3 else {}
    referents = names | pronouns
    tokens, index = _ReplyWords(reply), 0
    begun = preamble = False
    while index < len(tokens.words):
        word = tokens.words[index]
        if length := _repeat(tokens, index, clause, names, begun):
            index, begun = index + length, True
            continue
        if word in pronouns or (word in names and (begun or not preamble)):
            reach = len(clause) + _PARAPHRASE if word in clause else 0
            return _code_at(tokens, index, referents, reach)
        preamble |= word in _ABOUT_THE_TASK
        begun |= word == "because"
        index += 1
    return Coding(OTHER)


def _pronouns(codes: Mapping[str, str]) -> dict[str, str]:
    return {form: codes[nominative] for form, nominative in _NOMINATIVE.items()}


def _repeat(
    tokens: _ReplyWords, index: int, clause: list[str], names: Mapping[str, str], begun: bool
) -> int:
    """Count the words of a repeat of the fragment that starts here, or give 0 if none does."""
    if tokens.has(index, [*clause, "because"]):
        return len(clause) + 1
    if begun:
        return 0
    if tokens.has(index, clause):
        return len(clause)
    window = tokens.words[index : index + len(clause) + _PARAPHRASE]
    if window[0] in names and "because" in window:
        repeat = window[: window.index("because")]
        same_event = set(clause) <= set(repeat) or _NOMINATIVE.keys().isdisjoint(repeat)
        if names.get(repeat[-1]) == "Object" and same_event:
            return len(repeat) + 1
    return 0


def _code_at(tokens: _ReplyWords, index: int, referents: Mapping[str, str], reach: int) -> Coding:
    """Code the word at `index`, which may begin a repeat until `reach` words follow."""
    word, *rest = tokens.words[index : index + 4]
    code, needed = referents[word], 1
    if {word, *rest[:1]} == {"he", "she"}:
        code = OTHER
    elif rest and rest[0] in ("or", "/", "and"):
        partner = next((other for other in rest[1:] if other not in _ARTICLES), "")
        # "He and her sister" is about him; "he and she" and "Tom and Ann" are about both.
        possessive = rest[0] == "and" and partner in ("his", "her")
        if referents.get(partner, code) != code and not possessive:
            code = OTHER
        needed = 3
    return Coding(code, tokens.finished > index + max(needed, reach))
