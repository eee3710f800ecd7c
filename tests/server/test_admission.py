import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from steelyard.core.board import Verdict
from steelyard.core.executor import LocalExecutor
from steelyard.server import Draft, QuotaExceeded
from steelyard.server.database import DbSubmission
from steelyard.server.queue import JobQueue
from steelyard.server.records import BadInput, Forbidden, TooLarge
from tests.support.board import settled, submit
from tests.support.postgresql import on_both

COMMIT, LATER = "a" * 40, "b" * 40


def at_once(n, send):
    barrier = threading.Barrier(n)

    def one(index):
        barrier.wait()
        try:
            return send(index)
        except QuotaExceeded as refusal:
            return refusal

    with ThreadPoolExecutor(n) as pool:
        return list(pool.map(one, range(n)))


@on_both
def test_of_20_simultaneous_submissions_exactly_the_quota_is_admitted(host, home):
    servers = host(), host()
    token = servers[0].accounts.add("ada")
    replies = at_once(20, lambda n: submit(servers[n % 2], token, n))
    assert sum(isinstance(reply, QuotaExceeded) for reply in replies) == 18
    assert len(servers[0].queue().open) == len(list((home / "uploads").iterdir())) == 2
    assert list((home / "scratch").iterdir()) == []


@on_both
def test_the_same_content_is_one_submission_with_one_receipt(host):
    server = host(quota=1)
    token = server.accounts.add("ada")
    replies = at_once(8, lambda n: submit(server, token, name=f"Try {n}"))
    assert len({reply.submission.id for reply in replies}) == 1
    assert sum(reply.receipt is not None for reply in replies) == 1


@on_both
def test_the_quota_rolls_over_168_hours_for_each_account_and_board(host):
    server = host()
    ada, bo = server.accounts.add("ada"), server.accounts.add("bo")
    first = submit(server, ada, 1).submission
    submit(server, ada, 2)
    submit(server, bo, 3)
    submit(server, ada, 3, board="guessers")

    def age_first(by):
        with server.database.write() as session:
            session.get(DbSubmission, first.id).submitted = first.submitted - by

    age_first(timedelta(hours=167))
    with pytest.raises(QuotaExceeded, match="next slot opens") as refusal:
        submit(server, ada, 4)
    assert refusal.value.next_slot == first.submitted + timedelta(hours=1)
    assert server.authenticate(ada).quotas["guesses"].next_slot == refusal.value.next_slot
    assert 0 < refusal.value.retry_after <= 3600
    age_first(timedelta(hours=168))
    assert submit(server, ada, 4).receipt


def test_a_refusal_says_when_a_check_or_a_withdrawal_may_free_a_slot(host):
    server = host(quota=1)
    token, jobs = (
        server.accounts.add("ada"),
        JobQueue(server.database, server.config, server.boards),
    )
    id = submit(server, token).submission.id

    def wait_after(words):
        with pytest.raises(QuotaExceeded, match=words) as refusal:
            submit(server, token, 0.1)
        return refusal.value.retry_after

    assert wait_after("held by 1 unchecked submission.* try again after the check") == 60
    jobs.close(jobs.claim(check=True), Verdict(["north"]))
    assert wait_after("Withdrawing an open submission") > 167 * 3600
    server.start(LocalExecutor)
    settled(server, id)
    assert wait_after(r"7 days\. Your next slot opens") > 167 * 3600


def test_a_quota_of_0_closes_the_board(host):
    server = host(quota=0)
    with pytest.raises(Forbidden, match="no submissions"):
        submit(server, server.accounts.add("ada"))


def test_a_copy_from_another_account_is_flagged_and_the_original_is_not(host):
    server = host()
    first, copy = (submit(server, server.accounts.add(name)).submission for name in ("ada", "bo"))
    assert (first.duplicate_of, copy.duplicate_of) == (None, first.id)
    server.start(LocalExecutor)
    assert first.id in settled(server, copy.id).flag
    assert settled(server, first.id).flag is None


def test_under_another_offer_the_same_content_is_new(host):
    server = host()
    token = server.accounts.add("ada")
    assert submit(server, token).submission.id != submit(host(limit=5), token).submission.id


@on_both
def test_a_name_is_kept_as_text(host):
    server = host()
    token = server.accounts.add("ada")
    name = "=1+1 <b>'; DROP TABLE jobs; -- 模型"
    assert submit(server, token, name=f" {name}\n").submission.name == name
    for bad in ("", " \u200b", "x" * 121, "a\0b", "\x1b[2J", "\ud800"):
        with pytest.raises(BadInput, match="name"):
            submit(server, token, name=bad)


def test_a_model_is_held_to_its_commit(host, hub):
    server = host()
    token = server.accounts.add("ada")
    sizes = {"parameters": {"F32": 8 * 10**9}, "total": 8 * 10**9}
    hub("lab/model", COMMIT, safetensors=sizes, cardData={"license": "mit"})
    hub("lab/model", COMMIT, "v1")

    def send(address="lab/model", revision=""):
        draft = Draft(board="guessers", address=address, revision=revision)
        return server.submit(token, draft).submission

    first = send()
    assert send(revision="v1").id == send("https://huggingface.co/lab/model/").id == first.id
    hub("lab/model", LATER)
    second = send()
    server.start(LocalExecutor)
    settled(server, second.id)
    old, new = server.rows("guessers")
    assert (old.name, old.commit, old.parameters, old.licence) == ("lab/model", COMMIT, 8e9, "mit")
    assert (new.model, new.commit, new.origin) == ("lab/model", LATER, "run here")


def test_a_repositorys_folder_is_named_in_any_of_the_usual_ways(host, hub):
    server = host(limits={"unpacked_mb": 1})
    token = server.accounts.add("ada")
    hub("lab/methods", COMMIT, files=["my run/a.json", "other/b.json"], size=2**20)

    def send(address):
        return server.submit(token, Draft(board="guesses", name="x", address=address)).submission

    first = send("https://huggingface.co/lab/methods/tree/main/my%20run")
    assert (first.form, first.address, first.commit) == ("repository", "lab/methods/my run", COMMIT)
    assert send("lab/methods/my run/").id == first.id
    with pytest.raises(BadInput, match="no files in 'absent'"):
        send("lab/methods/absent")
    with pytest.raises(TooLarge):
        send("lab/methods")


def test_nothing_but_a_public_repository_on_the_hub_is_taken(host, hub, server):
    site = host()
    token = site.accounts.add("ada")
    hub("lab/secret", COMMIT, private=True)

    def refused(address, message, revision=""):
        with pytest.raises(BadInput, match=message):
            site.submit(token, Draft(board="guessers", address=address, revision=revision))

    elsewhere = server.url.replace("127.0.0.1", "localhost") + "/lab/model"
    for address in (elsewhere, "../model", "./model", "model", "lab/model/../x", "lab/\0"):
        refused(address, "not an address on the hub")
    refused("lab/model", "not a revision", revision="..")
    refused("", "either files or an address")
    assert server.requests == []
    refused("lab/absent", "no public model")
    refused("lab/secret", "no public model")
    assert site.queue().open == []
