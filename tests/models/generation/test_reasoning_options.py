"""Effort, thinking on or off, template variables and extra fields: applied, or else refused."""

import json
import shlex
from functools import partial

import pytest

from steelyard import SteelyardError, humanlike
from steelyard.core.executor import LocalExecutor
from steelyard.models.generation import (
    Endpoint,
    LocalModel,
    Request,
    SpreadModel,
    describe,
    generate,
)
from steelyard.models.options import GenerationOptions, ReasoningOptions, run_title
from tests.support import quiz, talkers
from tests.support.endpoint import completion, error, in_turn, prompt_of, serve_chat

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")

SECRET = "0123456789abcdef"
OFF = {"enable_thinking": False, "thinking": False}
HYBRID = talkers.TEMPLATE + (
    "{{ reasoning_effort or 'medium' }},{{ tone }}{% if enable_thinking is false %}!{% endif %}"
)


@pytest.fixture
def chat():
    with serve_chat() as server:
        yield server


@pytest.fixture(scope="module")
def module():
    return talkers.module("llama")


def ask(chat, n=3, **options):
    model = Endpoint(chat.url, "m", retries=0, **options)
    return generate([Request(f"question {i}") for i in range(n)], model)


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"thinking": "off"}, "medium,!"),
        ({"thinking": True}, "medium,"),
        ({"reasoning_effort": "High"}, "high,"),
        ({"reasoning_effort": "medium"}, "medium,"),
        ({"chat_template_kwargs": {"tone": "dry", "enable_thinking": False}}, "medium,dry!"),
    ],
)
def test_a_local_template_is_told_and_its_replies_are_kept_apart(module, options, ending):
    plain, told = (
        LocalModel(module, tokenizer=talkers.tokenizer(HYBRID), **o) for o in ({}, options)
    )
    assert told.render(Request("q")) == "<s>u:q;a:" + ending
    assert told.identity().keys() - plain.identity().keys() == options.keys()
    assert told.describe().settings.keys() == options.keys()


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (talkers.TEMPLATE, {"thinking": "off"}, "--thinking would have no effect"),
        (talkers.TEMPLATE, {"reasoning_effort": "low"}, "--reasoning-effort would have no effect"),
        (HYBRID, {"chat_template_kwargs": {"tone": "x", "tome": "x"}}, "'tome' in --chat-temp"),
        (HYBRID, {"chat_template_kwargs": {"enable_thinking": "false"}}, "no effect"),
        (HYBRID, {"chat_template_kwargs": {"tokenize": True}}, "fails"),
        (None, {"thinking": "on"}, "--thinking needs a chat template"),
    ],
)
def test_what_a_local_template_would_pass_over_is_refused(module, template, options, message):
    with pytest.raises(SteelyardError, match=message):
        LocalModel(module, tokenizer=talkers.tokenizer(template), **options)


def test_both_benchmarks_keep_a_local_models_runs_apart_by_its_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(LocalModel, "context_length", 1024)
    folder = talkers.save("llama", tmp_path / "model", template=HYBRID)
    data = quiz.write(tmp_path / "q.jsonl", quiz.rows(1))
    runs = [
        partial(quiz.run, folder, data, tasks="choice-order", max_new_tokens=1),
        partial(humanlike.run, folder, "starter", experiments="E1", limit=1, measure="exact"),
    ]
    for number, run in enumerate(runs):
        result = run(thinking="off", out=f"run{number}")
        assert "--thinking off" in result.provenance.command
        with pytest.raises(SteelyardError, match=r"holds a run of .*\(thinking off\)"):
            run(out=f"run{number}")


def test_a_clusters_workers_are_told_too(tmp_path):
    folder, options = talkers.save("llama", tmp_path, template=HYBRID), {"thinking": "off"}
    models = SpreadModel(folder, LocalExecutor(), **options), LocalModel(folder, **options)
    spread, here, plain = (generate([Request("q", max_tokens=1)], m) for m in (*models, folder))
    assert spread == here != plain


