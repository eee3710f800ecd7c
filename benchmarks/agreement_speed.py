"""How long agreement testing takes, from the files to the z-scores, and in how much memory.

    python benchmarks/agreement_speed.py

The unit is 1,000 calls of SciPy's `kendalltau` on 5 values, timed in turn with each job. Every
repetition reads and checks the catalog's files again, with all the package's caches emptied.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from scipy.stats import kendalltau

from steelyard.agreement import load_catalog, matrix, rank
from steelyard.core.tables import to_csv

JOBS = {
    "leaderboard": rank,
    "leaderboard, upstream protocol": partial(rank, protocol="upstream"),
    "leaderboard, recent catalog": partial(rank, catalog="recent"),
    "all against all": matrix,
    "all against all, upstream protocol": partial(matrix, protocol="upstream"),
}


def unit() -> None:
    for _ in range(1000):
        kendalltau([1, 2, 3, 4, 5], [2, 1, 4, 3, 5])


def seconds(job: Callable[[], object]) -> float:
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("steelyard") else ():
            if hasattr(value, "cache_clear"):
                value.cache_clear()
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def command(*arguments: str | Path) -> tuple[float, float, bool]:
    """Seconds, peak MB and whether torch was imported, for a whole process.

    On Linux the peak is never less than this process's own size.
    """
    line = [sys.executable, "-X", "importtime", "-m", "steelyard", "agreement", *arguments]
    start = time.perf_counter()
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        assert process.stderr is not None
        log = process.stderr.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(log[-2000:])
    has_torch = re.search(r"\| +torch$", log, re.MULTILINE) is not None
    return time.perf_counter() - start, usage.ru_maxrss / 1024, has_torch


def write_table(path: Path, models: int, benchmarks: int, empty: float) -> None:
    draws = np.random.default_rng(0)
    scores = 50 + 10 * (draws.normal(size=(models, 1)) + draws.normal(size=(models, benchmarks)))
    scores[draws.random(scores.shape) < empty] = np.nan
    rows = ([f"net-{i}", *row] for i, row in enumerate(scores.round(2).tolist()))
    path.write_text(to_csv([["model", *(f"task {i}" for i in range(benchmarks))], *rows]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--models", type=int, default=5000)
    parser.add_argument("--benchmarks", type=int, default=200)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    load_catalog("2024-11")  # any download is not timed
    recent = load_catalog("recent")
    for name, job in JOBS.items():
        times = np.array([(seconds(job), seconds(unit)) for _ in range(options.repeats)])
        ratios = times[:, 0] / times[:, 1]
        print(
            f"{name}: {np.median(ratios):.2f} units (first run {ratios[0]:.2f}), "
            "{:.0f} ms against {:.0f} ms".format(*1000 * np.median(times, axis=0))
        )
    for verb in ("rank", "matrix"):
        walls, _, torch = zip(*(command(verb) for _ in range(5)), strict=True)
        print(f"{verb}: {statistics.median(walls):.2f} s, torch: {any(torch)}")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "dozen.csv")
        newest = sorted(recent.released, key=recent.released.__getitem__)[-120::10]
        path.write_text(to_csv([["model", "mine"], *zip(newest, range(12), strict=True)]))
        walls = tuple(command("rank", path)[0] for _ in range(5))
        print(f"rank, a dozen new models, choosing the catalog: {statistics.median(walls):.2f} s")
        path = Path(scratch, "large.csv")
        for verb, empty in (("rank", 0), ("rank", 0.7), ("matrix", 0)):
            write_table(path, options.models, options.benchmarks, empty)
            wall, peak, _ = command(verb, path, "--catalog", "none", "--json")
            size = f"{options.models:,} x {options.benchmarks}, {empty:.0%} empty"
            print(f"{verb}, {size}: {wall:.1f} s, {peak:.0f} MB")


if __name__ == "__main__":
    main()
