"""Recognising an option in a response, by its label (A, 1 or I) or by its text.

Everything here expects text that has been through `text.plain`.
"""

import re
import string
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Literal

from steelyard.robustness.answers.text import plain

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


class LabelReader:
    """Finds the labels of one question's options in a text."""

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
        """Give the letter that a label stands for, or None if the question has no such option."""
        return self._letters.get(label.upper())

    def at(self, text: str, start: int = 0) -> tuple[str, int] | None:
        """Give the letter and the end of the label that begins at `start`, if one does."""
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
        """Give the letter at `start`, unless it is doubted, denied or one of several ("A or B")."""
        found = self.at(text, start)
        if found is None or self.marks_a_part(text[start:]):
            return None
        letter, end = found
        doubted = re.match(r"\?| is (?:not|incorrect|wrong)\b", text[end:])
        return None if doubted or self._joins(text, end, letter) else letter

    def heading(self, line: str) -> str | None:
        """Give the letter of a line that is laid out as an option: `C`, `C. Paris`, `(C) Paris`."""
        found = self._heading.match(line.rstrip())
        return self.letter(found[1] or found[2]) if found else None

    def marks_a_part(self, text: str) -> bool:
        """Tell whether the first label numbers a part of an answer: `(a) 3 m/s, (b) 4 s`."""
        found = re.match(r"\(?([a-z])\)", text)
        if found is None:
            return False
        following = "ii" if found[1] == "i" else chr(ord(found[1]) + 1)
        later = re.search(rf"[\s,;]\(?{following}\)(?! (?:is|are|and|would|does)\b)", text)
        return later is not None and not REJECTED.search(text, later.end())

    def begin_a_list(self, text: str) -> bool:
        """Tell whether the first two lines are successive options, as in a repeated question."""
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


BEFORE, AFTER = 70, 260
"""Patterns see only this many characters around a cue, which keeps reading linear in time."""

ADVERB = (
    r"(?:therefore|thus|then|hence|here|clearly|(?:most )?(?:definitely|certainly|likely|probably)|"
    r"actually|indeed|still|simply|just|obviously|really|now|in fact|of course|I think|I believe)"
)
PRAISE = (
    r"(?:best|correct|right|final|closest|(?:most|more) (?:\w+ly \w+|likely|accurate|appropriate|"
    r"suitable|fitting|plausible|reasonable|logical|probable))"
)
DENIAL = re.compile(r"\b(?:not|none|neither|either|no|cannot|one of|between|except)\b|n't", re.I)

_FILLER = re.compile(
    rf"(?:[\s:=,>\u2192\u2022]|-(?=[-\s>])|(?<=[:-])-(?!\d)|\.\.\.|{ADVERB}\b|as follows|"
    r"\(?(?:the )?answer letter\b\)?|"
    r"\(?(?:the )?(?:option|choice|letter|answer|statement)\b(?: (?:labell?ed|marked)\b)?)*+",
    re.IGNORECASE,
)
_CONDITION = re.compile(
    r"\b(?:if|unless|suppose|otherwise|(?:might|may|could) (?:think|say|argue|assume))\b"
)

# Before an option's text a dash is a minus sign, unless it is a bullet or a word follows.
_LEAD = re.compile(
    rf"(?:\n *[->\u2022] |[\s:=,\u2192]|->|\.\.\.|-+ (?=[A-Za-z]{{3}})|"
    rf"(?:{ADVERB}|approximately|about|exactly|option|choice)\b)*+"
)
_END_OF_CLAUSE = re.compile(
    r"\n|\.(?=\s|$)|(?<=[a-z])!|,? (?:because|since|as|which)\b|, not\b| \((?=[a-z]{3})|$"
)
_MOST_CLAUSES = 20
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"^(?:the|an?) (?!and )(?=[a-z]{3})|_", ""),
        (r"(?<=\d),!?(?=\d{3}(?!\d))|(?<=\d)\.0+(?![\d.])", ""),
        (r"(?<![\d.])0(?=\.\d)", ""),
        (r"(?<=\.)(\d*[1-9])0+(?!\d)", r"\1"),
        (r"times|cdot|\u00b7|(?<=\d) ?x ?(?=10\^)", "\u00d7"),
        (r"\^ ?circ", "\u00b0"),
        (r"^(?:minus|negative) (?=[\d.])", "-"),
        (r"(?<![a-z])pm(?= ?[\d.])|\+/-", "\u00b1"),
        ("\u221e", "infty"),
        ("\u03c0", "pi"),
        ("\u221a", "sqrt"),
        (r"[\s(),;]+", " "),
        (r"(?<!\d) | (?!\d)|^\+", ""),
    )
]
_NUMBER = r"-?[\d./]+"
_WITH_A_UNIT = re.compile(rf"\(?({_NUMBER})\)?(?: ?[%\u00b0][CF]?| +[A-Za-z][A-Za-z/^\d]*)")


def past_filler(text: str, start: int) -> int:
    """Skip the words and marks that may come before a label, as in "is: option C"."""
    found = _FILLER.match(text, start)
    return found.end() if found else start


