"""Every family that has a graph, and the known variants of their configs, against plain hooks."""

import re
from pathlib import Path

import pytest
import transformers

from tests.support import census, families

# What `scripts/list-families` gives for the version of transformers that docs/models.md names.
WORKING = """
apertus apertus1p5_text arcee aria_text biogpt blenderbot bloom codegen cohere cohere2 cohere2_moe
cohere_compass_text cwm dots1 emu3 ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon flex_olmo
flint fuyu gemma gemma2 gemma3 gemma3_text glm glm4 glm4_moe got_ocr2 gpt-sw3 gpt2 gpt_bigcode
gpt_neo gpt_neox gpt_oss gptj granite granite_swa granitemoe granitemoe_swa granitemoeshared helium
hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax internlm3 iquestcoder jais2 kolibri1 llama llama4
llama4_text mellum minimax_m2 minimax_m3_vl_text ministral ministral3 mistral mixtral
moss_transcribe_diarize mpt nemotron olmo olmo2 olmo3 olmoe opt param2moe pegasus persimmon phi phi3
phi4_multimodal phimoe qwen2 qwen2_moe qwen3 qwen3_moe sarvam_moe seed_oss smollm3 solar_open
stablelm starcoder2 vaultgemma xglm
""".split()  # noqa: SIM905
PROMISED = """
gemma3 gemma3_text gpt_neo gpt_oss gptj granite mixtral olmo2 olmo3 phi phi3 qwen3_moe smollm3
""".split()  # noqa: SIM905

_LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.5, 2.0],
    "long_factor": [3.0, 4.0, 5.0],
}
VARIANTS = {
    "falcon-40b": ("falcon", {"new_decoder_architecture": True}),
    "falcon-11b": ("falcon", {"new_decoder_architecture": True, "num_ln_in_parallel_attn": 1}),
    "falcon in series": (
        "falcon",
        {"multi_query": False, "parallel_attn": False, "num_kv_heads": 4},
    ),
    "stablelm-2-12b": ("stablelm", {"use_parallel_residual": True, "qk_layernorm": True}),
    "command-r-plus": ("cohere", {"use_qk_norm": True}),
    "phi-4-mini": ("phi3", {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 48}),
    "a key for each head": ("gpt_bigcode", {"multi_query": False}),
    "olmo-1.7": ("olmo", {"clip_qkv": 2.0}),
    "alibi with six heads": ("bloom", {"n_head": 6, "hidden_size": 48}),
    "settings that the model ignores": ("llama", {"clip_qkv": 1.0, "final_logit_softcapping": 2.0}),
    "caps that the model ignores": (
        "gemma3",
        {"text_config": {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0}},
    ),
    "angles that are nearly alike": ("granite_swa", {"layer_rope_theta": [1e6, 1.1e6] * 2}),
    "a window past the check on loading": ("gemma3_text", {"sliding_window": 24}),
    "a window of another name": ("gpt_neo", {"window_size": 24}),
}


def check(family, lengths=census.LENGTHS, **changes):
    if family not in families.NAMES:
        pytest.skip("this version of transformers lacks the family")
    return census.check(families.build(family, **changes), lengths)


@pytest.mark.parametrize("family", WORKING)
def test_patching_swaps_and_greedy_text_are_those_of_plain_hooks(family):
    assert check(family) == census.Finding(census.WORKS)


@pytest.mark.parametrize("variant", VARIANTS)
def test_so_are_those_of_a_familys_variants_on_longer_prompts(variant):
    family, changes = VARIANTS[variant]
    assert check(family, (9, 40), **changes) == census.Finding(census.WORKS)


def test_the_manual_counts_the_families_that_are_tested():
    manual = " ".join((Path(__file__).parents[2] / "docs" / "models.md").read_text().split())
    said = re.search(r"Of the (\d+) causal families in transformers (\d+\.\d+), (\d+) have", manual)
    total, version, working = said.groups()
    assert int(working) == len(set(WORKING))
    assert set(PROMISED) <= set(WORKING)
    if transformers.__version__.startswith(f"{version}."):
        assert int(total) == len(families.NAMES)
        assert set(WORKING) <= set(families.NAMES)


def test_the_script_gives_the_reasons_and_then_the_counts(capsys):
    assert census.main(["mamba", "gpt2", "xlnet"]) == 0
    works, stream, refused, counts = capsys.readouterr().out.split("\n\n")
    assert works.split()[-1] == "gpt2"
    assert "MambaMixer" in stream
    assert "XLNetLMHeadModel" in refused
    assert [int(line.split()[0]) for line in counts.splitlines()[1:]] == [1, 1, 1, 0, 0]


def test_a_model_that_goes_wrong_only_after_its_check_on_loading_is_caught(monkeypatch):
    def build(family, build=families.build):
        module = build(family)
        # The prompt of the check on loading has 12 tokens.
        module.lm_head.register_forward_hook(lambda _, __, x: x * (1.01 if x.shape[1] == 13 else 1))
        return module

    monkeypatch.setattr(families, "build", build)
    status, reason = census.examine("llama")
    assert status == census.WRONG
    assert "differ from the hooks'" in reason
