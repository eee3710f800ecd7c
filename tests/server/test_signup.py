import pytest
from sqlalchemy import select

from steelyard.server import Application, QuotaExceeded, Server, signup
from steelyard.server.accounts import NotApproved
from steelyard.server.database import DbSignup, now
from steelyard.server.records import BadInput, Conflict, Forbidden, NotFound, Unauthorised
from tests.support.board import BOARDS, submit
from tests.support.postgresql import on_both


def ask(server, name, address="127.0.0.2", **fields):
    return server.sign_up(Application(name=name, **{"email": "a@example.org"} | fields), address)


def test_a_new_home_asks_for_approval_and_one_without_the_setting_is_closed(host, tmp_path):
    with Server(tmp_path / "new", BOARDS) as server:
        assert server.config.signup == "approval"
    with pytest.raises(Forbidden, match="closed"):
        ask(host(), "ada")


@on_both
def test_a_token_works_once_it_is_approved(host):
    server = host(site={"signup": "approval"})
    ada, bo = ask(server, " ada ", note="From\nthe lab"), ask(server, "bo")
    for credential in (ada, browser := server.accounts.sign_in(ada)):
        with pytest.raises(NotApproved, match="waiting"):
            submit(server, credential)
    listed = [(name, note) for name, _, _, note in server.accounts.waiting().rows]
    assert listed == [("ada", "From the lab"), ("bo", "")]
    with pytest.raises(NotFound):
        server.accounts.approve("bo", "nobody")
    server.accounts.approve("ada")
    assert submit(server, ada).submission.owner == server.authenticate(browser).name == "ada"

    with pytest.raises(Conflict, match="nobody was declined"):
        server.accounts.decline("bo", "ada")
    declined = server.accounts.sign_in(bo)
    server.accounts.decline("bo", "bo")
    assert server.accounts.waiting().rows == []
    server.accounts.add("bo")
    for credential in (bo, declined):
        with pytest.raises(Unauthorised):
            server.authenticate(credential)


@on_both
def test_the_limits_outlast_a_restart_and_a_decline_but_not_a_day(host, monkeypatch):
    site = {"signup": "approval", "signups_per_address": 1, "signups_per_day": 3}
    before = now()
    ask(first := host(site=site), "a")
    first.accounts.decline("a")
    server = host(site=site)
    for same in ("127.0.0.2", "::ffff:127.0.0.2"):
        with pytest.raises(QuotaExceeded, match="1 sign-up from one network address") as refusal:
            ask(server, "b", same)
    assert before <= refusal.value.next_slot - signup.WINDOW <= now()
    ask(server, "b", "2001:db8::1")
    with pytest.raises(QuotaExceeded, match="one network address"):
        ask(server, "c", "2001:db8::2:1")
    ask(server, "c", "2001:db8:0:1::1")
    with pytest.raises(QuotaExceeded, match="3 sign-ups in 24 hours"):
        ask(server, "d", "127.0.0.3")

    monkeypatch.setattr(signup, "now", lambda: now() + signup.WINDOW)
    ask(server, "d")
    with server.database.read() as session:
        (network,) = session.scalars(select(DbSignup.network))
    assert "127.0" not in network


def test_only_the_same_form_gets_the_token_again_and_not_for_long(host, monkeypatch):
    server, nonce = host(site={"signup": "open", "signups_per_address": 1}), "1" * 48
    token = ask(server, "ada", nonce=nonce)
    assert server.authenticate(token).name == "ada"
    assert ask(server, "ada", nonce=nonce) == token
    with pytest.raises(Conflict):
        ask(server, "ada")
    with monkeypatch.context() as later:
        later.setattr(signup, "now", lambda: now() + signup.REPEAT_WINDOW)
        with pytest.raises(Conflict):
            ask(server, "ada", nonce=nonce)
    server.accounts.revoke("ada")
    with pytest.raises(Conflict):
        ask(server, "ada", nonce=nonce)


def test_a_mistake_is_named_and_uses_no_sign_up(host):
    server = host(site={"signup": "open", "signups_per_address": 1})
    server.accounts.add("Ada L")
    mistakes = {
        "Give the account a name": {"name": " "},
        "cannot name an account": {"name": "<b>"},
        "already an account": {"name": "\N{FULLWIDTH LATIN SMALL LETTER A}da  l"},
        "Give an e-mail address": {"name": "bo", "email": "bo"},
        "control characters": {"name": "bo", "note": "\x1b[2J"},
        "the limit is 500": {"name": "bo", "note": "x" * 501},
    }
    for message, fields in mistakes.items():
        with pytest.raises((BadInput, Conflict), match=message):
            ask(server, **fields)
    assert server.authenticate(ask(server, "Zoë")).name == "Zoë"
