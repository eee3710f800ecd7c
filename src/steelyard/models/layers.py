"""The parts of a decoder, as frozen views of a loaded model's weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from steelyard.models.kernels import calls
from steelyard.models.products import batched_product, linear

Heads = Tensor | slice
Operation = Callable[..., Tensor]
"""A step that is not linear, and so one whose backward pass a circuit method may replace."""


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype for sums and statistics: float32, unless the model's is wider."""
    return torch.promote_types(dtype, torch.float32)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    """Squash values smoothly into (-cap, cap), as Gemma 2 does; None leaves them alone."""
    return x if cap is None else torch.tanh(x / cap) * cap


def select_heads(weight: Tensor, heads: Heads) -> Tensor:
    """Take some heads of a weight [heads, ...]. Only a slice of them needs no copy."""
    if isinstance(heads, slice):
        return weight[heads]
    heads = heads.to(weight.device)
    # Copy along the stored order; a transposing copy is four times slower.
    if weight.stride(-1) == 1:
        return weight.index_select(0, heads)
    return weight.mT.index_select(0, heads).mT


def per_query_head(x: Tensor, n_heads: int) -> Tensor:
    """Repeat what a group of heads shares, [groups, ...], for each of its query heads."""
    return x if len(x) == n_heads else x.repeat_interleave(n_heads // len(x), dim=0)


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
            return Projection.each(self, x.expand(n_heads, -1, -1))
        bias = None if self.bias is None else self.bias.flatten()
        return linear(x, self.weight.flatten(0, 1), bias).unflatten(1, (-1, d_head)).transpose(0, 1)

    def each(self, x: Tensor) -> Tensor:
        """Project a separate input [heads, rows, d_model] for each head or each query head."""
        n_heads, d_head, d_model = self.weight.shape
        grouped = x.reshape(n_heads, -1, d_model) if len(x) != n_heads else x
        bias = None if self.bias is None else self.bias[:, None]
        return batched_product(grouped, self.weight.mT, start=bias).view(*x.shape[:2], d_head)

    def finish(self, projected: Tensor) -> Tensor:
        """Apply whatever follows the product to all heads' results, [heads, rows, d_head]."""
        return projected

    def pull_back(self, x: Tensor, gradients: Tensor, out: Tensor) -> None:
        """Carry each query head's gradient back to the input x, into [heads, rows, d_model]."""
        batched_product(gradients.to(out.dtype), per_query_head(self.weight, len(out)), out)

    def select(self, heads: Heads) -> Self:
        """Take the projection of some heads."""
        bias = None if self.bias is None else select_heads(self.bias, heads)
        return type(self)(select_heads(self.weight, heads), bias)


@dataclass(frozen=True)
class Norm:
    """A LayerNorm if `centred`, and otherwise an RMSNorm."""

    weight: Tensor  # [width], or [heads, width] if each head has its own
    bias: Tensor | None
    eps: float
    centred: bool
    offset: float = 0.0
    """Added to the weight to give the gain. Gemma stores its gains minus one."""

    @property
    def gain(self) -> Tensor:
        return self.weight.to(wide(self.weight.dtype)) + self.offset if self.offset else self.weight

    @property
    def scaling(self) -> calls.Scaling:
        return calls.Scaling(self.gain, self.bias, self.eps, self.centred)

    def __call__(self, x: Tensor) -> Tensor:
        gain = self.gain
        if self.centred and gain.dim() == 1 and gain.dtype == x.dtype:
            return functional.layer_norm(x, gain.shape, gain, self.bias, self.eps)
        if x.dim() == 2 and gain.dim() == 1 and calls.takes(x, gain, self.bias, bfloat16=True):
            return calls.normalise(x, self.scaling)
        centred = self.centre(x.to(wide(x.dtype))) if self.centred else x
        scaled = centred * self.inverse_scale(centred) * gain
        return (scaled if self.bias is None else scaled + self.bias).to(x.dtype)

    def overwriting(self, x: Tensor) -> Tensor:
        """Apply the norm to an x that is not needed again, and that takes no gradient."""
        if self.centred or self.bias is not None or x.dtype != wide(x.dtype):
            return self(x)
        return x.mul_(self.inverse_scale(x)).mul_(self.gain)

    def centre(self, x: Tensor) -> Tensor:
        """Subtract the mean, if this norm does."""
        return x - x.mean(-1, keepdim=True) if self.centred else x

    def inverse_scale(self, centred: Tensor) -> Tensor:
        """Return the reciprocal of the norm's divisor, [..., 1]."""
        length = torch.linalg.vector_norm(centred, dim=-1, keepdim=True, dtype=wide(centred.dtype))
        return torch.rsqrt(length.square() / centred.shape[-1] + self.eps)

    def push_forward(self, x: Tensor, changes: Tensor) -> None:
        """Carry small changes [n, rows, width] from the input x to the output, in place."""
        self._through_division(x, changes)
        changes.mul_(self.gain)

    def pull_back(self, x: Tensor, gradients: Tensor) -> None:
        """Carry gradients [n, rows, width] from the output to the input x, in place."""
        self._through_division(x, gradients.mul_(self.gain))

    def _through_division(self, x: Tensor, vectors: Tensor) -> None:
        """Multiply by the Jacobian of all that comes before the gain, which is symmetric."""
        centred = self.centre(x.to(vectors.dtype))
        inverse_scale = self.inverse_scale(centred)
        normalised = centred * inverse_scale
        if self.centred:
            vectors.sub_(vectors.mean(-1, keepdim=True))
        vectors.addcmul_(normalised, (vectors * normalised).mean(-1, keepdim=True), value=-1)
        vectors.mul_(inverse_scale)


def normed(norm: Norm | None, x: Tensor) -> Tensor:
    """Apply a norm that a model may lack."""
    return x if norm is None else norm(x)


def finished(projected: Tensor, norm: Norm | None, clip: float | None) -> Tensor:
    """Apply a norm over all heads, and then a clip, to their products [heads, rows, d_head]."""
    if norm is not None:
        rows = projected.transpose(0, 1)
        joined = norm(rows.reshape(len(rows), *norm.weight.shape))
        projected = joined.reshape(rows.shape).transpose(0, 1)
    return projected if clip is None else projected.clamp(-clip, clip)


@dataclass(frozen=True)
class JointProjection(Projection):
    """A projection that ends in a norm over all heads at once, as OLMo 2's do, or in a clip.

    A head with its own input gets its slice of the whole result for that input. So one head's
    edges never reach another head, at the price of projecting all heads for each.
    """

    norm: Norm | None = None
    clip: float | None = None
    chosen: Tensor | None = None
    """The head of each input to `each`. By default they are all heads, in order."""

    def __call__(self, x: Tensor) -> Tensor:
        return self.finish(super().__call__(x))

    def finish(self, projected: Tensor) -> Tensor:
        return finished(projected, self.norm, self.clip)

    def each(self, x: Tensor) -> Tensor:
        inputs = torch.arange(len(x), device=x.device)
        heads = inputs * len(self.weight) // max(len(x), 1) if self.chosen is None else self.chosen
        return self(x.flatten(0, 1)).unflatten(1, x.shape[:2])[heads, inputs]

    @torch.enable_grad()
    def pull_back(self, x: Tensor, gradients: Tensor, out: Tensor) -> None:
        projected = self(x := x.detach().requires_grad_())
        for index, gradient in enumerate(gradients):
            head = projected[index * len(projected) // len(gradients)]
            out[index] = torch.autograd.grad(head, x, gradient, retain_graph=True)[0]

    def select(self, heads: Heads) -> Self:
        if isinstance(heads, slice):
            heads = torch.arange(len(self.weight))[heads]
        return replace(self, chosen=heads)


@dataclass(frozen=True)
class MLP:
    """A feed-forward layer, gated if it has a `gate`."""

    up: Linear
    down: Linear
    activation: Callable[[Tensor], Tensor]
    gate: Linear | None = None
    product: Operation = torch.mul

    @property
    def width(self) -> int:
        return len(self.up.weight)

    @property
    def weights(self) -> list[Tensor]:
        return [part.weight for part in (self.up, self.down, self.gate) if part is not None]

    def __call__(self, x: Tensor) -> Tensor:
        there = x.to(self.up.weight.device)
        neurons = self.neurons(self.up(there), self.gate(there) if self.gate else None)
        return self.down(neurons).to(x.device)

    def neurons(self, up: Tensor, gate: Tensor | None = None) -> Tensor:
        """Compute the hidden activations from the first products, all [rows, width]."""
        return self.activation(up) if gate is None else self.product(self.activation(gate), up)


@dataclass(frozen=True)
class OwnMLP:
    """A feed-forward layer that the model's own modules compute, such as a mixture of experts."""

    modules: Sequence[torch.nn.Module]
    """Their outputs are added up."""
    width: int
    """Roughly how many neurons one token passes through."""

    @property
    def weights(self) -> list[Tensor]:
        return [weight for module in self.modules for weight in module.parameters()]

    def __call__(self, x: Tensor) -> Tensor:
        outputs = [module(x[None].to(self.weights[0].device)) for module in self.modules]
        # A mixture of experts may give its router's scores as well.
        first, *rest = (output[0] if isinstance(output, tuple) else output for output in outputs)
        return sum(rest, first).reshape(x.shape).to(x)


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
