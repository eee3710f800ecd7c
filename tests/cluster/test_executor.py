"""The cluster's executor and its faults, on work that needs no model."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from steelyard import SteelyardError, SteelyardWarning, connect
from steelyard.core.cluster import executors_at
from steelyard.core.errors import warn
from steelyard.core.executor import Call, ExecutorLost
from steelyard.core.units import Output, Store, Unit, run_units
from steelyard.server import Server, State
from tests.support.board import BOARDS, settled, submit, wait_for
from tests.support.cluster import Cluster, loaded_by, shout, wait_at
from tests.support.hosting import is_gone


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as made:
        yield made.start([], ["--resources", "GPU=1"])


@pytest.fixture
def executor(cluster):
    with connect(cluster.address) as connected:
        yield connected


@pytest.fixture
def doomed(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("doomed")) as made:
        yield made.start([])


def marks(folder, number, count=1):
    """The (worker, job) processes that have begun this call, once there are so many."""
    wait_for(lambda: len(list(folder.glob(f"{number}-*.mark"))) >= count)
    return [tuple(map(int, path.stem.split("-")[1:])) for path in folder.glob(f"{number}-*.mark")]


def test_both_workers_work_and_each_loads_its_model_once(cluster, executor):
    found = set(executor.map([loaded_by] * 8))
    assert sorted(worker for worker, _ in found) == sorted(one.pid for one in cluster.workers)


@pytest.mark.parametrize("device", ["cuda", "auto"])
def test_a_job_for_a_card_goes_to_the_worker_that_has_one(cluster, executor, device):
    found = executor.map([Call(loaded_by, device=device)] * 3)
    assert {worker for worker, _ in found} == {cluster.workers[1].pid}


def test_files_travel_both_ways_and_again_when_they_change(
    cluster, executor, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("steelyard.core.cluster.CHUNK_BYTES", 4)
    (tmp_path / "rows" / "inner").mkdir(parents=True)
    for words in ("several chunks", "", "new"):
        (tmp_path / "rows" / "inner" / "words.txt").write_text(words)
        call = Call(partial(shout, "rows", "out.txt"), ["rows"], ["out.txt"])
        ((place, said),) = executor.map([call])
        assert (tmp_path / "out.txt").read_text() == words.upper()
        assert place.startswith(str(cluster.folder))
        assert said == "Read rows."


def test_errors_warnings_and_crashes_reach_the_caller(executor, monkeypatch):
    def refuse():
        raise SteelyardError("No such layer.")

    with pytest.raises(SteelyardError, match=r"^No such layer\.$"):
        list(executor.map([refuse]))
    with pytest.warns(SteelyardWarning, match="few pairs"):
        list(executor.map([partial(warn, "few pairs")]))
    with pytest.raises(SteelyardError, match="crashed"):
        list(executor.map([partial(os._exit, 3)]))
    with pytest.raises(SteelyardError, match="cannot be sent"):
        list(executor.map([partial(print, threading.Lock())]))
    assert list(executor.map([partial(abs, -2)])) == [2]
    monkeypatch.setattr("steelyard.core.cluster.code_hash", lambda: "another")
    with pytest.raises(SteelyardError, match="another version"):
        list(executor.map([int]))


def test_leaving_stops_a_call_that_is_running(cluster, tmp_path):
    with ThreadPoolExecutor() as threads:
        with connect(cluster.address) as executor:
            running = threads.submit(list, executor.map([partial(wait_at, tmp_path, 0)]))
            job = psutil.Process(marks(tmp_path, 0)[0][1])
        wait_for(lambda: is_gone(job))
        assert isinstance(running.exception(60), ExecutorLost)


def test_a_killed_worker_costs_only_time_and_a_killed_scheduler_only_what_was_running(
    doomed, tmp_path
):
    def work(number):
        return Output(wait_at(tmp_path, number))

    def run():
        with connect(doomed.address) as executor:
            return sorted(one.value for one in run_units(units, store, executor))

    units = [Unit(f"unit {n}", {"n": n}, partial(work, n)) for n in range(2)]
    store = Store(tmp_path / "store")
    with ThreadPoolExecutor() as threads:
        first = threads.submit(run)
        ((worker, job),) = marks(tmp_path, 0)
        late = doomed.add_worker()
        assert marks(tmp_path, 1)[0][0] == late.pid  # it gets the waiting unit as soon as it joins
        job = psutil.Process(job)
        next(one for one in doomed.workers if one.pid == worker).kill()
        wait_for(lambda: is_gone(job))
        (tmp_path / "go-1").touch()
        marks(tmp_path, 0, count=2)
        wait_for(lambda: list(store.folder.glob("*.json")))
        doomed.scheduler.kill()
        assert "the same command carries on" in str(first.exception(60))
    (tmp_path / "go-0").touch()
    doomed.start([])
    assert run() == [0, 1]
    assert (len(marks(tmp_path, 0)), len(marks(tmp_path, 1))) == (3, 1)


def test_the_server_hands_out_again_what_a_killed_scheduler_forgot(doomed, tmp_path):
    with Server(tmp_path / "home", BOARDS) as server:
        orders = {"pid": str(tmp_path / "pid"), "until": str(tmp_path / "go")}
        id = submit(server, server.accounts.add("ada"), **orders).submission.id
        server.start(executors_at(doomed.address))
        wait_for((tmp_path / "pid").exists)
        doomed.scheduler.kill()
        doomed.scheduler.wait()
        (tmp_path / "go").touch()
        doomed.start([])
        assert [job.failures for job in settled(server, id, State.FINISHED).jobs] == [0]
        assert len(server.rows("guesses")) == 1


def test_an_address_with_no_scheduler_is_a_mistake(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("steelyard.core.cluster.TIMEOUT_SECONDS", 0.2)
    unstarted = Cluster(tmp_path).address
    code, _, error = cli("causal", "sweep", "--task", "arithmetic", "--cluster", unstarted)
    assert code == 2
    assert "Cannot reach a Dask scheduler" in error
