"""The product with a frozen weight matrix, by the fastest route that this processor has.

torch's default float32 product on a CPU is MKL's. On some AMD processors oneDNN's is twice as
fast, and on others half, so the two are timed once. oneDNN's operator is private to torch and
has no backward, so nothing outside this module knows of it.
"""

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
    if x.is_cpu and x.dtype == torch.float32 and _use_onednn(transposed=weight.stride(1) != 1):
        product: Tensor = _OneDnnLinear.apply(x, weight, bias)
        return product
    return functional.linear(x, weight, bias)


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return product


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        return linear(gradient, weight.T), None, None


def _use_onednn(*, transposed: bool) -> bool:
    return _choose(os.environ.get(BACKEND_VARIABLE) or "auto", transposed)


@cache
def _choose(setting: str, transposed: bool) -> bool:
    setting = choose(BACKEND_VARIABLE, setting, ("auto", "torch", "onednn"))
    if setting == "torch":
        return False
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.rand(
        320 + 1536, 1536, generator=generator, device="cpu", dtype=torch.float32
    ).split([320, 1536])
    weight = weight.T if transposed else weight
    try:
        if not torch.allclose(_onednn(x, weight), functional.linear(x, weight), rtol=1e-4):
            return False
    except (AttributeError, RuntimeError):  # this build of torch lacks the operator
        return False
    if setting == "onednn":
        return True
    rounds = [
        (_seconds(_onednn, x, weight), _seconds(functional.linear, x, weight)) for _ in range(5)
    ]
    onednn, default = map(min, zip(*rounds, strict=True))
    return bool(onednn * _MARGIN < default)


def _seconds(product: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor) -> float:
    start = time.perf_counter()
    product(x, weight)
    return time.perf_counter() - start
