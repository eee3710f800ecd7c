"""Matrix products with a model's weights, by the fastest of a CPU's kernels.

torch's own float32 product on a CPU is MKL's, which is slow on few rows and on AMD's processors. So
the compiled kernel is used unless a short trial finds torch's clearly faster. Where that kernel was
not built, oneDNN's is used if it is clearly faster than torch's. Neither has a backward pass of its
own, and nothing outside this module knows of oneDNN.

A matrix may lie on another device than the activations. Its input then goes there, and the result
comes back.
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

from steelyard.models.kernels import calls
from steelyard.models.kernels.tensors import are_plain

# A kernel must win clearly, so that noise does not change the route from run to run.
_MARGIN = 1.25
_TYPICAL_ROWS = 128
# oneDNN compiles a kernel for each number of rows, and it and torch keep 1,024 of them: 0.5 GB.
_KERNEL_CACHES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")

Product = Callable[[Tensor], Tensor]
_Kernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply x [rows, in] by weight [out, in], without copying a transposed view."""
    if x.device != weight.device:
        return linear(x.to(weight.device), weight, bias).to(x.device)
    if not x.is_cpu or x.dtype != torch.float32 or (kernel := _kernel_for(x, weight, bias)) is None:
        return functional.linear(x, weight, bias)
    return _Linear.apply(kernel, x, weight, bias) if x.requires_grad else kernel(x, weight, bias)


def batched_product(
    x: Tensor, weight: Tensor, out: Tensor | None = None, start: Tensor | None = None
) -> Tensor:
    """Multiply x [n, rows, in] by weight [n, in, out] in the dtype of x, and add it to `start`.

    `start` is broadcast, and may be `out` itself.
    """
    if x.device != weight.device:
        product = batched_product(x.to(weight.device), weight, start=start)
        return product.to(x.device) if out is None else out.copy_(product)
    weight = weight.to(x.dtype)
    if calls.takes(x, weight, out, start):
        return calls.product(x, weight, start, out)
    if start is None:
        return torch.bmm(x, weight, out=out)
    return torch.baddbmm(start, x, weight, out=out)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: _Kernel, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(weight)
        return kernel(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        return None, linear(gradient, weight.T), None, None


def _kernel_for(x: Tensor, weight: Tensor, bias: Tensor | None) -> _Kernel | None:
    """Choose the kernel for a float32 product on a CPU; None for torch's own."""
    if not are_plain(x, weight, bias):
        return None
    if calls.takes(x.detach(), weight, bias):
        return _compiled if _prefers_compiled(calls.backend()) else None
    transposed = not weight.is_contiguous()
    # Given a slice with gaps, oneDNN falls back to a kernel that is a hundred times slower.
    if transposed and not weight.T.is_contiguous():
        return None
    return _onednn if transposed in _onednn_layouts(calls.backend()) else None


def _compiled(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = x.new_empty(*x.shape[:-1], len(weight))
    calls.product(x.reshape(1, -1, x.shape[-1]), weight.T, bias, out.view(1, -1, len(weight)))
    return out


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _prefers_compiled(setting: str) -> bool:
    return setting == "compiled" or not _is_faster(functional.linear, _compiled, *_trial_inputs())


@cache
def _onednn_layouts(setting: str) -> frozenset[bool]:
    """Return the weight layouts (transposed or not) for which oneDNN beats torch's own kernel."""
    if setting == "torch":
        return frozenset()
    for variable in _KERNEL_CACHES:  # each is read when its cache is first used
        os.environ.setdefault(variable, "128")
    x, weight = _trial_inputs()
    return frozenset(
        transposed
        for transposed, layout in ((False, weight), (True, weight.T))
        if _works(x, layout)
        and (setting == "onednn" or _is_faster(_onednn, functional.linear, x, layout))
    )


def _trial_inputs() -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    numbers = torch.rand(320 + 1024, 1024, generator=generator, device="cpu", dtype=torch.float32)
    return numbers[:320], numbers[320:]


def _works(x: Tensor, weight: Tensor) -> bool:
    try:
        return torch.allclose(_onednn(x, weight), functional.linear(x, weight), rtol=1e-4)
    except (AttributeError, RuntimeError):  # this build of torch lacks the operator
        return False


def _is_faster(challenger: _Kernel, holder: _Kernel, x: Tensor, weight: Tensor) -> bool:
    best = {challenger: math.inf, holder: math.inf}
    for trial in range(5):
        for kernel in best:
            start = time.perf_counter()
            kernel(x, weight, None)
            best[kernel] = min(best[kernel], time.perf_counter() - start)
        if trial and best[challenger] > best[holder]:  # the first round also pays for starting
            return False
    return best[challenger] * _MARGIN < best[holder]


def prepacked(weight: Tensor, bias: Tensor | None) -> Product | None:
    """Return `linear` for a copy of the weight in the kernel's layout; None if there is no such.

    A product of few rows otherwise spends most of its time rearranging the weight. The returned
    function has no backward pass.
    """
    is_plain = weight.is_cpu and weight.dtype == torch.float32
    pack = _packer(calls.backend()) if is_plain else None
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
