"""Code a free reply by one word: its first pronoun or name (E2 and E9), or its associate (E4)."""

import re
from collections.abc import Mapping
from functools import lru_cache

from steelyard.core.rows import vocabulary
from steelyard.humanlike.coding.inputs import (
    ANSWERS,
    OTHER,
    Coding,
    Fields,
    clean,
    sentences,
    stem,
    visible,
    without_echoes,
    words,
)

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


_CLOSING_QUOTE = re.compile(r'\A\s*+([^"\n]*[^"\s:(*])"')
_LEAD_IN = re.compile(
    r":|\b(?:mind|word|associat\w+|answer|of|with \w+) (?:is|was|would be)\b|"
    r"\b(?:think of|thought of|reminds me of|i'd say|would say|go with|associate \w+ with)\b"
)
_COMMENTARY = re.compile(r"[(;]| - |\b(?:because|since|as in|which|although|though)\b")
_DENIED = re.compile(r"(?:\b(?:not|rather than|instead of)|n't)\b(?:(?!\bbut\b)[^,;:]){0,60}")
_EMPTY = vocabulary("""
    a an the i i'd i'm my me it it's is of to for and or but so that this sure ok okay certainly
    course well hmm um alright here here's word words first comes mind associate associated
    association answer response sentence cue got understood thanks great maybe probably
""")
_IRREGULAR = {
    "men": "man", "women": "woman", "children": "child", "feet": "foot", "teeth": "tooth",
    "mice": "mouse", "geese": "goose", "people": "person",
}  # fmt: skip
_LONGEST_ASSOCIATE = 3


def read_associate(fields: Fields, reply: str) -> Coding:
    """Code the associate as 1 if it is listed under the primed sense, or 0 under the other."""
    primed, unprimed = fields.words("primed_words"), fields.words("unprimed_words")
    if not primed and not unprimed:
        raise fields.missing("primed_words", "unprimed_words")
    cue = _singulars(fields.text("cue").casefold())
    senses = _senses(primed, unprimed)
    # A base model continues an open quotation, which its closing mark ends.
    text = clean(_CLOSING_QUOTE.sub("\\1\n", visible(reply)))
    in_passing: set[str] = set()
    for sentence in sentences(without_echoes(text, [fields.get("prime")]).casefold()):
        alone = words(sentence.text)
        if len(alone) == 1 and (codes := _codes(alone, cue, senses)):
            return Coding(_only(codes), sentence.finished)
        said, introduced = _offered(sentence.text, cue)
        codes = _codes(said, cue, senses)
        content = sum(_is_content(word, cue) for word in said)
        if introduced:
            answers = bool(codes) or 0 < content <= _LONGEST_ASSOCIATE
        else:
            answers = content > 0 and len(said) <= _LONGEST_ASSOCIATE + 1
        if answers:
            return Coding(_only(codes), sentence.finished)
        in_passing |= codes
    return Coding(_only(in_passing))


def _offered(sentence: str, cue: frozenset[str]) -> tuple[list[str], bool]:
    """Find the words offered as the associate, and whether a lead-in announces them."""
    for part in _COMMENTARY.split(_DENIED.sub(" ", sentence)):
        *lead_in, offer = _LEAD_IN.split(part)
        if any(_is_content(word, cue) for word in words(offer)):
            return words(offer), bool(lead_in)
        heading = words(lead_in[0]) if lead_in else []
        if len(heading) == 1 and _is_content(heading[0], cue):  # "River: bank"
            return heading, False
    return [], False


def _is_content(word: str, cue: frozenset[str]) -> bool:
    return word not in _EMPTY and not word.isdigit() and cue.isdisjoint(_singulars(word))


def _codes(said: list[str], cue: frozenset[str], senses: dict[str, set[str]]) -> set[str]:
    said = [part for word in said for part in word.removesuffix("'s").split("-")]
    codes: set[str] = set()
    index = 0
    while index < len(said):
        for length in range(_LONGEST_ASSOCIATE, 0, -1):
            forms = _singulars(" ".join(said[index : index + length]))
            incidental = len(said) > 1 and not _EMPTY.isdisjoint(forms)  # "the word ..."
            if cue.isdisjoint(forms) and not incidental and (listed := forms & senses.keys()):
                codes.update(*(senses[form] for form in listed))
                break
        index += length
    return codes


@lru_cache(maxsize=1024)
def _senses(primed: tuple[str, ...], unprimed: tuple[str, ...]) -> dict[str, set[str]]:
    senses: dict[str, set[str]] = {}
    for code, listed in (("1", primed), ("0", unprimed)):
        for entry in listed:
            for form in _singulars(" ".join(words(entry.replace("-", " ")))):
                senses.setdefault(form, set()).add(code)
    return senses


def _singulars(word: str) -> frozenset[str]:
    """Give the word, and whatever it may be the plural of."""
    forms = {word, _IRREGULAR.get(word, word)}
    if word.endswith("s") and not word.endswith("ss") and len(word) > 3:
        forms.add(word[:-1])
        if word.endswith(("ses", "xes", "zes", "ches", "shes", "oes")):
            forms.add(word[:-2])
        if word.endswith("ies"):
            forms.add(word[:-3] + "y")
        if word.endswith("ves"):
            forms |= {word[:-3] + "f", word[:-3] + "fe"}
    return frozenset(forms)


def _only(codes: set[str]) -> str:
    return next(iter(codes)) if len(codes) == 1 else OTHER
