import json
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import replace

import pytest
import torch

from steelyard import Result, tasks
from steelyard.circuits import Circuit, Graph, discover, evaluate, load_circuit, save_circuit
from steelyard.models import ModelSpec
from tests.support import tiny


@pytest.fixture
def inputs(llama, pairs_file):
    return ["--model", llama.name, "--task", "custom", "--data", pairs_file, "--device", "cpu"]


@pytest.fixture
def circuit_file(llama, tmp_path):
    discover(llama, tiny.task(llama), out=tmp_path / "circuit.pt")
    return tmp_path / "circuit.pt"


@pytest.mark.parametrize("suffix", ["json", "pt"])
def test_discover_writes_what_the_python_call_finds(cli, inputs, llama, tmp_path, suffix):
    path = tmp_path / f"my circuit.{suffix}"
    code, out, _ = cli("circuits", "discover", *inputs, "--method", "EAP", "--out", path, "--json")
    assert code == 0
    assert torch.equal(load_circuit(path).scores, discover(llama, tiny.task(llama), "eap").scores)
    path.unlink()
    assert cli(*shlex.split(json.loads(out)["provenance"]["command"])[1:])[0] == 0
    assert path.exists()


def test_evaluate_prints_saves_and_can_be_repeated(cli, inputs, circuit_file, tmp_path):
    options = ["--out", tmp_path / "r.json", "--limit", 9, "--seed", 3, "--protocol", "upstream"]
    code, out, _ = cli("circuits", "evaluate", circuit_file, *inputs, *options)
    result = Result.load(tmp_path / "r.json")
    assert code == 0
    for score in result.scores.values():
        assert f"{score.value:.4f} [{score.low:.4f}, {score.high:.4f}]" in out
    assert [len(curve["faithfulness"]) for curve in result.details["curves"].values()] == [10, 10]
    assert (result.details["pairs"]["kept"], result.provenance.protocol) == (9, "upstream")
    _, again, _ = cli(*shlex.split(result.provenance.command)[1:], "--json")
    assert Result(**json.loads(again)) == result


@pytest.mark.filterwarnings("ignore:Not held out")
def test_changed_scores_have_no_command(llama, pairs_file, circuit_file):
    pairs, circuit = tasks.load("custom", pairs_file), load_circuit(circuit_file)
    assert str(circuit_file) in evaluate(llama, pairs, circuit_file).provenance.command
    assert (
        evaluate(llama, pairs, replace(circuit, scores=circuit.scores.abs())).provenance.command
        is None
    )


