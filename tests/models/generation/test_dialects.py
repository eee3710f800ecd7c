"""Scripted servers that behave as llama.cpp, vLLM and Ollama do. A word is a token."""

import threading

import pytest

from steelyard import SteelyardError
from steelyard.models.generation import Endpoint, Request, describe, endpoint, generate
from tests.support.endpoint import Answer, completion, error, serve_chat

CONTEXT = 300
LLAMA, VLLM = {"timings": {"predicted_n": 1}}, {"prompt_logprobs": None}
OLLAMA = {"system_fingerprint": "fp_ollama"}
SHORT, LONG = Request("word " * 200), Request("word " * 900)
SHOTS = Request("word " * 20, "Be brief.", turns=(("word " * 200, "A"), ("word " * 100, "B")))


@pytest.fixture
def chat():
    with serve_chat() as server:
        yield server


def ask(chat, requests, **options):
    return generate(requests, Endpoint(chat.url, "m", concurrency=1, **options))


def marked(mark):
    return lambda body: Answer(completion("fine").body | mark)


def count(messages):
    return sum(len(message["content"].split()) for message in messages)


def cutting(mark, new_tokens=1):
    """It drops the earliest turns, and then the start of the prompt, and says nothing."""

    def script(body):
        messages = body["messages"]
        while count(messages) > CONTEXT and len(messages) > 1:
            messages = messages[1:]
        usage = {"prompt_tokens": min(count(messages), CONTEXT), "completion_tokens": new_tokens}
        return Answer(completion("cut?").body | mark | {"usage": usage})

    return script


def ollamas_own(body):
    if not body["messages"]:
        return Answer({"message": {"content": ""}, "done_reason": "load"})
    if count(body["messages"]) > CONTEXT and body["truncate"] is False:
        return Answer({"error": "the input length exceeds the context length"}, 400)
    if body.get("_debug_render_only"):
        return Answer({"_debug_info": {"rendered_template": f"{body['think'] is not False}"}})
    message = {"content": "fine", "thinking": "" if body["think"] is False else "Hm."}
    counts = {"prompt_eval_count": count(body["messages"]), "eval_count": 3}
    return Answer({"model": "m", "message": message, "done_reason": "stop", **counts})


def as_ollama(chat, version="0.24.0"):
    chat.script = cutting(OLLAMA)
    chat.routes = {"/api/version": lambda _: Answer({"version": version}), "/api/chat": ollamas_own}


def test_ollama_is_asked_through_its_own_api_where_it_cuts_and_filters_nothing(chat):
    as_ollama(chat)
    sample = Request("a b", temperature=0.7)
    long, shots, reply = ask(chat, [LONG, SHOTS, sample], extra_body={"options": {"num_ctx": 9}})
    assert (long.kind, shots.kind) == ("too_long", "too_long")
    assert (reply.text, reply.thinking, reply.new_tokens, reply.ignored) == ("fine", "Hm.", 3, ())
    assert reply.served_by == "m ollama-0.24.0"
    neutral = {"top_k": 0, "top_p": 1, "repeat_penalty": 1, "presence_penalty": 0, "num_ctx": 9}
    assert chat.bodies[-1]["options"].items() >= neutral.items()
    assert chat.bodies[-1]["shift"] is False


def test_ollama_is_told_whether_to_think(chat):
    as_ollama(chat)
    assert [ask(chat, [SHORT], thinking=t)[0].thinking for t in ("off", "on")] == ["", "Hm."]


@pytest.mark.parametrize(
    ("version", "options", "message"),
    [
        ("0.24.0", {"reasoning_effort": "low"}, "--reasoning-effort would have no effect"),
        ("0.24.0", {"chat_template_kwargs": {"tone": "dry"}}, "no effect"),
        ("0.24.0", {"extra_body": {"num_ctx": 9}}, "would pass over 'num_ctx'"),
        ("0.9.0", {"chat_template_kwargs": {"thinking": False}}, "no effect"),
        ("0.9.0", {"extra_body": {"options": {"num_ctx": 9}}}, "would pass over 'options'"),
    ],
)
def test_what_ollama_would_pass_over_is_refused(chat, version, options, message):
    as_ollama(chat, version)
    with pytest.raises(SteelyardError, match=message):
        ask(chat, [SHORT], **options)


