"""A tiny random model of any causal family in transformers, with every feature made to matter."""

import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

NAMES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY, POSITIONS, LAYERS, WIDTH = 50, 64, 4, 32
_MOST_PARAMETERS = 5_000_000

_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers num_decoder_layers"
# Each value, and the names that configs have for the settings that take it.
_TINY = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    (POSITIONS, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions"),
    (POSITIONS, "context_length model_max_length original_max_position_embeddings"),
    (LAYERS, f"{_DEPTHS} encoder_layers num_encoder_layers num_blocks"),
    (WIDTH, "hidden_size n_embd d_model emb_dim embedding_dim word_embed_proj_dim lru_width"),
    (WIDTH, "embedding_size input_embedding_size output_embedding_size"),
    (40, "intermediate_size ffn_dim ffn_hidden_size n_inner d_inner d_ff dff dim_ff"),
    (40, "decoder_ffn_dim encoder_ffn_dim feed_forward_size intermediate_size_mlp"),
    (40, "dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size"),
    # Attention.
    (4, "num_attention_heads n_head n_heads num_heads attention_heads swa_num_attention_heads"),
    (4, "decoder_attention_heads encoder_attention_heads"),
    (4, "num_decoder_attention_heads num_encoder_attention_heads"),
    (2, "num_key_value_heads num_kv_heads kv_n_heads swa_num_key_value_heads"),
    (8, "head_dim d_head dim_head kv_channels swa_head_dim attention_head_size"),
    (4, "rotary_dim qk_rope_head_dim"),
    (8, "qk_nope_head_dim v_head_dim"),
    (16, "kv_lora_rank q_lora_rank o_lora_rank"),
    (4, "sliding_window sliding_window_size window_size attention_window_size"),
    (1, "max_window_layers"),
    (True, "use_sliding_window is_decoder"),
    (True, "attention_bias mlp_bias attention_out_bias use_qkv_bias lm_head_bias"),
    (16, "index_n_heads indexer_n_heads"),
    (8, "index_head_dim indexer_head_dim"),
    (4, "index_topk"),
    # Experts.
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k top_k_experts"),
    (1, "n_group topk_group num_expert_group first_k_dense_replace num_dense_layers"),
    (12, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size"),
    (12, "shared_expert_intermediate_size shared_experts_intermediate_size"),
    (12, "moe_shared_expert_intermediate_size"),
    # State spaces and linear attention.
    (8, "state_size ssm_state_size mamba_d_state mamba_n_heads mamba_num_heads"),
    (8, "mamba_d_head mamba_head_dim chunk_size mamba_chunk_size"),
    (8, "linear_head_dim linear_key_head_dim linear_value_head_dim"),
    (4, "time_step_rank mamba_dt_rank linear_num_heads linear_num_value_heads"),
    (2, "linear_num_key_heads n_groups"),
    (False, "use_mamba_kernels"),
    # Scales and caps.
    (0.3, "attention_multiplier"),
    (0.7, "residual_multiplier logit_scale"),
    (1.5, "embedding_multiplier logits_scaling"),
    (5, "query_pre_attn_scalar"),
    (True, "scale_embedding scale_attn_by_inverse_layer_idx"),
    # Other parts.
    (8, "hidden_size_per_layer_input laurel_rank hc_lowrank adapter_rank router_hidden_size"),
    (WIDTH, "adapter_in_dim adapter_out_dim adapter_input_size embed_dim hidden_size_global"),
    (0, "pad_token_id num_kv_shared_layers"),
    (1, "bos_token_id decoder_start_token_id"),
    (2, "eos_token_id"),
    (None, "forced_eos_token_id suppress_tokens begin_suppress_tokens"),
    (False, "is_encoder_decoder"),
]
_SETTINGS = {name: value for value, names in _TINY for name in names.split()}
# These are made small only in a family that uses them by default.
_IF_SET = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0, "swiglu_limit": 1.5}

