"""Token totals, cost and the budget, against scripted servers whose bill is known."""

import json
import re
from collections import Counter

import pytest

from steelyard import humanlike, robustness
from steelyard.core import SteelyardError
from steelyard.models.generation import Endpoint, Request, Response, generate
from steelyard.models.generation.spending import RunStoppedError, money, tokens_of, usage_grid
from tests.support import quiz
from tests.support.endpoint import completion, prompt_of, serve_chat

# A prompt token costs 1 and a new one 2.
PRICES = {"input_price": 1e6, "output_price": 2e6}
SMALL = {"tasks": "prompt", "max_new_tokens": 20}


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return quiz.write(tmp_path / "sums.jsonl", quiz.rows(4))


def billed(text, prompt, new, thinking=None, finish="stop"):
    answer = completion(text, finish)
    details = {"completion_tokens_details": {"reasoning_tokens": thinking}}
    answer.body["usage"] = {"prompt_tokens": prompt, "completion_tokens": new, **details}
    return answer


def plain(body):
    """It costs 40."""
    return billed("The best answer is A", 30, 5)


def thinker(body):
    """It costs 30 + 2048 when it is cut off, and 30 + 3010 with room."""
    if body["max_tokens"] == 1024:
        return billed("", 30, 1024, 1024, "length")
    return billed("The best answer is A", 30, 1505, 1500)


def unmarked_thinker(body):
    """As `thinker`, but its template opens the thinking and the server does not count it apart."""
    if body["max_tokens"] == 1024:
        return billed("hmm " * 1024, 30, 1024, finish="length")
    return billed("hmm " * 1500 + "</think>The best answer is A", 30, 1505)


def run(server, data, **options):
    return quiz.run("served", data, endpoint=server.url, out="run", **options)


def test_equal_requests_count_once_and_rescoring_gives_the_same_totals(data):
    with serve_chat(plain) as server:
        result = run(server, data, **PRICES)
    n = len(server.bodies)
    assert n < result.details["datasets"]["custom"]["responses"]
    assert result.details["usage"] == {
        "replies": n,
        "prompt_tokens": 30 * n,
        "answer_tokens": 5 * n,
        "thinking_tokens": 0,
        "uncounted": 0,
        "unsplit": 0,
        "cost": 40 * n,
    }
    assert quiz.quietly(robustness.rescore, "run").details["usage"] == result.details["usage"]


@pytest.mark.parametrize("script", [thinker, unmarked_thinker])
def test_a_reply_that_was_asked_again_is_paid_for_twice(data, script):
    with serve_chat(script) as server:
        usage = run(server, data, tasks="prompt", limit=1).details["usage"]
    assert (usage["replies"], usage["prompt_tokens"]) == (20, 600)
    assert (usage["thinking_tokens"], usage["answer_tokens"]) == (10 * (1024 + 1500), 50)
    assert "cost" not in usage
    assert quiz.quietly(robustness.rescore, "run", protocol="upstream").details["usage"] == usage


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (Response("12345678", "stop", 9, 3), (9, 3, 0, 0, 0)),
        (Response("", "stop", 9, 0), (9, 0, 0, 0, 0)),
        (Response("12345678"), (10, 2, 0, 1, 0)),
        (Response("12345678", "stop", 0, 0), (10, 2, 0, 1, 0)),
        (Response("12345678", "length"), (10, 50, 0, 1, 0)),
        (Response("1234", "stop", 9, 40, answer_start=0, reasoning="x" * 12), (9, 10, 30, 0, 1)),
        (Response("1234", "stop", 9, 40, answer_start=0), (9, 1, 39, 0, 1)),
        (Response("<think>123</think>4", "stop", 9, 8), (9, 2, 6, 0, 1)),
    ],
)
def test_what_a_server_does_not_count_is_estimated_and_said_to_be(response, expected):
    counts = tokens_of(Request("x" * 40, max_tokens=50), response)
    names = "prompt_tokens", "answer_tokens", "thinking_tokens", "uncounted", "unsplit"
    assert tuple(counts[name] for name in names) == expected


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (Response("C", "stop", 9, 3), 3),
        (Response("C", "stop", 9, 8, answer_start=0, thinking_tokens=6), 2),
        (Response("<think>Hm.</think>C", "stop", 9, 8), None),
        (Response("", "length", 9, 8), None),
        (Response("C"), None),
    ],
)
def test_a_reply_gives_its_answers_tokens_only_if_they_were_counted_apart(response, expected):
    assert response.answer_tokens == expected


