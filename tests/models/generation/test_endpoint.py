import email.utils
import json
import socket
import threading
import time

import httpx
import pytest

from steelyard import SteelyardError
from steelyard.models.generation import (
    Endpoint,
    Request,
    Response,
    connection,
    describe,
    endpoint,
    estimate,
    generate,
    wire,
)
from tests.support.endpoint import Answer, completion, error, in_turn, prompt_of, serve_chat

KEY = "sk-test-0123456789abcdef"


@pytest.fixture(autouse=True)
def _quick_and_keyless(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def chat():
    with serve_chat() as server:
        yield server


def questions(n, **settings):
    return [Request(f"question {i}", **settings) for i in range(n)]


def ask(chat, requests, store=None, **options):
    return generate(requests, Endpoint(chat.url, "m", **options), store)


def test_replies_come_back_in_the_order_of_the_requests(chat):
    assert [r.text for r in ask(chat, questions(30))] == [f"question {i}" for i in range(30)]


def test_threads_share_no_client_since_one_could_close_anothers_connection(chat, monkeypatch):
    together, send, clients = threading.Barrier(3, timeout=30), httpx.Client.send, []

    def sending(client, *arguments, **options):
        clients.append(client)
        together.wait()
        return send(client, *arguments, **options)

    monkeypatch.setattr(httpx.Client, "send", sending)
    ask(chat, questions(6), concurrency=3)
    assert len(set(clients)) == 3
    assert all(client.is_closed for client in clients)


@pytest.mark.parametrize("key", ["anything", "12345678"])
def test_a_placeholder_key_does_not_change_a_reply(chat, monkeypatch, key):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    assert ask(chat, [Request(f"It is {key}.")])[0].text == f"It is {key}."


def test_a_greedy_request_sends_its_temperature_and_no_sampling(chat):
    assert ask(chat, [Request("a b", "Be brief.", 9, seed=3)]) == [Response("a b", "stop", 7, 2)]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a b"}]
    greedy = {"temperature": 0, "repetition_penalty": 1, "repeat_penalty": 1}
    assert chat.bodies == [{"model": "m", "messages": messages, "max_tokens": 9, **greedy}]


def test_every_sample_has_a_seed_of_its_own_and_the_same_one_next_time(chat):
    requests = [r for seed in range(5) for r in questions(2, temperature=0.7, seed=seed)]
    ask(chat, requests, concurrency=1)
    ask(chat, requests, concurrency=1)
    assert chat.bodies[:10] == chat.bodies[10:]
    assert len({body["seed"] for body in chat.bodies}) == 10
    assert {(body["top_p"], body["top_k"], body["min_p"]) for body in chat.bodies} == {(1, -1, 0)}


def test_as_many_requests_are_under_way_as_allowed_and_no_more(chat):
    together, under_way, most = threading.Barrier(3, timeout=30), [], []

    def script(body):
        under_way.append(1)
        most.append(len(under_way))
        together.wait()
        under_way.pop()
        return "x"

    chat.script = script
    assert {r.text for r in ask(chat, questions(9), concurrency=3)} == {"x"}
    assert max(most) == 3


def test_the_pace_is_kept(chat):
    start = time.monotonic()
    ask(chat, questions(5), requests_per_minute=1200)
    assert all(at - start >= 0.05 * i for i, at in enumerate(sorted(chat.times)))


@pytest.mark.parametrize(
    "fault",
    [
        *map(error, (408, 409, 429, 500, 502, 503)),
        Answer(None),
        Answer(b'{"choices": [{"mess'),
        Answer({"choices": []}),
        Answer({"error": {"message": "The provider is down."}}),
        Answer(b"<h1>Bad gateway</h1>", 502, {"Content-Type": "text/html"}),
        completion("half", finish="abort"),
    ],
)
def test_a_passing_fault_is_tried_again(chat, fault):
    chat.script = in_turn(fault, fault, "fine")
    assert ask(chat, questions(1))[0].text == "fine"
    assert len(chat.bodies) == 3


def test_a_timeout_is_tried_again_and_then_reported(chat):
    released = threading.Event()
    chat.script = lambda body: str(released.wait(30))
    (failure,) = ask(chat, questions(1), timeout=0.05, retries=1)
    released.set()
    assert failure.kind == "unavailable"
    assert "2 attempts (nothing within the timeout of 0.05 s)" in failure.message


def test_a_rate_limit_is_waited_out_for_as_long_as_it_says(chat):
    chat.script = in_turn(error(429, headers={"Retry-After": "0.3"}), "fine")
    ask(chat, questions(1))
    assert chat.times[1] - chat.times[0] >= 0.3


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after-ms": "250", "Retry-After": "9"}, 0.25),
        ({"Retry-After": "1.5"}, 1.5),
        ({"Retry-After": "86400"}, 120),
        ({"Retry-After": email.utils.formatdate(1060, usegmt=True)}, 60),
        ({"Retry-After": "-3"}, 0),
        ({"Retry-After": "soon"}, None),
        ({"Retry-After": "nan"}, None),
    ],
)
def test_the_ways_of_asking_for_a_wait(headers, seconds, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000)
    assert wire.wait_asked(httpx.Headers(headers)) == seconds


