import json
import shlex
import shutil

import pytest

from steelyard import Result, SteelyardError, load_model, tasks
from steelyard.circuits import (
    Graph,
    evaluate,
    evaluate_submission,
    export_leaderboard,
    export_submission,
    run_grid,
)
from steelyard.core import SteelyardWarning
from steelyard.models import ModelSpec
from tests.support.readers import save_reader
from tests.support.server import publish, python_with_hub
from tests.support.submissions import scores, write, write_nine

# Random models cannot do a task, and say so.
pytestmark = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")

ROWS = {"data": "starter", "limit": 6, "device": "cpu"}


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    """Tiny stand-ins for two of the track's models."""
    folders = {name: save_reader(tmp_path_factory.mktemp("m"), name) for name in ("gpt2", "gemma2")}
    return {name: load_model(folder, device="cpu") for name, folder in folders.items()}


@pytest.fixture
def models(readers):
    return ",".join(f"{name}={model.name}" for name, model in readers.items())


@pytest.fixture
def words(models):
    return ["--model", models, "--data", "starter", "--limit", 6, "--device", "cpu"]


@pytest.fixture
def folder(readers, tmp_path):
    for name, model, seed in [
        ("gpt2_IOI/a.json", "gpt2", 0),
        ("abs-False/mcqa_gemma2/a.pt", "gemma2", 1),
        ("abs-True/mcqa_gemma2/a.pt", "gemma2", 2),
    ]:
        write(tmp_path / "mine" / name, scores(Graph.of(readers[model]), seed=seed))
    return tmp_path / "mine"


@pytest.fixture
def alone(readers):
    def score(task, model, seed):
        circuit = scores(Graph.of(readers[model]), seed=seed)
        return evaluate(readers[model], tasks.load(task, "starter", limit=6), circuit)

    return score


def test_each_score_comes_from_the_circuit_meant_for_it(cli, folder, words, alone, tmp_path):
    code, out, _ = cli("circuits", "evaluate", folder, *words, "--out", tmp_path / "r.json")
    result = Result.load(tmp_path / "r.json")
    assert code == 0
    for task, model, name, seed in [
        ("ioi", "gpt2", "cpr", 0),
        ("ioi", "gpt2", "cmd", 0),
        ("mcqa", "gemma2", "cpr", 1),
        ("mcqa", "gemma2", "cmd", 2),
    ]:
        score = alone(task, model, seed).scores[name]
        assert result.scores[f"{task}/{model}/{name}"] == score
        assert f"{score.value:z.3f} [{score.low:z.3f}, {score.high:z.3f}]" in out
    _, again, _ = cli(*shlex.split(result.provenance.command)[1:], "--json")
    assert Result(**json.loads(again)) == result


def test_nine_circuits_cut_from_scores_score_as_the_scores_do(folder, models, tmp_path):
    export_submission(folder, tmp_path / "nine", form="members", model=models)
    whole, cut = (evaluate_submission(f, model=models, **ROWS) for f in (folder, tmp_path / "nine"))
    assert {c["form"] for c in cut.details["submission"]["circuits"]} == {"members"}
    for name, score in whole.scores.items():
        assert cut.scores[name].value == pytest.approx(score.value, rel=1e-3)


def test_one_cells_folder_takes_any_model_and_data(cli, llama, pairs_file, tmp_path):
    graph, inputs = Graph.of(llama), ["--model", llama.name, "--task", "custom", "--data"]
    words = ["circuits", "evaluate", *inputs, pairs_file, "--device", "cpu"]
    file = write(tmp_path / "one/importances.pt", scores(graph))
    by_file, by_folder = (json.loads(cli(*words, p, "--json")[1]) for p in (file, file.parent))
    assert by_folder["scores"] == by_file["scores"]

    nine = write_nine(tmp_path / "nine", graph)
    (nine / "z.json").write_text("never read")
    code, out, err = cli(*words, nine, "--report", tmp_path / "r.html")
    assert (code, "CPR (higher is better)" in out, "not z.json" in err) == (0, True, True)
    write_nine(nine, graph, extra=[0, 0, 0, 0, 0, 1, 0, 0, 1])
    code, out, err = cli(*words, nine)
    assert (code, out, "2 problems" in err, "4.pt: expected at most" in err) == (
        2,
        "",
        True,
        True,
    )