@pytest.mark.parametrize("version", ["0.12.5", None, "0.24.0"])
def test_an_old_or_hidden_ollama_is_caught_cutting_and_its_filters_are_recorded(chat, version):
    as_ollama(chat, version)
    if version == "0.24.0":
        del chat.routes["/api/chat"]
    reply, long, shots = ask(chat, [Request("a b", temperature=0.7), LONG, SHOTS])
    assert (long.kind, shots.kind) == ("too_long", "too_long")
    ignored = describe(Endpoint(chat.url, "m"), [reply]).settings["ignored"]
    assert ignored == {"repeat_penalty": 1, "top_k": 1}
    chat.script = cutting(OLLAMA, new_tokens=150)  # the reply pushes the prompt out
    assert ask(chat, [SHORT])[0].kind == "too_long"


def test_any_server_is_caught_if_its_count_is_too_low_for_the_prompt(chat):
    chat.script = cutting({})
    short, wordy, long = ask(chat, [SHORT, Request("extraordinarily " * 260), LONG])
    assert (short.text, wordy.text, long.kind) == ("cut?", "cut?", "too_long")


def test_a_prompt_like_one_that_was_read_whole_is_not_paid_for_twice(chat):
    chat.script = cutting({})
    ask(chat, [Request("extraordinarily " * n) for n in (260, 259, 258)])
    assert [body["max_tokens"] for body in chat.bodies] == [1024, 1, 1024, 1024]


@pytest.mark.parametrize("counted", [lambda n: 1024, lambda n: -(-n // 1024) * 1024])
def test_a_server_that_counts_roughly_is_not_taken_to_cut(chat, counted):
    def script(body):
        usage = {"prompt_tokens": counted(count(body["messages"])), "completion_tokens": 1}
        return Answer(completion("fine").body | {"usage": usage})

    chat.script = script
    assert ask(chat, [Request("word " * 1500)])[0].text == "fine"


def test_llama_cpps_samplers_are_turned_off_unless_the_user_sets_them(chat):
    chat.script = marked(LLAMA)
    ask(chat, [SHORT, LONG], extra_body={"dry_multiplier": 0.8, "repetition_penalty": 1.2})
    body = chat.bodies[-1]
    assert (body["xtc_probability"], body["dry_multiplier"], body["repeat_penalty"]) == (
        0,
        0.8,
        1.2,
    )
    assert body["samplers"].index("temperature") < body["samplers"].index("top_p")
    assert len(chat.bodies) == 3


def test_a_strict_gateway_is_not_sent_the_fields_of_the_server_behind_it(chat):
    known = {"model", "messages", "max_tokens", "temperature"}
    chat.script = lambda body: error(400) if body.keys() - known else marked(LLAMA)(body)
    assert [reply.text for reply in ask(chat, [SHORT, LONG])] == ["fine", "fine"]


@pytest.mark.parametrize(
    ("mark", "route", "field"),
    [(LLAMA, "/apply-template", "prompt"), (VLLM, "/tokenize", "tokens")],
)
def test_a_servers_template_shows_which_options_it_uses(chat, mark, route, field):
    def render(body):
        return Answer({field: [body["chat_template_kwargs"].get("reasoning_effort")]})

    chat.script, chat.routes = marked(mark), {route: render}
    assert ask(chat, [SHORT], reasoning_effort="low")[0].text == "fine"
    with pytest.raises(SteelyardError, match="--thinking would have no effect"):
        ask(chat, [SHORT], thinking="off")


def test_requests_that_overflow_a_shared_context_are_sent_one_by_one(chat, monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_WAIT_SECONDS", 0.001)
    together = threading.Barrier(3, timeout=30)

    def script(body):
        if len(chat.bodies) > 3:
            return completion("word " * body["max_tokens"], "length")
        together.wait()
        return error(500, "Context size has been exceeded.")

    chat.script = script
    replies = generate([Request(f"{n}", max_tokens=9) for n in range(3)], Endpoint(chat.url, "m"))
    assert [reply.new_tokens for reply in replies] == [9] * 3
