"""`check_model` on folders and on a hub that runs on loopback."""

import json
import shutil

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from steelyard.core.errors import SteelyardError
from steelyard.robustness import check_model
from tests.support import tiny
from tests.support.server import publish

COMMIT = "c" * 40
TEXT = "A tiny model with random weights, made for tests. " * 5
CARD = f"---\nlicense: mit\n---\n# Tiny\n{TEXT}\n"


@pytest.fixture(scope="module")
def complete(tmp_path_factory):
    folder = tmp_path_factory.mktemp("complete")
    tiny.build("llama").save_pretrained(folder)
    words = Tokenizer(WordLevel({"?": 0, "yes": 1, "no": 2}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    (folder / "README.md").write_text(CARD)
    return folder


@pytest.fixture
def folder(complete, tmp_path):
    return shutil.copytree(complete, tmp_path / "model")


def _not_passed(details):
    checks = details["checks"].items()
    return {name: check["status"] for name, check in checks if check["status"] != "passed"}


def _failures(folder, revision=None):
    checks = check_model(folder, revision).details["checks"].items()
    return {name: check["message"] for name, check in checks if check["status"] == "failed"}


def _edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_complete_folder(folder, cli, tmp_path):
    status, out, _ = cli("robustness", "check", folder, "--json", "--report", tmp_path / "r.html")
    details = json.loads(out)["details"]
    assert (status, _not_passed(details)) == (0, {"public": "skipped"})
    assert details["parameters"] == tiny.build("llama").num_parameters()
    assert "Has an open licence" in (tmp_path / "r.html").read_text()


def test_a_failure_shows_the_table_and_exits_with_2(folder, cli):
    (folder / "README.md").unlink()
    status, out, error = cli("robustness", "check", folder)
    assert status == 2
    assert "There is no README.md." in out
    assert "fails 2 of the 6 checks: licence, model card" in " ".join(error.split())


@pytest.mark.parametrize(
    ("files", "check"),
    [("config.json", "loads"), ("tokenizer*", "loads"), ("*.safetensors", "safetensors")],
)
def test_missing_files(folder, files, check):
    for path in folder.glob(files):
        path.unlink()
    assert set(_failures(folder)) == {check}


@pytest.mark.parametrize(
    ("file", "check"),
    [("config.json", "loads"), ("tokenizer.json", "loads"), ("model.safetensors", "safetensors")],
)
def test_files_that_were_cut_short(folder, file, check):
    (folder / file).write_bytes((folder / file).read_bytes()[:-20])
    assert set(_failures(folder)) == {check}


def test_pickled_weights(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "There is pytorch_model.bin" in _failures(folder)["safetensors"]


def test_shards(folder):
    (folder / "model.safetensors").unlink()
    model = tiny.build("llama")
    model.save_pretrained(folder, max_shard_size="20KB")
    assert check_model(folder).details["parameters"] == model.num_parameters()
    shard = min(folder.glob("model-*"))
    shard.unlink()
    assert shard.name in _failures(folder)["safetensors"]


def test_remote_code_is_reported_and_not_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    _edit(folder / "config.json", auto_map={"AutoConfig": "own.Config"})
    assert not _failures(folder)  # transformers has classes of its own for a llama
    _edit(folder / "config.json", model_type="own")
    assert set(_failures(folder)) == {"loads", "no_remote_code"}
    assert not (folder / "ran").exists()


def test_an_adapter_is_checked_with_its_base(folder, tmp_path, hub):
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": str(folder)}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    (adapter / "README.md").write_text(CARD)
    assert set(_failures(adapter)) == {"safetensors"}
    shutil.copy(folder / "model.safetensors", adapter / "adapter_model.safetensors")
    assert not _failures(adapter)
    assert check_model(adapter).details["parameters"] == check_model(folder).details["parameters"]

    publish(hub, "lab/on-a-folder", adapter, COMMIT)
    assert set(_failures("lab/on-a-folder", "main")) == {"loads"}
    _edit(adapter / "adapter_config.json", base_model_name_or_path="lab/base")
    publish(hub, "lab/adapter", adapter, COMMIT)
    (folder / "model.safetensors").unlink()
    publish(hub, "lab/base", folder, "b" * 40)
    assert "Its base, lab/base" in _failures("lab/adapter", "main:main")["safetensors"]
    commit = check_model("lab/adapter", "main:main").provenance.model_commit
    assert commit == f"{COMMIT}:{'b' * 40}"


def test_a_hub_adapter_cannot_look_for_its_base_with_our_token(tmp_path, hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "operator")
    (adapter := tmp_path / "adapter").mkdir()
    config = {"peft_type": "LORA", "base_model_name_or_path": "lab/secret"}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    publish(hub, "entrant/adapter", adapter, COMMIT)
    assert "Cannot read lab/secret" in _failures("entrant/adapter", "main")["loads"]
    sent = {("lab/secret" in path, token) for _, path, token in hub.requests}
    assert sent == {(False, "Bearer operator"), (True, None)}


def test_a_model_that_cannot_generate(folder):
    (folder / "config.json").write_text('{"model_type": "vit"}')
    assert "loads" in _failures(folder)


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ("license: Apache-2.0", "passed"),
        ("license: [mit, cc-by-sa-4.0]", "passed"),
        ("license: cc-by-nc-4.0", "review"),
        ("license: llama3.1", "review"),
        ("license: other\nlicense_name: house-rules", "review"),
        ("license: unknown", "failed"),
        ("language: en", "failed"),
        ("license: [mit", "failed"),
    ],
)
def test_licences(folder, header, status):
    (folder / "README.md").write_text(f"---\n{header}\n---\n{TEXT}")
    assert check_model(folder).details["checks"]["licence"]["status"] == status


@pytest.mark.parametrize(
    "text", ["# Tiny", f"<!-- {TEXT} -->", TEXT + "\n- Made by: [More Information Needed]" * 9]
)
def test_a_card_that_is_not_filled_in(folder, text):
    (folder / "README.md").write_text(f"---\nlicense: mit\n---\n{text}")
    assert set(_failures(folder)) == {"model_card"}


def test_a_card_saved_on_windows(folder):
    (folder / "README.md").write_text(CARD, encoding="utf-8-sig", newline="\r\n")
    assert not _failures(folder)


def test_what_is_not_a_model(folder):
    with pytest.raises(SteelyardError, match="is a file"):
        check_model(folder / "config.json")
    with pytest.raises(SteelyardError, match="has no revision"):
        check_model(folder, "main")
    with pytest.raises(SteelyardError, match="neither a folder nor a hub id"):
        check_model(folder / "absent")


def test_on_the_hub(folder, hub):
    for repo, flags in {"open": {}, "private": {"private": True}, "gated": {}}.items():
        publish(hub, f"lab/{repo}", folder, COMMIT)
        address = f"/api/models/lab/{repo}/revision/main"
        listing = json.loads(hub.files[address]) | flags
        listing["safetensors"] = {"parameters": {"F32": 1234}, "total": 1234}
        hub.files[address] = json.dumps(listing).encode()
    hub.files = {path: data for path, data in hub.files.items() if "gated/res" not in path}
    public, private, gated = (
        check_model(f"lab/{name}", "main") for name in ("open", "private", "gated")
    )

    assert _not_passed(public.details) == {}
    assert (public.details["parameters"], public.provenance.model_commit) == (1234, COMMIT)
    assert _not_passed(private.details) == {"public": "failed"}
    unread = dict.fromkeys(["loads", "no_remote_code", "licence", "model_card"], "skipped")
    assert _not_passed(gated.details) == {"public": "failed", **unread}
    with pytest.raises(SteelyardError, match="Cannot read lab/absent at revision main on the hub"):
        check_model("lab/absent", "main")
    assert not [path for _, path, _ in hub.requests if path.endswith(".safetensors")]