def test_a_local_model_that_thinks_all_the_same_gets_no_score():
    ending = "{% if enable_thinking is false %}!{% endif %}"
    module, tokenizer = talkers.reciter(["<think>", "hm", "</think>", "C"], [], ending)
    model = LocalModel(module, tokenizer=tokenizer, thinking="off")
    with pytest.raises(SteelyardError, match="thinks although it was told not to"):
        describe(model, generate([Request("?")], model))
    with pytest.raises(SteelyardError, match="thinks although it was told not to"):
        generate([Request(f"{n}?") for n in range(9)], model)


@pytest.mark.parametrize(
    ("options", "unknown", "sent"),
    [
        ({"thinking": "off"}, None, {"reasoning_effort": "none", "chat_template_kwargs": OFF}),
        ({"thinking": "off"}, "chat_template_kwargs", {"reasoning_effort": "none"}),
        ({"thinking": "off"}, "reasoning_effort", {"chat_template_kwargs": OFF}),
        ({"thinking": "on"}, "chat_template_kwargs", {"reasoning_effort": "medium"}),
        ({"reasoning_effort": "low"}, "temperature", {"reasoning_effort": "low"}),
    ],
)
def test_a_server_is_told_in_the_spelling_that_it_takes(chat, options, unknown, sent):
    taken = []

    def script(body):
        if unknown in body or "repeat_penalty" in body:
            return error(400, "Unrecognized request argument.")
        taken.append(
            {k: body[k] for k in body.keys() & {"reasoning_effort", "chat_template_kwargs"}}
        )
        return "fine"

    chat.script = script
    assert {reply.text for reply in ask(chat, **options)} == {"fine"}
    assert taken == [sent] * len(taken)


@pytest.mark.parametrize("status", [400, 422, 500])
@pytest.mark.parametrize(
    "options",
    [
        {"thinking": "off"},
        {"reasoning_effort": "high"},
        {"chat_template_kwargs": {"a": 1}},
        {"extra_body": {"min_p": 0.1}},
    ],
)
def test_an_option_that_a_server_refuses_is_not_dropped(chat, options, status):
    def script(body):
        is_refused = body.keys() & {"reasoning_effort", "chat_template_kwargs"} or body.get("min_p")
        return error(status, "Not here.") if is_refused else "fine"

    chat.script = script
    with pytest.raises(SteelyardError, match=r"m does not take --.*Not here"):
        ask(chat, **options)


def test_a_rejected_first_prompt_is_not_blamed_on_the_options(chat):
    chat.script = lambda body: error(400) if prompt_of(body) == "question 0" else "fine"
    first, second = ask(chat, 2, thinking="off", concurrency=1)
    assert (first.kind, second.text) == ("rejected", "fine")
    assert chat.bodies[-1]["chat_template_kwargs"] == OFF


def test_a_server_that_thinks_all_the_same_stops_the_run_early(chat):
    chat.script = lambda body: completion("C", reasoning="Hm.")
    with pytest.raises(SteelyardError, match="thinks although it was told not to"):
        ask(chat, 50, thinking="off", concurrency=1)
    assert len(chat.bodies) == 4


def test_a_stray_thought_is_counted_and_empty_marks_are_not(chat):
    chat.script = in_turn("<think>Hm.</think>C", "<think>\n\n</think>C")
    replies = ask(chat, 9, thinking="off")
    off, on = (describe(Endpoint(chat.url, "m", thinking=t), replies[t:]) for t in (False, True))
    assert off.settings["ignored"] == {"thinking": 1}
    assert "no reply shows any thinking" in on.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"extra_body": "{a: 1}"}, "--extra-body should be a JSON object"),
        ({"extra_body": "[1]"}, "should be a JSON object"),
        ({"extra_body": '{"a": NaN}'}, "should be a JSON object"),
        ({"extra_body": '{"a":' * 5000}, "should be a JSON object"),
        ({"extra_body": {"a": {1, 2}}}, "should be a JSON object"),
        ({"extra_body": {"a": "x" * 100_000}}, "more than 100,000 characters"),
        *(
            ({"extra_body": {n: 1}}, f"may not set {n}")
            for n in ("messages", "model", "top_p", "n")
        ),
        ({"extra_body": {"options": {"temperature": 1}}}, "may not set temperature"),
        ({"chat_template_kwargs": {"messages": []}}, "may not set messages"),
        ({"chat_template_kwargs": OFF, "thinking": "on"}, "and so does --thinking"),
        ({"thinking": "off", "reasoning_effort": "high"}, "contradicts"),
        ({"reasoning_effort": "hihg"}, "high"),
        ({"extra_body": {"a": 1}, "endpoint": None}, "--extra-body needs an --endpoint"),
    ],
)
def test_bad_options_are_refused_before_any_request(chat, options, message):
    with pytest.raises(SteelyardError, match=message):
        GenerationOptions(**{"endpoint": chat.url} | options)


