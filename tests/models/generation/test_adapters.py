"""Adapters and multimodal checkpoints as the model of both benchmarks that generate."""

import peft
import pytest
import torch

from steelyard import humanlike, load_model, robustness
from steelyard.models.generation import LocalModel, Request, generate
from tests.support import families, quiz, talkers

TOKENIZER = talkers.tokenizer()
REQUEST = Request("abc", max_tokens=8)


def adapted(base):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        settings = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
        settings["lora_alpha"] = 200
        return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def own_text(module):
    reply = talkers.greedy(module, TOKENIZER.encode("u:abc;a:"), 8)
    return TOKENIZER.decode(reply, skip_special_tokens=True)


@pytest.mark.parametrize("family", ["llama", talkers.HYBRID])
def test_an_adapter_writes_its_own_replies_into_a_store_that_has_its_bases(family, tmp_path):
    base = talkers.save(family, tmp_path / "base")
    plain = load_model(base).module
    for model in (base, LocalModel(plain, tokenizer=TOKENIZER)):
        (of_base,) = generate([REQUEST], model, tmp_path)
    tuned = adapted(plain)
    tuned.save_pretrained(tmp_path / "adapter")
    assert own_text(tuned) != of_base.text
    in_memory = LocalModel(tuned, tokenizer=TOKENIZER), load_model(tuned, tokenizer=TOKENIZER)
    for model in (tmp_path / "adapter", *in_memory):
        assert generate([REQUEST], model, tmp_path)[0].text == own_text(tuned)


@pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")
def test_robustness_takes_an_adapter_and_a_multimodal_checkpoint(tmp_path, capsys):
    gemma = families.build("gemma3", text_config={"max_position_embeddings": 2000})
    for part in (gemma, TOKENIZER):
        part.save_pretrained(tmp_path / "gemma")
    assert generate([REQUEST], tmp_path / "gemma")[0].text == own_text(gemma)
    gemma.name_or_path = gemma.config.name_or_path = str(tmp_path / "gemma")
    adapted(gemma).save_pretrained(tmp_path / "adapter")
    data = quiz.write(tmp_path / "questions.jsonl", quiz.rows(1))
    for model in (tmp_path / "gemma", tmp_path / "adapter"):
        checks = robustness.check_model(model).details["checks"]
        assert checks["loads"]["status"] == checks["safetensors"]["status"] == "passed"
        out = tmp_path / f"{model.name}-run"
        scored = robustness.run(model, data, tasks="prompt", max_new_tokens=1, out=out)
        assert scored.provenance.model == str(model)
    assert "through transformers" not in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")
def test_humanlikeness_takes_a_peft_model(tmp_path):
    module, tokenizer = talkers.reciter(["Round", "."])
    model = load_model(adapted(module), tokenizer=tokenizer)
    result = humanlike.run(model, "starter", experiments="E1", limit=1, samples=2, out=tmp_path)
    assert "with an adapter" in result.provenance.model
