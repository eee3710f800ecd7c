"""Models that our decoder cannot follow, against plain hooks and against the decoder."""

import json
import shlex
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

import steelyard
from steelyard import SteelyardError, causal
from steelyard.causal import Intervention, Site
from steelyard.causal.cell_format import shape_of
from steelyard.causal.cells import ModelShape
from steelyard.causal.engine import PatchPlan, PatchRunner, TraceCache
from steelyard.causal.methods.training import TrainingLoop
from steelyard.core import units
from steelyard.models.copies import working_copy
from steelyard.models.decoder import Decoder, Model
from steelyard.models.hooked import HookedModel
from steelyard.models.loading import empty_model
from tests.support import families, planted
from tests.support.interchanges import reference, subspace, token_pairs


def behind_hooks(module, tokenizer=None):
    return Model("it", HookedModel.of(working_copy(module), "it", "No graph."), module, tokenizer)


def stream_branches(d_model):
    runs = [
        [Intervention(Site(0, "early"))],
        [subspace(Site(1, "two"), 2 * d_model)],
        [subspace(Site(0, "all", joint="j"), d_model), Intervention(Site(2, "last", joint="j"))],
        [],
    ]
    return [{item.site: item for item in run} for run in runs]


def generated(model, plan, pairs):
    with PatchRunner(model, progress=False) as runner:
        found = runner.patch("", plan, pairs, lambda run, _: torch.stack(run.generate(), -1))
    return torch.tensor(found)


@pytest.mark.parametrize("kind", ["mamba", "mamba2", "rwkv", "jamba", "qwen3_next", "deepseek_v3"])
def test_tokens_and_gradients_are_those_of_plain_hooks(kind):
    model = steelyard.load_model(families.build(kind), track="causal")
    shape, pairs = ModelShape.of(model.network), token_pairs(whole=True)[:3]
    assert shape == shape_of(empty_model(families.config_of(kind)))
    assert shape.n_heads == 0
    plan = PatchPlan(stream_branches(shape.d_model), shape.n_layers, new_tokens=2)
    for pair, item in zip(pairs, generated(model, plan, pairs), strict=True):
        for branch, steps in zip(plan.branches, item, strict=True):
            tokens = steps[:, 0].long().tolist()
            with torch.no_grad():
                wanted = reference(model, pair, branch, tokens[:-1])[-2:].max(-1)
            assert tokens == wanted.indices.tolist()
            torch.testing.assert_close(steps[:, 1], wanted.values, atol=1e-3, rtol=1e-3)

    branch, counts = plan.branches[1], [1, 2, 1]
    rotation = branch[Site(1, "two")].featurizer.rotation.requires_grad_()
    forced = [
        replace(p, base=(*p.base, *[7] * (n - 1))) for p, n in zip(pairs, counts, strict=True)
    ]
    ((_, run),) = TraceCache(PatchRunner(model).engine, plan, 0).batch(forced).passes([1])
    rows = zip(pairs, counts, strict=True)
    theirs = torch.cat([reference(model, p, branch, [7] * (n - 1))[-n:] for p, n in rows])
    found, wanted = (
        torch.autograd.grad(x[:, 9].sum(), rotation)[0] for x in (run.logits(counts)[:, 0], theirs)
    )
    assert wanted.abs().max() > 1e-3
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "granite"])
def test_hooks_give_the_decoders_logits_with_positions_caps_and_scales(kind):
    model = steelyard.load_model(families.build(kind))
    plan = PatchPlan(stream_branches(model.decoder.d_model), model.decoder.n_layers, new_tokens=3)
    pairs = token_pairs(whole=True)
    assert any(len(pair.source) < len(pair.base) for pair in pairs)  # so padding is swapped in
    ours, theirs = (generated(m, plan, pairs) for m in (behind_hooks(model.module), model))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)

    def chosen(run, indices):
        return run.logits_of(torch.tensor(indices)[:, None] + torch.tensor([3, 9]))

    runners = (PatchRunner(m, progress=False) for m in (behind_hooks(model.module), model))
    ours, theirs = (runner.patch("", plan, pairs[:3], chosen) for runner in runners)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def test_hooks_train_as_the_decoder_does():
    model = planted.adder().model
    data = {"data": planted.sum_rows(6, seed=1), "train_data": planted.sum_rows(12, seed=2)}
    options = {"task": "arithmetic", "new_tokens": 1, "layers": [0], "epochs": 2, "progress": False}
    ours, theirs = (
        causal.train(m, method="dbm-pca", positions="last", **data, **options).result
        for m in (behind_hooks(model.module, model.tokenizer), model)
    )
    assert ours.scores["full_vector/best"] == theirs.scores["full_vector/best"]
    found, wanted = (result.details["training"]["losses"][0] for result in (ours, theirs))
    assert found == pytest.approx(wanted, rel=0.01)


