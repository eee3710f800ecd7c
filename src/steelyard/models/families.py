"""Making a Decoder from a transformers model of any ordinary family. Weights are shared.

`anatomy` finds each layer's parts by name. Where families with the same parts differ, every form
that we know is put to a `Trial`. What neither can tell is in `ODDITIES`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steelyard.core.errors import first_line
from steelyard.core.plugins import Registry
from steelyard.models.anatomy import (
    Body,
    Layer,
    Unsupported,
    angles_of,
    linear_of,
    part,
    setting,
    steady_length,
)
from steelyard.models.attention import Attention, Rotary
from steelyard.models.copies import home_device, working_copy
from steelyard.models.decoder import Block, Decoder
from steelyard.models.layers import MLP, JointProjection, Norm, OwnMLP, Projection, finished, wide
from steelyard.models.memory import is_out_of_memory
from steelyard.models.trial import Trial, agree

Family = Callable[[Any], Decoder]
"""A function that makes the Decoder of a transformers model with a language-modelling head."""


class Fusion(NamedTuple):
    """How one matrix holds q, k and v: in equal groups, each with its heads in this order."""

    n_groups: int = 1
    order: str = "qkv"

    def split(self, fused: Tensor, n_heads: int) -> list[Tensor]:
        """Take q, k and v from [their heads, ...]. They are views unless the groups forbid it."""
        n_kv = (len(fused) - n_heads) // 2
        sizes = [(n_heads if letter == "q" else n_kv) // self.n_groups for letter in self.order]
        pieces = fused.unflatten(0, (self.n_groups, -1)).split(sizes, dim=1)
        return [pieces[self.order.index(letter)].flatten(0, 1) for letter in "qkv"]


@dataclass(frozen=True)
class Oddities:
    """What a family does that its parts do not show."""

    fusion: Fusion | None = None
    """The layout of a fused projection, if it is neither one group nor one for each key."""
    window: Callable[[Any], int | None] | None = None
    """Gives the window of an attention module that does not use the config's `sliding_window`."""
    logit_scale: Callable[[Any], float] | None = None
    """Gives the factor on the logits, from the config."""


ODDITIES = {
    "codegen": Oddities(fusion=Fusion(4, "qvk")),
    "gpt_neo": Oddities(
        window=lambda a: a.config.window_size if a.attention_type == "local" else None
    ),
    "hyperclovax": Oddities(logit_scale=lambda config: config.logits_scaling),
}


@torch.no_grad()
def llama(model: Any) -> Decoder:
    """Describe Llama, or any other model whose layers are an attention and an MLP as Llama's are.

    Raises:
        Unsupported: with the part that we cannot follow.
    """
    model = working_copy(model)
    reader, embedding = _Reader(model), model.get_input_embeddings()
    body, config = reader.body.module, reader.config
    reader.body.require_known_norms()
    positions = part(body, "positions")
    if positions is not None:  # sinusoids may be a buffer, and OPT's table begins with spare rows
        table = getattr(positions, "weights" if hasattr(positions, "weights") else "weight")
        positions = table.detach()[getattr(positions, "offset", 0) :].to(reader.home)
    scales = [(embedding, "embed_scale"), (body, "embed_scale"), (body, "embedding_multiplier")]
    if reader.oddities.logit_scale:
        logit_scale = reader.oddities.logit_scale(config)
    else:
        logit_scale = getattr(model, "logit_scale", 1) / (setting(config, "logits_scaling") or 1)
    return Decoder(
        embedding=embedding.weight.detach(),
        embedding_scale=next((_number(getattr(*at)) for at in scales if hasattr(*at)), 1.0),
        embedding_norm=reader.norm(part(body, "embedding_norm")),
        position_embedding=positions,
        blocks=reader.blocks(),
        final_norm=reader.body.norm(part(body, "final_norm"), reader.d_model, reader.home),
        unembedding=linear_of(model.get_output_embeddings()),
        logit_scale=logit_scale,
        logit_cap=setting(config, "final_logit_softcapping"),
        max_length=reader.max_length,
        parallel=reader.layers[0].is_parallel,
    )


def _plugged(name: str, value: Any) -> Family:
    if not callable(value):
        raise TypeError("it should be a function from a transformers model to a Decoder")
    return value


FAMILIES: Registry[Family] = Registry("model_family", {}, _plugged)
"""The plug-ins' families, by the `model_type` of a model's config."""


