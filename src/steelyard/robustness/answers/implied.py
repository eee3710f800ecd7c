"""A choice that is made without a statement: a lone label, a labelled option, "I pick C"."""

import re
from collections.abc import Sequence

from steelyard.robustness.answers.labels import REJECTED, Labels
from steelyard.robustness.answers.markup import plain
from steelyard.robustness.answers.phrases import (
    AFTER,
    BEFORE,
    DENIAL,
    PRAISE,
    is_supposed,
    past_filler,
    quoted_option,
)

_SPEAKER = re.compile(r"\b(?:I|[Ww]e)(?:'d|'ll|'m| would| will| am)?$")


class Implied:
    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        capital = f"(?![a-z]){labels.pattern}"
        self._praised = re.compile(
            rf" (?:is|seems) (?:the )?{PRAISE}\b(?! (?:in|that|about|only)\b)"
        )
        self._subject = re.compile(
            rf"(?<![\w/-])(?<!or )(?<!and )(?<!or \()(?<!and \()({capital})\)?$"
        )
        self._picked = re.compile(
            r" (?:(?P<verb>choose|pick|select|say|go(?:ing)? with)\b"
            r"|(?:match(?:es|ing)|correspond(?:s|ing) to|closest to|which is)"
            r"(?= [Oo]ption| choice| answer| \())"
        )
        self._conclusion = re.compile(
            rf"(?:^|[.!] )(?:(?:So|Thus|Hence|Therefore),? |(?:I think i|I)t(?:'s| is| must be) |"
            r"(?i:final answer|ans\.|correct:) )"
            rf"(?:it's |it is )?(?:option )?\(?({capital})\)?[.!]?$"
        )

    def read(self, text: str, options: Sequence[str]) -> str | None:
        lines = [line for line in map(str.strip, plain(text).split("\n")) if line]
        if not lines:
            return None
        if letter := self._conclusion_of(lines):
            return letter
        if preferred := self._preferred("\n".join(lines)):
            return preferred.pop() if len(preferred) == 1 else None
        if letter := self._labelled_option(lines):
            return letter
        return quoted_option(lines[0], options) if len(lines) == 1 else None

    def _conclusion_of(self, lines: list[str]) -> str | None:
        """A label alone on the last line, or after "Therefore"."""
        if self._labels.begin_a_list("\n".join(lines[-2:])):
            return None
        found = self._conclusion.search(lines[-1][-BEFORE:])
        return self._labels.letter(found[1] if found else lines[-1].strip("().:! "))

    def _preferred(self, text: str) -> set[str]:
        """The letters in "B is correct" and "I would choose B"."""
        letters = set()
        for found in (*self._praised.finditer(text), *self._picked.finditer(text)):
            before = text[max(0, found.start() - BEFORE) : found.start()]
            if is_supposed(before) or DENIAL.search(re.split(r"[.,\n]", before)[-1]):
                continue
            if found.re is self._picked:
                if found["verb"] and not _SPEAKER.search(before):
                    continue
                after = text[found.end() : found.end() + AFTER]
                letters.add(self._labels.alone(after, past_filler(after, 0)))
            elif subject := self._subject.search(before):
                letters.add(self._labels.letter(subject[1]))
        return {letter for letter in letters if letter}

    def _labelled_option(self, lines: list[str]) -> str | None:
        """The only option to head a line: the first, the last, or one that a colon announces."""
        labelled = {
            index: letter
            for index, line in enumerate(lines)
            if (letter := self._labels.heading(line)) and not REJECTED.search(line)
        }
        if re.match(r"\(?[A-Z]\)?,? (?:because|since) ", lines[0]) and not labelled:
            return self._labels.alone(lines[0])
        if 0 in labelled and len(lines[0]) <= 3 and not self._labels.begin_a_list("\n".join(lines)):
            return labelled[0]
        if len(set(labelled.values())) != 1:
            return None
        for index, letter in labelled.items():
            line = lines[index][:AFTER]
            announced = re.search(r"\b(?:is|be|are):$", lines[index - 1][-BEFORE:])
            # A response that is cut off while going through the options ends on the first.
            concludes = index == len(lines) - 1 and not lines[index - 1].endswith(":")
            lists_more = letter == "A" and re.search(r" \(?B[.:)] ", line)
            if (index == 0 or announced or concludes) and not lists_more:
                return self._labels.alone(line, past_filler(line, 0))
        return None
