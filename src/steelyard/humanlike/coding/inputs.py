"""What every coder reads: the text of a reply, and the fields and allowed answers of a stimulus.

No step in preparing the text changes a finished sentence when more text arrives, so a coder can
decide early. The one exception is a closing think tag that was never opened.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.rows import column_key, is_blank
from steelyard.models.generation.thinking import outside_thinking

OTHER = "Other"
"""The code of a reply that gives both answers or neither, refuses, or is empty."""

_BREAK = re.compile(r"<\|\w{1,30}\|>|</s>|<br/?>|<end_of_turn>|\[/?INST\]|\\n|\r")
_MARKUP = re.compile(r"</?\w{1,12}>|<[/|]?\w{0,30}\|?\Z|\\(?:boxed|text(?:bf)?)|(?<!\w)'|'(?!\w)")
_CHARACTERS = str.maketrans(
    dict.fromkeys("\u2018\u2019\u02bc\u00b4", "'")
    | dict.fromkeys("\u201c\u201d\u201e\u00ab\u00bb", '"')
    | dict.fromkeys("\u2013\u2014\u2192", " - ")
    | dict.fromkeys("\u2010\u2011", "-")
    | dict.fromkeys("\u200b\ufeff", "")
)
_ORNAMENTS = str.maketrans(dict.fromkeys('*`"~{}[]$\\', "") | dict.fromkeys("_>|\u2022\t", " "))
_ELLIPSIS = re.compile(r"\.{2,}")
_END = re.compile(r"\n|[!?](?= )|(?<!\bmr)(?<!\bmrs)(?<!\bms)(?<!\bdr)(?<!\bvs)\.(?= )", re.I)
_WORD = re.compile(r"[^\W_]+(?:['-][^\W_]+)*")

ELLIPSIS = "\u2026"
_NEXT_TRIAL = re.compile(r"\W*(?:question|q|user|human|sentence|passage) ?\d* ?:", re.I)
_FORMALITIES = re.compile(
    r"sure|ok|okay|certainly|of|course|or|here|it|is|the|text|passage|sentence|question|\d+"
)


class Coding(NamedTuple):
    """The code that a coder gives to a reply."""

    code: str
    decided: bool = False
    """Whether the code stands whatever text is appended to the reply."""


class Sentence(NamedTuple):
    """A sentence or a line of a reply. The last one may still be unfinished."""

    text: str
    finished: bool


def visible(reply: str) -> str:
    """Remove the reasoning from a reply, and replace typographic characters with plain ones."""
    return unicodedata.normalize("NFKC", outside_thinking(reply).translate(_CHARACTERS))


def clean(reply: str) -> str:
    """Remove reasoning, markdown, tags and quotation marks from a reply."""
    text = _MARKUP.sub("", _BREAK.sub("\n", visible(reply))).translate(_ORNAMENTS)
    return re.sub(r"[^\S\n]+", " ", _ELLIPSIS.sub(f" {ELLIPSIS} ", text))


def sentences(text: str) -> Iterator[Sentence]:
    """Split text into sentences and lines, skipping blank ones. An ellipsis ends neither."""
    start = 0
    for end in _END.finditer(text):
        if sentence := text[start : end.end()].strip():
            yield Sentence(sentence, True)
        start = end.end()
    if text[start:].strip():
        yield Sentence(text[start:].lstrip(), False)


def words(text: str) -> list[str]:
    """List the words of a text in lower case."""
    return _WORD.findall(text.casefold())


def has_substance(sentence: str) -> bool:
    """Tell whether a sentence says more than a formality such as "Sure, here it is"."""
    return not all(map(_FORMALITIES.fullmatch, words(sentence)))


def starts_next_trial(sentence: str) -> bool:
    """Tell whether a sentence opens an invented next question, as base models write them."""
    label = _NEXT_TRIAL.match(sentence)
    return label is not None and has_substance(sentence[label.end() :])


def without_echoes(text: str, shown: Iterable[str]) -> str:
    """Put an ellipsis wherever the text repeats a sentence that the model was `shown`."""
    for passage in shown:
        for echo in _echoes(passage):
            text = echo.sub(f" {ELLIPSIS} ", text)
    return text


@lru_cache(maxsize=4096)
def _echoes(passage: str) -> tuple[re.Pattern[str], ...]:
    echoes = []
    for sentence, _ in sentences(clean(passage)):
        said = words(sentence)
        spelled = r"\b" + "[ ,;:/()-]{1,4}".join(map(re.escape, said)) + r"\b"
        if sentence.endswith("?"):  # not the end of "the man who had a cane"
            spelled = rf"{spelled}\?|(?<![a-z,] ){spelled}"
        if len(said) >= 3:  # anything shorter may be the answer
            echoes.append(re.compile(spelled, re.I))
    return tuple(echoes)


@dataclass(frozen=True)
class Stimulus:
    """An item in one condition: the unit that is sampled and scored."""

    experiment: str
    id: str
    """The name of the cell, which upstream calls `Question_ID`."""
    item: str
    condition: str
    factor: str = ""
    """The level of the second factor, such as the order of the options."""
    fields: Mapping[str, object] = field(default_factory=dict, hash=False)
    """The text to show and the facts that the coder needs, under our names or upstream's."""


