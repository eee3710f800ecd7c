"""How fast a board of 1,000 rows is served to 20 clients, when idle and while a job runs.

    python benchmarks/server_speed.py [--folder KEPT]

The rows are simulated: 12 columns on four tasks of 1,000 items, close enough for many ties. The
server is the one of `steelyard serve`, in a process of its own on SQLite. Each client asks again as
soon as it has read and unpacked a reply. The job scores a circuit on GPT-2. Before that, one client
tries new filters, which is all that `--seconds 0` times.
"""

import argparse
import gzip
import io
import itertools
import multiprocessing
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import psutil

from steelyard import server as hosting
from steelyard.circuits.board import BOARD
from steelyard.core.board import Column, Measure, Row
from steelyard.core.intervals import Estimate, item_keys
from steelyard.core.result import Provenance, Result, Score
from steelyard.web import create_app

ROWS, ITEMS, CLIENTS = 1000, 1000, 20
KEYS = {task: item_keys((task, item) for item in range(ITEMS)) for task in "abcd"}
COLUMNS = [
    Column(metric="cpr", key=f"{t}{m}", label=f"Task {t} - {m}", task=t, model=m)
    for t, m in itertools.product("abcd", "xyz")
]
CONFIG = """format = 1
[boards.simulated]
min_models = 1
min_tasks = 1
[boards.circuits]
cells = ["ioi/gpt2"]
limit = 1000
quota = 1000
min_models = 1
min_tasks = 1
"""
ADDRESSES: dict[str, Callable[[int], str]] = {
    "the board's page": lambda n: "/simulated",
    "all 1,000 rows on one page": lambda n: "/simulated?page=all",
    "24 orders in turn": lambda n: f"/simulated?sort={COLUMNS[n % 12].key}&page={1 + n // 12 % 2}",
    "a new search every time": lambda n: f"/simulated?q={'+' * (n // ROWS % 190)}{n % ROWS:03}",
    "CSV": lambda n: "/simulated.csv",
}


FILTERS = [  # each is asked once, by one client, so that nothing of it is in a cache
    *("model=x", "model=x&model=y", "task=a", "task=a&task=b&task=c", "task=a&model=x"),
    *("model=y&sort=score", "model=z&page=all", "sort=name", "origin=imported", "q=12"),
]


def measures(result: Result) -> list[Measure]:
    """Simulate the per-item scores of a row, from its seed."""
    noise = np.random.default_rng(result.provenance.seed).normal(0, 0.1 * ITEMS**0.5, (12, ITEMS))
    found = []
    for column, score, errors in zip(COLUMNS, result.scores.values(), noise, strict=True):
        by_item = score.value + errors - errors.mean()
        estimate = Estimate.of_mean(by_item, KEYS[column.task], is_rate=False)
        found.append(Measure(column=column, score=score, items="same", estimates=[estimate]))
    return found


def open_server(folder: Path) -> hosting.Server:
    simulated = replace(
        BOARD,
        name="simulated",
        metrics=BOARD.metrics[:1],
        columns=lambda offer: COLUMNS,
        conditions=lambda result: "simulated",
        measures=measures,
    )
    return hosting.Server(folder / "home", {"simulated": simulated, "circuits": BOARD})


def prepare(folder: Path) -> None:
    """Fill a server with simulated rows, and find a circuit for its job to score."""

    def row(seed: int) -> Row:
        values = np.random.default_rng(seed).normal(1, 0.3, 12).tolist()
        scores = {
            column.key: Score(value=value, low=value - 0.2, high=value + 0.2)
            for column, value in zip(COLUMNS, values, strict=True)
        }
        result = Result(benchmark="simulated", scores=scores, provenance=Provenance(seed=seed))
        return Row(f"method {seed:03}", [result])

    with open_server(folder) as server:
        server.home.config.write_text(CONFIG)
        server.accounts.add("timer")
        for start in range(0, ROWS, 100):
            server.admin.import_rows("simulated", list(map(row, range(start, start + 100))))
    find = "circuits discover --task ioi --model gpt2 --method random --data starter --limit 4"
    command = [sys.executable, "-m", "steelyard", *find.split(), "--out", folder / "circuit.json"]
    subprocess.run(command, check=True, capture_output=True)


def serve(folder: Path, port: int) -> None:
    with open_server(folder) as server:
        hosting.serve(server, create_app(server), port=port)


def get(connection: HTTPConnection, address: str) -> float:
    """Time one request, in milliseconds."""
    start = time.perf_counter()
    connection.request("GET", address, headers={"accept-encoding": "gzip"})
    reply = connection.getresponse()
    assert reply.status == 200
    assert b"method " in gzip.decompress(reply.read())
    return 1000 * (time.perf_counter() - start)


def measure(port: int, state: str, seconds: float, turns: "itertools.count[int]") -> None:
    """Print the times of each kind of address, with all the clients asking at once."""

    def client(address: Callable[[int], str]) -> list[float]:
        times, end = [], time.monotonic() + seconds
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            while time.monotonic() < end:
                times.append(get(connection, address(next(turns))))
        return times

    for name, address in ADDRESSES.items():
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            first, *_ = [get(connection, address(next(turns))) for _ in range(24)]
        with ThreadPoolExecutor(CLIENTS) as pool:
            times = np.concatenate(list(pool.map(client, [address] * CLIENTS)))
        median, slow = np.percentile(times, [50, 95])
        print(
            f"{state:5} {name:27} first {first:5.0f} ms, median {median:4.0f} ms, "
            f"95th percentile {slow:4.0f} ms, {len(times) / seconds:4.0f} a second",
            flush=True,
        )


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def run(folder: Path, seconds: float) -> None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = multiprocessing.get_context("spawn").Process(target=serve, args=(folder, port))
    process.start()
    web, turns = psutil.Process(process.pid), itertools.count()

    def job_seconds() -> float:
        return sum(child.cpu_times().user for child in web.children(recursive=True))

    try:
        wait_until(lambda: any(c.status == "LISTEN" for c in web.net_connections()))
        time.sleep(1)
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            for query in ("", *FILTERS):
                name = f"a new filter, {query}" if query else "the first view"
                before, wall = sum(web.cpu_times()[:2]), get(connection, f"/simulated?{query}")
                busy = 1000 * (sum(web.cpu_times()[:2]) - before)
                print(f"{name:36} {wall:5.0f} ms, and {busy:5.0f} ms of CPU time", flush=True)
        if not seconds:
            return
        measure(port, "idle", seconds, turns)
        with open_server(folder) as server:
            token, draft = server.accounts.issue("timer"), hosting.Draft(board="circuits", name="a")
            circuit = io.BytesIO((folder / "circuit.json").read_bytes())
            upload = hosting.Upload("mine/ioi_gpt2/circuit.json", circuit)
            id = server.submit(token, draft, [upload]).submission.id
            wait_until(lambda: server.submission(id).state == "RUNNING" and job_seconds() > 10)
            before, start = job_seconds(), time.monotonic()
            measure(port, "a job", seconds, turns)
            cores = (job_seconds() - before) / (time.monotonic() - start)
            assert server.submission(id).state == "RUNNING", "the job ended too soon"
            server.withdraw(id, token=token)
        memory = web.memory_info().rss / 2**20
        print(f"The job used {cores:.2f} cores. The web process holds {memory:.0f} MB.")
    finally:
        process.terminate()
        process.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="keeps the filled server for the next run")
    parser.add_argument("--seconds", type=float, default=3, help="for each address; 0 for none")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        kept = arguments.folder or Path(scratch)
        if not (kept / "circuit.json").exists():
            prepare(kept)
        run(kept, arguments.seconds)
