"""A named model that runs wherever an executor makes its calls, a batch of requests at a time."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from steelyard.core.executor import Call, Executor, resident
from steelyard.core.files import StrPath, existing
from steelyard.models.generation.backend import Description
from steelyard.models.generation.continuations import Continuations
from steelyard.models.generation.local import LocalModel, Query
from steelyard.models.generation.requests import Failure, Outcome, Request, digest
from steelyard.models.loading import ModelSpec

_LEAST_CALLS, _BATCH_SIZES = 8, (8, 512)
"""Batches are large enough to share prompts, and small enough that losing one costs little."""


class SpreadModel(LocalModel):
    """Its replies are those of a `LocalModel` with the same options, and are stored with them."""

    def __init__(self, model: StrPath, executor: Executor, **options: Any) -> None:
        name = os.fspath(model)
        super().__init__(name, **options)
        self._executor, self._device = executor, str(options.get("device") or "auto")
        self._options = options | {"model": name, "revision": super().describe().commit}

    def describe(self) -> Description:
        return replace(super().describe(), device=self._workers_device)

    @cached_property
    def _workers_device(self) -> str:
        spec = ModelSpec(self.name, device=self._device)
        return next(self._executor.map([Call(partial(_device_of, spec), device=self._device)]))

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Outcome]]:
        for start, outcomes in self._spread("generate", requests):
            yield from ((start + index, outcome) for index, outcome in outcomes)

    def continuations(self, queries: Sequence[Query]) -> Iterator[Continuations | Failure]:
        early, due = {}, 0
        for start, outcomes in self._spread("continuations", queries):
            early[start] = outcomes
            while due in early:
                yield from early[due]
                due += len(early.pop(due))

    def _spread(self, method: str, items: Sequence[Any]) -> Iterator[tuple[int, list[Any]]]:
        least, most = _BATCH_SIZES
        size = min(max(len(items) // _LEAST_CALLS, least), most)
        work = partial(
            _answer, digest([self.identity(), repr(self._options)]), self._options, method
        )
        calls = (
            Call(
                partial(work, start, items[start : start + size]),
                existing(self._options["model"]),
                device=self._device,
            )
            for start in range(0, len(items), size)
        )
        return self._executor.map(calls)


def _device_of(spec: ModelSpec) -> str:
    return str(spec.placement()[0])


def _answer(
    key: str, options: dict[str, Any], method: str, start: int, items: Sequence[Any]
) -> tuple[int, list[Any]]:
    return start, list(getattr(resident(key, lambda: LocalModel(**options)), method)(items))
