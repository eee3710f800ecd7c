"""Finding the parts of a transformers model, under the names that its families give them.

Nothing here reads a weight's value, so it works on the meta device, before any download.
"""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steelyard.models.layers import MLP, Linear, Norm, OwnMLP, gelu_tanh

# The names of each part, in the order in which they are tried.
NAMES = {
    "positions": "wpe embed_positions",
    "embedding_norm": "word_embeddings_layernorm",
    "final_norm": "norm ln_f norm_f final_layer_norm final_layernorm layer_norm embedding_norm",
    # In a layer.
    "attention": "self_attn self_attention attn attention",
    "attention_norm": "input_layernorm ln_1 norm_1 ln_attn attention_layernorm operator_norm "
    "self_attn_layer_norm",
    "mlp_norm": "pre_feedforward_layernorm pre_mlp_layernorm pre_ff_layernorm ln_2 norm_2 ln_mlp "
    "feedforward_layernorm ffn_norm final_layer_norm",
    "attention_post_norm": "post_self_attn_layernorm post_norm1",
    "mlp_post_norm": "post_feedforward_layernorm post_mlp_layernorm post_norm2",
    "mlp": "mlp feed_forward ffn block_sparse_moe shared_mlp",
    "unused": "encoder_attn encoder_attn_layer_norm crossattention ln_cross_attn",
    # In its attention.
    "q": "q_proj",
    "k": "k_proj",
    "v": "v_proj",
    "qkv": "qkv_proj query_key_value c_attn Wqkv",
    "out": "o_proj out_proj dense c_proj",
    "q_norm": "q_norm q_layernorm query_layernorm qk_norm",
    "k_norm": "k_norm k_layernorm key_layernorm qk_norm",
    # In its MLP.
    "up": "up_proj gate_up_proj c_fc fc_in fc1 dense_h_to_4h",
    "gate": "gate_proj",
    "down": "down_proj c_proj fc_out fc2 dense_4h_to_h",
    "activation": "act_fn act activation_fn gelu_impl",
}
_UNBOUNDED = 2**20
_TANH_GELUS = ("NewGELUActivation", "GELUTanh", "BloomGelu")


class Unsupported(Exception):
    """The model has something that our decoder cannot follow. The message names it."""


def part(owner: Any, role: str) -> Any:
    """Return the part of a module that has this role, or None."""
    return next(iter(parts(owner, role)), None)


def parts(owner: Any, role: str) -> list[Any]:
    found = (getattr(owner, name, None) for name in NAMES[role].split())
    return [module for module in found if module is not None and type(module) is not nn.Identity]


def setting(config: Any, name: str) -> Any:
    """Read a setting that the config's class declares. A model ignores any other in its file."""
    return getattr(config, name) if hasattr(type(config), name) else None


def steady_length(config: Any) -> int:
    """Find the longest text whose positions are all treated alike, whatever its length."""
    names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
    limits = [getattr(config, name, None) for name in names]
    limits += [setting(config, "attention_chunk_size")]
    if setting(config, "attn_temperature_tuning"):  # Llama 4 scales later queries
        limits += [config.floor_scale - 1]
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in (ropes, *(each for each in ropes.values() if isinstance(each, dict))):
        # Past the original length, the angles or a scale depend on the length of the text.
        if rope.get("rope_type") == "longrope" or {"llama_4_scaling_beta", "long_mscale"} & {*rope}:
            limits += [rope.get("original_max_position_embeddings")]
    return min((limit for limit in limits if limit and limit > 0), default=_UNBOUNDED)


