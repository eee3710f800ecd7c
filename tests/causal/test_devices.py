"""The track on a simulated card: with too little memory, and with the limits of MPS."""

import copy

import pytest
import torch

import steelyard
from steelyard import SteelyardError, causal
from steelyard.causal import Intervention, Site, Subspace
from steelyard.causal.engine import PatchRunner, TraceCache
from steelyard.causal.engine.cached import CachedEngine
from steelyard.causal.methods.registry import Das, Start
from steelyard.causal.methods.training import TrainingLoop
from steelyard.causal.objectives import Example, InterchangeAccuracy, LabelTokens
from steelyard.causal.own_featurizers import moved
from steelyard.models.hooked import MemoryMeter
from tests.support import devices, families, planted
from tests.support.interchanges import token_pairs

ADDING = {"task": "arithmetic", "new_tokens": 1, "progress": False}
DATA = {"data": planted.sum_rows(6, seed=1), "train_data": planted.sum_rows(12, seed=2)}


@pytest.fixture(scope="module")
def adder():
    return planted.adder().model


def limit_memory(monkeypatch, n_pairs):
    """Fail each part of the engine on more pairs. Patches fail after one pass's gradients."""
    refused = set()

    def require(part, size):
        if size > n_pairs:
            refused.add(part)
            raise torch.OutOfMemoryError

    read, record, passes = CachedEngine.read, CachedEngine.record, CachedEngine.passes

    def limited_passes(self, batch, groups):
        for each in passes(self, batch, groups):
            yield each
            require("passes", 2 * len(batch.pairs) - 1)

    def limited_read(self, sites, prompts, *rest):
        require("read", len(prompts) - 1)
        return read(self, sites, prompts, *rest)

    def limited_record(self, plan, bases):
        require("record", len(bases) // 2)
        return record(self, plan, bases)

    monkeypatch.setattr(CachedEngine, "passes", limited_passes)
    monkeypatch.setattr(CachedEngine, "read", limited_read)
    monkeypatch.setattr(CachedEngine, "record", limited_record)
    return refused


def test_a_run_that_runs_out_of_memory_goes_on_in_smaller_batches(adder, monkeypatch, tmp_path):
    adder.module.save_pretrained(tmp_path / "adder")
    adder.tokenizer.save_pretrained(tmp_path / "adder")

    def run(out):
        options = {"method": "dbm-pca", "layers": [0], "epochs": 2, "batch_size": 12, "out": out}
        trained = causal.train(str(tmp_path / "adder"), **options, **DATA, **ADDING).result
        saved = causal.evaluate_submission(
            tmp_path / "roomy", data=DATA["data"], new_tokens=1, progress=False
        )
        return trained, saved

    roomy, saved = run(tmp_path / "roomy")
    refused = limit_memory(monkeypatch, 5)
    cramped, saved_cramped = run(None)
    assert refused == {"read", "record", "passes"}
    assert saved_cramped.scores == saved.scores
    assert cramped.scores["full_vector/best"] == roomy.scores["full_vector/best"]
    curves = (result.details["training"]["losses"] for result in (cramped, roomy))
    for ours, theirs in zip(*curves, strict=True):  # each step kept all of its pairs
        assert ours == pytest.approx(theirs, rel=0.01)


def test_a_pair_that_does_not_fit_gets_a_message(adder, monkeypatch):
    limit_memory(monkeypatch, 0)
    with pytest.raises(SteelyardError, match="Not even one pair fits"):
        causal.sweep(adder, data=DATA["data"], **ADDING)


def test_so_does_a_lack_of_memory_between_the_batches(adder, monkeypatch):
    def step(self):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.optim.AdamW, "step", step)
    with pytest.raises(SteelyardError, match="fewer --layers"):
        causal.train(adder, layers=[0], **DATA, **ADDING)


