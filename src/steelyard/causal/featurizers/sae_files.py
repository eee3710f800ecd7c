"""One sparse autoencoder's weights, in the layouts of SAELens, Gemma Scope and Llama Scope."""

import json
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from steelyard.causal.featurizers.featurizer import tensors_of
from steelyard.causal.featurizers.sae import SparseAutoencoder
from steelyard.core.errors import SteelyardError, first_line
from steelyard.core.files import read_bytes

_WEIGHTS = ("W_enc", "b_enc", "W_dec", "b_dec")


def config_of(weights: PurePosixPath) -> PurePosixPath | None:
    """Where each layout keeps the settings that belong to a weights file."""
    if weights.suffix == ".npz":
        return None
    is_llama_scope = weights.parent.name == "checkpoints"
    return (
        weights.parents[1] / "hyperparams.json" if is_llama_scope else weights.parent / "cfg.json"
    )


def hooked_layer(name: str) -> int | None:
    """The block whose output a TransformerLens hook reads; None if `name` holds no such hook."""
    hook = re.search(r"blocks\.(\d+)\.hook_resid_(pre|post)", name)
    return None if hook is None else int(hook[1]) - (hook[2] == "pre")


def read_sae(
    path: Path, config: Path | None, *, layer: int, width: int, layer_norm: bool
) -> SparseAutoencoder:
    """`layer_norm` says whether the model's norms centre, which TransformerLens exploits."""
    try:
        if config is None:
            with np.load(path, allow_pickle=False) as arrays:
                tensors = {name: torch.from_numpy(arrays[name]).float() for name in arrays}
            W_enc, b_enc, W_dec, b_dec = (tensors[name] for name in _WEIGHTS)
            sae = SparseAutoencoder(W_enc, b_enc, W_dec, b_dec, tensors["threshold"])
        else:
            tensors = {name: tensor.float() for name, tensor in load_file(path).items()}
            settings = json.loads(read_bytes(config, limit_mb=1))
            read: Callable[..., SparseAutoencoder] = (
                _llama_scope if "encoder.weight" in tensors else _saelens
            )
            sae = read(tensors, settings | (settings.get("metadata") or {}), layer, layer_norm)
    except KeyError as error:
        raise SteelyardError(f"{path} is not a sparse autoencoder: it lacks {error}.") from error
    except (OSError, ValueError, TypeError, AttributeError, RuntimeError, EOFError) as error:
        raise SteelyardError(f"Cannot use {path}: {first_line(error)}") from error
    except (SafetensorError, zipfile.BadZipFile) as error:
        raise SteelyardError(f"{path} is damaged: {first_line(error)}") from error
    _check(sae, path, width)
    return sae


def _saelens(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], layer: int, layer_norm: bool
) -> SparseAutoencoder:
    hook = settings.get("hook_name") or settings.get("hook_point")
    if str(hook).startswith("blocks.") and hooked_layer(str(hook)) != layer:
        raise ValueError(f"it was trained on {hook}, which is not the output of block {layer}.")
    architecture = settings.get("architecture", "standard")
    if architecture not in ("standard", "jumprelu", "topk"):
        raise ValueError(f"its architecture is {architecture}, not standard, jumprelu or topk.")
    if (scaling := settings.get("normalize_activations") or "none") != "none":
        raise ValueError(f"it normalises its input ({scaling}). Fold that into its weights.")

    W_enc, b_enc, W_dec, b_dec = (tensors[name] for name in _WEIGHTS)
    if settings.get("apply_b_dec_to_input", True):
        b_enc = b_enc - b_dec @ W_enc
    # TransformerLens removes the residual's mean unless it is told not to.
    centring = (settings.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights")
    if layer_norm and (str(hook).startswith("blocks.") if centring is None else centring):
        W_enc = W_enc - W_enc.mean(0)
    if settings.get("rescale_acts_by_decoder_norm"):
        norms = W_dec.norm(dim=-1)
        W_enc, b_enc, W_dec = W_enc * norms, b_enc * norms, W_dec / norms[:, None]
    if "scaling_factor" in tensors:
        W_dec = W_dec * tensors["scaling_factor"][:, None]
    threshold = tensors["threshold"] if architecture == "jumprelu" else torch.zeros_like(b_enc)
    sae = SparseAutoencoder(W_enc, b_enc, W_dec, b_dec, threshold)
    activation = settings.get("activation_fn_str") or settings.get("activation_fn") or "relu"
    if "topk" in (architecture, activation):
        return replace(sae, top_k=int(settings.get("k") or settings["activation_fn_kwargs"]["k"]))
    if activation != "relu":
        raise ValueError(f"its activation is {activation}, not relu or topk.")
    return sae


def _llama_scope(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], layer: int, layer_norm: bool
) -> SparseAutoencoder:
    """With the scale of its training data folded in, the threshold as SAELens does it."""
    scale = settings["d_model"] ** 0.5 / settings["dataset_average_activation_norm"]["in"]
    b_enc = tensors["encoder.bias"]
    return SparseAutoencoder(
        tensors["encoder.weight"].T * scale,
        b_enc,
        tensors["decoder.weight"].T / scale,
        tensors["decoder.bias"] / scale,
        torch.full_like(b_enc, settings["jump_relu_threshold"] * scale),
    )


def _check(sae: SparseAutoencoder, path: Path, width: int) -> None:
    n = sae.b_enc.numel()
    wanted = ((width, n), (n,), (n, width), (width,), (n,))
    for (name, tensor), shape in zip(tensors_of(sae).items(), wanted, strict=True):
        if tensor.shape != shape:
            raise SteelyardError(
                f"In {path}, {name} has the shape {tuple(tensor.shape)}. At a site of width "
                f"{width} it should be {shape}."
            )
        if not tensor.isfinite().all():
            raise SteelyardError(f"In {path}, {name} holds values that are not finite.")
    if sae.top_k is not None and not 0 < sae.top_k <= n:
        raise SteelyardError(f"{path} keeps the top {sae.top_k} of {n} latents.")
