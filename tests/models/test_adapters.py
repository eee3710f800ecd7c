"""PEFT adapters in memory, in a folder and on a hub."""

import copy
import json
import pickle
import re
import shutil

import huggingface_hub
import peft
import pytest
import safetensors.torch
import torch
import transformers

from steelyard import SteelyardError, circuits, load_model
from steelyard.circuits import matching
from steelyard.core import redaction
from steelyard.core.board import Entry, Offer
from steelyard.core.files import standing_in
from steelyard.core.result import Provenance
from steelyard.models import ModelSpec, Packing, admission
from steelyard.models.adapters import merged
from steelyard.models.generation import LocalModel, Request
from steelyard.models.identity import pin, weights_id
from tests.support import server as serving
from tests.support import talkers, tiny

pytestmark = pytest.mark.filterwarnings("ignore:::peft")
IDS = torch.tensor([[1, 5, 9, 20, 7]])
Q = {"target_modules": ["q_proj", "down_proj"]}
VARIANTS = {
    "lora": ("llama", peft.LoraConfig(**Q, lora_dropout=0.5, lora_bias=True)),
    "dora": ("llama", peft.LoraConfig(**Q, use_dora=True, use_rslora=True)),
    "pissa": ("llama", peft.LoraConfig(**Q, init_lora_weights="pissa")),
    "conv1d": ("gpt2", peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)),
    "tied": ("gemma2", peft.LoraConfig(target_modules=["embed_tokens"])),
    "saved": ("qwen2", peft.LoraConfig(**Q, modules_to_save=["lm_head", "input_layernorm"])),
    "tokens": ("qwen2", peft.LoraConfig(**Q, trainable_token_indices=[5, 9])),
    "ia3": ("llama", peft.IA3Config(**Q, feedforward_modules=["down_proj"])),
    "experts": (
        "gpt_oss",
        peft.LoraConfig(target_modules=[], target_parameters=["gate_up_proj", "down_proj"]),
    ),
}


def trained(module, config=VARIANTS["lora"][1], by=0.1, seed=0):
    adapted = peft.get_peft_model(module, copy.deepcopy(config))
    nudge(adapted, by, seed)
    return adapted.eval()


