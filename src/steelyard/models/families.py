"""Making a Decoder from a transformers model of any ordinary family. Weights are shared.

`anatomy` finds each layer's parts by name. Where families with the same parts differ, every form
that we know is put to a `Trial`. What neither can tell is in `ODDITIES`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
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
from steelyard.models.layers import (
    MLP,
    JointProjection,
    Norm,
    OwnMLP,
    Projection,
    finished,
    soft_cap,
    wide,
)
from steelyard.models.memory import is_out_of_memory
from steelyard.models.trial import Trial, closest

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


ODDITIES = {
    "codegen": Oddities(fusion=Fusion(4, "qvk")),
    "gpt_neo": Oddities(
        window=lambda a: a.config.window_size if a.attention_type == "local" else None
    ),
}


@torch.no_grad()
def llama(model: Any) -> Decoder:
    """Describe Llama, or any other model whose layers are an attention and an MLP as Llama's are.

    Raises:
        Unsupported: with the part that we cannot follow.
    """
    return _Reader(working_copy(model)).decoder()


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
    """Turns one model into a Decoder. On the meta device there is no trial, so only shapes hold."""

    def __init__(self, model: Any) -> None:
        self.model, self.body, self.home = model, Body.of(model), home_device(model)
        self.layers, self.config = self.body.alike_layers(), self.body.module.config
        self.oddities = ODDITIES.get(self.config.model_type, Oddities())
        self.max_length = steady_length(self.config)
        self.trial = None if self.home.type == "meta" else Trial(model, self.max_length, self.home)
        self._angles: dict[object, Any] = {}  # layers that share angles compute them once

    def decoder(self) -> Decoder:
        body, embedding = self.body.module, self.model.get_input_embeddings()
        if (positions := part(body, "positions")) is not None:
            # Sinusoids may be a buffer, and OPT's table begins with spare rows.
            table = positions.weights if hasattr(positions, "weights") else positions.weight
            positions = table.detach()[getattr(positions, "offset", 0) :].to(self.home)
        places = [(embedding, "embed_scale"), (body, "embed_scale"), (body, "embedding_multiplier")]
        scale = next((getattr(*place) for place in places if hasattr(*place)), 1.0)
        blocks = [self._block(index, layer) for index, layer in enumerate(self.layers)]
        logit_scale, logit_cap = self._logit_form()
        return Decoder(
            embedding=embedding.weight.detach(),
            embedding_scale=float(scale) if self.trial else 1.0,
            embedding_norm=self._norm(part(body, "embedding_norm")),
            position_embedding=positions,
            blocks=blocks,
            final_norm=self.body.norm(part(body, "final_norm"), self.body.d_model, self.home),
            unembedding=linear_of(self.model.get_output_embeddings()),
            logit_scale=logit_scale,
            logit_cap=logit_cap,
            max_length=self.max_length,
            parallel=self.layers[0].is_parallel,
        )

    def _norm(self, module: Any, width: int | None = None) -> Norm | None:
        width = width or self.body.d_model
        return None if module is None else self.body.norm(module, width, self.home)

    def _logit_form(self) -> tuple[float, float | None]:
        """Find the factor on the logits and their soft cap. Granite divides by its setting."""
        if self.trial is None:
            return 1.0, None
        scale = setting(self.config, "logit_scale") or setting(self.config, "logits_scaling") or 1.0
        forms = product(
            [scale, 1 / scale, 1.0], [setting(self.config, "final_logit_softcapping"), None]
        )
        wanted, given = self.trial.logits()
        if form := closest(forms, lambda form: soft_cap(given * form[0], form[1]), wanted):
            return form
        raise Unsupported("what it does to its logits")

    def _block(self, index: int, layer: Layer) -> Block:
        form = self._attention_form(index, layer)
        qkv = [Projection.of(linear_of(module), layer.d_head) for module in layer.projections]
        whole, split = qkv[0], partial(form.fusion.split, n_heads=layer.n_heads)
        if is_fused := len(qkv) == 1:
            biases = [None] * 3 if whole.bias is None else split(whole.bias)
            qkv = list(map(Projection, split(whole.weight), biases))
        q, k, v = form.projections(qkv)
        norms: dict[str, Any] = {role: self._norm(norm) for role, norm in layer.norms.items()}
        block = Block(
            q=q,
            k=k,
            v=v,
            fused_qkv=(lambda x: form.finish(split(whole(x)))) if is_fused else None,
            attention=form.attention,
            out=linear_of(layer.out),
            mlp=self._mlp(index, layer),
            **norms,
        )
        return _scaled(block, getattr(layer.module, "residual_multiplier", 1.0))

    def _attention_form(self, index: int, layer: Layer) -> _Form:
        """Find the form of attention that gives what the layer's own did in the trial."""
        if (trial := self.trial) is None:
            return next(self._forms(index, layer))[0]
        wanted, given = trial.attention(index)
        heads = [x.unflatten(1, (-1, layer.d_head)).transpose(0, 1) for x in given]

        def attend(form: _Form) -> Tensor:
            attention = form.attention
            if self.oddities.window is None:
                attention = replace(attention, window=trial.window(attention.window))
            qkv = form.fusion.split(heads[0], layer.n_heads) if len(heads) == 1 else heads
            q, k, v = form.finish(qkv)
            return trial.context().attend(attention, q, k, v, None).transpose(0, 1).flatten(1)

        for rivals in self._forms(index, layer):
            if form := closest(rivals, attend, wanted):
                return form
        raise Unsupported(f"what {self.body.called(layer.attention)} does with q, k and v")

    def _forms(self, index: int, layer: Layer) -> Iterator[list[_Form]]:
        """Yield the forms that a layer's attention could have, the commonest first.

        Those that differ only in a cap or in their angles come together, since they can be close.
        """
        module, config, odd = layer.attention, self.config, self.oddities
        norms = [self._norm(part(module, f"{letter}_norm"), layer.d_head) for letter in "qk"]
        # A norm that is the same for each head is part of attention, and any other of a projection.
        alike = [n if n and n.weight.shape == (layer.d_head,) else None for n in norms]
        joint = [None if same else norm for norm, same in zip(norms, alike, strict=True)]
        sinks = module.sinks.detach().to(self.home) if hasattr(module, "sinks") else None
        plain = Attention(layer.d_head**-0.5, q_norm=alike[0], k_norm=alike[1], sinks=sinks)

        own_scale = getattr(module, "scaling", None) or getattr(module, "softmax_scale", None)
        own_window = getattr(config, "sliding_window", None) or None
        close = _choices([setting(config, "attn_logit_softcapping"), None], self._rotaries(index))
        for scale, slopes, norms_last, window, clip, fusion in _choices(
            [own_scale or plain.scale, 1.0],
            [None, _alibi_slopes(layer.n_heads, self.home)],
            [False, any(alike)],
            [odd.window(module)] if odd.window else [own_window, None],
            [getattr(module, "clip_qkv", None) or setting(config, "clip_qkv"), None],
            [
                odd.fusion or Fusion(),
                Fusion(layer.n_kv_heads if len(layer.projections) == 1 else 1),
            ],
        ):
            rest = replace(plain, scale=scale, slopes=slopes, norms_last=norms_last, window=window)
            yield [
                _Form(replace(rest, cap=cap, rotary=rotary), fusion, [*joint, None], clip)
                for cap, rotary in close
            ]

    def _rotaries(self, index: int) -> list[Rotary | None]:
        """List the rotary embeddings that a layer could have. Gemma 3's depend on its type."""
        kinds, found = getattr(self.config, "layer_types", None), list[Rotary | None]([None])
        for module in self.body.rotary_modules(self.layers[index].attention):
            key = module, kinds[index] if kinds else None
            angles = self._angles.setdefault(key, angles_of(*key, self.home))
            found += [Rotary(angles), Rotary(angles, interleaved=True)]
        return found

    def _mlp(self, index: int, layer: Layer) -> MLP | OwnMLP:
        """Read the MLP as a plain one if it proves to be that, and else leave it to the model."""
        if mlp := layer.plain_mlp():
            if self.trial is None:
                return mlp
            wanted, up, *gate = (x.to(mlp.up.weight.device) for x in self.trial.mlp(index))
            if mlp.gate and not gate:
                *gate, up = up.chunk(2, dim=1)
            if closest([mlp], lambda mlp: mlp.neurons(up, *gate), wanted):
                return mlp
        if not layer.mlps:
            raise Unsupported(f"the MLP of {self.body.called(layer.module)}")
        return layer.own_mlp(self.config)


def _choices(*options: Sequence[Any]) -> list[tuple[Any, ...]]:
    """List each distinct way to choose one of each kind of option."""
    return list(product(*map(dict.fromkeys, options)))


def _scaled(block: Block, scale: float) -> Block:
    """Multiply what a block adds to the residual stream, as Granite does."""
    if scale == 1 or not (block.attention_post_norm and block.mlp_post_norm):
        return replace(block, output_scale=scale)
    attention, mlp = (
        replace(norm, weight=norm.gain.to(wide(norm.weight.dtype)) * scale, offset=0.0)
        for norm in (block.attention_post_norm, block.mlp_post_norm)
    )
    return replace(block, attention_post_norm=attention, mlp_post_norm=mlp)


def _alibi_slopes(n_heads: int, device: torch.device) -> Tensor:
    """Return the slopes of Press et al. (2022). Heads past a power of two fall in between."""
    n_even = 2 ** (n_heads.bit_length() - 1)
    steps = [*range(1, n_even + 1), *(i + 0.5 for i in range(n_heads - n_even))]
    slopes = [2 ** (-8 * step / n_even) for step in steps]
    return torch.tensor(slopes, dtype=torch.float32, device=device)
