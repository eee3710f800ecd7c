"""The product against the values that MIB's own code computed, within their stated tolerances."""

import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import steelyard
from steelyard import SteelyardWarning, circuits, tasks
from steelyard.circuits import Circuit, Graph
from steelyard.circuits.engine.batch import PatchSetup
from steelyard.circuits.engine.patching import CircuitPlan, prepare, run_circuits
from steelyard.tasks.tokens import tokenise

METHODS = ["eap", "eap-ig-inputs"]

# Random models do no task, and four pairs show no clear effect.
pytestmark = pytest.mark.filterwarnings("ignore:.*(cannot do this task|not clearly|favours)")


def assert_curve(result, name, wanted, metric_tolerance):
    curve, ends = result.details["curves"][name], result.details["metric"]
    assert ends["full"]["value"] == pytest.approx(wanted["baseline"], abs=metric_tolerance)
    assert ends["empty"]["value"] == pytest.approx(wanted["corrupted"], abs=metric_tolerance)
    assert curve["metric"] == pytest.approx(wanted["circuit_metric"], abs=metric_tolerance)
    assert curve["faithfulness"] == pytest.approx(wanted["faithfulnesses"], abs=1e-3)
    assert curve["average"] == pytest.approx(wanted["average"], abs=1e-3)
    area = wanted["area_under" if name == "cpr" else "area_from_1"]
    assert result.scores[name].value == pytest.approx(area, abs=1e-3)


def assert_scores(ours, stored, batch_size, tolerance):
    wanted = stored * batch_size  # upstream divides each batch's mean by the number of examples
    np.testing.assert_allclose(ours, wanted, atol=tolerance * np.abs(wanted).max(), rtol=0)


def heads_and_input(graph):
    """Upstream scores an MLP by the gradient at its input, so its values check only the rest."""
    return [name[0] != "m" for name in graph.sources]


