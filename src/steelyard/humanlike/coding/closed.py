"""Codes a reply to a closed question: the first sentence that firmly asserts an answer decides."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from steelyard.humanlike.coding import spellings
from steelyard.humanlike.coding.assertion import FIRST_MARK, MARK, MARKS, claim
from steelyard.humanlike.coding.reading import OTHER, Reading
from steelyard.humanlike.coding.text import (
    Sentence,
    clean,
    has_substance,
    sentences,
    starts_next_trial,
    vocabulary,
    without_echoes,
    words,
)

_FILLERS = vocabulary("a an the or and maybe perhaps possibly actually wait no sorry")
_RETRACTION = re.compile(r"\b(?:actually|wait|sorry)\b")
_LIST_NUMBER = re.compile(rf"(?<![\w.])\(?\d[.):] *(?=[\u2026 ]{{0,12}}(?:the )?{MARK})", re.I)
_NUMBER_STOP = re.compile(r"\d\W{0,3}\.")
_LAST_PIECE = re.compile(r"(?<!\S)\S+\Z")


def read_choice(
    answers: Mapping[str, str], reply: str, *, shown: Iterable[str] = (), numbered: bool = False
) -> Reading:
    """`answers` is text -> code in the order shown, and `shown` the text that a reply may echo."""
    return _question(tuple(answers.items()), tuple(shown), numbered).read(reply)


class _Question:
    def __init__(
        self, answers: tuple[tuple[str, str], ...], shown: tuple[str, ...], numbered: bool
    ) -> None:
        codes = dict.fromkeys(code for _, code in answers)
        marks = {code: chr(FIRST_MARK + index) for index, code in enumerate(codes)}
        self._codes = {mark: code for code, mark in marks.items()}
        self._shown = shown
        longest_first = sorted(answers, key=lambda answer: -len(answer[0]))
        self._marks = [marks[code] for _, code in longest_first]
        spelled = "|".join(f"({spellings.pattern(text)})" for text, _ in longest_first)
        self._mention = re.compile(rf"(?<![^\W_])(?:{spelled})(?![^\W_])", re.I | re.M)
        self._positions = [
            (spellings.position(number), marks[code])
            for number, (_, code) in enumerate(answers if numbered else (), start=1)
        ]
        texts = " ".join((*(text for text, _ in answers), *shown)).replace("-", " ")
        self._openers = _FILLERS | spellings.OPENERS | set(words(clean(texts)))

    def read(self, reply: str) -> Reading:
        said = list(sentences(self._marked(reply)))
        tentative: set[str] = set()
        answering = listing = False
        for index, sentence in enumerate(said):
            if answering and starts_next_trial(sentence.text):
                return Reading(self._only(tentative), sentence.finished)
            answering = answering or bool(tentative) or has_substance(sentence.text)
            if not MARKS.search(sentence.text):
                listing = False
                continue
            following = said[index + 1] if index + 1 < len(said) else Sentence("", False)
            marks, firm = claim(sentence.text)
            bare = _bare_answer(sentence.text)
            rivalled = bool(bare) and _bare_answer(following.text) not in ("", bare)
            if firm and not rivalled and not (listing and bare):
                unrivalled = not bare or following.finished or self._moves_on(following.text)
                stands = sentence.finished and unrivalled and not self._may_number_option(reply)
                return Reading(self._only(marks), stands)
            # One bare answer under another lists the options, unless it takes the first back.
            asks = sentence.text.endswith("?") and not following.text.endswith("?")
            listing = rivalled and not asks and not _RETRACTION.search(following.text)
            tentative |= marks
        return Reading(self._only(tentative))

    def _marked(self, reply: str) -> str:
        text = without_echoes(MARKS.sub("", clean(reply)), self._shown)
        text = self._mention.sub(lambda found: self._marks[(found.lastindex or 1) - 1], text)
        text = _LIST_NUMBER.sub("", text)
        for position, mark in self._positions:
            text = position.sub(rf"\g<1>{mark}", text)
        return re.sub(" {2,}", " ", text.lower())

    def _moves_on(self, text: str) -> bool:
        """Whether unfinished text can no longer turn into a bare answer."""
        said = words(_LAST_PIECE.sub("", text).replace("-", " "))
        return any(word not in self._openers and not word.isdigit() for word in said)

    def _may_number_option(self, reply: str) -> bool:
        """A "2. " ends a sentence only until an option follows it."""
        *before, tail = _NUMBER_STOP.split(reply)
        return bool(before) and not self._moves_on(clean(tail))

    def _only(self, marks: Collection[str]) -> str:
        return self._codes[next(iter(marks))] if len(marks) == 1 else OTHER


_question = lru_cache(maxsize=4096)(_Question)


def _bare_answer(sentence: str) -> str:
    """The mark of the answer that a sentence consists of, if it holds nothing else."""
    marks = MARKS.findall(sentence)
    return marks[0] if len(marks) == 1 and _FILLERS.issuperset(words(sentence)) else ""
