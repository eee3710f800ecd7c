"""Explicit statements of a choice: "The best answer is C", "Answer: C", a box and the like."""

import re
from collections.abc import Iterator, Sequence

from steelyard.robustness.answers.labels import Labels
from steelyard.robustness.answers.markup import plain
from steelyard.robustness.answers.phrases import (
    ADVERB,
    AFTER,
    BEFORE,
    DENIAL,
    PRAISE,
    is_supposed,
    past_filler,
    quoted_option,
)

_BOXES = ("boxed", "fbox")
_ANSWERS = ("answer", "ans")
# These count only after a word of praise, as in "the correct option".
_THINGS = ("option", "choice", "response", "letter", "solution", "statement", "one")
_CUES = (*_ANSWERS, *_BOXES, *_THINGS)
# Some models slip into Chinese for their last line.
_CHINESE_CUE = re.compile("\u7b54\u6848[\u662f\u4e3a]?")

_USUAL_ENDING = re.compile(
    r"(?:T|(?<=Therefore, )t|(?<=Thus, )t|(?<=So, )t|(?<=So )t)he (?:best |correct |final )?"
    r"answer is:? [*(\[]*([A-Z])[*)\].]*"
)
_LINK = re.compile(
    r"(?: (?:choice|option|letter)|\(s\))?\)?"
    r"(?: (?:to|for|of|from|among|in|here|that|which|based|given)\b[^.:\n]{0,90}?"
    r"|, [^.,\n]{1,40},)??"
    rf"(?: {ADVERB})?"
    r"(?:\s(?:is|remains|becomes|(?:must|should|would|will|has to|seems to|appears to) be)\b"
    r"| ?(?:[:=\u2192]|->|- |\n))",
    re.IGNORECASE,
)
_PRAISED = re.compile(rf"\b(?:{PRAISE}(?: \w+)?|my) $", re.IGNORECASE)
_DISOWNED = re.compile(
    r"\b(?:wrong|incorrect|tempting|worst|other|another|previous|original|initial|earlier|first|"
    r"(?:second|next)[- ]best|an? possible|alternative|common|not the(?: \w+)?) $"
    r"|\bwhether (?:\w+ ){1,2}$"
    r"|(?:\bnot|n't|never) (?:think|believe|say|mean|sure)(?: that)? (?:\w+ ){1,2}$",
    re.IGNORECASE,
)
_END_OF_SENTENCE = re.compile(r"\n|\.(?!\d)")
_SECOND_THOUGHT = re.compile(
    r"\b(?:(?:wait|actually|sorry|no|oops|on second thought)[,.!:]* "
    r"(?:(?:it's|it is|it should be|it must be|make that) |(?=\(?[A-Z]\)?(?:[.!]|$)))"
    r"|I meant? |correction: |chang(?:e|ing) (?:my answer|it|that) to )",
    re.IGNORECASE,
)


