import json
from dataclasses import replace

import pytest

from steelyard import causal, load_model
from steelyard.causal import Site
from steelyard.causal.board import BOARD
from steelyard.causal.sandbox.parent import why_unavailable
from steelyard.core.board import Entry, Offer
from steelyard.core.view import Chart
from tests.support import featurizers, planted, quiz
from tests.support.boards import SEED, write_featurizers

EVERY_LAYER = [Site(layer, "last_token") for layer in range(3)]
SCRIPT = """
from CausalAbstraction.neural.featurizers import Featurizer

class Unused(Featurizer):
    pass
"""


@pytest.fixture
def offer(models):
    cells = [f"mcqa/answer_pointer/{models[0]}", f"mcqa/answer/{models[0]}"]
    return Offer(cells=cells, limit=4, settings={"filter": False})


@pytest.fixture(scope="module")
def chooser(tmp_path_factory):
    return featurizers.Chooser.save(tmp_path_factory.mktemp("chooser"))


def test_only_full_coverage_enters_the_averaged_view(offer, models, tmp_path, workplace):
    write_featurizers(tmp_path / "entry", models[0], "mcqa", "answer", EVERY_LAYER[:2])
    entry = write_featurizers(tmp_path / "entry", models[0], "mcqa", "answer_pointer", EVERY_LAYER)
    verdict = BOARD.verify(entry, offer)
    assert ["2 of 3 layers" in text for text in verdict.warnings] == [True]
    results = {cell: BOARD.run(entry, cell, offer, workplace) for cell in verdict.cells}
    assert {cell: [m.column.metric for m in BOARD.measures(r)] for cell, r in results.items()} == {
        "mcqa/answer/first": ["selected", "best"],
        "mcqa/answer_pointer/first": ["selected", "average", "best"],
    }
    whole = results["mcqa/answer_pointer/first"]
    assert str(SEED) not in whole.to_json()
    trained = whole.model_copy(update={"details": whole.details | {"trained_on": 0.5}})
    assert BOARD.conditions(BOARD.redact(trained)) == f"{BOARD.conditions(whole)}, not held out"
    heat_map = BOARD.view(BOARD.redact(whole)).details[0]
    assert heat_map.traces[0]["z"] == [[round(s["value"], 3) for s in whole.details["sites"]]]


def test_errors_stand_apart():
    roles = {c.task: (c.role, c.better) for c in BOARD.columns(BOARD.default)}
    assert (roles["IOI"], roles["RAVEL"]) == (("apart", "lower"), ("averaged", "higher"))


def test_every_breach_of_the_offer_is_listed(offer, models, tmp_path, cli):
    for model, method in ((models[0], "a"), (models[0], "b"), (models[1], "a")):
        entry = write_featurizers(tmp_path, model, "mcqa", "answer", EVERY_LAYER, method=method)
    problems = BOARD.verify(entry, offer).problems
    assert [problem.expected.split(" (")[0] for problem in problems] == [
        "one method for mcqa/answer/first",
        "one of the offered cells",
    ]
    _, printed, _ = cli("causal", "verify", tmp_path, "--cells", ",".join(offer.cells), "--json")
    assert json.loads(printed)["details"]["problems"] == list(map(vars, problems))


def test_the_operator_can_ask_for_more_models(offer, models, tmp_path):
    entry = write_featurizers(tmp_path, models[0], "mcqa", "answer", EVERY_LAYER)
    changes = {"cells": [*offer.cells, f"mcqa/answer/{models[1]}"], "min_models": 2}
    (problem,) = BOARD.verify(entry, offer.model_copy(update=changes)).problems
    assert (problem.expected, problem.found) == ("valid cells for at least 2 models", "only first")


def test_the_model_is_the_offers_whatever_the_manifest_says(offer, models, tmp_path, workplace):
    entry = write_featurizers(tmp_path / "entry", models[0], "mcqa", "answer", EVERY_LAYER)
    (file,) = entry.folder.rglob("cell.json")
    record = json.loads(file.read_text())
    record["model"] |= {"name": "elsewhere/first", "commit": "b" * 40}
    file.write_text(json.dumps(record))
    source = BOARD.run(entry, "mcqa/answer/first", offer, workplace).provenance
    assert (source.model, source.model_commit) == (str(models[0]), None)


