import html
import re

import pytest

from steelyard.server import Server, State
from tests.support.board import BOARDS, archive, submit
from tests.support.site import crawl, form_fields, hosted, names, send_form, sign_up

CONTACT = "<Desk> at desk@example.org, or https://example.org/help."
LINKED = (
    '&lt;Desk&gt; at <a href="mailto:desk@example.org">desk@example.org</a>, or '
    '<a href="https://example.org/help">https://example.org/help</a>.'
)
ENTRY = {"files": ("a.zip", archive({"north.json": {"guess": 1}}))}


@pytest.fixture
def host(tmp_path, request):
    signup = getattr(request, "param", "approval")
    config = f"format = 1\ncontact = '{CONTACT}'\nsignup = '{signup}'\nagreement = false\n"
    (tmp_path / "config.toml").write_text(config + "[boards.guesses]\n")
    with Server(tmp_path, BOARDS) as server:
        yield server


def signed_in_as(client):
    found = re.search("Signed in as <b>(.*?)</b>", client.get("/account").text)
    return found and found[1]


@pytest.mark.parametrize("host", ["closed", "approval"], indirect=True)
def test_a_stranger_is_told_how_to_join(host, client):
    for path in ("/guesses/submit", "/guesses/about", "/signup", "/signin", "/api"):
        content, footer = client.get(path).text.split("<footer>")
        assert (LINKED in content, LINKED in footer) == (True, True), path
    is_closed = host.config.signup == "closed"
    advice = "operator issues tokens" if is_closed else str(client.base_url.join("/signup"))
    error = client.post("/api/submissions").json()["error"]
    assert (advice in error, error.endswith(CONTACT)) == (True, True)
    fields = form_fields(client, "/signin") | {"name": "bo", "email": "bo@example.org"}
    assert ("<form" not in client.get("/signup").text) == is_closed
    assert client.post("/signup", data=fields).status_code == (403 if is_closed else 201)


def test_from_sign_up_through_approval_to_withdrawal(host, client):
    welcome = sign_up(client, "bo", note="A private note")
    token = re.search(r"token_\w{48}", welcome.text)[0]
    assert (welcome.status_code, welcome.headers["cache-control"]) == (201, "no-store")
    assert "waiting for the operator" in client.get("/account").text
    assert send_form(client, "/guesses/submit", {"name": "Mine"}, files=ENTRY).status_code == 403
    refusal = client.get("/api/account", headers={"authorization": f"Bearer {token}"})
    assert (refusal.status_code, CONTACT in refusal.json()["error"]) == (403, True)

    host.accounts.approve("bo")
    theirs = submit(host, host.accounts.add("ada"), name="Theirs").submission
    assert 'name="token"' not in client.get("/guesses/submit").text
    send_form(client, "/guesses/submit", {"name": "<Mine>"}, files=ENTRY)
    page = client.get("/account")
    assert (names(page.text), "1 of 2 used" in page.text) == (["<Mine>"], True)
    assert page.headers["cache-control"] == "no-store"
    everything = "".join(reply.text for reply in crawl(client).values())
    assert [text for text in (token, "bo@", "A private note") if text in everything] == []

    assert send_form(client, f"/submissions/{theirs.id}/withdraw").status_code == 403
    send_form(client, re.search(r'href="([^"]+/withdraw)"', page.text)[1])
    after = client.get("/account").text
    assert ("WITHDRAWN" in after, "0 of 2 used" in after, "/withdraw" in after) == (1, 1, 0)
    assert host.submission(theirs.id).state == State.PREVALIDATION


def test_a_refused_sign_up_keeps_what_was_entered(client, token):
    reply = sign_up(client, "Ada", note="</textarea>")
    assert (reply.status_code, "choose another name" in reply.text) == (409, True)
    for entered in ('value="Ada"', 'value="Ada@example.org"', html.escape("</textarea>")):
        assert entered in reply.text
    *taken, refused = (sign_up(client, name) for name in "abcd")
    assert [reply.status_code for reply in (*taken, refused)] == [201, 201, 201, 429]
    assert 0 < int(refused.headers["retry-after"]) <= 86_400


def test_the_cookie_is_no_token_and_ends_on_signing_out(client, token):
    assert send_form(client, "/signin", {"token": "wrong"}).status_code == 401
    reply = send_form(client, "/signin", {"token": f" {token}\n"})
    cookie, *marks = reply.headers["set-cookie"].split("; ")
    name, secret = cookie.split("=")
    assert set(marks) == {"HttpOnly", "Max-Age=2592000", "Path=/", "SameSite=lax"}
    assert (token in cookie, signed_in_as(client)) == (False, "ada")
    for headers in ({}, {"authorization": f"Bearer {secret}"}):
        assert client.get("/api/account", headers=headers).status_code == 401

    client.post("/signout", data=form_fields(client, "/account"))
    assert name not in client.cookies
    for copy in (secret, token):
        client.cookies.set(name, copy)
        assert signed_in_as(client) is None


def test_a_form_that_was_open_when_the_token_was_replaced_is_refused(host, client, token):
    send_form(client, "/signin", {"token": token})
    fields = form_fields(client, "/guesses/submit") | {"name": "Mine"}
    host.accounts.issue("ada", replace=True)
    reply = client.post("/guesses/submit", data=fields, files=ENTRY)
    assert (reply.status_code, 'name="token"' in reply.text) == (401, True)
    assert "Your sign-in has ended" in client.get("/account").text


def test_forged_forms_change_nothing(host, client, token):
    withdraw = f"/submissions/{submit(host, token).submission.id}/withdraw"
    unproved = form_fields(client, "/signin")  # as a site that planted the cookie could write it
    send_form(client, "/signin", {"token": token})
    proved, before = form_fields(client, "/account"), host.queue()
    fields = {"name": "bo", "email": "bo@example.org"}
    for path in ("/signup", "/signin", "/signout", withdraw, "/guesses/submit"):
        for csrf, site in (({}, "none"), ({"csrf": "x"}, "none"), (proved, "same-site")):
            reply = client.post(path, data=fields | csrf, headers={"sec-fetch-site": site})
            assert reply.status_code == 403, path
    assert client.post("/signout", data=unproved).status_code == 403
    assert client.post(withdraw, data=unproved).status_code == 401
    assert client.post("/guesses/submit", data=fields | unproved, files=ENTRY).status_code == 401
    assert (host.queue(), host.accounts.waiting().rows, signed_in_as(client)) == (before, [], "ada")
    # A form that was opened before signing in still takes a token.
    assert client.post(withdraw, data=unproved | {"token": token}).status_code == 303


def test_signing_in_leads_back_to_this_site_only(client, token):
    assert 'href="/signin?next=/guesses/submit"' in client.get("/guesses/submit").text
    fields = form_fields(client, "/signin") | {"token": token}
    elsewhere = ("//example.org", "https://example.org", "/\\example.org", "/../x", "")
    for asked in ("/guesses/submit", *elsewhere):
        reply = client.post("/signin", params={"next": asked}, data=fields)
        assert reply.headers["location"] == ("/account" if asked in elsewhere else asked)


def test_two_boards_on_one_host_keep_their_own_sign_ins(client, token, tmp_path):
    send_form(client, "/signin", {"token": token})
    with Server(tmp_path / "other", BOARDS) as other, hosted(other) as there:
        address = there.base_url.join("/signin")
        assert send_form(client, address, {"token": other.accounts.add("bo")}).status_code == 303
    assert signed_in_as(client) == "ada"
