"""What every coder does first: drop reasoning and markup, and find words and sentences.

No step here changes a finished sentence when more text arrives, which is what lets a coder decide
early. The one exception is a closing think tag that was never opened.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

_THINK = re.compile(r"<(/?)(?:think|thinking|thought|reasoning)>|\[(/?)THINK\]", re.I)
_BREAK = re.compile(r"<\|\w{1,30}\|>|</s>|<br/?>|<end_of_turn>|\[/?INST\]|\\n|\r")
_MARKUP = re.compile(r"</?\w{1,12}>|\\(?:boxed|text(?:bf)?)|(?<!\w)'|'(?!\w)")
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
NEXT_QUESTION = re.compile(r"\W*(?:question|q|user|human|sentence|passage) ?\d* ?:", re.I)
"""A base model that has answered goes on to invent the next trial."""


class Sentence(NamedTuple):
    text: str
    finished: bool


def visible(reply: str) -> str:
    """The reply without its reasoning, in plain characters."""
    kept: list[str] = []
    start, thinking = 0, False
    for tag in _THINK.finditer(reply):
        closes = bool(tag[1] or tag[2])
        if closes and not thinking:  # the chat template opened it
            kept.clear()
        elif not thinking:
            kept.append(reply[start : tag.start()])
        start, thinking = tag.end(), not closes
    if not thinking:
        kept.append(reply[start:])
    return unicodedata.normalize("NFKC", "\n".join(kept).translate(_CHARACTERS))


def clean(reply: str) -> str:
    """The visible reply without markdown, tags or quotation marks."""
    text = _MARKUP.sub("", _BREAK.sub("\n", visible(reply))).translate(_ORNAMENTS)
    return re.sub(r"[^\S\n]+", " ", _ELLIPSIS.sub(f" {ELLIPSIS} ", text))


def sentences(text: str) -> Iterator[Sentence]:
    """Sentences and lines, less the blank ones. An ellipsis ends neither."""
    start = 0
    for end in _END.finditer(text):
        if sentence := text[start : end.end()].strip():
            yield Sentence(sentence, True)
        start = end.end()
    if text[start:].strip():
        yield Sentence(text[start:].lstrip(), False)


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def finished_words(text: str) -> list[str]:
    """The words that white space has followed, so that they cannot grow."""
    return words(text[: max(text.rfind(" "), text.rfind("\n"), 0)])


def vocabulary(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


def without_echoes(text: str, shown: Iterable[str]) -> str:
    """The text less each sentence of the stimulus that it repeats word for word."""
    for passage in shown:
        for echo in _echoes(passage):
            text = echo.sub(" ", text)
    return text


@lru_cache(maxsize=4096)
def _echoes(passage: str) -> tuple[re.Pattern[str], ...]:
    spelled = (words(sentence.text) for sentence in sentences(clean(passage)))
    return tuple(
        re.compile(rf"\b{'[ ,;:/()-]{1,4}'.join(map(re.escape, sentence))}\b\??", re.I)
        for sentence in spelled
        if len(sentence) >= 3  # anything shorter may be the answer
    )
