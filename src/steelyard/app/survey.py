"""Runs of several benchmarks, gathered in one Result."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from steelyard.core.errors import SteelyardError
from steelyard.core.executor import LocalExecutor
from steelyard.core.files import make_folder
from steelyard.core.result import Provenance, Result
from steelyard.core.units import Output, Store, Unit, run_units
from steelyard.models.generation.backend import digest

_RESULT = "result.json"


@dataclass(frozen=True)
class Step:
    benchmark: str
    label: str
    """The method or the model."""
    key: Mapping[str, Any]
    """As JSON, all that its Result depends on."""
    run: Callable[[Path], Result]
    """Is given a folder of its own."""
    needed: bool = True
    """False where a refusal says something of the model, such as that it cannot do the task."""
    kept: bool = True
    """False where running again can add to a Result, and costs little."""


class Part(BaseModel, frozen=True):
    """A step's Result, or the reason that there is none."""

    benchmark: str
    label: str = ""
    result: Result | None = None
    file: str | None = None
    reason: str | None = None
    failed: bool = False


def run_steps(steps: Sequence[Step], folder: Path, *, progress: bool) -> list[Part]:
    """Those that `folder` holds are not run again, and one that fails stops no other."""
    homes = [folder / step.benchmark / folder_name(step.label, step.key) for step in steps]
    units = [
        Unit(f"{s.benchmark}: {s.label}", {"step": home.name}, partial(_output, s, home))
        for s, home in zip(steps, homes, strict=True)
    ]
    store, parts = Store(folder / ".steelyard"), {}
    store.forget(unit for unit, step in zip(units, steps, strict=True) if not step.kept)
    # Not closed here: the caller knows when its model is no longer wanted.
    executor = LocalExecutor()
    for outcome in run_units(units, store, executor, progress=progress):
        step, home = steps[outcome.index], homes[outcome.index]
        if outcome.failure is None:
            result = Result(**outcome.value)
            make_folder(home)
            result.save(home / _RESULT)
            found: dict[str, Any] = {"result": result, "file": str(home / _RESULT)}
        else:
            options = f" Any option named here is one of `steelyard {step.benchmark}`."
            reason = outcome.failure + options * (" --" in outcome.failure)
            found = {"reason": reason, "failed": step.needed}
        parts[outcome.index] = Part(benchmark=step.benchmark, label=step.label, **found)
    return [parts[index] for index in sorted(parts)]


def folder_name(name: str, key: object) -> str:
    readable = re.sub(r"[^\w.-]+", "-", Path(name).name)[:60].strip("-.")
    return f"{readable}-{digest([name, key])[:8]}"


def gather(name: str, parts: Sequence[Part], provenance: Provenance, **details: Any) -> Result:
    """Scores are named `<benchmark>/<name>`, with the label between where there are several."""
    benchmarks = [part.benchmark for part in parts]
    scores = {
        "/".join([part.benchmark, *[part.label] * (benchmarks.count(part.benchmark) > 1), key]): own
        for part in parts
        if part.result
        for key, own in part.result.scores.items()
    }
    details["parts"] = [part.model_dump() for part in parts]
    return Result(benchmark=name, scores=scores, details=details, provenance=provenance)


def parts_of(result: Result) -> list[Part]:
    return [Part(**record) for record in result.details["parts"]]


def check_finished(result: Result) -> None:
    """Raise if a benchmark that applies could not be run, or if none was."""
    parts = parts_of(result)
    failed = [part for part in parts if part.failed or not result.scores]
    if failed:
        reasons = "".join(f"\n  {part.benchmark}: {part.reason}" for part in failed)
        raise SteelyardError(f"These did not run. The same command tries them again.{reasons}")


def _output(step: Step, folder: Path) -> Output:
    return Output(step.run(folder).model_dump())
