"""Tiny random models of the real architectures, with every optional feature made to matter."""

import random

import torch
import transformers

from steelyard.tasks import Pair

VOCABULARY = 50
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ROTARY = _SIZES | {"intermediate_size": 40, "num_key_value_heads": 2}

CONFIGS = {
    "gpt2": _SIZES | {"scale_attn_by_inverse_layer_idx": True},
    "llama": _ROTARY
    | {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 100.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        },
    },
    "qwen2": _ROTARY
    | {
        "num_key_value_heads": 1,
        "use_sliding_window": True,
        "sliding_window": 3,
        "max_window_layers": 1,
        "tie_word_embeddings": True,
    },
    "gemma2": _ROTARY
    | {
        "head_dim": 8,
        "query_pre_attn_scalar": 5,
        "sliding_window": 4,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 4.0,
        "attention_bias": True,
    },
    "gpt_neox": _SIZES
    | {
        "intermediate_size": 40,
        "hidden_size": 32,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 100.0,
            "partial_rotary_factor": 0.5,
        },
    },
    "mistral": _ROTARY | {"head_dim": 4, "sliding_window": 3},
    "qwen3": _ROTARY | {"head_dim": 8},
    "olmo2": _ROTARY,
    "granite": _ROTARY
    | {
        "attention_bias": True,
        "attention_multiplier": 0.3,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
    },
    "gpt_oss": _ROTARY
    | {
        "head_dim": 8,
        "intermediate_size": 16,
        "sliding_window": 3,
        "num_local_experts": 2,  # all are used, since rounding could change a choice among them
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    },
}


def build(family, **changes):
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | changes)
    module = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    generator = torch.Generator().manual_seed(0)
    for name, parameter in module.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight") and family != "gemma2"
        parameter.data = 0.25 * torch.randn(parameter.shape, generator=generator) + is_gain
    return module.eval()


def pairs(n=12, seed=0):
    """Pairs that differ early, late or not at all, with shared prefixes and a repeat."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(3, VOCABULARY) for _ in range(count)]

    stem = [1, *tokens(5)]
    prompts = [([4], [5]), (stem, stem), ([*stem, 7], [*stem, 8]), ([3, *stem], [9, *stem])]
    while len(prompts) < n - 1:
        prefix, own, ending = (
            stem[: rng.randint(1, 6)],
            rng.randint(1, 3),
            tokens(rng.randint(0, 4)),
        )
        prompts.append((prefix + tokens(own) + ending, prefix + tokens(own) + ending))
    made = [Pair(*both, *rng.sample(range(VOCABULARY), 2)) for both in prompts]
    return [*made, made[-1]]


@torch.no_grad()
def task(model, n=12):
    """The same prompts, with the answers that the counterfactual moves furthest apart."""

    def answered(pair):
        clean, other = (
            model.module(torch.tensor([p])).logits[0, -1] for p in (pair.clean, pair.counterfactual)
        )
        order = (clean - other).argsort(descending=True)
        return Pair(pair.clean, pair.counterfactual, order[0], order[-1])

    return [answered(pair) for pair in pairs(n)]
