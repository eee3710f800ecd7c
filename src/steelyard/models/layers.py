"""The parts of a decoder, as frozen views of a loaded model's weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from steelyard.models.matmul import linear


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that sums and statistics are taken in: float32, unless the model is wider."""
    return torch.promote_types(dtype, torch.float32)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else torch.tanh(x / cap) * cap


def head_slices(matrix: Tensor, d_head: int, heads: Tensor | None = None) -> Tensor:
    """matrix [all heads * d_head, n] as [heads, d_head, n]: a view, or a copy of some heads."""
    slices = matrix.unflatten(0, (-1, d_head))
    if heads is None:
        return slices
    # Copy along the stored order; a transposing copy is four times slower.
    if matrix.stride(1) == 1:
        return slices.index_select(0, heads)
    return slices.mT.index_select(0, heads).mT


@dataclass(frozen=True)
class Linear:
    weight: Tensor  # [out, in]
    bias: Tensor | None = None  # [out]

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Norm:
    """LayerNorm if `centred`, else RMSNorm."""

    weight: Tensor  # [d_model]
    bias: Tensor | None  # [d_model]
    eps: float
    centred: bool
    offset: float = 0.0
    """Gemma stores its gains less one."""

    @property
    def gain(self) -> Tensor:
        return self.weight.to(wide(self.weight.dtype)) + self.offset if self.offset else self.weight

    def __call__(self, x: Tensor) -> Tensor:
        if self.centred:
            return functional.layer_norm(x, self.gain.shape, self.gain, self.bias, self.eps)
        return (x * self.inverse_scale(x) * self.gain).to(x.dtype)

    def centre(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centred else x

    def inverse_scale(self, centred: Tensor) -> Tensor:
        """One over the divisor, [..., 1]."""
        length = torch.linalg.vector_norm(centred, dim=-1, keepdim=True, dtype=wide(centred.dtype))
        return torch.rsqrt(length.square() / centred.shape[-1] + self.eps)


@dataclass(frozen=True)
class MLP:
    up: Linear
    down: Linear
    activation: Callable[[Tensor], Tensor]
    gate: Linear | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


def gelu_tanh(x: Tensor) -> Tensor:
    """GELU's tanh approximation. torch's own is twice as slow on a CPU, where tanh is dear."""
    if not x.is_cpu or x.dtype != wide(x.dtype):
        return functional.gelu(x, approximate="tanh")
    return _GeluTanh.apply(x) if x.requires_grad else _gelu_gate(x).mul_(x)


# gelu(x) = x sigmoid(A x + B x^3), since 1 + tanh(u) = 2 sigmoid(2u).
_A = 2 * (2 / torch.pi) ** 0.5
_B = 0.044715 * _A


def _gelu_gate(x: Tensor) -> Tensor:
    return torch.addcmul(x.new_tensor(_A), x, x, value=_B).mul_(x).sigmoid_()


class _GeluTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        gate = _gelu_gate(x)
        activation = x * gate
        # The slope is gate + (1 - gate) activation (A + 3 B x^2).
        slope = torch.addcmul(x.new_tensor(_A), x, x, value=3 * _B).mul_(activation)
        ctx.save_for_backward(slope.lerp_(x.new_ones(()), gate))
        return activation

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (slope,) = ctx.saved_tensors
        return gradient * slope