def is_supposed(before: str) -> bool:
    """Tell whether what follows hangs on a condition, as after "If the gas were ideal,"."""
    before = before.lower()
    return bool(
        _CONDITION.search(before)
        and _CONDITION.search(re.split(r"[.\n]|\b(?:so|therefore|thus|hence)\b", before)[-1])
    )


class OptionTexts:
    """Finds the texts of a question's options in one response. The texts may be unknown."""

    def __init__(self, texts: Sequence[str], response: str) -> None:
        self.texts = dict(zip(LETTERS, texts, strict=False))
        self._response = response

    @cached_property
    def longest(self) -> int:
        """The length of the longest option."""
        return max(map(len, self.texts.values()), default=0)

    @cached_property
    def _plain(self) -> dict[str, str]:
        return {letter: _plain_option(text) for letter, text in self.texts.items()}

    @cached_property
    def _by_spelling(self) -> dict[str, list[str]]:
        letters: dict[str, list[str]] = {}
        for letter, text in self._plain.items():
            letters.setdefault(_spelling(text), []).append(letter)
        without_units: dict[str, list[str]] = {}
        for letter, text in self._plain.items():
            if quantity := _WITH_A_UNIT.fullmatch(text):
                without_units.setdefault(_spelling(quantity[1]), []).append(letter)
        return {key: same for key, same in (without_units | letters).items() if key}

    def named(self, text: str) -> str | None:
        """Give the letter of the option that is all of `text`. A unit or `x =` may be left out."""
        found = (self._by_spelling.get(spelling) for spelling in _readings(text))
        same = next(filter(None, found), None)
        if same is None:
            return None
        return same[0] if len(same) == 1 else self._copied(same)

    def quoted(self, text: str) -> tuple[str, str] | None:
        """Find the longest option that `text` quotes up to a clause's end, as (letter, quote)."""
        if not self.texts:
            return None
        lead = _LEAD.match(text)
        for start in dict.fromkeys((len(text) - len(text.lstrip(" :")), lead.end() if lead else 0)):
            reach = start + 2 * self.longest + BEFORE
            ends = [found.start() for found in _END_OF_CLAUSE.finditer(text, start, reach)]
            for end in reversed(ends[:_MOST_CLAUSES] + ends[_MOST_CLAUSES:][-1:]):
                if letter := self.named(text[start:end]):
                    return letter, text[start:end]
        return None

    def follows(self, letter: str, rest: str) -> bool:
        """Tell whether `rest`, which comes after a label, is the text of that label's option."""
        signed = re.sub(r"^(?:[:,=) ]|\.(?!\d))*", "", rest)
        texts = signed, signed.removeprefix("- "), re.split(r"[,;] | - ", signed, maxsplit=1)[0]
        return any((found := self.quoted(text)) and found[0] == letter for text in set(texts))

    def precedes(self, letter: str, before: str) -> int | None:
        """Give the position at which an option's text begins, if `before` ends with that text."""
        text = self._plain[letter].rstrip(". ")
        start = len(before) - len(text) - 1
        if not text or start < 0 or before[start:].lower() != f"{text.lower()} ":
            return None
        return None if re.match(r"[\w.-]", before[start - 1 : start]) else start

    def resembles(self, letter: str, rest: str, share: float = 0.5) -> bool:
        """Tell whether `rest` could be an option's text that is cut off, reworded or continued."""
        wanted, words = _words(self._plain[letter]), _words(rest)
        is_cut_off = words == wanted[: len(words)]
        return is_cut_off or len(set(wanted) & set(words)) > share * len(set(wanted))

    def _copied(self, letters: list[str]) -> str | None:
        """Among options that differ only in case or brackets, pick the last one copied exactly."""
        texts = {letter: self.texts[letter].strip() for letter in letters}
        ends = {
            letter: (at + len(text), len(text))
            for letter, text in texts.items()
            if (at := self._response.rfind(text)) >= 0
        }
        last = [letter for letter, end in ends.items() if end == max(ends.values())]
        return last[0] if len(last) == 1 else None


@lru_cache(maxsize=1 << 10)  # a question's options come again in each of its variants
def _plain_option(text: str) -> str:
    return plain(text).strip()


def _readings(text: str) -> list[str]:
    """Spell a text as it is, then without a leading `x =`, then with a decimal point."""
    value = re.sub(r"^\s*[A-Za-z]\w{0,5} ?=", "", text) if "=" in text else text
    with_a_point = re.sub(r"^([^,(]*\d),(?=\d[^,]*$)", r"\1.", value) if "," in value else value
    return list(map(_spelling, dict.fromkeys((text, value, with_a_point))))


@lru_cache(maxsize=1 << 12)
def _spelling(text: str) -> str:
    """Reduce the ways to typeset an option to one spelling. Signs and points are kept."""
    text = text.strip().rstrip(". ").casefold()
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _words(text: str) -> list[str]:
    words = re.findall(r"-?\d*\.?\d+|[^\W\d]+", text.casefold())
    return [word for word in words if word not in ("a", "an", "the", "is", "of")]
