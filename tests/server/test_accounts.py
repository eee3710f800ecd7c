import sqlite3
from contextlib import closing

import pytest

from steelyard.server import State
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
    admitted = submit(server, token)
    with closing(sqlite3.connect(home / "steelyard.db")) as connection:
        stored = "".join(connection.iterdump())
    assert admitted.submission.id in stored
    assert token[-20:] not in stored
    assert admitted.receipt[-20:] not in stored
