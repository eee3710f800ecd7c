"""Circuits of GPT-2 against the curves and the cuts that MIB's code computed."""

import json
import warnings
from pathlib import Path

import pytest

from steelyard import SteelyardWarning, circuits, tasks
from tests.support.curves import assert_curve

# Four pairs show no clear effect.
pytestmark = pytest.mark.filterwarnings("ignore:.*(cannot do this task|not clearly|favours)")


@pytest.fixture
def curves(expected):
    return json.loads((expected / "gpt2_curves.json").read_text())


@pytest.fixture
def example(shared):
    return circuits.load_circuit(shared / "data" / "circuits" / "ioi-eap-ig.json")


def check(result, curves, scores, n):
    for name, ranking in (("cpr", "signed"), ("cmd", "abs")):
        wanted = curves[f"{scores}__edge__patching__n{n}__{ranking}"]
        assert_curve(result, name, wanted, 1e-3)
        ours, theirs = result.details["per_example"], wanted["per_example"]
        assert ours["full"] == pytest.approx(theirs["baseline"], abs=1e-3)
        assert ours["empty"] == pytest.approx(theirs["corrupted"], abs=1e-3)
        assert ours[name][3] == pytest.approx(theirs["size_0_01"], abs=1e-3)


@pytest.mark.parametrize("n", [8, 64])
def test_the_example_circuit(gpt2, expected, curves, example, n):
    pairs = tasks.load("ioi", expected / "ioi_64.jsonl", limit=n)
    with pytest.warns(SteelyardWarning, match="signs of the scores look reversed"):
        result = circuits.evaluate(gpt2, pairs, example)
    check(result, curves, "example", n)
    counts = json.loads((expected / "selection.json").read_text())
    assert result.details["curves"]["cpr"]["edges"] == counts["example_topn_signed"]["fully_pruned"]
    assert result.details["curves"]["cmd"]["edges"] == counts["example_topn_abs"]["fully_pruned"]


def test_upstreams_own_scores(gpt2, expected, curves):
    circuit = circuits.load_circuit(expected / "ioi_64_eap_ig_inputs.pt")
    result = circuits.evaluate(gpt2, tasks.load("ioi", expected / "ioi_64.jsonl"), circuit)
    check(result, curves, "own", 64)


def test_zero_ablation(gpt2, expected, curves, example):
    pairs = tasks.load("ioi", expected / "ioi_64.jsonl", limit=4)
    with warnings.catch_warnings(action="ignore", category=SteelyardWarning):
        result = circuits.evaluate(gpt2, pairs, example, ablation="zero")
    assert_curve(result, "cmd", curves["example__edge__zero__n4__abs"], 1e-3)


def test_node_level(gpt2, expected, curves):
    pairs = tasks.load("ioi", expected / "ioi_64.jsonl", limit=4)
    result = circuits.evaluate(gpt2, pairs, expected / "ioi_8_node_eap_ig_inputs.pt")
    assert_curve(result, "cpr", curves["own_node__node__patching__n4__signed"], 1e-3)
    assert_curve(result, "cmd", curves["own_node__node__patching__n4__abs"], 1e-3)


def test_selection(expected, example):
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


def test_json_is_written_as_upstream_wrote_it(example, tmp_path):
    circuits.save_circuit(example, tmp_path / "copy.json")
    theirs = json.loads(Path(example.path).read_text())
    ours = json.loads((tmp_path / "copy.json").read_text())
    assert list(ours["edges"]) == list(theirs["edges"])
    assert ours == theirs
