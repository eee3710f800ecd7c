"""Upstream's structural priming: a trial is two coded completions, scored by whether they match."""

from collections import defaultdict
from collections.abc import Sequence

from steelyard.core.errors import SteelyardError
from steelyard.core.result import ProtocolName
from steelyard.humanlike.cells import SECOND_COMPLETION
from steelyard.humanlike.coding import OTHER, match_code
from steelyard.humanlike.tallies import Coded

MATCH_CODES = ("1", "0")
PO_TARGET = {"PO_Inducing": "1", "DO_Inducing": "0"}
"""The match code that means a PO target, if the prime was completed as its fragment induces."""


def merge(records: Sequence[Coded], name: str, protocol: ProtocolName) -> tuple[list[Coded], int]:
    """With each pair of rows `n_E5` and `n_E51` as one, and the number of rows without a partner.

    Partners are a participant's rows, or else the rows that stand at the same rank in their cells.
    """
    if all(record.cell.experiment != SECOND_COMPLETION for record in records):
        return list(records), 0
    merged, unpaired = [], 0
    groups: dict[tuple[str, str], tuple[list[Coded], list[Coded]]] = defaultdict(lambda: ([], []))
    for record in records:
        if record.cell.experiment not in ("E5", SECOND_COMPLETION):
            merged.append(record)
            continue
        if record.weight != 1 or record.code in MATCH_CODES:
            raise SteelyardError(
                f"{name} has rows for E51, so E5 and E51 need one row for each completion, coded "
                f"PO, DO or Other. {record.cell.id} is already counted or merged."
            )
        group = groups[record.cell.number, record.participant]
        group[record.cell.experiment == SECOND_COMPLETION].append(record)
    for firsts, seconds in groups.values():
        if firsts and seconds and len(firsts) != len(seconds) and not firsts[0].participant:
            raise SteelyardError(
                f"{name} has {len(firsts):,} rows for {firsts[0].cell.id} but {len(seconds):,} for "
                f"{seconds[0].cell.id}, so the two completions of a trial cannot be paired."
            )
        unpaired += abs(len(firsts) - len(seconds))
        for first, second in zip(firsts, seconds, strict=False):
            # Upstream takes two refusals for a match.
            invalid = protocol == "corrected" and OTHER in (first.code, second.code)
            merged.append(
                first._replace(code=OTHER if invalid else match_code(first.code, second.code))
            )
    return merged, unpaired
