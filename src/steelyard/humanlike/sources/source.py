"""Stimuli, with people's replies to them where there are any."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from steelyard.humanlike.tallies import Tallies
from steelyard.humanlike.trials import Trial

BUILT_IN = ("official", "open", "starter")


@dataclass(frozen=True)
class Source:
    name: str
    """One of `BUILT_IN`, or the user's path."""
    trials: Sequence[Trial] = ()
    people: Tallies | None = None
    credit: str | None = None
    notes: Sequence[str] = ()

    def select(self, experiments: Sequence[str] | None, limit: int | None) -> "Source":
        """The first `limit` items of each of these experiments, in all of their conditions."""
        ranks: dict[str, dict[str, int]] = defaultdict(dict)
        kept, left_out = [], set()
        for trial in self.trials:
            seen = ranks[trial.cell.experiment]
            rank = seen.setdefault(trial.stimulus.item or trial.cell.number, len(seen))
            wanted = experiments is None or trial.cell.experiment in experiments
            if wanted and (limit is None or rank < limit):
                kept.append(trial)
            else:
                left_out.add(trial.cell)
        if self.people is None:
            return replace(self, trials=kept)
        cells = {
            cell: tally
            for cell, tally in self.people.cells.items()
            if cell not in left_out and (experiments is None or cell.experiment in experiments)
        }
        return replace(self, trials=kept, people=replace(self.people, cells=cells))
