"""The guard against drift: our forward must give the model's own logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from steelyard.core.errors import SteelyardError
from steelyard.models.model import Model
from steelyard.models.packing import Packing

# The error allowed, as a share of the logits' length. Half precision leaves room for two equally
# good orders of rounding, so it only catches gross faults.
_TOLERANCE = {torch.float16: 0.02, torch.bfloat16: 0.1}
_FULL_PRECISION_TOLERANCE = 2e-4
_LENGTH = 12


@torch.no_grad()
def check_forward(model: Model) -> None:
    decoder = model.decoder
    vocabulary = len(decoder.embedding)
    # Low ids are the common tokens of most vocabularies.
    tokens = [(11 + 97 * i) % vocabulary for i in range(min(_LENGTH, decoder.max_length))]
    packing = Packing.of([tokens], decoder.device)
    ours = decoder.logits(decoder.forward(decoder.context(packing)))[packing.grid[0]].float()
    with _plain_inference(model.module):
        theirs = model.module(packing.tokens[packing.grid], use_cache=False).logits[0].float()
    if not theirs.isfinite().all():
        raise SteelyardError(
            f"{model.name} gives logits that are not finite in {model.dtype_name}. "
            "Check its weights, or try --dtype float32."
        )
    # GPT-2's logits share a large offset, which would hide a fault in full precision.
    centre = 0 if decoder.dtype in _TOLERANCE else theirs.mean(-1, keepdim=True)
    error, length = (ours - theirs).norm(), (theirs - centre).norm()
    if not error <= _TOLERANCE.get(decoder.dtype, _FULL_PRECISION_TOLERANCE) * length:
        raise SteelyardError(
            f"Steelyard's forward pass does not match the logits of {model.name} "
            f"(relative error {error / length:.2g}), so its numbers could not be trusted. "
            "The model has a feature, an adapter or a hook that Steelyard does not know."
        )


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
