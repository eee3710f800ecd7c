"""How often a verdict on a few models is wrong, by simulation against a real catalog.

    python benchmarks/agreement_verdicts.py

Each simulated benchmark scores its own random sample of the aggregate's models. Its scores are the
aggregate's ranks as normal scores, mixed with noise to a known Kendall's tau.
"""

import argparse
import warnings
from collections import Counter

import numpy as np
from scipy import stats

from steelyard.agreement import Catalog, Column, ScoreTable, load_catalog, rank
from steelyard.agreement.results import RankedBenchmark

TRUE_TAUS = {"noise": 0.0, "faithful": 0.75}
SIZES = (5, 10, 30)


def trials(
    catalog: Catalog, models: list[str], scores: np.ndarray, sizes: np.ndarray
) -> list[RankedBenchmark]:
    """Test each column of `scores` [models, trials] on as many models as `sizes` [trials] says.

    A trial's models come in an order of its own, so a larger size adds to those that it had.
    """
    turn = np.random.default_rng(1).random(scores.shape).argsort(0).argsort(0)
    columns = tuple(Column(f"trial {i}", "simulated", from_user=True) for i in range(len(sizes)))
    table = ScoreTable(tuple(models), columns, np.where(turn < sizes, scores, np.nan))
    rows = {row["name"]: row for row in rank(table, catalog=catalog).details["benchmarks"]}
    return [rows[column.name] for column in columns if column.name in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--catalog", default="recent")
    parser.add_argument("--trials", type=int, default=1000)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    catalog = load_catalog(options.catalog)
    details = rank(catalog=catalog).details
    models, strengths = zip(*details["aggregate"]["scores"].items(), strict=True)
    ability = stats.norm.ppf(stats.rankdata(strengths) / (len(models) + 1))[:, None]
    print(f"{len(models)} models, and the line is at {details['peers']['cut']:.2f}")
    for name, tau in TRUE_TAUS.items():
        rho = np.sin(np.pi / 2 * tau)
        noise = np.random.default_rng(0).normal(size=(len(models), options.trials))
        scores = rho * ability + np.sqrt(1 - rho**2) * noise
        for size in SIZES:
            sizes = np.full(options.trials, size)
            rows = trials(catalog, list(models), scores, sizes)
            counts = Counter(row["verdict"] for row in rows)
            shares = ", ".join(f"{v} {n / len(rows):.1%}" for v, n in sorted(counts.items()))
            by_z = np.mean([(row["z"] or 0) > -1 for row in rows])
            print(f"{name}, {size} models: {shares}; z > -1 in {by_z:.1%}")
            asked = {int(row["name"].split()[1]): row["more_models"] for row in rows}
            asked = {trial: more for trial, more in asked.items() if more}
            sizes[list(asked)] += list(asked.values())
            later = trials(catalog, list(models), scores, sizes)
            settled = [
                r["verdict"] != "unclear" for r in later if int(r["name"].split()[1]) in asked
            ]
            median = np.median(list(asked.values()))
            print(
                f"    adding those asked for (median {median:.0f}) settled {np.mean(settled):.0%}"
            )


if __name__ == "__main__":
    main()
