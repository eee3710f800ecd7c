"""Finds and reads sparse autoencoders, in the layouts of SAELens, Gemma Scope and Llama Scope."""

import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from steelyard.causal.featurizers import SparseAutoencoder, check_weights, to_device
from steelyard.causal.sites import RESIDUAL, Site
from steelyard.core.downloads import HubFile, explain
from steelyard.core.errors import DownloadError, SteelyardError, first_line, quote
from steelyard.core.files import as_path, file_hash, read_bytes
from steelyard.models.decoder import Decoder
from steelyard.models.hooked import HookedModel
from steelyard.models.names import short_name

_WEIGHTS = ("W_enc", "b_enc", "W_dec", "b_dec")


def _config_of(weights: PurePosixPath) -> PurePosixPath | None:
    if weights.suffix == ".npz":  # Gemma Scope has no settings
        return None
    if weights.parent.name == "checkpoints":  # Llama Scope
        return weights.parents[1] / "hyperparams.json"
    return weights.parent / "cfg.json"


def _hooked_layer(name: str) -> int | None:
    """Find the block whose output a TransformerLens hook reads, if `name` holds such a hook."""
    hook = re.search(r"blocks\.(\d+)\.hook_resid_(pre|post)", name)
    return None if hook is None else int(hook[1]) - (hook[2] == "pre")


def _read(
    path: Path, config: Path | None, network: Decoder | HookedModel, layer: int
) -> SparseAutoencoder:
    try:
        if config is None:
            with np.load(path, allow_pickle=False) as arrays:
                tensors = {name: torch.from_numpy(arrays[name]).float() for name in arrays}
            W_enc, b_enc, W_dec, b_dec = (tensors[name] for name in _WEIGHTS)
            sae = SparseAutoencoder(W_enc, b_enc, W_dec, b_dec, tensors["threshold"])
        else:
            tensors = {name: tensor.float() for name, tensor in load_file(path).items()}
            settings = json.loads(read_bytes(config, limit_mb=1))
            settings |= settings.get("metadata") or {}
            if "encoder.weight" in tensors:
                sae = _llama_scope(tensors, settings)
            else:
                sae = _saelens(tensors, settings, layer, _has_layer_norm(network))
        check_weights(sae, [network.d_model])
    except KeyError as error:
        raise SteelyardError(f"{path} is not a sparse autoencoder: it lacks {error}.") from error
    except (OSError, ValueError, TypeError, AttributeError, RuntimeError, EOFError) as error:
        raise SteelyardError(f"Cannot use {path}: {first_line(error)}") from error
    except (SafetensorError, zipfile.BadZipFile) as error:
        raise SteelyardError(f"{path} is damaged: {first_line(error)}") from error
    return sae


def _has_layer_norm(network: Decoder | HookedModel) -> bool:
    return network.layer_norm if isinstance(network, HookedModel) else network.final_norm.centred


def _saelens(
    tensors: Mapping[str, Tensor], settings: Mapping[str, Any], layer: int, layer_norm: bool
) -> SparseAutoencoder:
    hook = settings.get("hook_name") or settings.get("hook_point")
    if str(hook).startswith("blocks.") and _hooked_layer(str(hook)) != layer:
        raise ValueError(f"it was trained on {hook}, which is not the output of block {layer}.")
    architecture = settings.get("architecture", "standard")
    if architecture not in ("standard", "jumprelu", "topk"):
        raise ValueError(f"its architecture is {architecture}, not standard, jumprelu or topk.")
    if (scaling := settings.get("normalize_activations") or "none") != "none":
        raise ValueError(f"it normalises its input ({scaling}). Fold that into its weights.")

    W_enc, b_enc, W_dec, b_dec = (tensors[name] for name in _WEIGHTS)
    if settings.get("apply_b_dec_to_input", True):
        b_enc = b_enc - b_dec @ W_enc
    # In a model with LayerNorm, TransformerLens removes the residual's mean unless told not to.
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


