"""A decoder whose backward pass follows other rules than the derivative's, as in LRP.

`Rules.applied_to` gives a copy of a decoder that shares its weights. The original is untouched, so
runs with different rules can go on side by side, and ordinary passes pay nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.functional import jvp

from steelyard.core.errors import SteelyardError, first_line, quote
from steelyard.models.decoder import Block, Decoder
from steelyard.models.layers import MLP, Norm, Operation, wide
from steelyard.models.memory import is_out_of_memory

Rule = Callable[..., Tensor]
"""Takes an operation and then its arguments, and gives a stand-in for the result."""


@dataclass(frozen=True, kw_only=True)
class Rules:
    """Replacements for the backward pass of a transformer's operations.

    A rule takes the operation `f` and its arguments, and returns a stand-in of the result's shape.
    The forward pass keeps the true result, and the backward pass uses the stand-in's gradient. So
    `lambda f, a, b: f(a, b) / 2` halves the gradient of a product. None keeps the derivative.
    """

    norm: Rule | None = None
    """`f(x, scale)` is `x / scale`, in every norm: after any centring and before the gain."""
    activation: Rule | None = None
    """`f(x)` is the MLP's activation function."""
    gate: Rule | None = None
    """`f(gate, up)` is a gated MLP's product, with the activation already applied to the gate."""
    query_key: Rule | None = None
    """`f(q, k)` is the product that gives attention's scores, for one stretch of keys at a time."""
    softmax: Rule | None = None
    """`f(scores)` is attention's softmax over the last axis. A hidden key has the score -inf."""
    pattern_value: Rule | None = None
    """`f(pattern, v)` is the weighted sum of values, for one stretch of keys at a time."""

    def __post_init__(self) -> None:
        for name, rule in vars(self).items():
            if rule is not None and not callable(rule):
                raise SteelyardError(f"The {name} rule should be a function, not {quote(rule)}.")

    def applied_to(self, decoder: Decoder) -> Decoder:
        """Copy a decoder, with these rules in its backward pass."""
        blocks = [self._block(block) for block in decoder.blocks]
        return replace(decoder, blocks=blocks, **self._norms(decoder))

    def _block(self, block: Block) -> Block:
        mlp, attention = block.mlp, block.attention
        if isinstance(mlp, MLP):
            mlp = replace(
                mlp,
                activation=self._ruled("activation", mlp.activation),
                product=self._ruled("gate", mlp.product),
            )
        elif self.activation or self.gate:
            raise SteelyardError(
                "This method changes the backward pass inside each MLP, and Steelyard cannot reach "
                f"inside this model's {type(mlp.modules[0]).__name__}. Use a method that keeps the "
                "true gradient, such as eap-ig-inputs."
            )
        attention = replace(
            attention,
            query_key=self._ruled("query_key", attention.query_key),
            softmax=self._ruled("softmax", attention.softmax),
            pattern_value=self._ruled("pattern_value", attention.pattern_value),
            **self._norms(attention),
        )
        q, k = (replace(part, **self._norms(part)) for part in (block.q, block.k))
        if self._norms(block.q):  # the fused product would go on with the old norms
            block = replace(block, fused_qkv=None)
        return replace(block, q=q, k=k, mlp=mlp, attention=attention, **self._norms(block))

    def _norms(self, owner: Any) -> dict[str, Any]:
        """Give the rule to each field of a dataclass that holds a norm."""
        parts = {part.name: getattr(owner, part.name) for part in fields(owner)}
        return {
            name: RuledNorm(**vars(norm), rule=self.norm)
            for name, norm in parts.items()
            if self.norm is not None and isinstance(norm, Norm)
        }

    def _ruled(self, name: str, operation: Operation) -> Operation:
        if (rule := getattr(self, name)) is None:
            return operation

        def stand_in(*inputs: Tensor) -> Tensor:
            return rule(operation, *inputs)

        return lambda *inputs: _StandIn.apply(name, operation, stand_in, *inputs)


@dataclass(frozen=True)
class RuledNorm(Norm):
    """A norm whose backward pass follows a rule."""

    rule: Rule = field(kw_only=True)

    def __call__(self, x: Tensor) -> Tensor:
        return _StandIn.apply("norm", super().__call__, self.stand_in, x)

    def stand_in(self, x: Tensor) -> Tensor:
        """Compute what the backward pass differentiates in place of the norm."""
        centred = self.centre(x.to(wide(x.dtype)))
        divided = self.rule(torch.div, centred, 1 / self.inverse_scale(centred))
        return _checked("norm", divided, x.shape) * self.gain

    @torch.enable_grad()
    def pull_back(self, x: Tensor, gradients: Tensor) -> None:
        """Carry gradients [n, rows, d_model] from the output to the input x, in place."""
        x = x.detach().to(gradients.dtype).requires_grad_()
        result = self.stand_in(x)
        for gradient in gradients:
            gradient.copy_(_gradients(result, [x], gradient)[0])

    def push_forward(self, x: Tensor, changes: Tensor) -> None:
        """Carry small changes [n, rows, d_model] from the input x to the output, in place."""
        for change in changes:
            change.copy_(jvp(self.stand_in, x.to(change.dtype), change)[1])


class _StandIn(torch.autograd.Function):
    """Runs an operation forward, and differentiates its stand-in backward."""

    @staticmethod
    def forward(
        ctx: Any, name: str, operation: Operation, stand_in: Operation, *inputs: Tensor
    ) -> Tensor:
        ctx.name, ctx.stand_in = name, stand_in
        ctx.save_for_backward(*inputs)
        return operation(*(x.detach() for x in inputs))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        try:
            with torch.enable_grad():
                result = _checked(ctx.name, ctx.stand_in(*inputs), gradient.shape)
        except (TypeError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            shapes = " and ".join(str(list(x.shape)) for x in inputs)
            raise SteelyardError(
                f"The {ctx.name} rule failed on {shapes} ({first_line(error).rstrip('.')}). "
                "A rule takes the operation and then its arguments."
            ) from error
        return None, None, None, *_gradients(result, inputs, gradient)


def _gradients(result: Tensor, inputs: list[Tensor], gradient: Tensor) -> tuple[Tensor, ...]:
    """Differentiate a stand-in. An input that the rule has detached gets zeros."""
    if not result.requires_grad:
        return tuple(map(torch.zeros_like, inputs))
    return torch.autograd.grad(result, inputs, gradient, retain_graph=True, materialize_grads=True)


def _checked(name: str, result: object, shape: torch.Size) -> Tensor:
    if isinstance(result, Tensor) and result.shape == shape:
        return result
    found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
    raise SteelyardError(
        f"The {name} rule gave {found}, and should give a tensor of the shape of its operation's "
        f"result, {list(shape)}."
    )
