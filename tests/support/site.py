"""The real site on loopback, and a visitor who reads its pages."""

import html
import re
import socket
import ssl
import threading
from contextlib import contextmanager

import httpx
import jinja2
import uvicorn

from steelyard.web import create_app

_MANY = re.compile(r"(?<=sort=).*|(?<=benchmark=).*")


class _CompiledTemplates(jinja2.BytecodeCache, dict):
    """Every site would compile its templates anew, which takes longer than most tests."""

    def load_bytecode(self, bucket):
        bucket.code = self.get(bucket.key)

    def dump_bytecode(self, bucket):
        self[bucket.key] = bucket.code


_COMPILED = _CompiledTemplates()
_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unused, and the default one is slow to load


@contextmanager
def hosted(server):
    """A client of the server's site, with a cookie jar of its own."""
    app = create_app(server)
    app.state.site.templates.bytecode_cache = _COMPILED
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address = f"http://127.0.0.1:{listener.getsockname()[1]}"
    runner = uvicorn.Server(uvicorn.Config(app, log_config=None))
    threading.Thread(target=runner.run, args=([listener],), daemon=True).start()
    try:
        with httpx.Client(base_url=address, timeout=120, trust_env=False, verify=_TLS) as client:
            yield client
    finally:
        runner.should_exit = True  # it closes the socket, within a tenth of a second


def form_fields(client, path):
    """Load a page, and give the secrets that its form repeats."""
    return dict(re.findall(r'name="(csrf|nonce)" value="([^"]+)"', client.get(path).text))


def sign_up(client, name, root="", **fields):
    fields = form_fields(client, f"{root}/signin") | form_fields(client, f"{root}/signup") | fields
    return client.post(
        f"{root}/signup", data={"name": name, "email": f"{name}@example.org"} | fields
    )


def send_form(client, path, fields=(), **options):
    """Load a page, and post its form as a browser would."""
    return client.post(path, data=form_fields(client, path) | dict(fields), **options)


def links(text):
    return {html.unescape(link) for link in re.findall(r'(?:href|src)="([^"#]+)', text)}


def crawl(client, *also, start="/"):
    """Every reply that links lead to, following no link that combines more than one choice."""
    replies, waiting = {}, {start, *also}
    while waiting:
        address = waiting.pop()
        reply = replies[address] = client.get(address)
        assert reply.status_code == 200, (address, reply.text)
        if "html" in reply.headers["content-type"] and "sort=" not in address:
            local = (link for link in links(reply.text) if link.startswith("/"))
            # An example entry takes a job to make, and may need a download.
            simple = (link for link in local if "&" not in link and "example.zip" not in link)
            # One sorted table and one benchmark stand for the rest.
            waiting |= set({_MANY.sub("", link): link for link in sorted(simple)}.values())
            waiting -= replies.keys()
    return replies


def names(text):
    """The rows of a page's tables, in order."""
    found = re.findall(r'<th scope="row" class="name"><a [^>]*>([^<]*)', text)
    return list(map(html.unescape, found))
