"""Writing a submission in the layout that MIB's leaderboard takes.

MIB's evaluator discards the indices. So a selection of features is written as the subspace that
they span, which is the same intervention whether or not indices are read.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from steelyard.causal.cells import TASK_NAMES
from steelyard.causal.featurizers import Identity, Subspace
from steelyard.causal.options import CodePolicy
from steelyard.causal.scoring import COEFFICIENTS_FILE, LinearModel
from steelyard.causal.submissions.layout import (
    Cell,
    Choice,
    Flaw,
    check_outside,
    implied_model,
    read_layout,
)
from steelyard.causal.submissions.native import reduced
from steelyard.causal.submissions.reading import ROLES, Claim, Reader, archives_of, find_code
from steelyard.causal.submissions.verification import Findings, Verified, examine, verdict
from steelyard.causal.tasks.registry import load_task
from steelyard.core.board import refuse
from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, check_vacant, drafting, make_folder, write_atomically
from steelyard.core.progress import track
from steelyard.core.result import Result


def export_submission(
    source: StrPath,
    out: StrPath,
    *,
    task: str | None = None,
    variable: str | None = None,
    method: str | None = None,
    model: str | None = None,
    coefficients: StrPath | None = None,
    progress: bool = True,
) -> Result:
    """Write a submission for MIB, whole or not at all, and give the Result of verifying it.

    Args:
        out: a folder that is empty or not there yet.
        task, variable, method, model: only these cells.
        coefficients: MIB's file of IOI coefficients, in place of those that the cells have.
    """
    check_vacant(out)
    check_outside(source, [out])
    scripts = find_code(read_layout(source))
    if scripts.featurizers or scripts.positions:
        raise SteelyardError(
            f"{source} has scripts, which an export would lose. Submit it as it is."
        )
    choice, policy = Choice(task, variable, method, model), CodePolicy()
    found = examine(source, choice, policy, progress)
    layout = found.layout
    refuse(layout.source.name, layout.problems)
    stand_in = _stand_in([item.cell for item in found.valid])

    n_sites = sum(len(item.cell.entries) for item in found.valid)
    with drafting(out) as draft:
        with track("Writing sites", n_sites, show=progress) as advance:
            for item in found.valid:
                with layout.collecting(), Reader(item.paths, found.code, policy) as reader:
                    folder = _folder(draft, item.cell, found)
                    for entry in item.cell.entries:
                        claim = reader.claim(item.cell, entry, may_join=False)
                        _write_site(folder, claim, _rotation(claim, item.cell))
                        advance(1)
        refuse(f"For MIB's leaderboard, {layout.source.name}", layout.problems)
        _write_coefficients(draft, found.valid, coefficients)
        written = examine(draft, Choice(model=stand_in), policy, progress)
        refuse("The export", written.layout.problems)
    written.layout.source = replace(written.layout.source, name=os.fspath(out))
    written.layout.warnings += [*layout.warnings, *_cautions(found.valid)]
    flags = {"out": out, **choice.flags, "coefficients": coefficients}
    return verdict(written, ["export", layout.source.name], flags)


def _stand_in(cells: Sequence[Cell]) -> str | None:
    """The model, if it is not the one that its class stands for in MIB's folders."""
    if len({cell.model.name for cell in cells}) == 1:
        return cells[0].model.name
    for cell in cells:
        implied = implied_model(cell.model.architecture)
        if implied is None or implied.short is None or implied.short != cell.model.short:
            raise SteelyardError(
                f"MIB's folders name only a model's class, so {cell.model.name} could not be told "
                "from MIB's own models. Export one model at a time, with --model."
            )
    return None


def _folder(draft: Path, cell: Cell, found: Findings) -> Path:
    """The cell's own, or a subfolder if the cell has several methods."""
    if cell.task not in TASK_NAMES or implied_model(cell.model.architecture) is None:
        named = f"{cell.task} on a {cell.model.architecture}"
        raise Flaw(cell.folder, "a task and a model that MIB's folders can name", named)
    folder = draft / cell.mib_folder
    others = [item.cell for item in found.valid if item.cell.task == cell.task]
    if sum(other.mib_folder == cell.mib_folder for other in others) > 1:
        method = re.sub(r"[^\w+-]", "-", cell.method)[:60]
        folder /= f"{method}_{cell.model.architecture}_{cell.variable}"
    if folder.exists():
        raise Flaw(cell.folder, "one folder for each method of a cell", f"{cell.method} again")
    make_folder(folder)
    return folder


def _rotation(claim: Claim, cell: Cell) -> Tensor | None:
    """The subspace that is swapped; None for the whole vector."""
    own = reduced(claim.intervention)
    if isinstance(own.featurizer, Subspace):
        rotation = own.featurizer.rotation
    elif isinstance(own.featurizer, Identity):
        rotation = torch.eye(claim.width)[:, slice(None) if own.indices is None else own.indices]
    else:
        raise Flaw(
            cell.folder,
            "subspaces or raw dimensions, the only featurizers that MIB's evaluator can load "
            "(choose other cells with --method)",
            f"a {type(own.featurizer).__name__} at {own.site}",
        )
    return rotation if rotation.shape[1] < claim.width else None


def _write_site(folder: Path, claim: Claim, rotation: Tensor | None) -> None:
    site, content = claim.intervention.site, archives_of(rotation, claim.width)
    for role in ROLES:
        write_atomically(folder / f"{site}_{role}", content)
    write_atomically(folder / f"{site}_indices", "null")  # MIB's verifier fails on a newline


def _write_coefficients(draft: Path, valid: Sequence[Verified], given: StrPath | None) -> None:
    by_class: dict[str, LinearModel] = {}
    for item in valid:
        if item.coefficients is not None:
            name = item.cell.model.architecture
            own = item.coefficients if given is None else LinearModel.load(given, name)
            first = by_class.setdefault(name, own)
            if not torch.allclose(_values(first), _values(own), rtol=0, atol=1e-4):
                raise SteelyardError(
                    f"MIB takes one set of IOI coefficients for {name}, and {item.cell.folder} has "
                    "other ones than an earlier cell. Train both with the same heads and data, or "
                    "choose with --coefficients FILE."
                )
    if by_class:
        record = {name: own.model_dump(exclude_none=True) for name, own in by_class.items()}
        write_atomically(draft / COEFFICIENTS_FILE, json.dumps(record, indent=2) + "\n")


def _values(model: LinearModel) -> Tensor:
    return torch.tensor([model.bias, model.token_coeff, model.position_coeff])


def _cautions(valid: Sequence[Verified]) -> Iterator[str]:
    for item in valid:
        cell, sites = item.cell, {entry.site for entry in item.cell.entries}
        if item.coefficients and cell.manifest and cell.manifest.protocol == "corrected":
            yield (
                f"{cell.folder} was trained on the logits of names with their leading space, and "
                "MIB scores those without it. For the leaderboard, train with --protocol upstream."
            )
        positions = load_task(cell.task).positions
        if any(replace(site, position=name) not in sites for site in sites for name in positions):
            yield (
                f"{cell.folder} leaves out a position in some layer. MIB's evaluator scores the "
                "full vector there as if it had been submitted."
            )
