"""From a cell's files to checked interventions and positions. No model's weights are needed."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import torch

from steelyard.causal.causal_model import Setting
from steelyard.causal.featurizers import checks
from steelyard.causal.featurizers.featurizer import Featurizer, Intervention, is_built_in
from steelyard.causal.featurizers.linear import Identity, Subspace
from steelyard.causal.sandbox.featurizer import ScriptFeaturizer
from steelyard.causal.sandbox.policy import CodePolicy
from steelyard.causal.sandbox.scripts import ScriptError, Scripts, check_runnable, running
from steelyard.causal.sites import ALL
from steelyard.causal.submissions import archives, native
from steelyard.causal.submissions.archives import ROLES, Archive
from steelyard.causal.submissions.cells import Cell, Entry, Flaw, expecting
from steelyard.causal.submissions.code import Code
from steelyard.causal.submissions.manifest import weights_mb
from steelyard.causal.tasks.positions import Encode, Position
from steelyard.causal.tasks.registry import TASKS
from steelyard.causal.tasks.task import CausalTask
from steelyard.core.errors import SteelyardError, quote
from steelyard.models.loading import ModelSpec

MAX_TOKENS = 8
"""That a position may join into one vector."""

_SOUND = "a sound featurizer"
_WITH_WEIGHTS = "the featurizer's weights (`steelyard causal train --method dbm-sae` saves them)"


@dataclass(frozen=True)
class Claim:
    intervention: Intervention
    width: int
    """Of the vectors that its featurizer takes."""

    @property
    def is_full_vector(self) -> bool:
        return self.intervention.featurizer == Identity() and self.intervention.indices is None


class Reader(ExitStack):
    """Starts a child for each script when it is first needed, and ends them all on leaving.

    Positions and featurizers never share one, so a featurizer cannot learn a prompt's answer
    from the script that is shown it.
    """

    def __init__(self, paths: Mapping[PurePosixPath, Path], code: Code, policy: CodePolicy) -> None:
        super().__init__()
        self._paths, self._code, self._policy = paths, code, policy
        self._children: dict[tuple[str, str], Scripts | ScriptError] = {}

    def scripts(self, script: str, purpose: str) -> Scripts:
        """A script that fails on import is not run again, and gives the same error each time."""
        if (script, purpose) not in self._children:
            check_runnable(script, self._policy)
            tokenizes = purpose == "positions"
            child = self.enter_context(running(self._code.files, self._policy, tokenizes=tokenizes))
            try:
                child.run(script)
                self._children[script, purpose] = child
            except ScriptError as error:
                self._children[script, purpose] = error
        if isinstance(found := self._children[script, purpose], ScriptError):
            raise found
        return found

    def positions(self, cell: Cell, task: CausalTask) -> dict[str, Position]:
        """The submitted ones that this cell's sites are at."""
        script, used = self._code.positions, {entry.site.position for entry in cell.entries} - {ALL}
        if script is None or not used or cell.manifest:
            return {}
        found = self.scripts(script, "positions").positions(
            script, task, partial(tokenizer_of, cell)
        )
        return {name: position for name, position in found.items() if name in used}

    def held_to(self, cell: Cell, claim: Claim, position: Position) -> Position:
        """The submitted position, which must give as many tokens as the featurizer takes."""
        site, script = claim.intervention.site, str(self._code.positions)
        if claim.is_full_vector or site.by_token:
            return position
        assert cell.model.shape is not None
        name, count = site.position, claim.width // cell.model.shape.d_model

        def find(setting: Setting, encode: Encode) -> Sequence[int]:
            if len(found := position(setting, encode)) != count:
                what = f"did not give {name} the {count} token(s) that its featurizers take"
                raise self.scripts(script, "positions").error(script, what, quote(found))
            return found

        return find

    def claim(self, cell: Cell, entry: Entry, *, may_join: bool) -> Claim:
        site, shape = entry.site, cell.model.shape
        assert shape is not None
        with expecting(f"a site of {cell.model.name}", entry.name):
            site.check(shape.n_layers, shape.n_heads)
        unit = shape.d_model if site.head is None else shape.d_head
        widths = [unit * n for n in range(1, MAX_TOKENS + 1)] if may_join else [unit]
        if entry.record is None:
            listed = self._required(entry, "indices")
            indices = archives.read_indices(str(listed), self._paths[listed])
            featurizer, width = self._from_archives(cell, entry, indices, widths)
        else:
            indices, file = entry.record.indices, entry.files.get("tensors")
            local = self._paths[file] if file else None
            is_linear = entry.record.featurizer in ("identity", "subspace")
            limit_mb = weights_mb(widths[-1], is_linear=is_linear)
            with expecting(_SOUND, file or entry.name, local):
                featurizer = native.load_featurizer(entry.record, local, limit_mb)
                width = checks.check_weights(featurizer, widths)
        intervention = Intervention(site, featurizer, indices)
        n_features = intervention.n_features(checks.probe(width))
        with expecting("indices of its features", entry.files.get("indices", entry.name)):
            checks.check_indices(indices, n_features)
        if is_built_in(featurizer):  # a script's is checked on every batch
            with expecting(_SOUND, entry.files.get("tensors", entry.name)):
                checks.check_inverse(featurizer, checks.probe(width))
        return Claim(intervention, width)

    def _required(self, entry: Entry, role: str) -> PurePosixPath:
        if role not in entry.files:
            raise Flaw(f"{entry.name}_{role}", "this file beside the site's others", "none")
        return entry.files[role]

    def _from_archives(
        self, cell: Cell, entry: Entry, indices: Sequence[int] | None, widths: Sequence[int]
    ) -> tuple[Featurizer, int]:
        if entry.files.keys() == {"indices"}:
            _check_not_latents(cell, entry, indices, widths[0])
            return Identity(), widths[0]
        files = [self._required(entry, role) for role in ROLES]
        limit_mb = weights_mb(widths[-1], is_linear=not self._code.files)
        forward, inverse = (archives.read_archive(str(f), self._paths[f], limit_mb) for f in files)
        if forward.classes != inverse.classes:
            raise Flaw(inverse.file, f"the classes {forward.classes}", str(inverse.classes))
        if forward.classes == archives.IDENTITY:
            return Identity(), next((n for n in widths if n == forward.n_features), widths[0])
        if forward.classes == archives.SUBSPACE:
            return _subspace(forward, inverse, widths)
        if forward.classes == archives.SAE:
            raise Flaw(forward.file, _WITH_WEIGHTS, "an SAE that only SAELens could rebuild")
        return self._scripted(entry, forward, inverse, widths)

    def _scripted(
        self, entry: Entry, forward: Archive, inverse: Archive, widths: Sequence[int]
    ) -> tuple[Featurizer, int]:
        own = [n for n in forward.classes if n not in (*archives.IDENTITY, *archives.SUBSPACE)]
        if not own:
            raise Flaw(forward.file, "a featurizer and its own inverse", str(forward.classes))
        script = self._code.script_for(own[0], forward.file)
        scripts = self.scripts(script, "featurizers")
        files = {role: self._paths[entry.files[role]] for role in ROLES}
        size, by_token = _n_parameters(forward, inverse), entry.site.head is not None
        stored = {n for tensor in forward.state.values() for n in tensor.shape}
        failures = []
        # The width of a position of several tokens can be told only by trying.
        for width in sorted(widths, key=lambda width: width not in stored):
            try:
                key = scripts.build(script, files, width)
                made = ScriptFeaturizer(scripts, script, key, entry.name, width, by_token, size)
                made.featurize(checks.probe(width))
                return made, width
            except ScriptError as error:
                failures.append(error)
        raise failures[0]


