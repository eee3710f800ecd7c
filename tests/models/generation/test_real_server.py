"""The client against real servers. Each is tried if its variable names its program.

They are STEELYARD_LLAMA_SERVER, STEELYARD_OLLAMA and STEELYARD_TRANSFORMERS, which needs an
environment with `transformers[serving]`.
"""

import json
import os
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from steelyard.core import SteelyardError
from steelyard.models.generation import Endpoint, LocalModel, Request, generate
from tests.support import quiz
from tests.support.real_servers import free_port, running, write_gguf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 512
SYSTEM = "You are a poet."  # without one, Ollama's template lacks SmolLM2's own
SHOTS = (("What is the capital of Peru?", "Lima."), ("And of Kenya?", "Nairobi."))
# Whoever starts a server may turn these on, and a request must turn them off again.
LLAMA_FLAGS = (
    "--repeat-penalty 1.5 --presence-penalty 1.5 --frequency-penalty 1 --dry-multiplier 1 "
    "--typical 0.5 --top-nsigma 1 --xtc-probability 1 --dynatemp-range 0.5 --mirostat 2 "
    "--cache-type-k f32 --cache-type-v f32 --flash-attn off"  # or rounding decides near ties
)
OLLAMA_FLAGS = {"top_k": 5, "min_p": 0.2, "repeat_penalty": 1.5, "presence_penalty": 1.5}
SWITCHES = (
    "{% if thinking is defined and not thinking %}At once: {% endif %}"
    "{% if reasoning_effort is defined %}Effort: {{ reasoning_effort }}{% endif %}"
)

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")


def program(variable):
    return os.environ.get(variable) or pytest.skip(f"opt-in; set {variable}")


def on(*servers):
    return pytest.mark.parametrize("address", servers, indirect=True)


