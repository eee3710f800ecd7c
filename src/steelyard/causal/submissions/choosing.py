"""The cells that a command is about, and the model for each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from steelyard.causal.offered import OfferedCell, read_cells
from steelyard.causal.submissions.cells import Cell, Flaw, ModelChoice, implied_model, named_cell
from steelyard.causal.submissions.layout import Layout
from steelyard.causal.submissions.manifest import Shape
from steelyard.causal.tasks.registry import choose_task
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.errors import SteelyardError, choose
from steelyard.core.files import as_path, is_folder
from steelyard.models.loading import ModelSpec


@dataclass(frozen=True)
class Choice:
    """What is None is not narrowed."""

    task: str | CausalTask | None = None
    variable: str | None = None
    method: str | None = None
    model: str | None = None
    revision: str | None = None
    cells: Sequence[str] = ()
    """Those of a server, whose models then take the place of the submission's."""

    @property
    def task_name(self) -> str | None:
        if isinstance(self.task, CausalTask):
            return self.task.name
        return None if self.task is None else choose_task(self.task)

    @property
    def flags(self) -> dict[str, str | None]:
        return vars(self) | {"task": self.task_name, "cells": ",".join(self.cells) or None}


def narrow(layout: Layout, choice: Choice) -> None:
    """Keep the chosen cells, and drop the problems that lie in the others."""
    if choice.cells:
        _hold_to(layout, read_cells(choice.cells))
    cells = layout.cells
    for kind in ("task", "variable", "method"):
        if cells and (wanted := choice.flags[kind]):
            held = dict.fromkeys(getattr(cell, kind) for cell in cells)
            try:
                name = choose(kind, wanted, held)
            except SteelyardError:
                raise SteelyardError(
                    f"{layout.source.name} has no cell for the {kind} {wanted!r} among those "
                    f"asked for. It has {', '.join(held)}."
                ) from None
            cells = [cell for cell in cells if getattr(cell, kind) == name]
    if choice.cells and choice.model is not None:
        cells = [cell for cell in cells if cell.model.name == _read_model(choice.model).name]
    elif cells and choice.model is not None:
        cells = _for_model(layout, cells, choice.model)
    if choice.revision is not None:
        if len({cell.model.name for cell in cells}) > 1:
            raise SteelyardError("--revision is that of one model. Choose the model with --model.")
        cells = [replace(c, model=replace(c.model, revision=choice.revision)) for c in cells]

    def is_chosen(file: PurePosixPath) -> bool:
        above = [cell for cell in layout.cells if file.is_relative_to(cell.folder)]
        if above:
            return max(above, key=lambda cell: len(cell.folder.parts)).folder in kept
        named = named_cell(file)
        return named is None or choice.task_name in (None, named.task)

    kept = {cell.folder for cell in cells}
    layout.problems = [p for p in layout.problems if is_chosen(PurePosixPath(p.file))]
    layout.cells = cells


def score_names(cells: Sequence[Cell]) -> list[str]:
    """`<task>/<variable>`, then whichever of model, method and folder tells two cells apart."""
    names = [f"{cell.task}/{cell.variable}" for cell in cells]
    for parts in (
        [cell.model.short or Path(str(cell.model.name)).name for cell in cells],
        [cell.method for cell in cells],
        [str(cell.folder) for cell in cells],
    ):
        kinds = Counter(name for name, _ in set(zip(names, parts, strict=True)))
        names = [f"{n}/{part}" if kinds[n] > 1 else n for n, part in zip(names, parts, strict=True)]
    return names


def _hold_to(layout: Layout, offered: Sequence[OfferedCell]) -> None:
    """What a submission says of its model only ever picks one of the offered ones."""
    models = {name: _read_model(name) for name in {own.model for own in offered}}
    taken: dict[OfferedCell, Cell] = {}
    for cell in layout.cells:
        with layout.collecting():
            named = OfferedCell(
                cell.task, cell.variable, cell.model.name or cell.model.architecture
            )
            found = [own for own in offered if str(own) == str(named)]
            if not found and cell.manifest is None:  # MIB's folders give only the class
                alike = (
                    o for o in offered if models[o.model].architecture == cell.model.architecture
                )
                found = [own for own in alike if own[:2] == named[:2]]
            if len(found) != 1:
                expected = f"one of the offered cells ({', '.join(map(str, offered))})"
                raise Flaw(cell.folder, expected, str(named))
            own, model = found[0], models[found[0].model]
            if cell.manifest and cell.model.shape != model.shape:
                raise Flaw(
                    cell.folder, f"the shape of {own.label} ({model.shape})", str(cell.model.shape)
                )
            if own in taken:
                raise Flaw(
                    cell.folder, f"one method for {own}", f"a second, beside {taken[own].folder}"
                )
            taken[own] = replace(cell, model=model)
    layout.cells = list(taken.values())


def _for_model(layout: Layout, cells: Sequence[Cell], name: str) -> list[Cell]:
    """The cells that name this model. Failing those, it stands in for the models of its class."""
    model = _read_model(name)
    own = [cell for cell in cells if _identity(cell.model) == _identity(model)]
    alike = [cell for cell in cells if cell.model.architecture == model.architecture]
    if not own and not alike:
        held = ", ".join(dict.fromkeys(cell.model.architecture for cell in cells))
        raise SteelyardError(
            f"{name} is a {model.architecture}, and {layout.source.name} is for {held}."
        )
    chosen = [c for c in alike if c.manifest is None or c in own or not own]
    layout.warnings += [
        f"{cell.folder} was trained on {cell.model.name}, and is held to {name}."
        for cell in chosen
        if cell.manifest and cell not in own
    ]
    return [cell if cell in own else replace(cell, model=model) for cell in chosen]


def _read_model(name: str) -> ModelChoice:
    if not is_folder(as_path(name)) and (known := implied_model(name)) and known.name:
        return known
    spec = ModelSpec(name, track="causal")
    config = spec.check()
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]
    return ModelChoice(architecture, spec.name, None, Shape.of(config))


def _identity(model: ModelChoice) -> object:
    path = as_path(model.name or "?")
    return path.resolve() if is_folder(path) else model.short or model.name
