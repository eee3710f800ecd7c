"""How MIB's files name tasks and models, and which cells its leaderboard has."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ValidationError

from steelyard.causal.cells import TASK_NAMES
from steelyard.causal.scoring import aggregate, best_index
from steelyard.causal.sites import Site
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
from steelyard.core.intervals import Floats
from steelyard.core.options import command_line
from steelyard.core.result import Provenance, Result, Score

MAX_MB = 256
_METHODS = {"das": "DAS", "dbm": "DBM"} | {
    f"dbm-{x}": f"DBM+{x.upper()}" for x in ("pca", "svd", "sae")
}
_TASKS = {names.result: task for task, names in TASK_NAMES.items()}
_VALIDATION = re.compile(r"_(validation|val|dev)$")
_NO_TEST = re.compile(r"_(train|validation|val|dev)$")

Runs = dict[tuple[Site, ...], dict[str, float]]
"""Each site's score on each set."""


class _Set(BaseModel):
    model_unit: dict[str, dict[str, Any]]


class _File(BaseModel):
    method_name: str
    model_name: str
    task_name: str
    dataset: dict[str, _Set]
    selected: Score | None = None
    """Ours alone, since a file of one split does not let a reader work it out."""


class UpstreamCell(NamedTuple):
    method_name: str
    model_name: str
    task_name: str
    target_variables: str


@dataclass
class CellScores:
    """All that some result files say of one cell."""

    metric: str
    runs: Runs = field(default_factory=dict)
    stated: list[Score | None] = field(default_factory=list)
    """What the files give as `selected`, without repeats."""

    def on(self, is_wanted: Callable[[str], object]) -> Runs:
        """The scores on the sets with such names, for the sites that have any."""
        found = {
            sites: {name: score for name, score in sets.items() if is_wanted(name)}
            for sites, sets in self.runs.items()
        }
        return {sites: sets for sites, sets in found.items() if sets}

    def scored(self, private: bool) -> Runs:
        return self.on(lambda name: ("private" in name) == private)

    def scores(self, private: bool) -> dict[str, Score]:
        runs = self.scored(private)
        best, average = map(float, aggregate(means_of(runs), layers_of(runs), self.metric))
        figures = {"best": Score(value=best), "average": Score(value=average)}
        return ({"selected": found} if (found := self._selected(private)) else {}) | figures

    def _selected(self, private: bool) -> Score | None:
        """The site is chosen on validation sets, or for the private sets on the public ones."""
        if not private and len(self.stated) == 1 and self.stated[0]:
            return self.stated[0]
        tested = self.on(lambda name: ("private" in name) == private and not _NO_TEST.search(name))
        if len(runs := tested or self.scored(private)) == 1:
            return Score(value=means_of(runs)[0])
        choosing = self.on(_VALIDATION.search) or (self.scored(False) if private else {})
        if not tested or tested.keys() - choosing.keys() or _is_uneven(tested):
            return None
        index = best_index(means_of({sites: choosing[sites] for sites in tested}), self.metric)
        return Score(value=means_of(tested)[index])


def means_of(runs: Runs) -> Floats:
    return np.array([np.mean(list(sets.values())) for sets in runs.values()])


def layers_of(runs: Runs) -> list[int | None]:
    return [sites[0].layer if sites[0].head is None else None for sites in runs]


def _is_uneven(runs: Runs) -> bool:
    return len({frozenset(sets) for sets in runs.values()}) > 1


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
    if (
        source.protocol != "upstream"
        and "selected" in result.scores
        and not details.get("trained_on")
    ):
        record.selected = result.scores["selected"]
    make_folder(as_path(folder))
    name = re.sub(r"[^\w+.-]", "-", f"{task}_{model}_{method}_{variable}__results.json")
    write_atomically(
        as_path(folder) / name, record.model_dump_json(indent=2, exclude_unset=True) + "\n"
    )
    return as_path(folder) / name


def aggregate_upstream_results(*paths: StrPath, private: bool = False) -> Result:
    """`selected`, `best` and `average` of MIB's result files, or of the folders that hold them.

    The files keep no per-pair scores, so only a `selected` that Steelyard wrote has an interval.
    Files that hold one split and several sites give none otherwise. `private` takes the sets of
    the private test split in place of the others.
    """
    files = dict.fromkeys(file for path in paths for file in _files(as_path(path)))
    found = {cell: known for cell, known in read_results(files).items() if known.scored(private)}
    if not found:
        kind = "private sets" if private else "public sets; --private takes the others"
        raise SteelyardError(f"These files hold no scores on {kind}.")

    scores: dict[str, Score] = {}
    cells, warnings = [], []
    for cell, known in sorted(found.items()):
        runs, figures = known.scored(private), known.scores(private)
        task = _TASKS.get(cell.task_name, cell.task_name)
        name = f"{task}/{cell.target_variables}"
        if (
            len({(other.method_name, other.model_name) for other in found if other[2:] == cell[2:]})
            > 1
        ):
            name = f"{cell.method_name}/{cell.model_name}/{name}"
        if _is_uneven(runs):
            warnings.append(warn(f"In {name}, some sites lack a set and are a mean of the others."))
        scores |= {f"{name}/{kind}": score for kind, score in figures.items()}
        cells.append(
            {
                "selected": figures["selected"].model_dump() if "selected" in figures else None,
                "average_accuracy": figures["average"].value,
                "highest_accuracy": figures["best"].value,
                **cell._asdict(),
                "metric": known.metric,
                "layers": len(set(layers_of(runs))),
            }
        )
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
    keys = ("average_accuracy", "highest_accuracy", *UpstreamCell._fields)
    record = {
        str(tuple(cell[key] for key in UpstreamCell._fields)): {key: cell[key] for key in keys}
        for cell in result.details["aggregated"]
    }
    write_atomically(path, json.dumps(record, indent=2) + "\n")


def _files(path: Path) -> list[Path]:
    files = sorted(path.rglob("*__results.json")) if is_folder(path) else [path]
    if not files:
        raise SteelyardError(f"{path} holds no file that is named ...__results.json.")
    return files


def read_results(files: Iterable[Path]) -> dict[UpstreamCell, CellScores]:
    found: dict[UpstreamCell, CellScores] = {}
    for file in files:
        record = _read(file)
        metric = "mse" if _TASKS.get(record.task_name, record.task_name) == "ioi" else "iia"
        for cell, sites, name, score in _site_scores(record, file):
            known = found.setdefault(cell, CellScores(metric))
            if record.selected not in known.stated:
                known.stated.append(record.selected)
            if known.runs.setdefault(sites, {}).setdefault(name, score) != score:
                raise SteelyardError(
                    f"{file} scores {sites[0]} on {name} otherwise than an earlier file of the "
                    "same method, model, task and variable. Aggregate them apart."
                )
    return found


def _read(file: Path) -> _File:
    text, _ = decode(read_bytes(file, limit_mb=MAX_MB), file)
    try:
        return _File.model_validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the text"
        raise SteelyardError(
            f"{file} is not a MIB result file ({place}: {problem['msg']})."
        ) from error


def _site_scores(
    record: _File, file: Path
) -> Iterator[tuple[UpstreamCell, tuple[Site, ...], str, float]]:
    """Each score in a result file, after its cell, its sites and its set."""
    for name, scored in record.dataset.items():
        for key, entry in scored.model_unit.items():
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
