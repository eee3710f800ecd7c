"""A row of the table: a method, and how it is run to find circuits."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from steelyard.circuits.ablations import choose_ablation
from steelyard.circuits.cells import OBJECTIVE_FOLDERS, Cell, slug, split_names
from steelyard.circuits.levels import choose_level
from steelyard.circuits.methods.registry import METHODS, Method, Scorer, choose_method
from steelyard.core.errors import SteelyardError, choose, quote

MethodChoice = str | Method | Scorer

_COUNTS = ("pairs", "steps")


@dataclass(frozen=True)
class Row:
    given: MethodChoice
    """As `discover` takes it, without the options that followed it."""
    method: Method
    ablation: str
    level: str
    counts: Mapping[str, int]
    """Its own numbers of training pairs and of steps."""

    @classmethod
    def of(cls, spelled: MethodChoice, level: str | None, metric: str) -> Self:
        given, options = _split(spelled) if isinstance(spelled, str) else (spelled, {})
        method = choose_method(given)
        ablation = options.get("ablation", "patching")
        level = choose_level(options.get("level") or level or method.levels[0])
        method.check(level=level, ablation=ablation, metric=metric)
        counts = {name: options[name] for name in _COUNTS if name in options}
        if "steps" in counts and method.steps is None:
            raise SteelyardError(f"The method {method.name} takes no steps.")
        if ablation != "patching" and not method.ablates:
            raise SteelyardError(f"The method {method.name} has no ablation to choose.")
        return cls(given, method, ablation, level, counts)

    @property
    def is_built_in(self) -> bool:
        return METHODS.built_in.get(self.method.name) is self.method

    @property
    def name(self) -> str:
        """Such as `eap`, `eap:mean:node` or `exact:pairs=4`."""
        return ":".join([self._short, *self._options])

    @property
    def label(self) -> str:
        """Such as `EAP (mean, node)`."""
        options = ", ".join(self._options)
        return f"{self.method.label} ({options})" if options else self.method.label

    @property
    def spelled(self) -> str | None:
        """For `--method`; None for a function in memory."""
        if not (self.is_built_in or isinstance(self.given, str)):
            return None
        return ":".join([self.method.name, *self._options])

    @property
    def folder(self) -> str:
        """MIB's `<method>_<ablation>_<level>`."""
        method = "-".join([self._short, *(f"{n}-{name}" for name, n in self.counts.items())])
        return f"{method}_{self.ablation}_{self.level}"

    @property
    def selection(self) -> str:
        return self.method.selection if self.level == "edge" else "top-n"

    @property
    def objectives(self) -> tuple[str | None, ...]:
        """One circuit is found for each."""
        return self.method.objectives or (None,)

    def circuit_file(self, cell: Cell, objective: str | None) -> Path:
        parent = OBJECTIVE_FOLDERS[objective] if objective else ""
        return Path(self.folder, parent, cell.folder, "importances.pt")

    @property
    def _short(self) -> str:
        return slug(self.method.name.rpartition(":")[2]) or "method"

    @property
    def _options(self) -> list[str]:
        usual = ("patching", self.method.levels[0])
        words = [word for word in (self.ablation, self.level) if word not in usual]
        return words + [f"{name}={n}" for name, n in self.counts.items()]


def read_rows(
    methods: MethodChoice | Iterable[MethodChoice], level: str | None, metric: str
) -> list[Row]:
    rows: dict[str, Row] = {}
    if isinstance(methods, str) or not isinstance(methods, Iterable):
        methods = [methods]
    for given in methods:
        for spelled in split_names(given) if isinstance(given, str) else [given]:
            row = Row.of(spelled, level, metric)
            other = rows.setdefault(row.name, row)
            if (other.spelled or other.given) != (row.spelled or row.given):
                raise SteelyardError(f"Two methods would both be called {row.name}. Rename one.")
    return list(rows.values())


def _split(spelled: str) -> tuple[str, dict[str, Any]]:
    """The method, and the options that follow it after colons, in any order."""
    name, *parts = spelled.split(":")
    if parts and (
        name.endswith(".py") or not (_spells(choose_method, name) or _spells(_option, parts[0]))
    ):
        name += f":{parts.pop(0)}"  # a user's function
    options: dict[str, Any] = {}
    for kind, value in map(_option, parts):
        if options.setdefault(kind, value) != value:
            raise SteelyardError(f"The method {spelled} gives its {kind} twice.")
    return name, options


def _option(part: str) -> tuple[str, str | int]:
    name, sign, number = part.partition("=")
    if not sign:
        is_level = _spells(choose_level, part)
        return ("level", choose_level(part)) if is_level else ("ablation", choose_ablation(part))
    name, number = choose("option of a method", name, _COUNTS), number.strip()
    if not (number.isdecimal() and len(number) < 10 and int(number) > 0):
        raise SteelyardError(f"The {name} should be a positive whole number, not {quote(number)}.")
    return name, int(number)


def _spells(read: Callable[[str], object], name: str) -> bool:
    try:
        read(name)
    except SteelyardError:
        return False
    return True
