"""One source for each benchmark that several hold."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from steelyard.agreement.names import benchmark_key
from steelyard.agreement.tables.table import ScoreTable


def find_repeats(table: ScoreTable, members: Collection[str] = ()) -> dict[int, int]:
    """From each column that gives way to the one that stays. A user's column never gives way.

    Among the others, the one whose models are scored most often stays, and then the first source
    by name. For a member of the aggregate only the members' scores count, as in BenchBench.
    """
    columns = table.columns
    keys = [benchmark_key(column.name) for column in columns]
    groups = defaultdict(list)
    for place, column in enumerate(columns):
        if not column.from_user:
            groups[keys[place]].append(place)
    users = {keys[i]: i for i in reversed(range(len(columns))) if columns[i].from_user}
    present = ~np.isnan(table.scores)
    member_keys = set(map(benchmark_key, members))
    is_member = np.array([key in member_keys for key in keys])
    repeats: dict[int, int] = {}
    for key, group in groups.items():
        kept = (
            next((users[k] for k in columns[group[0]].keys if k in users), None) if users else None
        )
        if kept is None and len(group) > 1:
            counts = (present[:, is_member] if key in member_keys else present).sum(axis=1)
            kept = min((-counts[present[:, i]].sum(), columns[i].source, i) for i in group)[2]
        if kept is not None:
            repeats |= {place: kept for place in group if place != kept}
    return repeats
