"""Storing, resuming, and a user's own back end."""

import itertools
import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from steelyard import SteelyardError
from steelyard.models.generation import (
    Description,
    Endpoint,
    Estimate,
    Request,
    Response,
    ResponseStore,
    Stop,
    estimate,
    generate,
)
from tests.support.endpoint import prompt_of, serve_chat

REQUESTS = [Request(f"q{i}") for i in range(12)]


class Shouter:
    def __init__(self, name="shouter"):
        self.name, self.asked = name, []

    def identity(self):
        return {"name": self.name}

    def describe(self):
        return Description(self.name)

    def generate(self, requests):
        for index, request in reversed(list(enumerate(requests))):
            self.asked.append(request)
            yield index, Response(request.prompt.upper())


def test_a_key_holds_what_the_reply_depends_on_and_no_more():
    sampled = {"prompt": "a", "temperature": 1}
    changes = {"prompt": "b", "system": "s", "max_tokens": 2, "temperature": 2, "top_p": 0.5}
    changes |= {"top_k": 3, "seed": 1, "stop": Stop("rule", bool)}
    keys = {Request(**sampled | {name: value}).key for name, value in changes.items()}
    assert len(keys | {Request(**sampled).key}) == len(changes) + 1
    assert Request("a", seed=1, top_k=2).key == Request("a").key
    assert Request("a", temperature=1.0, seed=np.int64(0)).key == Request(**sampled).key


@pytest.mark.parametrize(
    "settings",
    [{"max_tokens": 0}, {"temperature": -1}, {"temperature": np.nan}, {"top_p": 0}, {"top_k": 0}],
)
def test_settings_out_of_range(settings):
    with pytest.raises(SteelyardError, match="must be"):
        Request("a", **settings)


def test_nothing_is_asked_twice_of_one_model_and_everything_of_another(tmp_path):
    model, other = Shouter(), Shouter("other")
    generate(REQUESTS[:5] * 2, model, tmp_path)
    assert estimate(REQUESTS * 2, model, tmp_path) == Estimate(24, 12, 5, 7, 7, 7168, False, None)
    assert [r.text for r in generate(REQUESTS, model, tmp_path)] == [f"Q{i}" for i in range(12)]
    generate(REQUESTS, other, tmp_path)
    assert len(model.asked) == len(other.asked) == 12


def test_any_text_comes_back_as_it_was(tmp_path):
    requests = [Request(text) for text in ('"\\\n\r\u2028\0 é😀', "", "\ud83d", "x" * 100_000)]
    model = Shouter()
    assert generate(requests, model, tmp_path) == generate(requests, model, tmp_path)
    assert len(model.asked) == 4


@pytest.mark.parametrize(
    ("damage", "n_lost"),
    [
        (lambda data: data[:-9], 1),
        (lambda data: data[:-1], 0),
        (lambda data: data + b"\0" * 500, 0),
        (lambda data: data.replace(b'"Q3"', b"\xff\xfe"), 1),
        (lambda data: data.replace(b'"Q3"', b"null"), 1),
        (lambda data: data[:9], 12),
        (lambda data: b"", 12),
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"), 0),
    ],
)
def test_damage_costs_only_the_lines_that_it_touches(tmp_path, damage, n_lost):
    whole = generate(REQUESTS, Shouter(), tmp_path)
    (file,) = tmp_path.rglob("*.jsonl")
    file.write_bytes(damage(file.read_bytes()))
    model = Shouter()
    assert generate(REQUESTS, model, tmp_path) == generate(REQUESTS, model, tmp_path) == whole
    assert len(model.asked) == n_lost


def test_a_file_in_another_models_folder_is_not_taken_for_its(tmp_path):
    generate(REQUESTS, Shouter(), tmp_path)
    (file,) = tmp_path.rglob("*.jsonl")
    generate(REQUESTS[:1], other := Shouter("other"), tmp_path)
    (folder,) = set(tmp_path.iterdir()) - {file.parent}
    file.rename(folder / file.name)
    assert estimate(REQUESTS, other, tmp_path).stored == 1


def test_a_newer_format_is_refused(tmp_path):
    generate(REQUESTS, Shouter(), tmp_path)
    (file,) = tmp_path.rglob("*.jsonl")
    file.write_text(json.dumps({"format": 2}))
    with pytest.raises(SteelyardError, match="Upgrade Steelyard"):
        generate(REQUESTS, Shouter(), tmp_path)


def test_two_runs_at_once_lose_nothing(tmp_path):
    store, identity = ResponseStore(tmp_path), {"name": "m"}
    with store.appending(identity) as first, store.appending(identity) as second:
        for i in range(50):
            (first if i % 2 else second)(str(i), Response("x" * 9000))
        assert len(store.read(identity)) == 50


def test_a_store_that_cannot_be_written_fails_before_anything_is_asked(tmp_path):
    (tmp_path / "file").touch()
    model = Shouter()
    with pytest.raises(SteelyardError, match="Cannot make the folder"):
        generate(REQUESTS, model, tmp_path / "file")
    assert not model.asked


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        ([(0, Response("a")), (0, Response("a"))], "twice"),
        ([(0, "a")], "not a Response"),
        ([(0, Response(None))], "not a Response"),
        ([(1, Response("a"))], "no outcome for 1"),
    ],
)
def test_a_back_end_that_breaks_the_protocol(outcomes, message):
    model = Shouter()
    model.generate = lambda requests: outcomes
    with pytest.raises(SteelyardError, match=message):
        generate(REQUESTS[:2], model)


RUN = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
from steelyard.models.generation import Endpoint, Request, generate
assert "torch" not in sys.modules
generate([Request(f"q{i}") for i in range(12)], Endpoint(sys.argv[1], "m"), sys.argv[2])
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_run_that_is_stopped_carries_on_without_asking_again(tmp_path, how):
    released, hanging = threading.Event(), {"q2", "q7"}

    def script(body):
        if prompt_of(body) in hanging:
            released.wait(120)
        return prompt_of(body)

    with serve_chat(script) as server:
        model, command = (
            Endpoint(server.url, "m"),
            [sys.executable, "-c", RUN, server.url, tmp_path],
        )
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run:
            while len(server.bodies) < 12 or estimate(REQUESTS, model, tmp_path).stored < 10:
                assert run.poll() is None
                time.sleep(0.02)
            run.send_signal(how)
            assert run.wait(60) == -how  # while the server still keeps it waiting
        released.set()
        server.bodies.clear()
        assert [r.text for r in generate(REQUESTS, model, tmp_path)] == [r.prompt for r in REQUESTS]
        assert set(map(prompt_of, server.bodies)) == hanging


def test_ctrl_c_while_a_response_is_stored_loses_none_that_has_arrived(tmp_path):
    class Interrupted(ResponseStore):
        @contextmanager
        def appending(self, identity):
            with super().appending(identity) as append:
                calls = itertools.count()

                def interrupted(key, response):
                    if next(calls) == 0:
                        while len(server.bodies) < 12:
                            time.sleep(0.01)
                        raise KeyboardInterrupt
                    append(key, response)

                yield interrupted

    with serve_chat() as server:
        model = Endpoint(server.url, "m")
        with pytest.raises(KeyboardInterrupt):
            generate(REQUESTS, model, Interrupted(tmp_path))
    assert estimate(REQUESTS, model, tmp_path).stored == 12