def test_problems_stop_it_before_any_weights_are_loaded(cli, folder, words, monkeypatch):
    monkeypatch.setattr(ModelSpec, "load", None)
    (folder / "gpt2_IOI/a.json").write_text("{")
    (folder / "ioi_gemma2").mkdir()
    code, _, err = cli("circuits", "evaluate", folder, *words)
    assert code == 2
    for text in ("2 problems", "a.json: expected a circuit", "0 files"):
        assert text in err


def test_some_cells_can_be_chosen(folder, readers, models):
    gpt2 = f"gpt2={readers['gpt2'].name}"
    (folder / "abs-True/mcqa_gemma2/a.pt").write_text("broken, and not asked for")
    write(folder / "ioi_or_mcqa_gpt2/a.pt", scores(Graph(1, 1, 1)))
    result = evaluate_submission(folder, model=gpt2, task="ioi", **ROWS)
    assert result.details["warnings"][0].startswith("Not read. ioi_or_mcqa_gpt2")
    assert result.details["columns"] == [{"task": "ioi", "model": "gpt2"}]
    with pytest.raises(SteelyardError, match="no cell for arc_easy"):
        evaluate_submission(folder, model=gpt2, task="ioi,arc-easy", **ROWS)
    with pytest.raises(SteelyardError, match="LABEL=SOURCE"):
        evaluate_submission(folder, model=readers["gpt2"].name, **ROWS)


def test_finished_cells_are_kept_until_all_are(cli, folder, readers, words, tmp_path):
    copy = shutil.copytree(readers["gemma2"].name, tmp_path / "copy")
    (copy / "model.safetensors").rename(tmp_path / "weights")
    words[1] = f"gpt2={readers['gpt2'].name},gemma2={copy}"
    code, out, err = cli("circuits", "evaluate", folder, *words, "--json")
    assert (code, "mcqa/gemma2: Cannot load the model" in err) == (2, True)
    assert {name.rpartition("/")[0] for name in json.loads(out)["scores"]} == {"ioi/gpt2"}
    (tmp_path / "weights").rename(copy / "model.safetensors")
    for n_kept in (1, 0):
        code, _, err = cli("circuits", "evaluate", folder, *words)
        assert (code, err.count("already done")) == (0, n_kept)


def test_it_runs_with_nowhere_to_keep_its_cells(cli, folder, words, monkeypatch):
    monkeypatch.setenv("STEELYARD_CHECKPOINTS", str(folder / "gpt2_IOI/a.json"))
    code, _, err = cli("circuits", "evaluate", folder, *words)
    assert (code, "Set STEELYARD_CHECKPOINTS" in err) == (0, True)


def test_a_hub_repository_is_evaluated(server, folder, words, alone, tmp_path):
    publish(server, "lab/circuits", folder, commit := "a" * 40)
    command = ["-m", "steelyard", "circuits", "evaluate", "lab/circuits", *map(str, words)]
    done = python_with_hub(server, tmp_path / "home", *command, "--json")
    assert done.returncode == 0, done.stderr
    result = Result(**json.loads(done.stdout))
    expected = alone("mcqa", "gemma2", 2).scores["cmd"].value
    assert result.scores["mcqa/gemma2/cmd"].value == pytest.approx(expected, rel=1e-3)
    assert result.details["submission"]["commit"] == commit


def test_the_leaderboards_json(cli, folder, models, alone, tmp_path):
    evaluate_submission(folder, model=models, **ROWS).save(saved := tmp_path / "r.json")
    words = ["circuits", "export-leaderboard", saved, "--out", out := tmp_path / "board.json"]
    assert "--name" in cli(*words)[2]
    code, _, err = cli(*words, "--name", "Mine", "--description", "Random")
    assert (code, "from the data starter" in err) == (0, True)

    def curves(task, model, seeds):
        found = {}
        for name, seed in zip(("cpr", "cmd"), seeds, strict=True):
            curve = alone(task, model, seed).details["curves"][name]
            found[name.upper()] = {
                "edge_counts": curve["edges"],
                "faithfulness": curve["faithfulness"],
            }
        return {"model_id": model, "scores": {task: found}}

    assert json.loads(out.read_text()) == {
        "method_name": "Mine",
        "description": "Random",
        "results": [curves("ioi", "gpt2", (0, 0)), curves("mcqa", "gemma2", (1, 2))],
    }
    assert "also reads" in cli(*words[:-1], saved, "--name", "Mine")[2]


