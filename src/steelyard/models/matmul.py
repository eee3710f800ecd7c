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
_TYPICAL_ROWS = 128
# oneDNN compiles a kernel for each number of rows, and it and torch keep 1,024 of them: 0.5 GB.
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")

Product = Callable[[Tensor], Tensor]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply x [rows, in] by weight [out, in], without copying a transposed view."""
    if x.is_cpu and x.dtype == torch.float32 and _use_onednn(weight):
        return _OneDnnLinear.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


def prepacked(weight: Tensor, bias: Tensor | None) -> Product | None:
    """Return `linear` for a copy of the weight in the kernel's layout; None if there is no such.

    A product of few rows otherwise spends most of its time rearranging the weight. The returned
    function has no backward pass.
    """
    is_plain = weight.is_cpu and weight.dtype == torch.float32
    pack = _packer(os.environ.get(BACKEND_VARIABLE) or "auto") if is_plain else None
    return pack(weight.contiguous(), bias) if pack else None


def _pack_onednn(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return lambda x: _onednn(x, packed, bias)


def _pack_mkl(weight: Tensor, bias: Tensor | None) -> Product:
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, _TYPICAL_ROWS)
    # The layout serves any number of rows. Told so, torch reads only the original's shape.
    shape = weight.new_zeros(()).expand(weight.shape)
    return lambda x: torch.ops.mkl._mkl_linear(x, packed, shape, bias, len(x))


@cache
def _packer(setting: str) -> Callable[[Tensor, Tensor | None], Product] | None:
    pack = _pack_onednn if False in _onednn_layouts(setting) else _pack_mkl
    generator = torch.Generator().manual_seed(0)
    numbers = torch.rand(1400, 700, generator=generator, device="cpu", dtype=torch.float32)
    weight, bias = numbers[:700], numbers[-1]
    try:
        product = pack(weight, bias)
        works = all(
            torch.allclose(product(x), functional.linear(x, weight, bias), rtol=1e-4)
            for x in numbers[700:].split([1, 19, 680])
        )
    except (AttributeError, RuntimeError):  # this build of torch lacks the operator
        return None
    return pack if works else None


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
    """Return the weight layouts (transposed or not) for which oneDNN should be used."""
    setting = choose(BACKEND_VARIABLE, setting, ("auto", "torch", "onednn"))
    if setting == "torch":
        return frozenset()
    for variable in _KERNEL_CACHES:  # each is read when its cache is first used
        os.environ.setdefault(variable, "128")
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
