"""Declare the options of the `agreement` commands."""

import datetime
from typing import Annotated, Any, Literal, Self

from cyclopts import Parameter
from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from steelyard.core.errors import SteelyardError
from steelyard.core.options import (
    COMMAND_ONLY,
    UNRECORDED,
    NameOrObject,
    ProtocolOptions,
    SeedOptions,
    flag,
)

DEFAULT_CATALOG = "2024-11"
"""The catalog that is ranked when there is no table to fit one to, and under `upstream`."""
MIN_SHARED = 5
ENOUGH = 10
"""The paper's least number of shared models for a correlation worth reading."""
FEW_PEERS = 5
TIERS = 5
MAX_MORE_MODELS = 500
MAX_K = 200
_VOTE_PER_COLUMN = "--no-one-vote-per-source"
_USUAL_K = 5  # the granularity of BenchBench's leaderboard

AggregateKind = Literal["mean-win-rate", "bradley-terry"]
CorrelationName = Literal["kendall", "pearson", "spearman"]
Strategy = Literal["random", "top", "middle", "bottom", "adjacent"]
Names = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda names: (names,) if isinstance(names, str) else names),
    COMMAND_ONLY,
]

_OTHER_SPELLINGS = {
    "decimal": {".": "point", ",": "comma"},
    "aggregate": {"mwr": "mean-win-rate", "bt": "bradley-terry"},
    "strategy": {
        "top_aggregate": "top",
        "middle_aggregate": "middle",
        "bottom_aggregate": "bottom",
        "somewhere_aggregate": "adjacent",
        "somewhere": "adjacent",
        "all": "random",
    },
}


class AgreementOptions(ProtocolOptions):
    """What all of this benchmark's options have in common."""

    @field_validator(*_OTHER_SPELLINGS, mode="before", check_fields=False)
    @classmethod
    def _accept_other_spellings(cls, value: Any, info: ValidationInfo) -> Any:
        spelled = str(value).strip().casefold().replace("-", "_")
        return _OTHER_SPELLINGS[info.field_name or ""].get(spelled, value)

    @property
    def upstream(self) -> bool:
        """Whether BenchBench's own definitions are asked for."""
        return self.protocol == "upstream"

    def flags(self) -> dict[str, Any]:
        """Give only the options that differ from their defaults, by their flags."""
        changed = {self.flag_of(name) for name, _ in self if self.is_changed(name)}
        return {name: value for name, value in super().flags().items() if name in changed}


class ReadOptions(AgreementOptions):
    """The options of `clean` and `read_scores`, which settle what a table leaves open."""

    heading = "Reading a table"

    lower_is_better: Names = ()
    """A benchmark whose lowest score is best. Repeat for several."""
    higher_is_better: Names = ()
    """A benchmark whose highest score is best. Repeat for several."""
    column: Names = ()
    """Keep only this benchmark, whatever it is called. Repeat for several."""
    model_column: Annotated[str | None, COMMAND_ONLY] = None
    """The column that holds the models' names."""
    layout: Annotated[Literal["wide", "long", "transposed"] | None, COMMAND_ONLY] = None
    """Whether each row is a model, a score or a benchmark."""
    sheet: Annotated[str | None, COMMAND_ONLY] = None
    """The workbook's sheet, or the document's table, to read."""
    decimal: Annotated[Literal["point", "comma"] | None, COMMAND_ONLY] = None
    """The decimal mark of the table's numbers."""


class AddOptions(ReadOptions):
    """The options of `add`, which say where a table is from."""

    heading = "Source"

    date: datetime.date | None = None
    """The day of the table, as YYYY-MM-DD. Default: the day in the file's name, or else today."""
    licence: Annotated[str, flag("--licence", "--license")] = "not stated"
    """The table's licence, which reports show."""
    credit: str | None = None
    """Who made the table, which reports show. Default: the file's name."""


