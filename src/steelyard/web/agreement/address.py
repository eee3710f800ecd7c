"""The agreement board's address, which holds every setting and every answer about an upload."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator
from starlette.datastructures import FormData

from steelyard.agreement.options import ReadOptions
from steelyard.server.records import BadInput
from steelyard.server.standings import Address, Order

NO_MATCH = "-"
"""As the model that a name stands for, this refuses every match."""


class UploadAnswers(Address, frozen=True):
    """What a visitor says of an upload: how to read it, and which models its names mean."""

    sheet: str = Field(default="", description="The workbook's sheet, or the document's table.")
    model_column: str = Field(default="", description="The column of the models' names.")
    layout: str = Field(default="", description="wide, long or transposed.")
    decimal: str = Field(default="", description="point or comma.")
    column: tuple[str, ...] = Field(default=(), description="Only these columns are benchmarks.")
    lower_is_better: tuple[str, ...] = ()
    higher_is_better: tuple[str, ...] = ()
    alias: tuple[str, ...] = Field(default=(), description="A model's name in the upload.")
    model: tuple[str, ...] = Field(
        default=(), description=f"For each alias, the catalog's name, or {NO_MATCH} for no match."
    )

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if len(self.alias) != len(self.model):
            raise ValueError("Give one model for each alias")
        return self

    @property
    def meant(self) -> dict[str, str]:
        """The model that the visitor says each name stands for."""
        return {name: model for name, model in zip(self.alias, self.model, strict=True) if model}

    def read_options(self) -> ReadOptions:
        """Give the answers that the reader takes."""
        return ReadOptions(**{k: v for k, v in self if v and k in ReadOptions.model_fields})

    def answered(self, form: FormData) -> Self:
        """Take in one of the page's forms: about the layout, the names or the columns."""

        def rows(*fields: str) -> list[Any]:
            return list(zip(*(map(str, form.getlist(name)) for name in fields), strict=False))

        if "layout" in form:
            shape = {name: str(form.get(name, "")) for name in ("sheet", "model_column", "layout")}
            said = self.but(**shape, decimal=str(form.get("decimal", "")))
            if self == self.but(**shape):
                return said
            return said.but(
                column=(), lower_is_better=(), higher_is_better=()
            )  # they are others now
        if names := rows("alias", "picked", "typed"):
            meant = {name: typed.strip() or picked for name, picked, typed in names}
            meant = {name: model for name, model in meant.items() if model}
            return self.but(alias=tuple(meant), model=tuple(meant.values()))
        ticked, better = tuple(map(str, form.getlist("column"))), dict(rows("offered", "better"))
        if not ticked:
            raise BadInput("Tick at least one column as a benchmark.")
        return self.but(
            column=ticked,
            lower_is_better=tuple(name for name in ticked if better.get(name) == "lower"),
            higher_is_better=tuple(name for name in ticked if better.get(name) == "higher"),
        )


class AgreementSetup(UploadAnswers, frozen=True):
    """The part of the page's address that decides what is computed."""

    catalog: str = Field(
        default="", description="By default the best overlap with an upload, or else the first."
    )
    members: tuple[str, ...] = Field(default=(), description="Benchmarks' names, or `all`.")
    members_of: str = Field(default="", description="The one catalog in which `members` apply.")
    correlation: str = Field(default="kendall", description="kendall, pearson or spearman.")
    strategy: str = Field(default="random", description="random, top, middle, bottom, adjacent.")
    k: int = Field(default=0, description="Models in one correlation. 0: all, or 5 if not random.")
    ours: bool = Field(default=False, description="Test the columns of the server's model boards.")

    @property
    def names_members(self) -> bool:
        """Whether the members are given by name, and so belong to one catalog."""
        return bool(self.members) and "all" not in self.members

    def members_in(self, catalog: str) -> tuple[str, ...]:
        """Give the members that are asked for in a catalog. None stands for its usual ones."""
        if "all" in self.members:
            return ("all",)
        return self.members if self.members_of in ("", catalog) else ()


class AgreementQuery(AgreementSetup, frozen=True):
    """The page's whole address: the setup, and how its table is filtered and sorted."""

    upload: str = Field(default="", description="A table that this browser has uploaded.")
    benchmark: str = Field(default="", description="The one that the histogram marks.")
    q: str = Field(default="", max_length=200)
    tag: tuple[str, ...] = ()
    sort: Literal["", "rank", "name", "z", "value", "p", "shared", "source"] = ""
    order: Order = ""

    def query(self, **changes: Any) -> dict[str, Any]:
        """Give the query of a link to the same page, leaving out what has its default."""
        given = super().query(**changes)
        return {k: v for k, v in given.items() if k not in _DEFAULTS or v != _DEFAULTS[k]}

    def without(self, *names: str) -> dict[str, Any]:
        """Give the query of the same page, but for these parameters."""
        return self.query(**{name: _DEFAULTS[name] for name in names})

    def with_upload(self, upload: str = "") -> Self:
        """Keep the settings for another upload or for none, and drop what was said of this one."""
        return self.but(**dict(UploadAnswers()), upload=upload, benchmark="")

    def tab(self, catalog: str, shown: str) -> dict[str, Any]:
        """Give the query of a catalog's tab. The members ticked in `shown` stay its own."""
        members = self.members if catalog or not self.names_members else ()
        of = (self.members_of or shown) if catalog and self.names_members else ""
        return self.query(catalog=catalog, members=members, members_of=of, benchmark="", tag=())


_DEFAULTS = dict(AgreementQuery())


def usual_order(sort: str) -> Order:
    """Give the direction in which a column sorts unless the visitor says otherwise."""
    return "desc" if sort in ("z", "value", "shared") else "asc"
