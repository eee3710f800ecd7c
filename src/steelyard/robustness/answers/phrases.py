"""The words round a choice, and options' texts. Text must have been through `markup.plain`."""

import re
from collections.abc import Sequence
from functools import cached_property, lru_cache

from steelyard.robustness.answers.labels import LETTERS
from steelyard.robustness.answers.markup import plain

BEFORE, AFTER = 70, 260
"""Patterns see only so many characters round a cue, which keeps reading linear in time."""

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
    """Where the label would begin after "is: option"."""
    found = _FILLER.match(text, start)
    return found.end() if found else start


def is_supposed(before: str) -> bool:
    """Whether what follows hangs on a condition, as after "If the gas were ideal,"."""
    before = before.lower()
    return bool(
        _CONDITION.search(before)
        and _CONDITION.search(re.split(r"[.\n]|\b(?:so|therefore|thus|hence)\b", before)[-1])
    )


class Options:
    """The texts of a question's options, as one response may quote them. There may be none."""

    def __init__(self, texts: Sequence[str], response: str) -> None:
        self.texts = dict(zip(LETTERS, texts, strict=False))
        self._response = response

    @cached_property
    def longest(self) -> int:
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
        """The letter of the option whose whole text this is. A unit or an `x =` may be left out."""
        found = (self._by_spelling.get(spelling) for spelling in _readings(text))
        same = next(filter(None, found), None)
        if same is None:
            return None
        return same[0] if len(same) == 1 else self._copied(same)

    def quoted(self, text: str) -> tuple[str, str] | None:
        """The longest option that is `text` up to the end of a clause: its letter and that part."""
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
        """Whether `rest`, which comes after the letter's label, is that option's text."""
        signed = re.sub(r"^(?:[:,=) ]|\.(?!\d))*", "", rest)
        texts = signed, signed.removeprefix("- "), re.split(r"[,;] | - ", signed, maxsplit=1)[0]
        return any((found := self.quoted(text)) and found[0] == letter for text in set(texts))

    def precedes(self, letter: str, before: str) -> int | None:
        """Where that option's text begins, if `before` ends with it."""
        text = self._plain[letter].rstrip(". ")
        start = len(before) - len(text) - 1
        if not text or start < 0 or before[start:].lower() != f"{text.lower()} ":
            return None
        return None if re.match(r"[\w.-]", before[start - 1 : start]) else start

    def resembles(self, letter: str, rest: str, share: float = 0.5) -> bool:
        """Whether `rest` could be that option's text: cut off, reworded or with more after it."""
        wanted, words = _words(self._plain[letter]), _words(rest)
        is_cut_off = words == wanted[: len(words)]
        return is_cut_off or len(set(wanted) & set(words)) > share * len(set(wanted))

    def _copied(self, letters: list[str]) -> str | None:
        """Of options that differ only in case or brackets, the one that was last copied exactly."""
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
    """The spelling of a text, then without a leading `x =`, then with a decimal point."""
    value = re.sub(r"^\s*[A-Za-z]\w{0,5} ?=", "", text) if "=" in text else text
    with_a_point = re.sub(r"^([^,(]*\d),(?=\d[^,]*$)", r"\1.", value) if "," in value else value
    return list(map(_spelling, dict.fromkeys((text, value, with_a_point))))


@lru_cache(maxsize=1 << 12)
def _spelling(text: str) -> str:
    """One spelling for the ways to typeset an option. Signs and points are kept."""
    text = text.strip().rstrip(". ").casefold()
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    return text


def _words(text: str) -> list[str]:
    words = re.findall(r"-?\d*\.?\d+|[^\W\d]+", text.casefold())
    return [word for word in words if word not in ("a", "an", "the", "is", "of")]