def test_a_stream_that_layers_return_in_two_parts_is_their_sum():
    """As in Mamba's own code, each layer adds up what the one before it returned."""

    class Apart(torch.nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, parts, **_):
            stream = sum(parts) if isinstance(parts, tuple) else parts
            return self.block(stream) - stream, stream

    module = families.build("mamba")
    module.backbone.layers = torch.nn.ModuleList(map(Apart, module.backbone.layers))
    module.backbone.norm_f.register_forward_pre_hook(lambda _, given: sum(given[0]))
    plan, pairs = PatchPlan(stream_branches(32), 4), token_pairs(whole=True)
    ours, theirs = (
        generated(behind_hooks(m), plan, pairs) for m in (module, families.build("mamba"))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["gemma3n_text", "deepseek_v4"])
def test_parallel_streams_are_one_vector(kind):
    model, pairs = behind_hooks(families.build(kind)), token_pairs()[:2]
    assert ModelShape.of(model.network) == shape_of(empty_model(families.config_of(kind)))
    site = Site(model.network.n_layers - 1, "last")
    found = generated(model, PatchPlan([{site: Intervention(site)}], site.layer + 1), pairs)
    for pair, (((_, logit),),) in zip(pairs, found.tolist(), strict=True):
        wanted = model.module(torch.tensor([pair.source]), use_cache=False).logits[0, -1].max()
        assert logit == pytest.approx(wanted.item(), abs=1e-3)


def test_a_layer_that_text_skips_passes_the_stream_on():
    model = behind_hooks(families.build("mllama", text_config={"cross_attention_layers": [1]}))
    sites, pairs = [Site(0, "early"), Site(1, "early")], token_pairs()[:2]
    found = generated(model, PatchPlan([{}, *({s: Intervention(s)} for s in sites)], 4), pairs)
    assert torch.equal(found[:, 1], found[:, 2])
    assert not torch.equal(found[:, 0], found[:, 2])


def test_a_model_whose_stream_hooks_do_not_reach_is_refused():
    def refusal(module):
        with pytest.raises(SteelyardError, match=r"^No graph\. Nor can") as caught:
            behind_hooks(module)
        return str(caught.value)

    assert "later tokens" in refusal(families.build("bert", is_decoder=False))
    looped = families.build("mamba")
    looped.backbone.layers[2] = looped.backbone.layers[0]
    assert "run once each" in refusal(looped)
    bypassed, seen = families.build("mamba"), []
    bypassed.backbone.embeddings.register_forward_hook(lambda _, __, x: seen.append(x))
    bypassed.backbone.norm_f.register_forward_pre_hook(lambda _, x: x[0] + seen.pop())
    assert "not all that its logits are made of" in refusal(bypassed)


def test_rwkv_and_its_caller_do_not_rescale_each_others_weights():
    module, plan, pairs = families.build("rwkv", rescale_every=2), PatchPlan([{}], 4), token_pairs()
    before = {name: weight.clone() for name, weight in module.state_dict().items()}
    model = steelyard.load_model(module, track="causal")
    first = generated(model, plan, pairs)
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    module(torch.tensor([[3, 4]]))
    assert torch.equal(generated(model, plan, pairs), first)


def test_sizes_are_read_from_the_text_part_of_a_config():
    shape = shape_of(empty_model(config := families.config_of("gemma3")))
    assert (shape.n_layers, shape.d_head) == (families.LAYERS, config.text_config.head_dim)
    bart = families.config_of("bart", encoder_layers=1, encoder_attention_heads=1)
    assert shape_of(empty_model(bart)) == ModelShape.of(
        steelyard.load_model(families.build("bart")).network
    )


