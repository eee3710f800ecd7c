"""Telling one model's weights from another's."""

import hashlib
import json
import os
import shutil

import pytest
import torch

from steelyard import SteelyardError, load_model
from steelyard.models import ModelSpec, identity, names
from steelyard.models.generation import LocalModel
from steelyard.models.identity import pin, weights_id
from tests.support import lens, talkers


@pytest.fixture
def folder(tmp_path):
    return talkers.save("llama", tmp_path / "model")


def test_a_hub_model_is_known_by_its_commit(gpt2):
    spec = ModelSpec("gpt2")
    assert weights_id(spec) == f"openai-community/gpt2@{gpt2.commit}"
    assert pin(spec).spec.revision == gpt2.commit


def test_a_folder_keeps_the_id_under_which_responses_were_stored(folder, tmp_path):
    files = ["config.json", "generation_config.json", "model.safetensors"]
    files += ["tokenizer.json", "tokenizer_config.json"]
    hashes = [[name, hashlib.sha256((folder / name).read_bytes()).hexdigest()] for name in files]
    stored = hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:32]
    assert LocalModel(folder).identity()["weights"] == stored
    assert weights_id(ModelSpec(str(shutil.copytree(folder, tmp_path / "copy")))) == stored


def test_a_large_file_is_read_again_only_after_a_write(folder, tmp_path, monkeypatch):
    weights, spec, read = folder / "model.safetensors", ModelSpec(str(folder)), []
    uncached, file_hash = weights_id(spec), identity.file_hash
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(identity, "_LARGE_FILE_BYTES", weights.stat().st_size)
    monkeypatch.setattr(identity, "file_hash", lambda path: read.append(path) or file_hash(path))

    def in_a_new_process():
        identity._hash_large_file.cache_clear()
        return weights_id(spec), read.count(weights)

    assert in_a_new_process() == in_a_new_process() == (uncached, 1)
    (record,) = (tmp_path / "cache" / "hashes").iterdir()
    record.write_text("damaged")
    assert in_a_new_process() == (uncached, 2)

    old = weights.stat()
    while weights.stat().st_ctime_ns == old.st_ctime_ns:  # the clock moves in ticks
        weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\0")
    os.utime(weights, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert weights_id(spec) != uncached


@pytest.mark.parametrize("name", ["config.json", "merges.txt"])
def test_files_that_change_during_a_run_are_refused(folder, name):
    pinned = pin(ModelSpec(str(folder)))
    with (folder / name).open("a") as file:
        file.write("\n")
    assert pin(pinned.spec).key != pinned.key
    with pytest.raises(SteelyardError, match="changed during the run"):
        pinned.load()


def test_transformer_lens_files_are_known_by_their_weights(tmp_path):
    def ids(weights):
        folder = str(lens.save(tmp_path, lens.CONFIG, weights))
        assert (tmp_path / names.CONFIG.filename).exists()
        return {weights_id(ModelSpec(folder)), weights_id(load_model(folder))}

    weights = lens.random_weights(lens.CONFIG)
    first = ids(weights)
    assert first.isdisjoint(ids(weights | {"embed.W_E": weights["embed.W_E"] + 1}))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "edit", [torch.neg, lambda w: w.flip(0), lambda w: w.flip(1)], ids=["sign", "rows", "columns"]
)
def test_a_model_in_memory_is_another_after_its_weights_are_rearranged(folder, dtype, edit):
    model = load_model(folder, dtype=dtype)
    weight, before = model.module.lm_head.weight.data, weights_id(model)
    weight.copy_(edit(weight))
    assert weights_id(model) != before
    weight.copy_(edit(weight))
    assert weights_id(model) == before
