"""The guard against drift: our forward must give the model's own logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from steelyard.core.errors import SteelyardError
from steelyard.models.decoder import Decoder, Site
from steelyard.models.model import Model
from steelyard.models.packing import Packing
from steelyard.models.workers import default_modes

# The relative error allowed. Rounding alone gives 0.02 on a 30-layer model in bfloat16.
_TOLERANCE = {torch.float16: 0.02, torch.bfloat16: 0.1}
_FULL_PRECISION_TOLERANCE = 1e-4
# Some models magnify rounding: Pythia's attention scores are small differences of huge numbers.
# In full precision they may be off by a multiple of what one rounding does to them, up to a limit.
_ROUNDINGS, _MAGNIFIED_TOLERANCE = 10, 0.01
_LENGTH = 12


def check_forward(model: Model) -> None:
    decoder = model.decoder
    vocabulary = len(decoder.embedding)
    # Low ids are the common tokens of most vocabularies.
    tokens = [(11 + 97 * i) % vocabulary for i in range(min(_LENGTH, decoder.max_length))]
    packing = Packing.of([tokens], decoder.device)
    is_half = decoder.dtype in _TOLERANCE

    with default_modes(decoder.device), torch.no_grad(), _plain_inference(model.module):
        embedded = model.module.get_input_embeddings()(packing.tokens[packing.grid])
        theirs = _their_states(model.module, embedded)
        if not theirs[-1].isfinite().all():
            raise SteelyardError(
                f"{model.name} gives logits that are not finite in {model.dtype_name}. "
                "Check its weights, or try --dtype float32."
            )
        error = _error(_our_states(decoder, packing), theirs)
        if error <= _TOLERANCE.get(decoder.dtype, _FULL_PRECISION_TOLERANCE):
            return
        if error <= _MAGNIFIED_TOLERANCE:
            rounding = _error(_their_states(model.module, _rounded_otherwise(embedded)), theirs)
            if error <= _ROUNDINGS * rounding:
                return
    rounding_too = f", or {model.dtype_name} is too coarse for it: try --dtype float32" * is_half
    raise SteelyardError(
        f"Steelyard's forward pass does not match the logits of {model.name} "
        f"(relative error {error:.2g}), so its numbers could not be trusted. "
        f"The model has a feature, an adapter or a hook that Steelyard does not know{rounding_too}."
    )


def _our_states(decoder: Decoder, packing: Packing) -> list[Tensor]:
    """The residual after each block but the last, then the logits; each [1, tokens, width].

    The logits alone would not do: GPT-2's share an offset large enough to hide a fault.
    """
    residuals = []

    def record(layer: int, site: Site, x: Tensor) -> Tensor:
        if site == "residual":
            residuals.append(x)
        return x

    logits = decoder.logits(decoder.forward(decoder.context(packing), tap=record))
    return [state[packing.grid] for state in (*residuals[:-1], logits)]


def _their_states(module: Any, embedded: Tensor) -> list[Tensor]:
    own = module(inputs_embeds=embedded, use_cache=False, output_hidden_states=True)
    return [*own.hidden_states[1:-1], own.logits]


def _rounded_otherwise(embedded: Tensor) -> Tensor:
    """Every other coordinate off by one step of float32, which even a float64 model uses inside."""
    nudged = embedded.clone()
    nudged[..., ::2] *= 1 + torch.finfo(torch.float32).eps
    return nudged


def _error(states: list[Tensor], wanted: list[Tensor]) -> float:
    """The worst state's. Taken token by token, since the first token's dwarfs the others."""
    errors = [
        ((a.float() - b.float()).norm(dim=-1) / b.float().norm(dim=-1).clamp(min=1e-30)).mean()
        for a, b in zip(states, wanted, strict=True)
    ]
    return float(torch.stack(errors).max())


@contextmanager
def _plain_inference(module: Any) -> Iterator[None]:
    """No dropout, and the attention that honours soft caps; then the model is as it was."""
    modes = [(part, part.training) for part in module.modules()]
    implementation = module.config._attn_implementation
    module.eval()
    module.set_attn_implementation("eager")
    try:
        yield
    finally:
        module.set_attn_implementation(implementation)
        for part, training in modes:
            part.training = training
