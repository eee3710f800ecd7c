"""Submissions of random circuits."""

import torch

from steelyard.circuits import Circuit, Graph, save_circuit
from steelyard.circuits.scoring import budgets

GPT2, GEMMA = Graph(12, 12, 768), Graph(26, 8, 2304)


def scores(graph, level="edge", seed=0):
    generator = torch.Generator().manual_seed(seed)
    return Circuit.at_level(graph, level, torch.randn(graph.shape_at(level), generator=generator))


def flags(graph, n):
    """A circuit of the first `n` edges, with no scores."""
    kept = graph.real & (graph.real.flatten().cumsum(0).view(graph.shape) <= n)
    return Circuit(graph, torch.zeros(graph.shape), kept)


def write(path, circuit):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_circuit(circuit, path)
    return path


def write_nine(folder, graph, extra=(0,) * 9):
    """Each exactly at its budget, plus `extra` edges. Their names sort the largest first."""
    for i, (n, more) in enumerate(zip(budgets(graph.n_edges), extra, strict=False)):
        write(folder / f"{9 - i}.pt", flags(graph, n + more))
    return folder
