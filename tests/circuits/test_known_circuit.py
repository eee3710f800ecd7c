"""From files in InterpBench's layout to AUROC, on a model whose circuit is known."""

import json

import pytest
import torch

from steelyard import load_model
from steelyard.circuits import Circuit, Graph, auroc, discover, evaluate, load_circuit, save_circuit
from steelyard.models import names
from tests.support import induction, lens

PAIRS = induction.pairs(4)


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    folder = lens.save(tmp_path_factory.mktemp("known"), induction.CONFIG, induction.weights())
    return load_model(folder, device="cpu")


@pytest.fixture(scope="module")
def truth(known):
    graph = Graph.of(known)
    flags = torch.zeros_like(graph.real)
    for name in induction.TRUE_EDGES:
        flags[graph.edge_index(name)] = True
    return Circuit(graph, flags.float(), flags)


def test_the_model_does_the_task_and_its_distractors_are_alive():
    weights, distractions = induction.weights(), []
    for pair in PAIRS:
        logits = lens.logits(induction.CONFIG, weights, weights["embed.W_E"][list(pair.clean)])[-1]
        assert logits.argmax() == pair.correct
        distractions.append(logits[1])
    assert torch.stack(distractions).std() > 0.01


def test_exact_patching_finds_the_true_edges_and_no_other(cli, known, truth, tmp_path):
    rows, found, true = (tmp_path / name for name in ("rows.jsonl", "found.json", "truth.json"))
    fields = ("clean", "counterfactual", "correct", "incorrect")
    rows.write_text("\n".join(json.dumps({key: getattr(p, key) for key in fields}) for p in PAIRS))
    save_circuit(truth, true)
    inputs = ("--model", known.name, "--task", "custom", "--data", rows)
    assert cli("circuits", "discover", *inputs, "--method", "exact", "--out", found)[0] == 0

    circuit = load_circuit(found)
    assert circuit.top_n(6).edges().keys() == induction.TRUE_EDGES
    assert circuit.scores[truth.in_graph].min() > 1
    assert circuit.scores[~truth.in_graph].abs().max() < 1e-4
    for protocol in ("corrected", "upstream"):
        options = ("--truth", true, "--protocol", protocol, "--json")
        result = json.loads(cli("circuits", "auroc", found, *options)[1])
        assert result["provenance"]["protocol"] == protocol
        assert [result["scores"][name]["value"] for name in ("auroc", "rank_auroc")] == [1, 1]


def test_the_true_edges_alone_do_the_whole_task(known, truth):
    curve = evaluate(known, PAIRS, truth, progress=False).details["curves"]["cpr"]
    # The budgets begin 1, 2, 5 and 11 edges.
    assert curve["faithfulness"] == pytest.approx([0] * 3 + [1] * 7, abs=1e-4)


def test_attribution_blames_no_distractor(known, truth):
    circuit = discover(known, PAIRS, "eap-ig-inputs", progress=False)
    assert circuit.scores[truth.in_graph].max() > 1
    assert circuit.scores[~truth.in_graph].abs().max() < 1e-4


@pytest.mark.filterwarnings("ignore:The model cannot do this task")
def test_ioi_on_files_under_interpbenchs_own_names(cli, truth, tmp_path, monkeypatch):
    # As InterpBench makes it: GPT-2's config, with folded norms, at a smaller size.
    config = lens.CONFIG | {"n_layers": 6, "n_heads": 4, "d_model": 64, "d_head": 16}
    config |= {"d_vocab": 50257, "normalization_type": "LNPre"}
    lens.save(tmp_path / names.REPO, config, lens.random_weights(config))
    save_circuit(truth, tmp_path / names.TRUTH.name)
    monkeypatch.setenv("STEELYARD_DATA", str(tmp_path))

    found, inputs = tmp_path / "found.pt", ("--model", "interpbench", "--data", "starter")
    assert cli("circuits", "discover", *inputs, "--limit", 8, "--out", found)[0] == 0
    result = json.loads(cli("circuits", "auroc", found, "--json")[1])
    assert result["provenance"]["model"] == "mib-bench/interpbench"
    assert result["scores"]["auroc"] == auroc(found, truth).scores["auroc"].model_dump()
