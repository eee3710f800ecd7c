"""`compare` on real runs, and on scores that were written into them so that the truth is known."""

import json
import shlex

import numpy as np
import pytest

from steelyard import SteelyardError, causal
from steelyard.app.registry import boards
from steelyard.causal.scoring import ScoredPairs, packed
from steelyard.server import Server, ranking
from steelyard.server.standings import Boards
from tests.support import planted

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")
ROWS = planted.sum_rows(60, seed=0)


@pytest.fixture(scope="module")
def sweep(saved_adder):
    options = {"task": "arithmetic", "new_tokens": 1, "data": ROWS, "progress": False}
    return lambda **changes: causal.sweep(saved_adder, **options | changes)


@pytest.fixture(scope="module")
def swept(sweep):
    return sweep()


def scoring(result, metric="iia", **columns):
    """A copy in which each named score has these values on the 120 pairs."""
    result = result.model_copy(deep=True)
    result.details["metric"] = metric
    for name, values in columns.items():
        result.details["items"][name] = values.astype(float).tolist()
        result.scores[name] = result.scores[name].model_copy(update={"value": values.mean()})
    result.details["items_by_site"][0] = packed(columns["best"], metric)
    return result


def right(share, seed):
    return np.random.default_rng(seed).random(120) < share


def ahead(comparison, table="differences"):
    return {row["score"]: row["ahead"] for row in comparison.tables()[table]}


@pytest.mark.parametrize(
    ("metric", "selected", "verdicts"),
    [
        ("iia", 0.8, {"selected": "second", "best": "second", "average": "tie"}),
        ("mse", 0.8, {"selected": "first", "best": "first", "average": "tie"}),
        ("iia", 0.4, {"selected": "tie", "best": "split", "average": "tie"}),
    ],
)
def test_the_site_gives_the_same_verdicts(swept, tmp_path, metric, selected, verdicts):
    first = scoring(swept, metric, selected=right(0.4, 0), best=right(0.4, 0))
    second = scoring(swept, metric, selected=right(selected, 1), best=right(0.8, 1))
    comparison = causal.compare({"a": first, "b": second})
    assert ahead(comparison) == verdicts
    assert [*ahead(comparison, "sites").values()] == [
        verdicts["best"].replace("split", "second")
    ] + 3 * ["tie"]

    with Server(tmp_path / "home", boards()) as server:
        ids = []
        for name, result in (("a", first), ("b", second)):
            result.details["method"] = name
            result.save(file := tmp_path / f"{name}.json")
            ids += server.admin.import_rows("causal", server.boards["causal"].read(file))
        standings = Boards(server)["causal"]
        for key, verdict in verdicts.items():
            cells = (standings.cells[key][id] for id in ids[::-1])
            (line,) = ranking.compare(standings.metric(key), *cells)
            gap = comparison.scores[f"b - a/{key}"]
            assert line.difference[:3] == pytest.approx((gap.value, gap.low, gap.high), abs=1e-6)
            assert line.verdict == {"first": "second", "second": "first"}.get(verdict, verdict)


def guessing(swept, shares, rng):
    """A copy whose 24 sites are right at random, in these shares of 100 pairs."""
    right, details = (rng.random((100, 24)) < shares).astype(float), dict(swept.details)
    scored = ScoredPairs(np.arange(100), np.zeros(100, int))
    chosen = scored.cross_selected(right, "iia", 0)
    details["sites"] = [
        details["sites"][0]
        | {"sites": [str(causal.Site(layer))], "value": mean, "low": mean - 0.1, "high": mean + 0.1}
        for layer, mean in enumerate(right.mean(0))
    ]
    details["selection"] = {"on": "other half", "sites": np.unique(chosen).tolist()}
    details["items"] = {"row": [*range(100)], "set": [0] * 100, "pair": [*map(str, range(100))]}
    details["items"]["selected"] = right[np.arange(100), chosen].tolist()
    details["items_by_site"] = [packed(column, "iia") for column in right.T]
    return swept.model_copy(update={"details": details})


def test_runs_that_differ_only_by_luck_seldom_get_a_verdict(swept):
    rng, shares = np.random.default_rng(0), np.linspace(0.3, 0.6, 24)
    found = [causal.compare([guessing(swept, shares, rng) for _ in "ab"]) for _ in range(60)]
    for table in ("differences", "sites"):
        assert sum(set(ahead(one, table).values()) != {"tie"} for one in found) <= 5


def test_a_clear_choice_of_site_costs_no_precision(swept):
    rng, shares = np.random.default_rng(0), np.array([[0.5] + [0] * 23, [0.9] + [0] * 23])
    found = causal.compare([guessing(swept, one, rng) for one in shares]).details
    (overall,), site = found["differences"], found["site_differences"][0]
    assert overall | {"score": site["score"]} == site
    assert site["ahead"] == "second"


def test_the_mean_over_layers_needs_the_same_sites(sweep, swept):
    assert "average" not in ahead(causal.compare([swept, sweep(positions="last")]))


def test_runs_are_paired_by_their_prompts_and_not_by_their_order(sweep, swept):
    comparison = causal.compare([swept, sweep(data=ROWS[:19:-1], layers=[0])])
    assert comparison.details["pairs"] == 80
    assert "the 80 that they share" in comparison.details["warnings"][0]
    assert "average" not in ahead(comparison)
    sites = comparison.to_frame("sites")
    assert sites["score"].tolist() == ["residual.0@op2_last", "residual.0@last"]
    assert 0 < sites["first_value"][0] < 1
    assert (sites["value"].tolist(), sites["low"].tolist()) == ([0, 0], [sites["low"][0]] * 2)