def decoder_of(model: Any) -> Decoder:
    """Describe a model by its plug-in, or else as one of Llama's kind. The result is unchecked."""
    if (kind := model.config.model_type) in FAMILIES:
        return FAMILIES[kind](model)
    try:
        return llama(model)
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        # A part with a familiar name may take other arguments, or have other shapes.
        raise Unsupported(f"its layers ({first_line(error).rstrip('.')})") from error


class _Form(NamedTuple):
    """One way in which a layer might get from its first products to the weighted values."""

    attention: Attention
    fusion: Fusion
    norms: Sequence[Norm | None]
    """Those over all heads of q, k and v."""
    clip: float | None

    def projections(self, plain: Sequence[Projection]) -> list[Projection]:
        return [
            JointProjection(p.weight, p.bias, norm, self.clip) if norm or self.clip else p
            for p, norm in zip(plain, self.norms, strict=True)
        ]

    def finish(self, qkv: Sequence[Tensor]) -> list[Tensor]:
        return [finished(x, norm, self.clip) for x, norm in zip(qkv, self.norms, strict=True)]


class _Reader:
    """Turns one model's layers into blocks."""

    def __init__(self, model: Any) -> None:
        self.model, self.body, self.home = model, Body.of(model), home_device(model)
        self.layers = [Layer.of(self.body, layer) for layer in self.body.layers]
        self.config, self.d_model = (
            self.body.module.config,
            model.get_input_embeddings().embedding_dim,
        )
        self.oddities = ODDITIES.get(self.config.model_type, Oddities())
        self.max_length = steady_length(self.config)
        self._rotaries = cache(self._rotary_forms)  # layers that share angles compute them once

    def blocks(self) -> list[Block]:
        """Read every layer. On the meta device there is no trial, so only their shapes hold."""
        shapes = [self._shape(layer) for layer in self.layers]
        for layer, shape in zip(self.layers, shapes, strict=True):
            if shape != shapes[0]:
                raise Unsupported(f"{self.body.called(layer.module)}, which is unlike the first")
        trial = None if self.home.type == "meta" else Trial(self.model, self.max_length, self.home)
        return [self._block(index, trial) for index in range(len(self.layers))]

    def norm(self, module: Any, width: int | None = None) -> Norm | None:
        return None if module is None else self.body.norm(module, width or self.d_model, self.home)

    def _shape(self, layer: Layer) -> tuple[int, int, bool, bool]:
        """Return the numbers of query and key heads, and the layer's wiring."""
        out, rows = (
            linear_of(layer.out).weight,
            [len(linear_of(m).weight) for m in layer.projections],
        )
        n_heads, kv_rows = out.shape[1] // layer.d_head, (sum(rows) - out.shape[1]) // 2
        n_kv = kv_rows // layer.d_head
        fits = len(rows) == 1 or rows == [out.shape[1], kv_rows, kv_rows]
        if not fits or n_kv < 1 or n_heads % n_kv or len(out) != self.d_model:
            raise Unsupported(f"{self.body.called(layer.attention)}, whose widths do not agree")
        return n_heads, n_kv, layer.is_parallel, layer.norms["attention_post_norm"] is not None

    def _block(self, index: int, trial: Trial | None) -> Block:
        layer, (n_heads, *_) = self.layers[index], self._shape(self.layers[index])
        forms = (f for f in self._forms(index) if trial is None or self._passes(index, f, trial))
        if (form := next(forms, None)) is None:
            raise Unsupported(f"what {self.body.called(layer.attention)} does with q, k and v")
        qkv = [Projection.of(linear_of(module), layer.d_head) for module in layer.projections]
        whole, split = qkv[0], partial(form.fusion.split, n_heads=n_heads)
        if is_fused := len(qkv) == 1:
            biases = [None] * 3 if whole.bias is None else split(whole.bias)
            qkv = list(map(Projection, split(whole.weight), biases))
        q, k, v = form.projections(qkv)
        norms: dict[str, Any] = {role: self.norm(norm) for role, norm in layer.norms.items()}
        block = Block(
            q=q,
            k=k,
            v=v,
            fused_qkv=(lambda x: form.finish(split(whole(x)))) if is_fused else None,
            attention=form.attention,
            out=linear_of(layer.out),
            mlp=self._mlp(index, trial),
            **norms,
        )
        return _scaled(block, getattr(layer.module, "residual_multiplier", 1.0))

    def _passes(self, index: int, form: _Form, trial: Trial) -> bool:
        """Tell whether a form of attention gives what the layer's own did in the trial."""
        (wanted, given), d_head = trial.attention(index), self.layers[index].d_head
        qkv = [x.unflatten(1, (-1, d_head)).transpose(0, 1) for x in given]
        if len(qkv) == 1:
            qkv = form.fusion.split(qkv[0], wanted.shape[1] // d_head)
        attention, (q, k, v) = form.attention, form.finish(qkv)
        if self.oddities.window is None:
            attention = replace(attention, window=trial.window(attention.window))
        z = trial.context().attend(attention, q, k, v, None)
        return agree(z.transpose(0, 1).flatten(1), wanted)

    def _forms(self, index: int) -> Iterator[_Form]:
        """Yield each form that a layer's attention could have, the commonest first."""
        layer, config, odd = self.layers[index], self.config, self.oddities
        module, (n_heads, n_kv, *_) = layer.attention, self._shape(layer)
        norms = [self.norm(part(module, f"{letter}_norm"), layer.d_head) for letter in "qk"]
        # A norm that is the same for each head is part of attention, and any other of a projection.
        alike = [n if n and n.weight.shape == (layer.d_head,) else None for n in norms]
        joint = [None if same else norm for norm, same in zip(norms, alike, strict=True)]
        sinks = module.sinks.detach().to(self.home) if hasattr(module, "sinks") else None
        plain = Attention(layer.d_head**-0.5, q_norm=alike[0], k_norm=alike[1], sinks=sinks)

        kind = config.layer_types[index] if getattr(config, "layer_types", None) else None
        rotaries = [
            r for own in self.body.rotary_modules(module) for r in self._rotaries(own, kind)
        ]
        scale = getattr(module, "scaling", None) or getattr(module, "softmax_scale", plain.scale)
        window = getattr(config, "sliding_window", None) or None
        choices: dict[str, list[Any]] = {
            "scale": [scale, 1.0],
            "slopes": [None, _alibi_slopes(n_heads).to(self.home)],
            "norms_last": [False, any(alike)],
            "cap": [setting(config, "attn_logit_softcapping"), None],
            "rotary": [*rotaries, None],
            "window": [odd.window(module)] if odd.window else [window, None],
        }
        clips = [getattr(module, "clip_qkv", None) or setting(config, "clip_qkv"), None]
        fusions = [odd.fusion or Fusion(), Fusion(n_kv if len(layer.projections) == 1 else 1)]
        for *chosen, clip, fusion in product(
            *map(dict.fromkeys, [*choices.values(), clips, fusions])
        ):
            attention = replace(plain, **dict(zip(choices, chosen, strict=True)))
            yield _Form(attention, fusion, [*joint, None], clip)

    def _rotary_forms(self, module: Any, layer_type: str | None) -> list[Rotary]:
        angles = angles_of(module, layer_type, self.home)
        return [Rotary(angles), Rotary(angles, interleaved=True)]

    def _mlp(self, index: int, trial: Trial | None) -> MLP | OwnMLP:
        """Read the MLP as a plain one if it proves to be that, and else leave it to the model."""
        layer = self.layers[index]
        if mlp := layer.plain_mlp():
            if trial is None:
                return mlp
            wanted, up, *gate = (x.to(mlp.up.weight.device) for x in trial.mlp(index))
            if mlp.gate and not gate:
                *gate, up = up.chunk(2, dim=1)
            if agree(mlp.neurons(up, gate[0] if gate else None), wanted):
                return mlp
        if not layer.mlps:
            raise Unsupported(f"the MLP of {self.body.called(layer.module)}")
        return layer.own_mlp(self.config)


def _scaled(block: Block, scale: float) -> Block:
    """Multiply what a block adds to the residual stream, as Granite does."""
    if scale == 1 or not (block.attention_post_norm and block.mlp_post_norm):
        return replace(block, output_scale=scale)
    attention, mlp = (
        replace(norm, weight=norm.gain.to(wide(norm.weight.dtype)) * scale, offset=0.0)
        for norm in (block.attention_post_norm, block.mlp_post_norm)
    )
    return replace(block, attention_post_norm=attention, mlp_post_norm=mlp)


def _alibi_slopes(n_heads: int) -> Tensor:
    """Return the slopes of Press et al. (2022). Heads past a power of two fall in between."""
    n_even = 2 ** (n_heads.bit_length() - 1)
    steps = [*range(1, n_even + 1), *(i + 0.5 for i in range(n_heads - n_even))]
    return torch.tensor([2 ** (-8 * step / n_even) for step in steps], dtype=torch.float32)


def _number(value: float | Tensor) -> float:
    return 1.0 if isinstance(value, Tensor) and value.is_meta else float(value)
