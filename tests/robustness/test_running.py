"""`run`, `rescore` and `compare` as a user calls them, against a scripted server."""

import json
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import pytest

from steelyard import robustness
from steelyard.core import Result, SteelyardError
from steelyard.models.generation import Endpoint, Failure
from steelyard.robustness import running
from steelyard.robustness.options import DESIGNS
from steelyard.robustness.plan import RunPlan
from tests.support import quiz
from tests.support.endpoint import error, prompt_of, serve_chat


@pytest.fixture
def chat():
    with serve_chat(lambda body: quiz.erratic(prompt_of(body))) as server:
        server.command = ["robustness", "run", "--model", "m", "--endpoint", server.url]
        yield server


def test_the_same_command_with_reuse_asks_for_nothing_twice(cli, chat, sums):
    code, out, _ = cli(*chat.command, "--data", sums(3), "--json")
    first, asked = json.loads(out), list(chat.bodies)
    assert code == 0
    # One of the four orders is the question as it stands, which a prompt has asked already.
    assert len({json.dumps(body) for body in asked}) == len(asked) == 3 * (10 + 3 + 5)
    assert sorted(body["temperature"] for body in asked) == [0] * 39 + [0.7] * 15
    _, out, _ = cli(*shlex.split(first["provenance"]["command"])[1:], "--reuse", "--json")
    assert (json.loads(out), chat.bodies) == (first, asked)


def test_a_dry_run_counts_what_a_run_then_asks(cli, chat, sums, workplace):
    command = [*chat.command, "--data", sums(9), "--reuse", "--limit"]
    assert "Prompt tokens" in cli(*command, 2, "--dry-run")[1]
    assert (chat.bodies, [path.name for path in workplace.iterdir()]) == ([], ["sums.jsonl"])
    cli(*command, 2)
    before = len(chat.bodies)
    estimate = json.loads(cli(*command, 5, "--dry-run", "--json")[1])["details"]["estimate"]
    cli(*command, 5)
    assert (
        (estimate["stored"], estimate["to_ask"]) == (before, len(chat.bodies) - before) == (36, 54)
    )


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=lambda stop: stop.name)
def test_a_stopped_run_resumes_to_the_same_result(cli, chat, sums, stop):
    command = [*chat.command, "--data", str(sums(3)), "--concurrency", "1", "--json", "--out"]
    whole = json.loads(cli(*command, "whole")[1])
    total, script, reached, go_on = (
        len(chat.bodies),
        chat.script,
        threading.Event(),
        threading.Event(),
    )

    def pausing(body):
        if len(chat.bodies) == total + 30:
            reached.set()
            go_on.wait(60)
        return script(body)

    chat.script = pausing
    arguments = [sys.executable, "-m", "steelyard", *command, "stopped"]
    with subprocess.Popen(
        arguments,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell may ignore it
    ) as process:
        try:
            assert reached.wait(120)
            process.send_signal(stop)
            assert "Traceback" not in process.communicate(timeout=60)[1]
        finally:
            process.kill()
            go_on.set()
    assert process.returncode != 0
    partial = quiz.quietly(robustness.rescore, "stopped")
    assert partial.details["partial"]
    resumed = json.loads(cli(*command, "stopped")[1])
    assert resumed["scores"] == whole["scores"]
    assert resumed["details"]["datasets"] == whole["details"]["datasets"]
    assert len(chat.bodies) <= 2 * total + 2


def test_requests_without_a_response_fail_the_command_and_are_asked_again(sums):
    def flaky(prompt):
        return Failure("unavailable", "Down.") if quiz.number(prompt) else quiz.right(prompt)

    with pytest.raises(SteelyardError, match="19 requests got no response"):
        robustness.check_finished(quiz.run(flaky, sums(2), out="run"))
    assert set(RunPlan.read(Path("run")).failures.values()) == {Failure("unavailable", "Down.")}
    model = quiz.Scripted(quiz.right)
    result = quiz.run(model, sums(2), out="run")
    assert not RunPlan.read(Path("run")).failures
    assert {quiz.number(request.prompt) for request in model.asked} == {1}
    assert not result.details["partial"]


