"""The guard against drift: our forward must give the model's own logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from steelyard.core.errors import SteelyardError
from steelyard.models.decoder import Site
from steelyard.models.model import Model
from steelyard.models.packing import Packing
from steelyard.models.workers import default_modes

# The relative error allowed. Rounding alone gives 0.02 on a 30-layer model in bfloat16.
_TOLERANCE = {torch.float16: 0.02, torch.bfloat16: 0.1}
_FULL_PRECISION_TOLERANCE = 1e-4
_LENGTH = 12


def check_forward(model: Model) -> None:
    decoder = model.decoder
    vocabulary = len(decoder.embedding)
    # Low ids are the common tokens of most vocabularies.
    tokens = [(11 + 97 * i) % vocabulary for i in range(min(_LENGTH, decoder.max_length))]
    packing = Packing.of([tokens], decoder.device)
    residuals = []

    def record(layer: int, site: Site, x: Tensor) -> Tensor:
        if site == "residual":
            residuals.append(x)
        return x

    with default_modes(decoder.device), torch.no_grad(), _plain_inference(model.module):
        logits = decoder.logits(decoder.forward(decoder.context(packing), tap=record))
        own = model.module(packing.tokens[packing.grid], use_cache=False, output_hidden_states=True)
    if not own.logits.isfinite().all():
        raise SteelyardError(
            f"{model.name} gives logits that are not finite in {model.dtype_name}. "
            "Check its weights, or try --dtype float32."
        )
    # The residuals are compared too: GPT-2's logits share an offset large enough to hide a fault.
    ours, theirs = [*residuals[:-1], logits], [*own.hidden_states[1:-1], own.logits]
    error = torch.stack(
        [_error(a[packing.grid], b) for a, b in zip(ours, theirs, strict=True)]
    ).max()
    if not error <= _TOLERANCE.get(decoder.dtype, _FULL_PRECISION_TOLERANCE):
        raise SteelyardError(
            f"Steelyard's forward pass does not match the logits of {model.name} "
            f"(relative error {error:.2g}), so its numbers could not be trusted. "
            "The model has a feature, an adapter or a hook that Steelyard does not know."
        )


def _error(ours: Tensor, theirs: Tensor) -> Tensor:
    """Taken token by token, since the first token's residual dwarfs the others."""
    lengths = theirs.float().norm(dim=-1).clamp(min=1e-30)
    return ((ours.float() - theirs.float()).norm(dim=-1) / lengths).mean()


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
