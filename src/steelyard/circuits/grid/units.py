"""Finding and scoring one cell's circuit, each as a unit for the executor."""

import secrets
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from steelyard.circuits.ablations import choose_ablation, read_vectors
from steelyard.circuits.cells import INTERPBENCH, Cell
from steelyard.circuits.circuit import ORDERINGS
from steelyard.circuits.discovery import discover
from steelyard.circuits.engine.batch import choose_metric
from steelyard.circuits.evaluation import evaluate, evaluate_members
from steelyard.circuits.files import load_circuit, save_circuit
from steelyard.circuits.grid.inputs import PinnedModel, PinnedPairs
from steelyard.circuits.grid.rows import MethodChoice, Row
from steelyard.circuits.truth.recovery import auroc
from steelyard.core.errors import choose, require_at_least
from steelyard.core.files import existing
from steelyard.core.result import choose_protocol
from steelyard.core.units import Output, Unit

CIRCUIT = "importances.pt"


@dataclass(frozen=True)
class Site:
    """What a cell's work is done on."""

    cell: Cell
    model: PinnedModel
    data: PinnedPairs
    ablation_file: Path | None = None

    def __post_init__(self) -> None:
        if self.ablation_file is not None:
            read_vectors("optimal", self.ablation_file, self.model.graph)

    def vectors(self, ablation: str) -> Path | None:
        return self.ablation_file if ablation == "optimal" else None


@dataclass(frozen=True)
class Settings:
    level: str | None
    ablation: str
    metric: str
    selection: str
    seed: int
    protocol: str
    batch_size: int | None
    progress: bool

    def checked(self) -> Self:
        require_at_least("seed", self.seed, 0)
        require_at_least("batch size", self.batch_size, 1)
        return replace(
            self,
            ablation=choose_ablation(self.ablation),
            metric=choose_metric(self.metric).name,
            selection=choose("selection", self.selection, ORDERINGS),
            protocol=choose_protocol(self.protocol),
        )

    def without(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in names}


def finding_unit(row: Row, objective: str | None, site: Site, settings: Settings) -> Unit:
    vectors = site.vectors(row.ablation)
    options = settings.without("selection") | {
        "level": row.level,
        "ablation": row.ablation,
        "objective": objective,
        "steps": row.counts.get("steps"),
    }
    # Nothing tells whether a user's function, or all that it calls, has changed since last time.
    method = row.method.name if row.is_built_in else secrets.token_hex()
    batch_size = settings.batch_size if row.method.learns else None
    return Unit(
        _name("Finding", f"{row.name} on {site.cell}", [objective] if objective else []),
        _key(site, options) | {"method": method, "batch_size": batch_size},
        partial(_find, site, row.given, ablation_file=vectors, **options),
        [vectors] if vectors else [],
        existing(site.model.spec.name),
        site.model.device,
    )


def scoring_unit(
    what: str,
    objectives: Sequence[str],
    site: Site,
    files: Sequence[Path],
    settings: Settings,
    *,
    curves: bool = False,
) -> Unit:
    """Of one file of scores or nine of flags. InterpBench's cell gets AUROC, unless `curves`."""
    name = _name("Scoring", what, objectives)
    if site.cell.model == INTERPBENCH and len(files) == 1 and not curves:
        truth = site.model.truth()
        compare = partial(_compare, files[0], truth, settings.protocol)
        return Unit(name, {"auroc": settings.protocol}, compare, [files[0], truth])
    vectors = site.vectors(settings.ablation)
    options = settings.without() if len(files) == 1 else settings.without("selection")
    return Unit(
        name,
        _key(site, options),
        partial(_score, site, files, ablation_file=vectors, announce=settings.progress, **options),
        [*files, vectors] if vectors else files,
        existing(site.model.spec.name),
        site.model.device,
    )


def _name(verb: str, what: str, objectives: Sequence[str]) -> str:
    return f"{verb} {what}" + (f" for {objectives[0].upper()}" if len(objectives) == 1 else "")


def _key(site: Site, options: dict[str, Any]) -> dict[str, Any]:
    # A run that ran out of memory is resumed with a smaller batch, which changes no score.
    kept = {name: options[name] for name in options.keys() - {"batch_size", "progress"}}
    return {"model": site.model.key, "data": site.data.key, **kept}


def _find(site: Site, method: MethodChoice, **options: Any) -> Output:
    circuit = discover(site.model.load(), site.data.pairs, method, **options)
    assert circuit.discovery is not None
    with tempfile.TemporaryDirectory() as folder:
        save_circuit(circuit, path := Path(folder, CIRCUIT))
        return Output(circuit.discovery.model_dump(), {CIRCUIT: path.read_bytes()})


def _score(site: Site, files: Sequence[Path], **options: Any) -> Output:
    circuits, pairs = list(map(load_circuit, files)), site.data.pairs
    if len(circuits) == 1:
        return Output(evaluate(site.model.load(), pairs, circuits[0], **options).model_dump())
    return Output(evaluate_members(site.model.load(), pairs, circuits, **options).model_dump())


def _compare(file: Path, truth: Path, protocol: str) -> Output:
    return Output(auroc(file, truth, protocol=protocol).model_dump())
