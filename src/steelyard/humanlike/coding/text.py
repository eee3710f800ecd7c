"""Prepare a reply for coding: drop its reasoning and markup, and find its words and sentences.

No step here changes a finished sentence when more text arrives, so a coder can decide
early. The one exception is a closing think tag that was never opened.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from steelyard.models.generation.thinking import outside_thinking

OTHER = "Other"
"""The code of a reply that gives both answers or neither, refuses, or is empty."""

_BREAK = re.compile(r"<\|\w{1,30}\|>|</s>|<br/?>|<end_of_turn>|\[/?INST\]|\\n|\r")
_MARKUP = re.compile(r"</?\w{1,12}>|<[/|]?\w{0,30}\|?\Z|\\(?:boxed|text(?:bf)?)|(?<!\w)'|'(?!\w)")
_CHARACTERS = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bc\u00b4", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"')
    | dict.fromkeys("\u2013\u2014\u2192", " - ")
    | dict.fromkeys("\u2010\u2011", "-")
    | dict.fromkeys("\u200b\ufeff", "")
)
_ORNAMENTS = str.maketrans(dict.fromkeys('*`"~{}[]$\\', "") | dict.fromkeys("_>|\u2022\t", " "))
_ELLIPSIS = re.compile(r"\.{2,}")
_END = re.compile(r"\n|[!?](?= )|(?<!\bmr)(?<!\bmrs)(?<!\bms)(?<!\bdr)(?<!\bvs)\.(?= )", re.I)
_WORD = re.compile(r"[^\W_]+(?:['-][^\W_]+)*")

ELLIPSIS = "\u2026"
_NEXT_TRIAL = re.compile(r"\W*(?:question|q|user|human|sentence|passage) ?\d* ?:", re.I)
_FORMALITIES = re.compile(
    r"sure|ok|okay|certainly|of|course|or|here|it|is|the|text|passage|sentence|question|\d+"
)


class Coding(NamedTuple):
    """The code that a coder gives to a reply."""

    code: str
    decided: bool = False
    """Whether the code stands whatever text is appended to the reply."""


class Sentence(NamedTuple):
    """A sentence or a line of a reply. The last one may still be unfinished."""

    text: str
    finished: bool


def visible(reply: str) -> str:
    """Remove the reasoning from a reply, and replace typographic characters with plain ones."""
    return unicodedata.normalize("NFKC", outside_thinking(reply).translate(_CHARACTERS))


def clean(reply: str) -> str:
    """Remove reasoning, markdown, tags and quotation marks from a reply."""
    text = _MARKUP.sub("", _BREAK.sub("\n", visible(reply))).translate(_ORNAMENTS)
    return re.sub(r"[^\S\n]+", " ", _ELLIPSIS.sub(f" {ELLIPSIS} ", text))


def sentences(text: str) -> Iterator[Sentence]:
    """Split text into sentences and lines, skipping blank ones. An ellipsis ends neither."""
    start = 0
    for end in _END.finditer(text):
        if sentence := text[start : end.end()].strip():
            yield Sentence(sentence, True)
        start = end.end()
    if text[start:].strip():
        yield Sentence(text[start:].lstrip(), False)


def words(text: str) -> list[str]:
    """List the words of a text in lower case."""
    return _WORD.findall(text.casefold())


def has_substance(sentence: str) -> bool:
    """Tell whether a sentence says more than a formality such as "Sure, here it is"."""
    return not all(map(_FORMALITIES.fullmatch, words(sentence)))


def starts_next_trial(sentence: str) -> bool:
    """Tell whether a sentence opens an invented next question, as base models write them."""
    label = _NEXT_TRIAL.match(sentence)
    return label is not None and has_substance(sentence[label.end() :])


def without_echoes(text: str, shown: Iterable[str]) -> str:
    """Put an ellipsis wherever the text repeats a sentence that the model was `shown`."""
    for passage in shown:
        for echo in _echoes(passage):
            text = echo.sub(f" {ELLIPSIS} ", text)
    return text


@lru_cache(maxsize=4096)
def _echoes(passage: str) -> tuple[re.Pattern[str], ...]:
    echoes = []
    for sentence, _ in sentences(clean(passage)):
        said = words(sentence)
        spelled = r"\b" + "[ ,;:/()-]{1,4}".join(map(re.escape, said)) + r"\b"
        if sentence.endswith("?"):  # not the end of "the man who had a cane"
            spelled = rf"{spelled}\?|(?<![a-z,] ){spelled}"
        if len(said) >= 3:  # anything shorter may be the answer
            echoes.append(re.compile(spelled, re.I))
    return tuple(echoes)
