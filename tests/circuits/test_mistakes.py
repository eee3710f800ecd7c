"""The right thing in the wrong form gets a message that says which form is wanted."""

import pytest

from steelyard import SteelyardError
from steelyard.circuits import (
    auroc,
    discover,
    draw,
    evaluate,
    evaluate_members,
    load_circuit,
    run_grid,
    train_ablation,
)
from tests.support import tiny


@pytest.fixture(scope="module")
def pairs(llama):
    return tiny.task(llama)


@pytest.fixture(scope="module")
def circuit(llama, pairs):
    return discover(llama, pairs)


def test_what_is_not_a_circuit(llama, pairs, circuit):
    with pytest.raises(SteelyardError, match="a Circuit or its file, not list"):
        evaluate(llama, circuit, pairs)
    for call in (draw, lambda given: auroc(circuit, given)):
        with pytest.raises(SteelyardError, match=r"not Tensor\. Circuit\(Graph"):
            call(circuit.scores)


def test_a_result_or_a_folder_in_place_of_a_file(llama, pairs, circuit, tmp_path):
    circuit.discovery.save(tmp_path / "result.json")
    with pytest.raises(SteelyardError, match="is a saved Result"):
        load_circuit(tmp_path / "result.json")
    with pytest.raises(SteelyardError, match="is a folder"):
        evaluate(llama, pairs, tmp_path)
    for folder in (tmp_path, str(tmp_path)):
        with pytest.raises(SteelyardError, match="`evaluate_submission` reads a folder"):
            evaluate_members(llama, pairs, folder)


def test_an_object_in_place_of_a_name(llama, pairs, circuit, tmp_path):
    with pytest.raises(SteelyardError, match="metric should be one of logit-difference"):
        evaluate(llama, pairs, circuit, metric=abs)
    with pytest.raises(SteelyardError, match="a name or a path, not Model"):
        run_grid("eap", "ioi", llama, tmp_path)
    trained = train_ablation(llama, pairs, steps=1)
    with pytest.raises(SteelyardError, match="its `vectors`, not OptimalAblation"):
        evaluate(llama, pairs, circuit, ablation="optimal", ablation_file=trained)
