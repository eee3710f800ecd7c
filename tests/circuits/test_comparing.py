import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from steelyard import Result, load_model, tasks
from steelyard.circuits import (
    Circuit,
    Graph,
    compare,
    discover,
    evaluate,
    running,
    save_circuit,
    view,
)
from steelyard.circuits.scoring import SIZES, estimates
from steelyard.core.errors import SteelyardError, SteelyardWarning
from steelyard.core.intervals import difference
from steelyard.models import ModelSpec
from tests.support import tiny

WEIGHTS = np.array([0.0005, 0.002, 0.004, 0.0075, 0.02, 0.04, 0.075, 0.2, 0.4, 0.25])  # trapezoid
any_warning = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")
pytestmark = pytest.mark.filterwarnings("ignore:Not held out")


@pytest.fixture(scope="module")
def pairs(llama):
    return tiny.task(llama, 40)


@pytest.fixture(scope="module")
def found(llama, pairs):
    return {method: discover(llama, pairs, method) for method in ("random", "eap", "eap-ig-inputs")}


@pytest.fixture(scope="module")
def result(llama, pairs, found):
    return compare(list(found.values()), llama, pairs)


@pytest.fixture
def runs(result):
    return {name: Result(**json.loads(json.dumps(r))) for name, r in result.details["runs"].items()}


@pytest.fixture
def files(found, tmp_path):
    for method, circuit in found.items():
        save_circuit(circuit, tmp_path / f"{method}.pt")
    return [tmp_path / "eap.pt", tmp_path / "random.pt"]


@pytest.fixture
def inputs(llama, pairs_file):
    return ["--model", llama.name, "--task", "custom", "--data", pairs_file]


def test_scores_are_those_of_evaluate(llama, pairs, found, result):
    alone = {name: evaluate(llama, pairs, circuit).scores for name, circuit in found.items()}
    for key in ("cpr", "cmd", "cpr_log", "cmd_log"):
        assert result.scores[f"eap/{key}"] == alone["eap"][key]
        expected = alone["eap"][key].value - alone["random"][key].value
        assert result.scores[f"eap - random/{key}"].value == pytest.approx(expected)
    assert len(result.details["differences"]) == 3


def test_intervals_agree_with_a_plain_paired_jackknife(result, runs):
    rows = np.array([np.delete(np.arange(40), left_out) for left_out in range(40)])

    def curve(name, ranking):  # [sizes, pair left out]
        values = {k: np.array(v) for k, v in runs[name].details["per_example"].items()}
        empty, full, cut = (values[k][..., rows].mean(-1) for k in ("empty", "full", ranking))
        return (cut - empty) / (full - empty)

    def check(score, samples):
        error = np.sqrt(39 * samples.var())
        arms = sorted([score["value"] - score["low"], score["high"] - score["value"]])
        lean = 1.45 * abs(stats.skew(samples)) / np.sqrt(40) if error > 1e-9 else 0
        expected = error * (stats.t.ppf(0.975, 39) + np.array([0, lean]))
        assert arms == pytest.approx(expected, abs=1e-6)

    (a, b), (c, d) = ([curve(name, r) for name in ("random", "eap")] for r in ("cpr", "cmd"))
    check(dict(result.scores["eap - random/cpr"]), WEIGHTS @ (b - a))
    check(dict(result.scores["eap - random/cmd"]), WEIGHTS @ (abs(1 - d) - abs(1 - c)))
    for ranking, samples in (("cpr", b - a), ("cmd", d - c)):
        points = result.details["differences"][0]["faithfulness"][ranking]
        for point, at_size in zip(points, samples, strict=True):
            check(point, at_size)


def test_pairing_finds_a_steady_gain_under_large_noise():
    first = np.random.default_rng(0).normal(0, 10, (50, 22))
    first[:, :2] = 0, 1
    second = first + ([0, 0] + [0.01] * 20)
    gain = difference(*(estimates(values, np.arange(50))[0] for values in (first, second)))
    assert (gain.low, gain.high) == pytest.approx((0.00999, 0.00999))


def test_the_table_names_a_winner_only_when_the_interval_does(llama, pairs, found):
    random, eap = (replace(found[name], found_with=frozenset()) for name in ("random", "eap"))
    three = {"random": random, "eap": eap, "again": eap}
    _, grid, overlap = view(compare(three, llama, pairs)).summary
    assert overlap.rows[2] == ["eap and again", "-", "100.0%", "100.0%", "100.0%"]
    assert [(row[0], row[2], row[4]) for row in grid.rows] == [
        ("eap - random", "eap", "eap"),
        ("again - random", "again", "again"),
        ("again - eap", "unclear", "unclear"),
    ]


