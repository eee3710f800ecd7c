"""The real site on loopback, and a visitor who reads its pages."""

import html
import re
import socket
import threading
from contextlib import contextmanager

import httpx
import uvicorn

from steelyard.web import create_app
from tests.support.board import wait_for

_MANY = re.compile(r"(?<=sort=).*|(?<=benchmark=).*")


@contextmanager
def hosted(server):
    """A client of the server's site, with a cookie jar of its own."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        runner = uvicorn.Server(uvicorn.Config(create_app(server), log_config=None))
        thread = threading.Thread(target=runner.run, args=([listener],), daemon=True)
        thread.start()
        wait_for(lambda: runner.started)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:
                yield client
        finally:
            runner.should_exit = True
            thread.join()


def send_form(client, path, fields=(), **options):
    """Load a page, and post its form as a browser would."""
    csrf = re.search(r'name="csrf" value="([^"]+)"', client.get(path).text)[1]
    return client.post(path, data={"csrf": csrf, **dict(fields)}, **options)


def links(text):
    return {html.unescape(link) for link in re.findall(r'(?:href|src)="([^"#]+)', text)}


def crawl(client, *also):
    """Every reply that links lead to, following no link that combines more than one choice."""
    replies, waiting = {}, {"/", *also}
    while waiting:
        address = waiting.pop()
        reply = replies[address] = client.get(address)
        assert reply.status_code == 200, (address, reply.text)
        if "html" in reply.headers["content-type"] and "sort=" not in address:
            local = (link for link in links(reply.text) if link.startswith("/"))
            simple = (link for link in local if "&" not in link)
            # One sorted table and one benchmark stand for the rest.
            waiting |= set({_MANY.sub("", link): link for link in sorted(simple)}.values())
            waiting -= replies.keys()
    return replies


def names(text):
    """The rows of a page's tables, in order."""
    found = re.findall(r'<th scope="row" class="name"><a [^>]*>([^<]*)', text)
    return list(map(html.unescape, found))
