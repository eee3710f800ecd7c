"""Where each model family keeps the parts of a Decoder. Weights are shared, never copied."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor
from transformers.activations import ACT2FN

from steelyard.core.errors import SteelyardError
from steelyard.models.attention import Attention
from steelyard.models.decoder import Block, Decoder
from steelyard.models.layers import MLP, Linear, Norm, gelu_tanh

Family = Callable[[Any], Decoder]
"""Describes a transformers model with a language-modelling head."""


def gpt2(model: Any) -> Decoder:
    body, config = model.transformer, model.config

    def conv(module: Any) -> Linear:
        return Linear(module.weight.detach().T, module.bias.detach())

    def block(index: int, layer: Any) -> Block:
        fused = layer.attn.c_attn
        q, k, v = map(Linear, fused.weight.detach().T.chunk(3), fused.bias.detach().chunk(3))
        scale = layer.attn.head_dim**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        activation = _activation(config.activation_function)
        return Block(
            attention_norm=_layer_norm(layer.ln_1),
            q=q,
            k=k,
            v=v,
            attention=Attention(scale),
            out=conv(layer.attn.c_proj),
            mlp_norm=_layer_norm(layer.ln_2),
            mlp=MLP(conv(layer.mlp.c_fc), conv(layer.mlp.c_proj), activation),
        )

    return Decoder(
        embedding=body.wte.weight.detach(),
        position_embedding=body.wpe.weight.detach(),
        blocks=[block(index, layer) for index, layer in enumerate(body.h)],
        final_norm=_layer_norm(body.ln_f),
        unembedding=_linear(model.lm_head),
        n_heads=config.n_head,
        max_length=config.n_positions,
    )


def llama(model: Any) -> Decoder:
    """Llama, and Qwen2, which adds only biases and windows."""
    return _rotary_decoder(model, _rms_norm, model.config.hidden_act)


def gemma2(model: Any) -> Decoder:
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


FAMILIES: dict[str, Family] = {"gpt2": gpt2, "llama": llama, "qwen2": llama, "gemma2": gemma2}
"""By the `model_type` of a model's config."""


def family_of(model_type: str | None, name: str) -> Family:
    if model_type not in FAMILIES:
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
            q=_linear(attention.q_proj),
            k=_linear(attention.k_proj),
            v=_linear(attention.v_proj),
            attention=Attention(
                attention.scaling, window=getattr(attention, "sliding_window", None)
            ),
            out=_linear(attention.o_proj),
            mlp_norm=norm(layer.post_attention_layernorm),
            mlp=MLP(
                _linear(mlp.up_proj),
                _linear(mlp.down_proj),
                _activation(activation),
                gate=_linear(mlp.gate_proj),
            ),
        )

    body, config = model.model, model.config
    rope = config.rope_parameters
    return Decoder(
        embedding=body.embed_tokens.weight.detach(),
        rotary=body.rotary_emb,
        blocks=[block(layer) for layer in body.layers],
        final_norm=norm(body.norm),
        unembedding=_linear(model.lm_head),
        n_heads=config.num_attention_heads,
        # Past its original length, LongRoPE's angles depend on the longest prompt in the batch.
        max_length=rope["original_max_position_embeddings"]
        if rope["rope_type"] == "longrope"
        else config.max_position_embeddings,
    )


def _linear(module: Any) -> Linear:
    return Linear(module.weight.detach(), None if module.bias is None else module.bias.detach())


def _layer_norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), module.bias.detach(), module.eps, centred=True)


def _rms_norm(module: Any) -> Norm:
    return Norm(module.weight.detach(), None, module.variance_epsilon, centred=False)


def _activation(name: str) -> Callable[[Tensor], Tensor]:
    return gelu_tanh if name in ("gelu_new", "gelu_pytorch_tanh") else ACT2FN[name]
