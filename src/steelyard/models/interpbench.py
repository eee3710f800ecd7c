"""Making a Decoder from TransformerLens files, in which MIB publishes its InterpBench model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, Field, ValidationError
from torch import Tensor
from transformers.activations import ACT2FN

from steelyard.core.errors import SteelyardError, explain, quote
from steelyard.models.attention import Attention
from steelyard.models.decoder import Block, Decoder
from steelyard.models.layers import MLP, Linear, Norm, Projection, gelu_tanh
from steelyard.models.tensor_files import load_pickle, load_plain

# Settings that we do not implement, each with the values that leave it off.
_OFF: dict[str, tuple[Any, ...]] = {
    "attention_dir": ("causal",),
    "positional_embedding_type": ("standard",),
    "gated_mlp": (False,),
    "num_experts": (None,),
    "n_key_value_heads": (None,),
    "post_embedding_ln": (False,),
    "load_in_4bit": (False,),
    "attn_scores_soft_cap": (-1, 0),
    "output_logits_soft_cap": (-1, 0),
    "default_prepend_bos": (True,),
}
# The `use_` switches that we implement or that only add hooks. Any other must be off.
_SWITCHES = {
    "use_attn_scale",
    "use_local_attn",
    "use_attn_result",
    "use_attn_in",
    "use_split_qkv_input",
    "use_hook_mlp_in",
    "use_hook_tokens",
}

# These are saved beside the weights, but the config determines them.
_BUFFERS = (".attn.mask", ".attn.IGNORE")
# An RMSNorm with this gain, and its square for eps, is exactly the identity: the mean square is
# rounded away beside so large an eps, and powers of two cancel. It stands in for a missing norm.
_IDENTITY_GAIN = 2.0**40

Activation = Literal["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "solu"]


class LensConfig(BaseModel, frozen=True, allow_inf_nan=False):
    """A TransformerLens config, with that library's defaults. A size of -1 is to be derived."""

    n_layers: int = Field(gt=0, le=1024)
    d_model: int = Field(gt=0)
    d_head: int = Field(gt=0)
    n_ctx: int = Field(gt=0)
    d_vocab: int = Field(gt=0)
    d_vocab_out: int = -1
    n_heads: int = Field(default=-1, ge=-1)
    d_mlp: int | None = Field(default=None, ge=0)
    act_fn: Activation | None = None
    attn_only: bool = False
    parallel_attn_mlp: bool = False
    normalization_type: Literal["LN", "LNPre", "RMS", "RMSPre"] | None = "LN"
    final_rms: bool = False
    eps: float = Field(default=1e-5, ge=0)
    use_attn_scale: bool = True
    attn_scale: float = -1.0
    scale_attn_by_inverse_layer_idx: bool = False
    use_local_attn: bool = False
    window_size: int | None = Field(default=None, gt=0)
    attn_types: list[Literal["global", "local"]] | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a pickled config without running code, and refuse features that we lack."""
        record = load_plain(path, limit_mb=1)
        if not isinstance(record, dict):
            raise SteelyardError(f"{path} holds no TransformerLens config.")
        for key, value in record.items():
            is_switch = str(key).startswith("use_") and key not in _SWITCHES
            if value not in _OFF.get(key, (False, None) if is_switch else (value,)):
                raise SteelyardError(
                    f"{path} sets {key} to {quote(value)}, which Steelyard does not implement."
                )
        try:
            config = cls.model_validate(record)
        except ValidationError as error:
            problem = error.errors()[0]
            given = "" if problem["type"] == "missing" else f", not {quote(problem['input'])}"
            raise SteelyardError(f"{path}, {explain(error)}{given}.") from None
        if fault := config._fault():
            raise SteelyardError(f"{path} {fault}.")
        return config

    def _fault(self) -> str | None:
        if self.d_vocab_out not in (-1, self.d_vocab):
            return "has a d_vocab_out unlike its d_vocab, which Steelyard does not implement"
        if self.num_attention_heads == 0:
            return "has no attention heads"
        if self.act_fn is None and not self.attn_only:
            return "has MLPs but no act_fn"
        if self.use_attn_scale and self.attn_scale == 0:
            return "has an attn_scale of 0"
        if self.use_local_attn and (
            self.window_size is None or len(self.attn_types or ()) < self.n_layers
        ):
            return "sets use_local_attn without a window_size and attn_types for every layer"
        return None

    def attention_scale(self, layer: int) -> float:
        """Return the factor on a layer's products of queries and keys."""
        divisor = self.d_head**0.5 if self.attn_scale == -1 else self.attn_scale
        scale = 1 / divisor if self.use_attn_scale else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale

    def window(self, layer: int) -> int | None:
        """Return a layer's sliding window, or None if it attends to all earlier tokens."""
        local = self.use_local_attn and self.attn_types and self.attn_types[layer] == "local"
        return self.window_size if local else None

    # transformers' names, by which a model's shape is known before any weights are read.

    @property
    def num_hidden_layers(self) -> int:
        return self.n_layers

    @property
    def num_attention_heads(self) -> int:
        return self.d_model // self.d_head if self.n_heads == -1 else self.n_heads

    @property
    def hidden_size(self) -> int:
        return self.d_model