def test_kept_traces_give_way_to_a_single_pair(adder, monkeypatch):
    batch = TraceCache.batch

    def crowded(self, pairs):
        if self._traces:
            raise torch.OutOfMemoryError
        return batch(self, pairs)

    monkeypatch.setattr(TraceCache, "batch", crowded)
    data = {"data": DATA["data"], "train_data": DATA["train_data"][:1]}
    causal.train(adder, layers=[0], epochs=2, batch_size=1, **data, **ADDING)


def training_peak(model, n_tokens, budget):
    """The most bytes that one step of DAS takes, on labels of so many tokens."""
    runner, site = PatchRunner(model, progress=False), Site(0, "last")
    runner.budget = budget
    pairs = [copy.copy(pair) for pair in token_pairs() * 4]
    examples = [Example(None, pair, {}, LabelTokens((5,) * n_tokens)) for pair in pairs]
    recipe = causal.Recipe(epochs=1, batch_size=len(pairs))
    generator, network = torch.Generator().manual_seed(0), model.network
    start = Start(site, network.d_model, 2, recipe, network.device, generator, None, None)
    objective = InterchangeAccuracy(runner, causal.load_task("custom"))
    loop = TrainingLoop(runner, objective, examples, [{site: Das(start)}], recipe, 0)
    with MemoryMeter() as meter:
        loop.step(0)
    return meter.peak


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("gemma2", torch.float32), ("llama", torch.bfloat16), ("mamba", torch.float32)],
)
def test_training_on_long_labels_stays_within_its_budget(kind, dtype):
    model = steelyard.load_model(families.build(kind, vocab_size=20_000).to(dtype), track="causal")
    assert 0.4 < training_peak(model, 3, 2**24) / 2**24 <= 1


@pytest.mark.parametrize("method", ["nonlinear", "dbm-pca"])
def test_training_needs_neither_float64_nor_linear_algebra_of_the_device(adder, method):
    def losses(model):
        options = {"layers": [0], "positions": "last", "epochs": 1, "batch_size": 8}
        trained = causal.train(model, method=method, **options, **DATA, **ADDING)
        return trained.result.details["training"]["losses"][0]

    missing = ("linalg_qr", "_linalg_eigh", "linalg_solve_triangular", "linalg_householder_product")
    with devices.simulated(float64=False, missing=missing) as cards:
        module = copy.deepcopy(adder.module).to(cards.first)
        found = losses(steelyard.load_model(module, tokenizer=adder.tokenizer))
    assert found == pytest.approx(losses(adder), rel=0.01)


def test_weights_that_were_saved_in_float64_are_narrowed_for_such_a_device():
    with devices.simulated(float64=False) as cards:
        featurizer = moved(Subspace(torch.eye(4, 2, dtype=torch.float64)), cards.first)
        base, source = (torch.full((1, 4), x, device=cards.first) for x in (0.0, 1.0))
        assert Intervention(Site(0), featurizer)(base, source).tolist() == [[1, 1, 0, 0]]
        module = moved(torch.nn.Sequential(torch.nn.Linear(2, 2).double()), cards.first)
        assert module[0].weight.device == cards.first


def test_a_model_behind_hooks_trains_alike_on_a_full_card(adder):
    module, tokenizer = families.build("mamba", vocab_size=100), adder.tokenizer
    options = {"layers": [2], "positions": "last", "epochs": 1, "filter": False, **DATA, **ADDING}
    with devices.simulated(float64=False) as cards:
        model = steelyard.load_model(module.to(cards.first), tokenizer=tokenizer, track="causal")
        roomy = causal.train(model, **options).result
        cards.memory = cards.used[0] + (cards.peak[0] - cards.used[0]) * 0.5
        cramped = causal.train(model, **options).result
        assert cards.refusals
    assert cramped.scores == roomy.scores
    found, wanted = (result.details["training"]["losses"][0] for result in (cramped, roomy))
    assert found == pytest.approx(wanted, rel=1e-4)