@pytest.mark.parametrize(("prompt", "thinking"), [(30, 0), (10, 0), (30, 7)])
def test_cached_tokens_are_the_prompts_whether_or_not_its_count_includes_them(prompt, thinking):
    answer = billed("C", prompt, 5)
    answer.body["usage"]["total_tokens"] = 35 + thinking
    answer.body["usage"]["prompt_tokens_details"] = {"cached_tokens": 20}
    with serve_chat(lambda body: answer) as server:
        (reply,) = generate([Request("?")], Endpoint(server.url, "m"))
    assert (reply.prompt_tokens, reply.answer_tokens, reply.new_tokens) == (30, 5, 5 + thinking)


def test_replies_without_counts_still_use_up_a_budget(data):
    model = quiz.Scripted(quiz.right)
    with pytest.raises(RunStoppedError, match="without token counts are estimated"):
        quiz.run(model, data, budget=500, **SMALL, **PRICES)
    assert 1 < len(model.asked) < 20
    usage = quiz.run(model, data, **SMALL).details["usage"]
    assert "40 of 40 replies came without token counts" in usage_grid(usage).caption


def test_the_cost_is_bounded_before_and_shown_after(data, cli):
    with serve_chat(plain) as server:
        words = f"robustness run --model served --endpoint {server.url} --data {data} --task prompt"
        words += " --input-price 1000000 --output-price 2000000 --reuse"
        details = json.loads(cli(*words.split(), "--limit", 3, "--dry-run", "--json")[1])["details"]
        most, prompts = details["usage"], details["estimate"]["prompt_tokens"]
        assert not server.bodies
        assert most["cost"] == prompts + 2 * 30 * 1024
        assert most["with_thinking"]["cost"] == most["cost"] + 2 * 30 * 16_384

        _, out, err = cli(*words.split(), "--limit", 3)
        assert f"30 requests to ask will cost up to about {money(most['cost'])}" in err
        assert re.search(r"Whole run\W+30\W+900\W+150\W+0\W+1,200\.00", out)

        _, out, err = cli(*words.split())
    assert "The stored replies have cost 1,200.00" in err
    assert "got 10 responses, with 300 prompt and 50 new tokens, at a cost of 400.00" in err
    assert "1,600.00" in out


def test_a_budget_is_passed_by_one_reply_at_most_and_a_retry_spends_nothing(data, cli):
    with serve_chat(plain) as server:
        words = f"robustness run --model served --endpoint {server.url} --data {data} --out run"
        words += " --task prompt --max-new-tokens 20 --concurrency 32"
        words += " --input-price 1000000 --output-price 2000000 --budget"
        for spent in ("1,040.00", "0.00"):
            status, _, said = cli(*words.split(), 1010)
            assert (status, len(server.bodies)) == (2, 26)
            assert f"26 replies have cost 1,040.00, of which this command spent {spent}" in said

        partial = quiz.quietly(robustness.rescore, "run")
        assert partial.details["partial"]
        assert "not a fair sample" in partial.details["warnings"][0]

        assert cli(*words.split(), 1600)[0] == 0  # exactly enough
    assert len(set(map(prompt_of, server.bodies))) == len(server.bodies) == 40


def test_a_server_that_bills_more_than_it_is_sent_cannot_outrun_the_budget(data):
    dear = billed("The best answer is A", 100_000, 0)
    with serve_chat(lambda body: dear) as server, pytest.raises(RunStoppedError):
        run(server, data, budget=450_000, **SMALL, **PRICES)
    assert len(server.bodies) == 5


