"""`steelyard serve --root-path /mib`, in a process of its own, behind a real nginx."""

import json
import os
import re
import shutil
import ssl
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

import steelyard
from steelyard.server import Server
from tests.support.board import wait_for
from tests.support.nginx import find_nginx, proxied
from tests.support.site import crawl, form_fields, links, send_form, sign_up

SAMPLE = Path(__file__).parents[1] / "formats" / "samples" / "0.2.0"
CONFIG = 'format = 1\nsignup = "open"\ncontact = "desk@example.org"\n[boards.circuits]\nquota = 9\n'


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    program, home = find_nginx(), tmp_path_factory.mktemp("proxied")
    shutil.copy(SAMPLE / "steelyard.db", home)
    (home / "config.toml").write_text(CONFIG)
    with Server(home, steelyard.app.boards()) as server:
        token = server.accounts.add("ada")
    words = ["serve", "--home", home, "--port", "0", "--no-jobs", "--root-path", "mib/"]
    log, variables = home / "logs" / "server.log", os.environ | {"XDG_CACHE_HOME": str(home)}
    with subprocess.Popen([sys.executable, "-m", "steelyard", *words], env=variables) as serving:

        def address():
            assert serving.poll() is None
            return log.exists() and re.search(r"Serving at (\S+)\n", log.read_text())

        try:
            with proxied(program, home, wait_for(address)[1]) as (plain, tls):
                yield SimpleNamespace(plain=plain, tls=tls, token=token, cert=home / "cert.pem")
        finally:
            serving.terminate()


@pytest.fixture
def visit(site):
    """Makes a visitor, who comes from one of the loopback addresses."""
    trusted = ssl.create_default_context(cafile=site.cert)

    def new(origin=site.plain, source="127.0.0.1"):
        transport = httpx.HTTPTransport(verify=trusted, local_address=source)
        return stack.enter_context(httpx.Client(base_url=origin, transport=transport, timeout=120))

    with ExitStack() as stack:
        yield new


def test_every_link_and_form_stays_under_the_root(site, visit):
    client = visit()
    send_form(client, "/mib/signin", {"token": site.token})
    replies = crawl(client, start="/mib/")  # nginx has nothing outside /mib
    expected = "static/site.css static/plotly.js openapi.json signup circuits/submit agreement"
    assert {f"/mib/{path}" for path in expected.split()} <= replies.keys()
    for address, reply in replies.items():
        if "html" in reply.headers["content-type"]:
            found = links(reply.text) | set(re.findall(r'action="([^"]*)', reply.text))
            local = {link for link in found if not re.match("https?:|mailto:", link)}
            assert [link for link in local if not re.match("/mib/(?!mib)", link)] == [], address
    assert f"{site.plain}/mib" in replies["/mib/circuits/submit"].text
    assert "GET /mib/api/boards" in replies["/mib/api"].text
    assert replies["/mib/openapi.json"].json()["servers"] == [{"url": "/mib"}]


def test_redirects_and_cookies_follow_the_public_address(site, visit):
    for origin in (site.plain, site.tls):
        client = visit(origin)
        for path, ending in (("/mib", "/mib/"), ("/mib/queue/", "/mib/queue")):
            assert client.get(path, follow_redirects=True).url == origin + ending
        reply = send_form(client, "/mib/signin?next=/circuits/submit", {"token": site.token})
        assert reply.headers["location"] == "/mib/circuits/submit"
        cookies = [(cookie.path, cookie.secure) for cookie in client.cookies.jar]
        assert cookies == [("/mib", origin == site.tls)] * 2
        reply = client.post("/mib/signout", data=form_fields(client, "/mib/account"))
        assert (reply.headers["location"], len(client.cookies)) == ("/mib/account", 1)


def test_the_api_refuses_in_json_and_names_the_public_address(site, visit):
    reply = visit(site.tls).get("/mib/api/account")
    advice = f"Sign up at {site.tls}/mib/signup to get a token. Contact: desk@example.org"
    assert (reply.status_code, reply.json()["error"]) == (401, f"This needs a token. {advice}")


def test_the_commands_submit_and_withdraw(site, cli, tmp_path):
    (folder := tmp_path / "mine" / "ioi_gpt2").mkdir(parents=True)
    (folder / "importances.pt").write_bytes(os.urandom(2**21))  # past nginx's own limit of 1 MB
    there = ("--server", f"{site.plain}/mib", "--token", site.token, "--json")
    status, out, err = cli("submit", "circuits", folder.parent, *there)
    assert status == 0, err
    withdrawn = json.loads(cli("withdraw", json.loads(out)["submission"]["id"], *there)[1])
    assert (withdrawn["owner"], withdrawn["state"]) == ("ada", "WITHDRAWN")


def test_sign_ups_are_counted_by_visitor_whatever_header_they_send(visit):
    def attempt(name, source, claimed):
        client = visit(source=source)
        client.headers["x-forwarded-for"] = claimed
        return sign_up(client, name, root="/mib").status_code

    assert [attempt(f"a{n}", "127.0.0.2", f"127.0.1.{n}") for n in range(4)] == [201] * 3 + [429]
    assert attempt("b", "127.0.0.3", "127.0.0.2") == 201


def test_a_browser_signs_up_uploads_and_withdraws(site, browser):
    page, problems, root = browser.new_page(), [], f"{site.plain}/mib"
    page.on("pageerror", lambda error: problems.append(error))
    page.on("response", lambda reply: reply.status < 400 or problems.append(reply.url))
    page.goto(root)
    page.get_by_role("navigation", name="Site").get_by_text("Take part").click()
    page.get_by_label("Account name").fill("Bo")
    page.get_by_label("E-mail").fill("bo@example.org")
    page.get_by_role("button", name="Sign up").dblclick()
    assert f"STEELYARD_SERVER={root}\n" in page.locator("pre").inner_text()
    page.get_by_text("I have saved it").click()
    page.get_by_role("link", name="Submit to").click()
    page.locator("[name=name]").fill("Mine")
    page.locator("[type=file]").first.set_input_files(SAMPLE / "circuit.json")
    page.get_by_role("button", name="Submit", exact=True).click()
    page.get_by_role("heading", name="Mine was received").wait_for()
    page.get_by_role("navigation", name="Site").get_by_text("Your entries").click()
    page.get_by_role("link", name="Withdraw Mine").click()
    page.get_by_role("button", name="Withdraw").click()
    page.get_by_role("heading", name="WITHDRAWN").wait_for()
    assert (page.url.startswith(f"{root}/submissions/"), problems) == (True, [])


@pytest.mark.parametrize(
    "words", ["--root-path http://host/mib", "--root-path /a/../b", "--proxy localhost"]
)
def test_a_wrong_option_is_named(cli, tmp_path, words):
    flag, value = words.split()
    status, _, err = cli("serve", "--home", tmp_path / "home", flag, value)
    assert (status, f"{flag} takes" in err, value in err) == (2, True, True)
