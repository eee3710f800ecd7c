import json
import shutil

import numpy as np
import pytest
from scipy.stats import spearmanr

from steelyard import circuits, load_model
from steelyard.circuits.board import BOARD
from steelyard.circuits.scoring import SIZES
from steelyard.core.board import Entry, Offer, Workplace
from steelyard.core.errors import SteelyardError
from steelyard.core.hosting import source_of
from steelyard.core.intervals import difference
from steelyard.core.view import Chart
from steelyard.tasks.loading import TASKS
from steelyard.tasks.ravel import ROWS as RAVEL
from steelyard.tasks.sources import secret_rows
from tests.support import induction, lens, quiz, submissions
from tests.support.boards import SEED, marked_pairs, write_circuits


@pytest.fixture
def offer(models):
    cells = [f"ioi/{models[0]}", f"ioi/{models[1]}", f"mcqa/{models[1]}"]
    return Offer(cells=cells, limit=6, min_models=2, min_tasks=2)


def test_the_default_cells_meet_the_default_rule(tmp_path):
    submissions.write(tmp_path / "ioi_gpt2" / "a.pt", submissions.scores(submissions.GPT2))
    alone = BOARD.verify(Entry("files", tmp_path), BOARD.default)
    assert [problem.found for problem in alone.problems] == ["only ioi", "only gpt2"]
    small = submissions.scores(circuits.Graph(30, 9, 576))
    submissions.write(tmp_path / "mcqa_smollm2" / "a.pt", small)
    verdict = BOARD.verify(Entry("files", tmp_path), BOARD.default)
    assert (verdict.cells, verdict.problems) == (["ioi/gpt2", "mcqa/SmolLM2-135M-Instruct"], [])


def test_the_server_and_the_command_line_find_the_same_problems(offer, tmp_path, cli):
    entry = write_circuits(tmp_path, ["ioi_first", "mcqa_first", "ioi_second"])
    (tmp_path / "ioi_second" / "scores.pt").write_text("cut off")
    verdict = BOARD.verify(entry, offer)
    code, printed, _ = cli(
        "circuits", "verify", tmp_path, "--cells", ",".join(offer.cells), "--json"
    )
    assert code == 2
    assert list(map(vars, verdict.problems)) == json.loads(printed)["details"]["problems"]
    assert [problem.file for problem in verdict.problems] == [
        "mcqa_first",
        "ioi_second/scores.pt",
        ".",
        ".",
    ]
    assert "one of the offered cells (ioi_first, " in verdict.problems[0].expected


@pytest.mark.parametrize("path", ["importances.pt", "my method/importances.pt", "abs-True/a.pt"])
def test_where_one_cell_is_offered_its_file_needs_no_folder(path, models, tmp_path, workplace, cli):
    offer = Offer(cells=[f"ioi/{models[0]}"], limit=4)
    named = write_circuits(tmp_path / "named", ["ioi_first"])
    (file := tmp_path / "upload" / path).parent.mkdir(parents=True)
    file.write_bytes((named.folder / "ioi_first" / "scores.pt").read_bytes())
    entry = Entry("files", tmp_path / "upload")
    assert BOARD.verify(entry, offer).cells == ["ioi/first"]
    lone, usual = (BOARD.run(one, "ioi/first", offer, workplace) for one in (entry, named))
    assert BOARD.measures(lone) == BOARD.measures(usual)[path.startswith("abs") :]
    assert BOARD.conditions(lone) == BOARD.conditions(usual)
    for source in (file, entry.folder, named.folder):
        assert not cli("circuits", "verify", source, "--cells", offer.cells[0])[0]
    file.rename(file.with_stem("mcqa"))
    assert "such as ioi_first" in BOARD.verify(entry, offer).problems[0].expected


def test_generated_items_follow_the_seed(offer, tmp_path):
    entry = write_circuits(tmp_path / "entry", ["ioi_first", "mcqa_second"])

    def run(seed, **changes):
        place = Workplace(seed, None, tmp_path / str(seed))
        return BOARD.run(entry, "ioi/first", offer.model_copy(update=changes), place)

    results = [run(SEED), run(SEED), run(SEED + 1), run(SEED, data="starter")]
    hashes = [result.provenance.data_hash for result in results]
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 3
    assert str(SEED) not in results[0].to_json()
    assert BOARD.conditions(results[0]) == (
        "corrected protocol, generated private data, test split, limit 6"
    )
    assert results[3].provenance.command.startswith("steelyard circuits evaluate FOLDER ")


