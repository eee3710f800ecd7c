import sqlite3
from contextlib import closing

import pytest

from steelyard.server import State, accounts
from steelyard.server.database import now
from steelyard.server.records import BadInput, Conflict, Forbidden, Unauthorised
from tests.support.board import submit
from tests.support.postgresql import on_both


@on_both
def test_only_the_owner_or_the_receipt_withdraws(host):
    server = host()
    ada, bo = server.accounts.add("ada"), server.accounts.add("bo")
    one, two, bos = submit(server, ada, 1), submit(server, ada, 2), submit(server, bo, 3)
    id = one.submission.id
    for proof in ({"token": bo}, {"receipt": id}, {"receipt": bos.receipt}):
        with pytest.raises(Forbidden):
            server.withdraw(id, **proof)
    with pytest.raises(Unauthorised):
        server.withdraw(id)
    assert server.submission(id).state == State.PREVALIDATION

    assert server.withdraw(id, token=ada).state == State.WITHDRAWN
    assert server.withdraw(two.submission.id, receipt=f"{two.receipt}\n").state == State.WITHDRAWN
    assert server.authenticate(ada).quotas["guesses"].used == 0
    assert submit(server, ada, 1).submission.id != id


@on_both
def test_tokens_are_issued_and_revoked(host):
    server = host()
    tokens = server.accounts.add("ada"), server.accounts.issue("ada")
    assert {server.authenticate(token).name for token in tokens} == {"ada"}
    with pytest.raises(Conflict):
        server.accounts.add("Ada")
    with pytest.raises(BadInput, match="public"):
        server.accounts.add("ada@example.org")
    assert server.accounts.revoke("ada") == 2
    for token in (*tokens, "", None):
        with pytest.raises(Unauthorised):
            submit(server, token)


def test_tokens_and_receipts_are_stored_only_as_hashes(host, home):
    server = host()
    token = server.accounts.add("ada")
    admitted, browser = submit(server, token), server.accounts.sign_in(token)
    with closing(sqlite3.connect(home / "steelyard.db")) as connection:
        stored = "".join(connection.iterdump())
    assert admitted.submission.id in stored
    assert token[-20:] not in stored
    assert browser.secret[-20:] not in stored
    assert admitted.receipt[-20:] not in stored


@on_both
def test_a_sign_in_ends_with_its_token_or_with_age(host, monkeypatch):
    server = host()
    keeper, token = server.accounts, server.accounts.add("ada")
    first, bos = keeper.sign_in(token), keeper.sign_in(keeper.add("bo"))
    keeper.issue("ada")
    assert host().authenticate(first).name == "ada"
    second = keeper.sign_in(keeper.issue("ada", replace=True))
    assert [keeper.entrant(one) for one in (token, first, second)] == [None, None, ("ada", False)]
    keeper.revoke("ada")
    with pytest.raises(Unauthorised, match="sign-in has ended"):
        submit(server, second)
    assert keeper.entrant(bos).name == "bo"
    monkeypatch.setattr(accounts, "now", lambda: now() + accounts.SIGN_IN_LASTS)
    assert keeper.entrant(bos) is None


@on_both
def test_a_token_keeps_only_its_newest_browsers(host, monkeypatch):
    monkeypatch.setattr(accounts, "BROWSERS_PER_TOKEN", 2)
    keeper = host().accounts
    ada, bo = keeper.add("ada"), keeper.add("bo")
    browsers = [keeper.sign_in(token) for token in (bo, ada, ada, ada)]
    assert [bool(keeper.entrant(one)) for one in browsers] == [True, False, True, True]
