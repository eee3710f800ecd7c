"""Stopping a run whose first replies are useless, and only such a run."""

import json

import pytest

from steelyard.models.generation import Failure, Response
from steelyard.models.generation.spending import RunStoppedError
from tests.support import quiz
from tests.support.endpoint import completion, error, prompt_of, serve_chat

PROMPTS = {"tasks": "prompt"}  # 120 requests


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return quiz.write(tmp_path / "sums.jsonl", quiz.rows(12))


class Counting(quiz.Scripted):
    """It notes the size of each batch."""

    def __init__(self, script):
        super().__init__(script)
        self.batches = []

    def generate(self, requests):
        self.batches.append(len(requests))
        return super().generate(requests)


def run(server, data, **options):
    return quiz.run("served", data, endpoint=server.url, out="run", **PROMPTS, **options)


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ("I like \x1b[2Jtrains.", r"32 unreadable.*'I like \\x1b\[2Jtrains.*--templates.*--grader"),
        (Response("Well, " * 900 + "so", "length"), r"32 cut off.*'\.\.\..*so'.*--max-new-tokens"),
        (Response("<think>Hmm", "length"), "32 cut off while thinking.*Hmm.*--thinking-tokens"),
        (Response("", "content_filter"), "32 unreadable.*empty.*content_filter"),
        (Failure("rejected", "Not allowed."), "32 rejected.*Not allowed"),
        (Failure("too_long", "No room."), "32 too long.*No room"),
    ],
)
def test_a_useless_start_stops_the_run_and_says_why(data, reply, said):
    model = quiz.Scripted(lambda prompt: reply)
    with pytest.raises(RunStoppedError, match=f"{said}.*--no-stop-early") as stop:
        quiz.run(model, data, **PROMPTS)
    assert len({request.prompt for request in model.asked}) <= 64
    assert len(str(stop.value)) < 600


def test_the_same_command_stops_again_and_the_flag_resumes_it(data):
    model = quiz.Scripted(lambda prompt: "Hmm.")
    asked = set()
    for _ in range(2):
        with pytest.raises(RunStoppedError):
            quiz.run(model, data, **PROMPTS)
        asked.add(len(model.asked))
    assert len(asked) == 1
    finished = quiz.run(model, data, stop_early=False, **PROMPTS)
    assert quiz.run(model, data, **PROMPTS).scores == finished.scores  # all is stored
    assert len(model.asked) == 120


def test_an_endpoint_gets_only_a_sample_of_questions_and_templates(data):
    with serve_chat(lambda body: "Hmm.") as server:
        with pytest.raises(RunStoppedError):
            run(server, data)
        prompts = list(map(prompt_of, server.bodies))
        assert len(prompts) == 32
        assert len(set(map(quiz.number, prompts))) > 8
        run(server, data, stop_early=False)
    assert len(server.bodies) == 120


def test_a_server_that_was_mended_is_asked_afresh(data):
    with serve_chat(lambda body: "Hmm.") as server:
        for n_asked in (32, 36):
            with pytest.raises(RunStoppedError):
                run(server, data)
            assert len(server.bodies) == n_asked
        server.script = lambda body: quiz.right(prompt_of(body))
        assert run(server, data).scores["custom/accuracy"].value == 1


def test_a_server_that_rejects_every_question_is_left_alone(data):
    def script(body):
        return (
            "OK" if "What is" not in prompt_of(body) else error(400, "No.", code="content_filter")
        )

    with serve_chat(script) as server, pytest.raises(RunStoppedError, match="32 rejected"):
        run(server, data)
    assert len(server.bodies) < 40


def test_a_good_local_model_gets_all_its_requests_in_one_batch(data):
    quiz.run(model := Counting(quiz.right), data, **PROMPTS)
    assert model.batches == [120]


def test_hard_first_questions_do_not_stop_a_run(data):
    model = quiz.Scripted(lambda prompt: quiz.right(prompt) if quiz.number(prompt) > 7 else "Hmm.")
    assert quiz.run(model, data, **PROMPTS).scores["custom/accuracy"].value == pytest.approx(1 / 3)
    assert len(model.asked) == 120


@pytest.mark.parametrize("seed", range(4))
def test_a_bad_template_does_not_stop_a_run_though_most_variants_use_it(data, tmp_path, seed):
    quiz.write(data, quiz.rows(8 + seed, options=10))
    (file := tmp_path / "templates.json").write_text(
        json.dumps(["Bad {question}{options}", "Good {question}{options}"])
    )

    def script(prompt):
        return (
            "The best answer is A" if prompt.startswith("Good") and quiz.number(prompt) > 4 else ""
        )

    assert quiz.run(script, data, templates=file).scores


def test_a_thinking_model_is_judged_once_it_has_had_room(data):
    def script(body):
        if body["max_tokens"] == 1024:
            return completion("<think>Hmm", "length")
        return f"<think>Hmm</think>{quiz.right(prompt_of(body))}"

    with serve_chat(script) as server:
        result = run(server, data)
    assert result.scores["custom/accuracy"].value == 1
    assert result.details["usage"]["replies"] == len(server.bodies) == 240


def test_an_answer_that_was_read_before_the_cut_counts(data):
    result = quiz.run(lambda p: Response(f"{quiz.right(p)}. Since", "length"), data, **PROMPTS)
    assert result.scores["custom/accuracy"].value == 1


def test_a_small_run_is_simply_finished(data):
    assert quiz.run(lambda prompt: "Hmm.", data, limit=10, **PROMPTS).scores
