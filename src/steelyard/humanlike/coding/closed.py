"""Codes a reply to a closed question: the first sentence that firmly asserts an answer decides."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

from steelyard.humanlike.coding import spellings
from steelyard.humanlike.coding.assertion import FIRST_MARK, MARK, MARKS, claim
from steelyard.humanlike.coding.reading import OTHER, Reading
from steelyard.humanlike.coding.text import (
    NEXT_QUESTION,
    Sentence,
    clean,
    sentences,
    vocabulary,
    without_echoes,
    words,
)

_FILLERS = vocabulary("a an the or and maybe perhaps possibly actually wait no sorry")
_RETRACTION = re.compile(r"\b(?:actually|wait|sorry)\b")
_LIST_NUMBER = re.compile(rf"(?<![\w.])\(?\d[.):] *(?=(?:the |\u2026 )?{MARK})", re.I)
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
            if not NEXT_QUESTION.match(sentence.text):
                answering = True
            elif answering:
                return Reading(self._only(tentative), True)
            if not MARKS.search(sentence.text):
                listing = False
                continue
            following = said[index + 1] if index + 1 < len(said) else Sentence("", False)
            marks, firm = claim(sentence.text)
            bare = _bare_answer(sentence.text)
            rivalled = bool(bare) and _bare_answer(following.text) not in ("", bare)
            if firm and not rivalled and not (listing and bare):
                stands = sentence.finished and (not bare or self._is_no_rival(following))
                return Reading(self._only(marks), stands)
            # One bare answer under another lists the options, unless it takes the first back.
            listing = rivalled and not _RETRACTION.search(following.text)
            tentative |= marks
        return Reading(self._only(tentative))

    def _marked(self, reply: str) -> str:
        text = without_echoes(MARKS.sub("", clean(reply)), self._shown)
        text = self._mention.sub(lambda found: self._marks[(found.lastindex or 1) - 1], text)
        text = _LIST_NUMBER.sub("", text)
        for position, mark in self._positions:
            text = position.sub(rf"\g<1>{mark}", text)
        return re.sub(" {2,}", " ", text.lower())

    def _is_no_rival(self, following: Sentence) -> bool:
        """Whether the sentence after a bare answer can no longer turn into another one."""
        if following.finished:
            return not following.text.rstrip(".").isdigit()
        said = words(_LAST_PIECE.sub("", following.text).replace("-", " "))
        return any(word not in self._openers and not word.isdigit() for word in said)

    def _only(self, marks: Collection[str]) -> str:
        return self._codes[next(iter(marks))] if len(marks) == 1 else OTHER


_question = lru_cache(maxsize=4096)(_Question)


def _bare_answer(sentence: str) -> str:
    """The mark of the answer that a sentence consists of, if it holds nothing else."""
    marks = MARKS.findall(sentence)
    return marks[0] if len(marks) == 1 and _FILLERS.issuperset(words(sentence)) else ""
