"""Another checkpoint behind the same address and name never gets the old one's score."""

import json
import shutil
from pathlib import Path

import pytest

from steelyard import SteelyardError, humanlike, robustness
from steelyard.models.generation import Endpoint, endpoint
from tests.support import quiz
from tests.support.endpoint import Answer, completion, error, prompt_of, serve_chat

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")


@pytest.fixture
def chat(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(endpoint, "FIRST_WAIT_SECONDS", 0.001)
    Path("one.json").write_text(json.dumps(["{question}{options}"]))
    quiz.write(Path("sums.jsonl"), quiz.rows(8))
    with serve_chat() as server:
        yield server


def checkpoint(is_good, **reported):
    def script(body):
        if "spiky" in (prompt := prompt_of(body)).lower():
            text = "Round" if is_good else "Spiky"
        else:
            text = quiz.choosing(prompt, int(not is_good))
        return Answer(completion(text).body | reported)

    return script


def score(model, **options):
    options |= {"templates": "one.json", "tasks": "prompt"}
    return quiz.run(model, "sums.jsonl", **options).scores["custom/accuracy"].value


def roundness(model, limit=2, **options):
    options |= {"experiments": "E1", "limit": limit, "samples": 2, "progress": False}
    cells = humanlike.run(model, "starter", **options).details["experiments"]["E1"]["cells"]
    return sum(cell["model"][0] for cell in cells) / (2 * len(cells))


@pytest.fixture(params=[score, roundness])
def run(request, chat):
    """Asks eight requests, and gives the share that a good checkpoint answered."""

    def run_(script, **options):
        chat.script, chat.bodies = script, []
        return request.param(Endpoint(chat.url, "m", concurrency=1), out="run", **options)

    return run_


def stopping_after(chat, n, script):
    return lambda body: script(body) if len(chat.bodies) <= n else error(402)


def test_a_finished_run_is_asked_afresh_and_its_replies_stay(run, chat):
    assert run(checkpoint(True), limit=1) == 1
    before = {path: path.read_bytes() for path in Path("run").rglob("*.jsonl")}
    assert run(checkpoint(False)) == 0
    assert {path: path.read_bytes() for path in before} == before
    assert (run(checkpoint(True), reuse=True), chat.bodies) == (0, [])
    assert run(checkpoint(True)) == 1


def test_a_folder_that_does_not_say_is_finished_if_it_has_a_result(run):
    run(checkpoint(True))
    Path("run/responses/state").unlink()
    assert run(checkpoint(False)) == 0


def test_a_named_folder_keeps_its_replies(run, chat, monkeypatch):
    assert run(checkpoint(True), responses="kept") == 1
    shutil.rmtree("run")
    monkeypatch.setenv("STEELYARD_RESPONSES", "kept")
    assert (run(checkpoint(False)), chat.bodies) == (1, [])


def test_an_unfinished_run_resumes_even_after_a_finished_one(run, chat):
    run(checkpoint(False))
    with pytest.raises(SteelyardError, match="no credit"):
        run(stopping_after(chat, 5, checkpoint(True)))
    assert (run(checkpoint(True)), len(chat.bodies)) == (1, 3)


@pytest.mark.parametrize("field", ["model", "system_fingerprint"])
def test_an_unfinished_run_starts_again_if_another_model_answers(run, chat, field):
    old, new = (checkpoint(n, **{"model": "m"} | {field: f"v{n}"}) for n in (1, 0))
    with pytest.raises(SteelyardError, match="no credit"):
        run(stopping_after(chat, 5, old))
    assert run(new) == 0
    assert run(lambda body: (new if len(chat.bodies) <= 3 else old)(body)) == 1


@pytest.mark.parametrize(("fingerprint", "share"), [("old", 1), ("new", 0)])
def test_a_run_that_needs_only_stored_replies_checks_who_answers(run, chat, fingerprint, share):
    old = checkpoint(True, model="m", system_fingerprint="old")
    run(old)
    Path("run/responses/state").write_text("unfinished")
    assert run(checkpoint(False, model="m", system_fingerprint=fingerprint)) == share
    assert (len(chat.bodies) == 1) == share


def test_a_named_folder_is_never_blended(run):
    run(checkpoint(True, model="old"), responses="kept", limit=1)
    with pytest.raises(SteelyardError, match=r"reports 'new'.*from 'old'.*another folder"):
        run(checkpoint(False, model="new"), responses="kept")


def test_machines_that_answer_side_by_side_are_one_deployment(run, chat):
    def script(body):
        return checkpoint(True, model="m", system_fingerprint=f"fp{len(chat.bodies) % 3}")(body)

    assert run(script) == 1
    assert not Path("run/responses.2").exists()


def test_the_latest_replies_are_those_that_are_rescored(chat):
    for is_good in (True, False):
        chat.script = checkpoint(is_good)
        score(Endpoint(chat.url, "m"), out="run")
    chat.script = lambda body: error(401)
    with pytest.raises(SteelyardError, match="401"):
        score(Endpoint(chat.url, "m"), out="run")
    assert quiz.quietly(robustness.rescore, "run").scores["custom/accuracy"].value == 0
    assert score(Endpoint(chat.url, "m"), out="run", reuse=True) == 0
