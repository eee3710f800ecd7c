"""PEFT adapters: reading one, and merging it into plain weights without changing the caller's.

peft is slow to import, so it is imported only for a model that has an adapter.
"""

import copy
import json
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steelyard.core.errors import SteelyardError, first_line
from steelyard.core.progress import track
from steelyard.models.copies import private_copy, working_copy
from steelyard.models.decoder import default_modes
from steelyard.models.layers import wide
from steelyard.models.memory import is_out_of_memory

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

# These add tokens, or choose what to do by the input, so no plain weights do the same.
_UNMERGEABLE = ("ADAPTION_PROMPT", "LILY", "POLY", "SHADOW", "XLORA")
# These take a part out of the base's weights that depends on random draws or on the training data.
_UNREPEATABLE_STARTS = ("pissa_niter", "lora_ga", "corda", "astra")
_TOLERANCE = 1e-3
_CHUNK = 2**22


@dataclass(frozen=True)
class Adapter:
    """The settings of a saved adapter."""

    config: Any
    base: str
    """The folder or hub id of the model that it was trained on."""

    @classmethod
    def read(cls, file: Path, name: str) -> Self:
        """Read an adapter's config, and refuse one that cannot be merged into a causal model."""
        import peft

        record = json.loads(file.read_bytes())
        if record.get("peft_type") not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
            raise SteelyardError(
                f"{name} is an adapter of the type {record.get('peft_type')!r}, which peft "
                f"{peft.__version__} does not know."
            )
        if (task := record.get("task_type")) not in (None, "CAUSAL_LM"):
            raise SteelyardError(f"{name} is an adapter for {task}, not for a causal model.")
        # The first imports any module that it names, and the second belies the base's config.
        for setting in filter(record.get, ("megatron_config", "layer_replication")):
            raise SteelyardError(f"{name} uses {setting}. Merge it with peft and save the whole.")
        if str(start := record.get("init_lora_weights")).startswith(_UNREPEATABLE_STARTS):
            raise SteelyardError(
                f"{name} began with {start}, whose change to the base's weights cannot be "
                "repeated. Save it as a plain LoRA, with peft's "
                "path_initial_model_for_weight_conversion, or merge it and save the whole."
            )
        config = peft.PeftConfig.from_pretrained(str(file.parent))
        _require_mergeable(config, name)
        if not (isinstance(base := config.base_model_name_or_path, str) and base):
            raise SteelyardError(
                f"The adapter {name} names no base. Set base_model_name_or_path in its {CONFIG}."
            )
        return cls(config, base)

    def n_parameters(self, empty: Any, weights: Path, name: str) -> int:
        """Count the numbers that loading would add to a base, given one on the meta device."""

        def count(module: nn.Module) -> int:
            return sum(tensor.numel() for tensor in (*module.parameters(), *module.buffers()))

        before = count(empty)
        with _explained(f"Cannot count the parameters of {name}"), torch.device("meta"):
            return count(self._attached(empty, weights)) - before

    def merge_into(self, module: Any, weights: Path, name: str) -> None:
        """Merge the adapter into a model that nobody else holds, one layer at a time."""
        n_rows = len(module.get_input_embeddings().weight)
        with _explained(f"The adapter {name} does not fit its base, {self.base}"):
            report = self._attached(module, weights).load_adapter(
                weights.parent,
                "default",
                torch_device="cpu",
                key_mapping=getattr(module, "_checkpoint_conversion_mapping", None),
            )
            # Saving the embeddings also writes a second copy of those that were trained whole.
            spare = [key for key in report.unexpected_keys if ".modules_to_save." not in key]
            if report.missing_keys or spare:
                problem = "it lacks" if report.missing_keys else "there is no place for"
                raise ValueError(f"{problem} {[*report.missing_keys, *spare][0]}.")
        _merge(module, name)
        if any(part.weight[n_rows:].isnan().any() for part in _embeddings(module)):
            raise SteelyardError(
                f"The adapter {name} adds tokens, but lacks their rows of an embedding. "
                "Save it again with save_embedding_layers=True."
            )

    def _attached(self, module: Any, weights: Path) -> Any:
        """Give a model the adapter's layers and any new tokens' rows, all yet to be filled."""
        import peft

        rows = _saved_rows(module, peft.load_peft_weights(str(weights.parent), device="cpu"))
        n_rows = len(module.get_input_embeddings().weight)
        if rows is not None and rows != n_rows:
            module.resize_token_embeddings(rows, mean_resizing=False)
            for part in _embeddings(module):
                part.weight.data[n_rows:] = torch.nan  # to show whether the adapter fills them
        return peft.PeftModel(module, copy.deepcopy(self.config))


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        with _quiet_peft():
            yield
    except Exception as error:  # each kind of adapter has its own way of failing
        if is_out_of_memory(error):
            raise
        raise SteelyardError(f"{problem}: {textwrap.shorten(str(error), 300)}") from error


