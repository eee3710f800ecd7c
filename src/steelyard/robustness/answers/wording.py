"""Splitting text into words, and deciding whether two answers in words are the same."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache
from itertools import product

import regex

from steelyard.robustness.answers import vocabulary as known
from steelyard.robustness.answers.equivalence import ELEMENT, is_words
from steelyard.robustness.answers.languages import joints
from steelyard.robustness.answers.notation import standard_name, tidy

LONGEST = 1000
"""Longer answers, in characters, are the same only if they are written alike."""

_LETTER = r"[[\p{L}\p{M}\p{N}]--[\p{Han}\p{Hiragana}\p{Katakana}\u30fc]]"
_WORD = regex.compile(
    r"(?V1)\d{4}-\d\d-\d\d\b|(?:(?<![\w)])-)?\d++(?:[.,]\d++){0,9}+(?!\p{Latin})"
    r"|(?:\p{Latin}\.){2,}|(?i:St|Mt|Dr|Mrs?|Ms|Jr|Sr|vs)\."
    r"|(?:Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec)\.(?= \d)"
    # C++, F# and A- are not C, F and A.
    r"|\p{L}{1,2}(?:\+\+|[+#\u266d\u266f]|(?<=\p{Lu})-)(?![\w+#])"
    rf"|(?i:can(?=not\b)|{_LETTER}+?(?=n't\b)|n't\b|'(?:s|m|d|ll|re|ve)\b)"
    rf"|{_LETTER}+(?:'(?!(?i:s|m|d|ll|re|ve)\b){_LETTER}+)*+"
    r"|\p{Han}+|\p{Hiragana}+|[\p{Katakana}\u30fc]+|\n|\S"
)
# Only these marks are accents. Those of Japanese, Hindi or Thai make another letter.
_ACCENTS = regex.compile(
    r"(?<=[\p{Latin}\p{Greek}\p{Hebrew}\p{Arabic}\u0435])\p{Mn}+|(?<=\p{Cyrillic})\u0301"
)
_PLAIN_LETTERS = str.maketrans(
    dict(zip("øłđðıħ", "olddih", strict=True)) | {"æ": "ae", "œ": "oe", "þ": "th"}
)
_TYPOGRAPHY = str.maketrans(
    "\u2018\u2019\u02bc\u2212\u2010\u2011\u2013\u3002\u0964\u06d4\u3001\u060c\u061f",
    "'''----...,,?",
    "\u200b\u200c\u200d\u200e\u200f\u00ad\ufe0f",
)
_SHORT_FORMS = {"n't": "not", "'m": "am", "'d": "would", "'ll": "will", "'re": "are", "'ve": "have"}
_ENGLISH = re.compile(
    r"(?i)\b(?:the|what|which|who|where|when|how|why|it|they|this|that|does|did|can|were|not|and|"
    r"or|with|answer|yes)\b"
)
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


@dataclass(slots=True)
class Word:
    """A word, a number or a mark, with its place in a text."""

    text: str
    plain: str
    """In lower case and without accents. A number is in digits, however it was written."""
    start: int
    end: int
    role: str = ""
    """In a reply: `new`, `key`, `echo` if the question has it too, or empty if it only joins."""
    is_name: bool = False

    @property
    def is_number(self) -> bool:
        """Whether it is a number, in digits or in words."""
        return _NUMBER.fullmatch(self.plain) is not None


def typed(text: str) -> str:
    """Give one form to what can be typed in several, such as apostrophes and wide letters."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)


def is_english(text: str) -> bool:
    """Tell whether a text has one of the commonest English words."""
    return _ENGLISH.search(text) is not None


def split_words(text: str, *, translate: bool = False) -> list[Word]:
    """Split `typed` text. With `translate`, words such as `ist` and `oder` count as English."""
    words, reached = [], 0
    for start, end, english in (*(joints(text) if translate else ()), (len(text), len(text), "")):
        for found in _WORD.finditer(text, reached, start):
            words.append(Word(found[0], _plain(found[0]), *found.span()))
        if english:
            words.append(Word(text[start:end], english, start, end))
        reached = end
    return list(_with_numbers(words, text))


@lru_cache(maxsize=1 << 16)
def _plain(word: str) -> str:
    word = word.casefold()
    if re.fullmatch(r"-?[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?", word):
        word = word.replace(",", "")
    if _NUMBER.fullmatch(word) and len(word) < 25:
        # The zeros of 007 count, and those of 2.50 do not.
        return word if re.match(r"0\d", word) else f"{Decimal(word).normalize():f}"
    if not word.isascii():
        word = _ACCENTS.sub("", unicodedata.normalize("NFD", word)).translate(_PLAIN_LETTERS)
    if word[0].isalpha() and word not in _SHORT_FORMS:
        word = word.replace(".", "").replace("'", "").replace("\u266f", "#")
    return _SHORT_FORMS.get(word) or known.SPELLINGS.get(word, word)