def may_join(entry: Entry, task: CausalTask, submitted: Collection[str]) -> bool:
    """Whether the site's position may be several tokens. No built-in position is."""
    return not entry.site.by_token and (
        entry.site.position in submitted or task.name not in TASKS.built_in
    )


def _check_not_latents(cell: Cell, entry: Entry, indices: Sequence[int] | None, width: int) -> None:
    """MIB saves nothing of an SAE but its indices, and then reads them as raw dimensions."""
    may_be = cell.model.short in ("gemma2", "llama3") or max(indices or [0]) >= width
    if indices and ((entry.site.head is None and may_be) or "sae" in cell.method.casefold()):
        raise Flaw(
            entry.files["indices"],
            _WITH_WEIGHTS,
            "only indices, which is how MIB saves an SAE's latents",
        )


def _subspace(forward: Archive, inverse: Archive, widths: Sequence[int]) -> tuple[Subspace, int]:
    rotation = forward.rotations["rotation_matrix"].detach()
    with expecting(_SOUND, forward.file):
        width = checks.check_weights(Subspace(rotation), widths)
    for archive in (forward, inverse):
        for form, other in archive.rotations.items():
            if other.shape != rotation.shape or not torch.allclose(
                other.float(), rotation.float(), rtol=0, atol=checks.tolerance(rotation)
            ):
                wanted = "one rotation throughout the site's two files, so that it inverts"
                raise Flaw(archive.file, wanted, f"another in its {form}")
    return Subspace(rotation), width


def _n_parameters(forward: Archive, inverse: Archive) -> int:
    """Tensors that both modules hold count once. A parametrization's fixed base does not count."""
    apart = [
        (key, tensor)
        for key, tensor in inverse.state.items()
        if not any(x.dtype == tensor.dtype and x.equal(tensor) for x in forward.state.values())
    ]
    return sum(
        tensor.numel()
        for key, tensor in (*forward.state.items(), *apart)
        if not key.endswith("parametrizations.weight.0.base")
    )


def tokenizer_of(cell: Cell) -> Any:
    spec = ModelSpec(str(cell.model.name), cell.model.revision, track="causal")
    if (tokenizer := spec.load_tokenizer()) is None:
        raise SteelyardError(f"{spec.name} has no tokenizer, which token positions need.")
    return tokenizer
