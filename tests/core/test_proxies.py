"""A SOCKS proxy in the environment is used, or named in one message."""

import hashlib
import json
import os
import select
import socket
import socketserver
import threading

import huggingface_hub
import pytest

from steelyard.core import downloads
from steelyard.core.downloads import list_source
from steelyard.core.errors import DownloadError
from steelyard.server.config import UploadLimits
from steelyard.server.records import Unavailable
from steelyard.server.uploads import pin_address

FAR = "http://far.test"
"""A name that only the test's proxy knows."""
QUEUE = {"worker_alive": True, "open": [], "closed": [], "closed_total": 7, "entries": {}}


class Socks5(socketserver.BaseRequestHandler):
    """Whatever host is asked for, it connects to the test's own server."""

    def handle(self):
        self.request.recv(256)
        self.request.sendall(self.server.greeting)
        if not self.request.recv(512):
            return
        self.request.sendall(b"\x05\x00\x00\x01" + bytes(6))
        with socket.create_connection(self.server.target) as target:
            other = {self.request: target, target: self.request}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)


@pytest.fixture
def proxy(server, monkeypatch, tmp_path):
    """Sets ALL_PROXY to a running proxy, under the given scheme."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", FAR)
    monkeypatch.setattr(downloads, "_web_cache", lambda: tmp_path)
    listing = {"id": "a/b", "sha": "1" * 40, "siblings": [{"rfilename": "c.json", "size": 1}]}
    server.files["/api/models/a/b/revision/main"] = json.dumps(listing).encode()
    server.files |= {"/api/queue": json.dumps(QUEUE).encode(), "/a.csv": b"1"}

    def use(scheme, greeting=b"\x05\x00"):
        socks.greeting = greeting
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{socks.server_address[1]}")
        huggingface_hub.close_session()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks5) as socks:
        socks.target, socks.daemon_threads = server.server_address, True
        threading.Thread(target=socks.serve_forever, args=(0.01,), daemon=True).start()
        yield use
        huggingface_hub.close_session()
        socks.shutdown()


def fetch_pinned():
    file = downloads.WebFile("a.csv", f"{FAR}/a.csv", hashlib.sha256(b"1").hexdigest())
    return downloads.fetch(file).read_bytes()


def test_every_client_goes_through_it(proxy, cli):
    proxy("socks5h")
    code, out, _ = cli("status", "--server", FAR, "--json")
    assert (code, json.loads(out)) == (0, QUEUE)
    assert list_source("a/b", lambda path: False).commit == "1" * 40
    assert fetch_pinned() == b"1"


@pytest.mark.parametrize(
    ("scheme", "greeting", "said"),
    [
        ("socks", b"\x05\x00", "ALL_PROXY names a proxy of the kind 'socks'"),
        ("socks5h", b"HTTP/1.1 400 Bad Request\r\n\r\n", "with a proxy set in ALL_PROXY"),
    ],
)
def test_one_that_cannot_be_used_is_named(proxy, cli, scheme, greeting, said):
    proxy(scheme, greeting)
    code, _, err = cli("status", "--server", FAR)
    assert (code, err.count("\n"), said in err) == (2, 1, True)
    with pytest.raises(DownloadError, match=said):
        list_source("a/b", lambda path: False)
    with pytest.raises(DownloadError, match=said):
        fetch_pinned()
    with pytest.raises(Unavailable, match=said):
        pin_address("model", "a/b", "", UploadLimits())


def test_a_server_on_this_machine_needs_no_proxy(proxy, server, cli):
    proxy("socks4")
    assert cli("status", "--server", server.url)[0] == 0