TASK = """
from steelyard import causal
model = causal.CausalModel({"raw_output": lambda answer: answer})
TASK = causal.CausalTask(name="echo", causal_model=model, variables=["answer"], new_tokens=2)
"""


@pytest.fixture
def mamba(tmp_path, monkeypatch):
    """A saved Mamba, and rows whose answers are its own. Gives the flags that name them."""
    monkeypatch.chdir(tmp_path)
    module, tokenizer = families.build("mamba"), planted.adder().model.tokenizer
    for part in (module, tokenizer):
        part.save_pretrained("mamba")
    prompts = torch.randint(3, 50, (12, 5), generator=torch.Generator().manual_seed(0))
    answers = module(prompts).logits[:, -1].argmax(-1).tolist()
    own = [
        {"prompt": tokenizer.decode(prompt), "answer": tokenizer.decode(answer)}
        for prompt, answer in zip(prompts, answers, strict=True)
        if answer > 2
    ]
    rows = [row | {"other_counterfactual": own[i - 1]} for i, row in enumerate(own)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    (tmp_path / "echo.py").write_text(TASK)
    return "--task", "echo.py:TASK", "--data", "rows.json"


def test_every_command_works_on_a_saved_mamba(mamba, cli, tmp_path):
    def result(*words):
        status, out, err = cli("causal", *words, "--json")
        assert status == 0, err
        return json.loads(out)

    swept = result("sweep", "--model", "mamba", *mamba, "--out", "whole.json")
    assert swept["details"]["sites"][-1]["value"] == 1  # the last layer's last token is the answer
    assert result(*shlex.split(swept["provenance"]["command"])[2:])["scores"] == swept["scores"]

    (tmp_path / "sae").mkdir()
    matrices = {"W_enc": torch.eye(32), "W_dec": torch.eye(32)}
    save_file(matrices | {"b_enc": torch.ones(32), "b_dec": -torch.ones(32)}, "sae/w.safetensors")
    (tmp_path / "sae" / "cfg.json").write_text("{}")
    training = "--model", "mamba", *mamba, "--epochs", 1, "--layers", 3, "--out", "cells"
    trained = result("train", *training, "--method", "dbm-sae", "--sae", "sae")
    scores = result("evaluate", "cells", *mamba)["scores"]
    assert scores["echo/answer/best"] == trained["scores"]["best"]
    (tmp_path / "sae.json").write_text(json.dumps(trained))
    assert result("compare", "whole.json", "sae.json")["scores"]


@pytest.mark.parametrize("sites", ["head.1.0", "attention.1", "residual.0+mlp.1"])
def test_sites_inside_a_layer_are_refused_without_the_weights(mamba, cli, tmp_path, sites):
    (tmp_path / "mamba" / "model.safetensors").unlink()
    status, _, err = cli("causal", "sweep", "--model", "mamba", *mamba, "--sites", sites)
    assert status == 2
    assert "Only the residual stream" in err


def test_such_a_site_is_refused_on_loading_if_only_the_weights_tell(mamba, monkeypatch):
    families.build("llama").save_pretrained("mamba")
    monkeypatch.setattr(Decoder, "logits", lambda self, x: self.unembedding(x))
    with pytest.raises(SteelyardError, match=r"Only the residual stream.* does not match"):
        causal.sweep("mamba", task="echo.py:TASK", data="rows.json", components="mlp")


@pytest.mark.filterwarnings("ignore:100% of the scored pairs")
def test_training_behind_hooks_resumes(mamba, monkeypatch):
    monkeypatch.setattr(units, "SAVE_EVERY_SECONDS", 0)
    options = {"task": "echo.py:TASK", "data": "rows.json", "train_data": "rows.json"}
    options |= {"layers": [3], "epochs": 3, "batch_size": 12, "n_features": 4, "progress": False}
    whole, step, taken = (
        causal.train("mamba", protocol="upstream", **options),
        TrainingLoop.step,
        [],
    )

    def interrupted(self, number):
        taken.append(number)
        if taken == [0, 1, 2]:
            raise KeyboardInterrupt
        return step(self, number)

    monkeypatch.setattr(TrainingLoop, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        causal.train("mamba", protocol="upstream", **options)
    assert causal.train("mamba", protocol="upstream", **options).result == whole.result
    assert taken == [0, 1, 2, 2]
