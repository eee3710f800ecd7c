"""`sweep` and `train` from Python: their keywords and their data."""

import pandas as pd
import pytest

from steelyard import SteelyardError, causal
from tests.support import planted

ADDING = {"task": "arithmetic", "new_tokens": 1, "progress": False}
ROWS = planted.sum_rows(8, seed=1)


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