def _saved_rows(module: Any, tensors: dict[str, Tensor]) -> int | None:
    """Return the vocabulary's size if the adapter brings an embedding, as added tokens need."""
    embeddings = _embeddings(module)
    endings = tuple(
        f".{name.rpartition('.')[2]}{wrapper}.weight"
        for name, part in module.named_modules()
        for wrapper in ("", ".base_layer", ".token_adapter.base_layer")
        if part in embeddings
    )
    return next((len(tensor) for key, tensor in tensors.items() if key.endswith(endings)), None)


def _embeddings(module: Any) -> list[Any]:
    return [module.get_input_embeddings(), module.get_output_embeddings()]


def merged(module: Any) -> Any:
    """Return a plain model that computes what one with adapters does now, or any other as it is.

    The result shares every weight that the active adapters leave alone.
    """
    if not (isinstance(module, nn.Module) and any(map(_is_pefts, module.modules()))):
        return module
    adapted: Any = module
    name = f"{adapted.config.name_or_path or adapted.config.model_type} with an adapter"
    for config in getattr(adapted, "peft_config", {}).values():
        _require_mergeable(config, name)
    # The transformers model within peft's wrappers holds all the adapters' layers.
    plain = private_copy(next(part for part in adapted.modules() if not _is_pefts(part)))
    plain.config.name_or_path = plain.name_or_path = name
    _merge(plain, name)
    return working_copy(plain)


def _is_pefts(part: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(part).__mro__)


def _require_mergeable(config: Any, name: str) -> None:
    kind = getattr(config.peft_type, "value", config.peft_type)
    is_alora = getattr(config, "alora_invocation_tokens", None)
    if config.is_prompt_learning or kind in _UNMERGEABLE or is_alora:
        raise SteelyardError(
            f"Cannot use {name}: {'activated LoRA' if is_alora else kind} cannot be merged into "
            "the weights, as LoRA and IA3 can."
        )


def require_unquantised(config: Any, name: str) -> None:
    """Refuse a base whose weights cannot take an adapter's update."""
    if getattr(config, "quantization_config", None):
        raise SteelyardError(
            f"Cannot use {name}: its base is quantised. Put the adapter on the plain model."
        )


@torch.no_grad()
def _merge(module: Any, name: str) -> None:
    """Replace each of peft's layers by a plain one. No tensor is written to."""
    require_unquantised(module.config, name)
    # The narrowest is the model's own, since peft keeps adapters in float32.
    dtypes = [weight.dtype for weight in module.parameters() if weight.is_floating_point()]
    dtype, paths = min(dtypes, key=lambda kind: kind.itemsize), list(_layers(module))
    with _quiet_peft(), track("Merging the adapter", len(paths)) as advance:
        for path in paths:
            try:
                module.set_submodule(path, _merged_layer(module.get_submodule(path), dtype))
            except Exception as error:  # each kind of adapter has its own way of failing
                reason = "memory ran out." if is_out_of_memory(error) else first_line(error)
                raise SteelyardError(f"Cannot merge {path} of {name}: {reason}") from error
            advance(1)
    vars(module).pop("peft_config", None)
    module._hf_peft_config_loaded = False
    inputs, outputs = _embeddings(module)
    if outputs is not None and outputs.weight.data_ptr() != inputs.weight.data_ptr():
        module.config.tie_word_embeddings = False
        module.config.get_text_config().tie_word_embeddings = False


