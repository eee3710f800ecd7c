"""Calls the compiled kernels on tensors. They check nothing, so their shapes are checked here."""

import ctypes
import os
from ctypes import c_float, c_int, c_long, c_void_p
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor

from steelyard.core.errors import choose
from steelyard.models.kernels.building import FLAGS, library_path

BACKEND_VARIABLE = "STEELYARD_MATMUL"

_LEAST_WORK = 2**19  # multiplications that repay the waking of a thread


def backend() -> str:
    """Read which kernels the user has chosen."""
    return _chosen(os.environ.get(BACKEND_VARIABLE) or "auto")


@cache
def _chosen(setting: str) -> str:
    return choose(BACKEND_VARIABLE, setting, ("auto", "compiled", "torch", "onednn"))


class _Matrices(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("batch", c_long), ("row", c_long), ("column", c_long))

    @classmethod
    def of(cls, x: Tensor, *shape: int) -> Self:
        """View a tensor with this shape, which it must have or broadcast to."""
        *strides, column = (x if x.shape == shape else x.expand(shape)).stride()
        return cls(x.data_ptr(), *strides, 1 if shape[-1] == 1 else column)


@cache
def library(processor: str | None = None) -> ctypes.CDLL | None:
    """Load the kernels for this processor; None if they were not built or cannot be loaded."""
    if (processor := processor or torch.backends.cpu.get_cpu_capability()) not in FLAGS:
        return None
    try:
        loaded = ctypes.CDLL(str(library_path(processor)))
    except OSError:
        return None
    shared = [c_int, *[c_long] * 4, *[_Matrices] * 4]
    loaded.product.argtypes = shared
    loaded.mix.argtypes = [*shared, c_void_p, c_void_p, c_float, c_int]
    return loaded


def takes(*tensors: Tensor | None) -> bool:
    """Tell whether the kernels are in use and can read these tensors. They give no gradients."""
    for x in tensors:
        if x is not None and not (
            x.is_cpu
            and x.dtype == torch.float32
            and x.numel()
            and not (x.requires_grad and torch.is_grad_enabled())
            and torch._C._has_storage(x)
        ):
            return False
    return backend() in ("auto", "compiled") and library() is not None


def product(x: Tensor, weight: Tensor, start: Tensor | None, out: Tensor | None) -> Tensor:
    """Compute `start` + x [batches, rows, in] times weight [batches, in, out].

    `start` is broadcast, and may be `out` itself.
    """
    (n_batches, n_rows, depth), width = x.shape, weight.shape[-1]
    shape = (n_batches, n_rows, width)
    if weight.shape[-2] != depth:  # a size of 1 would be broadcast
        raise RuntimeError(f"Cannot multiply the sizes {list(x.shape)} and {list(weight.shape)}.")
    if out is not None and (out.shape != shape or out.stride(2) != 1):
        return out.copy_(product(x, weight, start, None))
    out = x.new_empty(shape) if out is None else out
    weight = weight if 1 in weight.stride()[-2:] else weight.contiguous()
    start = None if start is None else _in_rows(start, width)
    _kernels().product(
        _n_threads(out.numel() * depth),
        *(n_batches, n_rows, depth, width),
        _Matrices.of(x, *x.shape),
        _Matrices.of(weight, n_batches, depth, width),
        _Matrices() if start is None else _Matrices.of(start, *shape),
        _Matrices.of(out, *shape),
    )
    return out


class Scaling(NamedTuple):
    """The norm that follows a mix."""

    gain: Tensor  # [width]
    bias: Tensor | None
    eps: float
    centred: bool


def mix(
    weights: Tensor, values: Tensor, residual: Tensor, norm: Scaling | None, out: Tensor
) -> None:
    """Write norm(residual [rows, 1, width] + weights times values [rows, slots, width]) to `out`.

    `weights` is [rows or 1, receivers, slots], and only those that are not zero cost time.
    """
    (n_rows, n_slots, width), n_receivers = values.shape, weights.shape[1]
    shape = (n_rows, n_receivers, width)
    assert out.shape == shape
    assert out.stride(2) == 1
    values, residual = _in_rows(values, width), _in_rows(residual, width)
    gain, bias, eps, centred = norm or (None, None, 0.0, False)
    vectors = [None if x is None else x.expand(width).contiguous() for x in (gain, bias)]
    _kernels().mix(
        _n_threads(16 * out.numel()),
        *(n_rows, n_receivers, n_slots, width),
        _Matrices.of(weights, n_rows, n_receivers, n_slots),
        _Matrices.of(values, *values.shape),
        _Matrices.of(residual, *shape),
        _Matrices.of(out, *shape),
        *(None if x is None else x.data_ptr() for x in vectors),
        *(eps, centred),
    )


def _kernels() -> ctypes.CDLL:
    loaded = library()
    assert loaded is not None
    return loaded


def _in_rows(x: Tensor, width: int) -> Tensor:
    is_laid_out = x.shape[-1:] == (width,) and x.stride(-1) == 1
    return x if is_laid_out else x.expand(*x.shape[:-1], width).contiguous()


def _n_threads(work: int) -> int:
    # OpenMP ends and starts threads whenever a team's size changes, so it is all or one.
    return torch.get_num_threads() if work >= 2 * _LEAST_WORK else 1