def _with_numbers(words: list[Word], text: str) -> Iterator[Word]:
    """Make one word of `twenty-one`, `two hundred and six` or `3 million`."""
    at = 0
    while at < len(words):
        first = words[at]
        if first.plain not in known.NUMBERS and not (first.is_number and len(first.plain) < 25):
            yield first
            at += 1
            continue
        total, part = Decimal(0), Decimal(known.NUMBERS.get(first.plain, first.plain))
        last, room = at, 10 if first.plain in known.NUMBERS and part >= 20 else 0
        for ahead in range(at + 1, min(at + 20, len(words))):
            plain = words[ahead].plain
            if (scale := known.SCALES.get(plain)) and part:
                total, part = (
                    (total, part * 100) if scale == 100 else (total + part * scale, 0 * part)
                )
                last, room = ahead, 100
            elif 0 < (value := known.NUMBERS.get(plain, 0)) < room:
                part, last, room = part + value, ahead, 10 if value >= 20 else 0
            elif ahead > last + 1 or not (plain == "-" or (plain == "and" and room == 100)):
                break
        start, end, is_as_written = first.start, words[last].end, last == at and first.is_number
        value_text = first.plain if is_as_written else f"{(total + part).normalize():f}"
        yield Word(text[start:end], value_text, start, end)
        at = last + 1


def stem(plain: str) -> str:
    """Cut the ending off a word, so that `pumps` and `pumping` are one."""
    return re.sub(r"(?<=\w{3})(?:ing|e[sd]?|s)$", "", plain[-40:])


# What kind of answer a key is

_FUNCTIONS = re.compile(r"\b(?:and|or|mod|max|min|abs|gcd|lcm|det)\b")


@lru_cache(maxsize=1 << 16)
def is_verbal(key: str) -> bool:
    """Tell words, names and dates from mathematics, such as `12`, `x+y`, `ab`, `pi` or `2 km`."""
    if re.search(r"[\\^=<>|{]", key := key.strip()[:LONGEST]):
        return False
    if ELEMENT.fullmatch(key) or re.fullmatch(r"[A-Z]{1,2}(?:\+\+|[-+#])|(?:[A-Z]\.){2,}", key):
        return True
    if re.fullmatch(r"\d{4}-\d\d-\d\d|\d+ (?:BCE?|AD|CE)|[A-Z]\w+[-/][A-Z]\w+", key):
        return True
    if re.fullmatch(r"\d+(?: [A-Z][a-z]+){2,}", key) or "month" in _date(terms(key)):
        return True  # 12 Angry Men
    if re.search(r"[+*]| - ", key) and key.islower():
        return False
    if len(re.findall(r"[^\W\d_]{4,}", _FUNCTIONS.sub("", key))) > 1 and not key[0].isdigit():
        return standard_name(key) == key  # "no solution" is the empty set
    text = tidy(key)
    return standard_name(text)[:1] not in "\\" and is_words(_FUNCTIONS.sub(",", text))


@lru_cache(maxsize=1 << 16)
def is_formula(key: str) -> bool:
    """Tell whether a key is more than words, letters or one number."""
    return not (
        is_verbal(key) or key.isalpha() or re.fullmatch(r"-?[\d,.]+(?:s|st|nd|rd|th)?", key)
    )


# Comparing answers


def same_text(a: str, b: str, question: str = "") -> bool:
    """Tell whether two answers are the same, or one only says more exactly what the other does."""
    both = {a.casefold(), b.casefold()}
    return both <= known.YES or both <= known.NO or says(a, b, question) or says(b, a, question)


@lru_cache(maxsize=1 << 16)
def says(answer: str, key: str, question: str = "") -> bool:
    """Tell whether an answer is the key, but for how it is written and words that add nothing."""
    if answer == key or max(len(answer), len(key)) > LONGEST:
        return answer == key
    given, due = terms(answer), terms(key)
    if not (given and due):
        return not (given or due) and answer.strip(" .") == key.strip(" .")
    if _joined(given) == _joined(due):
        return True
    if (day := _date(given)) and (wanted := _date(due)):
        return wanted.items() <= day.items()
    if "and" in due and _items(answer) == _items(key):
        return True
    town, _, region = key.rpartition(",")
    if town and any(" ".join(terms(region)) in names for names in known.REGIONS):
        return "," not in answer and says(answer, town, question)
    asked = terms(question[-LONGEST:])
    given, due = _core(given, asked, known.DESCRIPTIONS), _core(due, asked, frozenset())
    if (one := _joined(given)) == (other := _joined(due)):
        return True
    # "Williams" is not the plural of "William".
    if answer[-1:].islower() and (answer.split()[-1].islower() or key.split()[-1].islower()):
        shorter, longer = sorted((one, other), key=len)
        if len(shorter) > 2 and longer in (f"{shorter}s", f"{shorter}es", f"{shorter[:-1]}ies"):
            return True
    if len(due) > 1 and given[: len(due) + 1] == (*due, "of"):  # Henry VIII of England
        return " ".join(given[len(due) + 1 :]) in known.COUNTRIES
    return bool(known.PERSONS.intersection(asked)) and _has_forenames(answer, given, due)


