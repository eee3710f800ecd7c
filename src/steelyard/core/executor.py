"""Where calls are made: in this process, or wherever another executor takes them."""

import gc
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, Generic, Protocol, TypeVar

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath

WORKER_VARIABLE = "STEELYARD_WORKER"

T = TypeVar("T")


@dataclass(frozen=True)
class Call(Generic[T]):
    """A function, and what it needs if it is to run on another machine."""

    function: Callable[[], T]
    reads: Sequence[StrPath] = ()
    """There a `Path` in the function becomes its copy's, and a name leads to it by `as_path`."""
    writes: Sequence[StrPath] = ()
    device: str | None = None
    """Of its model, if it has one."""

    def __call__(self) -> T:
        return self.function()


class ExecutorLost(SteelyardError):
    """No call is at fault, and each can be made again."""


class Executor(Protocol):
    def map(self, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
        """What the calls return, in any order, each as soon as it is there."""


class LocalExecutor(AbstractContextManager["LocalExecutor"]):
    """Makes the calls in turn in this process, and lets go of their model on leaving."""

    def map(self, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
        return (call() for call in calls)

    def __exit__(self, *error: object) -> None:
        if not is_worker():
            _evict()


def connect(address: Any) -> AbstractContextManager[Executor]:
    """The executor of a Dask scheduler's address, or of a cluster object."""
    return executors_at(address)()


def executors_at(address: Any) -> Callable[[], AbstractContextManager[Executor]]:
    if find_spec("distributed") is None:
        raise SteelyardError("A cluster needs Dask. Install Steelyard with its `cluster` extra.")
    from steelyard.core.cluster.client import ClusterExecutor

    return partial(ClusterExecutor, address)


def using(executor: Executor | None) -> AbstractContextManager[Executor]:
    """The caller's executor, which stays open, or else a local one for this block."""
    return LocalExecutor() if executor is None else nullcontext(executor)


_resident: dict[Hashable, Any] = {}


def is_worker() -> bool:
    """Whether this process makes a cluster's calls, and so keeps its model for the next one."""
    return os.environ.get(WORKER_VARIABLE) == str(os.getppid())


def resident(key: Hashable, load: Callable[[], T]) -> T:
    """The one model that this process keeps. Another key drops it before the next is loaded."""
    if key not in _resident:
        _evict()
        _resident[key] = load()
    return _resident[key]


def _evict() -> None:
    if _resident:
        _resident.clear()
        gc.collect()  # a module's cycles would keep its weights
