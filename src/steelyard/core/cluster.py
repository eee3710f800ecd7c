"""The executor for a Dask cluster, which needs no shared disk.

A `RemoteCall` is a pickled call with the names of the files that it reads. `ClusterExecutor` gives
each worker one at a time, and sends any files that the worker says it lacks. The worker makes the
call in a child process that keeps its model. Unlike one of Dask's threads, that process can be
stopped, and its crash or its use of memory cannot take the worker down.

Dask is an optional extra, so it is imported only where it is used.
"""

import io
import logging
import os
import pickle
import socket
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self, TypeVar

from steelyard.core.errors import SteelyardError, SteelyardWarning, first_line, warn
from steelyard.core.executor import (
    WORKER_VARIABLE,
    Call,
    ChildDied,
    ChildExecutor,
    Executor,
    ExecutorLost,
)
from steelyard.core.files import StrPath, as_path, is_folder, standing_in, write_atomically
from steelyard.core.hashing import code_hash, digest
from steelyard.core.progress import note

GPU = "GPU"
"""The Dask resource that a worker with a GPU declares."""

TIMEOUT_SECONDS = 10
CHUNK_BYTES = 32 * 2**20
_LOOK_FOR_WORKERS_SECONDS = 1.0
_WATCH_SECONDS = 0.25
_COMPLETE = ".complete"
_CACHED_FUNCTION = type(lru_cache(print))
_one_at_a_time = threading.Lock()

T = TypeVar("T")


def connect(address: Any) -> AbstractContextManager[Executor]:
    """Open an executor on a Dask scheduler's address, or on a cluster object."""
    return executors_at(address)()


def executors_at(address: Any) -> Callable[[], AbstractContextManager[Executor]]:
    """Check that Dask is installed, and give a function that connects to `address`."""
    if find_spec("distributed") is None:
        raise SteelyardError("A cluster needs Dask. Install Steelyard with its `cluster` extra.")
    return partial(ClusterExecutor, address)


def remote(executor: Executor | None, cluster: Any) -> AbstractContextManager[Executor | None]:
    """Use the caller's executor, or connect to `cluster` for this block. Gives None for neither."""
    if executor is not None or cluster is None:
        return nullcontext(executor)
    return connect(cluster)


@dataclass(frozen=True)
class InputFiles:
    """A file or a folder that a call reads."""

    source: Path
    files: Sequence[str]
    """The files' paths, relative to the source's parent."""
    stamp: str
    """A hash that changes whenever one of the files does."""

    @classmethod
    def of(cls, name: StrPath) -> Self:
        source = Path(os.path.abspath(as_path(name)))  # noqa: PTH100 (a link keeps its name)
        paths = sorted(_files_in(source)) if is_folder(source) else [source]
        try:
            marks = [(str(path), (s := path.stat()).st_size, s.st_ctime_ns) for path in paths]
        except OSError as error:
            raise SteelyardError(f"Cannot read {error.filename}: {error.strerror}.") from error
        files = [str(path.relative_to(source.parent)) for path in paths]
        return cls(source, files, digest([socket.gethostname(), str(source), marks]))

    def chunks(self) -> Iterator[tuple[str, int, bytes]]:
        """Yield each file's name, an offset and the bytes there, and then an empty marker file."""
        for name in self.files:
            path = self.source.parent / name
            try:
                with path.open("rb") as file:
                    for offset in range(0, max(1, path.stat().st_size), CHUNK_BYTES):
                        yield name, offset, file.read(CHUNK_BYTES)
            except OSError as error:
                raise SteelyardError(f"Cannot read {path}: {error.strerror}.") from error
        yield _COMPLETE, 0, b""


@dataclass(frozen=True)
class MissingFiles:
    """A worker's reply that it has no copy of these inputs yet."""

    worker: str
    names: list[str]