def test_dropped_pairs_are_counted_and_stdout_stays_json(cli, inputs, circuit_file, pairs_file):
    with pairs_file.open("a") as file:
        file.write('{"clean": [1, 2], "counterfactual": [1], "correct": 3, "incorrect": 4}')
    code, out, err = cli("circuits", "evaluate", circuit_file, *inputs, "--json")
    counts = json.loads(out)["details"]["pairs"]
    assert (code, counts["kept"], counts["dropped_indices"]) == (0, 12, {"unequal_length": [12]})
    assert err.startswith("Warning: Dropped 1 of 13 pairs")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate other.pt", "another shape: 2 layers, 4 heads, width 24"),
        ("evaluate absent.pt", "Cannot read absent.pt"),
        ("evaluate cut.pt", "truncated"),
        ("evaluate circuit.pt --out absent/r.json", "there is no folder absent"),
        ("evaluate circuit.pt --report cut.pt/r.html", "Cannot write"),
        ("evaluate circuit.pt --out .", "it is a folder"),
        ("evaluate circuit.json --out ./circuit.json", "also reads or writes it"),
        ("evaluate circuit.pt --out a --report a", "also reads or writes it"),
        ("evaluate circuit.pt --data . --out dev.json", "also reads or writes it"),
        ("evaluate circuit.pt --data ~results.csv", "no file or folder"),
        (f"evaluate circuit.pt --model {'x' * 300}", "neither a folder nor a hub id"),
        ("evaluate circuit.pt --data absent.csv", "no file or folder"),
        ("evaluate circuit.pt --task ioi", "no column 'prompt'"),
        ("evaluate circuit.pt --selection best", "Unknown selection"),
        ("evaluate circuit.pt --protocol paper", "Unknown protocol"),
        ("evaluate circuit.pt --dtype int4", "Unknown dtype"),
        ("evaluate circuit.pt --model bert", "no graph of heads and MLPs in bert"),
        ("discover --out c.csv", "ends in .json or .pt"),
        ("discover --out absent/c.pt", "there is no folder absent"),
        ("discover --out c.pt --method eap-ig-input", "Did you mean 'eap-ig-inputs'"),
    ],
)
def test_a_mistake_gets_one_line_before_the_weights_are_loaded(
    cli, inputs, circuit_file, tmp_path, monkeypatch, command, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ModelSpec, "load", lambda spec: pytest.fail("the weights were loaded"))
    graph = Graph(2, 4, 24)
    save_circuit(Circuit(graph, torch.rand(graph.shape)), "other.pt")
    (tmp_path / "cut.pt").write_bytes(circuit_file.read_bytes()[:500])
    (tmp_path / "dev.json").write_text("{}")
    (tmp_path / "bert").mkdir()
    (tmp_path / "bert/config.json").write_text('{"model_type": "bert"}')
    verb, *rest = command.split()
    code, out, err = cli("circuits", verb, *inputs, *rest)
    assert (code, out) == (2, "")
    assert err.startswith("Error: ")
    assert message in err
    assert err.count("\n") == 1


def test_names_stay_text_in_the_terminal(cli, inputs, circuit_file, pairs_file):
    odd = shutil.copy(pairs_file, pairs_file.with_name("[bold]:smile:.jsonl"))
    assert (
        "[bold]:smile:.jsonl"
        in cli("circuits", "evaluate", circuit_file, *inputs, "--data", odd)[1]
    )


def test_upstreams_example_from_the_installed_command(shared, expected):
    circuit, rows = shared / "data/circuits/ioi-eap-ig.json", expected / "ioi_64.jsonl"
    command = ["circuits", "evaluate", circuit, "--model", "openai-community/gpt2", "--limit", "8"]
    done = subprocess.run(
        [shutil.which("steelyard", path=sysconfig.get_path("scripts")), *command, "--data", rows],
        capture_output=True,
        text=True,
        check=True,
    )
    curves = json.loads((expected / "gpt2_curves.json").read_text())
    assert f"{curves['example__edge__patching__n8__signed']['area_under']:.4f} [" in done.stdout
    assert f"{curves['example__edge__patching__n8__abs']['area_from_1']:.4f} [" in done.stdout
    assert "look reversed" in done.stderr


def test_help_data_and_tasks_load_no_torch():
    script = """
import contextlib, sys, steelyard.cli.main
for arguments in (["--help"], ["circuits", "evaluate", "--help"], ["data", "list"], ["--version"]):
    with contextlib.suppress(SystemExit):
        steelyard.cli.main.main(arguments)
steelyard.tasks.load("ioi", "starter"), steelyard.circuits.view, steelyard.Result
assert "torch" not in sys.modules and "transformers" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(word in done.stdout for word in ("demo", "--selection", "dev.json", "steelyard 0."))


def test_mibs_spellings_of_options(cli, inputs, llama, pairs_file, tmp_path):
    words = ["--steps", 2, "--out", tmp_path / "a.pt", "--json"]
    _, out, _ = cli("circuits", "discover", *inputs, *words)
    assert json.loads(out)["provenance"]["settings"]["steps"] == 2
    words = ["--methods", "random", "--tasks", "custom", "--models", f"net={llama.name}", "--json"]
    _, out, _ = cli("circuits", "run", *words, "--data", pairs_file, "--out", tmp_path / "run")
    assert "random/custom/net/cpr" in json.loads(out)["scores"]
