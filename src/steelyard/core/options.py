"""Options that are declared once.

Each field of an `Options` class becomes a command-line flag, a Python keyword, a line of help, an
entry in a Result's provenance and a part of the key under which unfinished work is resumed.
"""

import inspect
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from functools import wraps
from itertools import pairwise
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    ClassVar,
    Literal,
    Self,
    TypeVar,
    get_args,
    get_origin,
)

from cyclopts import Parameter
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    SkipValidation,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from steelyard.core.errors import SteelyardError, choose, explain_option, suggest
from steelyard.core.hashing import digest

OptionsT = TypeVar("OptionsT", bound="Options")
R = TypeVar("R")

ProtocolName = Literal["corrected", "upstream"]

if TYPE_CHECKING:
    NameOrObject = Any
else:
    # The command line gives a name. Python may also give the thing itself, such as a loaded model.
    NameOrObject = SkipValidation[str]


class Mark(Enum):
    """A note on an option, written in its `Annotated` type, that says where it counts."""

    SPEED_ONLY = "It changes how fast the work runs, so it is not in the resume key."
    INPUT = "It names an input. A hash of that input stands for it in the resume key."
    COMMAND_ONLY = "It is in the provenance's command, but not among its settings."
    UNRECORDED = "It says where the work runs or is kept, so neither key nor provenance has it."
    BOARD = "A leaderboard's operator may set it in an offer."


SPEED_ONLY, INPUT, COMMAND_ONLY, UNRECORDED, BOARD = Mark

DECLARED: Any = object()
"""The default of a parameter that is also an option. `accepts` puts the declared default there."""


def flag(*names: str) -> Parameter:
    """Name an option's flags, where they differ from its keyword. Commands record the first."""
    return Parameter(name=names)


@Parameter(name="*")
class Options(BaseModel):
    """The options of one command. A field's docstring is its help.

    A subclass may declare an inherited field again to change its default. The field then keeps
    its help and its marks, unless it is given new ones.
    """

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        arbitrary_types_allowed=True,
        allow_inf_nan=False,
        defer_build=True,  # a command uses one of these classes, and imports many
    )

    heading: ClassVar[str | None] = None
    """The heading in `--help` for the fields that this very class declares."""

    def __init__(self, /, **values: Any) -> None:
        known = type(self).model_fields
        for name in values.keys() - known.keys():
            raise SteelyardError(f"Unknown option {name!r}.{suggest(name, known)}")
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise SteelyardError(explain_option(error)) from None

    @classmethod
    def __pydantic_init_subclass__(cls, **config: Any) -> None:
        for name in inspect.get_annotations(cls).keys() & cls.model_fields.keys():
            field = cls.model_fields[name]
            parents = (getattr(base, "model_fields", {}).get(name) for base in cls.__mro__[1:-2])
            if inherited := next(filter(None, parents), None):
                field.description = field.description or inherited.description
                kinds = (Parameter,) if _marks(field) else (Parameter, Mark)
                field.metadata[:0] = [m for m in inherited.metadata if isinstance(m, kinds)]
            field.description = " ".join((field.description or "").split())
            if heading := vars(cls).get("heading"):
                field.metadata.append(Parameter(group=heading))
            if field.default is False or field.default in ((), []):
                field.metadata.append(Parameter(show_default=False))
            if field.default is True:
                field.metadata.append(Parameter(negative=_negated(cls.flag_of(name))))

    @field_validator("*", mode="before")
    @classmethod
    def _spell_choices(cls, value: Any, info: ValidationInfo) -> Any:
        """Let a `Literal` field take its choices in any case, with hyphens or underscores."""
        name = info.field_name or ""
        choices = list(_choices(cls.model_fields[name].annotation))
        if not choices or value is None:
            return value
        kind = cls.flag_of(name)[2:].replace("-", " ")
        if isinstance(value, list | tuple):
            return [choose(kind, member, choices) for member in value]
        return choose(kind, value, choices)

    @field_validator("*", mode="before")
    @classmethod
    def _read_empty_paths(cls, value: Any, info: ValidationInfo) -> Any:
        """Read an optional path that is "" as not given. `Path("")` would be the working folder."""
        is_optional_path = cls.model_fields[info.field_name or ""].annotation == Path | None
        return None if is_optional_path and isinstance(value, str) and not value else value

    @classmethod
    def marked(cls, *marks: Mark) -> list[str]:
        """List the options that have any of these marks."""
        fields = cls.model_fields.items()
        return [name for name, field in fields if _marks(field) & {*marks}]

    @classmethod
    def flag_of(cls, name: str) -> str:
        """Give the command-line flag of an option."""
        metadata = cls.model_fields[name].metadata
        named = [tuple(m.name) for m in metadata if isinstance(m, Parameter) and m.name]
        return named[-1][0] if named else "--" + name.replace("_", "-")

    def is_changed(self, name: str) -> bool:
        """Tell whether an option differs from its default."""
        value, default = getattr(self, name), type(self).model_fields[name].default
        return not (isinstance(value, type(default)) and value == default)

    def replace(self, **changes: Any) -> Self:
        """Make a copy with some options changed, and check it."""
        return type(self)(**{name: getattr(self, name) for name in self.model_fields_set} | changes)

    def part(self, kind: type[OptionsT], **changes: Any) -> OptionsT:
        """Make options of another class from the fields that the two classes share."""
        return kind(**{name: value for name, value in self if name in kind.model_fields} | changes)

    def key(self) -> str:
        """Hash the options that the work's outcome depends on."""
        return digest(self._without(SPEED_ONLY, INPUT, UNRECORDED))

    def settings(self) -> dict[str, Any]:
        """Give the options that a Result's provenance lists as its settings."""
        return self._without(COMMAND_ONLY, UNRECORDED)

    def flags(self) -> dict[str, Any]:
        """Give the options that a command needs to repeat the work, by their flags."""
        flags = {}
        for name, value in self._without(UNRECORDED).items():
            if type(self).model_fields[name].default is True:
                flags[_negated(self.flag_of(name))] = not value
            else:
                flags[self.flag_of(name)] = value
        return flags

    def command(self, words: Sequence[str]) -> str | None:
        """Write the command that repeats the work, or None if an input exists only in memory."""
        flags = self.flags()
        return command_line(words, flags) if _is_plain(list(flags.values())) else None

    def _without(self, *marks: Mark) -> dict[str, Any]:
        left_out = self.marked(*marks)
        return {name: _as_json(value) for name, value in self if name not in left_out}


