"""How options are labelled, and whether a piece of text begins with one label."""

import re
import string
from typing import Literal

LabelStyle = Literal["letter", "numeral", "roman"]

LETTERS = string.ascii_uppercase
LABELS: dict[LabelStyle, tuple[str, ...]] = {
    "letter": tuple(LETTERS),
    "numeral": tuple(str(number) for number in range(1, len(LETTERS) + 1)),
    "roman": ("I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX", "X"),
}

REJECTED = re.compile(r"(?:\b(?:is|are)|[-:.]) (?:incorrect|wrong|false)\b", re.IGNORECASE)

# Words that can follow a label, and cannot follow the article "a" or the pronoun "I".
_AFTER_A_LABEL = re.compile(
    r" (?:because|since|as|which|and|or|but|is|the|a|an|for|with|in|on|at|by|from|if|so|given|"
    r"based|due|according|here|then|therefore|though|although|however|where|when|while|whereas|"
    r"not|rather|instead|after|that|this|it|to|of|only|too|again|overall|considering|"
    r"assuming|I|meaning|corresponding|representing)\b(?!-)",
    re.IGNORECASE,
)
# As in H2O, C_2H_4, C++, D-glucose, I'm, e.g., B cells, I = 2 A, H > R, C(t), 3.5 and 1/2.
_PART_OF_SOMETHING = re.compile(
    r"[A-Za-z0-9+^%_\u00b0\u2032\u266f]|/[\da-z]\b|-[A-Za-z]{2}|'[a-z]|"
    r"\.[A-Za-z]\.|\. [A-Z]\. [A-Z][a-z]|"
    r"\. (?:coli|pylori|elegans)\b| (?:cells?|lymphocytes?|major|minor|sharp|flat)\b|"
    r" ?(?:=(?!>)|[+^<>\u00d7\u2200-\u22ff])(?= ?\S)|\([A-Za-z0-9,]{1,5}\) ?=|"
    r"\([a-z0-9](?:, ?[a-z0-9])?\)| (?:[-\u2192\u2022]|->) ~?[A-Z][a-z]?\b(?! [a-z])|"
    r" ?(?:times|cdot|approx|cup|cap|[lg]eq?|neq|propto|subset|rightarrow)\b"
)
_PART_OF_A_NUMBER = re.compile(r"[.,/:]\d| ?[-+*/=] ?\d")
_LATIN = re.compile("[A-Za-z0-9\u00c0-\u024f]")
_HEDGE = r"(?:(?:maybe|perhaps|possibly|also|even|option|choice) ){0,2}"


class Labels:
    """The labels of one question. Text must have been through `markup.plain`."""

    def __init__(self, style: LabelStyle, count: int) -> None:
        # A model that is shown numerals may still be asked for, and give, a letter.
        self._letters = dict(zip(LETTERS[:count], LETTERS, strict=False))
        self._letters |= dict(zip(LABELS[style][:count], LETTERS, strict=False))
        others = {"letter": "", "numeral": r"\d\d?|", "roman": "[IVX]{2,4}|"}[style]
        self.pattern = f"(?:{others}[A-Za-z])"
        self._first = re.compile(rf"(\( ?)?({self.pattern})( ?\))?")
        self._joined = re.compile(
            rf"(?:,? \(?(?P<either>or|and/or) |,? and |"
            rf" ?[,/&] ?|(?=\([A-Z]\))| to | through |-){_HEDGE}"
        )
        self._heading = re.compile(
            rf"(?:- |[>\s])*(?i:option |choice |answer )?"
            rf"(?:\(({self.pattern})\)|({self.pattern})(?:[.:)](?= |$)| - |$))"
        )
        self._later = re.compile(rf"[^.\n]{{0,80}}? or {_HEDGE}\(?({self.pattern})[):]")

    def letter(self, label: str) -> str | None:
        return self._letters.get(label.upper())

    def at(self, text: str, start: int = 0) -> tuple[str, int] | None:
        """The letter of the label that begins at `start`, and where it ends."""
        found = self._first.match(text, start)
        if found is None or (letter := self.letter(found[2])) is None:
            return None
        label, end = found[2], found.end()
        if found[3]:
            is_factor = label.islower() and text[end : end + 1] in set("(^+/")
            return None if is_factor or text.startswith("_", end) else (letter, end)
        if _PART_OF_SOMETHING.match(text, end):
            return None
        if label.isdigit() and _PART_OF_A_NUMBER.match(text, end):
            return None
        could_be_a_word = label in ("A", "I") or not label.isupper()
        goes_on = text[end : end + 1] == " " and _LATIN.match(text, end + 1)
        if could_be_a_word and goes_on and not _AFTER_A_LABEL.match(text, end):
            return None
        return letter, end

    def alone(self, text: str, start: int = 0) -> str | None:
        """As `at`, unless the label is one of several, as in "A or B", doubted or ruled out."""
        found = self.at(text, start)
        if found is None or self.marks_a_part(text[start:]):
            return None
        letter, end = found
        doubted = re.match(r"\?| is (?:not|incorrect|wrong)\b", text[end:])
        return None if doubted or self._joins(text, end, letter) else letter

    def heading(self, line: str) -> str | None:
        """The letter of a line that is laid out as an option: `C`, `C. Paris` or `(C) Paris`."""
        found = self._heading.match(line.rstrip())
        return self.letter(found[1] or found[2]) if found else None

    def marks_a_part(self, text: str) -> bool:
        """Whether the first label is one of a series in small letters: `(a) 3 m/s, (b) 4 s`."""
        found = re.match(r"\(?([a-z])\)", text)
        if found is None:
            return False
        following = "ii" if found[1] == "i" else chr(ord(found[1]) + 1)
        later = re.search(rf"[\s,;]\(?{following}\)(?! (?:is|are|and|would|does)\b)", text)
        return later is not None and not REJECTED.search(text, later.end())

    def begin_a_list(self, text: str) -> bool:
        """Whether the first two lines are successive options, as when the question is repeated."""
        lines = [line for line in map(str.strip, text.split("\n")) if line][:2]
        if len(lines) < 2 or REJECTED.search(lines[1]):
            return False
        first, second = map(self.heading, lines)
        alike = (len(lines[0]) <= 4) == (len(lines[1]) <= 4)
        return bool(first and second and alike and ord(second) == ord(first) + 1)

    def _joins(self, text: str, end: int, letter: str) -> bool:
        if joint := self._joined.match(text, end):
            if re.match(r"(?:II|III|IV)\b", text[joint.end() :]):
                return True
            other = self.at(text, joint.end())
            if other and other[0] != letter:
                # "B, and A is wrong" goes on to a new clause.
                clause = re.match(r" (?:is|was|does|has|can|would)", text[other[1] :])
                return bool(joint["either"]) or not clause
        later = self._later.match(text, end)
        return later is not None and self.letter(later[1]) not in (None, letter)
