"""Typed Results, and the frames that they give."""

import json

import pytest

from steelyard import Result, SteelyardError, humanlike
from steelyard.humanlike import results
from steelyard.humanlike.board import BOARD
from tests.support.humanlike import table

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")

    def side(name, rounds):
        rows = [
            (f"{cell}_E1", cell // 2, ("Round", "Sharp")[cell % 2], code, count)
            for cell, n in enumerate(rounds)
            for code, count in (("Round", n), ("Spiky", 10 - n))
        ]
        return table(folder / name, "Question_ID,Item,Condition,Coding,count", *rows)

    people = side("people.csv", (9, 1, 7, 3))
    scored = humanlike.score(side("a.csv", (6, 4, 8, 4)), people, upstream_json=folder / "up.json")
    return {
        results.HumanlikeScores: scored,
        results.RedactedHumanlikeScores: BOARD.redact(scored),
        results.ImportedHumanlikeScores: humanlike.read_upstream(folder / "up.json"),
        results.HumanlikeComparison: humanlike.compare(scored, humanlike.score(people, people)),
    }


def test_each_kind_loads_as_its_class_and_gives_every_frame(kinds):
    for kind, result in kinds.items():
        result.save("result.json")
        loaded = Result.load("result.json")
        assert (type(result), type(loaded), loaded) == (kind, kind, result)
        assert loaded.view() == humanlike.view(Result(**result.model_dump()))
        assert not any(loaded.to_frame(name).empty for name in loaded.tables())


def test_the_frames_hold_one_observation_a_row(kinds):
    result = kinds[results.HumanlikeScores]
    counts = result.to_frame("counts").set_index(["side", "id", "code"])["count"]
    assert (counts["model", "0_E1", "Round"], counts["human", "1_E1", "Spiky"]) == (6, 9)
    assert result.to_frame("cells")["similarity"].mean() == pytest.approx(result.scores["E1"].value)
    assert list(result.to_frame("rates")["value"]) == pytest.approx([0.7, 0.4, 0.8, 0.2])
    effects = result.to_frame("effects").set_index("side")["value"]
    assert effects.to_dict() == pytest.approx({"model": 0.3, "human": 0.6})
    (row,) = result.to_frame("experiments").itertuples()
    assert (row.when_answered, row.model_other) == (result.scores["E1"].value, 0)


def test_damaged_details_are_named(kinds, tmp_path):
    record = kinds[results.HumanlikeScores].model_dump()
    del record["details"]["experiments"]["E1"]["cells"][0]["model"]
    (tmp_path / "damaged.json").write_text(json.dumps(record))
    with pytest.raises(SteelyardError, match=r"damaged.json.*experiments.E1.cells.0.model"):
        humanlike.compare("damaged.json", kinds[results.HumanlikeScores])


def test_a_public_copy_has_no_cells_to_compare(kinds):
    with pytest.raises(SteelyardError, match="no cells to pair"):
        humanlike.compare(kinds[results.HumanlikeScores], kinds[results.RedactedHumanlikeScores])
