"""Making a Decoder from a transformers model of each family. Weights are shared, never copied."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers.activations import ACT2FN

from steelyard.core.errors import SteelyardError
from steelyard.core.plugins import Registry
from steelyard.models.attention import Attention
from steelyard.models.decoder import Block, Decoder
from steelyard.models.layers import MLP, Linear, Norm, Projection, gelu_tanh

Family = Callable[[Any], Decoder]
"""A function that makes the Decoder of a transformers model with a language-modelling head."""


def gpt2(model: Any) -> Decoder:
    """Describe GPT-2, which has learned positions and stores its matrices transposed."""
    body, config = model.transformer, model.config

    def conv(module: Any) -> Linear:
        return Linear(module.weight.detach().T, module.bias.detach())

    def block(index: int, layer: Any) -> Block:
        fused = Projection.of(conv(layer.attn.c_attn), layer.attn.head_dim)
        q, k, v = fused.thirds(dim=0)
        scale = layer.attn.head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        activation = activation_named(config.activation_function)
        return Block(
            attention_norm=_layer_norm(layer.ln_1),
            q=q,
            k=k,
            v=v,
            attention=Attention(scale),
            out=conv(layer.attn.c_proj),
            mlp_norm=_layer_norm(layer.ln_2),
            mlp=MLP(conv(layer.mlp.c_fc), conv(layer.mlp.c_proj), activation),
            fused_qkv=lambda x: fused(x).chunk(3, dim=0),
        )

    return Decoder(
        embedding=body.wte.weight.detach(),
        position_embedding=body.wpe.weight.detach(),
        blocks=[block(index, layer) for index, layer in enumerate(body.h)],
        final_norm=_layer_norm(body.ln_f),
        unembedding=_linear(model.lm_head),
        max_length=config.n_positions,
    )


def llama(model: Any) -> Decoder:
    """Describe Llama, or Qwen2, which adds only biases and sliding windows."""
    return _rotary_decoder(model, _rms_norm, model.config.hidden_act)


def mistral(model: Any) -> Decoder:
    """Describe Mistral: Llama with one sliding window for every layer."""
    decoder, window = llama(model), model.config.sliding_window
    blocks = [replace(b, attention=replace(b.attention, window=window)) for b in decoder.blocks]
    return replace(decoder, blocks=blocks)


def qwen3(model: Any) -> Decoder:
    """Describe Qwen3: Llama with a norm on each head's queries and keys."""

    def normed(block: Block, attention: Any) -> Block:
        q_norm, k_norm = _rms_norm(attention.q_norm), _rms_norm(attention.k_norm)
        return replace(block, attention=replace(block.attention, q_norm=q_norm, k_norm=k_norm))

    decoder, layers = llama(model), model.model.layers
    blocks = [normed(b, layer.self_attn) for b, layer in zip(decoder.blocks, layers, strict=True)]
    return replace(decoder, blocks=blocks)


def gpt_neox(model: Any) -> Decoder:
    """Describe Pythia's family: a partial rotary embedding, and usually a parallel MLP."""
    body, config = model.gpt_neox, model.config

    def block(layer: Any) -> Block:
        attention, d_head = layer.attention, layer.attention.head_size
        # Each head's query, key and value lie together.
        fused = Projection.of(_linear(attention.query_key_value), 3 * d_head)
        q, k, v = fused.thirds(dim=1)
        up, down = _linear(layer.mlp.dense_h_to_4h), _linear(layer.mlp.dense_4h_to_h)
        return Block(
            attention_norm=_layer_norm(layer.input_layernorm),
            q=q,
            k=k,
            v=v,
            attention=Attention(attention.scaling),
            out=_linear(attention.dense),
            mlp_norm=_layer_norm(layer.post_attention_layernorm),
            mlp=MLP(up, down, activation_named(config.hidden_act)),
            fused_qkv=lambda x: fused(x).chunk(3, dim=2),
        )

    return Decoder(
        embedding=body.embed_in.weight.detach(),
        rotary=body.rotary_emb,
        blocks=[block(layer) for layer in body.layers],
        final_norm=_layer_norm(body.final_layer_norm),
        unembedding=_linear(model.lm_head),
        max_length=_rotary_length(config),
        parallel=config.use_parallel_residual,
    )