def test_a_trained_featurizer_is_ahead_of_the_full_vector(saved_adder, swept, cli, tmp_path):
    options = {"data": ROWS, "new_tokens": 1}
    truth = causal.Intervention(
        causal.Site(0, "last"), causal.Subspace(planted.adder().subspace("carry"))
    )
    found = causal.evaluate(saved_adder, causal.Experiment("arithmetic", **options), [truth])
    files = tmp_path / "whole.json", tmp_path / "carry.json"
    swept.save(files[0])
    found.save(files[1])
    code, printed, _ = cli("causal", "compare", *files, "--out", tmp_path / "both.json")
    assert (code, "A run is ahead at 1 of 1 shared site" in printed) == (0, True)
    assert "about these featurizers and not their methods" in printed
    result = causal.CausalComparison.load(tmp_path / "both.json")
    assert ahead(result) == {"selected": "second", "best": "second"}
    assert result.scores["carry - whole/best"].value == pytest.approx(
        1 - swept.scores["best"].value
    )
    again = cli(*shlex.split(result.provenance.command)[1:], "--json")[1]
    assert json.loads(again)["scores"] == result.model_dump()["scores"]


@pytest.mark.parametrize("positions", [["last"], ["op2_last", "last"]])
@pytest.mark.parametrize("validation", [False, True])
def test_a_baseline_has_the_intervals_of_its_own_run_and_of_compare(
    saved_adder, sweep, tmp_path, positions, validation
):
    for seed, split in enumerate(["train", "test", *["validation"] * validation]):
        (tmp_path / f"{split}.json").write_text(json.dumps(planted.sum_rows(24, seed)))
    experiment = causal.Experiment("arithmetic", data=tmp_path, new_tokens=1)
    sites = {"layers": [0], "positions": positions}
    learnt = causal.train(saved_adder, experiment, epochs=1, progress=False, **sites).result
    whole = sweep(data=tmp_path, **sites)
    compared = causal.compare({"whole": whole, "learnt": learnt}).scores
    for name in ("selected", "best"):
        assert learnt.scores[f"full_vector/{name}"] == whole.scores[name]
        assert learnt.scores[f"{name}_minus_full_vector"] == compared[f"learnt - whole/{name}"]


def test_scores_on_trained_pairs_get_no_verdict(swept):
    trained, crossed, older = (scoring(swept, best=right(0.9, 0)) for _ in range(3))
    trained.details["trained_on"] = 0.5
    comparison = causal.compare([swept, trained])
    assert {*ahead(comparison).values(), *ahead(comparison, "sites").values()} == {"incomparable"}
    assert {row[-1] for row in comparison.view().summary[1].rows} == {"incomparable"}
    crossed.details["unseen"] = crossed.details["sites"]
    assert list(ahead(causal.compare([swept, crossed]))) == ["selected"]
    del older.details["items"]["pair"], older.details["items_by_site"]
    comparison = causal.compare([swept, older])
    assert (comparison.details["pairs"], ahead(comparison, "sites")) == (120, {})


def test_what_cannot_be_paired_is_refused(sweep, swept):
    damaged, other = swept.model_copy(deep=True), swept.model_copy(deep=True)
    damaged.details["items"]["best"].pop()
    other.details["variable"] = "tens"
    for runs, message in [
        ([swept], "at least two"),
        ([swept, other], "share no task and variable"),
        ([swept, damaged], "damaged"),
        ([swept, sweep(limit=2, protocol="upstream", filter=False)], "the protocol is"),
        ([swept, sweep(data=planted.sum_rows(2, seed=5))], "no pair in common"),
        ([swept, causal.compare([swept, swept])], "not a Result of"),
    ]:
        with pytest.raises(SteelyardError, match=message):
            causal.compare(runs)


@pytest.mark.parametrize(("bias", "verdict"), [(0.0, "first"), (0.5, "incomparable")])
def test_errors_from_different_targets_get_no_verdict(swept, bias, verdict):
    runs = [scoring(swept, "mse", selected=right(p, 0), best=right(p, 0)) for p in (0.2, 0.9)]
    for run, own in zip(runs, (0.0, bias), strict=True):
        run.details["linear_model"] = {"bias": own, "token_coeff": 1.0, "position_coeff": 2.0}
    assert ahead(causal.compare(runs))["selected"] == verdict


@pytest.mark.parametrize(("metric", "statuses"), [("iia", [1, 0]), ("mse", [0, 1])])
def test_the_gate_knows_that_a_lower_error_is_better(swept, cli, tmp_path, metric, statuses):
    files = [tmp_path / "high.json", tmp_path / "low.json"]
    for file, share in zip(files, (0.8, 0.4), strict=True):
        scoring(swept, metric, selected=right(share, 0), best=right(share, 0)).save(file)
    found = [cli("causal", "compare", *two, "--fail-if-worse")[0] for two in (files, files[::-1])]
    assert found == statuses


def test_the_gate_does_not_pass_a_run_on_fewer_pairs_or_another_metric_or_seed(swept, sweep):
    for other in (sweep(data=ROWS[:30]), scoring(swept, "mse", best=right(0.5, 0)), sweep(seed=1)):
        gate = causal.compare([swept, other], fail_if_worse=True).details["gate"]
        assert gate["exit_status"] == 3
