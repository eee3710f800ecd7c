import json

from tests.support.server import python_with_hub


def test_the_doctor_reads_the_caches_and_asks_no_server(server, tmp_path):
    for name, file in [("whole", "model.safetensors"), ("begun", "config.json")]:
        snapshot = tmp_path / "hub" / f"models--lab--{name}" / "snapshots" / ("a" * 40)
        snapshot.mkdir(parents=True)
        (snapshot / file).write_bytes(bytes(100))
    variables = {"HF_TOKEN": "hf_secret", "STEELYARD_SANDBOX": "absent", "STEELYARD_DATA": "gone"}
    command = ("-m", "steelyard", "doctor", "--out", "found.json")
    done = python_with_hub(server, tmp_path, *command, **variables)
    saved = (tmp_path / "found.json").read_text()
    found = json.loads(saved)["details"]
    assert (done.returncode, server.requests) == (0, [])
    assert found["models"] == [
        {"name": "lab/begun", "bytes": 100, "weights": False},
        {"name": "lab/whole", "bytes": 100, "weights": True},
    ]
    assert found["data"]["ioi"] == {"files": 3, "here": 0}
    assert 0 < found["memory"]["available"] <= found["memory"]["total"]
    assert found["hub"]["token"]
    assert "hf_secret" not in saved + done.stdout
    assert "names absent, which is not a program" in done.stdout
    assert "gone, which is not a folder" in done.stdout
