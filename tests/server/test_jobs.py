"""Jobs in real child processes."""

import pickle
import shutil
import tempfile

import psutil
import pytest

from steelyard.core.board import Verdict
from steelyard.core.executor import LocalExecutor
from steelyard.server import State
from steelyard.server.queue import JobQueue
from tests.support.board import MARKER, settled, submit, wait_for
from tests.support.hosting import is_gone, last_job


def past_its_check(server, token, **order):
    """Submit one cell and pass its check by hand, which spares a child process."""
    id = submit(server, token, **order).submission.id
    jobs = JobQueue(server.database, server.config, server.boards)
    jobs.close(jobs.claim(check=True), Verdict(["north"]))
    return id


@pytest.fixture
def blocked(host, tmp_path):
    """A server whose one job is running, and waits for the file `go`."""
    server = host()
    token = server.accounts.add("ada")
    id = past_its_check(server, token, pid=str(tmp_path / "pid"), until=str(tmp_path / "go"))
    server.start()
    return server, token, id, wait_for(lambda: last_job(tmp_path / "pid"))


def test_withdrawing_stops_the_job_and_checks_do_not_wait_for_it(blocked):
    server, token, id, job = blocked
    settled(server, submit(server, token, files={"east.json": {}}).submission.id, State.REJECTED)
    assert not is_gone(job)
    server.withdraw(id, token=token)
    wait_for(lambda: is_gone(job))
    assert server.rows("guesses") == ()


def test_a_clean_shutdown_uses_no_attempt(blocked, tmp_path):
    server, _, id, job = blocked
    server.stop()
    assert is_gone(job)
    (tmp_path / "go").touch()
    server.start(LocalExecutor)
    assert settled(server, id).jobs[0].failures == 0


@pytest.mark.parametrize(
    ("order", "minutes", "error"),
    [
        ({"fail": "kill"}, 5, "killed, perhaps for memory"),
        ({"fail": "exit"}, 5, "crashed"),
        ({"fail": "exception"}, 5, "internal error"),
        ({"sleep": 600}, 0.005, "past the time limit of 0.005 minutes"),
    ],
)
def test_a_bad_end_fails_the_attempt_and_not_the_server(host, home, order, minutes, error):
    before = set(psutil.Process().children())
    server = host(jobs={"attempts": 1, "run_minutes": minutes})
    id = past_its_check(server, server.accounts.add("ada"), **order)
    server.start()
    assert settled(server, id, State.FAILED).jobs[0].error == error
    assert server.health().worker_alive
    assert set(psutil.Process().children()) <= before
    printed = (home / "logs" / "jobs.log").read_text()
    assert (MARKER in printed) == (error == "internal error")


def test_a_job_needs_nothing_of_the_servers_disk(host, home, tmp_path, monkeypatch):
    class Recording(LocalExecutor):
        def map(self, calls):
            sent.extend(map(pickle.dumps, calls))
            return super().map(calls)

    (home / "private").mkdir(parents=True)
    (home / "private" / "north.json").write_text('{"a": 0.25}')
    server, sent = host(data="private"), []
    server.start(Recording)
    settled(server, submit(server, server.accounts.add("ada")).submission.id)
    server.stop()
    shutil.rmtree(home)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    check, run = (pickle.loads(call).function for call in sent)
    assert (check.seed, check.private_files, check().cells) == (0, None, ["north"])
    assert run().whole.scores["north"].value == 0.75
    assert not home.exists()
