import random
from functools import cache

import pytest
import torch

import steelyard
from steelyard.circuits import discover, evaluate
from steelyard.circuits.engine.batch import CPU_ROWS, Workload, plan_batches
from steelyard.models import memory
from steelyard.tasks import Pairs
from steelyard.tasks.tokens import tokenise
from tests.support import tiny

pytestmark = pytest.mark.filterwarnings(
    "ignore::steelyard.SteelyardWarning"
)  # random models do no task


def tokens(model, n=12):
    return tokenise(model, Pairs.of(tiny.pairs(n))).kept


def test_batch_size_changes_nothing(model):
    pairs = tiny.pairs()
    circuit = discover(model, pairs)
    usual = evaluate(model, pairs, circuit).details["per_example"]
    for size in (1, 5, 100):
        torch.testing.assert_close(discover(model, pairs, batch_size=size).scores, circuit.scores)
        sized = evaluate(model, pairs, circuit, batch_size=size).details["per_example"]
        torch.testing.assert_close(sized, usual, atol=2e-5, rtol=0)


def test_row_order_changes_nothing_not_even_an_interval(model):
    pairs, order = tiny.pairs(30), random.Random(0).sample(range(30), 30)
    shuffled, (circuit, usual) = [pairs[i] for i in order], in_float32(model)
    assert torch.equal(discover(model, shuffled).scores, circuit.scores)
    other = evaluate(model, shuffled, circuit)
    assert other.scores == usual.scores
    assert other.provenance.data_hash == usual.provenance.data_hash
    full = usual.details["per_example"]["full"]
    assert other.details["per_example"]["full"] == [full[i] for i in order]


def test_batches_shrink_with_the_memory_there_is(llama, monkeypatch):
    pairs, counts = tokens(llama, 60), []
    for available in (2**34, 2**21, 0):
        monkeypatch.setattr(memory, "available_memory", lambda available=available: available)
        batches = plan_batches(llama, pairs, Workload(gradient_passes=5), None)
        assert sorted(i for batch in batches for i in batch) == list(range(60))
        counts.append(len(batches))
    assert counts[0] < counts[1] < counts[2] == 60


def test_batches_do_not_grow_with_the_number_of_pairs(llama):
    pairs = tokens(llama, 2000)
    for batch in plan_batches(llama, pairs, Workload(), None):
        assert sum(len(pairs[i].clean) - pairs[i].start for i in batch) <= CPU_ROWS


@cache
def in_float32(model):
    circuit = discover(model, tiny.pairs(30))
    return circuit, evaluate(model, tiny.pairs(30), circuit)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"dtype": "float64"}, 1e-5),
        ({"dtype": "float16"}, 0.02),
        ({"dtype": "bfloat16"}, 0.15),
        pytest.param(
            {"device": "cuda"},
            1e-4,
            marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
        ),
    ],
    ids=str,
)
def test_other_dtypes_and_devices_agree_with_float32(model, options, error):
    other, pairs = steelyard.load_model(model.name, **{"device": "cpu"} | options), tiny.pairs(30)
    circuit, result = in_float32(model)
    assert (discover(other, pairs).scores - circuit.scores).norm() < error * circuit.scores.norm()
    usual, found = (
        torch.tensor(run.details["per_example"]["cmd"])
        for run in (result, evaluate(other, pairs, circuit))
    )
    assert (found - usual).norm() < error * usual.norm()