@pytest.mark.parametrize("option", ["extra_body", "chat_template_kwargs"])
@pytest.mark.parametrize(
    "fields",
    [
        {"headers": [{"X-Api-Key": SECRET}]},
        {"headers": {"Ocp-Apim-Subscription-Key": SECRET}},
        {"headers": {"Cookie": SECRET}},
        {"headers": {"X-Proxy": f"Bearer {SECRET}"}},
        {"data_sources": [{"authentication": {"type": "api_key", "key": SECRET}}]},
        {"vertex_credentials": {"private_key": SECRET}},
        {"azure_ad_token": SECRET},
        {"aws_access_key_id": SECRET},
        {"api_keys": [SECRET]},
        {"cache_salt": SECRET},
        {"api_base": f"https://me:{SECRET}@host.invalid/v1"},
        {"api_base": f"https://host.invalid/v1?key={SECRET}"},
        {"user": f"hf_{SECRET}"},
    ],
)
def test_a_secret_is_refused_since_it_would_be_published(option, fields):
    with pytest.raises(SteelyardError, match="saved with the results") as refusal:
        ReasoningOptions(**{option: fields})
    assert SECRET not in str(refusal.value)


def test_fields_that_only_sound_like_secrets_are_kept():
    fields = {
        "prompt_cache_key": "nightly",
        "eos_token": "<|im_end|>",
        "reasoning": {"max_tokens": 9},
        "schema": {"properties": {"key": {"type": "string"}}, "required": ["key"]},
        "style": "Basic English",
        "lora": "task-specific-adapter-number-two",
    }
    assert ReasoningOptions(extra_body=fields).stated() == {"extra_body": fields}


def test_the_key_is_refused_under_any_name(chat, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    with pytest.raises(SteelyardError, match="none may hold the key"):
        Endpoint(chat.url, "m", extra_body={"user": SECRET})


def test_the_identity_changes_only_with_what_is_given(chat):
    assert Endpoint(chat.url, "m", extra_body="{}").identity() == {
        "endpoint": chat.url,
        "model": "m",
    }
    first, second, third = (
        run_title("m", Endpoint(chat.url, "m", extra_body=extra).identity())
        for extra in ('{"a":1, "b":2}', {"b": 2, "a": 1}, {"a": 1})
    )
    assert first == second != third


def test_both_benchmarks_record_them_and_the_command_repeats_them(chat, cli, tmp_path):
    given = {"thinking": "off", "extra_body": {"user": "it's me", "min_p": 0.1}}
    flags = "--thinking", "off", "--extra-body", json.dumps(given["extra_body"])
    data = "--data", quiz.write(tmp_path / "q.jsonl", quiz.rows(1)), "--out", tmp_path / "score"
    chat.script = lambda body: "The best answer is A"
    out = cli("robustness", "run", "--model", "m", "--endpoint", chat.url, *flags, *data, "--json")[
        1
    ]
    scored = json.loads(out)["provenance"]
    chat.script = lambda body: "Round"
    small = {"experiments": "E1", "limit": 1, "samples": 2, "out": tmp_path / "humanlike"}
    asked = humanlike.run(Endpoint(chat.url, "m", **given), "starter", **small).provenance
    for settings, command in [
        (scored["settings"], scored["command"]),
        (asked.settings, asked.command),
    ]:
        assert settings.items() >= given.items()
        assert shlex.join(flags) in command
    assert {(body["min_p"], body["reasoning_effort"]) for body in chat.bodies} == {(0.1, "none")}
