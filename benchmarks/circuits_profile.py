"""Say where each circuit job's time goes, and how near it runs to the matrix-product rate.

The rate is that of one large product, timed before and after the job. The profiler sees
only its own thread, so everything runs on one. Run it on an otherwise idle machine.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from circuits_speed import arguments, jobs, seconds
from torch.profiler import ProfilerActivity, profile, record_function

from steelyard.models.kernels import calls
from steelyard.models.products import linear

KINDS = {
    "Weight products": ("mm", "addmm", "_linear_pointwise", "product"),
    "Batched products": ("bmm", "baddbmm", "baddbmm_", "products"),
    "Sparse edge sums": ("_embedding_bag", "_embedding_bag_forward_only", "mix"),
    "Norms": ("native_layer_norm", "native_layer_norm_backward", "normalise"),
    "Copies": ("copy_", "index_select", "index", "index_add_", "index_copy_", "cat", "fill_"),
}
OTHER, OUTSIDE = "Other operations", "Python"


class Recorder:
    """Shows the compiled kernels to the profiler, and counts their arithmetic."""

    def __init__(self) -> None:
        self.library, self.gflop = calls.library(), 0.0

    def product(self, n_threads: int, *arguments: Any) -> None:
        self.gflop += 2e-9 * math.prod(arguments[:4])
        self._record(
            "product", "product" if arguments[0] == 1 else "products", n_threads, *arguments
        )

    def mix(self, *arguments: Any) -> None:
        self._record("mix", "mix" if arguments[3] else "normalise", *arguments)

    def _record(self, kernel: str, name: str, *arguments: Any) -> None:
        with record_function(f"compiled::{name}"):
            getattr(self.library, kernel)(*arguments)


def product_rate(dtype: torch.dtype, n: int = 2048) -> float:
    """In GFLOP/s."""
    x, weight = torch.rand(2, n, n, dtype=dtype)
    return 2e-9 * n**3 / min(seconds(lambda: linear(x, weight)) for _ in range(5))


def measure(job: Callable[[], object], dtype: torch.dtype) -> dict[str, str]:
    before, took, after = product_rate(dtype), seconds(job), product_rate(dtype)
    recorder = Recorder()
    with (
        patch.object(calls, "_kernels", lambda: recorder),
        profile(activities=[ProfilerActivity.CPU], record_shapes=True, with_flops=True) as found,
    ):
        profiled = seconds(job)
    spent: Counter[str] = Counter()
    gflop = recorder.gflop
    for event in found.key_averages(group_by_input_shape=True):
        library, _, name = event.key.partition("::")
        if library not in ("aten", "mkldnn", "compiled"):
            continue
        kind = next((kind for kind, names in KINDS.items() if name in names), OTHER)
        spent[kind] += event.self_cpu_time_total / 1e6
        if name == "_linear_pointwise":  # the profiler does not count oneDNN's
            (rows, _), (outputs, inputs) = event.input_shapes[:2]
            gflop += 2e-9 * rows * outputs * inputs * event.count
        elif kind.endswith("products"):
            gflop += event.flops / 1e9
    spent[OUTSIDE] = profiled - sum(spent.values())
    rate = statistics.mean([before, after])
    return {
        "GFLOP in products": f"{gflop:.0f}",
        "The processor's rate, GFLOP/s": f"{rate:.0f}",
        "The whole job's share of that rate": f"{gflop / took / rate:.0%}",
        **{kind: f"{spent[kind] / profiled:.0%}" for kind in (*KINDS, OTHER, OUTSIDE)},
    }


def main() -> None:
    torch.set_num_threads(1)
    args = arguments(__doc__)
    columns = {name: measure(job, getattr(torch, args.dtype)) for name, job in jobs(args).items()}
    print(f"| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(column[row] for column in columns.values())} |")


if __name__ == "__main__":
    main()