class SeedOptions(Options):
    """The seed of a command that draws anything at random."""

    seed: Annotated[int, Field(ge=0, le=2**63 - 1), COMMAND_ONLY] = 0
    """The seed of every random draw, the bootstrap's included."""


class ProtocolOptions(Options):
    """Whose definitions a benchmark follows."""

    protocol: Annotated[ProtocolName, COMMAND_ONLY] = "corrected"
    """Score with the benchmark's known faults corrected, or exactly as its authors' code does."""


class ClusterOptions(Options):
    """Where the work runs."""

    heading = "Cluster"

    cluster: Annotated[str | None, SkipValidation, UNRECORDED] = None
    """Run on the workers of this Dask scheduler, such as tcp://10.0.0.1:8786."""


class GateOptions(Options):
    """The options that turn a comparison into a check for continuous integration."""

    heading = "Gate"

    fail_if_worse: bool = False
    """Exit with 1 if the second is shown to be worse, and with 3 if the two cannot be judged."""
    tolerance: NonNegativeFloat | None = None
    """The drop that the gate allows in each score, such as 0.02 for two percentage points. By
    default it allows none."""

    @model_validator(mode="after")
    def _check_is_gate(self) -> Self:
        # Were it ignored, a pipeline would pass whatever the scores.
        if self.tolerance is not None and not self.fail_if_worse:
            raise SteelyardError("--tolerance needs --fail-if-worse.")
        return self

    def check_is_pair(self, n_runs: int) -> None:
        """Refuse to judge any number of runs but two."""
        if self.fail_if_worse and n_runs != 2:
            raise SteelyardError(
                f"--fail-if-worse takes a baseline and one other, not {n_runs} runs."
            )

    def check_is_share(self) -> None:
        """Refuse a tolerance that no drop in a score from 0 to 1 could exceed."""
        if self.tolerance is not None and self.tolerance >= 1:
            raise SteelyardError(
                f"These scores run from 0 to 1, so a tolerance of {self.tolerance:g} would pass "
                f"anything. For {self.tolerance:g}%, write --tolerance {self.tolerance / 100:g}."
            )


