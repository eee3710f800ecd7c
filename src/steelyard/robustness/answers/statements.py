"""Explicit statements of a choice: "The best answer is C", "Answer: C", a box and the like."""

import re
from collections.abc import Iterator

from steelyard.robustness.answers.boxes import closing_braces
from steelyard.robustness.answers.labels import Labels
from steelyard.robustness.answers.markup import plain
from steelyard.robustness.answers.phrases import (
    ADVERB,
    AFTER,
    BEFORE,
    DENIAL,
    PRAISE,
    Options,
    is_supposed,
    past_filler,
)

_BOXES = ("boxed", "fbox")
_ANSWERS = ("answer", "ans")
# These count only after a word of praise, as in "the correct option".
_THINGS = ("option", "choice", "response", "letter", "solution", "statement", "one")
_CUES = (*_ANSWERS, *_BOXES, *_THINGS)
_MOST_CUES = 1000

_USUAL_ENDING = re.compile(
    r"(?:T|(?<=Therefore, )t|(?<=Thus, )t|(?<=So, )t|(?<=So )t)he (?:best |correct |final )?"
    r"answer is:? [*(\[]*([A-Z])(?!\*(?!\*))[*)\].]*"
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
DISOWNED = re.compile(
    r"\b(?:wrong|incorrect|tempting|worst|other|another|previous|original|initial|earlier|first|"
    r"(?:second|next)[- ]best|an? possible|alternative|common|not the(?: \w+)?) $"
    r"|\bwhether (?:\w+ ){1,2}$"
    r"|(?:\bnot|n't|never) (?:think|believe|say|mean|sure)(?: that)? (?:\w+ ){1,2}$",
    re.IGNORECASE,
)
# A box that is one of two.
_AFTER_A_BOX = re.compile(r"box(?:ed)?\{[^\n]*\}\W{0,8}(?:or|and)(?: maybe| perhaps)?\W{0,8}$")
_BEFORE_A_BOX = re.compile(r"\W{0,8}(?:or|and)(?: maybe| perhaps)?\W{0,8}(?:boxed|fbox)")
_A_FACTOR = re.compile(r" ?\{ ?[A-Za-z] ?\\(?!text|q?quad|right\b|math)[a-z]")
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
        self._bare = re.compile(rf"(?i:option |choice )?\(?({label})\)?\.?")

    def read(self, text: str, options: Options) -> str | None:
        """The last statement that names one option; one under a condition only for want of any."""
        supposed, denied, seen = None, set(), set[tuple[str, str]]()
        for cue, start, end in _cues(text):
            window = text[max(0, start - BEFORE) : start], text[end : end + AFTER + options.longest]
            if window in seen:  # a model that is caught in a loop
                continue
            if len(seen) == _MOST_CUES:
                break
            seen.add(window)
            before, after = map(plain, window)
            if cue in _BOXES:
                letter = (
                    None if self._beside_a_box.search(before) else self._boxed(*window, options)
                )
            else:
                letter = self._around(before, cue, after, options)
            if letter is None:
                denied.add(self._denied(after))
            elif cue not in _BOXES and is_supposed(before):
                supposed = supposed or letter
            else:
                letter = self._reconsidered(after[:AFTER], letter, options)
                return None if letter in denied else letter
        return supposed

    def usual(self, text: str) -> str | None:
        label = _usual_ending(text)
        return self._labels.letter(label) if label else None

    def quoted(self, text: str, options: Options) -> str | None:
        """The option whose text comes next. A label is a label, even if it is an option's text."""
        labelled = text[past_filler(text, 0) :]
        # An article or a symbol is a label after all when its own option follows: "A London".
        label = re.match(rf"\(?({self._labels.pattern})\b(?!-)", labelled)
        letter = self._labels.letter(label[1]) if label else None
        if label and letter and options.follows(letter, labelled[label.end() :]):
            is_one_of_several = self._labels.at(labelled) and not self._labels.alone(labelled)
            if not (is_one_of_several or self._labels.begin_a_list(labelled)):
                return letter
        if (found := options.quoted(text)) is None:
            return None
        letter, quotation = found
        bare = self._bare.fullmatch(quotation.strip())
        if bare and self._labels.letter(bare[1]):
            return letter if bare[1].islower() and options.texts[letter].islower() else None
        return letter

    def _boxed(self, before: str, after: str, options: Options) -> str | None:
        """Both texts still have their markup, which shows where the box ends."""
        end = closing_braces(after).get(len(after) - len(after.lstrip(" ")), 0)
        if _AFTER_A_BOX.search(before) or (end and _BEFORE_A_BOX.match(after, end)):
            return None
        inside = plain(after[: end + 1])
        if end and (letter := self.quoted(inside, options)):
            return letter
        if _A_FACTOR.match(after):
            return None
        if end and self._bare.fullmatch(inside.strip()) is None and not self._labels.at(inside):
            return self._stated(inside, 0, options)
        return self._stated(plain(after), 0, options)

    def _around(self, before: str, cue: str, after: str, options: Options) -> str | None:
        if before.endswith("<"):
            return self._stated(after, 0, options)
        link = _LINK.match(after)
        praised = cue in _ANSWERS or _PRAISED.search(before) or after.startswith(" that best")
        if not praised or DISOWNED.search(before[-40:]):
            return None
        if link and (letter := self._stated(after, link.end(), options)):
            return letter
        subject = self._subject.search(before)
        return self._labels.letter(subject[1]) if subject else None

    def _stated(self, text: str, start: int, options: Options) -> str | None:
        excluded = self._excluded.match(text, past_filler(text, start))
        if excluded and excluded["instead"]:
            start = excluded.end()
        if letter := self.quoted(text[start:], options):
            return letter
        begins = past_filler(text, start)
        lead, text = text[:begins], text[begins:]
        if found := self._labels.at(text):
            # After "the answer is", a label is a part's only if the options have parts.
            has_parts = any(re.match(r"\s*\(?[ai]\)", option) for option in options.texts.values())
            is_in_doubt = found[0] in "AI" and (has_parts or lead.rstrip(" ").endswith((":", "\n")))
            if is_in_doubt and is_an_outline(text, *found, options):
                return None
            return None if self._labels.begin_a_list(text) else self._labels.alone(text)
        return self._named_last(_END_OF_SENTENCE.split(text, maxsplit=1)[0])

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

    def _reconsidered(self, after: str, letter: str, options: Options) -> str:
        """As in "The answer is A. Wait, it's C"."""
        for thought in _SECOND_THOUGHT.finditer(after):
            rest = after[thought.end() :]
            label = self._labels.alone(rest, past_filler(rest, 0))
            letter = self.quoted(rest, options) or label or letter
        return letter


def is_an_outline(text: str, letter: str, end: int, options: Options) -> bool:
    """Whether the label that ends at `end` numbers a part or a section, as in "I. Setup"."""
    label = text[:end].strip("() ")
    line, _, later = text[end:].partition("\n")
    rest = line.lstrip(".:) ")
    if not (label.islower() or label in ("A", "I", "1")) or not rest or line[0] not in ".:) ":
        return False
    if re.match(r"(?i),? ?(?:because|since|as|which|this|it|is)\b", rest):
        return False
    is_a_sentence = len(rest.split()) > 4
    if label.islower():
        return not options.resembles(letter, rest, 0.9) if options.texts else is_a_sentence
    is_a_title = bool(later.strip() or is_a_sentence) and not rest.endswith((".", "!"))
    is_numbering = line[0] == "." or rest.endswith(":") or text.startswith("I)")
    if not is_numbering or (options.texts and options.resembles(letter, rest)):
        return False
    return is_a_title or label == "1" if options.texts else is_a_title and label == "I"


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
