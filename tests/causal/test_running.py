"""`sweep` and `train` from Python: their keywords, and runs that find too little memory."""

import pandas as pd
import pytest
import torch

from steelyard import SteelyardError, causal
from steelyard.causal.engine import Branches
from steelyard.causal.methods import registry
from tests.support import planted

ADDING = {"task": "arithmetic", "new_tokens": 1, "progress": False}
ROWS, TRAINING_ROWS = planted.sum_rows(8, seed=1), planted.sum_rows(24, seed=2)


@pytest.fixture(scope="module")
def adder():
    return planted.adder().model


def test_keywords_stand_for_an_experiment_or_amend_one(adder):
    experiment = causal.Experiment("arithmetic", data=ROWS, new_tokens=1)
    amended = causal.sweep(adder, experiment, limit=5, layers=[0, 1], progress=False)
    assert amended == causal.sweep(adder, data=ROWS, limit=5, layers="0-1", **ADDING)
    assert amended.provenance.settings["limit"] == 5
    with pytest.raises(SteelyardError, match="Did you mean 'layers'"):
        causal.sweep(adder, experiment, layer=[0])


def test_a_data_frame_gives_the_scores_of_its_csv(adder, tmp_path):
    frame = pd.json_normalize(ROWS)
    frame.to_csv(tmp_path / "rows.csv", index=False)
    ours, theirs = (causal.sweep(adder, data=d, **ADDING) for d in (frame, tmp_path / "rows.csv"))
    assert (ours.scores, ours.provenance.data_hash) == (theirs.scores, theirs.provenance.data_hash)
    assert ours.provenance.command is None


def limit_memory(monkeypatch, n_pairs):
    """Fail any patched pass over more pairs, at its second position: after some gradients."""
    refused, run, read = [], Branches.residuals, registry.read_sites

    def require(size):
        if size > n_pairs:
            refused.append(size)
            raise torch.OutOfMemoryError

    def residuals(self, *counts):
        if any(site.position == "last" for branch in self._branches for site in branch):
            require(len(self._batch.pairs))
        return run(self, *counts)

    def read_sites(decoder, sites, prompts, *rest):
        require(len(prompts) // 2)
        return read(decoder, sites, prompts, *rest)

    monkeypatch.setattr(Branches, "residuals", residuals)
    monkeypatch.setattr(registry, "read_sites", read_sites)
    return refused


@pytest.mark.parametrize("method", ["das", "dbm-svd"])
def test_a_run_that_runs_out_of_memory_goes_on_in_smaller_batches(adder, monkeypatch, method):
    def train():
        data = {"data": ROWS, "train_data": TRAINING_ROWS, "layers": [0]}
        return causal.train(adder, method=method, epochs=1, batch_size=16, **data, **ADDING).result

    roomy = train()
    refused = limit_memory(monkeypatch, 5)
    cramped = train()
    assert refused
    assert cramped.scores["full_vector/best"] == roomy.scores["full_vector/best"]
    curves = (result.details["training"]["losses"] for result in (cramped, roomy))
    for ours, theirs in zip(*curves, strict=True):  # each step kept all of its pairs
        assert ours == pytest.approx(theirs, rel=0.01)


def test_a_pair_that_does_not_fit_gets_a_message(adder, monkeypatch):
    limit_memory(monkeypatch, 0)
    with pytest.raises(SteelyardError, match="Not even one pair fits"):
        causal.sweep(adder, data=ROWS, **ADDING)
