"""The check on loading: our decoder must reproduce a model's own residuals and logits."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from steelyard.core.errors import SteelyardError
from steelyard.models.anatomy import Unsupported
from steelyard.models.attention import Packing
from steelyard.models.copies import home_device, moved, use_eager_attention, working_copy
from steelyard.models.decoder import Decoder, Site, default_modes
from steelyard.models.families import decoder_of
from steelyard.models.hooked import HookedModel
from steelyard.models.layers import OwnMLP
from steelyard.models.memory import is_out_of_memory, not_even_one, spelled
from steelyard.models.trial import HALF_TOLERANCE, relative_error

_FULL_PRECISION_TOLERANCE = 1e-4
# Some models magnify rounding: Pythia's attention scores are small differences of huge numbers.
# In full precision they may be off by a multiple of what one rounding does to them, up to a limit.
_ROUNDINGS, _MAGNIFIED_TOLERANCE = 10, 0.01
_CHECK_TOKENS = (12, 6, 3)  # the shorter prompts are for when memory runs out


def network_of(module: Any, name: str, track: str = "circuits") -> Decoder | HookedModel:
    """Return a model's checked decoder, or its layers behind hooks if we cannot follow them.

    A model that we seemed to follow, and that then gives other logits, is refused. For the causal
    track it too goes behind hooks, unless half precision may be the cause.
    """
    module = working_copy(module)
    if module.get_output_embeddings() is None:
        raise SteelyardError(f"{name} has no language-modelling head. Use AutoModelForCausalLM.")
    for n_tokens in _CHECK_TOKENS:
        try:
            with default_modes(home_device(module)), torch.no_grad(), _without_tf32():
                return _checked(module, name, track, n_tokens)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
    raise not_even_one("prompt", home_device(module), module.dtype)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Give a card's float32 products all their digits, or rounding would look like a fault."""
    backends: Any = torch.backends
    matmul = backends.cuda.matmul
    is_new = hasattr(matmul, "fp32_precision")  # torch 2.9 renamed the setting
    name, off, on = ("fp32_precision", "ieee", "tf32") if is_new else ("allow_tf32", False, True)
    if was_on := getattr(matmul, name) == on:
        setattr(matmul, name, off)
    try:
        yield
    finally:
        if was_on:  # "none" goes on following the setting for all back ends
            setattr(matmul, name, "none" if is_new and backends.fp32_precision == on else on)


def outline(empty: Any, name: str) -> Decoder:
    """Describe a model on the meta device, which gives its graph before any weight is fetched."""
    try:
        return decoder_of(empty)
    except Unsupported as error:
        raise SteelyardError(_unsupported(empty, name, error)) from None


def _unsupported(module: Any, name: str, error: Unsupported) -> str:
    return (
        f"Steelyard finds no graph of heads and MLPs in {name} ({module.config.model_type}). It "
        f"cannot follow {error}."
    )


def _checked(module: Any, name: str, track: str, n_tokens: int) -> Decoder | HookedModel:
    try:
        decoder = decoder_of(module)
    except Unsupported as error:
        return HookedModel.of(module, name, _unsupported(module, name, error))
    if (fault := _fault(module, decoder, name, n_tokens)) is None:
        return decoder
    if decoder.dtype in HALF_TOLERANCE:
        raise SteelyardError(
            f"{fault} Or {spelled(decoder.dtype)} is too coarse for it: try --dtype float32."
        )
    if track != "causal":
        raise SteelyardError(fault)
    return HookedModel.of(module, name, fault)


def _fault(module: Any, decoder: Decoder, name: str, n_tokens: int) -> str | None:
    """Say where our pass departs from the model's own on a short prompt; None if it does not."""
    # Low ids are the common tokens of most vocabularies.
    ids = [(11 + 97 * i) % len(decoder.embedding) for i in range(min(n_tokens, decoder.max_length))]
    packing = Packing.of([ids], decoder.device)
    tokens = packing.tokens[packing.grid]
    use_eager_attention(module)
    theirs = _their_states(module, tokens)
    if not theirs[-1].isfinite().all():
        raise SteelyardError(
            f"{name} gives logits that are not finite in {spelled(decoder.dtype)}. "
            "Check its weights, or try --dtype float32."
        )
    errors = _errors(_our_states(decoder, packing, theirs), theirs)
    tolerance = HALF_TOLERANCE.get(decoder.dtype, _FULL_PRECISION_TOLERANCE)
    if tolerance < max(errors) <= _MAGNIFIED_TOLERANCE:
        with module.get_input_embeddings().register_forward_hook(_round_otherwise):
            rounding = max(_errors(_their_states(module, tokens), theirs))
        tolerance = max(tolerance, _ROUNDINGS * rounding)
    if max(errors) <= tolerance:
        return None
    layers = [f"layer {layer}" for layer in range(decoder.n_layers)]
    places = ["the embedding", *layers[:-1], f"{layers[-1]}, the last norm or the logits"]
    first = next(place for place, error in zip(places, errors, strict=True) if error > tolerance)
    return (
        f"Steelyard's forward pass does not match the logits of {name} (relative error "
        f"{max(errors):.2g}), so its numbers could not be trusted. They first differ in {first}, "
        "where the model has a feature or a hook that Steelyard does not know."
    )


def _our_states(decoder: Decoder, packing: Packing, theirs: list[Tensor]) -> list[Tensor]:
    """Return the residual that enters each block, then the logits; each [1, tokens, width].

    The logits alone would not do: GPT-2's share an offset large enough to hide a fault.
    """
    residuals = []
    # Rounding can send a token to another expert, so such a model's blocks are checked apart.
    has_experts = any(isinstance(block.mlp, OwnMLP) for block in decoder.blocks)

    def record(layer: int, site: Site, x: Tensor) -> Tensor:
        is_passed_on = site == "residual" and layer + 1 < decoder.n_layers
        if is_passed_on or (layer, site) == (0, "attention_in"):
            residuals.append(x)
        return theirs[layer + 1][0, packing.positions] if is_passed_on and has_experts else x

    logits = decoder.logits(decoder.forward(decoder.context(packing), tap=record))
    return [state[packing.grid] for state in (*residuals, logits)]


def _their_states(module: Any, tokens: Tensor) -> list[Tensor]:
    output = module(input_ids=tokens, use_cache=False, output_hidden_states=True)
    return moved([*output.hidden_states[:-1], output.logits], tokens.device)


def _round_otherwise(module: Any, inputs: Any, embedded: Tensor) -> Tensor:
    """Move every other coordinate by one step of float32, which even float64 models use."""
    nudged = embedded.clone()
    nudged[..., ::2] *= 1 + torch.finfo(torch.float32).eps
    return nudged


def _errors(states: list[Tensor], wanted: list[Tensor]) -> list[float]:
    """Return each state's relative error. One that is not a number counts as infinite."""
    errors = (relative_error(a, b) for a, b in zip(states, wanted, strict=True))
    return [math.inf if math.isnan(error) else error for error in errors]
