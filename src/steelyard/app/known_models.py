"""The models that a server's boards have results for, under whichever names they use."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from steelyard.core.errors import quote
from steelyard.models.names import hub_id
from steelyard.server.records import NotFound
from steelyard.server.service import Server
from steelyard.server.standings import FACTS, Boards, Listing, Selection, Standings, fact, select

METHODS_SHOWN = 10


@dataclass(frozen=True)
class Sighting:
    """One board on which a model appears."""

    standings: Standings
    label: str
    """The model's name in that board's filter."""


class KnownModels:
    """Gathers each model's results across the boards, for the site's model pages."""

    def __init__(self, server: Server, boards: Boards) -> None:
        self._server, self._boards = server, boards
        self._on = lru_cache(2 * len(server.boards))(lambda one: dict(self._find(one)))

    def every(self) -> dict[str, list[Sighting]]:
        """Map each hub id to its boards. A bare name joins the only hub id that ends in it."""
        seen = [
            (model, Sighting(standings, label))
            for standings in self._boards.every()
            for label, model in self._on(standings).items()
        ]
        names = {model.casefold(): model for model, _ in reversed(seen)}
        owned: dict[str, set[str]] = {}
        for key in (key for key in names if "/" in key):
            owned.setdefault(key.rpartition("/")[2], set()).add(key)
        found: dict[str, list[Sighting]] = {}
        for model, sighting in seen:
            keys = owned.get(model.casefold(), set())
            name = names[min(keys) if len(keys) == 1 else model.casefold()]
            found.setdefault(name, []).append(sighting)
        return dict(sorted(found.items(), key=lambda item: item[0].casefold()))

    def listings(self, model: str) -> tuple[str, list[Listing]]:
        """Give a model's name, and tables of its rows and of the best methods on it."""
        known = self.every()
        wanted = {model.casefold(), hub_id(model).casefold()}
        for name, sightings in known.items():
            if wanted & {name.casefold(), *(one.label.casefold() for one in sightings)}:
                return name, list(_listings(sightings))
        raise NotFound(f"No board has a result for the model {quote(model)}.")

    def _find(self, standings: Standings) -> Iterator[tuple[str, str]]:
        if standings.board.subject == "model":
            for label in standings.models(standings.metric()):
                yield label, hub_id(label)
            return
        cells = (cell for row in standings.published for cell in row.cells)
        examples = {m.column.model: cell.id for cell in cells for m in cell.measures}
        track = "causal" if standings.board.name == "causal" else "circuits"
        for title, cell in examples.items():
            if title:
                yield title, hub_id(self._server.result(cell).provenance.model or title, track)


def _listings(sightings: list[Sighting]) -> Iterator[Listing]:
    for standings in dict.fromkeys(one.standings for one in sightings):
        for metric in standings.board.metrics:
            offered = standings.models(metric)
            labels = [s.label for s in sightings if s.standings is standings and s.label in offered]
            if not labels:
                continue
            rows = [row for row in standings.published if row.model in labels]
            facts = tuple(name for name in FACTS if any(fact(row, name) for row in rows))
            listing = select(standings, Selection(view=metric.key, model=tuple(labels), show=facts))
            scored = [
                [line for line in lines if line.average or any(line.figures)][:METHODS_SHOWN]
                for _, lines in listing.parts
            ]
            if listing := listing.keeping(line for lines in scored for line in lines):
                yield listing
