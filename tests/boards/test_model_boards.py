"""SCORE and Humanlikeness, whose rows are models."""

import json
import shutil
import zipfile

import pytest

from steelyard import humanlike, robustness
from steelyard.core import downloads
from steelyard.core.board import Entry, Offer, Workplace
from steelyard.core.errors import DownloadError, SteelyardError, SteelyardWarning
from steelyard.humanlike.board import BOARD as HLB
from steelyard.robustness import starter
from steelyard.robustness.board import BOARD as SCORE
from steelyard.server import Server
from steelyard.server.standings import Boards, Selection, select
from tests.support import quiz
from tests.support.boards import SEED
from tests.support.endpoint import serve_chat
from tests.support.entering import offering, type_in
from tests.support.humanlike import official_files

both = pytest.mark.parametrize("board", [SCORE, HLB], ids=["SCORE", "HLB"])


def offer_of(model, **settings):
    return Offer(models=[str(model)], data="private", settings=settings)


@both
def test_a_folder_on_the_server_is_no_model(board, models, workplace):
    entry = Entry("model", address=str(models[0]))
    (problem,) = board.verify(entry, board.default).problems
    assert "id on the hub" in problem.expected
    with pytest.raises(SteelyardError, match="id on the hub"):
        board.run(entry, "math", board.default, workplace)


@both
def test_only_offered_models_are_taken(board, models):
    offer = board.default.model_copy(update={"models": ["gpt2", "HuggingFaceTB/*"]})
    (problem,) = board.verify(Entry("model", address="lab/other"), offer).problems
    assert problem.expected == "one of the offered models (gpt2, HuggingFaceTB/*)"
    small = offer_of(models[0], max_parameters=1000)
    (problem,) = board.verify(Entry("model", address=str(models[0])), small).problems
    assert problem.expected == "at most 1,000 parameters"


@both
def test_a_models_own_code_is_never_run(board, models, tmp_path):
    folder = shutil.copytree(models[0], tmp_path / "model")
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": code}))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'trace')!r}, 'w').close()")
    assert board.verify(Entry("model", address=str(folder)), offer_of(folder)).problems
    assert not (tmp_path / "trace").exists()


@pytest.mark.parametrize("dataset", ["agieval", "mmlu_pro", "math"])
def test_generated_questions_are_not_the_public_ones(dataset):
    public, secret, again, other = (
        [row.get("question") or row["problem"] for row in starter.questions(dataset, seed)]
        for seed in (None, SEED, SEED, SEED + 1)
    )
    assert len(secret) > 50
    assert set(public).isdisjoint(secret)
    assert secret == again != other


def test_a_model_is_asked_generated_questions(models, workplace):
    offer = Offer(models=[str(models[0])], limit=1, settings={"max_new_tokens": 2})
    result = SCORE.run(Entry("model", address=str(models[0])), "math", offer, workplace)
    accuracy, consistency = SCORE.measures(result)
    assert accuracy.spread == (result.scores["math/min"].value, result.scores["math/max"].value)
    assert consistency.spread is None
    assert str(SEED) not in result.to_json()
    assert SCORE.conditions(result) == (
        "corrected protocol, generated private data, test split, limit 1, 2 new tokens"
    )


def test_words_graded_as_text_stand_apart_from_rows_graded_as_mathematics(models, tmp_path):
    (tmp_path / "custom_math.csv").write_text("question,answer\nNorway's capital?,Oslo\n")
    offer = offer_of(models[0], max_new_tokens=1).model_copy(update={"cells": ["custom_math"]})
    entry, place = Entry("model", address=str(models[0])), Workplace(SEED, tmp_path, tmp_path / "s")
    result = SCORE.run(entry, "custom_math", offer, place)
    assert SCORE.conditions(SCORE.redact(result)).endswith("words graded as text")


def test_uploaded_responses_are_graded_here(tmp_path, workplace):
    folder = tmp_path / "upload" / "run"
    direct = quiz.run(
        lambda _: "The best answer is A", "starter", out=folder, limit=2, datasets="agieval"
    )
    (folder / "result.json").write_text("forged")
    entry = Entry("responses", folder.parent)
    assert not SCORE.is_private(SCORE.default, entry.form)
    assert SCORE.verify(entry, SCORE.default).cells == ["agieval"]
    result = SCORE.run(entry, "agieval", SCORE.default, workplace)
    assert result.scores == direct.scores
    assert str(tmp_path) not in result.to_json()

    plan = json.loads((folder / "run.json").read_text())
    (folder / "responses").rename(tmp_path / "outside")
    (folder / "run.json").write_text(json.dumps(plan | {"store": str(tmp_path / "outside")}))
    assert "outside the run's folder" in SCORE.verify(entry, SCORE.default).problems[0].found