@dataclass(frozen=True)
class RemoteCall:
    """A call as bytes, which Dask can carry without importing what they hold."""

    function: bytes = field(repr=False)
    reads: Mapping[str, InputFiles]
    writes: Sequence[str]
    device: str | None
    code: str

    @classmethod
    def of(cls, function: Callable[[], Any]) -> Self:
        call = function if isinstance(function, Call) else Call(function)
        paths = {name: str(name) for name in call.reads if isinstance(name, Path)}
        try:
            pickled = _dumps(call.function, lambda v: paths.get(v) if isinstance(v, Path) else None)
        except (pickle.PicklingError, TypeError) as error:
            raise SteelyardError(f"This work cannot be sent to a cluster: {error}.") from error
        reads = {os.fspath(name): InputFiles.of(name) for name in call.reads}
        writes = [os.fspath(name) for name in call.writes]
        return cls(pickled, reads, writes, call.device, code_hash())

    def run(self, folder: Path) -> bytes:
        """Make the call on the inputs' copies in `folder`, and pickle the reply."""
        with (
            tempfile.TemporaryDirectory(dir=folder) as scratch,
            warnings.catch_warnings(record=True, action="always") as issued,
        ):
            outputs = {n: Path(scratch, f"{i}{Path(n).suffix}") for i, n in enumerate(self.writes)}
            inputs = {n: folder / read.stamp / read.source.name for n, read in self.reads.items()}
            restore_names = partial(_with_users_names, inputs | outputs)
            try:
                with standing_in(inputs | outputs):
                    value = _loads(self.function, as_path)()
                files = {name: path.read_bytes() for name, path in outputs.items()}
                messages = [str(w.message) for w in issued if w.category is SteelyardWarning]
                return _dumps((value, files, messages), restore_names)
            except SteelyardError as error:
                return _dumps(SteelyardError(str(error)), restore_names)
            except Exception:
                failure = RuntimeError(f"On {socket.gethostname()}: {traceback.format_exc()}")
                return pickle.dumps(failure)

    def finish(self, pickled: bytes) -> Any:
        """Raise, write, warn and return on this machine as the call did on the worker."""
        reply = _loads(pickled, str)
        if isinstance(reply, Exception):
            raise reply
        value, files, messages = reply
        for name in self.writes:
            write_atomically(name, files[name])
        for message in messages:
            warn(message)
        return value


