"""Models that hold a variable in a known subspace, which the methods must find."""

import pytest
import torch

from steelyard import causal
from tests.support import planted

QUIET = {"progress": False}


@pytest.fixture(scope="module")
def chooser():
    return planted.chooser()


@pytest.fixture(scope="module")
def adder():
    return planted.adder()


def choosing(task, variable, **options):
    rows, train = planted.choice_rows(40, seed=1), planted.choice_rows(120, seed=2)
    return causal.Experiment(task, variable, rows, train_data=train, **options)


def adding(**options):
    rows, train = planted.sum_rows(60, seed=1), planted.sum_rows(400, seed=2)
    return causal.Experiment("arithmetic", None, rows, train_data=train, new_tokens=1, **options)


def by_layer(result):
    return {run["layer"]: run["value"] for run in result.details["sites"]}


@pytest.mark.parametrize("task", ["mcqa", "arc_easy"])
def test_the_sweep_finds_the_answer_at_the_last_token_only(chooser, task):
    result = causal.sweep(chooser.model, choosing(task, "answer"), **QUIET)
    values = {(run["layer"], run["position"]): run["value"] for run in result.details["sites"]}
    assert all(counts["kept"] == 40 for counts in result.details["sets"].values())
    assert values[0, "last_token"] == values[1, "last_token"] == 1
    assert values[0, "correct_symbol"] < 0.3
    assert result.scores["best"].value == result.scores["selected"].value == 1
    assert 0.85 < result.scores["best"].low < 1


def test_the_true_subspace_scores_1_and_the_full_vector_does_not(chooser):
    truth = causal.Intervention(
        causal.Site(0, "last_token"), causal.Subspace(chooser.subspace("pointer"))
    )
    result = causal.evaluate(chooser.model, choosing("mcqa", "answer_pointer"), [truth], **QUIET)
    assert result.scores["best"].value == 1
    assert result.scores["full_vector/best"].high < 0.6
    assert result.scores["best_minus_control"].low > 0.5
    assert result.details["sites"][0]["parameters"] == 288 * 4


@pytest.mark.parametrize("task", ["mcqa", "arc_easy"])
def test_das_finds_the_pointer(chooser, task):
    experiment = choosing(task, "answer_pointer")
    trained = causal.train(
        chooser.model, experiment, positions=["last_token"], n_features=3, epochs=4, **QUIET
    )
    scores = by_layer(trained.result)
    assert scores[0] == 1
    assert scores[1] < 0.6  # the pointer is still there, but nothing reads it any more
    # Directions that no vector ever has cannot be told apart, so compare within those that occur.
    found, occurring = trained.interventions[0].featurizer.rotation, chooser.subspace("")
    on_pointer = (chooser.subspace("pointer").T @ found).square().sum()
    assert on_pointer / (occurring.T @ found).square().sum() > 0.6


@pytest.mark.parametrize("method", ["das", "nonlinear"])
def test_the_carry_is_found_along_its_direction(adder, method):
    trained = causal.train(
        adder.model,
        adding(),
        method,
        layers=[0],
        positions=["last"],
        n_features=1,
        epochs=2,
        **QUIET,
    )
    assert trained.result.scores["best"].value == 1
    assert trained.result.scores["full_vector/best"].value < 0.2
    assert trained.result.scores["control/best"].value < 0.4
    truth = adder.subspace("carry") @ torch.tensor([1.0, -1.0]) / 2**0.5
    assert (truth @ trained.interventions[0].featurizer.rotation).abs() > 0.6


def test_a_mask_over_the_true_features_picks_the_carry(adder):
    names = list(adder.directions)
    trained = causal.train(
        adder.model,
        adding(),
        causal.Subspace(adder.subspace("")),
        layers=[0],
        positions=["last"],
        penalty=0.01,
        epochs=4,
        **QUIET,
    )
    kept = (adder.subspace("").T @ trained.interventions[0].featurizer.rotation).argmax(0)
    assert {names[index] for index in kept} == {"carry 0", "carry 1"}
    assert trained.result.scores["best"].value == 1


@pytest.mark.parametrize("method", ["dbm-pca", "dbm-svd"])
def test_masks_over_singular_vectors_beat_the_full_vector(adder, method):
    trained = causal.train(
        adder.model, adding(), method, layers=[0], positions=["last"], epochs=1, **QUIET
    )
    assert trained.result.scores["best_minus_full_vector"].low > 0
    assert trained.interventions[0].featurizer.rotation.shape[1] < 95


def test_a_task_of_ones_own(adder):
    """The sum of the tens is no variable of the built-in task."""
    model = causal.CausalModel(
        {
            "tens": lambda a, b: a // 10 + b // 10,
            "raw_output": lambda a, b, tens: 10 * tens + a % 10 + b % 10,
        }
    )
    task = causal.CausalTask(name="sums", causal_model=model, variables=["tens"])

    def version(a, b):
        return {"prompt": f"{a} + {b} =", "a": a, "b": str(b)}

    rows = [version(a, 59 - a) | {"far_counterfactual": version(a, a)} for a in range(10, 50)]
    truth = causal.Intervention(
        causal.Site(0, "last_token"), causal.Subspace(adder.subspace("sum"))
    )
    result = causal.evaluate(adder.model, causal.Experiment(task, data=rows), [truth], **QUIET)
    assert result.details["sets"] == {"far": {"total": 40, "kept": 40, "used": 40}}
    assert result.scores["best"].value == 1
    assert result.scores["full_vector/best"].value < 0.3
    assert result.provenance.command is None