@pytest.mark.parametrize("ranking", ["cpr", "cmd"])
def test_overlap_agrees_with_sets(found, result, ranking):
    def best(circuit):
        scores = circuit.scores[circuit.graph.real].tolist()
        keys = scores if ranking == "cpr" else list(map(abs, scores))
        return sorted(range(len(keys)), key=lambda edge: -keys[edge])

    first, second = best(found["eap"]), best(found["eap-ig-inputs"])
    overlap = result.details["differences"][2]["overlap"][ranking]
    for i, n in enumerate(int(size * len(first)) for size in SIZES):
        a, b = set(first[:n]), set(second[:n])
        expected = [len(a & b) / n, len(a & b) / len(a | b), n / len(first)] if n else [None] * 3
        assert [overlap[key][i] for key in ("share", "jaccard", "chance")] == expected
        assert overlap["edges"][i] == len(a & b)


def test_overlap_across_levels_weighs_edges_by_their_neurons(llama, pairs, found):
    neurons = discover(llama, pairs, "eap", level="neuron")
    with pytest.warns(SteelyardWarning, match="differ in level"):
        result = compare({"edges": found["eap"], "neurons": neurons}, llama, pairs)
    kept = neurons.top_n(neurons.scores_at("neuron").numel() // 2, prune=False).members()
    edges = found["eap"].top_n(neurons.graph.n_edges // 2, prune=False).in_graph
    expected = ((edges & kept.edges) * kept.neurons.float().mean(1, keepdim=True)).sum()
    assert result.details["differences"][0]["overlap"]["cmd"]["edges"][8] == pytest.approx(expected)
    assert view(result).details[0].layout["xaxis"]["title"]["text"].endswith("edges or neurons")


@any_warning
def test_pairs_are_matched_in_any_order(llama, pairs, found, result, runs):
    backwards = evaluate(llama, pairs[::-1], found["eap"])
    again = compare({"random": runs["random"], "eap": backwards})
    assert dict(again.scores["eap - random/cpr"]) == pytest.approx(
        dict(result.scores["eap - random/cpr"]), abs=0.01
    )


@any_warning
def test_one_pair_gives_no_interval(llama, pairs, found):
    result = compare([found["random"], found["eap"]], llama, pairs[:1])
    assert result.scores["eap - random/cpr"].low is None
    assert view(result).summary[1].rows[0][2] == "unclear"


@pytest.mark.parametrize(
    ("n", "options", "message"),
    [
        (30, {}, "the data"),
        (40, {"ablation": "zero"}, "the ablation"),
        (40, {"metric": "kl"}, "the metric"),
        (40, {"protocol": "upstream"}, "the protocol"),
    ],
)
def test_unlike_runs_are_refused_before_any_work(
    llama, pairs, found, runs, monkeypatch, n, options, message
):
    monkeypatch.setattr(running, "score_ranking", lambda *_: pytest.fail("a circuit was run"))
    with pytest.raises(SteelyardError, match=f"differ in {message}"):
        compare([runs["random"], found["eap"]], llama, pairs[:n], **options)


@any_warning
def test_other_weights_under_the_same_name_are_refused(llama, pairs, found, runs):
    other = load_model(llama.name, device="cpu")
    other.module.lm_head.weight.data *= 1.5
    with pytest.raises(SteelyardError, match="weights may have changed"):
        compare([runs["eap"], evaluate(other, pairs, found["eap"])])
    with pytest.raises(SteelyardError, match="differ in the model"):
        compare([runs["eap"], found["eap"]], replace(other, name="other"), pairs)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: run.details.pop("per_example"), "details.per_example"),
        (lambda run: run.details["per_example"]["cpr"][3].pop(), "each of 40 pairs"),
        (lambda run: run.provenance.settings.update(level="<b>"), "settings.level"),
        (lambda run: run.scores.clear(), "no score cpr"),
    ],
)
def test_a_damaged_result_is_refused(runs, damage, message):
    damage(runs["eap"])
    with pytest.raises(SteelyardError, match=f"eap is not a whole Result.*{message}"):
        compare(runs)


def test_mistakes_are_refused_before_the_weights_load(llama, pairs, found, monkeypatch):
    monkeypatch.delattr(ModelSpec, "load")
    both, spec = [found["eap"], found["random"]], ModelSpec(llama.name)
    graph = Graph(1, 2, 3)
    for arguments, options, message in (
        ([both], {}, "needs a model and pairs"),
        ([llama, pairs, both], {}, "a list of circuits first"),
        ([both, spec, pairs], {"names": ["a", "b", "b"]}, "2 different names"),
        ([[*both, Circuit(graph, torch.rand(graph.shape))], spec, pairs], {}, "another shape"),
        ([both, spec, pairs], {"ablation": "optimal"}, "--ablation-file"),
    ):
        with pytest.raises(SteelyardError, match=message):
            compare(*arguments, **options)


def test_a_stopped_comparison_keeps_the_circuits_it_finished(
    llama, pairs, found, result, monkeypatch
):
    begun, score_ranking = [], running.score_ranking

    def stopping_once(run, circuit, *options):
        begun.append(circuit.discovery.provenance.settings["method"])
        if len(begun) == 2:
            raise KeyboardInterrupt
        return score_ranking(run, circuit, *options)

    monkeypatch.setattr(running, "score_ranking", stopping_once)
    with pytest.raises(KeyboardInterrupt):
        compare(list(found.values()), llama, pairs)
    assert compare(list(found.values()), llama, pairs) == result
    assert begun == ["random", "eap", "eap", "eap-ig-inputs"]