def nudge(module, by=0.1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for weight in (weight for weight in module.parameters() if weight.requires_grad):
        weight.data += by * torch.randn(weight.shape, generator=generator)


def saved(folder, family="llama", config=VARIANTS["lora"][1]):
    """Save a base and an adapter, and give the adapter's folder and the model that it makes."""
    base = talkers.save(family, folder / "base")
    module = transformers.AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")
    adapted = trained(module, config)
    adapted.save_pretrained(folder / "adapter")
    return folder / "adapter", adapted


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_follows(model, adapted):
    decoder = model.decoder
    context = decoder.context(Packing.of(IDS.tolist(), decoder.device))
    ours = decoder.logits(decoder.forward(context))[0]
    torch.testing.assert_close(ours, adapted.eval()(IDS).logits[0, -1], atol=1e-4, rtol=1e-4)


def state(module):
    tensors = {name: (x.data_ptr(), x.tolist()) for name, x in module.state_dict().items()}
    flags = [(name, weight.requires_grad) for name, weight in module.named_parameters()]
    modes = [(part.training, [*vars(part).get("merged_adapters", [])]) for part in module.modules()]
    return tensors, flags, modes, repr(module), module.config.to_dict()


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_adapter_gives_pefts_logits_and_is_left_as_it_was(variant, tmp_path):
    folder, adapted = saved(tmp_path, *VARIANTS[variant])
    before = state(adapted.train())
    model = load_model(adapted)
    assert state(adapted) == before
    assert_follows(model, adapted)
    assert_follows(load_model(folder), adapted)


def test_only_the_weights_that_change_are_copied():
    adapted = trained(tiny.build("llama"), peft.LoraConfig(target_modules=["q_proj"]))
    theirs = {weight.data_ptr() for weight in adapted.parameters()}
    plain = load_model(adapted).module
    new = [name for name, weight in plain.named_parameters() if weight.data_ptr() not in theirs]
    assert new == [f"model.layers.{layer}.self_attn.q_proj.weight" for layer in range(3)]


def test_the_adapters_that_are_active_now_count():
    adapted, ids = trained(tiny.build("llama"), VARIANTS["saved"][1]), set()
    adapted.add_adapter("other", peft.LoraConfig(**Q, init_lora_weights=False))

    def check():
        before, model = state(adapted), load_model(adapted)
        ids.add(weights_id(adapted))
        assert state(adapted) == before
        assert_follows(model, adapted)

    check()
    adapted.base_model.set_adapter(["default", "other"])
    check()
    adapted.set_adapter("other")
    check()
    with adapted.disable_adapter():
        check()
    assert len(ids) == 4
    adapted.merge_adapter()
    check()
    with adapted.disable_adapter():
        check()


def test_an_adapter_that_transformers_loaded(tmp_path):
    folder, adapted = saved(tmp_path)
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    module.load_adapter(str(folder))
    assert_follows(load_model(module), adapted)
    assert module.active_adapters() == ["default"]


def test_a_layer_that_merging_would_change_is_refused():
    adapted = trained(tiny.build("llama"))
    part = adapted.get_base_model().model.layers[0].self_attn.q_proj.lora_A["default"]
    part.register_forward_hook(lambda part, inputs, output: output.relu())
    with pytest.raises(SteelyardError, match=r"Cannot merge model.layers.0.* own output"):
        load_model(adapted)


def test_half_precision_keeps_an_update_that_is_smaller_than_its_steps():
    module = tiny.build("llama", hidden_size=256).bfloat16()
    adapted = trained(module, peft.LoraConfig(target_modules=["q_proj"]), by=1e-3)
    layer = module.model.layers[0].self_attn.q_proj
    update, old = layer.get_delta_weight("default").detach(), layer.weight.detach().float()

    def kept(new):
        return float(((new - old) * update).sum() / update.square().sum())

    assert kept((old + update).bfloat16()) < 0.5
    assert kept(merged(adapted).model.layers[0].self_attn.q_proj.weight) == pytest.approx(1, 0.05)
    assert weights_id(adapted) == weights_id(adapted)


def test_added_tokens_come_with_the_adapter(tmp_path):
    module = transformers.AutoModelForCausalLM.from_pretrained(
        talkers.save("llama", tmp_path / "b")
    )
    tokenizer, folder = talkers.tokenizer(), tmp_path / "adapter"
    tokenizer.add_tokens(["<new>"])
    module.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    adapted = trained(module, peft.LoraConfig(**Q, modules_to_save=["embed_tokens"]))
    adapted.save_pretrained(folder, save_embedding_layers=False)
    with pytest.raises(SteelyardError, match="adds tokens, but lacks their rows"):
        load_model(folder)
    adapted.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    assert_follows(model := load_model(folder), adapted)
    assert model.encode("<new>") == [tiny.VOCABULARY]


def test_circuits_and_generation_see_the_adapter(tmp_path):
    folder, adapted = saved(tmp_path, config=peft.LoraConfig(**Q, lora_alpha=64))
    whole, tokenizer = copy.deepcopy(adapted).merge_and_unload(), talkers.tokenizer()
    ours, theirs = (
        circuits.discover(load_model(source), tiny.pairs(5), "eap", progress=False).scores
        for source in (folder, whole)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)

    def reply(source, **options):
        request = Request("abc", max_tokens=8, temperature=0)
        return dict(LocalModel(source, **options).generate([request]))[0].text

    wanted = reply(whole, tokenizer=tokenizer)
    assert (
        reply(folder) == reply(adapted, tokenizer=tokenizer) == wanted != reply(tmp_path / "base")
    )


def test_an_adapter_and_its_base_are_both_its_identity_and_both_reach_a_worker(tmp_path):
    folder, adapted = saved(tmp_path)
    spec, base = ModelSpec(str(folder)), tmp_path / "base"
    first = pin(spec)
    assert spec.folders == [str(folder), str(base)]
    copies = {name: shutil.move(name, f"{name}-copy") for name in spec.folders}
    with standing_in({name: tmp_path / path for name, path in copies.items()}):
        assert_follows(pickle.loads(pickle.dumps(first))._load(), adapted)
    for name, path in copies.items():
        shutil.move(path, name)
    ids = {weights_id(spec), weights_id(ModelSpec(str(base)))}
    for path in (base / "model.safetensors", folder / "adapter_model.safetensors"):
        path.write_bytes(path.read_bytes()[:-4] + bytes(4))
        ids.add(weights_id(spec))
        with pytest.raises(SteelyardError, match="changed during the run"):
            first._load()
    assert len(ids) == 4


def test_a_config_beside_an_adapter_does_not_make_it_the_base(tmp_path):
    folder, adapted = saved(tmp_path)
    shutil.copy(tmp_path / "base" / "config.json", folder)
    assert_follows(load_model(folder), adapted)
    shutil.copy(tmp_path / "base" / "model.safetensors", folder)
    with pytest.raises(SteelyardError, match="both a whole model and an adapter"):
        load_model(folder)


def test_what_cannot_be_merged_is_refused_before_the_base_is_read(tmp_path):
    folder, adapted = saved(
        tmp_path, config=peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    )
    shutil.rmtree(tmp_path / "base")
    for source in (folder, adapted):
        with pytest.raises(SteelyardError, match="PROMPT_TUNING cannot be merged"):
            load_model(source)


def test_bad_adapters(tmp_path):
    folder, _ = saved(tmp_path)
    original = (folder / "adapter_config.json").read_text()
    for changes, message in [
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/absent/model"}, "base_model_name_or_path.*neither a folder"),
        ({"base_model_name_or_path": "llama3"}, "no folder llama3"),
        ({"base_model_name_or_path": str(folder)}, "an adapter itself"),
        ({"peft_type": "NEW"}, "type 'NEW'"),
        ({"task_type": "SEQ_CLS"}, "for SEQ_CLS"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "uses megatron_config"),
        ({"alora_invocation_tokens": [3]}, "activated LoRA"),
        ({"target_modules": ["q_proj"]}, "does not fit its base.*no place for"),
        ({"target_modules": ["q_proj", "down_proj", "k_proj"]}, "it lacks .*k_proj"),
        ({"r": 3}, "does not fit its base"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4.*cannot be repeated"),
        ({"init_lora_weights": "lora_ga"}, "lora_ga.*cannot be repeated"),
    ]:
        edit(folder, **changes)
        with pytest.raises(SteelyardError, match=message):
            load_model(folder)
        (folder / "adapter_config.json").write_text(original)


FIRST, SECOND, OWN = "a" * 40, "b" * 40, "c" * 40


@pytest.fixture
def publish(server, tmp_path, monkeypatch):
    """Puts a folder on a hub on loopback, which follows `main` and names the file that it lacks."""
    heads, clients = {}, [huggingface_hub.hf_api.api, transformers.utils.hub.hf_api()]

    class Handler(server.RequestHandlerClass):
        def do_HEAD(self):
            repo = "/".join(self.path.split("/")[1:3])
            self.path = self.path.replace("/resolve/main/", f"/resolve/{heads.get(repo)}/")
            super().do_HEAD()

        def send_header(self, name, value):
            if name == "X-Error-Code" and (found := re.search("/resolve/([0-9a-f]+)/", self.path)):
                super().send_header("X-Repo-Commit", found[1])
                value = "EntryNotFound"
            super().send_header(name, value)

    def put(repo, folder, commit, **facts):
        heads[repo] = commit
        serving.publish(server, repo, folder, commit)
        server.files[f"/api/models/{repo}"] = json.dumps({"id": repo, **facts}).encode()
        server.files[f"/api/models/{repo}/tree/{commit}"] = b"[]"
        server.files[f"/api/models/{repo}/tree/{commit}/additional_chat_templates"] = b"[]"

    server.RequestHandlerClass = Handler
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    for client in clients:
        monkeypatch.setattr(client, "endpoint", server.url)
    return put


def test_a_hub_adapter_and_its_base_are_pinned_together(publish, tmp_path):
    folder, adapted = saved(tmp_path)
    edit(folder, base_model_name_or_path="lab/base")
    publish("lab/base", tmp_path / "base", FIRST)
    publish("lab/tuned", folder, OWN)
    model, local = load_model("lab/tuned"), pin(ModelSpec(str(folder)))
    assert_follows(model, adapted)
    assert (model.commit, local.spec.revision) == (f"{OWN}:{FIRST}", f":{FIRST}")
    assert model.encode("a") == [3]

    tiny.build("llama", rms_norm_eps=1.0).save_pretrained(tmp_path / "base")
    publish("lab/base", tmp_path / "base", SECOND)
    assert weights_id(ModelSpec("lab/tuned")) == f"lab/tuned@{OWN} on lab/base@{SECOND}"
    assert_follows(load_model("lab/tuned", revision=model.commit), adapted)
    assert_follows(local._load(), adapted)

    shutil.copy(tmp_path / "base" / "config.json", folder)
    publish("lab/both", folder, OWN)
    assert ModelSpec("lab/both").base.name == "lab/base"


def test_a_submitted_adapter_gets_round_no_limit(publish, tmp_path, monkeypatch):
    folder, adapted = saved(tmp_path)
    monkeypatch.chdir(tmp_path)
    publish("lab/base", tmp_path / "base", FIRST)
    publish("lab/secret", tmp_path / "base", FIRST, private=True)
    commits, size = iter("0123456789"), adapted.num_parameters()

    def refusal(base, offered=(), most=None, **changes):
        edit(folder, base_model_name_or_path=base, **changes)
        publish("me/tuned", folder, commit := next(commits) * 40)
        submitted = Entry("model", None, "me/tuned", commit), Offer(models=list(offered)), most
        if not (problems := admission.loading_problems(*submitted)):
            return admission.open_submitted(*submitted).describe().commit
        with pytest.raises(SteelyardError, match="The submission"):
            admission.open_submitted(*submitted)
        return problems[0].expected

    assert refusal("lab/base", ["me/*", "lab/*"], size) == f"{'0' * 40}:{FIRST}"
    assert refusal("lab/base", ["me/*"]) == "one of the offered models (me/*)"
    assert refusal("lab/base", most=size - 1) == f"at most {size - 1:,} parameters"
    for base in (str(tmp_path / "base"), "base", "lab/secret"):
        assert "a public model on the hub" in refusal(base)
    # Memory is taken for the shapes that are claimed, before any is held to the file's.
    assert "at most" in refusal("lab/base", most=size, r=10**9)
    rows = {"base_model.model.lm_head.weight": torch.empty(10**9, 0)}
    safetensors.torch.save_file(rows, folder / "adapter_model.safetensors")
    assert "at most" in refusal("lab/base", most=size, r=8)


def test_an_adapters_folder_is_not_taken_for_a_hub_id_because_of_its_base():
    first, second = (
        Provenance(model=f"runs/{name}", model_commit=f":{FIRST}", command="run", dtype="float32")
        for name in "ab"
    )
    assert matching._model(first)[0] != matching._model(second)[0]
    assert list(redaction._paths_in(first)) == ["runs/a"]
