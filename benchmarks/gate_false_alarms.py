"""How often the gate fails two runs of equal quality, and catches the drop that it states.

    python -m benchmarks.gate_false_alarms [--runs 200]

The replies are simulated, and the seeds are fixed. The tests make the same checks on fewer runs.
Humanlikeness has its own in `humanlike_intervals.py`.
"""

import argparse
from functools import partial

import numpy as np
from numpy.random import Generator

from steelyard.core.options import GateOptions
from tests.support import gates

SIZES = (20, 100, 500)


def equal(noise: str, n: int, rng: Generator, datasets: int = 1) -> bool:
    pairs = [tuple(map(gates.record, gates.answers(n, noise, rng))) for _ in range(datasets)]
    return gates.score_gate(*pairs)["verdict"] == "failed"


def at_tolerance(n: int, rng: Generator) -> bool:
    first, second = gates.answers(n, "nearly deterministic", rng)
    pair = gates.record(first), gates.record(gates.spoiled(second, 0.05, rng))
    options = GateOptions(fail_if_worse=True, tolerance=0.05)
    return gates.score_gate(pair, options=options)["verdict"] == "failed"


def cut_off(n: int, rng: Generator) -> bool:
    runs = gates.answers(n, "noisy", rng)
    pair = [gates.record(run, rng.random(run.shape) < 0.01) for run in runs]
    return gates.score_gate(pair)["verdict"] != "passed"


def circuits(repeats: int, luck: float, n: int, rng: Generator) -> bool:
    return gates.circuit_gate(n, repeats, rng, luck)["verdict"] == "failed"


def causal(metric: str, n: int, rng: Generator) -> bool:
    return gates.causal_gate(n, metric, rng)["verdict"] == "failed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    runs = parser.parse_args().runs
    false_alarms = {
        **{f"SCORE, {noise}": partial(equal, noise) for noise in gates.NOISE},
        "SCORE, noisy, two datasets": partial(equal, "noisy", datasets=2),
        "SCORE, a drop as large as the tolerance": at_tolerance,
        "SCORE, 1% cut off in each (any exit but 0)": cut_off,
    }
    of_estimates = {
        "Circuits, equal": partial(circuits, 1, 0),
        "Circuits of one method, 5 repeats": partial(circuits, 5, 0.03),
        **{f"Causal, {metric}": partial(causal, metric) for metric in ("accuracy", "mse")},
    }
    caught = {
        f"The stated drop, {where}": partial(gates.catches_stated, "noisy", where)
        for where in ("overall", "prompt", "subject")
    }
    groups = [
        ("Failed", false_alarms, runs),
        ("Failed", of_estimates, 2 * runs),
        ("Caught", caught, runs // 2),
    ]
    for title, trials, most in groups:
        times = {n: most // (2 if n > 100 else 1) for n in SIZES}
        print(title, *(f"{n} questions, {times[n]} runs" for n in SIZES), sep=" | ")
        for name, trial in trials.items():
            rng = np.random.default_rng(0)
            outcomes = ([trial(n, rng) for _ in range(times[n])] for n in SIZES)
            known = ([one for one in found if one is not None] for found in outcomes)
            shares = (f"{np.mean(found):.1%}" if found else "-" for found in known)
            print(name, *shares, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