class TestGpt2:
    @pytest.fixture
    def curves(self, expected):
        return json.loads((expected / "gpt2_curves.json").read_text())

    @pytest.fixture
    def example(self, shared):
        return circuits.load_circuit(shared / "data" / "circuits" / "ioi-eap-ig.json")

    def check(self, result, curves, scores, n):
        for name, ranking in (("cpr", "signed"), ("cmd", "abs")):
            wanted = curves[f"{scores}__edge__patching__n{n}__{ranking}"]
            assert_curve(result, name, wanted, 1e-3)
            ours, theirs = result.details["per_example"], wanted["per_example"]
            assert ours["full"] == pytest.approx(theirs["baseline"], abs=1e-3)
            assert ours["empty"] == pytest.approx(theirs["corrupted"], abs=1e-3)
            assert ours[name][3] == pytest.approx(theirs["size_0_01"], abs=1e-3)

    @pytest.mark.parametrize("n", [8, 64])
    def test_the_example_circuit(self, gpt2, expected, curves, example, n):
        pairs = tasks.load("ioi", expected / "ioi_64.jsonl", limit=n)
        with pytest.warns(SteelyardWarning, match="signs of the scores look reversed"):
            result = circuits.evaluate(gpt2, pairs, example)
        self.check(result, curves, "example", n)
        counts = json.loads((expected / "selection.json").read_text())
        assert (
            result.details["curves"]["cpr"]["edges"]
            == counts["example_topn_signed"]["fully_pruned"]
        )
        assert (
            result.details["curves"]["cmd"]["edges"] == counts["example_topn_abs"]["fully_pruned"]
        )

    def test_upstreams_own_scores(self, gpt2, expected, curves):
        circuit = circuits.load_circuit(expected / "ioi_64_eap_ig_inputs.pt")
        result = circuits.evaluate(gpt2, tasks.load("ioi", expected / "ioi_64.jsonl"), circuit)
        self.check(result, curves, "own", 64)

    @pytest.mark.parametrize("method", METHODS)
    @pytest.mark.parametrize(("n", "batch_size"), [(8, 8), (64, 16)])
    def test_edge_scores(self, gpt2, expected, method, n, batch_size):
        pairs = tasks.load("ioi", expected / "ioi_64.jsonl", limit=n)
        key = f"edge__{method.replace('-', '_')}__n{n}_b{batch_size}"
        stored = np.load(expected / "gpt2_scores.npz")[key]
        assert_scores(
            circuits.discover(gpt2, pairs, method).scores.numpy(), stored, batch_size, 1e-3
        )

    @pytest.mark.parametrize(("method", "key"), [("nap", "eap"), ("nap-ig", "eap_ig_inputs")])
    def test_node_scores(self, gpt2, expected, method, key):
        found = circuits.discover(
            gpt2, tasks.load("ioi", expected / "ioi_64.jsonl", limit=8), method
        )
        stored = np.load(expected / "gpt2_scores.npz")[f"node__{key}__n8_b8"]
        rows = heads_and_input(found.graph)
        assert_scores(found.scores_at("node").numpy()[rows], stored[rows], 8, 1e-3)

    def test_information_flow_routes(self, gpt2, expected):
        pairs = tasks.load("ioi", expected / "ioi_64.jsonl", limit=4)
        stored = np.load(expected / "gpt2_scores.npz")["edge__ifr__n4_b1"]
        assert_scores(circuits.discover(gpt2, pairs, "ifr").scores.numpy(), stored, 1, 1e-3)

    def test_zero_ablation(self, gpt2, expected, curves, example):
        pairs = tasks.load("ioi", expected / "ioi_64.jsonl", limit=4)
        with warnings.catch_warnings(action="ignore", category=SteelyardWarning):
            result = circuits.evaluate(gpt2, pairs, example, ablation="zero")
        assert_curve(result, "cmd", curves["example__edge__zero__n4__abs"], 1e-3)

    def test_node_level(self, gpt2, expected, curves):
        pairs = tasks.load("ioi", expected / "ioi_64.jsonl", limit=4)
        result = circuits.evaluate(gpt2, pairs, expected / "ioi_8_node_eap_ig_inputs.pt")
        assert_curve(result, "cpr", curves["own_node__node__patching__n4__signed"], 1e-3)
        assert_curve(result, "cmd", curves["own_node__node__patching__n4__abs"], 1e-3)

    def test_selection(self, expected, example):
        wanted = json.loads((expected / "selection.json").read_text())
        assert set(example.top_n(32).edges()) == set(wanted["example_top32_abs_fully_pruned"])
        for key, select in {
            "example_topn_signed": lambda n: example.top_n(n, absolute=False),
            "example_topn_abs": example.top_n,
            "example_greedy_abs": example.greedy,
        }.items():
            chosen = [select(n) for n in wanted[key]["requested"]]
            assert [int(c.in_graph.sum()) for c in chosen] == wanted[key]["fully_pruned"]
            if "nodes_fully_pruned" in wanted[key]:
                assert [int(c.nodes_in_graph.sum()) for c in chosen] == wanted[key][
                    "nodes_fully_pruned"
                ]

    def test_json_is_written_as_upstream_wrote_it(self, example, tmp_path):
        circuits.save_circuit(example, tmp_path / "copy.json")
        theirs = json.loads(Path(example.path).read_text())
        ours = json.loads((tmp_path / "copy.json").read_text())
        assert list(ours["edges"]) == list(theirs["edges"])
        assert ours == theirs


