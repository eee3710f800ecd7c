import pickle
import sys
import types

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants

from steelyard import SteelyardError, load_model
from steelyard.circuits import Graph
from steelyard.models import ModelSpec, Packing, names
from tests.support import lens

TOKENS = [1, 7, 30, 7, 22, 5, 9]
VARIANTS = [
    *({"normalization_type": kind} for kind in ("LN", "LNPre", "RMS", "RMSPre", None)),
    *({"normalization_type": kind, "final_rms": True} for kind in ("LN", "LNPre")),
    *({"act_fn": name} for name in ("gelu", "gelu_fast", "relu", "silu", "solu")),
    {"attn_only": True, "act_fn": None},
    {"parallel_attn_mlp": True},
    {"attn_scale": np.sqrt(64), "scale_attn_by_inverse_layer_idx": True},
    {"use_attn_scale": False, "attn_scale": 8.0},
    {"use_local_attn": True, "window_size": 3, "attn_types": ["global", "local"]},
]


@pytest.fixture
def saved(tmp_path):
    def save(weights=None, folder=tmp_path / "model", **changes):
        config = lens.CONFIG | changes
        return lens.save(folder, config, weights or lens.random_weights(config))

    return save


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_logits_and_gradients_are_those_of_a_plain_forward(saved, changes):
    config, spec = lens.CONFIG | changes, ModelSpec(str(saved(**changes)), device="cpu")
    model, weights = spec.load(), lens.random_weights(config)
    assert Graph.of_spec(spec) == Graph.of(model)
    assert (model.module, model.tokenizer, model.decoder.folded) == (None, None, False)

    decoder, packing = model.decoder, Packing.of([TOKENS], model.decoder.device)
    embedding = weights["embed.W_E"].requires_grad_()
    residual = decoder.forward(decoder.context(packing), embedding[packing.tokens])
    ours = decoder.logits(residual)[packing.grid[0]]
    plain = lens.logits(config, weights, embedding[TOKENS])
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)
    gradients = (torch.autograd.grad(x[-1, 3], embedding) for x in (ours, plain))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_no_normalisation_is_exactly_the_identity(saved, dtype):
    norm = load_model(saved(normalization_type=None), dtype=dtype, device="cpu").decoder.final_norm
    x = torch.logspace(-4, 3.5, 12, dtype=dtype).requires_grad_()
    assert torch.equal(norm(x), x)
    torch.testing.assert_close(torch.autograd.grad(norm(x).sum(), x)[0], torch.ones_like(x))


def test_a_config_object_is_read_without_its_library(saved, monkeypatch):
    folder, name = saved(parallel_attn_mlp=True), "transformer_lens.HookedTransformerConfig"
    with monkeypatch.context() as patch:
        module = types.ModuleType(name)
        module.HookedTransformerConfig = type("HookedTransformerConfig", (), {"__module__": name})
        patch.setitem(sys.modules, "transformer_lens", types.ModuleType("transformer_lens"))
        patch.setitem(sys.modules, name, module)
        config = module.HookedTransformerConfig()
        vars(config).update(lens.CONFIG, parallel_attn_mlp=True)
        (folder / names.CONFIG.filename).write_bytes(pickle.dumps(config))
    assert Graph.of(load_model(folder)) == Graph(2, 3, 12, parallel_attn_mlp=True)


def test_the_tokenizer_is_the_folders_own_or_else_gpt2s(saved):
    folder = saved(d_vocab=50257)
    assert load_model(folder).encode_prompt("Hello") == [50256, 15496]
    tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2", bos_token="!")
    tokenizer.save_pretrained(folder)
    assert load_model(folder).encode_prompt("Hello") == [0, 15496]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"positional_embedding_type": "rotary"}, "positional_embedding_type to 'rotary'"),
        ({"attention_dir": "bidirectional"}, "does not implement"),
        ({"gated_mlp": True}, "gated_mlp"),
        ({"use_qk_norm": True}, "use_qk_norm"),
        ({"d_vocab_out": 3}, "d_vocab_out"),
        ({"act_fn": "solu_ln"}, "act_fn: .*not 'solu_ln'"),
        ({"act_fn": None}, "no act_fn"),
        ({"use_local_attn": True}, "without a window_size"),
        ({"n_layers": 0}, "n_layers: .*greater than 0"),
    ],
)
def test_what_the_config_rules_out_is_refused_without_weights(saved, changes, message):
    folder = saved(**changes)
    (folder / names.WEIGHTS.filename).unlink()
    with pytest.raises(SteelyardError, match=rf"ll_model_cfg\.pkl.*{message}"):
        load_model(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks.1.attn.b_V": None}, r"lacks blocks\.1\.attn\.b_V"),
        ({"unembed.W_U": torch.zeros(40, 12)}, r"shape \[40, 12\].*\[12, 40\]"),
        ({"ln_final.w": torch.full((12,), torch.nan)}, "not finite"),
        ({"blocks.2.attn.b_O": torch.zeros(12)}, r"no place for, such as 'blocks\.2"),
    ],
)
def test_weights_that_do_not_fit_the_config(saved, changes, message):
    with pytest.raises(SteelyardError, match=message):
        load_model(saved(lens.random_weights(lens.CONFIG) | changes))


def test_the_weights_may_lie_beside_the_config(saved):
    folder = saved()
    (folder / names.WEIGHTS.filename).rename(folder / "weights")
    with pytest.raises(SteelyardError, match=r"no ioi_all_splits/.* or ll_model\.pth"):
        load_model(folder)
    (folder / "weights").rename(folder / "ll_model.pth")
    assert load_model(folder).decoder.n_layers == 2


def test_the_name_is_looked_up_in_the_data_folder(saved, tmp_path, monkeypatch):
    saved(folder=tmp_path / names.REPO)
    monkeypatch.setenv("STEELYARD_DATA", str(tmp_path))
    model = load_model("interpbench")
    assert (model.name, model.commit) == ("mib-bench/interpbench", None)


def test_the_hubs_files_come_from_one_commit(saved, server, tmp_path, monkeypatch):
    folder, commit = saved(), "c0ffee12" * 5
    for file in (names.CONFIG, names.WEIGHTS):
        address = f"/{file.repo}/resolve/{commit}/{file.filename}"
        server.files[address] = (folder / file.filename).read_bytes()
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert load_model("interpbench", revision=commit).commit == commit
    with pytest.raises(SteelyardError) as refusal:
        load_model("interpbench")
    for part in ("mib-bench/interpbench/ll_model_cfg.pkl", "404", "STEELYARD_DATA", "--model"):
        assert part in str(refusal.value)
