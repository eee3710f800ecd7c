"""Calls the compiled kernels on tensors. They check nothing, so their shapes are checked here."""

import ctypes
import os
from collections.abc import Callable, Sequence
from ctypes import c_float, c_int, c_long, c_void_p
from functools import cache
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from steelyard.core.errors import choose
from steelyard.models.kernels.building import FLAGS, library_path
from steelyard.models.kernels.tensors import are_plain

BACKEND_VARIABLE = "STEELYARD_MATMUL"

_MOST_LANES = 16  # floats in a vector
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
    loaded.mix.argtypes = [*shared, c_void_p, c_void_p, c_float, c_int, c_int]
    loaded.attend.argtypes = [*shared, _Matrices, _Matrices, c_void_p, c_void_p, c_float, c_float]
    return loaded


def takes(*tensors: Tensor | None, bfloat16: bool = False) -> bool:
    """Tell whether the kernels are in use and can read these tensors. They give no gradients.

    All kernels take float32, and `mix` and `normalise` take bfloat16 as well.
    """
    for x in tensors:
        if x is not None and not (
            x.is_cpu
            and (x.dtype == torch.float32 or (bfloat16 and x.dtype == torch.bfloat16))
            and x.numel()
            and not (x.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return are_plain(*tensors) and backend() in ("auto", "compiled") and library() is not None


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
    assert values.dtype == residual.dtype == out.dtype
    weights = weights.float()
    values, residual = _in_rows(values, width), _in_rows(residual, width)
    gain, bias, eps, centred = norm or (None, None, 0.0, False)
    vectors = [None if x is None else x.float().expand(width).contiguous() for x in (gain, bias)]
    _kernels().mix(
        _n_threads(16 * out.numel()),
        *(n_rows, n_receivers, n_slots, width),
        _Matrices.of(weights, n_rows, n_receivers, n_slots),
        _Matrices.of(values, *values.shape),
        _Matrices.of(residual, *shape),
        _Matrices.of(out, *shape),
        *(None if x is None else x.data_ptr() for x in vectors),
        *(eps, centred, out.dtype == torch.bfloat16),
    )


def normalise(x: Tensor, norm: Scaling) -> Tensor:
    """Apply a norm to the rows of x [rows, width]."""
    (n_rows, width), out = x.shape, torch.empty_like(x, memory_format=torch.contiguous_format)
    assert norm.gain.shape == (width,)
    x, gain = x.contiguous(), norm.gain.float().contiguous()
    bias = None if norm.bias is None else norm.bias.float().expand(width).contiguous()
    rows = (_Matrices(part.data_ptr(), width, 0, 1) for part in (x, out))
    _kernels().mix(
        *(_n_threads(16 * out.numel()), n_rows, 1, 0, width, _Matrices(), _Matrices(), *rows),
        *(gain.data_ptr(), None if bias is None else bias.data_ptr()),
        *(norm.eps, norm.centred, x.dtype == torch.bfloat16),
    )
    return out


class Tile(NamedTuple):
    """Neighbouring tokens that look at the first keys of one slot of a cache."""

    slot: int
    first: int
    n_tokens: int
    n_keys: int


def attention(
    tiles: Sequence[Tile], queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor
) -> Callable[[int, float, float | None, Tensor | None], Tensor]:
    """Prepare attention for all layers. The function takes a layer, its scale, cap and sinks.

    It gives the weighted values, in the shape of `queries`.

    Args:
        tiles: between them, they hold each token once.
        queries: [tokens, kv_heads, group, d_head], which the caller fills anew for each layer.
        keys, values: [layers, slots, kv_heads, entries, d_head].
        bias: [tokens, heads or 1, keys], added to the scores. It hides all keys past a tile's own.
    """
    (n_tokens, n_kv_heads, group, d_head), table = queries.shape, torch.tensor(tiles, device="cpu")
    slots, ends, widths, n_keys = zip(
        *((t.slot, t.first + t.n_tokens, t.n_tokens, t.n_keys) for t in tiles), strict=True
    )
    assert keys.shape == values.shape == (*keys.shape[:2], n_kv_heads, keys.shape[3], d_head)
    assert all(x.is_contiguous() for x in (queries, keys, values))
    assert max(slots) < keys.shape[1]
    assert max(ends) == n_tokens
    assert max(n_keys) <= min(keys.shape[3], bias.shape[2])
    bias = functional.pad(bias, (0, -bias.shape[2] % _MOST_LANES), value=-torch.inf).contiguous()
    shape = (n_tokens, n_kv_heads * group, d_head)
    by_token = (shape[1] * d_head, d_head, 1)
    by_slot = (keys.shape[3] * d_head, d_head, 1)
    n_threads = _n_threads(queries.numel() * max(n_keys) * 8)
    room = queries.new_empty(1, n_threads, max(widths) * group * (d_head + bias.shape[2]))

    def attend(layer: int, scale: float, cap: float | None, sinks: Tensor | None) -> Tensor:
        out = torch.empty_like(queries)
        sinks = None if sinks is None else sinks.to(queries).expand(shape[1]).contiguous()
        _kernels().attend(
            *(n_threads, len(tiles), n_kv_heads, group, d_head),
            _Matrices(queries.data_ptr(), *by_token),
            *(_Matrices(half[layer].data_ptr(), *by_slot) for half in (keys, values)),
            _Matrices.of(bias, *shape[:2], bias.shape[2]),
            _Matrices(out.data_ptr(), *by_token),
            _Matrices.of(room, *room.shape),
            *(table.data_ptr(), None if sinks is None else sinks.data_ptr(), scale, cap or 0),
        )
        return out

    return attend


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
