"""Time what is done to a circuit without a model, on the graph of Llama-3.1-8B.

The scores are random. Run it on an otherwise idle machine.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from steelyard.circuits import Circuit, Graph, load_circuit, save_circuit

T = TypeVar("T")


def random_circuit(n_layers: int, n_heads: int, d_model: int) -> Circuit:
    graph = Graph(n_layers, n_heads, d_model)
    return Circuit(graph, torch.randn(graph.shape, generator=torch.Generator().manual_seed(0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", type=int, nargs=3, default=(32, 32, 4096), metavar=("LAYERS", "HEADS", "WIDTH")
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    def timed(step: str, job: Callable[[], T]) -> T:
        times = []
        for _ in range(args.rounds):
            start = time.perf_counter()
            outcome = job()
            times.append(time.perf_counter() - start)
        print(f"| {step} | {statistics.median(times):.2f} | {min(times):.2f} to {max(times):.2f} |")
        return outcome

    graph = Graph(*args.shape)
    print(f"{graph}: {graph.n_edges:,} edges")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {args.rounds} rounds\n")
    print("| Step | Seconds, median | Range |\n|---|---|---|")
    circuit = timed("Build the graph and its scores", partial(random_circuit, *args.shape))
    n = graph.n_edges // 100
    unpruned = timed("Take the top 1% of edges", partial(circuit.top_n, n, prune=False))
    timed("Grow 1% greedily", partial(circuit.greedy, n, prune=False))
    circuit = timed("Prune the top 1%", unpruned.pruned)

    sizes = []
    with tempfile.TemporaryDirectory() as folder:
        for suffix in (".pt", ".json"):
            path = Path(folder, f"circuit{suffix}")
            timed(f"Save as {suffix}", partial(save_circuit, circuit, path))
            loaded = timed(f"Workload from {suffix}", partial(load_circuit, path))
            if loaded.hash != circuit.hash or not torch.equal(loaded.in_graph, circuit.in_graph):
                raise SystemExit(f"The {suffix} file did not give the circuit back.")
            sizes.append(f"{path.stat().st_size / 1e6:.0f} MB as {suffix}")
    print(f"\nThe file is {' and '.join(sizes)}.")


if __name__ == "__main__":
    main()