def load_decoder(
    config: LensConfig, path: Path, device: torch.device, dtype: torch.dtype
) -> Decoder:
    """Read a state dict, which must hold exactly the weights that the config calls for."""
    weights = _Weights(path, device, dtype)
    final_norm: str | None = config.normalization_type
    if final_norm and config.final_rms:
        final_norm = final_norm.replace("LN", "RMS")
    decoder = Decoder(
        embedding=weights.take("embed.W_E", config.d_vocab, config.d_model),
        position_embedding=weights.take("pos_embed.W_pos", config.n_ctx, config.d_model),
        blocks=[_block(config, weights, layer) for layer in range(config.n_layers)],
        final_norm=_norm(config, weights, "ln_final", final_norm),
        unembedding=weights.linear("unembed.{}_U", config.d_model, config.d_vocab),
        max_length=config.n_ctx,
        parallel=config.parallel_attn_mlp,
        folded=False,
    )
    weights.check_all_taken()
    return decoder


class _Weights:
    """A state dict from which each weight is taken once, after a check of its shape and values."""

    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype) -> None:
        self._path, self._device, self._dtype = path, device, dtype
        self._left = load_pickle(path)
        if not isinstance(self._left, dict):
            raise SteelyardError(f"{path} holds no state dict.")

    def take(self, name: str, *shape: int) -> Tensor:
        found = self._left.pop(name, None)
        if not isinstance(found, Tensor):
            raise SteelyardError(f"{self._path} lacks {name}, which the config calls for.")
        if found.shape != shape:
            raise SteelyardError(
                f"{self._path} has {name} of shape {list(found.shape)}, and the config calls for "
                f"{list(shape)}."
            )
        if found.is_meta or found.layout != torch.strided or not found.is_floating_point():
            raise SteelyardError(f"{self._path}: {name} should be a dense tensor of real numbers.")
        weight = found.detach().to(self._dtype)
        if not weight.isfinite().all():
            raise SteelyardError(f"{self._path}: {name} is not finite in {self._dtype}.")
        return weight.to(self._device)

    def linear(self, name: str, n_in: int, n_out: int) -> Linear:
        """Take a weight and its bias. `name` has a placeholder for the W and the b."""
        weight = self.take(name.format("W"), n_in, n_out)
        return Linear(weight.T, self.take(name.format("b"), n_out))

    def full(self, value: float, *shape: int) -> Tensor:
        return torch.full(shape, value, device=self._device, dtype=self._dtype)

    def check_all_taken(self) -> None:
        if extra := [name for name in self._left if not str(name).endswith(_BUFFERS)]:
            raise SteelyardError(
                f"{self._path} holds {len(extra)} weights that the config has no place for, such "
                f"as {quote(extra[0])}."
            )


def _block(config: LensConfig, weights: _Weights, layer: int) -> Block:
    block, kind = f"blocks.{layer}", config.normalization_type
    n_heads, d_head, d_model = config.num_attention_heads, config.d_head, config.d_model
    q, k, v = (
        Projection(
            weights.take(f"{block}.attn.W_{letter}", n_heads, d_model, d_head).mT.contiguous(),
            weights.take(f"{block}.attn.b_{letter}", n_heads, d_head),
        )
        for letter in "QKV"
    )
    out = weights.take(f"{block}.attn.W_O", n_heads, d_head, d_model)
    return Block(
        attention_norm=_norm(config, weights, f"{block}.ln1", kind),
        q=q,
        k=k,
        v=v,
        attention=Attention(config.attention_scale(layer), window=config.window(layer)),
        out=Linear(out.flatten(0, 1).T, weights.take(f"{block}.attn.b_O", d_model)),
        mlp_norm=_norm(config, weights, f"{block}.ln2", None if config.attn_only else kind),
        mlp=_mlp(config, weights, f"{block}.mlp"),
    )


def _mlp(config: LensConfig, weights: _Weights, name: str) -> MLP:
    d_model = config.d_model
    if config.attn_only:  # the graph has an MLP in every layer, so this one writes zeros
        up, down = Linear(weights.full(0, 1, d_model)), Linear(weights.full(0, d_model, 1))
        return MLP(up, down, torch.relu)
    d_mlp = 4 * d_model if config.d_mlp is None else config.d_mlp
    return MLP(
        weights.linear(name + ".{}_in", d_model, d_mlp),
        weights.linear(name + ".{}_out", d_mlp, d_model),
        _solu if config.act_fn == "solu" else _activation(str(config.act_fn)),
    )


def _activation(name: str) -> Callable[[Tensor], Tensor]:
    return gelu_tanh if name in ("gelu_new", "gelu_pytorch_tanh") else ACT2FN[name]


def _solu(x: Tensor) -> Tensor:
    return x * x.softmax(-1)


def _norm(config: LensConfig, weights: _Weights, name: str, kind: str | None) -> Norm:
    d_model = config.d_model
    if kind is None:  # the gain is given as the offset, since float16 could not hold it
        zeros = weights.full(0, d_model)
        return Norm(zeros, None, _IDENTITY_GAIN**2, centred=False, offset=_IDENTITY_GAIN)
    centred = kind.startswith("LN")
    if kind.endswith("Pre"):  # the gain and the bias were folded into the next weights
        bias = weights.full(0, d_model) if centred else None
        return Norm(weights.full(1, d_model), bias, config.eps, centred)
    bias = weights.take(f"{name}.b", d_model) if centred else None
    return Norm(weights.take(f"{name}.w", d_model), bias, config.eps, centred)