def test_submit_gathers_a_runs_own_responses_from_outside_it(tmp_path, cli):
    options = {"limit": 1, "responses": tmp_path / "shared"}
    quiz.run(lambda _: "unsent", "starter", out=tmp_path / "other", datasets="math", **options)
    run = tmp_path / "run"
    direct = quiz.run(lambda _: "A", "starter", out=run, datasets="agieval", **options)
    with offering(tmp_path / "home", "robustness") as (server, client):
        to = f"--server {client.base_url} --token {server.accounts.add('ada')}"
        type_in(cli, f"steelyard submit robustness {run} {to} --check")
        type_in(cli, f"steelyard submit robustness {run} {to} --wait")
        assert "sent this content before" in type_in(
            cli, f"steelyard submit robustness {run / 'result.json'} {to}"
        )
        (row,) = server.rows("robustness")
        with zipfile.ZipFile(server.home.upload(row.submission)) as sent:
            text = b"".join(map(sent.read, sent.namelist())).decode()
    assert row.measures[0].score == direct.scores["agieval/accuracy"]
    assert "unsent" not in text
    assert str(tmp_path) not in text


def test_every_problem_of_an_upload_is_listed_in_plain_words(tmp_path):
    top, questions = tmp_path / "upload", quiz.write(tmp_path / "q.jsonl", quiz.rows(1))
    own = {"grader": r"is (\w)", "responses": tmp_path / "elsewhere"}
    quiz.run(quiz.right, questions, out=top / "a", **own)
    quiz.run(lambda _: "A", "starter", out=top / "b", limit=1, datasets="math")
    shutil.rmtree(top / "b" / "responses")
    quiz.write(top / "c" / "run.json", [{"format": 1}])
    said = list(map(str, SCORE.verify(Entry("responses", top), SCORE.default).problems))
    beginnings = [
        "The upload holds 3 runs: a/run.json, b/run.json, c/run.json.",
        "The responses are to custom, and this board takes agieval, mmlu_pro, math.",
        "a/run.json: The run has a grader of its own",
        "a/run.json: The responses lie outside",
        "b/run.json: No responses came with it.",
        "c/run.json",
    ]
    assert [text[: len(start)] for text, start in zip(said, beginnings, strict=True)] == beginnings


def test_every_damaged_samples_file_is_named(tmp_path):
    names = [f"samples_prompt_robustness_{name}.jsonl" for name in ("agieval", "math")]
    for name in names:
        (tmp_path / name).write_text("{broken\n")
    problems = SCORE.verify(Entry("responses", tmp_path), SCORE.default).problems
    assert [str(problem).partition(",")[0] for problem in problems] == names


def test_runs_share_a_table_only_if_their_own_prompts_are_the_same(tmp_path):
    wordings = {"a": "Solve {question}", "b": "Solve {question}", "c": "Please solve {question}"}
    with Server(tmp_path / "home", {SCORE.name: SCORE}) as server:
        for name, wording in wordings.items():
            (file := tmp_path / f"{name}.json").write_text(json.dumps([wording, "{question}"]))
            options = {"templates": file, "limit": 1, "datasets": "math", "out": tmp_path / name}
            quiz.run(quiz.Scripted(lambda _: "1", name), "starter", **options)
            server.admin.import_rows(SCORE.name, SCORE.read(tmp_path / name))
        standings = Boards(server)[SCORE.name]
    tables = standings.tables(standings.metric())
    assert [[standings.rows[line.row].name for line in t.lines] for t in tables] == [
        ["a", "b"],
        ["c"],
    ]
    assert tables[0].conditions != tables[1].conditions