def _layers(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """Yield the paths of peft's outermost layers."""
    for key, child in module.named_children():
        yield from [prefix + key] if _is_pefts(child) else _layers(child, f"{prefix}{key}.")


def _merged_layer(layer: Any, dtype: torch.dtype) -> nn.Module:
    """Merge one layer, in at least float32, and check that its output stays the same."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    originals = {}
    for part in layer.modules():
        for key, weight in list(part.named_parameters(recurse=False)):
            originals[part, key] = weight
            if weight.is_floating_point():
                part._parameters[key] = nn.Parameter(weight.to(wide(dtype), copy=True), False)
    layer.eval()
    tuners: list[Any] = [part for part in layer.modules() if isinstance(part, BaseTunerLayer)]
    for tuner in tuners:
        if tuner.disable_adapters and tuner.merged:
            tuner.unmerge()
    probe = _probe(layer)
    with default_modes(next(layer.parameters()).device), torch.no_grad():
        wanted = None if probe is None else layer(probe)
        for tuner in tuners:
            if not (tuner.disable_adapters or tuner.merged):
                tuner.merge(safe_merge=True)
        if hasattr(layer, "unload_and_optionally_merge_module"):
            # A module that was trained whole is only chosen here, and its tuners are merged.
            is_chosen = not (layer in tuners or layer.disable_adapters)
            plain = layer.unload_and_optionally_merge_module(is_chosen, True, None)
        else:
            plain = layer.get_base_layer()
        if wanted is not None and (plain(probe) - wanted).norm() > _TOLERANCE * wanted.norm():
            raise ValueError("the merged weights do not give the adapter's own output.")
    for part in plain.modules():
        for key, weight in list(part.named_parameters(recurse=False)):
            old = originals.get((part, key))
            if old is not None and old.dtype == dtype and torch.equal(weight, old.to(weight)):
                part._parameters[key] = old
            elif weight.is_floating_point():
                part._parameters[key] = nn.Parameter(_rounded(weight.data, dtype), False)
    return plain


def _probe(layer: nn.Module) -> Tensor | None:
    """Return a few inputs for a layer that wraps a matrix or an embedding."""
    inner: Any = next(part for part in layer.modules() if not _is_pefts(part))
    if isinstance(inner, nn.Embedding):
        return torch.arange(len(inner.weight), device=inner.weight.device)[None, :64]
    if isinstance(inner, nn.Linear | Conv1D):
        width = inner.nx if isinstance(inner, Conv1D) else inner.in_features
        inputs = torch.randn(1, 4, width, generator=torch.Generator().manual_seed(0), device="cpu")
        return inputs.to(inner.weight)
    return None


def _rounded(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to half precision up or down, with the odds that make the mean right.

    Most of an adapter's update can be less than half a step, which rounding to the nearest would
    drop. The draws are the same in every run.
    """
    if dtype.itemsize > 2:
        return weight
    rounded, draws = weight.to(dtype).contiguous(), _draws().to(weight.device)
    chunks = zip(weight.flatten().split(_CHUNK), rounded.view(-1).split(_CHUNK), strict=True)
    for exact, near in chunks:
        # Adjacent bit patterns are adjacent magnitudes.
        step = (exact.abs() - near.abs()).sign().to(torch.int16)
        far = (near.view(torch.int16) + step).view(dtype)
        goes_far = draws[: len(near)] * (far - near).float().abs() < (exact - near).abs()
        near.copy_(torch.where(goes_far, far, near))
    return rounded


@cache
def _draws() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(_CHUNK, generator=generator, dtype=torch.float32, device="cpu")


@contextmanager
def _quiet_peft() -> Iterator[None]:
    """Silence peft's advice on training and on tied weights, and keep its draws from the caller."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
        yield
