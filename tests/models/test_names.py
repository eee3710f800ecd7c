import shutil

import pytest

from steelyard import SteelyardError, load_model
from steelyard.models import ModelSpec
from steelyard.models.names import short_name


@pytest.mark.parametrize(
    ("name", "short", "repo"),
    [
        ("GPT-2", "gpt2", "openai-community/gpt2"),
        ("qwen2_5", "qwen2.5", "Qwen/Qwen2.5-0.5B"),
        ("Gemma2", "gemma2", "google/gemma-2-2b"),
        ("meta-llama/Meta-Llama-3.1-8B", "llama3", "meta-llama/Llama-3.1-8B"),
        ("InterpBench", "interpbench", "mib-bench/interpbench"),
        ("gpt2-medium", None, "gpt2-medium"),
        ("./gpt2", None, "./gpt2"),
        ("meta-llama/Llama-3.1-8B-Instruct", None, "meta-llama/Llama-3.1-8B-Instruct"),
    ],
)
def test_names(name, short, repo):
    assert ModelSpec(name).name == repo
    assert short_name(name) == short_name(repo) == short


def test_the_causal_track_has_its_own_llama():
    assert ModelSpec("llama3", track="causal").name == "meta-llama/Llama-3.1-8B-Instruct"
    with pytest.raises(SteelyardError, match="Unknown track"):
        ModelSpec("llama3", track="casual")


def test_a_folder_of_that_name_wins(tiny_folder, tmp_path, monkeypatch):
    shutil.copytree(tiny_folder("llama"), tmp_path / "gpt2")
    monkeypatch.chdir(tmp_path)
    assert load_model("gpt2").module.config.model_type == "llama"
