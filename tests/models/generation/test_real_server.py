"""The client against `transformers serve`. STEELYARD_TRANSFORMERS names the `transformers` program
of an environment that has `transformers[serving]`."""

import json
import os
import socket
import subprocess
import time

import httpx
import pytest

from steelyard.core import SteelyardError
from steelyard.models.generation import Endpoint, Request, generate
from tests.support import quiz

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROGRAM = os.environ.get("STEELYARD_TRANSFORMERS")

pytestmark = pytest.mark.skipif(not PROGRAM, reason="opt-in; set STEELYARD_TRANSFORMERS")


@pytest.fixture(scope="module")
def address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu", "--dtype", "float32"]
    with subprocess.Popen([PROGRAM, "serve", MODEL, *options]) as server:
        try:
            while not is_up(f"http://127.0.0.1:{port}/health"):
                assert server.poll() is None
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_up(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


def test_greedy_replies_are_those_of_the_local_model(address):
    requests = [
        Request("What is the capital of France?", max_tokens=16),
        Request("Tell a long story.", system="You are a poet.", max_tokens=8),
    ]
    served, local = (
        [(r.text, r.finish, r.prompt_tokens) for r in generate(requests, model)]
        for model in (Endpoint(address, MODEL), MODEL)
    )
    assert served == local
    assert [finish for _, finish, _ in served] == ["stop", "length"]


def test_a_field_that_it_does_not_know_is_dropped_and_reported(address):
    request = Request("Tell a story.", max_tokens=2, temperature=1, top_k=5)
    assert generate([request], Endpoint(address, MODEL))[0].ignored == ("top_k",)


def test_a_wrong_address_or_model_ends_the_run(address):
    for endpoint in (Endpoint(address.removesuffix("/v1"), MODEL), Endpoint(address, "other")):
        with pytest.raises(SteelyardError, match="Check the model's name"):
            generate([Request("Hello.", max_tokens=1)], endpoint)


def test_a_whole_run(address, cli, tmp_path):
    data = quiz.write(tmp_path / "sums.jsonl", quiz.rows(1))
    options = ["--data", data, "--max-new-tokens", 4, "--out", tmp_path / "run", "--json"]
    code, out, _ = cli("robustness", "run", "--model", MODEL, "--endpoint", address, *options)
    details = json.loads(out)["details"]
    assert (code, details["failures"], details["datasets"]["custom"]["responses"]) == (0, {}, 19)
