"""Choosing a device, fitting weights onto it, and models that are spread or offloaded."""

import json

import accelerate
import peft
import pytest
import torch
import transformers

from steelyard import SteelyardError, circuits, load_model
from steelyard.models import ModelSpec, devices, memory
from steelyard.models.identity import weights_id
from tests.support import devices as simulation
from tests.support import talkers, tiny

LAYERS = ["model.embed_tokens", *(f"model.layers.{layer}" for layer in range(3))]
PARTS = [*LAYERS, "model.norm", "model.rotary_emb", "lm_head"]


def scores(module):
    return circuits.discover(load_model(module), tiny.pairs(5), "eap", progress=False).scores


@pytest.mark.parametrize(
    ("cuda", "mps", "dtype", "chosen"),
    [
        (True, True, "float32", "cuda"),
        (False, True, "float32", "mps"),
        (False, True, "float64", "cpu"),
        (False, False, "float32", "cpu"),
    ],
)
def test_auto(monkeypatch, cuda, mps, dtype, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert ModelSpec("gpt2", dtype=dtype).device_name == chosen


def test_devices_that_cannot_serve(monkeypatch):
    with pytest.raises(SteelyardError, match="MPS has no float64"):
        load_model("gpt2", device="mps", dtype="float64")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SteelyardError, match="CUDA cards; none is here"):
        load_model("gpt2", device="balanced")


def test_weights_that_cannot_fit_are_refused_before_they_are_read(tmp_path, monkeypatch):
    module = tiny.build("qwen2").bfloat16()  # whose embeddings are tied
    module.save_pretrained(tmp_path)
    monkeypatch.setattr(devices, "_room", lambda device: 4 * module.num_parameters())
    load_model(tmp_path, device="cpu")
    monkeypatch.setattr(devices, "_room", lambda device: 0)
    load_model(tmp_path, device="cpu", dtype="bfloat16")  # mapped from the file
    (tmp_path / "model.safetensors").unlink()
    monkeypatch.setattr(devices, "_room", lambda device: 4 * module.num_parameters() - 1)
    with pytest.raises(SteelyardError, match=r"in float32, .* on cpu\. .* --dtype bfloat16\.$"):
        load_model(tmp_path, device="cpu")


@pytest.mark.parametrize("stored", ["float16", "float32", None])
def test_a_model_larger_than_this_machine(tmp_path, capsys, stored):
    config = tiny.build("llama").config.to_dict() | {"vocab_size": 2**40, "dtype": stored}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SteelyardError) as refusal:
        load_model(tmp_path, device="cpu")
    assert "No dtype fits" in (
        str(refusal.value) if stored == "float16" else capsys.readouterr().err
    )


@pytest.mark.parametrize(
    ("card", "advice"),
    [
        (24e9, "--dtype bfloat16, or with --device balanced, or with --device cpu"),
        (12e9, "--device balanced --dtype bfloat16, or with --device cpu"),
        (4e9, "--device cpu"),
    ],
)
def test_the_advice_for_8b_on_two_cards(monkeypatch, card, advice):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(memory, "free_memory", lambda device: card)
    monkeypatch.setattr(memory, "available_memory", lambda: 64e9)
    monkeypatch.setattr(devices.sys, "platform", "linux")
    with pytest.raises(SteelyardError, match=rf"32.0 GB in float32.* would fit with {advice}\.$"):
        devices.require_room("8B", 8 * 10**9, devices.cards()[:1], torch.float32, torch.bfloat16)


@pytest.mark.parametrize("on_disk", [["model.layers.1"], [LAYERS[0], "lm_head"], PARTS])
def test_a_model_that_is_offloaded_to_disk(tmp_path, on_disk):
    load = transformers.AutoModelForCausalLM.from_pretrained
    folder = talkers.save("qwen2", tmp_path / "model")
    places = {part: "disk" if part in on_disk else "cpu" for part in PARTS}
    whole, module = load(folder), load(folder, device_map=places, offload_folder=tmp_path / "disk")
    torch.testing.assert_close(scores(module), scores(whole))
    assert weights_id(module) == weights_id(whole)
    assert any(weight.is_meta for weight in module.parameters())
    ids = torch.tensor([[1, 5]])
    torch.testing.assert_close(module(ids).logits, whole(ids).logits)


@pytest.mark.parametrize("preloaded", [None, ["LlamaDecoderLayer"]])
def test_an_adapter_on_a_model_that_accelerate_has_offloaded(tmp_path, preloaded):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.build("llama"), config)
    wanted, known = scores(adapted), weights_id(adapted)
    options = {"offload_buffers": True, "preload_module_classes": preloaded}
    accelerate.disk_offload(adapted, tmp_path, torch.device("cpu"), **options)
    torch.testing.assert_close(scores(adapted), wanted)
    assert weights_id(adapted) == known


def test_a_model_with_an_adapter_on_two_devices_and_on_disk(tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny.build("llama"), config)
    wanted = scores(adapted)
    with simulation.simulated() as cards:
        places = dict.fromkeys(PARTS, "card:0") | {LAYERS[2]: "card:1", LAYERS[3]: "disk"}
        accelerate.dispatch_model(adapted.get_base_model(), places, offload_dir=tmp_path)
        assert load_model(adapted).network.device == cards.first
        torch.testing.assert_close(scores(adapted), wanted, atol=1e-4, rtol=1e-4)


def test_named_weights_go_straight_to_their_device_and_stay_tied(tiny_folder):
    with simulation.simulated() as cards:
        model = load_model(tiny_folder("qwen2"), device="card:1")
        assert model.module.lm_head.weight is model.module.model.embed_tokens.weight
        tensors = [*model.module.parameters(), *model.module.buffers()]
        assert {tensor.device for tensor in tensors} == {cards.second}
        assert devices.device_name(model) == "card:1"
        cards.memory = 1000
        with pytest.raises(SteelyardError, match=r"Memory ran out while .* --dtype bfloat16"):
            load_model(tiny_folder("qwen2"), device="card:0")