class CatalogOptions(ReadOptions):
    """Which scores are tested, and how their models are matched."""

    heading = "Data"

    data: Annotated[NameOrObject, UNRECORDED] = "official"
    """A further table to test, or starter for a simulated one."""
    catalog: NameOrObject | None = None
    """The scores to test against: recent, 2024-11, 2024-07, holistic, epoch, livebench or none.
    Default: whichever of the first two has more of your models."""
    aliases: Annotated[NameOrObject | None, COMMAND_ONLY] = None
    """A table with the columns alias and model, for models' names that do not match."""

    def __init__(self, /, **values: Any) -> None:
        # One dict of settings serves `rank`, `matrix` and `recommend`. Each takes what it uses.
        unused = Settings.model_fields.keys() - type(self).model_fields.keys()
        super().__init__(**{name: value for name, value in values.items() if name not in unused})


class CorrelationOptions(SeedOptions, AgreementOptions):
    """How two rankings of models are correlated."""

    heading = "Correlation"

    correlation: CorrelationName = "kendall"
    """The correlation coefficient."""
    strategy: Strategy = "random"
    """Which k models of the ranking enter a correlation."""
    k: Annotated[int | None, flag("--k", "--granularity")] = None
    """Models in one correlation, or 0 for all. Default: all, or 5 if the strategy is not random."""
    min_shared: Annotated[int, Field(ge=3)] = MIN_SHARED
    """The fewest models that two rankings must share to be correlated."""

    @model_validator(mode="after")
    def _check_k(self) -> Self:
        if self.k and not 2 <= self.k <= MAX_K:
            raise SteelyardError(f"k must be from 2 to {MAX_K}, or 0 for all models, not {self.k}.")
        return self

    @property
    def subset_size(self) -> int:
        """How many models enter one correlation, or 0 for all that are shared."""
        return (0 if self.strategy == "random" else _USUAL_K) if self.k is None else self.k

    @property
    def models_needed(self) -> int:
        """The fewest shared models that give a correlation."""
        return max(self.subset_size, self.min_shared)

    @property
    def is_window(self) -> bool:
        """Whether one run of k models is correlated: the top, the middle or the bottom."""
        return self.is_ordered and self.strategy != "adjacent"

    @property
    def is_ordered(self) -> bool:
        """Whether it matters which of two rankings is the reference."""
        return self.subset_size > 0 and self.strategy != "random"


class MemberOptions(AgreementOptions):
    """Which benchmarks make the aggregate that each is tested against, and how they are merged."""

    heading = "Aggregate"

    members: Names = ()
    """The benchmarks that make the aggregate, as a,b or all. Default: the catalog's choice."""
    aggregate: Literal["auto", AggregateKind] = "auto"
    """How the members are merged. auto takes bradley-terry if most of their cells are empty."""
    min_members: Annotated[int | None, Field(ge=0)] = None
    """How many members must score a model for it to enter. Default: the catalog's choice."""

    @model_validator(mode="after")
    def _check_protocol(self) -> Self:
        if self.aggregate == "bradley-terry" and self.upstream:
            raise SteelyardError(
                "BenchBench has no Bradley-Terry aggregate. Drop it, or the upstream protocol."
            )
        return self


class Settings(MemberOptions, CorrelationOptions, CatalogOptions):
    """The options of `rank`."""

    one_vote_per_source: Annotated[bool | None, Parameter(negative=_VOTE_PER_COLUMN)] = None
    """Count a source's sub-scores as one benchmark in z-scores. Default: yes, among 5 sources or
    more."""

    def flags(self) -> dict[str, Any]:
        """Give the changed options by their flags, with the negative one if it was given."""
        return super().flags() | {_VOTE_PER_COLUMN: self.one_vote_per_source is False}


class MatrixOptions(CorrelationOptions, CatalogOptions):
    """The options of `matrix`."""

    only: Names = ()
    """Correlate only these benchmarks, given as a,b."""


class RecommendOptions(MemberOptions, CatalogOptions):
    """The options of `recommend`."""

    count: Annotated[int, Field(ge=1), flag("--count", "--limit"), COMMAND_ONLY] = 20
    """How many models to recommend."""
    allowed: Annotated[NameOrObject | None, COMMAND_ONLY] = None
    """A file of the models that you can run, one on each line."""

    def flags(self) -> dict[str, Any]:
        """Give the changed options by their flags, and always the count."""
        return {"--count": self.count} | super().flags()
