"""Measure how far bfloat16, or another --dtype, moves the circuit jobs' results from float32's."""

import sys
from argparse import Namespace

import numpy as np
from circuits_speed import arguments, jobs


def main() -> None:
    args = arguments(__doc__)
    if args.dtype == "float32" or not args.circuit:
        sys.exit("Name a --dtype other than float32, and the --circuit that both are to score.")
    runs = [jobs(Namespace(**vars(args) | {"dtype": dtype})) for dtype in ("float32", args.dtype)]
    (exact, *exact_circuits), (rounded, *circuits) = ([j() for j in run.values()] for run in runs)

    print("| Quantity | Largest change |\n|---|---|")
    for name in ("cpr", "cmd"):
        print(
            f"| {name.upper()} | {abs(rounded.scores[name].value - exact.scores[name].value):.4f} |"
        )
    curves, metrics = [], []
    for result in (exact, rounded):
        curves.append([curve["faithfulness"] for curve in result.details["curves"].values()])
        metrics.append([result.details["per_example"][name] for name in ("cpr", "cmd")])
    print(f"| Faithfulness at any size | {np.ptp(curves, axis=0).max():.4f} |")
    print(f"| One pair's logit difference | {np.ptp(metrics, axis=0).max():.2f} |")
    for name, a, b in zip(list(runs[0])[1:], exact_circuits, circuits, strict=True):
        n = a.graph.n_edges // 100
        shared = int((a.top_n(n, prune=False).in_graph & b.top_n(n, prune=False).in_graph).sum())
        error = (a.scores - b.scores).norm() / a.scores.norm()
        print(f"| Scores of {name} | {error:.1%} in L2; {shared} of the best {n} edges stay |")


if __name__ == "__main__":
    main()
