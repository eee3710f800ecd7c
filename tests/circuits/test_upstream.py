"""The product against the values that MIB's own code computed, within their stated tolerances."""

import json

import numpy as np
import pytest
import torch

import steelyard
from steelyard import circuits, tasks
from steelyard.circuits import Circuit, Graph
from steelyard.circuits.engine.batch import PatchSetup
from steelyard.circuits.engine.patching import prepare, run_circuits
from steelyard.circuits.engine.plans import CircuitPlan
from steelyard.tasks.tokens import tokenise
from tests.support.curves import assert_curve

METHODS = ["eap", "eap-ig-inputs"]

# Random models do no task, and four pairs show no clear effect.
pytestmark = pytest.mark.filterwarnings("ignore:.*(cannot do this task|not clearly|favours)")


def assert_scores(ours, stored, batch_size, tolerance):
    wanted = stored * batch_size  # upstream divides each batch's mean by the number of examples
    np.testing.assert_allclose(ours, wanted, atol=tolerance * np.abs(wanted).max(), rtol=0)


def heads_and_input(graph):
    """Upstream scores an MLP by the gradient at its input, so its values check only the rest."""
    return [name[0] != "m" for name in graph.sources]


class TestGpt2:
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