_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 = {"global_head_dim": 16}
_ROTARY = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
_AWKWARD = {
    "bailing_hybrid": {"head_dim": 8},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 20, "use_cache": False},
    "cohere_compass_text": _WINDOWED
    | {"rope_parameters": dict.fromkeys(_WINDOWED["layer_types"], _ROTARY)},
    "dbrx": {"attn_config": {"rope_theta": 100.0, "clip_qkv": 2.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note": {"vision_config": {"mlp_bias": False}},
    "dots3_note_text": {"head_dim": 12, "per_layer_config": {}},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hrm_text": {"num_hidden_layers": 1, "L_cycles": 1},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3}
    | {"n_layers_per_attn_res_block": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2, "kv_source_layers": None}
    | {"layer_types": ["sliding_attention", "indexed_attention"] * 2},
    "laguna": _WINDOWED,
    "lfm2": {"full_attn_idxs": [1, 3], "layer_types": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 4, "num_layers": 2, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "mellum": _WINDOWED,
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_budget": 4, "indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds_dim": [8, 24], "axial_pos_shape": [8, 8]}
    | {"attn_layers": ["local"] * 4},
    "roc_bert": {"shape_vocab_size": 10, "pronunciation_vocab_size": 10},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def build(model_type, **changes):
    """The model, in float32 with eager attention. A dictionary changes a part of the config."""
    config = config_of(model_type, **changes)
    with torch.device("meta"):
        count = sum(weight.numel() for weight in _module(config).parameters())
    if count > _MOST_PARAMETERS:
        raise ValueError(f"It still has {count:,} parameters.")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = _module(config_of(model_type, **changes))
        _randomise(module)
    return module.eval()


def config_of(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_merged(_shrunk(kind()), changes))


def _module(config):
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", dtype=torch.float32
    )


def _shrunk(config):
    """The arguments that make a tiny config of the same kind as a default one."""
    fields = [field.name for field in dataclasses.fields(config)]
    defaults = {name: vars(config).get(name) for name in fields}
    settings = _per_layer(defaults)
    for name, value in defaults.items():
        if isinstance(value, transformers.PreTrainedConfig):
            kind = {"model_type": value.model_type} if value.model_type else {}
            settings[name] = kind | _shrunk(value)
        elif name in _SETTINGS:
            settings[name] = _SETTINGS[name]
        elif name in _IF_SET and value:
            settings[name] = _IF_SET[name]
    if "kv_lora_rank" in settings:
        # Latent attention has a key for each head, and its `head_dim` is the rotary part's.
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    if "use_sliding_window" in settings:
        settings.pop("layer_types", None)
    return _merged(settings, _AWKWARD.get(config.model_type, {}))


def _per_layer(defaults):
    """Shorten the lists that have an entry for each layer, keeping each kind of layer."""
    depth = next((defaults[name] for name in _DEPTHS.split() if defaults.get(name)), None)
    lists = {k: v for k, v in defaults.items() if isinstance(v, list) and len(v) == depth}
    lists = {k: v for k, v in lists.items() if v != list(range(depth))}
    layers = list(zip(*lists.values(), strict=True))
    kinds = list(dict.fromkeys(layers))
    return {name: [kind[i] for kind in (kinds * LAYERS)[:LAYERS]] for i, name in enumerate(lists)}


def _merged(settings, changes):
    merged = settings | changes
    for name, value in changes.items():
        if isinstance(value, dict) and isinstance(settings.get(name), dict):
            merged[name] = _merged(settings[name], value)
    return merged


@torch.no_grad()
def _randomise(module):
    for weight in module.parameters():
        # A gain stays near its first value, which is 1, or 0 where the norm adds the 1.
        centre = weight if weight.squeeze().dim() <= 1 else 0
        weight.copy_(centre + 0.25 * torch.randn(weight.shape))
    for name, buffer in module.named_buffers():
        if name.endswith(("correction_bias", "expert_bias", "layer_scalar")):
            buffer += 0.1 * torch.randn(buffer.shape)