@pytest.mark.parametrize("task", ["ioi", "mcqa", "arithmetic_addition", "ravel"])
def test_no_generated_item_is_a_public_one(task):
    source = RAVEL if task == "ravel" else TASKS[task]

    def pairs(rows):
        kind = next(key for key in rows[0] if key.endswith("_counterfactual"))
        return {(row["prompt"], row[kind]["prompt"]) for row in rows}

    public, secret = source.starter("test"), secret_rows(source, "test", SEED)
    assert len(secret) > len(public) / 2
    assert not pairs(public) & pairs(secret)


def test_estimates_do_not_depend_on_the_order_of_the_rows(models, tmp_path):
    entry = write_circuits(tmp_path / "entry", ["custom_first"])
    offer, residuals = Offer(cells=[f"custom/{models[0]}"], data="private"), []
    for step in (1, -1):
        quiz.write(tmp_path / str(step) / "test.jsonl", marked_pairs(8)[::step])
        place = Workplace(SEED, tmp_path / str(step), tmp_path)
        measure = BOARD.measures(BOARD.run(entry, "custom/first", offer, place))[0]
        residuals.append(measure.estimates[0].residuals)
    assert residuals[0] == pytest.approx(residuals[1], abs=1e-4)


def test_one_task_on_two_models_shares_its_items(offer, tmp_path, workplace):
    entry = write_circuits(tmp_path / "entry", ["ioi_first", "ioi_second"])
    first, second = (BOARD.run(entry, f"ioi/{m}", offer, workplace) for m in ("first", "second"))
    assert first.details["pairs"]["keys"] == second.details["pairs"]["keys"]
    # The same values, as another tokenizer that drops a pair would leave them.
    values = first.details["per_example"]
    second.details["per_example"] = {name: np.array(rows)[..., 1:] for name, rows in values.items()}
    del second.details["pairs"]["keys"][0]
    one, other = (BOARD.measures(result)[0] for result in (first, second))
    assert one.items != other.items
    (a,), (b,) = one.estimates, other.estimates
    assert spearmanr(a.residuals[np.isin(a.keys, b.keys)], b.residuals).statistic > 0.5


@pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")
def test_the_board_and_compare_find_the_same_difference(models, tmp_path, workplace):
    offer = Offer(cells=[f"ioi/{models[0]}"], data="starter", limit=8)
    results = {
        name: BOARD.run(
            write_circuits(tmp_path / name, ["ioi_first"], seed), "ioi/first", offer, workplace
        )
        for seed, name in enumerate("ab")
    }
    compared = circuits.compare(results).scores
    for first, second in zip(*map(BOARD.measures, results.values()), strict=True):
        found = difference(first.estimates[0], second.estimates[0])
        expected = compared[f"b - a/{first.column.metric}"]
        assert found.low < found.high
        assert found.model_dump() == pytest.approx(expected.model_dump(), abs=1e-6)


def test_a_circuit_for_one_score_fills_one_column(offer, tmp_path, workplace):
    entry = write_circuits(tmp_path / "entry", ["abs-True/ioi_first"])
    result = BOARD.run(entry, "ioi/first", offer, workplace)
    assert [measure.column.metric for measure in BOARD.measures(result)] == ["cmd"]
    view = BOARD.view(BOARD.redact(result))
    assert [b.title for b in view.details if isinstance(b, Chart)] == [
        "Faithfulness, ranked by magnitude"
    ]


@pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")
def test_interpbench_is_scored_on_its_true_edges(tmp_path, workplace):
    folder = lens.save(tmp_path / "known", induction.CONFIG, induction.weights())
    graph = circuits.Graph.of(load_model(folder))
    submissions.write(folder / "interpbench_graph.json", submissions.flags(graph, 9))
    submissions.write(tmp_path / "entry" / "ioi_interpbench" / "a.pt", submissions.scores(graph))
    entry, offer = Entry("files", tmp_path / "entry"), Offer(cells=[f"ioi/interpbench={folder}"])
    (cell,) = BOARD.verify(entry, offer).cells
    result = BOARD.run(entry, cell, offer, workplace)
    (measure,) = BOARD.measures(result)
    assert [measure.column] == list(BOARD.columns(offer))
    assert (measure.column.metric, measure.score) == ("auroc", result.scores["auroc"])
    assert BOARD.view(BOARD.redact(result)).details[0].title == "ROC curves"


@pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")
def test_a_run_and_a_submission_are_read_as_rows(models, tmp_path):
    options = {"data": "starter", "limit": 4, "progress": False}
    names = {"methods": "eap,random", "tasks": "ioi,mcqa", "models": models[0]}
    run = circuits.run_grid(**names, out=tmp_path / "run", discovery_limit=4, **options)
    rows = BOARD.read(tmp_path / "run")
    assert [(row.name, len(row.results)) for row in rows] == [("EAP", 2), ("Random", 2)]
    measure = BOARD.measures(rows[0].results[0])[0]
    assert measure.score == run.scores[f"eap/{measure.column.key}/cpr"]
    assert measure.estimates
    (row,) = BOARD.read(tmp_path / "run" / "results" / "eap_patching_edge")
    assert (row.name, len(row.results)) == ("eap_patching_edge", 2)

    shutil.copytree(tmp_path / "run" / "eap_patching_edge", tmp_path / "mine")
    scored = circuits.evaluate_submission(tmp_path / "mine", model=models[0], **options)
    scored.save(tmp_path / "scored.json")
    (row,) = BOARD.read(tmp_path / "scored.json")
    assert (row.name, BOARD.measures(row.results[0])[0]) == ("mine", measure)


def published(folder, name, scores, model="gpt2"):
    record = {"method_name": "EAP", "results": [{"model_id": model, "scores": scores}]}
    (folder / name).write_text(json.dumps(record))


def curve(height):
    return {"edge_counts": list(range(len(SIZES))), "faithfulness": [height] * len(SIZES)}


def test_mibs_result_files_in_both_shapes(tmp_path):
    published(tmp_path, "new.json", {"ioi": {"CPR": curve(2), "CMD": curve(0.5)}})
    published(tmp_path, "old.json", {"arc-easy": curve(0.75)}, "meta-llama/Llama-3.1-8B")
    published(tmp_path, "qwen.json", {"mcqa": {"CMD": curve(1)}}, "qwen2_5")
    (tmp_path / "request.json").write_text('{"method_name": "EAP", "status": "FINISHED"}')
    (row,) = BOARD.read(tmp_path)
    measures = [measure for result in row.results for measure in BOARD.measures(result)]
    assert {(m.column.metric, m.column.label): m.score.value for m in measures} == pytest.approx(
        {
            ("cpr", "IOI - GPT-2"): 2 * 0.999,
            ("cmd", "IOI - GPT-2"): 0.5 * 0.999,
            ("cpr", "ARC (Easy) - Llama-3.1"): 0.75 * 0.999,
            ("cmd", "ARC (Easy) - Llama-3.1"): 0.25 * 0.999,
            ("cmd", "MCQA - Qwen-2.5"): 0,
        }
    )
    assert all(m.draws is None and m.score.low is None for m in measures)


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        ({"ioi": curve(float("nan"))}, "finite"),
        ({"ioi": curve(1) | {"faithfulness": [1]}}, "at least 10"),
        ({"sums": curve(1)}, "Unknown task 'sums'"),
    ],
)
def test_a_faulty_result_file_is_named(tmp_path, scores, message):
    published(tmp_path, "faulty.json", scores)
    with pytest.raises(SteelyardError, match=rf"faulty\.json.*{message}"):
        BOARD.read(tmp_path)


def test_a_repository_is_read_at_its_commit():
    entry = Entry("repository", address="lab/circuits/runs/eap ig", commit="a" * 40)
    assert source_of(entry) == f"https://huggingface.co/lab/circuits/tree/{'a' * 40}/runs/eap%20ig"
