"""Run and cache the agreement board's rankings."""

import asyncio
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from steelyard.agreement import Column, ScoreTable, board, matrix, rank, views
from steelyard.core.errors import SteelyardError, choose
from steelyard.core.hosting import quietly
from steelyard.core.result import Result
from steelyard.core.tables import to_csv
from steelyard.core.view import Grid
from steelyard.server.standings import Boards, Standings, in_order, matching
from steelyard.web.agreement.address import AgreementQuery, AgreementSetup, usual_order
from steelyard.web.agreement.uploads import (
    NO_MATCH,
    Reading,
    Upload,
    UploadAnswers,
    UploadStore,
    read_upload,
)

SERVER_SOURCE = "this server: "
"""How the source of each of the server's own columns begins."""
REFUSED = " (match refused)"
"""Ends a name that must match nothing. An alias could not part two names that are spelled alike."""
_LOOK_AGAIN_SECONDS = 30
_FIELDS = {
    "Rank": "rank",
    "Benchmark": "name",
    "Z score": "z",
    "Correlation": "value",
    "Correlation low": "low",
    "Correlation high": "high",
    "p value": "p",
    "Models": "shared",
    "Verdict": "verdict",
    "Firm": "firm",
    "Member": "member",
    "Tag": "tag",
    "Source": "source",
    "At least": "at_least",
    "At most": "at_most",
    "Best rank": "best_rank",
    "Worst rank": "worst_rank",
    "Models correlated": "models",
    "More models": "more_models",
}


@dataclass(frozen=True, eq=False)
class TestedCatalog:
    """A ranking of benchmarks, with the tables and settings that gave it."""

    result: Result
    tables: Sequence[ScoreTable]
    settings: dict[str, Any]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The table's rows, one for each tested benchmark."""
        return self.result.details["benchmarks"]

    @property
    def catalog(self) -> str:
        """The name of the catalog that was asked for or chosen."""
        return self.result.provenance.settings["catalog"]

    @property
    def members(self) -> list[str]:
        """The benchmarks that make the aggregate."""
        return self.result.details["aggregate"]["members"]

    @cached_property
    def summary(self) -> str:
        """The sentence that says what was tested."""
        return views.view(self.result).subtitle

    def marked(self, choice: AgreementQuery) -> str:
        """Name the benchmark to highlight: the chosen one, the visitor's, or the Arena."""
        return max(
            self.rows,
            key=lambda r: (r["name"] == choice.benchmark, r["yours"], r["name"] == "LMSys Arena"),
        )["name"]

    def shown(self, choice: AgreementQuery) -> list[dict[str, Any]]:
        """Filter and sort the rows as the address asks."""
        texts = {i: f"{row['name']} {row['source']}".casefold() for i, row in enumerate(self.rows)}
        found = (self.rows[i] for i in matching(choice.q, texts))
        rows = [row for row in found if not choice.tag or row["tag"] in choice.tag or row["yours"]]
        sort = choice.sort or "rank"

        def key(row: dict[str, Any]) -> Any:
            return row[sort].casefold() if isinstance(row[sort], str) else row[sort]

        return in_order(rows, key, choice.order or usual_order(sort))

    def csv(self, choice: AgreementQuery) -> str:
        """Write the rows that the address leaves as CSV."""
        lines = ([row[key] for key in _FIELDS.values()] for row in self.shown(choice))
        return to_csv([_FIELDS, *lines])


