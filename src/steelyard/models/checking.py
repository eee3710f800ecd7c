"""The check on loading: our decoder must reproduce a model's own residuals and logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from steelyard.core.errors import SteelyardError
from steelyard.models.attention import Packing
from steelyard.models.copies import working_copy
from steelyard.models.decoder import Decoder, Model, Site, default_modes
from steelyard.models.families import FAMILIES
from steelyard.models.hooked import HookedModel

# The load check's relative error. Rounding alone gives 0.02 on a 30-layer model in bfloat16.
_TOLERANCE = {torch.float16: 0.02, torch.bfloat16: 0.1}
_FULL_PRECISION_TOLERANCE = 1e-4
# Some models magnify rounding: Pythia's attention scores are small differences of huge numbers.
# In full precision they may be off by a multiple of what one rounding does to them, up to a limit.
_ROUNDINGS, _MAGNIFIED_TOLERANCE = 10, 0.01
_CHECK_TOKENS = 12


def network_of(module: Any, name: str, track: str = "circuits") -> Decoder | HookedModel:
    """Return a model's checked decoder, or its layers behind hooks if it has no such graph."""
    module = working_copy(module)
    if module.get_output_embeddings() is None:
        raise SteelyardError(f"{name} has no language-modelling head. Use AutoModelForCausalLM.")
    if (kind := module.config.model_type) not in FAMILIES:
        return HookedModel.of(module, name, f"{name} has the unsupported architecture {kind!r}.")
    decoder = FAMILIES[kind](module)
    _check_forward(Model(name, decoder, module))
    return decoder


def _check_forward(model: Model) -> None:
    """Refuse a model if our decoder does not reproduce its residuals and logits."""
    decoder, module = model.decoder, model.module
    vocabulary = len(decoder.embedding)
    # Low ids are the common tokens of most vocabularies.
    tokens = [(11 + 97 * i) % vocabulary for i in range(min(_CHECK_TOKENS, decoder.max_length))]
    packing = Packing.of([tokens], decoder.device)

    with (
        default_modes(decoder.device),
        torch.no_grad(),
        _eager_attention(module),
    ):
        embedded = module.get_input_embeddings()(packing.tokens[packing.grid])
        theirs = _their_states(module, embedded)
        if not theirs[-1].isfinite().all():
            raise SteelyardError(
                f"{model.name} gives logits that are not finite in {model.dtype_name}. "
                "Check its weights, or try --dtype float32."
            )
        error = _error(_our_states(decoder, packing), theirs)
        if error <= _TOLERANCE.get(decoder.dtype, _FULL_PRECISION_TOLERANCE):
            return
        if error <= _MAGNIFIED_TOLERANCE:
            rounding = _error(_their_states(module, _rounded_otherwise(embedded)), theirs)
            if error <= _ROUNDINGS * rounding:
                return
    rounding_too = f", or {model.dtype_name} is too coarse for it: try --dtype float32"
    raise SteelyardError(
        f"Steelyard's forward pass does not match the logits of {model.name} "
        f"(relative error {error:.2g}), so its numbers could not be trusted. "
        "The model has a feature, an adapter or a hook that Steelyard does not know"
        f"{rounding_too if decoder.dtype in _TOLERANCE else ''}."
    )


def _our_states(decoder: Decoder, packing: Packing) -> list[Tensor]:
    """Return the residual after each block but the last, then the logits; each [1, tokens, width].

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
    output = module(inputs_embeds=embedded, use_cache=False, output_hidden_states=True)
    return [*output.hidden_states[1:-1], output.logits]


def _rounded_otherwise(embedded: Tensor) -> Tensor:
    """Move every other coordinate by one step of float32, which even float64 models use."""
    nudged = embedded.clone()
    nudged[..., ::2] *= 1 + torch.finfo(torch.float32).eps
    return nudged


def _error(states: list[Tensor], wanted: list[Tensor]) -> float:
    """Return the worst state's relative error, taken per token since the first one's is huge."""
    errors = [
        ((a.float() - b.float()).norm(dim=-1) / b.float().norm(dim=-1).clamp(min=1e-30)).mean()
        for a, b in zip(states, wanted, strict=True)
    ]
    return float(torch.stack(errors).max())


@contextmanager
def _eager_attention(module: Any) -> Iterator[None]:
    """Switch to the one attention of transformers that honours soft caps, and back afterwards."""
    implementation = module.config._attn_implementation
    module.set_attn_implementation("eager")
    try:
        yield
    finally:
        module.set_attn_implementation(implementation)
