"""The product with a frozen weight matrix, by the fastest route that this processor has.

torch's default float32 product on a CPU is MKL's. On some AMD processors oneDNN's is twice as
fast, and on others half, so the two are timed once. oneDNN's operator is private to torch and
has no backward, so nothing outside this module knows of it.
"""

import math
import os
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from steelyard.core.errors import choose

BACKEND_VARIABLE = "STEELYARD_MATMUL"

# oneDNN must win clearly, so that noise does not change the route from run to run.
_MARGIN = 1.25


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [rows, in] times weight [out, in], which may be a transposed view and is not copied."""
    if x.is_cpu and x.dtype == torch.float32 and _use_onednn(weight):
        return _OneDnnLinear.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        return linear(gradient, weight.T), None, None


def _use_onednn(weight: Tensor) -> bool:
    transposed = not weight.is_contiguous()
    # Given a slice with gaps, oneDNN falls back to a kernel that is a hundred times slower.
    if transposed and not weight.T.is_contiguous():
        return False
    return transposed in _onednn_layouts(os.environ.get(BACKEND_VARIABLE) or "auto")


@cache
def _onednn_layouts(setting: str) -> frozenset[bool]:
    """The ways of storing a weight, transposed or not, for which oneDNN is to be used."""
    setting = choose(BACKEND_VARIABLE, setting, ("auto", "torch", "onednn"))
    if setting == "torch":
        return frozenset()
    generator = torch.Generator().manual_seed(0)
    numbers = torch.rand(320 + 1024, 1024, generator=generator, device="cpu", dtype=torch.float32)
    x, weight = numbers.split([320, 1024])
    return frozenset(
        transposed
        for transposed, layout in ((False, weight), (True, weight.T))
        if _works(x, layout) and (setting == "onednn" or _is_faster(x, layout))
    )


def _works(x: Tensor, weight: Tensor) -> bool:
    try:
        return torch.allclose(_onednn(x, weight), functional.linear(x, weight), rtol=1e-4)
    except (AttributeError, RuntimeError):  # this build of torch lacks the operator
        return False


def _is_faster(x: Tensor, weight: Tensor) -> bool:
    onednn = default = math.inf
    for _ in range(5):
        onednn = min(onednn, _seconds(_onednn, x, weight))
        default = min(default, _seconds(functional.linear, x, weight))
    return onednn * _MARGIN < default


def _seconds(product: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor) -> float:
    start = time.perf_counter()
    product(x, weight)
    return time.perf_counter() - start