class AgreementBoard:
    """Runs and caches the page's tests, one at a time so that they cannot slow other pages."""

    def __init__(self, boards: Boards) -> None:
        self._boards, self._lock = boards, threading.Lock()
        self.slots = asyncio.Semaphore(8)
        """Requests that wait for this board must not take the threads that other pages need."""
        self.uploads = UploadStore()
        self._catalogs = lru_cache(1)(lambda period: board.catalogs_here())
        self._ours = lru_cache(1)(_columns_of)
        self._read = lru_cache(16)(read_upload)
        self._tested = lru_cache(32)(_tested)
        self._usual = lru_cache(None)(
            lambda name, analyses: _tested(AgreementSetup(), (name,), analyses=analyses)
        )

    def catalogs(self) -> list[str]:
        """Name the catalogs that are on this machine."""
        return self._catalogs(time.monotonic() // _LOOK_AGAIN_SECONDS)

    def catalog(self, name: str) -> str:
        """Find a catalog on this machine. No name stands for the first."""
        return choose("catalog", name, self.catalogs()) if name else self.catalogs()[0]

    def server_columns(self) -> ScoreTable | None:
        """Give the columns of the server's model boards as a table, if there are any."""
        return self._ours(*(one for one in self._boards.every() if one.board.subject == "model"))

    def read(self, upload: Upload) -> Reading:
        """Read an upload as its visitor says."""
        with self._lock:
            return self._read(upload.file, upload.answers.read_options())

    def remove(self, visitor: str) -> None:
        """Delete a visitor's uploads, and all that was computed from them."""
        self.uploads.remove(visitor)
        with self._lock:
            self._read.cache_clear()
            self._tested.cache_clear()
            board.forget_names()

    def test(self, asked: AgreementSetup, upload: Upload | None = None) -> TestedCatalog:
        """Rank the benchmarks of a catalog, with those of the server or an upload."""
        table = self.read(upload).require() if upload else None
        ours = self.server_columns() if asked.ours else None
        if asked.ours and ours is None:
            raise SteelyardError("No model has finished on this server's boards yet.")
        names: tuple[str, ...] = (self.catalog(asked.catalog),)
        if asked.members_of and not asked.members:
            raise SteelyardError("The aggregate needs a member. Tick at least one under Settings.")
        if upload and not (asked.catalog or asked.names_members):
            names = board.candidates(self.catalogs())
        setup = AgreementSetup.model_validate(dict(asked))  # without what only filters the table
        with self._lock:
            return self._tested(setup, names, ours, table, upload.answers if upload else None)

    def usual(self, catalog: str, *, analyses: bool = False) -> TestedCatalog:
        """Rank a catalog on its own with the default settings, and if asked run the analyses."""
        name = self.catalog(catalog)
        with self._lock:
            return self._usual(name, analyses)

    def pair(self, tested: TestedCatalog, names: Sequence[str]) -> Grid | str:
        """Compare two benchmarks in a table, or say why they cannot be compared."""
        try:
            with self._lock, quietly():
                found = matrix(tested.tables, only=names, **tested.settings)
        except SteelyardError:
            return "These two share too few models with different scores to be correlated."
        return board.pair_grid(found)


def _tested(
    setup: AgreementSetup,
    names: tuple[str, ...],
    ours: ScoreTable | None = None,
    upload: ScoreTable | None = None,
    answers: UploadAnswers | None = None,
    *,
    analyses: bool = False,
) -> TestedCatalog:
    """Rank the named catalog, or of several the one that best fits the tables."""
    meant = answers.meant if answers else {}
    if upload:
        models = (name + REFUSED * (meant.get(name) == NO_MATCH) for name in upload.models)
        upload = replace(upload, models=tuple(models))
    tables = [table for table in (upload, ours) if table]
    aliases = {name: model for name, model in meant.items() if model != NO_MATCH}
    catalogs = {c.name: c for c in (board.catalog_for(tables, name, aliases) for name in names)}
    settings = setup.model_dump(include={"correlation", "strategy"})
    settings |= {"k": setup.k or None, "aliases": aliases or None}
    members = ("all",) if "none" in catalogs else setup.members_in(names[0])
    among = tuple(catalogs.values())
    with quietly():  # the log should not name visitors' columns
        result = rank(
            tables,
            catalog=among if among[1:] else among[0],
            members=members,
            analyses=analyses,
            **settings,
        )
    chosen = catalogs[result.provenance.settings["catalog"]]
    return TestedCatalog(result, tables, settings | {"catalog": chosen})


def _columns_of(*boards: Standings) -> ScoreTable | None:
    """Make a benchmark of each published column that has two models or more."""
    found: dict[Column, dict[str, float]] = {}
    for standings in boards:
        for metric in standings.board.metrics:
            for number, table in enumerate(standings.tables(metric), 1):
                suffix, source = f" ({number})" * (number > 1), SERVER_SOURCE + table.conditions
                for place, column in enumerate([table.overall, *table.columns]):
                    scores: dict[str, float] = {}
                    for line in table.lines:
                        row = standings.rows[line.row]
                        if figure := [line.average, *line.figures][place]:
                            scores.setdefault(row.model or row.name, figure.value)
                    if column and len(scores) > 1:
                        name = f"{standings.board.title}: {column.label}{suffix}"
                        lower = column.better == "lower"
                        found[Column(name, source, lower_is_better=lower, from_user=True)] = scores
    return board.table_of(found) if found else None