def test_a_partial_run_prints_and_saves_its_scores_and_exits_with_2(cli, sums, monkeypatch):
    def flaky(prompt):
        return Failure("unavailable", "Down.") if quiz.number(prompt) else quiz.right(prompt)

    monkeypatch.setattr(running, "backend_from", lambda *_: quiz.Scripted(flaky))
    code, out, err = cli("robustness", "run", "--model", "m", "--data", sums(2), "--out", "run")
    assert (code, Result.load("run/result.json").details["partial"]) == (2, True)
    assert "SCORE (partial" in out
    assert "19 requests got no response" in err


def test_a_run_with_no_response_gives_the_cause(sums):
    with pytest.raises(SteelyardError, match=r"no response to score\. Too long\."):
        quiz.run(lambda prompt: Failure("too_long", "Too long."), sums(1))


def test_a_prompt_beyond_the_context_is_reported(cli, chat, sums):
    def script(body):
        if quiz.number(prompt_of(body)) == 1:
            return error(400, "Past the maximum context length.", code="context_length_exceeded")
        return quiz.right(prompt_of(body))

    chat.script = script
    code, out, err = cli(*chat.command, "--data", sums(3), "--json")
    assert (code, json.loads(out)["scores"]["custom/accuracy"]["value"]) == (0, 1)
    assert "19 requests did not fit the model's context" in err


@pytest.mark.parametrize("samples", [True, False])
def test_a_server_that_does_not_sample_is_noticed(cli, chat, sums, samples):
    def script(body):
        return f"Well, {samples and body['seed']}. " * 12 + quiz.right(prompt_of(body))

    chat.script = script
    _, _, err = cli(*chat.command, "--data", sums(2), "--task", "non-greedy")
    assert ("ignores the temperature" not in err) == samples


def test_copies_of_one_sample_are_not_counted_as_agreeing(chat, sums):
    chat.script = lambda body: "Well. " * 20 + quiz.right(prompt_of(body))
    result = quiz.run(Endpoint(chat.url, "m"), sums(20), tasks="non-greedy", out="run")
    assert (result.scores["custom/accuracy"].value, result.details["official"]) == (1, False)
    assert "custom/consistency" not in result.scores
    assert "temperature" in result.provenance.settings["ignored"]
    upstream = quiz.quietly(robustness.rescore, "run", protocol="upstream")
    assert upstream.scores["custom/consistency"].value == 1


def test_a_margin_draws_until_the_intervals_are_that_tight(sums):
    model, data = quiz.Scripted(quiz.erratic), sums(1000)
    result = quiz.run(model, data, margin=0.09, tasks="choice-order")
    n = result.details["datasets"]["custom"]["questions"]
    assert 0.15 < max(score.high - score.low for score in result.scores.values()) <= 0.18
    assert 50 < n == len(model.asked) / 4
    assert quiz.run(model, data, limit=n, tasks="choice-order").scores == result.scores
    estimate = quiz.run(model, data, margin=0.09, tasks="choice-order", dry_run=True)
    assert n <= estimate.details["estimate"]["questions"] < 2 * n


def test_a_margin_out_of_reach_is_reported(sums):
    result = quiz.run(quiz.erratic, sums(100), margin=0.01, limit=60, tasks="choice-order")
    assert result.details["datasets"]["custom"]["questions"] == 60
    assert "no more to draw" in result.details["warnings"][0]


def test_another_seed_draws_other_samples(sums):
    model = quiz.Scripted(quiz.right)
    quiz.run(model, sums(1), tasks="non-greedy", seed=1)
    assert [request.seed for request in model.asked] == [6, 7, 8, 9, 10]


def test_starter_data_gives_a_whole_row_that_is_marked(workplace):
    result = quiz.run(lambda prompt: "The best answer is A. \\boxed{1}", "starter", limit=3)
    assert set(result.scores) == {
        f"{dataset}/{name}"
        for dataset in ("mmlu_pro", "agieval", "math")
        for name in ("accuracy", "min", "max", "consistency")
    }
    shown = robustness.view(result)
    assert shown.title == "SCORE (partial, not official)"
    assert "starter questions (model-written)" in shown.summary[0].caption