@pytest.mark.parametrize(
    "name", ["ioi_64_eap_ig_inputs.pt", "ioi_8_node_eap_ig_inputs.pt", "tiny_gpt2/neuron_level.pt"]
)
def test_pt_files_come_back_whole_through_json(expected, tmp_path, name):
    circuit = circuits.load_circuit(expected / name)
    for copy in (tmp_path / "copy.json", tmp_path / "copy.pt"):
        circuits.save_circuit(circuit, copy)
        circuit = circuits.load_circuit(copy)
    theirs, ours = torch.load(expected / name), torch.load(copy)
    theirs["edges_in_graph"] &= circuit.graph.real  # upstream also flags edges that do not exist
    assert ours.keys() == theirs.keys()
    for key, value in theirs.items():
        assert torch.equal(ours[key], value) if torch.is_tensor(value) else ours[key] == value


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "gemma2"])
class TestTinyModels:
    @pytest.fixture(autouse=True)
    def load(self, expected, family):
        folder = expected / f"tiny_{family}"
        self.model = steelyard.load_model(folder)
        self.graph = Graph.of(self.model)
        self.pairs = tasks.load("custom", folder / "examples.jsonl")
        self.arrays = np.load(folder / "scores.npz")
        self.values = json.loads((folder / "values.json").read_text())

    @pytest.mark.parametrize("mask", ["mask0", "mask1", "mask2"])
    def test_masks(self, mask):
        plan = CircuitPlan.of(self.graph, torch.tensor(self.arrays[mask]))
        tokens = tokenise(self.model, self.pairs).kept
        metric = run_circuits(
            prepare(PatchSetup(self.model.decoder), tokens), [plan], lambda share: None
        )
        assert plan.n_edges == self.values[mask]["edges_after_pruning"]
        assert metric[:, 0].tolist() == pytest.approx(self.values[mask]["patching"], abs=1e-4)

    def test_curves(self):
        circuit = Circuit(self.graph, self.arrays["edge__eap_ig_inputs"])
        result = circuits.evaluate(self.model, self.pairs, circuit)
        assert_curve(result, "cpr", self.values["edge__patching__signed"], 1e-4)
        assert_curve(result, "cmd", self.values["edge__patching__abs"], 1e-4)
        greedy = circuits.evaluate(self.model, self.pairs, circuit, selection="greedy")
        assert_curve(greedy, "cmd", self.values["edge__patching__abs__greedy"], 1e-4)

    def test_zero_ablation(self):
        circuit = Circuit(self.graph, self.arrays["edge__eap_ig_inputs"])
        result = circuits.evaluate(self.model, self.pairs, circuit, ablation="zero")
        assert_curve(result, "cmd", self.values["edge__zero__abs"], 1e-3)

    @pytest.mark.parametrize("level", ["node", "neuron"])
    def test_levels(self, level):
        circuit = Circuit.at_level(self.graph, level, self.arrays[f"{level}__eap_ig_inputs"])
        result = circuits.evaluate(self.model, self.pairs, circuit)
        assert_curve(result, "cmd", self.values[f"{level}__patching__abs"], 1e-4)

    @pytest.mark.parametrize(
        ("method", "ablation", "key"),
        [
            ("eap", "patching", "eap"),
            ("eap", "zero", "eap_zero"),
            ("eap-ig-inputs", "patching", "eap_ig_inputs"),
            ("clean-corrupted", "patching", "clean_corrupted"),
        ],
    )
    def test_gradient_scores(self, family, method, ablation, key):
        ours = circuits.discover(self.model, self.pairs, method, ablation=ablation).scores.numpy()
        # Upstream's scores of Gemma-2's heads are wrong; finite differences check ours.
        rows = [family != "gemma2" or name[0] != "a" for name in self.graph.sources]
        assert_scores(ours[rows], self.arrays[f"edge__{key}"][rows], 4, 1e-4)

    @pytest.mark.parametrize("method", ["exact", "ifr"])
    def test_scores_that_need_no_gradient(self, method):
        ours = circuits.discover(self.model, self.pairs, method).scores.numpy()
        assert_scores(ours, self.arrays[f"edge__{method}"], 1, 1e-4)

    @pytest.mark.parametrize(
        ("level", "method"),
        [("node", "eap"), ("node", "eap-ig-inputs"), ("neuron", "eap-ig-inputs")],
    )
    def test_node_and_neuron_scores(self, level, method):
        ours = circuits.discover(self.model, self.pairs, method, level=level).scores_at(level)
        stored, rows = (
            self.arrays[f"{level}__{method.replace('-', '_')}"],
            heads_and_input(self.graph),
        )
        assert_scores(ours.numpy()[rows], stored[rows], 4, 1e-4)
