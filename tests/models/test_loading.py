import copy
import json
import shutil
from dataclasses import replace

import pytest
import safetensors.torch
import torch
import transformers

from steelyard import SteelyardError, load_model
from steelyard.models import ModelSpec, Packing
from tests.support import families, talkers, tiny


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder("llama"), tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_hub_model_records_its_commit(gpt2):
    assert gpt2.commit.startswith("607a30d")
    assert len(gpt2.commit) == 40


def test_a_prompt_gets_exactly_one_bos(gpt2):
    assert gpt2.encode_prompt("Hello") == [50256, 15496]
    assert gpt2.encode_prompt("<|endoftext|>Hello") == [50256, 15496]


def test_a_tokenizer_that_adds_a_bos_or_has_none_gives_one_too(gpt2):
    for options in ({"add_bos_token": True}, {"bos_token": None}):
        tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2.name, **options)
        assert replace(gpt2, tokenizer=tokenizer).encode_prompt("Hello") == [50256, 15496]


def test_a_model_in_memory_is_left_as_it_was():
    module = tiny.build("gpt2").train()
    module.set_attn_implementation("sdpa")
    load_model(module)
    assert all(part.training for part in module.modules())
    assert all(parameter.requires_grad for parameter in module.parameters())
    assert module.config._attn_implementation == "sdpa"


# Our pass calls a mixture of experts itself, hooks and all.
@pytest.mark.parametrize("family", [name for name in tiny.CONFIGS if name != "gpt_oss"])
def test_a_model_that_computes_something_else_is_refused(family):
    module = tiny.build(family)
    mlp = next(part for name, part in module.named_modules() if name.endswith("1.mlp"))
    mlp.register_forward_hook(lambda part, inputs, output: output * 1.02 + 0.02)
    with pytest.raises(SteelyardError, match="does not match the logits"):
        load_model(module)


def test_a_model_that_magnifies_rounding_as_pythia_does_is_accepted():
    module = tiny.build("gpt_neox")
    for layer in module.gpt_neox.layers:
        # [heads, q k v, d_head]. Softmax ignores an offset that all keys share.
        layer.attention.query_key_value.bias.data.view(4, 3, 8)[:, 1, -1] = 3e4
    load_model(module)
    with pytest.raises(SteelyardError, match="bfloat16 is too coarse"):
        load_model(module.bfloat16())


def test_a_slight_fault_is_not_taken_for_rounding():
    module = tiny.build("gpt_neox")
    module.gpt_neox.layers[1].mlp.register_forward_hook(lambda part, inputs, output: output * 1.002)
    with pytest.raises(SteelyardError, match=r"relative error 0\.00"):
        load_model(module)


@pytest.mark.parametrize("dtype", ["bfloat16", "fp16", torch.float64])
def test_dtypes(folder, dtype):
    model = load_model(folder, dtype=dtype)
    assert model.decoder.dtype == {"bfloat16": torch.bfloat16, "fp16": torch.float16}.get(
        dtype, dtype
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "t5"}, "architecture 't5'.*not know as a causal language model"),
        ({"model_type": "not-invented-yet"}, "not know as a causal language model"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantised"),
    ],
)
def test_what_the_config_rules_out_is_refused_without_weights(folder, changes, message):
    (folder / "model.safetensors").unlink()
    edit_config(folder, **changes)
    with pytest.raises(SteelyardError, match=message):
        load_model(folder)


def test_missing_weights_are_not_made_up(folder):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del weights["lm_head.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with pytest.raises(SteelyardError, match=r"lacks 1 .* lm_head.weight"):
        load_model(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_truncated_file(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:200])
    with pytest.raises(SteelyardError, match="Cannot load the model in"):
        load_model(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda:99"}, "Cannot use the device 'cuda:99'"),
        ({"device": "abacus"}, "Cannot use the device"),
        ({"dtype": "int8"}, "Unknown dtype"),
        ({"revision": "main"}, "is a folder"),
    ],
)
def test_bad_options(folder, options, message):
    with pytest.raises(SteelyardError, match=message):
        load_model(folder, **options)


@pytest.mark.parametrize("family", ["gemma3", "llava"])
def test_a_multimodal_checkpoint_loads_without_its_vision_tower(family, tmp_path):
    whole = transformers.AutoModelForImageTextToText.from_config(families.config_of(family)).eval()
    whole.save_pretrained(tmp_path)
    talkers.tokenizer().save_pretrained(tmp_path)
    model, ids = load_model(tmp_path), torch.tensor([[1, 5, 9]])
    torch.testing.assert_close(model.module(ids).logits, whole(ids).logits)
    assert model.encode("ab") == [3, 4]
    assert not list(model.module.model.vision_tower.parameters())
    assert load_model(whole).decoder.n_layers == model.decoder.n_layers
    assert list(whole.model.vision_tower.parameters())


def test_a_kernel_that_a_config_names_is_not_fetched(folder):
    edit_config(folder, attn_implementation="lab/kernel")
    assert ModelSpec(str(folder)).config()._attn_implementation is None


def test_paths_that_hold_no_model(tmp_path):
    with pytest.raises(SteelyardError, match=r"no config\.json"):
        load_model(tmp_path)
    with pytest.raises(SteelyardError, match="neither a folder nor a hub id"):
        load_model(tmp_path / "absent")


def test_text_needs_a_tokenizer(llama):
    with pytest.raises(SteelyardError, match="no tokenizer"):
        llama.encode_prompt("Hello")


def test_a_fault_behind_gpt2s_logit_offset_is_caught_in_bfloat16(gpt2):
    module = copy.deepcopy(gpt2.module).bfloat16()
    for weight in module.transformer.h.parameters():
        # The same values, in the layout for which every CPU has a fast bfloat16 product.
        weight.data = weight.data.t().contiguous().t()
    load_model(module)
    for layer in module.transformer.h[5:11]:
        layer.attn.c_proj.register_forward_hook(lambda part, inputs, output: output * 0)
    with pytest.raises(SteelyardError, match="does not match"):
        load_model(module)


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_the_decoder_follows_an_update_of_the_weights(family):
    model = load_model(tiny.build(family))
    model.module.load_state_dict({name: 0.5 * x for name, x in model.module.state_dict().items()})
    decoder = model.decoder
    ours = decoder.logits(decoder.forward(decoder.context(Packing.of([[1, 7]], decoder.device))))
    torch.testing.assert_close(ours[0], model.module(torch.tensor([[1, 7]])).logits[0, -1])
