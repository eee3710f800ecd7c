"""One cell of an experiment, and the fields that its prompt and its coder read."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.rows import column_key, is_blank


@dataclass(frozen=True)
class Stimulus:
    """An item in one condition: the unit that is sampled and scored."""

    experiment: str
    id: str
    """Names the cell; upstream's `Question_ID`."""
    item: str
    condition: str
    factor: str = ""
    """The level of the second factor, such as the order of the options."""
    fields: Mapping[str, object] = field(default_factory=dict, hash=False)
    """What is shown and what the coder needs, under our names or upstream's."""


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


class Fields:
    """A stimulus's fields, found whatever their letter case, spaces or hyphens."""

    def __init__(self, experiment: str, stimulus: Stimulus | Mapping[str, object]) -> None:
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
        """A field as text; empty if it is absent."""
        value = self._find(name)
        if isinstance(value, list | tuple | set | Mapping):
            raise SteelyardError(
                f"The field {name!r} of an {self.experiment} stimulus should be text, "
                f"not {quote(value)}."
            )
        return "" if value is None else str(value).strip()

    def text(self, name: str) -> str:
        if value := self.get(name):
            return value
        raise self.missing(name)

    def words(self, name: str) -> tuple[str, ...]:
        """A list, or one table cell with `|`, `;` or `,` between the entries."""
        value = self._find(name)
        if value is None:
            return ()
        entries = value if isinstance(value, list | tuple | set) else _split(str(value))
        return tuple(text for entry in entries if (text := str(entry).strip()))

    def missing(self, *names: str) -> SteelyardError:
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
    """A fragment without the dots or the blank that mark where it breaks off."""
    return fragment.strip().rstrip("._\u2026 ")


def _is_used(value: object) -> bool:
    return not is_blank(value) and not (
        isinstance(value, str | float | int) and str(value) in _UNUSED
    )


def _split(cell: str) -> list[str]:
    separator = next((mark for mark in "|;" if mark in cell), ",")
    return [entry.strip(" []'\"") for entry in cell.split(separator)]