@dataclass(frozen=True)
class Body:
    """The module that holds a model's token embedding and its layers."""

    module: Any
    layers: nn.ModuleList
    d_model: int
    names: dict[nn.Module, str]
    """The path of every module of the whole model."""

    @classmethod
    def of(cls, model: Any) -> Self:
        embedding, names = model.get_input_embeddings(), {m: n for n, m in model.named_modules()}
        owners = [module for module in names if embedding in module.children()]
        stacks = [(o, c) for o in owners for c in o.children() if isinstance(c, nn.ModuleList)]
        if not isinstance(embedding, nn.Embedding) or not stacks:
            raise Unsupported("its layers, which are not one stack beside its token embedding")
        module, layers = max(stacks, key=lambda stack: _size(stack[1]))
        return cls(module, layers, embedding.embedding_dim, names)

    def alike_layers(self) -> list["Layer"]:
        """Find the parts of every layer, or refuse a body that makes no graph."""
        layers = [Layer.of(self, layer) for layer in self.layers]
        for layer in layers:
            if layer.wiring != layers[0].wiring:
                raise Unsupported(f"{self.called(layer.module)}, which is unlike the first")
        known = [part(self.module, role) for role in ("embedding_norm", "final_norm")]
        for child in self.module.children():
            if "Norm" in type(child).__name__ and child not in known:
                raise Unsupported(self.called(child))
        if known[1] is None:
            raise Unsupported("its last layer, which no norm follows")
        return layers

    def called(self, module: nn.Module) -> str:
        """Name a module for a message."""
        return f"{self.names[module]} ({type(module).__name__})"

    def is_built_in(self, layer: nn.Module, weight: str) -> bool:
        """Tell a layer's own weights from those that a user has put on it, such as a probe's."""
        inside = self.names[layer].removeprefix(self.names[self.module]).lstrip(".")
        return f"{inside}.{weight}" in self._built_in

    @cached_property
    def _built_in(self) -> set[str]:
        with torch.device("meta"):
            fresh = type(self.module)(copy.deepcopy(self.module.config))
        return {name for name, _ in fresh.named_parameters(remove_duplicate=False)}

    def rotary_modules(self, attention: nn.Module) -> list[nn.Module]:
        """List the rotary embeddings that a layer's attention might be given."""
        shared = [m for c in self.module.children() if c is not self.layers for m in c.modules()]
        return [m for m in (*attention.children(), *shared) if "Rotary" in type(m).__name__]

    def norm(self, module: Any, width: int, home: torch.device) -> Norm:
        """Read a norm. Whether it centres, and adds one to its weight, is found by running it."""
        if each := getattr(module, "norms", None):  # one for each head
            norms = [self.norm(own, width, home) for own in each]
            return replace(norms[0], weight=torch.stack([norm.weight for norm in norms]))
        weight, bias = (getattr(module, name, None) for name in ("weight", "bias"))
        eps = getattr(module, "eps", None) or getattr(module, "variance_epsilon", None) or 1e-5
        shape = (width,) if weight is None else weight.shape
        ramp = torch.linspace(0.5, 1.5, shape[-1], device="cpu", dtype=torch.float32).expand(shape)
        x = (ramp.square() * 3 * eps**0.5)[None]  # small, so that eps matters
        values = {"weight": ramp, "bias": ramp.flip(-1)}
        trial = copy.copy(module)
        trial._parameters = {
            name: None if own is None else values.get(name)
            for name, own in module._parameters.items()
        }
        gain, shift = (
            torch.ones_like(ramp) if weight is None else ramp,
            trial._parameters.get("bias"),
        )
        is_simple = not module._modules and module._parameters.keys() <= values.keys()
        wanted = type(module).forward(trial, x) if is_simple else None
        for centred, offset in ((False, 0.0), (True, 0.0), (False, 1.0), (True, 1.0)):
            ours = Norm(gain, shift, eps, centred, offset)(x)
            if wanted is not None and torch.allclose(ours, wanted, atol=1e-4):
                weight = gain if weight is None else weight.detach()
                bias = None if shift is None else module.bias.detach().to(home)
                return Norm(weight.to(home), bias, eps, centred, offset)
        raise Unsupported(f"{self.called(module)}, which is neither a LayerNorm nor an RMSNorm")