class ClusterExecutor(AbstractContextManager["ClusterExecutor"]):
    """Makes calls on a Dask cluster. Leaving the block, from any thread, stops them.

    `address` is a scheduler's address, or a cluster object such as dask-jobqueue's.
    """

    def __init__(self, address: Any) -> None:
        from distributed import Client

        self._address = getattr(address, "scheduler_address", address)
        # Dask logs tracebacks for what is reported here in a sentence.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL)
        try:
            self._client = Client(address, timeout=TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise ExecutorLost(
                f"Cannot reach a Dask scheduler at {self._address}: {first_line(error)}"
            ) from error

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):
            self._client.close(timeout=2)

    def map(self, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
        """Hand each call to an idle worker, and yield the values as they arrive.

        Dask's `as_completed` would not wake when a worker joins, so this waits with a time limit.
        """
        waiting = map(RemoteCall.of, calls)
        running: dict[Any, tuple[RemoteCall, str | None]] = {}  # by future, with its worker
        changed = threading.Event()

        def submit(call: RemoteCall, worker: str | None) -> None:
            future = self._client.submit(
                _perform,
                call,
                pure=False,
                resources={GPU: 1} if self._workers(call)[1] else None,
                workers=worker and [worker],
                allow_other_workers=worker is not None,
            )
            future.add_done_callback(lambda _: changed.set())
            running[future] = call, worker

        try:
            upcoming = next(waiting, None)
            while upcoming or running:
                if upcoming:
                    with self._explained():
                        idle = self._idle(upcoming, [worker for _, worker in running.values()])
                        if is_placed := bool(idle or not running):
                            submit(upcoming, idle)
                    if is_placed:
                        upcoming = next(waiting, None)
                        continue
                changed.wait(_LOOK_FOR_WORKERS_SECONDS)
                changed.clear()
                for future in [future for future in running if future.done()]:
                    call, _ = running.pop(future)
                    with self._explained():
                        reply = future.result()
                        future.release()
                        if isinstance(reply, MissingFiles):
                            for name in reply.names:
                                self._send(call.reads[name], reply.worker)
                            submit(call, reply.worker)
                            continue
                    yield call.finish(reply)
        finally:
            for future in running:
                future.release()

    def _workers(self, call: RemoteCall) -> tuple[list[str], bool]:
        """List the workers that may take the call, and tell whether it asks for a GPU."""
        workers = self._client.scheduler_info(n_workers=-1).get("workers", {})
        with_gpus = [name for name, worker in workers.items() if worker["resources"].get(GPU)]
        device = call.device or "cpu"
        needs_gpu = device.startswith(("cuda", "balanced")) or (
            device == "auto" and bool(with_gpus)
        )
        return with_gpus if needs_gpu else list(workers), needs_gpu

    def _idle(self, call: RemoteCall, taken: Sequence[str | None]) -> str | None:
        """Find a worker with no call. Dask alone would give it one for each of its threads."""
        names, needs_gpu = self._workers(call)
        if not names and not taken:
            kind = f' with --resources "{GPU}=1"' * needs_gpu
            note(f"Waiting for a worker{kind} to join {self._address}")
        # Submitting is batched, so the scheduler may not know yet of the workers just `taken`.
        busy = self._client.processing()
        return next((name for name in names if name not in taken and not busy.get(name)), None)

    def _send(self, inputs: InputFiles, worker: str) -> None:
        try:
            for chunk in inputs.chunks():
                self._client.run(_receive, inputs.stamp, *chunk, workers=[worker])
        except OSError as error:
            if worker in self._client.nthreads():  # if it has died, the next worker will ask
                raise SteelyardError(
                    f"Cannot copy {inputs.source} to the worker {worker}: {first_line(error)}"
                ) from error

    @contextmanager
    def _explained(self) -> Iterator[None]:
        from distributed import KilledWorker

        try:
            yield
        except SteelyardError:
            raise
        except KilledWorker as error:
            raise ChildDied("its worker kept dying") from error
        except (Exception, CancelledError) as error:
            if self._client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise SteelyardError(
                    f"A worker could not start the work ({type(error).__name__}: "
                    f"{first_line(error)}). Each needs this version of steelyard[cluster]."
                ) from error
            raise ExecutorLost(
                f"Lost the Dask scheduler at {self._address}. What was finished is kept, and the "
                "same command carries on from there."
            ) from error


# The next four functions run in a Dask worker's own process.


def _perform(call: RemoteCall) -> bytes | MissingFiles:
    from distributed import get_worker

    worker = get_worker()
    if call.code != code_hash():
        raise SteelyardError(
            f"The worker {worker.address} has another version of Steelyard. Install this one there."
        )
    folder = _copies_folder(worker)
    absent = [n for n, read in call.reads.items() if not (folder / read.stamp / _COMPLETE).exists()]
    if absent:
        return MissingFiles(worker.address, absent)
    task, finished = worker.state.tasks[worker.get_current_task()], threading.Event()

    def stop_if_cancelled() -> None:
        while not finished.wait(_WATCH_SECONDS):
            if task.state == "cancelled":
                child.kill()

    with _one_at_a_time:
        child, watcher = _child(worker.state.nthreads), threading.Thread(target=stop_if_cancelled)
        watcher.start()
        try:
            return next(child.map([partial(call.run, folder)]))
        finally:
            finished.set()
            watcher.join()


def _receive(stamp: str, name: str, offset: int, content: bytes, dask_worker: Any) -> None:
    """Write one chunk. Two clients may send the same file at once, so nothing is truncated."""
    path = _copies_folder(dask_worker) / stamp / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def _copies_folder(worker: Any) -> Path:
    folder = Path(worker.local_directory, "steelyard")  # Dask deletes it when the worker ends
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


@cache
def _child(n_threads: int) -> ChildExecutor:
    # Dask gives numerical libraries one thread, expecting a task on each of the worker's threads.
    names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    environment = {name: value for name, value in os.environ.items() if "MALLOC_TRIM" not in name}
    environment |= dict.fromkeys(names, str(n_threads)) | {WORKER_VARIABLE: str(os.getpid())}
    return ChildExecutor(keep=True, environment=environment)


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from filter(Path.is_file, (Path(parent, name) for name in names))


def _with_users_names(copies: Mapping[str, Path], value: object) -> str | None:
    """Put the user's names back into a text that names their copies. Gives None for any other."""
    if not isinstance(value, str):
        return None
    text = value
    for name, path in copies.items():
        text = text.replace(str(path), name)
    return None if text == value else text


def _dumps(value: object, substitute: Callable[[object], str | None]) -> bytes:
    """Pickle a value. Any part for which `substitute` gives a text is sent as that text."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        persistent_id = staticmethod(substitute)

        def reducer_override(self, part: Any) -> Any:
            # pickle knows a cached function only by its name, which need not lead back to it.
            if isinstance(part, _CACHED_FUNCTION):
                module, name = sys.modules.get(part.__module__), getattr(part, "__qualname__", "")
                if getattr(module, name, None) is not part:
                    return _cached, (part.__wrapped__, part.cache_parameters()["maxsize"])
            return super().reducer_override(part)

    Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def _loads(pickled: bytes, restore: Callable[[str], object]) -> Any:
    """Unpickle what `_dumps` wrote, passing each substituted text through `restore`."""

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(restore)

    return Unpickler(io.BytesIO(pickled)).load()


def _cached(function: Callable[..., Any], size: int | None) -> Callable[..., Any]:
    return lru_cache(size)(function)