def test_only_scores_own_questions_and_settings_are_official(workplace, monkeypatch):
    quiz.run(lambda prompt: "A", "starter", limit=1, out="run")
    plan = RunPlan.read(workplace / "run")
    plan.departures, plan.provenance.data = [], "official"
    plan.write(workplace / "run")
    assert not quiz.quietly(robustness.rescore, "run").details["official"]
    for name in ("mmlu_pro", "agieval", "math"):
        monkeypatch.setitem(vars(DESIGNS[name]), "sizes", {"test": 1})
    assert quiz.quietly(robustness.rescore, "run").details["official"]


def test_a_moved_folder_is_rescored_without_torch(sums, workplace):
    result = quiz.run(quiz.erratic, sums(3), out="here", seed=3)
    Path("here").rename("there")
    script = (
        "import sys, steelyard\n"
        "steelyard.robustness.view(result := steelyard.robustness.rescore('there'))\n"
        "result.save('again.json')\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
    again = Result.load("again.json")
    assert (again.scores, again.details["datasets"]) == (result.scores, result.details["datasets"])


def test_out_may_name_a_file(cli, chat, sums):
    cli(*chat.command, "--data", sums(2), "--out", "scores.json")
    assert (
        quiz.quietly(robustness.rescore, "scores.json").scores == Result.load("scores.json").scores
    )


def test_python_takes_the_commands_options(cli, chat, sums):
    _, out, _ = cli(*chat.command, "--data", sums(2), "--task", "prompt", "--top-k", 5, "--json")
    options = {"endpoint": chat.url, "tasks": "prompt", "top_k": 5, "out": "copy.json"}
    result = quiz.quietly(robustness.run, "m", sums(2), **options)
    assert (
        json.loads(out) == json.loads(result.to_json()) == json.loads(Path("copy.json").read_text())
    )


def test_the_copy_of_the_result_never_replaces_the_questions(workplace):
    Path("rows.json").write_text(rows := json.dumps(quiz.rows(1)))
    with pytest.raises(SteelyardError, match="also reads or writes it"):
        quiz.run(quiz.right, "rows.json", out="rows.json")
    assert Path("rows.json").read_text() == rows


def test_a_dataframe_is_scored_as_its_csv_is(chat, workplace):
    frame = pd.DataFrame(quiz.rows(3))
    frame.to_csv("sums.csv", index=False)
    model = Endpoint(chat.url, "m")
    in_memory, saved = (quiz.run(model, data, tasks="prompt") for data in (frame, "sums.csv"))
    assert in_memory.details["datasets"] == saved.details["datasets"]
    assert (in_memory.provenance.data, in_memory.provenance.command) == ("DataFrame", None)


@pytest.mark.parametrize("out", [None, "run"])
def test_a_run_that_is_kept_among_its_questions_resumes(sums, out):
    sums(2)
    first, again = (quiz.run(quiz.right, ".", out=out) for _ in range(2))
    assert again == first


def test_a_newer_run_format_is_refused(sums):
    quiz.run(quiz.right, sums(1), out="run")
    Path("run/run.json").write_text('{"format": 4}')
    with pytest.raises(SteelyardError, match="Upgrade Steelyard"):
        robustness.rescore("run")


def test_a_folder_keeps_one_models_run(sums):
    quiz.run(quiz.right, sums(1), out="run")
    with pytest.raises(SteelyardError, match="holds a run of scripted"):
        quiz.run(quiz.Scripted(quiz.right, "other"), sums(1), out="run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--task", "promt"], "Did you mean 'prompt'"),
        (["--margin", "2"], "such as 0.02"),
        (["--temperature", "0"], "must be above 0"),
        (["--top-p", "7"], "top p must be at most 1"),
        (["--templates", "nowhere"], "no file or folder 'nowhere'"),
        (["--dataset", "math"], "It has custom"),
        (["--report", "sums.jsonl"], "Cannot write sums.jsonl"),
        (["--out", "sums.jsonl"], "Cannot make the folder"),
    ],
)
def test_a_mistake_costs_no_request(cli, chat, sums, arguments, message):
    code, out, err = cli(*chat.command, "--data", sums(1), *arguments)
    assert (code, out, chat.bodies) == (2, "", [])
    assert message in err


def test_a_wrong_key_fails_at_once(cli, chat, sums):
    chat.key = "right"
    code, _, err = cli(*chat.command, "--data", sums(20))
    assert code == 2
    assert "key" in err
    assert len(chat.bodies) <= 8