class Statements:
    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        label, capital = labels.pattern, f"(?![a-z]){labels.pattern}"
        self._named = re.compile(
            rf"(?i:option|choice|letter),? \(?({capital})\b|(?<!\S)\(({capital})\)"
        )
        self._subject = re.compile(
            rf"(?<![\w/-])(?<!or )(?<!and )(?<!or \()(?<!and \()({capital})(?:\)|[.:,)] [^.\n]*?)?"
            rf"(?: \([^()\n]*\))? (?:is|would be|seems to be|must be)(?: {ADVERB})? "
            rf"(?:the|my|our) (?:only )?(?:{PRAISE} )?$"
        )
        self._excluded = re.compile(
            rf"not (?:option )?\(?({label})\b\)?[,;.]?(?P<instead> but| [Ii]t is| [Ii]t's)?"
        )
        # The box is one of two, or holds the text of an option that has just been named.
        self._beside_a_box = re.compile(rf"\({label}\),? (?:or|and) $|\bis \(?{capital}[:)] $")

    def read(self, text: str, options: Sequence[str]) -> str | None:
        """The last statement that names one option; one under a condition only for want of any."""
        if (usual := _usual_ending(text)) and (letter := self._labels.letter(usual)):
            return letter
        if not text.isascii():
            text = _CHINESE_CUE.sub(" answer: ", text)
        supposed, denied, seen = None, set(), set()
        for cue, start, end in _cues(text):
            window = text[max(0, start - BEFORE) : start], text[end : end + AFTER]
            if window in seen:  # a model that is caught in a loop
                continue
            seen.add(window)
            before, after = map(plain, window)
            letter = self._around(before, cue, after, options)
            if letter is None:
                denied.add(self._denied(after))
            elif cue not in _BOXES and is_supposed(before):
                supposed = supposed or letter
            else:
                letter = self._reconsidered(after, letter)
                return None if letter in denied else letter
        return supposed

    def _around(self, before: str, cue: str, after: str, options: Sequence[str]) -> str | None:
        if cue in _BOXES or before.endswith("<"):
            return None if self._beside_a_box.search(before) else self._stated(after, 0, options)
        link = _LINK.match(after)
        praised = cue in _ANSWERS or _PRAISED.search(before) or after.startswith(" that best")
        if not praised or _DISOWNED.search(before[-40:]):
            return None
        if link and (letter := self._stated(after, link.end(), options)):
            return letter
        subject = self._subject.search(before)
        return self._labels.letter(subject[1]) if subject else None

    def _stated(self, text: str, start: int, options: Sequence[str]) -> str | None:
        start = past_filler(text, start)
        if (excluded := self._excluded.match(text, start)) and excluded["instead"]:
            start = past_filler(text, excluded.end())
        text = text[start:]
        if self._labels.at(text):
            return None if self._labels.begin_a_list(text) else self._labels.alone(text)
        sentence = _END_OF_SENTENCE.split(text, maxsplit=1)[0]
        return (
            quoted_option(text.partition("\n")[0], options)
            or quoted_option(sentence, options)
            or self._named_last(sentence)
        )

    def _named_last(self, sentence: str) -> str | None:
        """As in "12 N, which is option C" and "Paris (C)"."""
        named = list(self._named.finditer(sentence))
        if len(named) != 1 or sentence[named[0].end() :].strip(" )!"):
            return None
        working = re.search(r"(?i)\b(?:let|consider|check|look|start|rule|eliminat)", sentence)
        if working or DENIAL.search(sentence):
            return None
        return self._labels.letter(named[0][1] or named[0][2])

    def _denied(self, after: str) -> str | None:
        link = _LINK.match(after)
        excluded = link and self._excluded.match(after, past_filler(after, link.end()))
        return self._labels.letter(excluded[1]) if excluded else None

    def _reconsidered(self, after: str, letter: str) -> str:
        """As in "The answer is A. Wait, it's C"."""
        for thought in _SECOND_THOUGHT.finditer(after):
            letter = self._labels.alone(after, past_filler(after, thought.end())) or letter
        return letter


def _usual_ending(text: str) -> str | None:
    """A short cut for most responses, whose last sentence is the one that they were asked for."""
    start = text.rfind("he ", -40) - 1
    found = _USUAL_ENDING.fullmatch(text, max(start, 0))
    return found[1] if found else None


def _cues(text: str) -> Iterator[tuple[str, int, int]]:
    """Each cue word with its start and end, from the last to the first."""
    # The dotted capital I is the one character whose lower case is longer.
    lower = text.replace("\u0130", "I").lower()
    places = {cue: lower.rfind(cue) for cue in _CUES}
    while (start := places[cue := max(places, key=places.__getitem__)]) >= 0:
        end = start + len(cue)
        if not (lower[start - 1 : start].isalpha() or lower[end : end + 1].isalpha()):
            yield cue, start, end
        places[cue] = lower.rfind(cue, 0, start)