class VaryOptions(GateOptions):
    """The options of a comparison of replies, which may have been asked for in different ways."""

    heading = "Gate"

    vary: tuple[str, ...] = ()
    """The conditions in which the runs are meant to differ, such as system or reasoning-effort.
    Separate several with commas."""

    @field_validator("vary", mode="before")
    @classmethod
    def _split(cls, names: Any) -> list[str]:
        return split_names(names)


def accepts(kind: type[Options]) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """Let a function that takes `options` also take each of its fields as a keyword.

    `evaluate(model, ablation="mean")` then reaches `evaluate` with `options.ablation` set. A
    parameter that is named like a field gets the same value as that field.
    """

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        signature = inspect.signature(function)
        shared = [name for name in signature.parameters if name in kind.model_fields]

        @wraps(function)
        def call(*arguments: Any, options: Options | None = None, **keywords: Any) -> R:
            changes = {k: keywords.pop(k) for k in list(keywords) if k not in signature.parameters}
            bound = signature.bind_partial(*arguments, **keywords).arguments
            changes |= {name: bound[name] for name in shared if name in bound}
            if options is None:
                options = kind(**changes)
            elif not isinstance(options, kind):
                options = options.part(kind, **changes)
            elif changes:
                options = options.replace(**changes)
            bound |= {name: getattr(options, name) for name in shared} | {"options": options}
            filled = inspect.BoundArguments(signature, bound)
            return function(*filled.args, **filled.kwargs)

        _document(call, signature, kind)
        return call

    return decorate


def split_names(names: str | Sequence[object] | None) -> list[str]:
    """List the names that were given in a sequence, with commas between them, or both."""
    groups = [names] if isinstance(names, str) else names or []
    return [name.strip() for group in groups for name in str(group).split(",") if name.strip()]


def command_line(words: Sequence[str], flags: Mapping[str, object]) -> str:
    """Write a `steelyard` command. None and False leave a flag out, and a list repeats it."""
    arguments = []
    for before, word in pairwise(["", *words]):
        is_odd_file = re.match(r"-[^-]", word) and not before.startswith("--")
        arguments.append(f"./{word}" if is_odd_file else word)  # or it would be read as a flag
    for name, value in flags.items():
        spelled = "--" + name.removeprefix("--").replace("_", "-")
        for member in value if isinstance(value, list) else [value]:
            if member is True:
                arguments.append(spelled)
            elif isinstance(member, str) and member.startswith("-"):
                arguments.append(f"{spelled}={member}")  # apart, it would be read as a flag
            elif member is not None and member is not False:
                arguments += [spelled, str(member)]
    return shlex.join(["steelyard", *arguments])


def _document(function: Any, signature: inspect.Signature, kind: type[Options]) -> None:
    """Show the options in the signature and the docstring that `help()` prints."""
    parameters = dict(signature.parameters)
    parameters["options"] = parameters["options"].replace(default=None)
    for name, field in kind.model_fields.items():
        keyword = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
        parameters[name] = parameters.get(name, keyword)
        if not field.is_required():
            parameters[name] = parameters[name].replace(default=field.default)
    function.__signature__ = signature.replace(parameters=list(parameters.values()))
    lines = [f"    {name}: {field.description}" for name, field in kind.model_fields.items()]
    function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *lines])


def _marks(field: FieldInfo) -> set[Mark]:
    return {entry for entry in field.metadata if isinstance(entry, Mark)}


def _negated(flag: str) -> str:
    return "--no-" + flag.removeprefix("--")


def _choices(annotation: Any) -> Iterator[str]:
    """The strings of a `Literal`, also inside a list or an optional."""
    for argument in get_args(annotation):
        if get_origin(annotation) is not Literal:
            yield from _choices(argument)
        elif isinstance(argument, str):
            yield argument


def _as_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_as_json(member) for member in value]
    if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device"):
        return str(value).removeprefix("torch.")
    return str(os.fspath(value)) if isinstance(value, os.PathLike | str) else value


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | None)
