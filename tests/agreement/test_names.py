import csv

import pytest

from steelyard import SteelyardError
from steelyard.agreement.aliases import alias_targets, read_aliases
from steelyard.agreement.names import benchmark_key, match_names, november_model_key, parse

# Model-written pairs.
SAME = [
    ("Qwen2.5-72B-Instruct", "Qwen/Qwen2.5-72B-Instruct"),
    ("Qwen 2.5 Instruct (72B)", "qwen2_5_72b_instruct"),
    ("Qwen-1_8B-Chat", "Qwen-1.8B-Chat"),
    ("Claude Opus 4", "anthropic/claude-4-opus"),
    ("claude-3-haiku@20240307", "Anthropic: Claude 3 Haiku (03/07)"),
    ("claude-3-5-haiku-20241022", "Claude 3.5 Haiku (Oct 22, 2024)"),
    ("Gemini Pro 1.5", "google/gemini-1.5-pro"),
    ("gemini-2.0-flash", "Gemini 2 Flash"),
    ("gemma-2-2b-it", "Gemma 2 Instruct 2B"),
    ("Code Llama 13B", "codellama/CodeLlama-13b-hf"),
    ("accounts/fireworks/models/llama-v3p1-8b-instruct", "Meta-Llama-3.1-8B-Instruct"),
    ("mistralai__Mistral-7B-v0.3", "mistral-7b-v03"),
    ("Mixtral 8\u00d722B", "mixtral\u20138x22b"),
    ("Mistral Large (Jul 2024)", "mistral-large-2407"),
    ("gpt-35-turbo-0125", "GPT-3.5 Turbo (01/25)"),
    ("Jamba 1.5 Mini†", "🥇 jamba-1.5-mini"),
    ("teknium/OpenHermes-2.5-Mistral-7B", "OpenHermes 2.5 Mistral 7B"),
    ("https://huggingface.co/tiiuae/falcon-7b", "Falcon (7B)"),
]
DIFFERENT = [
    ("Qwen-1.8B", "Qwen1-8B"),
    ("Qwen2-7B", "Qwen-27B"),
    ("Qwen2-1.5B", "Qwen2.1-5B"),
    ("OPT-1.3B", "OPT-13B"),
    ("Llama-3-1B", "Llama-3.1B"),
    ("Llama-3-8B-v1", "Llama-3.1-8B"),
    ("gemma-2b", "gemma-2-2b"),
    ("Qwen3-8B", "Qwen3-8B-Base"),
    ("Yi-6B-Chat", "Yi-6B-Instruct"),
    ("GLM-4-9B", "GLM-4V-9B"),
    ("gpt-4", "gpt-4o"),
    ("gpt-4o", "gpt-4o-2024-11-20"),
    ("gpt-4o-2024-03-27", "gpt-4o-2025-03-27"),
    ("gemini-2.5-pro-05-06", "gemini-2.5-pro-06-05"),
    ("gemini-1.5-pro-001", "gemini-1.5-pro-002"),
    ("o3-mini (high)", "o3-mini (low)"),
    ("tool-v1.1", "tool-v1.10"),
    ("Phi-3-mini-4k", "Phi-3-mini-128k"),
    ("ann/tuned-7b", "bob/tuned-7b"),
    ("ann/Mistral-7B-Instruct", "Mistral-7B-Instruct"),
    ("GPT-4 w/ tools", "GPT-4 w/o tools"),
    ("ours (rl)", "ours (sft)"),
    ("文心一言", "通义千问"),
    ("7B", "13B"),
]


def same(*names):
    return len(set(match_names(names).values())) == 1


@pytest.mark.parametrize("pair", SAME)
def test_spellings_of_one_model(pair):
    assert same(*pair)


@pytest.mark.parametrize("pair", DIFFERENT)
def test_different_models(pair):
    assert not same(*pair)


def test_a_part_left_out_is_filled_in_only_when_it_has_one_value():
    for short, *full in (
        ["tuned-7b", "ann/tuned-7b", "bob/tuned-7b"],
        ["gpt-4o-0327", "gpt-4o-2024-03-27", "gpt-4o-2025-03-27"],
    ):
        assert same(short, full[0])
        assert len(set(match_names([short, *full]).values())) == 3


def test_the_key_of_a_key_is_that_key():
    keys = [parse(name).key for pair in SAME + DIFFERENT for name in pair]
    assert [parse(key).key for key in keys] == keys


def test_the_reference_pairs(shared):
    with (shared / "expected" / "agreement" / "name_pairs.csv").open(encoding="utf-8") as file:
        for a, b, label, upstream in list(csv.reader(file))[1:]:
            assert same(a, b) == (label == "same"), (a, b)
            assert (november_model_key(a) == november_model_key(b)) == (upstream == "same")


def test_every_name_of_the_november_catalog(shared):
    path = shared / "expected" / "agreement" / "2024-11" / "model_keys.csv"
    with path.open(encoding="utf-8") as file:
        _, names, theirs = zip(*list(csv.reader(file))[1:], strict=True)
    assert tuple(map(november_model_key, names)) == theirs
    keys = [parse(name).key for name in names]
    assert [parse(key).key for key in keys] == keys


def test_benchmark_keys():
    assert benchmark_key("GSM-8K") == benchmark_key("gsm8k")
    assert benchmark_key("MT Bench") == benchmark_key("mt_bench")
    assert benchmark_key("HumanEval+") != benchmark_key("HumanEval")
    assert benchmark_key("v1.1") != benchmark_key("v11")


@pytest.mark.parametrize(
    "content",
    [
        "alias,model\nours,GPT-4\nold,Yi",
        "ours\tGPT-4\n# a comment\nold\tYi",
        "Our names\n\nCanonical name;Alias;Why\nGPT-4;ours;typo\nYi;old;",
        '{"ours": "GPT-4", "old": "Yi"}',
    ],
)
def test_alias_files(tmp_path, content):
    (tmp_path / "aliases").write_text(content)
    assert read_aliases(tmp_path / "aliases") == {"ours": "GPT-4", "old": "Yi"}


@pytest.mark.parametrize(
    ("content", "message"),
    [("a,b\nc", "line 2"), ("a,b\nA,c", "both 'b' and 'c'"), ("a,b\nb,c\nc,a", "circle")],
)
def test_bad_alias_files(tmp_path, content, message):
    (tmp_path / "aliases").write_text(content)
    with pytest.raises(SteelyardError, match=message):
        read_aliases(tmp_path / "aliases")


def test_aliases_are_followed_to_the_end():
    assert alias_targets({"A": "b", "B": "c", "c": "C"}) == {"a": "c", "b": "c", "c": "C"}
