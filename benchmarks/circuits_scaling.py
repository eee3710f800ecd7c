"""Peak memory and time per pair as the number of pairs grows, each run in a fresh process."""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import steelyard

JOBS = {"eap": "EAP", "eap-ig-inputs": "EAP-IG-inputs, 5 steps", "evaluate": "CPR and CMD together"}


def peak_gb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure(name: str, job: str, n: int, circuit: Path) -> tuple[float, float]:
    """Seconds a pair, and the whole process's peak in GB. Evaluation scores the last circuit."""
    model = steelyard.load_model(name, device="cpu")
    pairs = steelyard.tasks.load("ioi", "starter", limit=n)
    discover, evaluate = steelyard.circuits.discover, steelyard.circuits.evaluate
    start = time.perf_counter()
    if job == "evaluate":
        evaluate(model, pairs, steelyard.circuits.load_circuit(circuit))
    else:
        discover(model, pairs, job, out=circuit)
    seconds = time.perf_counter() - start
    return seconds / len(pairs), peak_gb()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--pairs", type=int, nargs=2, default=(64, 1000))
    args = parser.parse_args()
    few, many = args.pairs

    print(
        f"| Job | GB, {few:,} pairs | GB, {many:,} | Growth "
        f"| ms a pair, {few:,} | ms a pair, {many:,} |"
    )
    print("|---|---|---|---|---|---|")
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        for job, label in JOBS.items():
            (quick, small), (slow, large) = (
                pool.submit(measure, args.model, job, n, Path(folder, "circuit.pt")).result()
                for n in (few, many)
            )
            print(
                f"| {label} | {small:.2f} | {large:.2f} | {large / small - 1:+.0%} "
                f"| {1000 * quick:.0f} | {1000 * slow:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