def test_stored_rows_that_say_only_own_prompts_are_told_apart_by_their_files(tmp_path):
    (file := tmp_path / "a.json").write_text(json.dumps(["Solve {question}", "{question}"]))
    result = quiz.run(lambda _: "1", "starter", templates=file, limit=1, datasets="math")
    del result.details["datasets"]["math"]["wordings"]
    result.details["conditions"] = "corrected protocol, starter data, own prompts, top_k 5"
    named = []
    for name in ("a.json", "a.json", "b.json"):
        result.provenance.settings["templates"] = name
        named.append(SCORE.conditions(result))
    assert named[0] == named[1] != named[2]
    assert named[0].endswith(", top_k 5")


def test_a_board_has_only_hashes_of_a_system_message_and_request_fields(tmp_path, workplace):
    options = {"system": "unshown", "extra_body": {"user": "unshown"}, "out": tmp_path / "run"}
    with serve_chat(lambda _: "The best answer is A") as server:
        options |= {"endpoint": server.url, "limit": 1, "datasets": "agieval"}
        quiz.quietly(robustness.run, "mine", "starter", **options)
    uploaded = SCORE.run(Entry("responses", tmp_path / "run"), "agieval", SCORE.default, workplace)
    (row,) = SCORE.read(tmp_path / "run")
    for result in (uploaded, row.results[0]):
        assert "unshown" not in result.to_json()
        assert f"system message {result.provenance.settings['system']}" in SCORE.conditions(result)


def test_a_run_with_fewer_tasks_has_other_conditions(tmp_path):
    for name, tasks in (("whole", None), ("part", "prompt,non_greedy")):
        quiz.run(lambda _: "A", "starter", out=tmp_path / name, limit=1, tasks=tasks)
    part, whole = SCORE.read(tmp_path)
    assert len(part.results) == len(whole.results) == 3
    assert {SCORE.conditions(result) for result in part.results} == {
        f"{SCORE.conditions(whole.results[0])}, no choice order task"
    }


def template(path, results, **config):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        json.dumps({"config": {"model_name": "lab/model", **config}, "results": results})
    )


def test_the_templates_files_merge_by_model_and_commit(tmp_path):
    first = {"agieval-acc": {"accuracy": 0.5}, "agieval-cr": {"consistency": 0.75}}
    template(tmp_path / "results_1.json", first, model_dtype="torch.bfloat16", model_sha="")
    template(tmp_path / "results_2.json", {"math-acc": 0.25}, model_dtype="BF16")
    template(tmp_path / "results_3.json", first, model_dtype="float16", model_sha="abc")
    merged, other = SCORE.read(tmp_path)
    assert {m.column.key: m.score.value for r in merged.results for m in SCORE.measures(r)} == {
        "agieval/accuracy": 0.5,
        "agieval/consistency": 0.75,
        "math/accuracy": 0.25,
    }
    sources = [row.results[0].provenance for row in (merged, other)]
    assert [(s.dtype, s.model_commit) for s in sources] == [("bfloat16", None), ("float16", "abc")]
    template(tmp_path / "results_4.json", {"math-cr": {"consistency": 45.2}})
    with pytest.raises(SteelyardError, match=r"results_4\.json: math-cr should be a fraction"):
        SCORE.read(tmp_path)


@pytest.mark.parametrize("wrapped", [lambda x: x, lambda x: {"score": x}], ids=["flat", "nested"])
def test_hlbs_result_file(tmp_path, wrapped):
    scores = {f"E{n}": wrapped(n / 10) for n in range(1, 11)}
    overall = {"overall_js_divergence": wrapped(0.55), "overall_confidence_interval": [0.5, 0.6]}
    template(tmp_path / "lab" / "model" / "results.json", scores | overall, model_dtype="BF16")
    (row,) = HLB.read(tmp_path)
    measures = HLB.measures(row.results[0])
    assert [m.column for m in measures] == list(HLB.columns(Offer(data="official")))
    assert [m.column.label for m in measures[:4]] == ["Overall", "E1", "E2", "E3"]
    assert (measures[0].score.low, measures[10].score.value) == (0.5, 1)


def test_hlbs_published_files(shared):
    folder = shared / "data" / "humanlike" / "published"
    with pytest.warns(SteelyardWarning, match="before 12 September 2024"):
        rows = HLB.read(folder)
    assert len({HLB.conditions(row.results[0]) for row in rows}) == 2
    assert len(rows) == len(list(folder.glob("*.json")))
    assert {len(HLB.measures(row.results[0])) for row in rows} == {11}