@pytest.fixture(params=["transformers_serve", "llama_server", "ollama"])
def address(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def local():
    return LocalModel(MODEL)


@pytest.fixture(scope="module")
def transformers_serve():
    port = free_port()
    options = "--host", "127.0.0.1", "--port", port, "--device", "cpu", "--dtype", "float32"
    with running([program("STEELYARD_TRANSFORMERS"), "serve", MODEL, *options], port) as url:
        yield url


@pytest.fixture(scope="module")
def llama_server(tmp_path_factory):
    command, port = [program("STEELYARD_LLAMA_SERVER")], free_port()
    command += ["-m", write_gguf(MODEL, tmp_path_factory.mktemp("llama") / "model.gguf")]
    command += ["--chat-template", LocalModel(MODEL).tokenizer.chat_template + SWITCHES]
    command += f"--host 127.0.0.1 --port {port} --offline -t 1 -c {CONTEXT} {LLAMA_FLAGS}".split()
    with running(command, port) as url:
        yield url


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    path, port, folder = program("STEELYARD_OLLAMA"), free_port(), tmp_path_factory.mktemp("ollama")
    own = {"HOME": str(folder), "OLLAMA_MODELS": str(folder / "models"), "OLLAMA_NO_CLOUD": "1"}
    own["OLLAMA_HOST"] = f"127.0.0.1:{port}"
    settings = OLLAMA_FLAGS | {"num_thread": 1, "num_ctx": CONTEXT}
    lines = [f"FROM {write_gguf(MODEL, folder / 'model.gguf')}"]
    lines += [f"PARAMETER {name} {value}" for name, value in settings.items()]
    (folder / "Modelfile").write_text("\n".join(lines))
    with running([path, "serve"], port, "/api/version", **own) as url:
        subprocess.run([path, "create", MODEL], cwd=folder, env=os.environ | own, check=True)
        yield url


def test_greedy_replies_are_those_of_the_local_model(address, local):
    requests = [
        Request("And of France?", SYSTEM, 16, turns=SHOTS),
        Request("Tell a long story.", SYSTEM, 24),
        Request("Say 'very' ten times.", SYSTEM, 12),
    ]
    served, own = (
        [(r.text, r.finish, r.prompt_tokens) for r in generate(requests, model)]
        for model in (Endpoint(address, MODEL), local)
    )
    assert served == own
    assert {finish for _, finish, _ in served} == {"stop", "length"}


@pytest.mark.parametrize(
    ("address", "top_p"),
    [("llama_server", 1), ("llama_server", 0.8), ("ollama", 1)],
    indirect=["address"],
)
def test_first_tokens_follow_the_local_models_distribution(address, local, top_p):
    request = Request("Say a random word.", SYSTEM, 1, temperature=1.5, top_p=top_p)
    (exact,) = local.continuations([(request, [()])])
    chances = np.exp(exact.following[0].astype(float))
    order = np.argsort(-chances)
    bins = np.split(order, [1, 5, 40])
    bin_of = {local.tokenizer.decode(t): n for n, tokens in enumerate(bins[:-1]) for t in tokens}
    samples = [replace(request, seed=seed) for seed in range(200)]
    replies = generate(samples, Endpoint(address, MODEL, concurrency=2))
    found = np.bincount([bin_of.get(reply.text, 3) for reply in replies], minlength=4)
    expected = np.array([chances[tokens].sum() for tokens in bins]) / chances.sum() * len(samples)
    print(f"By rank 1, 2 to 5, 6 to 40 and beyond: {found}, and {expected.round()} expected")
    assert stats.chisquare(found, expected).pvalue > 0.001
    again = generate(samples[:10], Endpoint(address, MODEL, concurrency=1))
    assert [reply.text for reply in again] == [reply.text for reply in replies[:10]]


@on("llama_server", "ollama")
def test_nothing_is_cut_to_fit_the_context(address):
    filler = "one two three " * 155
    requests = [
        Request(filler * 2),
        Request("And of France?", turns=((filler * 2, "Yes."), *SHOTS)),
        Request(f"{filler}Tell a long story.", SYSTEM, 100),
    ]
    prompt, shots, reply = generate(requests, Endpoint(address, MODEL, concurrency=1))
    assert (prompt.kind, shots.kind, reply.finish) == ("too_long", "too_long", "length")
    assert abs(reply.prompt_tokens + reply.new_tokens - CONTEXT) <= 1


@on("llama_server")
def test_requests_that_fit_the_context_only_alone_are_all_answered(address):
    requests = [Request(f"{word} " * 200, max_tokens=4) for word in ("one", "two", "six")]
    assert all(reply.new_tokens for reply in generate(requests, Endpoint(address, MODEL)))


@on("llama_server")
@pytest.mark.parametrize("options", [{"thinking": "off"}, {"reasoning_effort": "low"}])
def test_a_reasoning_option_reaches_the_template(address, options):
    plain, told = (
        generate([Request("Hello.", max_tokens=1)], Endpoint(address, MODEL, **given))[0]
        for given in ({}, options)
    )
    assert told.prompt_tokens > plain.prompt_tokens


@pytest.mark.parametrize(
    ("address", "options", "message"),
    [
        ("llama_server", {"chat_template_kwargs": {"tone": "dry"}}, "would have no effect"),
        ("ollama", {"thinking": "off"}, "would have no effect"),
        ("ollama", {"thinking": "on"}, "does not support thinking"),
    ],
    indirect=["address"],
)
def test_an_option_that_the_model_cannot_use_ends_the_run(address, options, message):
    with pytest.raises(SteelyardError, match=message):
        generate([Request("Hello.", max_tokens=1)], Endpoint(address, MODEL, **options))


@on("transformers_serve")
def test_a_field_that_it_does_not_know_is_dropped_and_reported(address):
    request = Request("Tell a story.", max_tokens=2, temperature=1, top_k=5)
    assert generate([request], Endpoint(address, MODEL))[0].ignored == ("top_k",)


@on("transformers_serve", "ollama")
def test_a_wrong_address_or_model_ends_the_run(address):
    for endpoint in (Endpoint(address.removesuffix("/v1"), MODEL), Endpoint(address, "other")):
        with pytest.raises(SteelyardError, match="Check the model's name"):
            generate([Request("Hello.", max_tokens=1)], endpoint)


def test_both_benchmarks_run(address, cli, tmp_path):
    server = "--model", MODEL, "--endpoint", address, "--no-stop-early", "--json"
    data = quiz.write(tmp_path / "sums.jsonl", quiz.rows(1))
    options = "--data", data, "--max-new-tokens", 4, "--out", tmp_path / "score"
    code, out, _ = cli("robustness", "run", *server, *options)
    details = json.loads(out)["details"]
    assert (code, details["failures"], details["datasets"]["custom"]["responses"]) == (0, {}, 19)
    options = "--data", "starter", "--experiments", "E1", "--limit", 1, "--samples", 4
    options += "--max-tokens", 8
    code, out, _ = cli("humanlike", "run", *server, *options, "--out", tmp_path / "humanlike")
    cells = json.loads(out)["details"]["experiments"]["E1"]["cells"]
    assert (code, sum(sum(cell["model"]) for cell in cells)) == (0, 8)