def test_mibs_layout_finds_the_planted_variable(chooser, tmp_path, workplace):
    cell = tmp_path / "entry" / featurizers.MCQA
    featurizers.write_subspace(cell, featurizers.STREAM, chooser.pointer)
    quiz.write(tmp_path / "private" / "mcqa.jsonl", planted.choice_rows(8, seed=1))
    entry = Entry("files", cell.parent)
    offer = Offer(cells=[f"mcqa/answer_pointer/{chooser.model}"], data="private")
    verdict = BOARD.verify(entry, offer)
    assert (verdict.cells, verdict.runs_code) == (["mcqa/answer_pointer/chooser"], False)
    place = replace(workplace, private=tmp_path / "private")
    measures = BOARD.measures(BOARD.run(entry, verdict.cells[0], offer, place))
    assert [measure.score.value for measure in measures] == [1, 1]


def test_python_needs_the_operators_consent(offer, models, tmp_path, workplace):
    entry = write_featurizers(tmp_path / "entry", models[0], "mcqa", "answer", EVERY_LAYER)
    trace = tmp_path / "trace"
    writing = f"try:\n    open({str(trace)!r}, 'w').close()\nexcept OSError:\n    pass\n"
    (entry.folder / "featurizer.py").write_text(writing + SCRIPT)
    (problem,) = BOARD.verify(entry, offer).problems
    assert (problem.file, problem.found) == ("featurizer.py", "a script")
    with pytest.raises(ValueError, match="runs no code"):
        BOARD.run(entry, "mcqa/answer/first", offer, workplace)
    if reason := why_unavailable():
        pytest.skip(reason)
    verdict = BOARD.verify(entry, offer.model_copy(update={"allow_code": True}))
    assert (verdict.problems, verdict.runs_code) == ([], True)
    assert not trace.exists()


@pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")
def test_each_kind_of_file_gives_the_same_scores(chooser, tmp_path):
    model = load_model(chooser.model)
    experiment = causal.Experiment(
        "mcqa", "answer_pointer", chooser.rows, train_data=planted.choice_rows(12, seed=9)
    )
    options = {"positions": ["last_token"], "progress": False}
    swept = causal.sweep(model, experiment, **options)
    trained = causal.train(model, experiment, epochs=1, out=tmp_path / "mine", **options).result
    scored = causal.evaluate_submission(tmp_path / "mine", data=chooser.rows, progress=False)
    file = causal.write_upstream_results(swept, tmp_path / "mib")
    aggregated = causal.aggregate_upstream_results(file)
    causal.write_upstream_aggregate(aggregated, tmp_path / "aggregated_results.json")
    results = {"swept": swept, "trained": trained, "scored": scored, "aggregated": aggregated}
    for name, result in results.items():
        result.save(tmp_path / f"{name}.json")

    def read(path):
        (row,) = BOARD.read(tmp_path / path)
        return row.name, BOARD.measures(row.results[0])[-1].score.value

    assert read("trained.json") == read("scored.json") == ("DAS", trained.scores["best"].value)
    for path in ("swept.json", "mib", "aggregated.json", "aggregated_results.json"):
        assert read(path) == ("full_vector", pytest.approx(swept.scores["best"].value))
    (published,) = BOARD.read(file)[0].results
    assert isinstance(BOARD.view(published).details[0], Chart)
    # To MIB this class means GPT-2, of whose twelve layers the file has only a few.
    assert [measure.column.metric for measure in BOARD.measures(published)] == ["selected", "best"]


def test_mibs_own_files_give_mibs_own_aggregates(shared):
    folder = shared / "expected" / "causal"

    def best(path):
        results = [result for row in BOARD.read(path) for result in row.results]
        return {m.column.key: m.score.value for r in results for m in BOARD.measures(r)[-1:]}

    ours, theirs = best(folder / "results"), best(folder / "aggregated_results.json")
    assert len(ours) == 4
    assert {key: ours[key] for key in theirs} == pytest.approx(theirs)
