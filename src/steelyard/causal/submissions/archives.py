"""A site in MIB's layout: two archives of `torch.save`, and a list of indices."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from steelyard.causal.submissions.cells import Flaw, expecting
from steelyard.causal.submissions.manifest import MAX_JSON_MB, check_json
from steelyard.core.errors import quote
from steelyard.core.files import read_bytes, read_json
from steelyard.models.tensor_files import MAX_MB, load_saved

ROLES = ("featurizer", "inverse_featurizer")
IDENTITY = ("IdentityFeaturizerModule", "IdentityInverseFeaturizerModule")
SUBSPACE = ("SubspaceFeaturizerModule", "SubspaceInverseFeaturizerModule")
SAE = ("SAEFeaturizerModule", "SAEInverseFeaturizerModule")

_ORIGINAL = "rotate.parametrizations.weight.original"
_BASE = "rotate.parametrizations.weight.0.base"


@dataclass(frozen=True)
class Archive:
    file: str
    classes: tuple[str, str]
    n_features: int | None
    config: dict[str, Any]
    state: dict[str, Tensor]

    @property
    def rotations(self) -> dict[str, Tensor]:
        """Each form of a subspace that it holds. MIB's loader ends up with the state dict's."""
        stated = self.config.get("rotation_matrix")
        if not isinstance(stated, Tensor):
            raise Flaw(self.file, "a rotation_matrix in additional_config", "none")
        forms = {"rotation_matrix": stated}
        if self.state.keys() == {_ORIGINAL, _BASE}:
            original, base = self.state[_ORIGINAL], self.state[_BASE]
            if stated.dim() != 2 or (original.shape, base.shape) != (
                stated.shape,
                (len(stated),) * 2,
            ):
                raise Flaw(self.file, "a state dict of the rotation's shape", "another shape")
            if len(stated) >= stated.shape[1]:
                forms["state dict"] = _orthogonal(original.float(), base.float())
        elif self.state.keys() == {"rotate.weight"}:
            forms["state dict"] = self.state["rotate.weight"]
        elif self.state:
            raise Flaw(self.file, f"the keys {_ORIGINAL} and {_BASE}", quote([*self.state], 200))
        return forms


def read_archive(file: str, local: Path, limit_mb: int) -> Archive:
    limit_mb = min(limit_mb, MAX_MB)
    with expecting("an archive of torch.save", file, local):
        record = load_saved(read_bytes(local, limit_mb=limit_mb))
    info = record.get("model_info") if isinstance(record, dict) else None
    if not isinstance(info, dict) or not isinstance(state := record.get("state_dict"), dict):
        raise Flaw(file, "a dict of model_info and state_dict", "something else")
    first, second = (info.get(f"{role}_class") for role in ROLES)
    if not (_is_name(first) and _is_name(second)):
        # A pickle's few bytes can nest one list in itself until it is too long to print.
        shown = [x if isinstance(x, str | None) else type(x).__name__ for x in (first, second)]
        raise Flaw(file, "two class names in model_info", quote(tuple(shown), 100))
    n_features, config = info.get("n_features"), info.get("additional_config") or {}
    if type(n_features) not in (int, type(None)) or not isinstance(config, dict):
        raise Flaw(file, "a whole n_features and a dict additional_config", "other types")
    if not all(isinstance(key, str) and isinstance(x, Tensor) for key, x in state.items()):
        raise Flaw(file, "a state dict of tensors", "other values")
    _check_tensors(file, [*config.items(), *state.items()], limit_mb)
    return Archive(file, (str(first), str(second)), n_features, config, state)


def read_indices(file: str, local: Path) -> list[int] | None:
    with expecting("null or a list of whole numbers", file, local):
        check_json(local)
        indices = read_json(local, limit_mb=MAX_JSON_MB)
    if indices is not None and not (
        isinstance(indices, list) and all(type(i) is int for i in indices)
    ):
        raise Flaw(file, "null or a list of whole numbers", quote(indices))
    return indices and list(dict.fromkeys(indices))


def archives_of(rotation: Tensor | None, width: int) -> bytes:
    """What both archives of a site hold: a subspace narrower than `width`, or else the identity."""
    classes, config, state = IDENTITY, {}, {}
    if rotation is not None:
        rotation = rotation.float().clone(memory_format=torch.contiguous_format)
        n_features = rotation.shape[1]
        # With no reflections the parametrization gives the base's first columns.
        base = torch.linalg.qr(rotation, mode="complete").Q.contiguous()
        base[:, :n_features] = rotation
        classes, config = SUBSPACE, {"rotation_matrix": rotation, "requires_grad": False}
        state = {_ORIGINAL: -torch.eye(width, n_features), _BASE: base}
    info = {f"{role}_class": name for role, name in zip(ROLES, classes, strict=True)} | {
        "n_features": width if rotation is None else rotation.shape[1],
        "additional_config": config,
    }
    content = io.BytesIO()
    torch.save({"model_info": info, "state_dict": state}, content)
    return content.getvalue()


def _orthogonal(original: Tensor, base: Tensor) -> Tensor:
    """The value of torch's orthogonal parametrization, without building a module for it."""
    if original.shape[0] == original.shape[1]:
        return base @ torch.matrix_exp(original.tril() - original.tril().T)
    reflectors = original.tril(-1)
    scales = 2 / (1 + reflectors.square().sum(0))
    return base @ torch.linalg.householder_product(reflectors, scales) * original.diagonal().int()


def _check_tensors(file: str, values: Iterable[tuple[object, object]], limit_mb: int) -> None:
    """A few stored bytes can claim to be any number of views, of any size."""
    room = limit_mb * 2**20
    for key, tensor in values:
        if not isinstance(tensor, Tensor):
            continue
        name = quote(key, 100) if isinstance(key, str) else "a setting"
        plain = tensor.layout == torch.strided and tensor.device.type == "cpu"
        if not plain or tensor.is_quantized or tensor.is_nested or tensor.nbytes > room:
            wanted = f"{name} to be a dense tensor, and at most {limit_mb} MB of them in all"
            raise Flaw(file, wanted, "another")
        room -= tensor.nbytes
        if tensor.is_floating_point() and not tensor.float().isfinite().all():
            raise Flaw(file, "finite numbers", f"NaN or infinity in {name}")


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value.isidentifier()
