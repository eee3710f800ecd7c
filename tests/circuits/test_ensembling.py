import json
import shlex

import pytest
import torch

from steelyard import Result
from steelyard.circuits import Circuit, Graph, ensemble, load_circuit, save_circuit
from steelyard.core.errors import SteelyardError, SteelyardWarning

GRAPH = Graph(1, 2, 3)  # input, a0.h0, a0.h1, m0
NAN = float("nan")


def nodes(*scores):
    return Circuit.at_level(GRAPH, "node", torch.tensor(scores, dtype=torch.float32))


def noise(seed, level="edge", graph=GRAPH):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randn(graph.shape_at(level), generator=generator)
    scores[0], scores[1] = 2, -2  # methods that agree on something, as real ones do
    return Circuit.at_level(graph, level, scores)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        # The mean magnitudes are 2 and 200.
        ({}, [1.25, -1, 0.75, 1]),
        ({"weights": [3, 1]}, [1.625, -0.75, 0.375, 1.25]),
        ({"scale": "none"}, [52, -150.5, 150, 51.5]),
        # In quarters, the ranks are 4, 2, 0, 3 and 1.5, 3.5, 3.5, 1.5.
        ({"scale": "rank"}, [5.5 / 8, -5.5 / 8, 3.5 / 8, 4.5 / 8]),
    ],
)
def test_the_mean_by_hand(options, expected):
    found = ensemble([nodes(4, -1, 0, 3), nodes(100, -300, 300, 100)], **options)
    assert found.scores_at("node").tolist() == pytest.approx(expected)


@pytest.mark.parametrize("level", ["edge", "node", "neuron"])
@pytest.mark.parametrize("scale", ["magnitude", "rank"])
def test_a_members_units_do_not_matter(level, scale):
    first, second = noise(0, level), noise(4, level)
    larger = Circuit.at_level(GRAPH, level, 1e6 * second.scores_at(level))
    one, other = (ensemble([first, member], scale=scale) for member in (second, larger))
    assert one.level == level
    torch.testing.assert_close(one.scores_at(level), other.scores_at(level))


def test_ranks_keep_a_strong_node_whose_sign_is_in_dispute():
    found = ensemble([nodes(9, 1, -2, NAN), nodes(-6, 4, -5, NAN)], scale="rank")
    assert found.scores_at("node").tolist() == pytest.approx([1, 1 / 3, -2 / 3, NAN], nan_ok=True)


def test_edges_that_are_not_real_do_not_dilute_the_scale():
    found = ensemble([noise(0), noise(0)])
    assert found.scores[GRAPH.real].abs().mean() == pytest.approx(1)


def test_a_node_is_averaged_over_the_members_that_score_it():
    found = ensemble([nodes(NAN, NAN, 1, 3), nodes(NAN, 6, 3, 1)], scale="none")
    assert found.scores_at("node").tolist() == pytest.approx([NAN, 6, 2, 2], nan_ok=True)


def test_levels_meet_at_the_nodes():
    edges, neurons, own = noise(0), noise(4, "neuron"), nodes(1, -1, 2, 3)
    with pytest.raises(SteelyardError, match="--level node"):
        ensemble([edges, neurons])
    found = ensemble([edges, neurons, own], level="node", scale="none")
    sums = edges.scores.sum(1) + neurons.scores_at("neuron").sum(1) + own.scores_at("node")
    torch.testing.assert_close(found.scores_at("node"), sums / 3)


@pytest.mark.parametrize(
    ("second", "message"), [((-4, 2, -1, -2), "signs reversed"), ((4, 1, 1, 3), "no negative")]
)
def test_members_that_work_against_each_other(second, message):
    with pytest.warns(SteelyardWarning, match=message):
        ensemble([nodes(4, -1, 0, 3), nodes(*second)])


@pytest.mark.parametrize(
    ("members", "options", "message"),
    [
        ([noise(0)], {}, "at least two"),
        (noise(0), {}, "a list of circuits"),
        ([noise(0), noise(1, graph=Graph(2, 2, 3))], {}, "1 layers.*2 layers"),
        ([noise(0), Circuit(GRAPH, torch.zeros(GRAPH.shape), GRAPH.real)], {}, "ranks no edges"),
        ([noise(0), noise(1, "node")], {"level": "edge"}, "ranks no edges"),
        ([noise(0), Circuit(GRAPH, -noise(0).scores)], {}, "cancel"),
        ([nodes(1, 2, 3, 4), nodes(1, 2, 3, float("inf"))], {}, "infinite"),
        ([noise(0), noise(1)], {"weights": [1]}, "2 positive weights"),
        ([noise(0), noise(1)], {"weights": [1, 0]}, "2 positive weights"),
        ([noise(0), noise(1)], {"weights": [1, NAN]}, "weights should be a finite number"),
        ([noise(0), noise(1)], {"scale": "z"}, "Unknown scale"),
    ],
)
def test_what_cannot_be_averaged(members, options, message):
    with pytest.raises(SteelyardError, match=message):
        ensemble(members, **options)


def test_the_command_writes_the_ensemble_and_can_be_repeated(cli, tmp_path):
    files, out = [tmp_path / method / "importances.json" for method in "ab"], tmp_path / "both.pt"
    for seed, file in zip((0, 4), files, strict=True):
        file.parent.mkdir()
        save_circuit(noise(seed), file)
    options = ["--out", out, "--weight", 1, "--weight", 3, "--scale", "rank"]
    code, text, _ = cli("circuits", "ensemble", *files, *options, "--json")
    result = Result(**json.loads(text))
    assert code == 0
    assert [(m["name"], m["weight"]) for m in result.details["members"]] == [
        ("a", pytest.approx(0.25)),
        ("b", pytest.approx(0.75)),
    ]
    out.unlink()
    _, text, _ = cli(*shlex.split(result.provenance.command)[1:], "--report", tmp_path / "r.html")
    assert "Ensemble of 2 circuits" in text
    expected = ensemble([noise(0), noise(4)], weights=[1, 3], scale="rank")
    assert torch.equal(load_circuit(out).scores, expected.scores)

    result.save(tmp_path / "result.json")
    for arguments, message in (
        ([*files, "--out", files[0]], "also reads"),
        ([files[0], tmp_path / "result.json", "--out", out], "is a saved Result"),
    ):
        code, _, error = cli("circuits", "ensemble", *arguments)
        assert (code, message in error) == (2, True)