def test_a_run_becomes_a_submission_and_a_row_of_the_board(models, tmp_path):
    run, out = tmp_path / "run", tmp_path / "board.json"
    result = run_grid("eap,random", "ioi,mcqa", models, run, discovery_limit=4, **ROWS)
    assert export_submission(run / "eap_patching_edge", tmp_path / "out", model=models).details[
        "valid"
    ]
    scored = evaluate_submission(tmp_path / "out", model=models, **ROWS).scores
    assert scored == {k[4:]: v for k, v in result.scores.items() if k.startswith("eap/")}
    with pytest.raises(SteelyardError, match="--method: eap, random"):
        export_leaderboard(result, out)
    with pytest.warns(SteelyardWarning, match="The file cannot say so"):
        record = export_leaderboard(result, out, method="Random")
    curve = record["results"][0]["scores"]["ioi"]["CPR"]["faithfulness"]
    own = Result.load(run / "results/random_patching_edge/ioi_gpt2.json")
    assert (record["method_name"], curve) == (
        "random",
        own.details["curves"]["cpr"]["faithfulness"],
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda r: r.provenance.settings.update(ablation="mean"), "under patching"),
        (lambda r: setattr(r.provenance, "model", "lab/other"), "no cell of the leaderboard"),
        (lambda r: r.details.pop("curves"), "no whole curves"),
        (lambda r: r.details["curves"]["cpr"].pop("edges"), "no whole curves"),
        (lambda r: r.details["curves"]["cmd"]["faithfulness"].pop(), "no whole curves"),
    ],
)
def test_what_the_board_cannot_hold_is_refused(alone, tmp_path, change, message):
    result = alone("ioi", "gpt2", 0)
    result.provenance.model = "openai-community/gpt2"
    export_leaderboard(result, tmp_path / "good.json", name="Mine")
    change(result)
    with pytest.raises(SteelyardError, match=message):
        export_leaderboard(result, tmp_path / "bad.json", name="Mine")
    assert not (tmp_path / "bad.json").exists()


@pytest.mark.parametrize("place", ["mcqa_best", "mcqa_gemma2", "mcqa_gemma2/a.pt"])
def test_a_lone_circuit_is_scored_on_its_folders_task(cli, readers, tmp_path, place):
    model = readers["gemma2"]
    write(tmp_path / place.removesuffix("/a.pt") / "a.pt", scores(Graph.of(model)))
    words = ["--model", model.name, "--data", "starter", "--limit", 4, "--json"]
    for more, task in [([], "mcqa"), (["--task", "ioi"], "ioi")]:
        _, out, _ = cli("circuits", "evaluate", tmp_path / place, *words, *more)
        assert json.loads(out)["provenance"]["task"] == task


def test_a_lone_folder_of_two_tasks_is_refused_until_one_is_chosen(readers, tmp_path):
    model, folder = readers["gpt2"], tmp_path / "ioi_mcqa_gpt2"
    write(folder / "a.pt", scores(Graph.of(model)))
    with pytest.raises(SteelyardError, match="more than one task in the name: ioi, mcqa"):
        evaluate_submission(folder, model=model.name, **ROWS)
    assert evaluate_submission(folder, model=model.name, task="ioi", **ROWS).scores["cpr"]


@pytest.mark.parametrize("place", ["abs-False", "abs-False/mcqa_gemma2"])
def test_half_a_submission_says_which_score_it_is_for(readers, folder, place):
    result = evaluate_submission(folder / place, model=f"gemma2={readers['gemma2'].name}", **ROWS)
    assert any("for CPR alone. The CMD here" in text for text in result.details["warnings"])


def test_the_exports_take_the_usual_output_options(cli, folder, models, tmp_path):
    words = ["--model", models, "--partial", "--out", tmp_path / "out", "--report"]
    assert cli("circuits", "export", folder, *words, tmp_path / "no" / "a.html")[0] == 2
    assert cli("circuits", "export", folder, *words, report := tmp_path / "a.html")[0] == 0
    assert "mcqa_gemma2" in report.read_text()

    evaluate_submission(folder, model=models, **ROWS).save(saved := tmp_path / "r.json")
    words = ["--name", "Mine", "--json", "--out", board := tmp_path / "board.json"]
    printed = Result(**json.loads(cli("circuits", "export-leaderboard", saved, *words)[1]))
    assert printed.details["leaderboard"] == json.loads(board.read_text())
