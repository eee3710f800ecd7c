"""Each layout of sparse autoencoder against its own formula, and masks over their latents."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from steelyard import SteelyardError, causal
from steelyard.causal.autoencoders import Autoencoders
from steelyard.core.executor import using
from steelyard.core.units import Store
from tests.support import planted
from tests.support.server import python_with_hub

LATENTS = 40


def weights(width):
    generator = torch.Generator().manual_seed(0)
    shapes = {"W_enc": (width, LATENTS), "b_enc": (LATENTS,), "W_dec": (LATENTS, width)}
    shapes |= {"b_dec": (width,), "threshold": (LATENTS,)}
    drawn = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return drawn | {"threshold": drawn["threshold"].abs()}


def save_saelens(folder, tensors, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps(settings))
    return folder


def save_gemma_scope(folder, tensors):
    folder.mkdir(parents=True)
    np.savez(folder / "params.npz", **{name: tensor.numpy() for name, tensor in tensors.items()})


def load(model, pattern, layer=1):
    return Autoencoders(str(pattern), model.name).load(model.decoder, layer)


@pytest.fixture
def w(llama):
    return weights(llama.decoder.d_model)


@pytest.fixture
def x(llama):
    return torch.randn(5, llama.decoder.d_model, generator=torch.Generator().manual_seed(1))


def test_gemma_scope(llama, w, x, tmp_path):
    save_gemma_scope(tmp_path / "layer_1" / "width_16k", w)
    save_gemma_scope(tmp_path / "layer_11" / "width_16k", {name: -t for name, t in w.items()})
    sae, before = load(llama, tmp_path), x @ w["W_enc"] + w["b_enc"]
    latents, error = sae.featurize(x)
    torch.testing.assert_close(latents, before * (before > w["threshold"]))
    torch.testing.assert_close(sae.inverse_featurize(latents, error), x, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["standard", "jumprelu", "topk"])
def test_saelens(llama, w, x, tmp_path, architecture):
    hook = "blocks.2.hook_resid_pre"
    save_saelens(tmp_path / hook, w, architecture=architecture, k=3, metadata={"hook_name": hook})
    before = (x - w["b_dec"]) @ w["W_enc"] + w["b_enc"]
    floor = {"standard": 0, "jumprelu": w["threshold"], "topk": before.topk(4).values[:, 3:]}
    wanted = before.relu() * (before > floor[architecture])
    torch.testing.assert_close(load(llama, tmp_path).featurize(x)[0], wanted, atol=1e-4, rtol=0)


def test_dropping_unswapped_latents_changes_nothing(w, x):
    sae, site, kept = causal.SparseAutoencoder(**w), causal.Site(0, "last_token"), [3, 7, 20]
    whole, pruned = causal.Intervention(site, sae, kept), causal.Intervention(site, sae.only(kept))
    assert (whole(x, x.flip(0)) - x).abs().max() > 1
    torch.testing.assert_close(whole(x, x.flip(0)), pruned(x, x.flip(0)), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"b_dec": torch.zeros(3)}, {"apply_b_dec_to_input": False}, r"b_dec is \[3\]"),
        ({"b_enc": torch.full((LATENTS,), torch.nan)}, {}, "not finite"),
        ({}, {"hook_name": "blocks.0.hook_resid_post"}, "not the output of block 1"),
        ({}, {"architecture": "gated"}, "architecture is gated"),
    ],
)
def test_a_wrong_autoencoder_is_named(llama, w, tmp_path, tensors, settings, message):
    with pytest.raises(SteelyardError, match=message) as raised:
        load(llama, save_saelens(tmp_path, w | tensors, **settings))
    assert "sae_weights.safetensors" in str(raised.value)


def test_training_is_not_resumed_with_another_autoencoder(tmp_path, monkeypatch):
    def train():
        causal.train(tmp_path / "model", experiment, "dbm-sae", executor=executor, **options)

    adder = planted.adder().model
    adder.module.save_pretrained(tmp_path / "model")
    adder.tokenizer.save_pretrained(tmp_path / "model")
    rows = {"data": planted.sum_rows(2, seed=1), "train_data": planted.sum_rows(2, seed=2)}
    experiment, w = causal.Experiment("arithmetic", new_tokens=1, **rows), weights(96)
    options = {"sae": save_saelens(tmp_path / "sae", w), "layers": [0], "epochs": 1}
    stored = tmp_path / "checkpoints" / "cells"
    monkeypatch.setenv("STEELYARD_CHECKPOINTS", str(stored.parent))
    monkeypatch.setattr(Store, "forget", lambda *_: None)  # as if each run had been stopped
    with using(None) as executor:
        train()
        train()
        assert len(list(stored.glob("*.json"))) == 1
        save_saelens(tmp_path / "sae", w | {"b_enc": -w["b_enc"]})
        train()
    assert len(list(stored.glob("*.json"))) == 2


def test_from_the_hub(server, w, tmp_path):
    commit, name = "a" * 40, "layer_1/params.npz"
    save_gemma_scope(tmp_path / "layer_1", w)
    listing = [{"type": "file", "path": name, "size": 1, "oid": "0"}]
    server.files["/api/models/lab/saes"] = json.dumps({"id": "lab/saes", "sha": commit}).encode()
    server.files[f"/api/models/lab/saes/tree/{commit}"] = json.dumps(listing).encode()
    server.files[f"/lab/saes/resolve/{commit}/{name}"] = (tmp_path / name).read_bytes()
    program = f"""
from types import SimpleNamespace as Parts
from steelyard.causal.autoencoders import Autoencoders
decoder = Parts(d_model={len(w["b_dec"])}, device="cpu", final_norm=Parts(centred=False))
found = Autoencoders("lab/saes/layer_{{layer}}", "")
print(len(found.load(decoder, 1).b_enc), found.used["1"])
"""
    done = python_with_hub(server, tmp_path / "home", "-c", program)
    assert done.stdout.strip() == f"{LATENTS} {name} at {commit}", done.stderr


def test_a_mask_over_latents_finds_the_carry(tmp_path):
    adder = planted.adder()
    features, names = adder.subspace(""), list(adder.directions)
    zeros = {"b_enc": torch.zeros(len(names)), "b_dec": torch.zeros(len(features))}
    save_saelens(tmp_path, {"W_enc": features, "W_dec": features.T.contiguous(), **zeros})
    rows, train = planted.sum_rows(60, seed=1), planted.sum_rows(400, seed=2)
    experiment = causal.Experiment("arithmetic", None, rows, train_data=train, new_tokens=1)
    sites = {"layers": [0], "positions": ["last"], "epochs": 4}
    trained = causal.train(adder.model, experiment, "DBM+SAE", sae=tmp_path, penalty=0.01, **sites)
    kept = (trained.interventions[0].featurizer.W_dec @ features).argmax(1)
    assert {names[index] for index in kept} == {"carry 0", "carry 1"}
    assert trained.result.scores["best"].value == 1