def test_the_budget_buys_answers_from_a_model_that_is_asked_twice(data):
    options = {"tasks": "prompt", "limit": 1, **PRICES}
    with serve_chat(thinker) as server:
        for _ in range(2):
            with pytest.raises(RunStoppedError):
                run(server, data, budget=5.5 * (2078 + 3040), **options)
            limits = Counter(body["max_tokens"] for body in server.bodies)
            assert limits == {1024: 6, 1024 + 16_384: 6}
        assert run(server, data, **options).details["usage"]["cost"] == 10 * (2078 + 3040)
    assert len(server.bodies) == 20


def test_the_budget_buys_answers_though_only_a_second_asking_shows_thinking(data):
    quiz.write(data, quiz.rows(12))
    with serve_chat(unmarked_thinker) as server, pytest.raises(RunStoppedError, match="budget"):
        run(server, data, tasks="prompt", budget=40 * (2078 + 3040), **PRICES)
    assert Counter(body["max_tokens"] for body in server.bodies) == {1024: 40, 1024 + 16_384: 40}


def test_the_budget_covers_the_draws_of_a_margin(data):
    quiz.write(data, quiz.rows(200))
    model = quiz.Scripted(lambda prompt: Response(quiz.erratic(prompt), "stop", 30, 5))
    for _ in range(2):
        with pytest.raises(RunStoppedError):
            quiz.run(model, data, margin=0.01, budget=40 * 600, **SMALL, **PRICES)
        assert len(model.asked) == 600  # the first draw is 500


def test_a_later_datasets_stored_replies_count_from_the_start(data):
    model = quiz.Scripted(lambda prompt: Response("The best answer is A", "stop", 30, 5))
    options = {"tasks": "prompt", "stop_early": False, **PRICES}
    quiz.run(model, "starter", limit=1, **options)
    with pytest.raises(RunStoppedError):
        quiz.run(model, "starter", limit=2, budget=40 * 33, **options)
    assert len(model.asked) == 33


def test_an_earlier_result_cannot_pass_for_that_of_a_stopped_run(data, tmp_path):
    with serve_chat(plain) as server:
        run(server, data, **SMALL)
        earlier = (tmp_path / "run/result.json").read_text()
        with pytest.raises(RunStoppedError, match=r"result\.earlier\.json"):
            run(server, data, budget=100, **SMALL, **PRICES)
        assert not (tmp_path / "run/result.json").exists()
        assert (tmp_path / "run/result.earlier.json").read_text() == earlier
        run(server, data, **SMALL)
    assert len(server.bodies) == 80


@pytest.mark.parametrize(
    "options",
    [
        {"budget": 5},
        {"input_price": 1},
        {"budget": 5, "input_price": 0, "output_price": 0},
        {"input_price": 1e308, "output_price": 1},
    ],
)
def test_a_budget_or_a_cost_that_could_not_be_right_is_refused(data, options):
    with pytest.raises(SteelyardError, match="price"):
        quiz.run(quiz.right, data, **options)


def test_small_amounts_keep_their_digits():
    amounts = [0, 0.000012345, 0.05, 0.1234, 0.9999, 5, 1234.567]
    written = ["0.00", "0.0000123", "0.05", "0.123", "1.00", "5.00", "1,234.57"]
    assert list(map(money, amounts)) == written


def test_humanlikeness_stops_at_its_budget_and_resumes(tmp_path):
    with serve_chat(lambda body: billed("Round", 30, 5)) as server:
        options = {"endpoint": server.url, "out": tmp_path, "experiments": "E1", "samples": 2}
        for _ in range(2):
            with pytest.raises(RunStoppedError):
                quiz.quietly(humanlike.run, "served", "starter", budget=200, **options, **PRICES)
            assert len(server.bodies) == 5
        result = quiz.quietly(humanlike.run, "served", "starter", **options, **PRICES)
    assert result.details["usage"]["cost"] == 40 * len(server.bodies)
