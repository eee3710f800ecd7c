"""Both engines on simulated accelerators: without float64, spread out, and short of memory."""

import accelerate
import numpy as np
import pytest
import torch

from steelyard import SteelyardError
from steelyard.models.generation import LocalModel, Request, generate, sampling
from tests.support import devices, talkers

TOKENIZER = talkers.tokenizer(None)
BOTH_PATHS = pytest.mark.parametrize("family", ["llama", talkers.HYBRID])
REQUESTS = [
    Request(prompt, None, 2 + seed, temperature, top_p=0.9, seed=seed)
    for prompt in ("abc", "defgh")
    for seed, temperature in enumerate((0, 1, 1))
]
QUERIES = [(Request(prompt, temperature=1), ["ab", "c"]) for prompt in ("abc", "defgh")]


def local(module):
    return LocalModel(module, tokenizer=TOKENIZER)


def assert_same(model, wanted):
    assert generate(REQUESTS, model) == generate(REQUESTS, wanted)
    ours, theirs = ([c.following for c in m.continuations(QUERIES)] for m in (model, wanted))
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@BOTH_PATHS
def test_a_model_that_is_spread_over_devices_without_float64(family, capsys):
    module, wanted = talkers.module(family), local(talkers.module(family))
    places = {name: "card:0" for name, _ in module.model.named_children() if name != "layers"}
    places |= {f"layers.{i}": ("card:1", "cpu")[i % 2] for i in range(len(module.model.layers))}
    places = {f"model.{name}": place for name, place in places.items()} | {"lm_head": "card:1"}
    with devices.simulated(float64=False):
        model = local(accelerate.dispatch_model(module, places))
        assert_same(model, wanted)
        assert model.describe().device.startswith("card:")
    assert ("through transformers" in capsys.readouterr().err) == (family == talkers.HYBRID)


@BOTH_PATHS
def test_too_little_memory_halves_the_batch_and_then_says_what_to_change(family):
    requests = [Request(letter * 40, max_tokens=2) for letter in "abcd"]
    module = talkers.module(family)
    with devices.simulated() as cards:
        model = local(module.to(cards.first))
        wanted = generate(requests, model)
        cards.memory = (cards.used[0] + cards.peak[0]) // 2
        assert generate(requests, model) == wanted
        assert cards.refusals
        cards.memory = cards.used[0]
        with pytest.raises(SteelyardError, match=r"Not even one request.*bfloat16.*new tokens"):
            generate(requests, model)


@BOTH_PATHS
@pytest.mark.parametrize("failing", [{1}, {4, 9}, {7, 8}])
def test_no_reply_is_lost_or_changed_when_memory_runs_out_within_a_step(
    family, failing, monkeypatch
):
    model = local(talkers.module(family))
    wanted, calls, add = generate(REQUESTS, model), iter(range(99)), sampling.Writer.add

    def failing_add(*arguments):
        if next(calls) in failing:
            raise torch.OutOfMemoryError
        return add(*arguments)

    monkeypatch.setattr(sampling.Writer, "add", failing_add)
    assert generate(REQUESTS, model) == wanted