def test_the_command_prints_saves_and_can_be_repeated(cli, files, inputs, tmp_path):
    options = ["--metric", "kl", "--selection", "greedy", "--seed", 3, "--out", tmp_path / "r.json"]
    code, out, _ = cli("circuits", "compare", *files, *inputs, *options)
    result = Result.load(tmp_path / "r.json")
    score = result.scores["random - eap/cpr"]
    assert code == 0
    assert f"{score.value:.3f} [{score.low:.3f}, {score.high:.3f}]" in out
    assert result.details["runs"]["eap"]["provenance"]["settings"]["metric"] == "kl"
    _, again, _ = cli(*shlex.split(result.provenance.command)[1:], "--json")
    assert Result(**json.loads(again)) == result


def test_saved_results_need_no_model(cli, llama, files, pairs_file, tmp_path, monkeypatch):
    pairs = tasks.load("custom", pairs_file)
    direct, saved = compare(files, llama, pairs), [file.with_suffix(".json") for file in files]
    for file, path in zip(files, saved, strict=True):
        evaluate(llama, pairs, file).save(path)
    saved[0].write_text(saved[0].read_text(), encoding="utf-16")  # as PowerShell's > writes it
    monkeypatch.delattr(ModelSpec, "check")
    result = Result(**json.loads(cli("circuits", "compare", *saved, "--json")[1]))
    assert result.scores == direct.scores
    assert result.details["differences"] == direct.details["differences"]

    files[0].write_bytes(files[1].read_bytes())
    code, out, error = cli(*shlex.split(result.provenance.command)[1:], "--json")
    assert (code, "no overlap for eap:" in error) == (0, True)
    assert json.loads(out)["details"]["differences"][0]["overlap"] is None


@any_warning
def test_no_winner_is_named_across_dtypes(runs):
    runs["eap"].provenance.dtype = "bfloat16"
    grid = view(compare({name: runs[name] for name in ("random", "eap")})).summary[1]
    assert (grid.rows[0][2], grid.rows[0][4]) == ("unclear (dtypes differ)",) * 2


def test_naming_the_data_alone_takes_the_default_model_as_the_command_does(
    llama, pairs_file, found, monkeypatch
):
    named = []
    monkeypatch.setattr(ModelSpec, "check", lambda spec: llama.module.config)
    monkeypatch.setattr(ModelSpec, "load", lambda spec: named.append(spec.name) or llama)
    compare([found["eap"], found["eap-ig-inputs"]], task="custom", data=pairs_file)
    assert named == ["openai-community/gpt2"]


@any_warning
def test_the_gate_fails_a_worse_circuit_and_judges_only_like_runs(runs, cli, tmp_path):
    for name, run in runs.items():
        run.save(tmp_path / f"{name}.json")
    good, bad = tmp_path / "eap-ig-inputs.json", tmp_path / "random.json"
    code, out, err = cli("circuits", "compare", good, bad, "--fail-if-worse", "--json")
    scores = json.loads(out)["details"]["gate"]["scores"]
    assert (code, [score["verdict"] for score in scores]) == (1, ["failed", "failed"])
    assert scores[0]["value"] < 0 < scores[1]["value"]  # a lower CMD is better
    assert "Without --repeats" in err
    assert cli(*shlex.split(json.loads(out)["provenance"]["command"])[1:])[0] == 1
    assert cli("circuits", "compare", bad, good, "--fail-if-worse")[0] == 0
    assert cli("circuits", "compare", good, bad, "--fail-if-worse", "--tolerance", "5")[0] == 0
    assert cli("circuits", "compare", good, bad, tmp_path / "eap.json", "--fail-if-worse")[0] == 2
    for field in ("dtype", "data_hash"):
        other = runs["random"].model_copy(deep=True)
        setattr(other.provenance, field, "float16")
        other.save(bad)
        assert cli("circuits", "compare", good, bad, "--fail-if-worse")[0] == 3


@any_warning
def test_the_luck_of_a_sample_does_not_fail_the_gate(llama, pairs, found):
    sampled = [replace(found[m], found_with=frozenset([m])) for m in ("eap-ig-inputs", "random")]
    gate = compare(sampled, llama, pairs, fail_if_worse=True).details["gate"]
    assert (gate["exit_status"], "--repeats" in gate["message"]) == (3, True)


@any_warning
def test_a_gate_on_circuit_files_is_in_the_command(files, inputs, cli):
    code, out, _ = cli("circuits", "compare", *files, *inputs, "--fail-if-worse", "--json")
    assert code == 1
    assert json.loads(out)["provenance"]["command"].endswith(" --fail-if-worse")