def test_a_failure_is_not_stored_and_is_all_that_the_next_run_asks(chat, tmp_path):
    chat.script = lambda body: error(500) if prompt_of(body) == "question 1" else "fine"
    assert ask(chat, questions(3), tmp_path)[1].kind == "unavailable"
    chat.script, chat.bodies = prompt_of, []
    assert [r.text for r in ask(chat, questions(3), tmp_path)] == ["fine", "question 1", "fine"]
    assert len(chat.bodies) == 1


@pytest.mark.parametrize(
    ("answer", "text", "finish"),
    [
        (completion(None, "length", reasoning="The best answer is A"), "", "length"),
        (Answer({"choices": [{"finish_reason": "length"}]}), "", "length"),
        (Answer({"choices": [{"finish_reason": "MAX_TOKENS", "message": None}]}), "", "length"),
        (error(400, "Could not finish the message because max_tokens was reached."), "", "length"),
        (completion(None, refusal="I cannot."), "", "refusal"),
        (completion(None, "content_filter"), "", "content_filter"),
        (completion("B", reasoning_content="A"), "B", "stop"),
        (completion("\ud83d x"), "? x", "stop"),
        (
            Answer({"choices": [{"message": {"content": [{"type": "thinking"}, {"text": "C"}]}}]}),
            "C",
            "stop",
        ),
    ],
)
def test_a_finished_sample_is_kept_whatever_its_content(chat, tmp_path, answer, text, finish):
    chat.script = lambda body: answer
    for _ in range(2):
        (response,) = ask(chat, questions(1), tmp_path)
        assert (response.text, response.finish, len(chat.bodies)) == (text, finish, 1)


def reasoning_model(body):
    if "max_tokens" in body:
        return error(400, "Use another.", code="unsupported_parameter", param="max_tokens")
    if body.get("temperature", 1) != 1:
        return error(400, "Only 1.", code="unsupported_value", param="temperature")
    if "top_k" in body:
        return error(400, "Unrecognized request argument supplied: top_k")
    if len(body["messages"]) > 1:
        return error(400, "System role not supported")
    return Answer(completion("fine").body | {"model": "m-01", "system_fingerprint": "fp_1"})


def test_refused_settings_are_remembered_and_reported_even_from_the_store(chat, tmp_path):
    chat.script = reasoning_model
    requests = [*questions(4), Request("q", "s", temperature=1, top_k=5)]
    ask(chat, requests, tmp_path, concurrency=1)
    assert [prompt_of(body) for body in chat.bodies].count("question 3") == 1
    assert chat.bodies[-1]["max_completion_tokens"] == 1024
    assert prompt_of(chat.bodies[-1]) == "s\n\nq"

    described = describe(Endpoint(chat.url, "m"), ask(chat, requests, tmp_path))
    assert described.settings["ignored"] == {"system": 1, "temperature": 4, "top_k": 1}
    assert described.settings["served_by"] == ["m-01 fp_1"]
    assert any("greedy" in note for note in described.notes)


def test_threads_that_are_refused_together_all_recover(chat):
    chat.script = reasoning_model
    assert {r.text for r in ask(chat, questions(20), retries=0)} == {"fine"}


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        (error(400, "Too many.", code="context_length_exceeded"), "too_long"),
        (error(400, "'max_tokens' is too large. The maximum context length is 9."), "too_long"),
        (error(500, "the request exceeds the available context size"), "too_long"),
        (error(400, "Flagged.", code="content_filter"), "rejected"),
        (error(400, "Must be at most 2.", param="temperature"), "rejected"),
    ],
)
def test_a_request_that_cannot_succeed_is_reported_and_costs_no_setting(chat, answer, kind):
    chat.script = lambda body: answer if prompt_of(body) == "question 0" else "fine"
    failure, response = ask(chat, questions(2), concurrency=1)
    assert (failure.kind, response.ignored, chat.bodies[-1]["temperature"]) == (kind, (), 0)
    assert len(chat.bodies) <= 5


