"""A trial that shows what a model's layers do between their matrices.

Names do not tell whether a layer rotates its queries, or how, or whether it has a window. So the
model runs once with random numbers in place of its products, and our attention must turn the same
numbers into the same result. The trial is in float32 whatever the model's dtype, and it has what a
short prompt lacks: far positions, huge activations and a window that is passed.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from steelyard.models.anatomy import Body, Unsupported, linear_of
from steelyard.models.attention import Context, Packing
from steelyard.models.copies import moved, use_eager_attention, working_copy
from steelyard.models.layers import wide

_TOKENS, _HUGE_TOKENS, _HUGE = 16, 2, 20
_WINDOW, _LOGITS = 5, 32
_TOLERANCE = 3e-4

HALF_TOLERANCE = {torch.float16: 0.02, torch.bfloat16: 0.1}
"""The relative error that a whole pass may have. Rounding gives 0.02 in 30 layers of bfloat16."""

T = TypeVar("T")


class Trial:
    """What each matrix of a model's layers was made to give, and what it was given."""

    def __init__(self, model: Any, max_length: int, home: torch.device) -> None:
        model = working_copy(model)
        body, self._head = Body.of(model), model.get_output_embeddings()
        self._layers = body.alike_layers()
        self._given: dict[nn.Module, Tensor] = {}  # [tokens, width]
        self._generator = torch.Generator().manual_seed(0)
        use_eager_attention(model)
        self._prepare(body)

        n_tokens = min(_TOKENS, max_length)
        tokens = torch.zeros(1, n_tokens, dtype=torch.long, device=home)
        positions = torch.arange(n_tokens, device=home)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if "position_ids" in inspect.signature(body.module.forward).parameters:
            positions = positions + (max_length - n_tokens)
            inputs["position_ids"] = positions[None]
        with self._without_products(body):
            self._logits = model(**inputs, use_cache=False).logits[0].to(home)
        self._given = moved(self._given, home)
        rows = torch.arange(n_tokens, device=home)
        self._packing = Packing(tokens[0], positions, rows[None], rows, positions[:1])

    def context(self) -> Context:
        """Make the context of the trial's tokens, which are its rows in order."""
        return Context(self._packing)

    def window(self, window: int | None) -> int | None:
        """Return what a sliding window of the model's config was cut down to."""
        return window and min(window, _WINDOW)

    def attention(self, index: int) -> tuple[Tensor, list[Tensor]]:
        """Return a layer's attention-weighted values, and its projections' results."""
        layer = self._layers[index]
        return self._given[layer.out], [self._given[module] for module in layer.projections]

    def mlp(self, index: int) -> Sequence[Tensor]:
        """Return a plain MLP's hidden activations, and the results of its up and any gate."""
        return [self._given[module] for module in self._layers[index].mlp_matrices]

    def logits(self) -> tuple[Tensor, Tensor]:
        """Return the logits, and the result of the unembedding that they were made from."""
        return self._logits, self._given[self._head]

    def _prepare(self, body: Body) -> None:
        for module in body.names:
            # A wrapper would run the original. The check on loading sees what it changes.
            if not isinstance(module.forward, MethodType):
                vars(module).pop("forward", None)
        config = body.module.config
        if window := getattr(config, "sliding_window", None):
            config.sliding_window = self.window(window)
        own = {part for layer in self._layers if not layer.mlp_matrices for part in layer.mlps}
        for module in own:
            narrow = partial(_cast, next(module.parameters()).dtype)
            module.register_forward_pre_hook(narrow)
        _widen(body.module, own)
        body.module.get_input_embeddings().register_forward_hook(
            lambda _, __, x: x.to(wide(x.dtype))
        )

    @contextmanager
    def _without_products(self, body: Body) -> Iterator[None]:
        """Make the matrices that read the residual give random numbers, and those that write, 0."""
        stand_ins = {self._head: self._draw}
        for layer in self._layers:
            stand_ins |= dict.fromkeys([*layer.projections, *layer.mlp_matrices[1:]], self._draw)
            stand_ins |= dict.fromkeys([layer.out, *layer.mlp_matrices[:1]], self._record)
        for module, stand_in in stand_ins.items():
            module._forward_pre_hooks.clear()
            module._forward_hooks.clear()
            module.forward = partial(stand_in, module)
        try:
            yield
        finally:
            for module in stand_ins:
                del module.forward  # a cycle would keep the weights after the model is gone
        if skipped := [module for module in stand_ins if module not in self._given]:
            raise Unsupported(f"{body.called(skipped[0])}, which its forward pass does not call")

    def _draw(self, module: nn.Module, x: Tensor) -> Tensor:
        width = _LOGITS if module is self._head else len(linear_of(module).weight)
        shape = (x.shape[:-1].numel(), width)
        drawn = torch.randn(shape, generator=self._generator, device="cpu", dtype=torch.float32)
        drawn[-_HUGE_TOKENS:] *= _HUGE
        self._given[module] = drawn.to(x.device, wide(x.dtype))
        return self._given[module].view(*x.shape[:-1], -1).clone()

    def _record(self, module: nn.Module, x: Tensor) -> Tensor:
        self._given[module] = x.flatten(0, -2)
        return x.new_zeros(*x.shape[:-1], len(linear_of(module).weight))


def _cast(dtype: torch.dtype, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x.to(dtype) for x in inputs)


def _widen(module: nn.Module, apart: set[nn.Module]) -> None:
    """Put the vectors among a module's weights, such as its norms' gains, in float32 at least."""
    for name, weight in module.named_parameters(recurse=False):
        if weight.dim() == 1:
            setattr(module, name, nn.Parameter(weight.to(wide(weight.dtype)), requires_grad=False))
    for child in set(module.children()) - apart:
        _widen(child, apart)


def closest(rivals: Iterable[T], result: Callable[[T], Tensor], wanted: Tensor) -> T | None:
    """Pick the rival whose result [tokens, width] is nearest; None if rounding explains none."""
    errors = [(relative_error(result(rival), wanted), rival) for rival in rivals]
    near = [pair for pair in errors if pair[0] <= _TOLERANCE]
    return min(near, key=lambda pair: pair[0])[1] if near else None


def relative_error(ours: Tensor, theirs: Tensor) -> float:
    """Average the relative error over tokens, since one token's length may dwarf the others'."""
    ours, theirs = ours.float(), theirs.float()
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-30)).mean())
