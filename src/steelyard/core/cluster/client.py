"""Handing calls to a Dask scheduler."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from distributed import Client, Future, KilledWorker

from steelyard.core.cluster import worker
from steelyard.core.cluster.parcels import Cargo, Parcel
from steelyard.core.errors import SteelyardError, first_line
from steelyard.core.executor import Call, ChildDied, ExecutorLost
from steelyard.core.progress import note

GPU = "GPU"
"""The Dask resource that a worker with a card declares."""

TIMEOUT_SECONDS = 10
_CHUNK_BYTES = 32 * 2**20
_POLL_SECONDS, _LOOK_SECONDS = 0.02, 1.0

T = TypeVar("T")


@dataclass(frozen=True)
class _Order:
    parcel: Parcel
    device: str | None


class ClusterExecutor(AbstractContextManager["ClusterExecutor"]):
    """Leaving the block, from any thread, stops its calls.

    Args:
        address: a scheduler's, or a cluster object such as dask-jobqueue's.
    """

    def __init__(self, address: Any) -> None:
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
        orders = (
            _Order(Parcel.of(call), call.device)
            for call in (own if isinstance(own, Call) else Call(own) for own in calls)
        )
        running: dict[Future[Any], _Order] = {}
        try:
            for order in orders:
                while True:
                    with self._connected():
                        idle = self._idle(order, is_first=not running)
                    if idle or not running:
                        break
                    yield from self._collect(running)
                with self._connected():
                    running[self._submit(order, idle)] = order
            while running:
                yield from self._collect(running)
        finally:
            for future in running:
                future.release()

    def _workers(self, order: _Order) -> tuple[list[str], bool]:
        """Those that may take the order, and whether it asks for a card."""
        workers = self._client.scheduler_info(n_workers=-1).get("workers", {})
        with_cards = [name for name, own in workers.items() if own["resources"].get(GPU)]
        device = order.device or "cpu"
        needs_card = device.startswith("cuda") or (device == "auto" and bool(with_cards))
        return with_cards if needs_card else list(workers), needs_card

    def _idle(self, order: _Order, *, is_first: bool) -> str | None:
        """Dask would give a worker a call for each of its threads, and a worker makes only one."""
        names, needs_card = self._workers(order)
        if not names and is_first:
            kind = f' with --resources "{GPU}=1"' * needs_card
            note(f"Waiting for a worker{kind} to join {self._address}")
        busy = self._client.processing()
        return next((name for name in names if not busy.get(name)), None)

    def _submit(self, order: _Order, preferred: str | None) -> Future[Any]:
        future = self._client.submit(
            worker.perform,
            order.parcel,
            pure=False,
            resources={GPU: 1} if self._workers(order)[1] else None,
            workers=preferred and [preferred],
            allow_other_workers=preferred is not None,
        )
        # Submitting is batched. The next look for an idle worker must see this one as taken.
        deadline = time.monotonic() + _LOOK_SECONDS
        while preferred and not future.done() and time.monotonic() < deadline:
            if any(future.key in keys for keys in self._client.processing().values()):
                break
            time.sleep(_POLL_SECONDS)
        return future

    def _collect(self, running: dict[Future[Any], _Order]) -> Iterator[Any]:
        """Returns now and then with nothing, so that workers that have joined get work."""
        deadline = time.monotonic() + _LOOK_SECONDS
        while not any(map(Future.done, running)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        for future in list(filter(Future.done, running)):
            order = running.pop(future)
            with self._connected():
                reply = future.result()
                future.release()
                if isinstance(reply, worker.Lacking):
                    for name in reply.names:
                        self._send(order.parcel.reads[name], reply.worker)
                    running[self._submit(order, reply.worker)] = order
                    continue
            yield order.parcel.deliver(reply)

    def _send(self, cargo: Cargo, address: str) -> None:
        try:
            for name in cargo.files:
                for offset, chunk in _chunks(cargo, name):
                    self._client.run(
                        worker.receive, cargo.stamp, name, offset, chunk, workers=[address]
                    )
            self._client.run(worker.complete, cargo.stamp, workers=[address])
        except OSError as error:
            if address in self._client.nthreads():  # if it has died, the next worker will ask
                raise SteelyardError(
                    f"Cannot copy {cargo.source} to the worker {address}: {first_line(error)}"
                ) from error

    @contextmanager
    def _connected(self) -> Iterator[None]:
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


def _chunks(cargo: Cargo, name: str) -> Iterator[tuple[int, bytes]]:
    path = cargo.source.parent / name
    try:
        with path.open("rb") as file:
            for offset in range(0, max(1, path.stat().st_size), _CHUNK_BYTES):
                yield offset, file.read(_CHUNK_BYTES)
    except OSError as error:
        raise SteelyardError(f"Cannot read {path}: {error.strerror}.") from error
