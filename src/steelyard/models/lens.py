"""A Decoder from weights that carry TransformerLens's names. None of them is rewritten."""

from pathlib import Path

import torch
from torch import Tensor

from steelyard.core.errors import SteelyardError, quote
from steelyard.models.attention import Attention
from steelyard.models.decoder import Block, Decoder
from steelyard.models.families import activation_named
from steelyard.models.layers import MLP, Linear, Norm, Projection
from steelyard.models.lens_config import LensConfig
from steelyard.models.pickles import load_pickle

# Saved beside the weights, but fixed by the config.
_BUFFERS = (".attn.mask", ".attn.IGNORE")

# No norm is an RMSNorm with this gain and its square for eps: the mean square is rounded away
# beside so large an eps, and powers of two cancel exactly.
_IDENTITY_GAIN = 2.0**40


def load_decoder(
    config: LensConfig, path: Path, device: torch.device, dtype: torch.dtype
) -> Decoder:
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
    """A state dict that is held to the config: each weight is taken once, and none is left."""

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
        """`name` has a gap for the W of the weight and the b of the bias."""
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
        _solu if config.act_fn == "solu" else activation_named(str(config.act_fn)),
    )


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