def gemma2(model: Any) -> Decoder:
    """Describe Gemma 2: Llama with soft caps, post-norms and a scaled embedding."""

    def norm(module: Any) -> Norm:
        return Norm(module.weight.detach(), None, module.eps, centred=False, offset=1.0)

    config = model.config
    decoder = _rotary_decoder(model, norm, config.hidden_activation)
    blocks = [
        replace(
            block,
            attention=replace(block.attention, cap=config.attn_logit_softcapping),
            attention_post_norm=norm(layer.post_attention_layernorm),
            mlp_norm=norm(layer.pre_feedforward_layernorm),
            mlp_post_norm=norm(layer.post_feedforward_layernorm),
        )
        for block, layer in zip(decoder.blocks, model.model.layers, strict=True)
    ]
    return replace(
        decoder,
        blocks=blocks,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )


def _plugged(name: str, value: Any) -> Family:
    if not callable(value):
        raise TypeError("it should be a function from a transformers model to a Decoder")
    return value


_BUILT_IN: dict[str, Family] = {
    "gpt2": gpt2,
    "llama": llama,
    "qwen2": llama,
    "gemma2": gemma2,
    "gpt_neox": gpt_neox,
    "mistral": mistral,
    "qwen3": qwen3,
}
FAMILIES = Registry("model_family", _BUILT_IN, _plugged)
"""The built-in and plug-in families, by the `model_type` of a model's config."""


def family_of(model_type: str | None, name: str) -> Family:
    """Look up a family, or refuse the model called `name` and list those that are supported."""
    if model_type is None or model_type not in FAMILIES:
        raise SteelyardError(
            f"{name} has the unsupported architecture {model_type!r}. "
            f"Steelyard runs {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def _rotary_decoder(model: Any, norm: Callable[[Any], Norm], activation: str) -> Decoder:
    def block(layer: Any) -> Block:
        attention, mlp = layer.self_attn, layer.mlp
        return Block(
            attention_norm=norm(layer.input_layernorm),
            q=Projection.of(_linear(attention.q_proj), attention.head_dim),
            k=Projection.of(_linear(attention.k_proj), attention.head_dim),
            v=Projection.of(_linear(attention.v_proj), attention.head_dim),
            attention=Attention(
                attention.scaling, window=getattr(attention, "sliding_window", None)
            ),
            out=_linear(attention.o_proj),
            mlp_norm=norm(layer.post_attention_layernorm),
            mlp=MLP(
                _linear(mlp.up_proj),
                _linear(mlp.down_proj),
                activation_named(activation),
                gate=_linear(mlp.gate_proj),
            ),
        )

    body = model.model
    return Decoder(
        embedding=body.embed_tokens.weight.detach(),
        rotary=body.rotary_emb,
        blocks=[block(layer) for layer in body.layers],
        final_norm=norm(body.norm),
        unembedding=_linear(model.lm_head),
        max_length=_rotary_length(model.config),
    )


def _rotary_length(config: Any) -> int:
    # Past its original length, LongRoPE's angles depend on the longest prompt in the batch.
    if config.rope_parameters["rope_type"] == "longrope":
        return config.rope_parameters["original_max_position_embeddings"]
    return config.max_position_embeddings


def _linear(module: Any) -> Linear:
    return Linear(module.weight.detach(), None if module.bias is None else module.bias.detach())


def _layer_norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), module.bias.detach(), module.eps, centred=True)


def _rms_norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), None, module.variance_epsilon, centred=False)


def activation_named(name: str) -> Callable[[Tensor], Tensor]:
    """Return the activation function that a transformers config names."""
    return gelu_tanh if name in ("gelu_new", "gelu_pytorch_tanh") else ACT2FN[name]