@lru_cache(maxsize=1 << 16)
def terms(text: str) -> tuple[str, ...]:
    """List the words that count in an answer: no punctuation, and no article unless that is all."""
    words = [word.plain for word in split_words(typed(text))]
    words = [w for w in words if w[-1].isalnum() or len(w) > 1 or w in "+=^"]
    kept = [w for at, w in enumerate(words) if w != "the" and (at or w not in known.ARTICLES)]
    found = []
    for at, word in enumerate(kept or words):
        # Henry VIII is Henry the Eighth, but IV alone is not 4.
        number = known.ORDINALS.get(word) or (at and known.NUMERALS.get(word))
        found.append(str(number or re.sub(r"(?<=\d)(?:st|nd|rd|th)$|^'(?=s$)", "", word)))
    return tuple(found)


def _joined(words: Sequence[str]) -> str:
    """Run words together, as spaces and hyphens do not count. Those between numbers do."""
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(words))


def _items(answer: str) -> list[tuple[str, ...]]:
    return sorted(filter(None, map(terms, re.split(r"(?i),|&|\band\b", answer))))


def _date(words: Sequence[str]) -> dict[str, int]:
    """Read the parts of a date, in any order, or give nothing if the words are not one."""
    if iso := re.fullmatch(r"(\d{4})-(\d\d)-(\d\d)", " ".join(words)):
        return dict(zip(("year", "month", "day"), map(int, iso.groups()), strict=True))
    parts: dict[str, int] = {}
    for word in (word for word in words if word not in ("of", "ad", *known.WEEKDAYS)):
        number = int(word) if re.fullmatch(r"\d{1,4}", word) else known.MONTHS.get(word, 0)
        part = "month" if word in known.MONTHS else "day" if number <= 31 else "year"
        if not number or part in parts:
            return {}
        parts[part] = number
    return parts if len(parts) == 1 or "month" in parts else {}


def _core(words: tuple[str, ...], asked: Sequence[str], spare: frozenset[str]) -> tuple[str, ...]:
    """Strip what the question makes needless, as `vitamin` is after "Which vitamin ...?"."""
    # Only the noun that is asked for: "New York" is not "York" though the question names it.
    heads = [asked[at + 1 : at + 4] for at, w in enumerate(asked) if w in ("which", "what", "many")]
    kinds = {stem(word) for head in heads for word in head if word not in known.SMALL}

    def is_needless(word: str, *, is_last: bool) -> bool:
        if word in known.DISTINCTIONS or word.isdigit():
            return False
        if word == "city" and is_last:  # Mexico City is not Mexico
            return bool(spare) and bool({"city", "capital"}.intersection(asked))
        is_a_kind = stem(word) in kinds and not any(word in names for names in known.REGIONS)
        return is_a_kind or word in known.CLASSIFIERS or word in spare or _is_demonym(word, asked)

    while len(words) > 1 and is_needless(words[0], is_last=False):
        words = words[2:] if words[1] == "of" and words[2:] else words[1:]
    while len(words) > 1 and is_needless(words[-1], is_last=True):
        words = words[:-1]
    return words


def _is_demonym(word: str, asked: Sequence[str]) -> bool:
    """Tell whether a word is like `Japanese` in the answer to a question about Japan."""
    return word.endswith(("an", "ese", "ish", "i")) and any(
        place != word and word.startswith(place[: max(4, len(place) - 2)])
        for place in known.COUNTRIES.intersection(asked)
    )


def is_namesake(answer: str, key: str, keys: Sequence[str]) -> bool:
    """Tell whether another key shows other forenames, as "Marie Curie" does for "Pierre Curie"."""
    due = terms(key)

    def forenames(name: str) -> list[str]:
        words = terms(name) if due and terms(name)[-len(due) :] == due else ()
        return [w for w in words[: -len(due)] if w not in known.DESCRIPTIONS | known.CLASSIFIERS]

    given, listed = forenames(answer), [name for other in keys for name in forenames(other)]
    # An initial stands for any name that begins with it.
    return bool(given and listed) and not any(
        one.startswith(other[0] if len(other) < 3 else other) or other.startswith(one)
        for one, other in product(given, listed)
    )


def _has_forenames(answer: str, given: Sequence[str], due: Sequence[str]) -> bool:
    """Tell whether a person's name is the key with forenames before it."""
    added = given[: -len(due)]
    if given[-len(due) :] != due or len(added) > 3 or " ".join(given) in known.COUNTRIES:
        return False
    is_a_name = "," not in answer and answer[0].isupper()
    return is_a_name and not {*added} & {*known.DISTINCTIONS, "of", "and", "or", "not", "s"}
