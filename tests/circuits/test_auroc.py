import json
import shlex

import numpy as np
import pytest
import torch
from scipy import special, stats

from steelyard import SteelyardError, SteelyardWarning
from steelyard.circuits import Circuit, Graph, auroc, load_circuit, save_circuit
from steelyard.circuits.scoring import RocCurve
from steelyard.models import names

GRAPH = Graph(n_layers=6, n_heads=4, d_model=64)
TRUE = ["input->a0.h1<v>", "a0.h1->a3.h0<k>", "a3.h0->m4", "m4->logits"]


def circuit_of(scores, graph=GRAPH):
    """Only these edges are scored and flagged."""
    values = torch.zeros(graph.shape)
    for name, score in scores.items():
        values[graph.edge_index(name)] = score
    return Circuit(graph, values, values != 0)


@pytest.fixture
def truth():
    return circuit_of(dict.fromkeys(TRUE, 1))


@pytest.fixture
def noisy(truth):
    noise = torch.randn(GRAPH.shape, generator=torch.Generator().manual_seed(0))
    return Circuit(GRAPH, 2 * truth.scores + noise)


@pytest.mark.parametrize("protocol", ["corrected", "upstream"])
def test_upstreams_curve_and_area(expected, protocol):
    folder = expected / "auroc"
    values = json.loads((folder / "values.json").read_text())
    result = auroc(folder / "scores.json", folder / "reference.json", protocol=protocol)
    for key in ("TPR", "FPR", "precision", "recall"):
        assert result.details["roc"][key.lower()] == pytest.approx(values[key])
    assert result.scores["auroc"].value == pytest.approx(values["auroc"])
    assert result.scores["rank_auroc"].value == pytest.approx(values["rank_auroc_not_upstream"])


def test_a_path_counts_only_once_it_reaches_the_input(truth):
    result = auroc(circuit_of(dict.fromkeys(TRUE, -1)), truth)
    roc = result.details["roc"]
    assert roc["edges"][:2] == [0, 0]  # budgets of 2 and 3 edges, for a path of 4
    assert roc["precision"][:2] == [None, None]
    assert roc["tpr"] == [0, 0] + [1] * 8
    assert result.scores["rank_auroc"].model_dump() == {"value": 1, "low": None, "high": None}


def test_the_area_starts_at_the_first_point():
    roc = RocCurve(true=np.array([2, 3, 4]), false=np.array([1, 2, 4]))
    assert roc.area().value == pytest.approx(np.trapezoid([0.5, 0.75, 1], [0.25, 0.5, 1]))


def test_rank_auroc_and_its_interval_against_every_pair_of_edges():
    rng = np.random.default_rng(0)
    is_true = np.arange(200) < 30
    scores = (rng.normal(size=200) + is_true).round()  # many ties
    wins = (1 + np.sign(scores[is_true, None] - scores[~is_true])) / 2
    error = np.hypot(stats.sem(wins.mean(0)), stats.sem(wins.mean(1)))
    area = RocCurve.of_ranking(scores, is_true).area()
    assert area.value == pytest.approx(wins.mean())
    width = np.ptp(special.logit([area.low, area.high])) * area.value * (1 - area.value)
    assert width == pytest.approx(2 * 1.96 * error, rel=1e-3)


@pytest.mark.parametrize("level", ["node", "neuron"])
def test_an_edge_ranks_with_the_weaker_of_its_nodes(level):
    nodes = torch.linspace(0.1, 0.2, GRAPH.shape[0])
    nodes[0], nodes[GRAPH.sources.index("m2")] = torch.nan, -1
    scores = nodes if level == "node" else nodes[:, None] * torch.eye(GRAPH.d_model)[5]
    truth = circuit_of(dict.fromkeys(["input->logits", "input->m2", "m2->logits"], 1))
    result = auroc(Circuit.at_level(GRAPH, level, scores), truth)
    assert result.scores["auroc"].value == result.scores["rank_auroc"].value == 1
    assert result.provenance.settings["level"] == level


def test_what_has_no_curve_is_refused(noisy, truth):
    for circuit, known, message in (
        (noisy, noisy, "marks no edge"),
        (noisy, Circuit(GRAPH, noisy.scores, GRAPH.real), "marks every edge"),
        (noisy, circuit_of({"input->logits": 1}, Graph(2, 4, 64)), "truth for one of 2 layers"),
        (Circuit(GRAPH, torch.zeros(GRAPH.shape), truth.in_graph), truth, "no ranking"),
    ):
        with pytest.raises(SteelyardError, match=message):
            auroc(circuit, known)


def test_true_edges_that_pruning_would_drop_are_pointed_out(noisy):
    with pytest.warns(SteelyardWarning, match="1 of the true edges"):
        auroc(noisy, circuit_of(dict.fromkeys([*TRUE, "m0->m1"], 1)))


def test_the_command_and_the_one_that_it_records(cli, noisy, truth, tmp_path):
    file, known, out, report = (tmp_path / n for n in ("a.pt", "t.json", "r.json", "r.html"))
    save_circuit(noisy, file)
    save_circuit(truth, known)
    arguments = ("circuits", "auroc", file, "--truth", known)
    status, printed, _ = cli(*arguments, "--out", out, "--report", report)
    saved = json.loads(out.read_text())
    assert status == 0
    assert f"{auroc(noisy, truth).scores['auroc'].value:.4f}" in printed
    assert "False positive rate" in report.read_text()
    assert json.loads(cli(*shlex.split(saved["provenance"]["command"])[1:], "--json")[1]) == saved
    assert cli(*arguments, "--out", known)[0] == 2
    assert auroc(file, load_circuit(known).top_n(100)).provenance.command is None


def test_the_truth_is_interpbenchs_by_default(noisy, truth, tmp_path, monkeypatch):
    path = tmp_path / names.TRUTH.name
    path.parent.mkdir(parents=True)
    save_circuit(truth, path)
    monkeypatch.setenv("STEELYARD_DATA", str(tmp_path))
    result = auroc(noisy)
    assert (result.scores, result.provenance.data) == (auroc(noisy, truth).scores, "official")
