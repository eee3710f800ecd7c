"""A full disk costs a submitter nothing, and health tells of it."""

import os
import subprocess
from contextlib import suppress

import httpx
import psutil
import pytest

from steelyard.core.executor import ChildExecutor, LocalExecutor
from steelyard.server import Server, State, queue
from steelyard.server.records import Unavailable
from tests.support.board import BOARDS, archive, settled, submit, wait_for
from tests.support.hosting import serving

GUESS = {"north.json": {"guess": 0.5}}


@pytest.fixture(autouse=True)
def _quick_beat(monkeypatch):
    monkeypatch.setattr(queue, "BEAT_SECONDS", 0.05)


@pytest.fixture
def small_disk(home):
    """The home on a file system of 4 MB. Gives the file that `fill` writes."""
    home.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", home]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield home / "ballast"
    subprocess.run(["umount", "--lazy", home], check=True)


def fill(ballast):
    with suppress(OSError):
        ballast.write_bytes(bytes(2**23))


def used(server, token):
    return server.authenticate(token).quotas["guesses"].used


def test_a_full_home_refuses_uploads_and_holds_the_queue(small_disk, host):
    server = host(jobs={"attempts": 1})
    token = server.accounts.add("ada")
    waiting = submit(server, token).submission.id
    fill(small_disk)
    server.start(LocalExecutor)
    health = server.health()
    assert (health.ok, health.problem) == (False, "The disk of the server's home is full.")
    with pytest.raises(Unavailable, match="disk is full"):
        submit(server, token, 0.25)
    assert used(server, token) == 1

    small_disk.unlink()
    assert settled(server, waiting).jobs[0].failures == 0
    assert server.health().ok


def test_an_upload_that_fits_only_while_packed_waits_for_room(small_disk, host):
    server = host(jobs={"attempts": 1})
    small_disk.write_bytes(bytes(2 * 2**20))
    files = GUESS | {"zeros.bin": bytes(2 * 2**20)}
    id = submit(server, server.accounts.add("ada"), files=files).submission.id
    server.start(LocalExecutor)
    wait_for(lambda: "loses no attempt" in server.submission(id).reason)
    wait_for(lambda: not server.health().ok)
    small_disk.unlink()
    settled(server, id)


def test_a_result_is_kept_until_the_database_has_room(small_disk, host, tmp_path, caplog):
    server, pids, go = host(jobs={"attempts": 1}), tmp_path / "pids", tmp_path / "go"
    id = submit(server, server.accounts.add("ada"), pid=str(pids), until=str(go)).submission.id
    server.start(LocalExecutor)
    wait_for(pids.exists)
    fill(small_disk)
    go.touch()
    wait_for(lambda: "No room for the database" in caplog.text)
    small_disk.unlink()
    settled(server, id)
    assert len(pids.read_text().split()) == 1


def test_a_child_that_dies_on_a_full_disk_loses_no_attempt(small_disk, home, tmp_path):
    pids, go = tmp_path / "pids", tmp_path / "go"
    with Server(home, BOARDS, database=f"sqlite:///{tmp_path}/roomy.db") as server:
        token = server.accounts.add("ada")
        id = submit(server, token, pid=str(pids), until=str(go), fail="exit").submission.id
        server.start(iter([LocalExecutor(), ChildExecutor()]).__next__)  # the check, then the cell
        wait_for(pids.exists)
        fill(small_disk)
        go.touch()
        error = wait_for(lambda: server.submission(id).jobs[0].error)
        assert (error, server.submission(id).jobs[0].failures) == ("a disk is full", 0)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
def test_a_job_that_meets_another_full_disk_waits(host, tmp_path):
    server, elsewhere = host(jobs={"attempts": 1}), tmp_path / "elsewhere"
    elsewhere.symlink_to("/dev/full")
    id = submit(server, server.accounts.add("ada"), pid=str(elsewhere)).submission.id
    server.start(LocalExecutor)
    assert "waits for room" in wait_for(lambda: server.health().problem)
    elsewhere.unlink()
    found = settled(server, id)
    assert (found.jobs[0].failures, server.health().ok) == (0, True)


def test_the_words_alone_excuse_no_job(host, home):
    (home / "private").mkdir(parents=True)
    (home / "private" / "north.json").write_text('{"[Errno 28] No space left on device": 0.5}')
    server = host(jobs={"attempts": 1}, data="private")
    server.start(LocalExecutor)
    id = submit(server, server.accounts.add("ada"), fail="exception").submission.id
    settled(server, id, State.FAILED)
    assert server.health().ok


def test_a_limit_on_file_size_refuses_an_upload_and_shows_in_health(host, home):
    server = host()
    token, data = server.accounts.add("ada"), archive(GUESS | {"noise.bin": os.urandom(2**21)})
    with serving(home, "--no-jobs") as process, httpx.Client(base_url=process.url) as client:

        def send():
            parts = {
                "data": {"board": "guesses", "name": "Mine"},
                "files": {"files": ("a.zip", data)},
            }
            return client.post(
                "/api/submissions", headers={"authorization": f"Bearer {token}"}, **parts
            )

        limited, unlimited = psutil.Process(process.pid), psutil.RLIM_INFINITY
        limited.rlimit(psutil.RLIMIT_FSIZE, (2**20, unlimited))
        refusal, health = send(), client.get("/api/health")
        assert (refusal.status_code, health.status_code, used(server, token)) == (503, 503, 0)
        assert "no slot was used" in refusal.json()["error"]
        assert health.json()["problem"] == "The disk is too full for an upload."
        limited.rlimit(psutil.RLIMIT_FSIZE, (unlimited, unlimited))
        assert (send().status_code, client.get("/api/health").status_code) == (201, 200)
