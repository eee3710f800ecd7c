"""Choosing what the viewer shows of one run or two: filters, searches and what flipped."""

import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal

import numpy as np
import pandas
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from steelyard.core.errors import SteelyardError
from steelyard.web.transcript_index import FACETS, TranscriptIndex, folded

VERDICTS = ("right", "wrong", "unreadable", "missing")
SEARCH_SECONDS = 0.4
"""How long a page may search. It then shows what it has, and the next one carries on."""

_TINY = 1e-9
_PARTS = {"": (0, 2), "reply": (0, 1), "thinking": (1, 2)}  # of a reply's start, middle and end

Mask = NDArray[np.bool_]
Places = NDArray[np.intp]


class Filters(BaseModel, frozen=True):
    """What a page's address asks for."""

    search: str = Field(default="", max_length=1000)
    within: Literal["", "question", "reply", "thinking", "id"] = ""
    dataset: str = ""
    subject: str = ""
    task: str = ""
    variant: str = ""
    verdict: str = ""
    finish: str = ""
    inconsistent: bool = False
    show: Literal["", "flipped", "worse", "better", "less-consistent", "all"] = ""
    """Which of two runs' items are listed. By default, those that flipped."""


class Runs:
    """One run, or two whose items are paired by key.

    A cell is one variant of one item. It has a reply in each run, or many where they are samples.
    """

    def __init__(self, indexes: Sequence[TranscriptIndex]) -> None:
        self.indexes, self.is_pair = indexes, len(indexes) == 2
        every = pandas.concat([index.items for index in indexes]).drop_duplicates("key")
        self.items = every.set_index("key")[["dataset", "subject", "id", "question"]]
        self.ids: list[str] = self.items["id"].tolist()
        self.places = np.array([_places(index.items.key, self.items.index) for index in indexes])
        """[runs, items]: where each run has an item, or -1."""
        if self.is_pair and not (self.places >= 0).all(axis=0).any():
            raise SteelyardError("The runs have nothing in common. View one at a time.")
        self.replies = self._joined_replies()
        self.reply_spans = self.replies[["run", "start", "middle", "end"]].to_numpy()
        spans = [index.items[["start", "middle", "end"]].to_numpy().tolist() for index in indexes]
        self.item_spans = [
            [of_run[at] if at >= 0 else None for of_run, at in zip(spans, places, strict=True)]
            for places in self.places.T.tolist()
        ]
        """[items][runs]: the place of each item in a run's text."""
        self.is_graded = "verdict" not in indexes[0].roles
        """Whether replies are right or wrong, rather than coded."""
        self._item = self.replies["item"].to_numpy()
        self._cell = self.replies["cell"].to_numpy()
        self._first_reply = np.searchsorted(self._item, np.arange(len(self.items) + 1)).tolist()
        self._cell_item = np.zeros(self._cell.max() + 1, np.intp)
        self._cell_item[self._cell] = self._item
        self.consistency, self.score = self._of_items("consistency"), self._of_items("score")
        self.moved, self.drop = self._changes()
        """For each cell, how far its replies changed, and how much worse they became."""
        self.select = lru_cache(16)(lambda filters: Selected(self, filters))

    def choices(self, facet: str, filters: Filters) -> list[str]:
        """List the values of a filter. Those of a subject or a variant depend on the one above."""
        column = self.replies[facet]
        above = {"subject": "dataset", "variant": "task"}.get(facet)
        if above and getattr(filters, above):
            column = column[self.replies[above] == getattr(filters, above)]
        values = [value for value in column.unique() if value]
        if facet == "verdict" and self.is_graded:
            return [verdict for verdict in VERDICTS if verdict in values]
        return sorted(values) if facet in ("subject", "verdict", "finish") else values

    def replies_of(self, item: int) -> range:
        """Give the positions of an item's replies, run after run."""
        return range(self._first_reply[item], self._first_reply[item + 1])

    def matching(self, filters: Filters) -> Mask:
        """Find the replies that pass the filters, short of the search and the kind of change."""
        passes = np.ones(len(self.replies), np.bool_)
        for facet in FACETS:
            if value := getattr(filters, facet):
                passes &= (self.replies[facet] == value).to_numpy()
        if filters.inconsistent:
            passes &= (self.consistency[:, self._item] < 1).any(axis=0)
        return passes

    def ranked(self, passes: Mask) -> dict[str, tuple[Places, Mask]]:
        """List the items that have such replies, with those replies, for each kind of change."""
        cells = _sums(self._cell, passes) > 0

        def by_item(values: NDArray[np.float64] | Mask) -> NDArray[np.float64]:
            return _sums(self._cell_item, values * cells).round(9)

        present = by_item(cells) > 0
        if not self.is_pair:
            return {"all": (np.flatnonzero(present), passes)}
        drop, moved = by_item(self.drop), by_item(self.moved)
        unsteadier = np.nan_to_num(self.consistency[0] - self.consistency[1]).round(9)
        worst_first = np.lexsort((-moved, -unsteadier, -drop))
        changed = passes & (self.moved > _TINY)[self._cell]
        lists = {
            "flipped": (worst_first, moved > 0, changed),
            "worse": (worst_first, drop > 0, changed),
            "better": (np.lexsort((-moved, drop)), drop < 0, changed),
            "less-consistent": (np.lexsort((-drop, -unsteadier)), unsteadier > 0, passes),
            "all": (worst_first, present, passes),
        }
        return {
            name: (order[(kept & present)[order]], r) for name, (order, kept, r) in lists.items()
        }

    def _joined_replies(self) -> pandas.DataFrame:
        parts = []
        for run, index in enumerate(self.indexes):
            items = _places(self.items.index, index.items.key)
            parts.append(index.replies.assign(run=run, item=items[index.replies["item"]]))
        replies = pandas.concat(parts).astype(dict.fromkeys(FACETS, "category"))
        replies = replies.sort_values("item", kind="stable", ignore_index=True)
        cells = replies.groupby(["item", "task", "variant"], observed=True, sort=False)
        return replies.assign(cell=cells.ngroup())

    def _of_items(self, name: str) -> NDArray[np.float64]:
        """Give a number of each item as [runs, items], with NaN where a run lacks the item."""
        padded = (np.append(index.items[name], np.nan) for index in self.indexes)
        return np.array([values[at] for values, at in zip(padded, self.places, strict=True)])

    def _changes(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Compare the shares of each cell's verdicts. A missing reply changes nothing."""
        n_cells, verdict = len(self._cell_item), self.replies["verdict"]
        if not self.is_pair:
            return np.zeros(n_cells), np.zeros(n_cells)
        run = self.replies["run"].to_numpy()
        weight = self.replies["weight"].to_numpy() * ~verdict.isin(["missing", ""]).to_numpy()
        totals = np.array([_sums(self._cell, weight * (run == at)) for at in (0, 1)])
        share = weight / totals[run, self._cell].clip(_TINY) * totals[:, self._cell].all(axis=0)
        lost = np.where(run == 0, share, -share)
        if self.is_graded:
            drop = _sums(self._cell, lost * (verdict == "right").to_numpy())
            return abs(drop), drop
        by_code = pandas.Series(lost).groupby([self._cell, verdict.cat.codes]).sum()
        moved = by_code.abs().groupby(level=0).sum().to_numpy() / 2
        # An item's loss of score is shared among its cells, by how far each moved.
        part = moved / _sums(self._cell_item, moved).clip(_TINY)[self._cell_item]
        return moved, part * np.nan_to_num(self.score[0] - self.score[1])[self._cell_item]


class Selected:
    """The items that a page's filters leave, in order. A search finds them a while at a time."""

    def __init__(self, runs: Runs, filters: Filters) -> None:
        self._runs, self._filters = runs, filters
        self._needle = folded(filters.search)
        lists = runs.ranked(runs.matching(filters))
        self.show = filters.show or "flipped" if runs.is_pair else "all"
        self.counts = {name: len(items) for name, (items, _) in lists.items()}
        """How many items each kind of change has, before any search."""
        self._candidates, self._passes = lists[self.show]
        self._looked_at = 0 if self._needle else len(self._candidates)
        self.items: list[int] = self._candidates[: self._looked_at].tolist()

    @property
    def searched(self) -> float:
        """The share of the items that the search has been through."""
        return self._looked_at / len(self._candidates) if len(self._candidates) else 1

    def search_on(self) -> None:
        """Search until the end, or until the page is due."""
        due = time.monotonic() + SEARCH_SECONDS
        for item in self._candidates[self._looked_at :].tolist():
            self._looked_at += 1
            if next(self._found(item), None) is not None:
                self.items.append(item)
            if time.monotonic() > due:
                return

    def replies_of(self, item: int) -> list[int]:
        """Give the positions of an item's replies that pass the filters and the search."""
        return list(self._found(item))

    def _found(self, item: int) -> Iterator[int]:
        runs, needle, within = self._runs, self._needle, self._filters.within
        texts = [index.text for index in runs.indexes]
        held = [(text, at) for text, at in zip(texts, runs.item_spans[item], strict=True) if at]
        is_named = within in ("", "id") and runs.ids[item] == self._filters.search.strip()
        text, (start, end, _) = held[0]
        is_asked = within in ("", "question") and text.find(needle, start, end) >= 0
        if not needle or is_named or is_asked:
            yield from (reply for reply in runs.replies_of(item) if self._passes[reply])
        # One look through all of an item's replies passes over most items.
        elif within in _PARTS and any(text.find(needle, *at[1:]) >= 0 for text, at in held):
            for reply in runs.replies_of(item):
                if self._passes[reply]:
                    run, *edges = runs.reply_spans[reply].tolist()
                    if texts[run].find(needle, *(edges[edge] for edge in _PARTS[within])) >= 0:
                        yield reply


def _sums(groups: Places, values: NDArray[np.float64] | Mask) -> NDArray[np.float64]:
    """Add up the values of each group. The groups are numbered from 0."""
    return np.bincount(groups, values).astype(np.float64)


def _places(keys: "pandas.Series | pandas.Index", wanted: "pandas.Series | pandas.Index") -> Places:
    """Give the position of each wanted key among `keys`, or -1."""
    return pandas.Index(keys).get_indexer(pandas.Index(wanted))
