import json

import steelyard


def test_the_doctor_reads_the_caches_and_asks_no_server(cli, server, tmp_path, monkeypatch):
    for name, file in [("whole", "model.safetensors"), ("begun", "config.json")]:
        snapshot = tmp_path / "hub" / f"models--lab--{name}" / "snapshots" / ("a" * 40)
        snapshot.mkdir(parents=True)
        (snapshot / file).write_bytes(bytes(100))
    variables = {"HF_TOKEN": "hf_secret", "STEELYARD_SANDBOX": "absent", "STEELYARD_DATA": "gone"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    hub = {
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
    }
    for name, value in hub.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    code, out, _ = cli("doctor", "--out", "found.json")
    saved = (tmp_path / "found.json").read_text()
    found = json.loads(saved)["details"]
    assert (code, server.requests) == (0, [])
    assert found["models"] == [
        {"name": "lab/begun", "bytes": 100, "weights": False},
        {"name": "lab/whole", "bytes": 100, "weights": True},
    ]
    assert found["data"]["ioi"] == {"files": 3, "here": 0}
    assert 0 < found["memory"]["available"] <= found["memory"]["total"]
    assert found["hub"]["token"]
    assert "hf_secret" not in saved + out
    assert "names absent, which is not a program" in out
    assert "gone, which is not a folder" in out
    models = steelyard.app.MachineCheck.load("found.json").to_frame("models")
    assert list(models["weights"]) == [False, True]


def test_the_data_listing_is_a_table():
    files = steelyard.app.list_data().to_frame("files")
    assert (files["dataset"] == "ioi").sum() == 3