def test_the_official_layout_as_a_private_folder(models, tmp_path):
    official_files(tmp_path / "private")
    offer = offer_of(models[0], samples=2, max_tokens=2)
    entry, place = (
        Entry("model", address=str(models[0])),
        Workplace(SEED, tmp_path / "private", tmp_path),
    )
    result = HLB.run(entry, HLB.verify(entry, offer).cells[0], offer, place)
    assert [measure.column for measure in HLB.measures(result)] == list(HLB.columns(offer))
    assert len(HLB.view(HLB.redact(result)).summary[0].rows) == 11


def test_missing_human_data_is_the_operators_to_mend(models, monkeypatch):
    def unreachable(file):
        raise ConnectionError("no network")

    monkeypatch.setattr(downloads.WebFile, "cached", lambda file: None)
    monkeypatch.setattr(downloads.WebFile, "download", unreachable)
    offer = HLB.default.model_copy(update={"models": [str(models[0])]})
    with pytest.raises(DownloadError, match=r"lacks the human data.*STEELYARD_DATA") as caught:
        HLB.verify(Entry("model", address=str(models[0])), offer)
    assert "starter" not in str(caught.value)


def test_uploaded_replies_rank_with_a_run_here(shared, monkeypatch, tmp_path, workplace):
    monkeypatch.setenv("STEELYARD_DATA", str(shared / "data"))
    options = {"experiments": "E9", "limit": 3, "samples": 2, "out": tmp_path / "upload"}
    direct = quiz.quietly(
        humanlike.run, quiz.Scripted(lambda _: "she was kind."), "open", **options
    )
    table = tmp_path / "upload" / "replies.csv"
    table.write_text(table.read_text().replace(",Subject,", ",Object,"))  # codes are not trusted
    entry = Entry("responses", table.parent)
    result = HLB.run(entry, HLB.verify(entry, HLB.default).cells[0], HLB.default, workplace)
    assert HLB.measures(result) == HLB.measures(direct)
    assert HLB.conditions(result) == HLB.conditions(direct)


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"thinking": "off"}, "thinking off"),
        ({"reasoning_effort": "low"}, "reasoning effort low"),
        ({"extra_body": {"user": "unshown"}}, "request fields"),
        ({"temperature": 0.3}, "temperature 0.3"),
        ({"top_p": 0.5}, "top p 0.5"),
    ],
)
def test_replies_that_were_asked_for_otherwise_stand_apart(
    option, words, shared, monkeypatch, tmp_path, workplace
):
    monkeypatch.setenv("STEELYARD_DATA", str(shared / "data"))
    options = {"experiments": "E9", "limit": 3, "samples": 2, "out": tmp_path / "run"} | option
    with serve_chat(lambda _: "she was kind.") as server:
        quiz.quietly(humanlike.run, "mine", "open", endpoint=server.url, **options)
    uploaded = HLB.run(Entry("responses", tmp_path / "run"), "", HLB.default, workplace)
    (row,) = HLB.read(tmp_path / "run")
    assert f"2 samples a cell, {words}" in HLB.conditions(uploaded)
    assert HLB.conditions(uploaded) == HLB.conditions(row.results[0])
    assert "unshown" not in row.name + row.results[0].to_json() + uploaded.to_json()


def test_an_address_may_name_an_experiment_as_hlb_does(tmp_path):
    scores = {f"E{n}": n / 10 for n in range(1, 11)} | {"overall_js_divergence": 0.55}
    template(tmp_path / "results.json", scores)
    with Server(tmp_path / "home", {HLB.name: HLB}) as server:
        server.admin.import_rows(HLB.name, HLB.read(tmp_path / "results.json"))
        ((table, _),) = select(Boards(server)[HLB.name], Selection(task=["Word-1"])).parts
    assert [column.key for column in table.columns] == ["E3"]


def test_replies_that_nobody_can_be_compared_with(tmp_path):
    options = {"experiments": "E2", "limit": 2, "samples": 1, "out": tmp_path}
    quiz.quietly(humanlike.run, quiz.Scripted(lambda _: "she left."), "starter", **options)
    (problem,) = HLB.verify(Entry("responses", tmp_path), HLB.default).problems
    assert "neither the official nor the open stimuli" in problem.found