AnyStimulus = Stimulus | Mapping[str, object]

# Upstream numbers its columns, so what one holds depends on the experiment.
_UPSTREAM_COLUMNS: dict[str, dict[str, tuple[str, ...]]] = {
    "E1": {"word": ("stimuli1", "stimuli")},
    "E2": {"fragment": ("stimuli1", "stimuli")},
    "E3": {"fragment": ("field1", "stimuli1", "stimuli"), "order": ("factor2",)},
    "E4": {"prime": ("stimuli1", "stimuli"), "cue": ("factor2",)},
    "E5": {"fragment": ("stimuli2", "stimuli1", "stimuli"), "verb": ("verb2",)},
    "E6": {"sentence": ("stimuli1", "stimuli")},
    "E7": {"sentence": ("stimuli1", "stimuli"), "question": ("stimuli2",), "literal": ("answer",)},
    "E8": {"question": ("stimuli1", "stimuli")},
    "E9": {"fragment": ("stimuli1", "stimuli"), "order": ("factor2",)},
    "E10": {"passage": ("stimuli1", "stimuli"), "question": ("stimuli2",)},
}
_UNUSED = ("0", "0.0", "nan")
"""How upstream fills a column that an experiment does not use."""
_INSTRUMENT = re.compile(
    r"\b(?!(?:the|an?) )([\w'-]+) [\w'-]+(?: at| on| to| up| down| out| off| over| for)? "
    r"(?:the|an?|one) (?:[\w'-]+ ){0,3}?([\w'-]+) with\b",
    re.I,
)


class Fields:
    """Looks up the fields of a stimulus, ignoring letter case, spaces and hyphens in names."""

    def __init__(self, experiment: str, stimulus: AnyStimulus) -> None:
        if isinstance(stimulus, Stimulus):
            given: Mapping[str, object] = {
                "factor1": stimulus.condition,
                "factor2": stimulus.factor,
                **stimulus.fields,
            }
        elif isinstance(stimulus, Mapping):
            given = stimulus
        else:
            raise SteelyardError(
                f"The stimulus of {experiment} should be a mapping from field names to values, "
                f"not {quote(stimulus)}."
            )
        self.experiment = experiment
        self._values = {
            column_key(str(name)): value for name, value in given.items() if _is_used(value)
        }

    def get(self, name: str) -> str:
        """Give a field as text, which is empty if the field is absent."""
        value = self._find(name)
        if isinstance(value, list | tuple | set | Mapping):
            raise SteelyardError(
                f"The field {name!r} of an {self.experiment} stimulus should be text, "
                f"not {quote(value)}."
            )
        return "" if value is None else str(value).strip()

    def text(self, name: str) -> str:
        """Give a field that must be present."""
        if value := self.get(name):
            return value
        raise self.missing(name)

    def words(self, name: str) -> tuple[str, ...]:
        """Give a field that is a list, or text with `|`, `;` or `,` between the entries."""
        value = self._find(name)
        if value is None:
            return ()
        entries = value if isinstance(value, list | tuple | set) else _split(str(value))
        return tuple(text for entry in entries if (text := str(entry).strip()))

    def missing(self, *names: str) -> SteelyardError:
        """Make the error for a stimulus that lacks these fields."""
        has = ", ".join(sorted(self._values)[:12]) or "no fields"
        return SteelyardError(
            f"An {self.experiment} stimulus needs {' and '.join(map(repr, names))}. "
            f"This one has: {has}."
        )

    def _find(self, name: str) -> object | None:
        # `Stimuli 1` is E5's prime only beside a target; alone, it is the fragment to code.
        if name == "prime_fragment" and "stimuli2" in self._values:
            return self._values.get("primefragment") or self._values.get("stimuli1")
        columns = (column_key(name), *_UPSTREAM_COLUMNS.get(self.experiment, {}).get(name, ()))
        return next((self._values[key] for key in columns if key in self._values), None)


