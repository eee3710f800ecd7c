"""The parts of a decoder, as frozen views of a loaded model's weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from steelyard.models.matmul import linear


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype for sums and statistics: float32, unless the model's is wider."""
    return torch.promote_types(dtype, torch.float32)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Squash values smoothly into (-cap, cap), as Gemma 2 does; None leaves them alone."""
    return x if cap is None else torch.tanh(x / cap) * cap


def select_heads(weight: Tensor, heads: Tensor) -> Tensor:
    """Copy some heads of a weight [heads, d_head, d_model]."""
    # Copy along the stored order; a transposing copy is four times slower.
    if weight.stride(2) == 1:
        return weight.index_select(0, heads)
    return weight.mT.index_select(0, heads).mT


@dataclass(frozen=True)
class Linear:
    """A linear layer whose weight takes no gradient."""

    weight: Tensor  # [out, in]
    bias: Tensor | None = None  # [out]

    def __call__(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


@dataclass(frozen=True)
class Projection:
    """A layer's projection to queries, keys or values, with a weight for each head."""

    weight: Tensor  # [heads, d_head, d_model]
    bias: Tensor | None = None  # [heads, d_head]

    @classmethod
    def of(cls, whole: Linear, d_head: int) -> Self:
        """View a linear layer as heads of `d_head` outputs each."""
        bias = None if whole.bias is None else whole.bias.view(-1, d_head)
        return cls(whole.weight.unflatten(0, (-1, d_head)), bias)

    def __call__(self, x: Tensor) -> Tensor:
        """Project x [rows, d_model] to [heads, rows, d_head]."""
        n_heads, d_head, _ = self.weight.shape
        if self.weight.stride(0) != d_head * self.weight.stride(1):  # not one matrix in memory
            return self.each(x.expand(n_heads, -1, -1))
        bias = None if self.bias is None else self.bias.flatten()
        return linear(x, self.weight.flatten(0, 1), bias).unflatten(1, (-1, d_head)).transpose(0, 1)

    def each(self, x: Tensor) -> Tensor:
        """Project a separate input [heads, rows, d_model] for each head or each query head."""
        n_heads, d_head, d_model = self.weight.shape
        grouped = x.reshape(n_heads, -1, d_model) if len(x) != n_heads else x
        if self.bias is None:
            projected = grouped @ self.weight.mT
        else:
            projected = torch.baddbmm(self.bias[:, None], grouped, self.weight.mT)
        return projected.view(*x.shape[:2], d_head)

    def thirds(self, dim: int) -> list[Self]:
        """Split a fused projection into views for q, k and v."""
        biases = [None] * 3 if self.bias is None else self.bias.chunk(3, dim)
        return list(map(type(self), self.weight.chunk(3, dim), biases))

    def select(self, heads: Tensor) -> Self:
        """Copy the projection of some heads."""
        bias = None if self.bias is None else self.bias[heads]
        return type(self)(select_heads(self.weight, heads), bias)


@dataclass(frozen=True)
class Norm:
    """A LayerNorm if `centred`, and otherwise an RMSNorm."""

    weight: Tensor  # [d_model]
    bias: Tensor | None  # [d_model]
    eps: float
    centred: bool
    offset: float = 0.0
    """Added to the weight to give the gain. Gemma stores its gains minus one."""

    @property
    def gain(self) -> Tensor:
        return self.weight.to(wide(self.weight.dtype)) + self.offset if self.offset else self.weight

    def __call__(self, x: Tensor) -> Tensor:
        if self.centred:
            return functional.layer_norm(x, self.gain.shape, self.gain, self.bias, self.eps)
        return (x * self.inverse_scale(x) * self.gain).to(x.dtype)

    def centre(self, x: Tensor) -> Tensor:
        """Subtract the mean, if this norm does."""
        return x - x.mean(-1, keepdim=True) if self.centred else x

    def inverse_scale(self, centred: Tensor) -> Tensor:
        """Return the reciprocal of the norm's divisor, [..., 1]."""
        length = torch.linalg.vector_norm(centred, dim=-1, keepdim=True, dtype=wide(centred.dtype))
        return torch.rsqrt(length.square() / centred.shape[-1] + self.eps)


@dataclass(frozen=True)
class MLP:
    """A feed-forward layer, gated if it has a `gate`."""

    up: Linear
    down: Linear
    activation: Callable[[Tensor], Tensor]
    gate: Linear | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


def gelu_tanh(x: Tensor) -> Tensor:
    """Apply GELU's tanh approximation, twice as fast on a CPU as torch's own."""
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
