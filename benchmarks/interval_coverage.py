"""How often paired intervals cover the truth, and how often equal rows show a lead.

    python -m benchmarks.interval_coverage [--runs 2000]

The replies are simulated, and the seed is fixed. The tests make the same checks on fewer runs.
"""

import argparse

import numpy as np
from scipy import stats

from steelyard.core.intervals import ALPHA, ENOUGH_DIFFERING, Estimate, difference
from steelyard.core.leads import leads
from tests.support.replies import KINDS, equal_rows, simulate

SIZES = (5, 10, 20, 50, 100, 200, 1000)
ROWS = 50


def coverage(kind: str, n: int, runs: int) -> tuple[float, float, float]:
    """Ours, the paired t-interval's, and the largest ratio of their widths once enough differ."""
    rng, keys = np.random.default_rng(n), np.arange(n)
    first, second = simulate(kind, 100_000, rng)
    truth, ours, students, widest = (second - first).mean(), 0, 0, 0.0
    critical = stats.t.isf(ALPHA / 2, n - 1)
    for drawn in rng.integers(len(first), size=(runs, n)):
        a, b = first[drawn], second[drawn]
        gap = difference(Estimate.of_mean(a, keys), Estimate.of_mean(b, keys))
        margin = critical * (b - a).std(ddof=1) / np.sqrt(n)
        ours += gap.low <= truth <= gap.high
        students += abs(gap.value - truth) <= margin
        if np.count_nonzero(b - a) >= ENOUGH_DIFFERING:
            widest = max(widest, (gap.high - gap.low) / (2 * margin))
    return ours / runs, students / runs, widest


def false_leads(n: int, boards: int, wordings: int) -> float:
    rng, keys, shown = np.random.default_rng(n), np.arange(n), 0
    for _ in range(boards):
        rows = [Estimate.of_mean(row, keys) for row in equal_rows(ROWS, n, rng, wordings)]
        shown += leads(rows).any()
    return shown / boards


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000)
    runs = parser.parse_args().runs
    print("Coverage (the t-interval's) at", *SIZES, "items; largest ratio of widths", sep=" | ")
    for kind in KINDS:
        found = [coverage(kind, n, runs) for n in SIZES]
        shown = (f"{ours:.1%} ({students:.0%})" for ours, students, _ in found)
        print(kind, *shown, f"{max(ratio for *_, ratio in found):.2f}", sep=" | ")
    for wordings in (1, 10):
        shown = (f"{false_leads(n, runs // 2, wordings):.1%}" for n in SIZES)
        print(f"Boards of {ROWS} equal rows with a lead, {wordings} wordings", *shown, sep=" | ")


if __name__ == "__main__":
    main()
