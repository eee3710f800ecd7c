"""MIB's result files: written from a Result, and read back and aggregated."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ValidationError

from steelyard.causal.official import TASK_NAMES
from steelyard.causal.scoring import aggregate
from steelyard.causal.sites import Site
from steelyard.core.commands import command_line
from steelyard.core.errors import SteelyardError, quote, warn
from steelyard.core.files import (
    StrPath,
    as_path,
    decode,
    is_folder,
    make_folder,
    read_bytes,
    write_atomically,
)
from steelyard.core.result import Provenance, Result, Score

MAX_MB = 256
_METHODS = {"das": "DAS", "dbm": "DBM"} | {
    f"dbm-{x}": f"DBM+{x.upper()}" for x in ("pca", "svd", "sae")
}
_TASKS = {names.result: task for task, names in TASK_NAMES.items()}


class _Set(BaseModel):
    model_unit: dict[str, dict[str, Any]]


class _File(BaseModel):
    method_name: str
    model_name: str
    task_name: str
    dataset: dict[str, _Set]


class UpstreamCell(NamedTuple):
    method_name: str
    model_name: str
    task_name: str
    target_variables: str


def method_title(method: str) -> str:
    """As MIB spells it."""
    return _METHODS.get(method, method)


def write_upstream_results(result: Result, folder: StrPath) -> Path:
    """The Result of one task and variable as MIB's `...__results.json`, in `folder`."""
    details, source = result.details, result.provenance
    task = TASK_NAMES[source.task].result if source.task in TASK_NAMES else str(source.task)
    method, variable = method_title(details["method"]), details["variable"]

    def unit(run: dict[str, Any], name: str) -> tuple[str, dict[str, Any]]:
        first = Site.parse(run["sites"][0])
        metadata = {"layer": first.layer, "head": first.head, "position": first.position}
        units = ", ".join(f"AtomicModelUnit(id='{site}')" for site in run["sites"])
        return f"[[{units}]]", {
            "metadata": {key: value for key, value in metadata.items() if value is not None},
            variable: {"average_score": run["sets"][name]},
        }

    dataset = {
        f"{name}_{source.split or 'test'}": _Set(
            model_unit=dict(unit(run, name) for run in details["sites"])
        )
        for name in details["sets"]
    }
    model = details["model_class"]
    record = _File(method_name=method, model_name=model, task_name=task, dataset=dataset)
    make_folder(as_path(folder))
    name = re.sub(r"[^\w+.-]", "-", f"{task}_{model}_{method}_{variable}__results.json")
    write_atomically(as_path(folder) / name, record.model_dump_json(indent=2) + "\n")
    return as_path(folder) / name


def aggregate_upstream_results(*paths: StrPath, private: bool = False) -> Result:
    """`best` and `average` of MIB's result files, or of the folders that hold them.

    The files keep no per-pair scores, so there are no intervals. `private` takes the sets of the
    private test split in place of the others.
    """
    found: dict[UpstreamCell, dict[tuple[Site, ...], dict[str, float]]] = defaultdict(dict)
    for file in dict.fromkeys(file for path in paths for file in _files(as_path(path))):
        for cell, sites, name, score in site_scores(file):
            if ("private" in name) == private:
                sets = found[cell].setdefault(sites, {})
                if sets.setdefault(name, score) != score:
                    raise SteelyardError(
                        f"{file} scores {sites[0]} on {name} otherwise than an earlier file of the "
                        "same method, model, task and variable. Aggregate them apart."
                    )
    if not found:
        kind = "private sets" if private else "public sets; --private takes the others"
        raise SteelyardError(f"These files hold no scores on {kind}.")

    scores: dict[str, Score] = {}
    cells, warnings = [], []
    for cell, runs in sorted(found.items()):
        task = _TASKS.get(cell.task_name, cell.task_name)
        name = f"{task}/{cell.target_variables}"
        if (
            len({(other.method_name, other.model_name) for other in found if other[2:] == cell[2:]})
            > 1
        ):
            name = f"{cell.method_name}/{cell.model_name}/{name}"
        if len({frozenset(sets) for sets in runs.values()}) > 1:
            warnings.append(warn(f"In {name}, some sites lack a set and are a mean of the others."))
        means = np.array([np.mean(list(sets.values())) for sets in runs.values()])
        layers = [sites[0].layer if sites[0].head is None else None for sites in runs]
        metric = "mse" if task == "ioi" else "iia"
        best, average = map(float, aggregate(means, layers, metric))
        scores |= {f"{name}/best": Score(value=best), f"{name}/average": Score(value=average)}
        figures = {"average_accuracy": average, "highest_accuracy": best}
        cells.append(figures | cell._asdict() | {"metric": metric, "layers": len(set(layers))})
    words = ["causal", "aggregate", *map(str, paths)]
    return Result(
        benchmark="causal",
        scores=scores,
        details={"aggregated": cells, "warnings": warnings},
        provenance=Provenance(
            protocol="upstream",
            settings={"private": private},
            command=command_line(words, {"private": private}),
        ),
    )


def write_upstream_aggregate(result: Result, path: StrPath) -> None:
    """As MIB's `aggregated_results.json`."""
    fields = ("average_accuracy", "highest_accuracy", *UpstreamCell._fields)
    record = {
        str(tuple(cell[field] for field in UpstreamCell._fields)): {
            field: cell[field] for field in fields
        }
        for cell in result.details["aggregated"]
    }
    write_atomically(path, json.dumps(record, indent=2) + "\n")


def _files(path: Path) -> list[Path]:
    files = sorted(path.rglob("*__results.json")) if is_folder(path) else [path]
    if not files:
        raise SteelyardError(f"{path} holds no file that is named ...__results.json.")
    return files


def site_scores(file: Path) -> Iterator[tuple[UpstreamCell, tuple[Site, ...], str, float]]:
    """Each score in a result file, after its cell, its sites and its set."""
    text, _ = decode(read_bytes(file, limit_mb=MAX_MB), file)
    try:
        record = _File.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"])) or "the text"
        raise SteelyardError(
            f"{file} is not a MIB result file ({field}: {problem['msg']})."
        ) from error
    for name, own in record.dataset.items():
        for key, entry in own.model_unit.items():
            try:
                sites = tuple(
                    sorted(map(Site.parse, re.findall(r"id='([^']*)'", key) or [key]), key=str)
                )
            except SteelyardError as error:
                raise SteelyardError(f"{file}, {name}: {error}") from None
            for variable in entry.keys() - {"metadata"}:
                value = entry[variable]
                score = value.get("average_score") if isinstance(value, dict) else None
                if type(score) not in (int, float) or not math.isfinite(score):  # type: ignore[arg-type]
                    raise SteelyardError(
                        f"{file}, {name}, {sites[0]}: {quote(variable)} lacks a finite score."
                    )
                cell = UpstreamCell(
                    record.method_name, record.model_name, record.task_name, variable
                )
                yield cell, sites, name, float(score)  # type: ignore[arg-type]
