"""`kill -9` of the real server and of its jobs."""

import random
import time
from contextlib import suppress

import psutil

from steelyard.core.executor import LocalExecutor
from steelyard.server import Client, Draft, State
from tests.support.board import archive, settled, wait_for
from tests.support.hosting import is_gone, last_job, serving
from tests.support.postgresql import on_both


def send(url, token, folder, **order):
    file = folder / "guess.zip"
    file.write_bytes(archive({"north.json": order, "south.json": order}))
    with Client(url, token) as client:
        return client.submit(Draft(board="guesses"), str(file)).submission.id


@on_both
def test_every_accepted_submission_finishes_exactly_once(host, home, tmp_path, database):
    server = host(quota=9, jobs={"workers": 2})
    token, ids = server.accounts.add("ada"), []
    chance = random.Random(8 if database else 9)
    for round_ in range(2):
        with serving(home) as process:
            ids.append(send(process.url, token, tmp_path, guess=round_, sleep=0.2))
            parent = psutil.Process(process.pid)
            time.sleep(chance.uniform(0, 1))
            if jobs := parent.children():
                with suppress(psutil.NoSuchProcess):
                    chance.choice(jobs).kill()
            time.sleep(chance.uniform(0, 1.5))
            orphans = parent.children()
            process.kill()
        wait_for(lambda orphans=orphans: all(map(is_gone, orphans)))

    server.start(LocalExecutor)
    for id in ids:
        assert [event.state for event in settled(server, id).history].count(State.FINISHED) == 1
    rows = server.rows("guesses")
    assert sorted(row.submission for row in rows) == sorted(ids)
    assert [len(row.cells) for row in rows] == [2, 2]


def test_a_job_survives_being_killed_and_the_loss_of_its_server(host, home, tmp_path):
    server = host(jobs={"attempts": 2})
    token, pids, go = server.accounts.add("ada"), tmp_path / "pids", tmp_path / "go"

    def next_job():
        return wait_for(lambda: (job := last_job(pids)) and not is_gone(job) and job)

    with serving(home) as process:
        id = send(process.url, token, tmp_path, guess=0, pid=str(pids), until=str(go))
        job = next_job()
        job.kill()
        wait_for(lambda: is_gone(job))
        job = next_job()
        process.kill()
    wait_for(lambda: is_gone(job))

    with serving(home) as process:
        job = next_job()
        process.terminate()
        process.join(60)
        assert process.exitcode == 0
    assert is_gone(job)
    assert not server.health().worker_alive
    log = (home / "logs" / "server.log").read_text()
    assert log.count(f"{id} north was left running") == 1

    go.touch()
    server.start(LocalExecutor)
    assert [job.failures for job in settled(server, id).jobs] == [1, 0]
