"""The agreement board's address, which holds every setting and names the upload."""

from typing import Any, Literal, Self

from pydantic import Field

from steelyard.server.standings import Address, Order


class AgreementSetup(Address, frozen=True):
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
        """Give the members that are asked for in a catalog, or none for its usual ones."""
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
        """Keep the settings for another upload, or for none."""
        return self.but(upload=upload, benchmark="")

    def tab(self, catalog: str, shown: str) -> dict[str, Any]:
        """Give the query of a catalog's tab. The members ticked in `shown` stay its own."""
        members = self.members if catalog or not self.names_members else ()
        of = (self.members_of or shown) if catalog and self.names_members else ""
        return self.query(catalog=catalog, members=members, members_of=of, benchmark="", tag=())


_DEFAULTS = dict(AgreementQuery())


def usual_order(sort: str) -> Order:
    """Give the direction in which a column sorts unless the visitor says otherwise."""
    return "desc" if sort in ("z", "value", "shared") else "asc"
