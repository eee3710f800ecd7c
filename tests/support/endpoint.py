"""A scripted OpenAI-compatible server on loopback.

    with serve_chat(lambda body: "The best answer is A") as server:
        generate(requests, Endpoint(server.url, "any"))
        server.bodies  # what was asked

A script takes a request's JSON and gives the reply's text, None for null content, or an `Answer`.
"""

import json
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Answer:
    body: object
    """JSON, or bytes as they are; None drops the connection."""
    status: int = 200
    headers: dict = field(default_factory=dict)


def completion(content, finish="stop", **message):
    choice = {"message": {"role": "assistant", "content": content, **message}}
    usage = {"prompt_tokens": 7, "completion_tokens": len((content or "").split())}
    return Answer({"choices": [choice | {"finish_reason": finish}], "usage": usage})


def error(status, message="It went wrong.", *, code=None, param=None, headers=None):
    body = {"error": {"message": message, "code": code, "param": param}}
    return Answer(body, status, headers or {})


def prompt_of(body):
    return body["messages"][-1]["content"]


def in_turn(*answers):
    """A script that gives these answers one after another, and then the last for ever."""
    left = iter(answers)
    return lambda body: next(left, answers[-1])


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # the client gave up, or was killed
            super().handle()

    def do_POST(self):
        content = self.rfile.read(length := int(self.headers["Content-Length"]))
        self._send(self._answer(json.loads(content)) if len(content) == length else Answer(None))

    def do_GET(self):
        self._send(self._answer_elsewhere(None))

    def _send(self, answer):
        if answer.body is None:
            self.close_connection = True
            return
        data = answer.body if isinstance(answer.body, bytes) else json.dumps(answer.body).encode()
        self.send_response(answer.status)
        headers = {"Content-Type": "application/json", "Content-Length": len(data)}
        for name, value in (headers | answer.headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def _answer(self, body):
        server, sent = self.server, self.headers.get("Authorization")
        server.bodies.append(body)
        server.times.append(time.monotonic())
        if self.path != "/v1/chat/completions":
            return self._answer_elsewhere(body)
        if server.key and sent != f"Bearer {server.key}":
            return error(401, f"Incorrect API key provided: {sent}", code="invalid_api_key")
        answer = server.script(body)
        return answer if isinstance(answer, Answer) else completion(answer)

    def _answer_elsewhere(self, body):
        route = self.server.routes.get(self.path)
        return route(body) if route else Answer({"detail": "Not Found"}, 404)

    def log_message(self, *arguments):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serve_chat(script=prompt_of, key=None):
    """By default it echoes. `server.script` may be changed while it runs, and `server.routes` may
    be given scripts for other paths."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.script, server.key, server.bodies, server.times = script, key, [], []
        server.routes = {}
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
