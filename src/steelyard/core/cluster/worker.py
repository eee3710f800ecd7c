"""What runs inside a Dask worker's own process."""

import os
import threading
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from distributed import Worker, get_worker

from steelyard.core.cluster.parcels import Parcel
from steelyard.core.errors import SteelyardError
from steelyard.core.executor import WORKER_VARIABLE, ChildExecutor
from steelyard.core.hashing import code_hash

_COMPLETE = ".complete"
_WATCH_SECONDS = 0.25
_one_at_a_time = threading.Lock()


@dataclass(frozen=True)
class Lacking:
    worker: str
    names: list[str]


def perform(parcel: Parcel) -> bytes | Lacking:
    worker = get_worker()
    if parcel.code != code_hash():
        raise SteelyardError(
            f"The worker {worker.address} has another version of Steelyard. Install this one there."
        )
    hold = _hold(worker)
    absent = [n for n, own in parcel.reads.items() if not (hold / own.stamp / _COMPLETE).exists()]
    if absent:
        return Lacking(worker.address, absent)
    task, finished = worker.state.tasks[worker.get_current_task()], threading.Event()

    def stop_if_unwanted() -> None:
        while not finished.wait(_WATCH_SECONDS):
            if task.state == "cancelled":
                child.kill()

    with _one_at_a_time:
        child, watcher = _child(worker.state.nthreads), threading.Thread(target=stop_if_unwanted)
        watcher.start()
        try:
            return next(child.map([partial(parcel.open, hold)]))
        finally:
            finished.set()
            watcher.join()


def receive(stamp: str, name: str, offset: int, content: bytes, dask_worker: Worker) -> None:
    """Two clients may send the same cargo at once, so no write cuts a file short."""
    path = _hold(dask_worker) / stamp / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def complete(stamp: str, dask_worker: Worker) -> None:
    receive(stamp, _COMPLETE, 0, b"", dask_worker)


def _hold(worker: Worker) -> Path:
    """Dask deletes it when the worker ends."""
    folder = Path(worker.local_directory, "steelyard")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


@cache
def _child(n_threads: int) -> ChildExecutor:
    # Dask gives numerical libraries one thread, expecting a task on each of its own.
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    environment = {name: value for name, value in os.environ.items() if "MALLOC_TRIM" not in name}
    environment |= dict.fromkeys(names, str(n_threads)) | {WORKER_VARIABLE: str(os.getpid())}
    return ChildExecutor(keep=True, environment=environment)