def test_a_rejected_prompt_is_sent_once_when_its_settings_are_known_to_be_taken(chat):
    chat.script = in_turn("fine", error(400, "No."), "fine")
    assert ask(chat, questions(2), concurrency=1)[1].kind == "rejected"
    assert len(chat.bodies) == 2


@pytest.mark.parametrize(
    ("refuses", "status", "message", "ignored"),
    [
        (lambda b: "temperature" in b, 400, "`temperature` is deprecated for this model.", [1, 1]),
        (lambda b: b.get("temperature", 1) != 1, 400, "only 1 is allowed", [1, 1]),
        (lambda b: b.get("temperature") == 0, 422, "Bad request", [1, 0]),
        (lambda b: "temperature" in b and "top_p" in b, 400, "Choose one.", [0, 0]),
        (lambda b: b.keys() & {"top_k", "min_p", "repeat_penalty"}, 400, "temperature?", [0, 0]),
        (lambda b: "repetition_penalty" in b, 500, "Upstream failed.", [0, 0]),
        (lambda b: "temperature" in b, 400, "Invalid model parameter: temperature", [1, 1]),
        (lambda b: "temperature" in b, 502, "The provider said no.", [1, 1]),
        (lambda b: "min_p" in b, 404, "No provider supports min_p.", [0, 0]),
        (lambda b: "top_k" in b, 200, "Bad field.", [0, 0]),
    ],
)
def test_a_refused_setting_is_found_whatever_the_wording(chat, refuses, status, message, ignored):
    chat.script = lambda body: error(status, message) if refuses(body) else "fine"
    outcomes = ask(chat, questions(8) + questions(8, temperature=0.7), retries=1)
    greedy, sampled = (("temperature",) * n for n in ignored)
    assert [outcome.ignored for outcome in outcomes] == [greedy] * 8 + [sampled] * 8


def test_neutral_values_are_kept_where_the_server_takes_them(chat):
    def script(body):
        is_refused = body.get("top_k", 0) < 0 or "repetition_penalty" in body
        return error(422, "Invalid.") if is_refused else "fine"

    chat.script = script
    assert ask(chat, questions(2, temperature=0.7), concurrency=1)[1].ignored == ()
    assert chat.bodies[-1].items() >= {"top_k": 0, "min_p": 0, "repeat_penalty": 1}.items()


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 700 tokens. However, you requested {total} tokens "
        "(300 in the messages, {limit} in the completion).",
        "This model's maximum context length is 700 tokens. However, you requested {limit} output "
        "tokens and your prompt contains at least {least} input tokens.",
        "input length and `max_tokens` exceed context limit: 300 + {limit} > 700",
        "The context window is too small for this request.",
    ],
)
def test_the_limit_is_lowered_to_what_the_context_leaves(chat, message):
    def script(body):
        if "min_p" in body:
            return error(400, "Unknown field.")
        if (limit := body["max_tokens"]) > 400:
            return error(400, message.format(limit=limit, total=300 + limit, least=701 - limit))
        return completion("word " * limit, "length")

    chat.script = script
    (response,) = ask(chat, questions(1, temperature=0.7))
    assert (response.new_tokens, response.finish, response.ignored) == (400, "length", ())


@pytest.mark.parametrize("message", ["The valid range of max_tokens is [1, 512]", "Bad request"])
def test_a_limit_that_is_too_high_is_lowered_and_not_renamed(chat, message):
    def script(body):
        if (limit := body.get("max_tokens", 9)) > 512:
            return error(400, message)
        return completion("word " * limit, "length")

    chat.script = script
    (response,) = ask(chat, questions(1))
    assert (response.new_tokens, response.ignored) == (512, ("max_tokens",))


@pytest.mark.parametrize("scheme", ["socks", "socks4"])
def test_a_proxy_that_cannot_be_used_is_named(chat, monkeypatch, scheme):
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{chat.server_port}")
    monkeypatch.setattr(connection, "NO_PROXY_HOSTS", ())
    for name in ("no_proxy", "NO_PROXY", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SteelyardError, match=f"ALL_PROXY names a proxy of the kind '{scheme}'"):
        ask(chat, questions(1))


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (error(401, "Who are you?"), "HTTP 401, Who are you.*Set OPENAI_API_KEY"),
        (error(403), "HTTP 403"),
        (error(404, "No such model."), "No such model. Check the model's name, 'm'"),
        (error(400, "API key not valid."), "API key not valid"),
        (Answer({"detail": "Server is pinned to 'n'; requested 'm'."}, 400), "model's name"),
        (error(429, code="insufficient_quota"), "no credit left"),
        (Answer(b"", 308, {"Location": "/v2"}), "HTTP 308"),
        (Answer(b"<html>", headers={"Content-Type": "text/html"}), "a web page. Check the address"),
    ],
)
def test_what_no_request_could_pass_ends_the_run_at_once(chat, answer, message):
    chat.script = lambda body: answer
    with pytest.raises(SteelyardError, match=message):
        ask(chat, questions(50), concurrency=2)
    assert len(chat.bodies) <= 2