def stem(fragment: str) -> str:
    """Strip the dots or the blank that mark where a sentence fragment breaks off."""
    return fragment.strip().rstrip("._\u2026 ")


def _is_used(value: object) -> bool:
    return not is_blank(value) and not (
        isinstance(value, str | float | int) and str(value) in _UNUSED
    )


def _split(cell: str) -> list[str]:
    separator = next((mark for mark in "|;" if mark in cell), ",")
    return [entry.strip(" []'\"") for entry in cell.split(separator)]


def _word_forms(fields: Fields) -> dict[str, str]:
    """Give the short and the long form of E3's word."""
    shown = fields.words("options") or tuple(filter(None, map(fields.get, ("field2", "field3"))))
    short, long, order = fields.get("short"), fields.get("long"), fields.get("order").upper()
    if not (short and long):
        if len(shown) != 2:
            raise fields.missing("short", "long")
        by_order = {"SL": shown, "LS": shown[::-1]}
        short, long = by_order.get(order) or sorted(shown, key=len)
    _require_distinct(fields, short, long)
    if not shown and order == "LS":
        return {long: "Long", short: "Short"}
    return _as_shown(fields, {short: "Short", long: "Long"}, shown)


def _holders(fields: Fields) -> dict[str, str]:
    """Give E6's two people: the subject if "with" attaches to the verb, else the object."""
    subject, patient = fields.get("subject"), fields.get("object")
    if not (subject and patient):
        found = _INSTRUMENT.search(fields.get("sentence")[:2000])
        if not found:
            raise fields.missing("subject", "object")
        subject, patient = found.groups()
    subject, patient = (re.sub(r"(?i)^(?:the|an?) ", "", noun) for noun in (subject, patient))
    _require_distinct(fields, subject, patient)
    return _as_shown(fields, {subject: "VP", patient: "NP"})


def holders_and_heads(fields: Fields) -> dict[str, str]:
    """Also accept a head noun, such as "officer" for "police officer", if it is unambiguous."""
    whole = _holders(fields)
    heads = {noun.split()[-1].casefold(): code for noun, code in whole.items()}
    return whole | heads if len(heads) == 2 else whole


def _role_pronouns(fields: Fields) -> dict[str, str]:
    """Give E9's pronouns, coded by whether they refer to the subject or the object."""
    order = fields.text("order")
    if order.upper() not in ("MF", "FM"):
        raise SteelyardError(
            f"The order of an E9 stimulus is MF (a man, then a woman) or FM, not {quote(order)}."
        )
    male, female = ("Subject", "Object") if order.upper() == "MF" else ("Object", "Subject")
    return {"she": female, "her": female, "he": male, "his": male}


def _as_shown(fields: Fields, pair: dict[str, str], shown: tuple[str, ...] = ()) -> dict[str, str]:
    shown = shown or fields.words("options")
    second = list(pair)[1]
    swapped = bool(shown) and shown[0].casefold() == second.casefold()
    return dict(reversed(pair.items())) if swapped else pair


def _require_distinct(fields: Fields, first: str, second: str) -> None:
    if first.casefold() == second.casefold():
        raise SteelyardError(
            f"Both answers of an {fields.experiment} stimulus are {quote(first)}, "
            "so no reply could tell them apart."
        )


ANSWERS: dict[str, Callable[[Fields], dict[str, str]]] = {
    "E1": lambda fields: _as_shown(fields, {"Round": "Round", "Spiky": "Spiky"}),
    "E2": lambda _: {"she": "Female", "her": "Female", "he": "Male", "his": "Male"},
    "E3": _word_forms,
    "E6": _holders,
    "E7": lambda fields: _as_shown(fields, {"Yes": "1", "No": "0"}),
    "E9": _role_pronouns,
    "E10": lambda fields: _as_shown(fields, {"Yes": "1", "No": "0"}) | {"Don't know": "0"},
}
"""The answers or pronouns that a stimulus allows, as text -> code in the order shown."""
