"""Which option a response chooses, under the corrected protocol.

Patterns only ever see a window of fixed width around a cue, or one line, so that reading takes
linear time however degenerate the response.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache

from steelyard.core.errors import SteelyardError, quote
from steelyard.robustness.answers.labels import LABELS, LETTERS, Labels, LabelStyle
from steelyard.robustness.answers.markup import plain
from steelyard.robustness.answers.reasoning import after_reasoning

_BEFORE, _AFTER = 70, 260
_CUES = ("answer", "boxed", "fbox", "option", "choice", "response", "letter", "solution")

_ADVERB = (
    r"(?:therefore|thus|then|hence|here|clearly|definitely|certainly|most likely|likely|probably|"
    r"actually|indeed|still|simply|just|obviously|really|in fact|of course|I think|I believe)"
)
_FILLER = re.compile(
    rf"(?:[\s:=,>\u2192\u2022]|-|\.\.\.|{_ADVERB}\b|as follows|\(?(?:the )?answer letter\)?|"
    r"\(?(?:the )?(?:option|choice|letter|answer|statement|number)\b)*+",
    re.IGNORECASE,
)
_LINK = re.compile(
    r"(?: (?:choice|option|letter))?\)?"
    r"(?: (?:to|for|of|from|among|in|here|that|which|based|given)\b[^.:\n]{0,90}?|, [^.,\n]{1,40},)??"
    rf"(?: {_ADVERB})?"
    r"(?: (?:is|remains|becomes|(?:must|should|would|will|has to|seems to|appears to) be)\b"
    r"|(?P<heading> ?(?:[:=\u2192]|->| - |\n)))",
    re.IGNORECASE,
)
_PRAISE = (
    r"(?:best|correct|right|final|closest|(?:most|more) (?:\w+ly \w+|likely|accurate|appropriate|"
    r"suitable|fitting|plausible|reasonable))"
)
_PRAISED = re.compile(rf"\b{_PRAISE}(?: \w+)? $", re.IGNORECASE)
_DISOWNED = re.compile(
    r"\b(?:wrong|incorrect|tempting|worst|other|another|previous|original|initial|earlier|first|"
    r"(?:second|next)[- ]best|possible|alternative|common|not the(?: \w+)?) $"
    r"|\b(?:not|n't|never|cannot) (?:think|believe|say|mean|sure)(?: that)? (?:\w+ ){1,2}$",
    re.IGNORECASE,
)
_SUPPOSED = re.compile(
    r"\b(?:if|unless|whether|suppose|otherwise|(?:might|may|could) (?:think|say|argue|assume))\b"
    r"[^.\n]*$",
    re.IGNORECASE,
)
_DENIAL = re.compile(r"\b(?:not|none|neither|either|no|cannot|one of|between|except)\b|n't", re.I)
_SENTENCE = re.compile(r"(?:[^.\n]|\.(?=\d))*")
_SECOND_THOUGHT = re.compile(
    r"\b(?:(?:wait|actually|sorry|no|oops|on second thought)[,.!:]* (?:(?:it's|it is|it should be|"
    r"it must be|make that) |(?=\(?[A-Z]\)?(?:[.!]|$)))|I meant? |correction: |"
    r"chang(?:e|ing) (?:my answer|it|that) to )",
    re.IGNORECASE,
)


def read_choice(
    response: str | None,
    n_options: int,
    *,
    options: Sequence[str] | None = None,
    labels: LabelStyle = "letter",
) -> str | None:
    """The letter of the option that a response chooses, or None if it does not choose one.

    Args:
        response: the model's text.
        n_options: how many options the question has. A letter past them is no answer.
        options: their texts, as shown. With them, an option that is quoted in full also counts.
        labels: how the prompt labelled the options. The result is a letter all the same.
    """
    if not 1 <= n_options <= len(LETTERS):
        raise SteelyardError(f"A question has 1 to {len(LETTERS)} options, not {n_options}.")
    if labels not in LABELS:
        raise SteelyardError(f"Labels are one of {', '.join(LABELS)}, not {quote(labels)}.")
    text = after_reasoning(response).strip()
    return _reader(labels, n_options).read(text, options or ()) if text else None


class _Reader:
    def __init__(self, labels: Labels) -> None:
        self._labels = labels
        label = labels.pattern
        named = rf"(?:(?i:option|choice|letter) \(?({label})\b|(?<!\S)\(((?![a-z]){label})\))"
        self._named = re.compile(named)
        self._subject = re.compile(
            rf"(?<![\w/-])(?<!or )(?<!and )\(?((?![a-z]){label})(?:\)|[.:,] [^.\n]*?|\) [^.\n]*?)?"
            rf"(?: \([^()\n]*\))? (?:is|would be|seems to be|must be)(?: {_ADVERB})? "
            rf"(?:the|my|our) (?:only )?(?:{_PRAISE} )?$"
        )
        self._excluded = re.compile(
            rf"not (?:option )?\(?({label})\b\)?[,;.]?(?: but| it is| it's)?"
        )
        self._preferred = re.compile(
            rf"(?<![\w/-])(?<!or )(?<!and )\(?((?![a-z]){label})\)? (?:is|seems) (?:the )?"
            rf"(?:{_PRAISE})\b(?! (?:in|that|about|only)\b)"
            rf"|\b(?:(?:I|[Ww]e)(?:'d|'ll|'m| would| will| am)? (?:choose|pick|select|say|go with|"
            rf"going with)|(?:match(?:es|ing)|correspond(?:s|ing) to|closest to|which is)"
            rf"(?= option| choice| answer| \())"
        )
        self._line = re.compile(
            rf"[->\s]*(?i:option |choice |answer )?(?:\(({label})\)|({label})(?:[.:)](?= |$)| - |$))"
        )

    def read(self, text: str, options: Sequence[str]) -> str | None:
        supposed, denied = None, set()
        for start, end in _cues(text):
            before = plain(text[max(0, start - _BEFORE) : start])
            after = plain(text[end : end + _AFTER])
            letter, firm = self._statement(before, text[start:end].lower(), after, options)
            if letter is None:
                denied.add(self._denied(after))
            elif firm:
                return None if letter in denied else self._reconsidered(text[end:], letter)
            else:
                supposed = supposed or letter
        return supposed or self._without_statement(plain(text), options)

    def _statement(
        self, before: str, cue: str, after: str, options: Sequence[str]
    ) -> tuple[str | None, bool]:
        """The letter that is stated around a cue, and whether it is stated without a condition."""
        if cue in ("boxed", "fbox") or before.endswith("<"):
            return self._stated(after, 0, options), True
        if _DISOWNED.search(before):
            return None, False
        letter = None
        praised = cue == "answer" or _PRAISED.search(before)
        if praised and (link := _LINK.match(after)):
            # "Let's answer:" or "each answer:" opens the working and states nothing.
            letter = self._stated(after, link.end(), options, in_prose=not link["heading"])
        if letter is None and (subject := self._subject.search(before)):
            letter = self._labels.letter(subject[1]) if praised else None
        return letter, letter is not None and not _SUPPOSED.search(before)

    def _stated(
        self, text: str, start: int, options: Sequence[str], *, in_prose: bool = False
    ) -> str | None:
        start = _skip(_FILLER, text, start)
        if (excluded := self._excluded.match(text, start)) and excluded[0][-1] in "ts":
            start = _skip(_FILLER, text, excluded.end())
        if self._labels.at(text, start):
            return None if self._lists_options(text[start:]) else self._labels.alone(text, start)
        sentence = text[start : _skip(_SENTENCE, text, start)]
        if quoted := _quoted(text[start:].partition("\n")[0], options) or _quoted(
            sentence, options
        ):
            return quoted
        if _DENIAL.search(sentence) or not (in_prose or sentence.rstrip().endswith(")")):
            return None
        # As in "is 12 N, which is option C" and "is Paris (C)".
        named = {found[1] or found[2] for found in self._named.finditer(sentence)}
        first = self._named.search(sentence)
        if first is None or len(named) > 1:
            return None
        return self._labels.alone(sentence, first.start(1) if first[1] else first.start())

    def _denied(self, after: str) -> str | None:
        link = _LINK.match(after)
        excluded = link and self._excluded.match(after, _skip(_FILLER, after, link.end()))
        return self._labels.letter(excluded[1]) if excluded else None

    def _reconsidered(self, rest: str, letter: str) -> str:
        """As in "The answer is A. Wait, it's C." """
        if len(rest) < 16:
            return letter
        rest = plain(rest[-_AFTER:])
        for thought in _SECOND_THOUGHT.finditer(rest):
            letter = self._labels.alone(rest, _skip(_FILLER, rest, thought.end())) or letter
        return letter

    def _lists_options(self, text: str) -> bool:
        """Whether the first two lines are both labelled, as when the question is repeated."""
        lines = [line for line in text.split("\n") if line.strip()][:2]
        letters = {self._label_of(line) for line in lines}
        return len(letters) == 2 and None not in letters

    def _label_of(self, line: str) -> str | None:
        found = self._line.match(line.rstrip())
        return self._labels.letter(found[1] or found[2]) if found else None

    def _without_statement(self, text: str, options: Sequence[str]) -> str | None:
        lines = [line.strip()[:_AFTER] for line in text.split("\n") if line.strip()]
        if not lines:
            return None
        preferred = {self._preference(line) for line in lines} - {None}
        if preferred:
            return preferred.pop() if len(preferred) == 1 else None
        labelled = [self._label_of(line) for line in lines]
        for index in (-1, 0):
            line, letter = lines[index], labelled[index]
            if letter is None or _rejects(line):
                continue
            only_label = len(line.strip("().: ")) <= 2 and not self._lists_options("\n".join(lines))
            if only_label or set(labelled) <= {letter, None}:
                inline = re.search(r" \(?[B-J][.:)] ", line) if letter == "A" else None
                return None if inline else self._labels.alone(line, _skip(_FILLER, line, 0))
        if len(lines) > 1:
            return None
        bare = lines[0].rstrip(".!")
        return self._labels.letter(bare) or _quoted(bare, options)

    def _preference(self, line: str) -> str | None:
        """As in "B is correct" and "I would choose B"."""
        letter = None
        for found in self._preferred.finditer(line):
            before = line[max(0, found.start() - _BEFORE) : found.start()]
            if _SUPPOSED.search(before) or _DENIAL.search(before[-20:]):
                continue
            start = _skip(_FILLER, line, found.end())
            stated = self._labels.letter(found[1]) if found[1] else self._labels.alone(line, start)
            if letter and stated and stated != letter:
                return None
            letter = stated or letter
        return letter


@cache
def _reader(style: LabelStyle, n_options: int) -> _Reader:
    return _Reader(Labels(style, n_options))


def _cues(text: str) -> Iterator[tuple[int, int]]:
    """Where each cue word starts and ends, from the last to the first."""
    # The dotted capital I is the one character whose lower case is longer.
    lower = text.replace("\u0130", "I").lower()
    places = {cue: lower.rfind(cue) for cue in _CUES}
    while (start := places[cue := max(places, key=places.__getitem__)]) >= 0:
        end = start + len(cue)
        if not (lower[start - 1 : start].isalpha() or lower[end : end + 1].isalpha()):
            yield start, end
        places[cue] = lower.rfind(cue, 0, start)


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _rejects(line: str) -> bool:
    return bool(
        re.search(r"\b(?:is|are) (?:incorrect|wrong|false|not)\b|[-:] (?i:incorrect)", line)
    )


def _quoted(text: str, options: Sequence[str]) -> str | None:
    """The one option whose whole text this is."""
    wanted = text.strip(" .").casefold()
    same = [
        letter
        for letter, option in zip(LETTERS, options, strict=False)
        if wanted and plain(option).strip(" .").casefold() == wanted
    ]
    return same[0] if len(same) == 1 else None
