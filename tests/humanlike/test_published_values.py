"""Against SciPy's values on synthetic counts, upstream's results files and real human data."""

import json

import numpy as np
import pytest

from steelyard import humanlike
from steelyard.core.intervals import bootstrap_sum_of_means
from steelyard.humanlike.data import load_stimuli
from steelyard.humanlike.similarity import redrawn, similarity
from tests.support.humanlike import read_csv, table

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")


@pytest.fixture
def folder(shared):
    return shared / "expected" / "humanlike"


def test_pairs_of_distributions(folder):
    for pair in json.loads((folder / "pairs.json").read_text()):
        for key in ("keep_other", "drop_other"):
            sides = (np.array(pair[side], dtype=float) for side in ("human", "model"))
            wanted = np.nan if pair[key] is None else pair[key]
            found = similarity(*sides, keep_other=key == "keep_other")
            assert found == pytest.approx(wanted, abs=1e-7, nan_ok=True)


@pytest.mark.parametrize("overall", ["experiments", "cells"])
@pytest.mark.parametrize("other", ["keep", "drop"])
def test_tables_of_counts(folder, other, overall):
    wanted = json.loads((folder / "scores.json").read_text())[f"{other}_other"]
    files = folder / "counts_model.csv", folder / "counts_reference.csv"
    result = humanlike.score(*files, other=other, overall=overall, protocol="upstream")
    key = f"overall_mean_of_{overall}"
    every = wanted["experiments"] | {"overall": {"score": wanted[key], "ci": wanted[f"{key}_ci"]}}
    assert result.scores.keys() == every.keys()
    for name, score in result.scores.items():
        assert score.value == pytest.approx(every[name]["score"], abs=1e-9)
        assert [score.low, score.high] == pytest.approx(every[name]["ci"], abs=0.025)
    cells = [cell for one in result.details["experiments"].values() for cell in one["cells"]]
    found = {cell["id"]: cell["similarity"] for cell in cells if cell["similarity"] is not None}
    assert found == pytest.approx(wanted["cells"], abs=1e-9)


def test_upstreams_published_results(shared):
    files = sorted((shared / "data" / "humanlike" / "published").glob("*.json"))
    results = list(map(humanlike.read_upstream, files))
    earlier = [
        one.provenance.model for one in results if one.provenance.settings["other"] == "drop"
    ]
    assert (len(results), earlier) == (13, ["01-ai/Yi-1.5-34B-Chat"])
    for result in results[1:]:
        theirs, *ten = result.scores.values()
        ours = bootstrap_sum_of_means([np.array([score.value for score in ten])], seed=0)
        assert [ours.low, ours.high] == pytest.approx([theirs.low, theirs.high], abs=0.05)


@pytest.mark.parametrize(
    ("experiment", "name", "floors", "split_half", "ceiling", "perfect"),
    [
        ("E3", "short_long_words", (0.800, 0.808, 0.614), 0.850, 0.930, 0.966),
        ("E2", "name_gender", (0.586, 0.649, 0.684), 0.844, 0.928, 0.950),
        ("coherence", "coherence", (0.648, 0.647, 0.751), 0.965, 0.982, 0.965),
        ("E9", "implicit_causality", (0.770, 0.771, 0.639), None, 0.966, 0.966),
    ],
)
def test_the_open_studies(
    shared, monkeypatch, tmp_path, experiment, name, floors, split_half, ceiling, perfect
):
    monkeypatch.setenv("STEELYARD_DATA", str(shared / "data"))
    source = load_stimuli("open", [experiment], "corrected")
    assert {trial.cell for trial in source.trials} == source.people.cells.keys()
    for trial in source.trials:
        trial.check()
    cells = [row for row in read_csv(shared / "data/humanlike/cells.csv") if row["set"] == name]
    rows = [
        (experiment, row["cell"].replace(" ", "_"), row[f"code_{side}"], share, 1, "open")
        for row in cells
        for side, share in (("a", float(row["p_a"])), ("b", 1 - float(row["p_a"])))
    ]
    header = "Experiment,Question_ID,Coding,Probability,Steelyard format,Data"
    result = humanlike.score(table(tmp_path / "rates.csv", header, *rows))
    record = result.details["experiments"][experiment]
    assert len(record["cells"]) == len(cells)
    assert record["similarity"]["drop"]["value"] == pytest.approx(1, abs=1e-5)
    assert record["effect"]["human"]["difference"]["value"] > 0
    found = record["baselines"]
    assert [found[key] for key in ("coin_flip", "constant", "majority")] == pytest.approx(
        floors, abs=0.001
    )
    assert [found["split_half"], found["ceiling"]] == pytest.approx([split_half, ceiling], abs=0.01)
    human = np.array([cell["human"] for cell in record["cells"]])
    hundred = np.full(len(human), 100)
    sampled = redrawn(human, human, None, hundred, keep_other=True, seed=0)
    assert sampled == pytest.approx(perfect, abs=0.01)
