"""Reading which option a response chooses, under the corrected protocol.

An explicit statement, such as "The answer is C", comes first. Only without one is a choice
inferred from the way in which the response mentions the options.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice

from steelyard.core.errors import SteelyardError, quote
from steelyard.robustness.answers.labels import (
    ADVERB,
    AFTER,
    BEFORE,
    DENIAL,
    LABELS,
    LETTERS,
    PRAISE,
    REJECTED,
    LabelReader,
    LabelStyle,
    OptionTexts,
    is_supposed,
    past_filler,
)
from steelyard.robustness.answers.languages import in_english
from steelyard.robustness.answers.text import closing_braces, plain, reply_text


def read_choice(
    response: str | None,
    n_options: int,
    *,
    options: Sequence[str] | None = None,
    labels: LabelStyle = "letter",
) -> str | None:
    """Give the letter of the option that a response chooses, or None if it chooses none.

    Args:
        response: the model's text.
        n_options: how many options the question has. A letter past them is no answer.
        options: their texts, as shown. With them, an option that is quoted in full also counts.
        labels: how the prompt labelled the options: letter, numeral or roman. The result is a
            letter all the same.
    """
    if n_options not in range(1, len(LETTERS) + 1):
        raise SteelyardError(f"A question has 1 to {len(LETTERS)} options, not {quote(n_options)}.")
    if options is not None and len(options) != n_options:
        raise SteelyardError(f"n_options is {n_options}, but there are {len(options)} options.")
    if labels not in LABELS:
        raise SteelyardError(f"Labels are one of {', '.join(LABELS)}, not {quote(labels)}.")
    text = reply_text(response)
    statements, implied = _readers(labels, int(n_options))
    if (label := _usual_ending(text)) and (letter := statements.labels.letter(label)):
        return letter
    english, texts = in_english(text), [] if options is None else list(map(str, options))
    # An option that the response quotes has been rewritten with it.
    shown = OptionTexts(texts if english == text else list(map(in_english, texts)), english)
    return statements.read(english, shown) or implied.read(english, shown)


@cache
def _readers(style: LabelStyle, n_options: int) -> tuple["StatedChoice", "ImpliedChoice"]:
    statements = StatedChoice(LabelReader(style, n_options))
    return statements, ImpliedChoice(statements)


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
_DISOWNED = re.compile(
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


class StatedChoice:
    """Reads explicit statements of a choice: "The best answer is C", "Answer: C" or a box."""

    def __init__(self, labels: LabelReader) -> None:
        self.labels = labels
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

    def read(self, text: str, options: OptionTexts) -> str | None:
        """Take the last statement that names one option. A conditional one is the last resort."""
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

    def quoted(self, text: str, options: OptionTexts) -> str | None:
        """Find the option that `text` begins by quoting. A lone label is never a quotation."""
        labelled = text[past_filler(text, 0) :]
        # An article or a symbol is a label after all when its own option follows: "A London".
        label = re.match(rf"\(?({self.labels.pattern})\b(?!-)", labelled)
        letter = self.labels.letter(label[1]) if label else None
        if label and letter and options.follows(letter, labelled[label.end() :]):
            is_one_of_several = self.labels.at(labelled) and not self.labels.alone(labelled)
            if not (is_one_of_several or self.labels.begin_a_list(labelled)):
                return letter
        if (found := options.quoted(text)) is None:
            return None
        letter, quotation = found
        bare = self._bare.fullmatch(quotation.strip())
        if bare and self.labels.letter(bare[1]):
            return letter if bare[1].islower() and options.texts[letter].islower() else None
        return letter

    def _boxed(self, before: str, after: str, options: OptionTexts) -> str | None:
        """Read a box. Both texts still have their markup, which shows where the box ends."""
        end = closing_braces(after).get(len(after) - len(after.lstrip(" ")), 0)
        if _AFTER_A_BOX.search(before) or (end and _BEFORE_A_BOX.match(after, end)):
            return None
        inside = plain(after[: end + 1])
        if end and (letter := self.quoted(inside, options)):
            return letter
        if _A_FACTOR.match(after):
            return None
        if end and self._bare.fullmatch(inside.strip()) is None and not self.labels.at(inside):
            return self._stated(inside, 0, options)
        return self._stated(plain(after), 0, options)

    def _around(self, before: str, cue: str, after: str, options: OptionTexts) -> str | None:
        """Read the statement that a cue word such as "answer" is part of."""
        if before.endswith("<"):
            return self._stated(after, 0, options)
        link = _LINK.match(after)
        praised = cue in _ANSWERS or _PRAISED.search(before) or after.startswith(" that best")
        if not praised or _DISOWNED.search(before[-40:]):
            return None
        if link and (letter := self._stated(after, link.end(), options)):
            return letter
        subject = self._subject.search(before)
        return self.labels.letter(subject[1]) if subject else None

    def _stated(self, text: str, start: int, options: OptionTexts) -> str | None:
        """Read the option that `text` gives from `start` on, by its text or by its label."""
        excluded = self._excluded.match(text, past_filler(text, start))
        if excluded and excluded["instead"]:
            start = excluded.end()
        if letter := self.quoted(text[start:], options):
            return letter
        begins = past_filler(text, start)
        lead, text = text[:begins], text[begins:]
        if found := self.labels.at(text):
            # After "the answer is", a label is a part's only if the options have parts.
            has_parts = any(re.match(r"\s*\(?[ai]\)", option) for option in options.texts.values())
            is_in_doubt = found[0] in "AI" and (has_parts or lead.rstrip(" ").endswith((":", "\n")))
            if is_in_doubt and _is_an_outline(text, *found, options):
                return None
            return None if self.labels.begin_a_list(text) else self.labels.alone(text)
        return self._named_last(_END_OF_SENTENCE.split(text, maxsplit=1)[0])

    def _named_last(self, sentence: str) -> str | None:
        """Read a label that ends a sentence, as in "12 N, which is option C" or "Paris (C)"."""
        named = list(self._named.finditer(sentence))
        if len(named) != 1 or sentence[named[0].end() :].strip(" )!"):
            return None
        working = re.search(r"(?i)\b(?:let|consider|check|look|start|rule|eliminat)", sentence)
        if working or DENIAL.search(sentence):
            return None
        return self.labels.letter(named[0][1] or named[0][2])

    def _denied(self, after: str) -> str | None:
        """Read the label that a statement rules out, as in "The answer is not A"."""
        link = _LINK.match(after)
        excluded = link and self._excluded.match(after, past_filler(after, link.end()))
        return self.labels.letter(excluded[1]) if excluded else None

    def _reconsidered(self, after: str, letter: str, options: OptionTexts) -> str:
        """Follow second thoughts, as in "The answer is A. Wait, it's C"."""
        for thought in _SECOND_THOUGHT.finditer(after):
            rest = after[thought.end() :]
            label = self.labels.alone(rest, past_filler(rest, 0))
            letter = self.quoted(rest, options) or label or letter
        return letter


def _is_an_outline(text: str, letter: str, end: int, options: OptionTexts) -> bool:
    """Tell whether the label that ends at `end` numbers a part or a section: "I. Setup"."""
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
    """Read the closing sentence that the prompt asks for. Most replies end here."""
    start = text.rfind("he ", -40) - 1
    found = _USUAL_ENDING.fullmatch(text, max(start, 0))
    return found[1] if found else None


def _cues(text: str) -> Iterator[tuple[str, int, int]]:
    """Yield each cue word with its start and end, from the last to the first."""
    # The dotted capital I is the one character whose lower case is longer.
    lower = text.replace("\u0130", "I").lower()
    places = {cue: lower.rfind(cue) for cue in _CUES}
    while (start := places[cue := max(places, key=places.__getitem__)]) >= 0:
        end = start + len(cue)
        if not (lower[start - 1 : start].isalpha() or lower[end : end + 1].isalpha()):
            yield cue, start, end
        places[cue] = lower.rfind(cue, 0, start)


_SPEAKER = re.compile(r"\b(?:I|[Ww]e)(?:'d|'ll|'m| would| will| am)?$")

# What comes just before an option that is mentioned and not chosen.
_IN_PASSING = re.compile(
    r"(?:\b(?:not|than|unlike|instead of|out|eliminat\w+|exclud\w+|reject\w*|consider\w*|"
    r"look\w* at|(?:start|begin)\w* with|check\w*|try|next is|or|n?either|nor)|n't)"
    r"(?: be| an?| the)?(?: option| choice)?:? $"
    r"|\b(?:mistake|tempting|distractor|trap|wrong answer)\b[^.,\n]*$",
    re.IGNORECASE,
)
_RULED_OUT = re.compile(r"[^\n]{0,60}?\b(?:which|[Tt]h(?:at|is)|it) is (?:wrong|incorrect)")
_MOST_CITATIONS = 200


class ImpliedChoice:
    """Reads a choice made without a statement: a lone label, a labelled option or "I pick C"."""

    def __init__(self, statements: StatedChoice) -> None:
        labels = self._labels = statements.labels
        self._statements = statements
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
            rf"(?:^|[.!] |, (?=so ))(?:(?:[Ss]o|Thus|Hence|Therefore),? |"
            r"(?:I think i|I)t(?:'s| is| must be) |"
            r"(?i:final answer|ans\.|correct:) )"
            rf"(?:it's |it is )?(?:option )?\(?({capital})\)?[.!]?$"
        )
        self._mention = re.compile(
            rf"(?:(?<=[^\n.] )|(?<=[^\0-\x7f]))(\((?:option |choice )?)?({labels.pattern})"
            r"(?:[.:)]| -(?= )| (?=\()|(?<=option .),)"
        )
        self._closing = re.compile(
            rf"\b(?:(?:is|are|be):? (?:(?P<marked>\(|(?:option|choice) \(?))?"
            r"|(?P<named>(?:in|by) option \(?))"
            rf"(?P<label>{capital})(?:\)?\.?|(?P<text>[.:)] [^.\n]{{1,60}}\.?))$"
        )

    def read(self, text: str, options: OptionTexts) -> str | None:
        """Try each kind of evidence, from the strongest to the weakest."""
        text = plain(text)
        lines = [line for line in map(str.strip, text.split("\n")) if line]
        if not lines:
            return None
        whole = "\n".join(lines)
        if options.named(whole) and (letter := self._statements.quoted(whole, options)):
            return letter
        if letter := self._conclusion_of(lines):
            return letter
        if preferred := self._preferred(whole):
            return preferred.pop() if len(preferred) == 1 else None
        labelled, cited = self._labelled_option(lines, options), self._cited(whole, options)
        # "A. Mars is too small" heads a line too, but only to be discussed.
        if labelled and cited and options.follows(labelled, lines[0].lstrip("(")[1:]):
            return labelled
        return cited or labelled or self._ending(lines[-1], options)

    def _cited(self, text: str, options: OptionTexts) -> str | None:
        """Find the one option that is given with its label: "is B. Jupiter" or "Jupiter (B)"."""
        chosen, listed = set(), set()
        for found in islice(self._mention.finditer(text), _MOST_CITATIONS if options.texts else 0):
            if (letter := self._labels.letter(found[2])) is None:
                continue
            before = text[max(0, found.start() - BEFORE - options.longest) : found.start()]
            after = text[found.end() : found.end() + AFTER + options.longest]
            start = options.precedes(letter, before) if found[1] else None
            before = before[:start]
            if _IN_PASSING.search(before) or is_supposed(before):
                continue
            if start is not None:
                is_chosen = not re.match(r" (?:is|are|has|was|and|or)\b", after)
            else:
                is_chosen = options.follows(letter, after) and not _RULED_OUT.match(after)
            if is_chosen:
                chosen.add(letter)
            elif (
                found[2].isupper()
                and after.strip(" .")
                and options.resembles(letter, after[: options.longest + 2])
            ):
                listed.add(letter)
        # Options that are named side by side are being repeated or weighed.
        return chosen.pop() if len(chosen) == 1 and listed <= chosen else None

    def _ending(self, line: str, options: OptionTexts) -> str | None:
        """Read a last sentence that ends on a label, as in "The largest planet is (B)"."""
        found = self._closing.search(line := line[-BEFORE - AFTER :])
        if found is None:
            return None
        sentence = re.split(r"[.!?] ", line[: found.start()])[-1]
        if DENIAL.search(sentence) or _DISOWNED.search(sentence) or is_supposed(sentence):
            return None
        if re.search(r"(?i)\b(?:answer|wrong|incorrect|tempting|next|whether)\b", sentence):
            return None
        letter, label = self._labels.alone(line, found.start("label")), found["label"]
        if found["text"]:
            # Where the options are known, their own text has been looked for.
            return None if options.texts or label.isdigit() else letter
        # A bare capital may be a symbol or a unit: "The unit of current is A".
        is_a_symbol = re.compile(rf"\b{label}\b").search(" ".join(options.texts.values()))
        is_marked = found["marked"] or found["named"]
        if label.isdigit() and "(" in (is_marked or "("):
            return None
        return letter if not is_a_symbol and (is_marked or options.texts) else None

    def _conclusion_of(self, lines: list[str]) -> str | None:
        """Read a label that stands alone on the last line, or after "Therefore"."""
        if self._labels.begin_a_list("\n".join(lines[-2:])):
            return None
        found = self._conclusion.search(lines[-1][-BEFORE:])
        return self._labels.letter(found[1] if found else lines[-1].lstrip("( ").rstrip(").:! "))

    def _preferred(self, text: str) -> set[str]:
        """Collect the letters in phrases such as "B is correct" and "I would choose B"."""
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

    def _labelled_option(self, lines: list[str], options: OptionTexts) -> str | None:
        """Find the only option that heads a line: the first, the last, or one after a colon."""
        labelled = {
            index: letter
            for index, line in enumerate(lines)
            if (letter := self._labels.heading(line))
            # "B. False" rules B out, unless that is its text.
            and (not REJECTED.search(line) or self._statements.quoted(line, options) == letter)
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
                if self._statements.quoted(line, options) == letter:
                    return letter
                onward = "\n".join([line[past_filler(line, 0) :], *lines[index + 1 : index + 2]])
                label = self._labels.at(onward)
                if label is None or _is_an_outline(onward, *label, options):
                    return None
                return self._labels.alone(onward.partition("\n")[0])
        return None
