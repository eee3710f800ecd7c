"""A choice that is made without a statement: a lone label, a labelled option, "I pick C"."""

import re
from itertools import islice

from steelyard.robustness.answers.labels import REJECTED, Labels
from steelyard.robustness.answers.markup import plain
from steelyard.robustness.answers.phrases import (
    AFTER,
    BEFORE,
    DENIAL,
    PRAISE,
    Options,
    is_supposed,
    past_filler,
)
from steelyard.robustness.answers.statements import DISOWNED, Statements, is_an_outline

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


class Implied:
    def __init__(self, labels: Labels, statements: Statements) -> None:
        self._labels, self._statements = labels, statements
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

    def read(self, text: str, options: Options) -> str | None:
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

    def _cited(self, text: str, options: Options) -> str | None:
        """The one option that a sentence gives with its label: "is B. Jupiter", "Jupiter (B)"."""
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

    def _ending(self, line: str, options: Options) -> str | None:
        """A last sentence that ends on a label, as in "The largest planet is (B)"."""
        found = self._closing.search(line := line[-BEFORE - AFTER :])
        if found is None:
            return None
        sentence = re.split(r"[.!?] ", line[: found.start()])[-1]
        if DENIAL.search(sentence) or DISOWNED.search(sentence) or is_supposed(sentence):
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
        """A label alone on the last line, or after "Therefore"."""
        if self._labels.begin_a_list("\n".join(lines[-2:])):
            return None
        found = self._conclusion.search(lines[-1][-BEFORE:])
        return self._labels.letter(found[1] if found else lines[-1].lstrip("( ").rstrip(").:! "))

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

    def _labelled_option(self, lines: list[str], options: Options) -> str | None:
        """The only option to head a line: the first, the last, or one that a colon announces."""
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
                if label is None or is_an_outline(onward, *label, options):
                    return None
                return self._labels.alone(onward.partition("\n")[0])
        return None