def test_what_came_before_the_credit_ran_out_is_stored(chat, tmp_path):
    chat.script = in_turn(*["fine"] * 10, error(402))
    with pytest.raises(SteelyardError, match="no credit"):
        ask(chat, questions(50), tmp_path)
    assert estimate(questions(50), Endpoint(chat.url, "m"), tmp_path).stored == 10


def test_a_server_that_fails_everything_ends_the_run(chat):
    chat.script = lambda body: error(503, "Loading.")
    with pytest.raises(SteelyardError, match=r"16 requests in a row.*Loading"):
        ask(chat, questions(500), retries=0, concurrency=1)
    assert len(chat.bodies) == 17


def test_a_streak_of_rejected_prompts_does_not(chat):
    chat.script = lambda body: error(400) if "question" in prompt_of(body) else "OK"
    assert {failure.kind for failure in ask(chat, questions(40))} == {"rejected"}


def test_an_address_that_nobody_listens_at():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{held.getsockname()[1]}/v1"
        with pytest.raises(SteelyardError, match=f"Cannot reach {address} .*refused"):
            generate(questions(50), Endpoint(address, "m"))


def test_an_address_may_end_in_a_slash_or_the_route(chat):
    for address in (f"{chat.url}/", f" {chat.url}/chat/completions"):
        assert Endpoint(address, "m").identity() == Endpoint(chat.url, "m").identity()
    with pytest.raises(SteelyardError, match=r"404, Not Found.*most end in /v1"):
        generate(questions(1), Endpoint(chat.url.removesuffix("/v1"), "m"))


def test_the_key_reaches_the_server_and_nothing_else(chat, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("MY_KEY", f"{KEY}\n")
    chat.key, chat.script = KEY, in_turn(error(500, KEY), f"It is {KEY}", error(400, KEY))
    backend = Endpoint(chat.url, "m", key_variable="MY_KEY", concurrency=1)
    outcomes = generate(questions(2), backend, tmp_path)
    assert outcomes[0].text == "It is [key]"
    chat.key = "another"
    with pytest.raises(SteelyardError, match="Check the key in MY_KEY") as refusal:
        generate(questions(2), backend, tmp_path)
    (stored,) = tmp_path.rglob("*.jsonl")
    seen = [
        outcomes,
        describe(backend, outcomes),
        refusal.value,
        vars(backend),
        capsys.readouterr(),
    ]
    assert KEY not in json.dumps(seen, default=repr) + stored.read_text()


@pytest.mark.parametrize(
    ("address", "variable", "message"),
    [
        (f"http://me:{KEY}@HOST/v1", None, "no password"),
        (f"http://HOST/v1?key={KEY}", None, "no password"),
        (f"me:{KEY}@HOST/v1", None, "an address like"),
        ("http://HOST/v1", KEY, "its name, not the key"),
        ("http://HOST/v1", "NO_SUCH_KEY", "NO_SUCH_KEY is not set"),
        ("http://HOST/v1", "BROKEN_KEY", "BROKEN_KEY holds a space"),
    ],
)
def test_a_key_in_the_wrong_place_is_not_repeated(chat, monkeypatch, address, variable, message):
    monkeypatch.setenv("BROKEN_KEY", f"{KEY}\n{KEY}")
    address = address.replace("HOST", f"127.0.0.1:{chat.server_port}")
    with pytest.raises(SteelyardError, match=message) as refusal:
        generate(questions(1), Endpoint(address, "m", key_variable=variable))
    assert KEY not in str(refusal.value)
    assert not chat.bodies


def test_shots_are_sent_as_turns_and_a_refused_system_text_goes_before_the_first(chat):
    chat.script = lambda body: error(400) if body["messages"][0]["role"] == "system" else "fine"
    ask(chat, [Request("q", "s", turns=(("u", "a"), ("v", "b")))])
    sent = [[message["content"] for message in body["messages"]] for body in chat.bodies]
    assert sent[0] == ["s", "u", "a", "v", "b", "q"]
    assert ["s\n\nu", "a", "v", "b", "q"] in sent
