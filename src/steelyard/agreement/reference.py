"""The aggregate that each benchmark is tested against."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from steelyard.agreement.data import ScoreInputs, find_all, find_repeats
from steelyard.agreement.stats.aggregates import AggregateKind, Aggregator
from steelyard.agreement.stats.correlation import Floats
from steelyard.agreement.tables.headings import summaries
from steelyard.agreement.tables.table import listing
from steelyard.core.errors import SteelyardError
from steelyard.core.progress import track

SPARSE = 0.5
"""Past this share of empty cells, a win rate says more of a model's rivals than of the model."""


@dataclass(frozen=True, eq=False)
class Reference:
    inputs: ScoreInputs
    places: list[int]
    """Of the members, in the joined table."""
    members: Aggregator
    kind: AggregateKind
    least: int
    whole: Floats
    """[models], from all the members."""
    notes: list[str]

    def for_each(self, *, progress: bool = False) -> Floats:
        """[benchmarks, models]. A member is left out of its own, except in upstream's protocol."""
        references = np.tile(self.whole, (len(self.inputs.scores), 1))
        if not self.inputs.settings.upstream:
            with track("Leaving each member out", len(self.places), show=progress) as advance:
                for member, place in enumerate(self.places):
                    references[place] = self.members.aggregate(self.kind, without=member)
                    advance(1)
        return references

    def settings(self) -> dict[str, Any]:
        return {"aggregate": self.kind, "min_members": self.least}

    def record(self) -> dict[str, Any]:
        table = self.inputs.table
        best_first = np.argsort(-self.whole, kind="stable")[: (~np.isnan(self.whole)).sum()]
        return {
            "members": [table.benchmarks[place] for place in self.places],
            "empty_share": self.members.empty_share,
            "scores": {table.models[model]: float(self.whole[model]) for model in best_first},
        }


def build_reference(inputs: ScoreInputs) -> Reference:
    settings, names = inputs.settings, inputs.table.benchmarks
    places, notes = _chosen(inputs)
    scores = _member_scores(inputs, places)
    if not settings.upstream:
        # A member that orders nobody would only pull its models towards the middle.
        varies = np.fmax.reduce(scores, axis=1) > np.fmin.reduce(scores, axis=1)
        if flat := [names[place] for place in np.compress(~varies, places)]:
            notes.append(f"Left out of the aggregate, with one score for all: {listing(flat)}.")
        places, scores = np.compress(varies, places).tolist(), scores[varies]
        if not places:
            raise SteelyardError(
                f"There is nothing to build an aggregate from: {listing(flat)} "
                f"{'is' if len(flat) == 1 else 'are'} constant, with one score for every model."
            )
    asked = inputs.catalog.min_members if settings.min_members is None else settings.min_members
    least = max(1, min(asked or 1, len(places)))
    members = Aggregator(scores, least, tie=0 if settings.upstream else 0.5)
    if not members.counted.any():
        raise SteelyardError(
            f"The aggregate is empty: {members.models.sum()} models have scores in {least} of its "
            f"{len(places)} members. Lower --min-members, or choose other --members."
        )
    if idle := [names[place] for place in np.compress(~members.counted, places)]:
        notes.append(f"Members with under two of the aggregate's models: {listing(idle)}.")
    kind = settings.kind or ("bradley-terry" if members.empty_share > SPARSE else "mean-win-rate")
    return Reference(inputs, places, members, kind, least, members.aggregate(kind), notes)


def _chosen(inputs: ScoreInputs) -> tuple[list[int], list[str]]:
    table, asked = inputs.table, inputs.settings.members
    everything = list(np.ravel(asked)) == ["all"] and table.find("all") is None
    if not everything and (places := find_all(table, asked)):
        return sorted(places), []
    if everything or not inputs.catalog.members:
        known = [table.find(dropped.benchmark) for dropped in inputs.joined.dropped]
        if not inputs.yours.all():
            return [i for i, yours in enumerate(inputs.yours) if not yours or i in known], []
        # A column of averages would bring each benchmark into the aggregate that tests it.
        sums = set() if inputs.settings.upstream else summaries(table.benchmarks)
        parts = [i for i, name in enumerate(table.benchmarks) if name not in sums]
        if sums and len(parts) > 1:
            return parts, [f"Left out of the aggregate, as summaries: {listing(sorted(sums))}."]
        return list(range(len(table.columns))), []
    found = {name: table.find(name) for name in inputs.catalog.members}
    absent = [name for name, place in found.items() if place is None]
    notes = [f"The catalog lacks the usual members {listing(absent)}."] if absent else []
    return sorted({place for place in found.values() if place is not None}), notes


def _member_scores(inputs: ScoreInputs, places: list[int]) -> Floats:
    """A user's column that replaces a member does not enter the aggregate; the catalog's does."""
    scores = inputs.scores[places]
    if inputs.joined.dropped and inputs.yours[places].any():
        full = inputs.with_repeats
        theirs = full.select([i for i, column in enumerate(full.columns) if not column.from_user])
        repeats = find_repeats(theirs, inputs.catalog.members)
        for row in np.flatnonzero(inputs.yours[places]):
            copy = theirs.find(inputs.table.benchmarks[places[row]])
            if copy is not None:
                scores[row] = theirs.oriented[:, repeats.get(copy, copy)]
    return scores