def _llama_scope(tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> SparseAutoencoder:
    """Fold the scale of the training data into the weights and the threshold, as SAELens does."""
    scale = settings["d_model"] ** 0.5 / settings["dataset_average_activation_norm"]["in"]
    b_enc = tensors["encoder.bias"]
    return SparseAutoencoder(
        tensors["encoder.weight"].T * scale,
        b_enc,
        tensors["decoder.weight"].T / scale,
        tensors["decoder.bias"] / scale,
        torch.full_like(b_enc, settings["jump_relu_threshold"] * scale),
    )


# The sparsity of each layer's canonical Gemma Scope autoencoder of width 16k.
_GEMMA_L0 = (
    *(105, 102, 141, 59, 124, 68, 70, 69, 71, 73, 77, 80, 82),
    *(84, 84, 78, 78, 77, 74, 73, 71, 70, 72, 75, 73, 116),
)
_LAYER = re.compile(r"(?i:layers?)[_.-]?(\d+)|-L(\d+)R-")


def _used_by_mib(model: str | None, layer: int) -> str:
    if model == "gemma2":
        folder = f"layer_{layer}/width_16k/average_l0_{_GEMMA_L0[layer]}"
        return f"google/gemma-scope-2b-pt-res/{folder}"
    if model == "llama3":
        return f"fnlp/Llama3_1-8B-Base-LXR-8x/Llama3_1-8B-Base-L{layer}R-8x"
    raise SteelyardError(
        "MIB has sparse autoencoders only for Gemma-2 and Llama-3.1. Name this model's with --sae."
    )


class Autoencoders:
    """Loads a run's autoencoders from `pattern`, with `{layer}` for the layer, or else MIB's."""

    def __init__(self, pattern: str | None, model: str) -> None:
        self.pattern, self._model, self._source = pattern, model, cache(_AutoencoderSource)
        self.used: dict[str, str] = {}
        """What `identify` gave for each layer that was loaded."""

    def check(self, sites: Sequence[Site]) -> None:
        """Find every file now, rather than miss one after hours of training."""
        if others := [site.kind for site in sites if site.kind != RESIDUAL]:
            raise SteelyardError(
                f"Sparse autoencoders are for the residual stream, not for {others[0]} outputs."
            )
        layers = {site.layer for site in sites}
        if len({(self._of(layer), self._of(layer).find(layer)) for layer in layers}) < len(layers):
            raise SteelyardError(
                f"{self.pattern} is one sparse autoencoder. Name its layer with --layers."
            )

    def load(self, network: Decoder | HookedModel, layer: int) -> SparseAutoencoder:
        """Read the layer's autoencoder onto the model's device."""
        source = self._of(layer)
        weights = source.find(layer)
        path, config = source.local(weights), _config_of(weights)
        sae = _read(path, source.local(config) if config else None, network, layer)
        self.used[str(layer)] = self.identify(layer)
        return to_device(sae, network.device)

    def identify(self, layer: int) -> str:
        """Name the layer's file of weights, with its commit or its checksum."""
        source = self._of(layer)
        weights = source.find(layer)
        return f"{weights} at {source.commit or file_hash(source.local(weights))}"

    def _of(self, layer: int) -> "_AutoencoderSource":
        name = self.pattern or _used_by_mib(short_name(self._model, "causal"), layer)
        return self._source(name.replace("{layer}", str(layer)))


class _AutoencoderSource:
    """A weights file, a folder, or `owner/repository[@revision][/folder]` on the hub."""

    def __init__(self, name: str) -> None:
        self._name, self._path = name, as_path(name)
        self._is_local = os.path.lexists(self._path)
        hub = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:@([^/]+))?(?:/(.*))?", name)
        if not self._is_local and hub is None:
            raise SteelyardError(f"There is no file or folder {quote(name, 200)} for --sae.")
        self._repo, self._revision, self._folder = hub.groups("") if hub else ("", "", "")

    def find(self, layer: int) -> PurePosixPath:
        """Pick the one weights file that is named for the layer, or else the only one."""
        files = [
            file
            for file in self._files
            if file.suffix in (".npz", ".safetensors") and file.stem != "sparsity"
        ]
        found = [file for file in files if _named_layer(file) == layer]
        if not found and len(files) == 1 and _named_layer(files[0]) is None:
            return files[0]
        if not found:
            raise SteelyardError(
                f"{self._name} has no sparse autoencoder for layer {layer}: no .npz or "
                f".safetensors file lies under a name such as layer_{layer} or "
                f"blocks.{layer}.hook_resid_post."
            )
        if len(found) > 1:
            raise SteelyardError(
                f"{self._name} has {len(found)} sparse autoencoders for layer {layer}, such as "
                f"{found[0]} and {found[1]}. Narrow --sae; {{layer}} in it stands for the layer."
            )
        return found[0]

    @cached_property
    def commit(self) -> str | None:
        if self._is_local:
            return None
        with self._explained():
            return huggingface_hub.model_info(self._repo, revision=self._revision or None).sha

    @cached_property
    def _files(self) -> list[PurePosixPath]:
        if self._is_local:
            paths = [self._path] if self._path.is_file() else self._path.rglob("*")
            return sorted(PurePosixPath(p.absolute().as_posix()) for p in paths if p.is_file())
        with self._explained():
            listed = huggingface_hub.list_repo_files(self._repo, revision=self.commit)
        return [file for file in map(PurePosixPath, listed) if file.is_relative_to(self._folder)]

    def local(self, file: PurePosixPath) -> Path:
        if self._is_local:
            return Path(file)
        with self._explained():
            return HubFile(self._repo, str(self.commit), str(file), kind="model").download()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except SteelyardError:
            raise
        except Exception as error:  # the HTTP clients share no base class
            raise DownloadError(
                f"{self._name} is no folder here, nor to be had from the hub ({explain(error)})."
            ) from error


def _named_layer(file: PurePosixPath) -> int | None:
    for part in reversed(file.parts):
        if "blocks." in part:
            return -1 if _hooked_layer(part) is None else _hooked_layer(part)  # -1: another hook
        if named := _LAYER.search(part):
            return int(named[1] or named[2])
    return None
