"""Code an associate of an ambiguous word by the sense that it belongs to (E4)."""

import re
from functools import lru_cache

from steelyard.core.rows import vocabulary
from steelyard.humanlike.coding.stimuli import Fields
from steelyard.humanlike.coding.text import (
    OTHER,
    Coding,
    clean,
    sentences,
    visible,
    without_echoes,
    words,
)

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