@dataclass(frozen=True)
class Layer:
    """The modules of one layer. One that it lacks is None."""

    module: Any
    attention: Any
    projections: list[Any]
    """Those of q, k and v, or a single one for all three."""
    out: Any
    mlps: list[Any]
    """Empty if the MLP's matrices lie on the layer itself, as OPT's do."""
    norms: dict[str, Any]
    """By their names in a `Block`."""

    @classmethod
    def of(cls, body: Body, layer: Any) -> Self:
        """Find a layer's parts, and refuse it if any of its weights has no place among them."""
        attention = part(layer, "attention")
        attention = part(attention, "attention") or attention  # GPT-Neo wraps its own
        projections = parts(attention, "qkv") or [part(attention, letter) for letter in "qkv"]
        found = cls(
            layer,
            attention,
            projections,
            part(attention, "out"),
            parts(layer, "mlp"),
            _norms(layer),
        )
        known = [*projections, found.out, *found.norms.values(), *parts(layer, "unused")]
        known += [*parts(attention, "q_norm"), *parts(attention, "k_norm")]
        known += found.mlps or found.mlp_matrices
        placed = {id(w) for m in known if isinstance(m, nn.Module) for w in m.parameters()}
        placed.add(id(getattr(attention, "sinks", None)))
        weights = ((name, w) for name, w in layer.named_parameters() if id(w) not in placed)
        if left := {name: w.numel() for name, w in weights if body.is_built_in(layer, name)}:
            steps = max(left, key=left.__getitem__).split(".")
            is_inside = layer._modules.get(steps[0]) is attention and found.out is not None
            path = ".".join(steps[: 1 + is_inside])
            module = dict(layer.named_modules()).get(path)
            raise Unsupported(body.called(module) if module else f"{body.names[layer]}.{path}")
        if not all(map(_is_linear, (*projections, found.out))):
            raise Unsupported(f"{body.called(layer)}, which has no plain attention")
        if not (found.mlps or found.mlp_matrices):
            raise Unsupported(f"{body.called(layer)}, which has no MLP")
        rows = [len(linear_of(module).weight) / found.d_head for module in projections]
        if found.n_kv_heads < 1 or rows[1:] not in ([], [found.n_kv_heads] * 2):
            raise Unsupported(f"{body.called(attention)}, whose q, k and v differ in width")
        return found

    @property
    def d_head(self) -> int:
        return getattr(self.attention, "head_dim", None) or self.attention.head_size

    @property
    def n_heads(self) -> int:
        return linear_of(self.out).weight.shape[1] // self.d_head

    @property
    def n_kv_heads(self) -> int:
        n_rows = sum(len(linear_of(module).weight) for module in self.projections)
        return (n_rows // self.d_head - self.n_heads) // 2

    @property
    def wiring(self) -> tuple[object, ...]:
        """What the engines take to be the same in every layer."""
        has_post_norm = self.norms["attention_post_norm"] is not None
        return self.n_heads, self.n_kv_heads, self.d_head, self.is_parallel, has_post_norm

    @property
    def is_parallel(self) -> bool:
        """Whether the MLP reads the layer's input, beside the attention."""
        shares_norm = self.norms["attention_norm"] is self.norms["mlp_norm"] is not None
        is_told = getattr(self.module, "use_parallel_residual", False)
        return shares_norm or is_told or hasattr(self.module, "ln_mlp")

    @property
    def mlp_matrices(self) -> list[Any]:
        """The modules of a plain MLP: down, up and any gate. Empty for any other kind."""
        owner, *more = self.mlps or [self.module]
        down, up, gate = (part(owner, role) for role in ("down", "up", "gate"))
        matrices = [down, up] if gate is None else [down, up, gate]
        is_plain = not more and part(owner, "activation") and all(map(_is_linear, matrices))
        return matrices if is_plain else []

    def plain_mlp(self) -> MLP | None:
        """Read the MLP as our own, which is faster and can follow a method's backward rules."""
        if not self.mlp_matrices:
            return None
        down, up, *gate = map(linear_of, self.mlp_matrices)
        if len(up.weight) == 2 * down.weight.shape[1]:  # the gate's rows come first
            biases = [None, None] if up.bias is None else up.bias.chunk(2)
            *gate, up = map(Linear, up.weight.chunk(2), biases)
        activation = part((self.mlps or [self.module])[0], "activation")
        is_gelu = type(activation).__name__ in _TANH_GELUS
        return MLP(up, down, gelu_tanh if is_gelu else activation, *gate)

    def own_mlp(self, config: Any) -> OwnMLP:
        """Leave the MLP to the model's own modules."""
        n_chosen = getattr(config, "num_experts_per_tok", None) or 1
        # Experts' weights are stacked as [experts, ., .], and a token meets only the chosen ones.
        n_met = sum(
            weight.numel() // len(weight) * n_chosen if weight.dim() == 3 else weight.numel()
            for module in self.mlps
            for weight in module.parameters()
        )
        d_model = len(linear_of(self.out).weight)
        return OwnMLP(self.mlps, n_met // (2 * d_model) + n_chosen * d_model)


def _norms(layer: Any) -> dict[str, Any]:
    roles = ("attention_norm", "attention_post_norm", "mlp_norm", "mlp_post_norm")
    norms = {role: part(layer, role) for role in roles}
    # Llama's norm before the MLP has the name of Gemma 2's and OLMo 2's after the attention.
    if (either := getattr(layer, "post_attention_layernorm", None)) is not None:
        is_llamas = norms["attention_norm"] is not None and norms["mlp_norm"] is None
        norms["mlp_norm" if is_llamas else "attention_post_norm"] = either
    if norms["mlp_norm"] is None:
        norms["mlp_norm"] = norms["attention_norm"]
    return norms


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _is_linear(module: Any) -> bool:
    # A pruned weight is a plain tensor, and a quantised one is of a class of its own.
    return isinstance(module, nn.Linear | Conv1D) and type(module.weight) in (nn.Parameter, Tensor)


def linear_of(module: Any) -> Linear:
    """View a linear module. GPT-2's store their matrices transposed."""
    weight, bias = module.weight.detach(), None if module.bias is None else module.bias.detach()
    return Linear(weight.T if isinstance(module, Conv1D) else weight, bias)


def angles_of(
    module: Any, layer_type: str | None, home: torch.device
) -> Callable[[Tensor, torch.dtype], tuple[Tensor, Tensor]]:
    """Make `Rotary.angles` of a rotary module, in whichever form it gives them."""
    is_typed = "layer_type" in inspect.signature(module.forward).parameters

    def given(positions: Tensor, dtype: torch.dtype) -> list[Tensor]:
        # The module takes only the dtype and the device from its first argument.
        like = positions.new_empty(0, dtype=dtype)
        both = module(like, positions[None], *[layer_type] * is_typed)
        both = (both.real, both.imag) if isinstance(both, Tensor) else both
        return [half[0].to(dtype) for half in both]

    @cache
    def form() -> tuple[bool, slice]:
        """Tell whether the sines come first, and which columns hold each angle once."""
        first, second = (x.cpu() for x in given(torch.arange(2, device=home), torch.float32))
        is_swapped = not first[0].any()
        sines, half = (first if is_swapped else second)[1], len(first[1]) // 2
        if torch.equal(sines[:half], sines[half:]):
            return is_swapped, slice(half)
        return is_swapped, slice(None, None, 2 if torch.equal(sines[::2], sines[1::2]) else 1)

    def angles(positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        is_swapped, columns = form()
        first, second = (half[:, columns] for half in given(positions, dtype))
        return (second, first) if is_swapped else (first, second)

    return angles
