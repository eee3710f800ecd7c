"""A real HTTP server on loopback that serves files as the Hugging Face hub does."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class _Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append((self.command, self.path, self.headers.get("Authorization")))
        content = self._content
        if content is None:
            gated = "/gated/" in self.path
            self.send_response(403 if gated else 404)
            self.send_header("X-Error-Code", "GatedRepo" if gated else "RepoNotFound")
        else:
            self.send_response(200)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            commit = re.search("/resolve/([^/]+)/", self.path)
            self.send_header("X-Repo-Commit", commit[1] if commit else "none")
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self._content or b"")

    @property
    def _content(self):
        return self.server.files.get(unquote(urlsplit(self.path).path))

    def log_message(self, *arguments):
        pass


@contextmanager
def serve():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.files, server.requests = {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def publish(server, repo, folder, commit, sizes=None):
    """Serve a folder as a model repository whose main branch is at `commit`."""
    siblings = []
    for path in filter(os.path.isfile, sorted(folder.rglob("*"))):
        name, content = path.relative_to(folder).as_posix(), path.read_bytes()
        server.files[f"/{repo}/resolve/{commit}/{name}"] = content
        siblings.append({"rfilename": name, "size": (sizes or {}).get(name, len(content))})
    listing = json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode()
    for revision in ("main", commit):
        server.files[f"/api/models/{repo}/revision/{revision}"] = listing


def publish_dataset(server, repo, commit, files):
    """A dataset with its listing. Unlike an unknown dataset, it names the file that it lacks."""

    class Handler(server.RequestHandlerClass):
        def send_header(self, name, value):
            is_ours = name == "X-Error-Code" and f"/mib-bench/{repo}/" in self.path
            super().send_header(name, "EntryNotFound" if is_ours else value)

        def do_GET(self):
            self.path = self.path.partition("?")[0]
            super().do_GET()

    server.RequestHandlerClass = Handler
    listing = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
    server.files[f"/api/datasets/mib-bench/{repo}/tree/{commit}"] = json.dumps(listing).encode()
    for name, row in files.items():
        path = f"/datasets/mib-bench/{repo}/resolve/{commit}/{name}"
        server.files[path] = json.dumps(row).encode()


def python_with_hub(server, home, *arguments, **variables):
    """Python in a process of its own, since the hub's client reads its settings on import."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    settings = {"HF_ENDPOINT": server.url, "HF_HOME": home, "XDG_CACHE_HOME": home, **variables}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=inherited | {name: str(value) for name, value in settings.items()},
        capture_output=True,
        text=True,
        timeout=300,
    )
