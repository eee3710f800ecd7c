"""Reads and writes our own format: `cell.json`, and a safetensors file for each site's weights.

Weights are named for their content and the manifest is replaced last, so an interrupted run
leaves the cell as it was.
"""

import hashlib
import math
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, replace
from itertools import count
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import safetensors.torch
from filelock import FileLock
from pydantic import BaseModel, Field, StrictInt, TypeAdapter, ValidationError

from steelyard.causal.cells import ModelShape
from steelyard.causal.featurizers import (
    Coupling,
    Featurizer,
    Identity,
    Intervention,
    SparseAutoencoder,
    Subspace,
    is_built_in,
    probe,
    tensors_of,
)
from steelyard.causal.own_featurizers import OwnRecord, describe, own_code, rebuild
from steelyard.causal.scoring import LinearModel
from steelyard.causal.sites import Site
from steelyard.core.errors import SteelyardError, first_line, quote
from steelyard.core.files import (
    StrPath,
    as_path,
    check_writable,
    is_folder,
    load_record,
    make_folder,
    read_bytes,
    write_atomically,
)
from steelyard.core.hashing import safe_name
from steelyard.core.options import ProtocolName
from steelyard.core.result import choose_protocol
from steelyard.models.checking import outline
from steelyard.models.decoder import Model

FILE_NAME = "cell.json"
FORMAT = 1
MAX_JSON_MB = 64
MAX_DIGESTS = 100_000
MAX_TOKENS = 8
"""The most tokens that a position may join into one vector."""
MAX_MARKS, MAX_NUMBERS = 100_000, 3_000_000
"""The limits of one JSON file: its brackets and quotation marks, and its numbers."""
_MARKS_OF_A_SITE = 20

Text = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00-\x1f\x7f-\x9f]*$")]


class ModelRecord(BaseModel, frozen=True):
    """Says which model a cell was trained on."""

    name: Text
    """The hub id or the folder."""
    commit: Text | None = None
    architecture: Text
    """The transformers class, which is all that MIB's folders say of a model."""
    shape: ModelShape


class SiteRecord(BaseModel, frozen=True):
    """Says which featurizer a site has, where its weights are, and which features it swaps."""

    featurizer: Literal["identity", "subspace", "coupling", "sae", "own"]
    tensors: Annotated[str, Field(pattern=r"^\w[\w.-]*\.safetensors$")] | None = None
    """The name of a file beside the manifest."""
    settings: dict[str, StrictInt | None] = Field(default_factory=dict)
    indices: Annotated[list[StrictInt], Field(fail_fast=True)] | None = None
    own: OwnRecord | None = None


class Manifest(BaseModel, frozen=True):
    """Holds `cell.json`: one method's sites for one task, model and variable."""

    format: int = FORMAT
    task: Text
    variable: Text
    method: Text
    model: ModelRecord
    protocol: ProtocolName | None = None
    """The protocol of the latest training run."""
    coefficients: LinearModel | None = None
    sites: dict[Text, SiteRecord]
    trained_on: Annotated[str, Field(max_length=MAX_DIGESTS * 11)] = ""
    """The digests of the training pairs, with spaces between."""

    @classmethod
    def load(cls, file: Path) -> Self:
        """Read a manifest, unless it is larger than any cell can need."""
        check_json(file)
        return load_record(cls, file, "cell", FORMAT, limit_mb=MAX_JSON_MB)


def check_json(file: Path) -> float:
    """Refuse, without parsing it, JSON that is too large. Return its share of the limits."""
    data = read_bytes(file, limit_mb=MAX_JSON_MB)
    share = max(sum(map(data.count, b'{["')) / MAX_MARKS, data.count(b",") / MAX_NUMBERS)
    if share > 1:
        raise SteelyardError(
            f"{file} holds more than a cell can need: the limits are {MAX_MARKS:,} brackets and "
            f"quotation marks, and {MAX_NUMBERS:,} numbers."
        )
    return share


def weights_mb(width: int, *, is_linear: bool) -> int:
    """Give the most megabytes that the weights of a site of this width can need."""
    # Three square matrices in float64, or else an autoencoder with 256 latents a dimension.
    return math.ceil(24 * width**2 / 2**20 + 1 if is_linear else 2048 * width**2 / 2**20 + 64)


MAX_MB = 4096
_MAX_HEADER = 2**20
_MAX_NAME_BYTES = 255
KINDS: dict[str, Any] = {
    "identity": Identity,
    "subspace": Subspace,
    "coupling": Coupling,
    "sae": SparseAutoencoder,
}


def check_destination(folder: StrPath | None) -> None:
    """Raise now, rather than after a long run, if `folder` cannot be written. Nothing is made."""
    if folder is None:
        return
    path = as_path(folder).absolute()
    nearest = next(parent for parent in (path, *path.parents) if os.path.lexists(parent))
    if not is_folder(nearest):
        raise SteelyardError(f"Cannot write in {folder}: {nearest} is not a folder.")
    if any(len(os.fsencode(part)) > _MAX_NAME_BYTES for part in path.parts):
        raise SteelyardError(f"Cannot write in {folder}: a folder's name is too long.")
    check_writable(nearest / FILE_NAME)


def check_cell(
    folder: StrPath, task: str, variable: str, method: str, model: str, sites: Sequence[Site]
) -> None:
    """Raise before any training if `save_cell` would refuse these names or their folders."""
    for name in (task, variable, method, model, *map(str, sites)):
        try:
            TypeAdapter(Text).validate_python(name)
        except ValidationError:
            raise SteelyardError(
                f"Cannot save under the name {quote(name)}: it must be one line of 1 to 1,000 "
                "characters."
            ) from None
    if len(sites) * _MARKS_OF_A_SITE > MAX_MARKS:
        raise SteelyardError(f"Cannot save {len(sites):,} sites in one cell. Choose fewer.")
    check_destination(folder)
    parent = _parent(folder, task, _absolute(model), variable)
    for place in (parent, *filter(is_folder, parent.glob(f"{safe_name(method, keep='+')}*"))):
        check_destination(place)


def save_cell(
    folder: StrPath,
    *,
    task: str,
    variable: str,
    method: str,
    model: Model | ModelRecord,
    interventions: Sequence[Intervention],
    coefficients: LinearModel | None = None,
    protocol: str | None = None,
    trained_on: Collection[str] = (),
) -> Path:
    """Add trained sites to the submission in `folder`, and give the subfolder that holds them.

    The method's earlier sites are kept unless they are given again. A joint patch, a set of heads
    or a cell of IOI is replaced whole, since it is trained and scored as one. `trained_on` has the
    `digest` of each training pair, by which a later score on those pairs is marked.
    """
    trained = model if isinstance(model, ModelRecord) else model_record(model)
    sites = [item.site for item in interventions]
    check_cell(folder, task, variable, method, trained.name, sites)
    written = {str(item.site): serialise(reduced(item), trained.shape) for item in interventions}
    cell = Manifest(
        task=task,
        variable=variable,
        method=method,
        model=trained.model_copy(update={"name": _absolute(trained.name)}),
        protocol=None if protocol is None else choose_protocol(protocol),
        coefficients=coefficients,
        sites={name: record for name, (record, _) in written.items()},
    )
    parent = _parent(folder, task, cell.model.name, variable)
    make_folder(parent)
    with _locked(parent):
        target, before = _place(parent, cell)
        earlier = before.sites if before else {}
        make_folder(target)
        for record, content in written.values():
            if record.tensors:
                write_atomically(target / record.tensors, content)
        joint = {site.joint for site in sites} - {None}
        kept = {name: site for name, site in earlier.items() if Site.parse(name).joint not in joint}
        kept = {} if _is_one_patch(cell) else kept
        inherited = before.trained_on.split() if before and kept.keys() - cell.sites.keys() else []
        digests = " ".join(sorted({*trained_on, *inherited})[:MAX_DIGESTS])
        cell = cell.model_copy(update={"sites": kept | cell.sites, "trained_on": digests})
        write_atomically(target / FILE_NAME, cell.model_dump_json(indent=2) + "\n")
        used = {site.tensors for site in cell.sites.values()}
        for site in earlier.values():
            if site.tensors and site.tensors not in used:
                (target / site.tensors).unlink(missing_ok=True)
    return target


def load_cell(folder: StrPath, featurizer: Any = None) -> list[Intervention]:
    """Read the interventions in a cell's subfolder, or in a submission of only one cell.

    Args:
        featurizer: if the cell has one of your own, an object like it, its class or `file.py:NAME`.
    """
    path, code = as_path(folder), own_code(featurizer)
    cells = sorted(file.parent for file in path.glob(f"*/*/{FILE_NAME}"))
    if cells[1:]:
        raise SteelyardError(f"{folder} has {len(cells)} cells. Name one, such as {cells[0]}.")
    path = cells[0] if cells else path
    return [
        Intervention(
            Site.parse(name),
            load_featurizer(site, path / site.tensors if site.tensors else None, code=code),
            site.indices,
        )
        for name, site in Manifest.load(path / FILE_NAME).sites.items()
    ]


def load_featurizer(
    site: SiteRecord, file: Path | None, limit_mb: int = MAX_MB, code: Any = None
) -> Featurizer:
    """Build a site's featurizer from its record, its file of weights and any `code` of the user."""
    data = read_bytes(file, limit_mb=min(limit_mb, MAX_MB)) if file else None
    # The file begins with the length of a JSON header, which names a few tensors.
    if data and _MAX_HEADER < int.from_bytes(data[:8], "little") < len(data):
        raise SteelyardError(f"{file} has a longer header than any featurizer needs.")
    try:
        tensors = safetensors.torch.load(data) if data else {}
    except Exception as error:  # the library's own error is not its only one
        raise SteelyardError(f"{file} is not a safetensors file: {first_line(error)}.") from error
    if site.featurizer == "own":
        if site.own is None:
            raise SteelyardError("A featurizer of your own needs its record under 'own'.")
        return rebuild(site.own, tensors, code)
    try:
        return KINDS[site.featurizer](**tensors, **site.settings)
    except TypeError as error:
        wanted = ", ".join(field.name for field in fields(KINDS[site.featurizer])) or "nothing"
        raise SteelyardError(
            f"{file or FILE_NAME} should hold {wanted} for the featurizer {site.featurizer!r}, "
            f"and holds {sorted([*tensors, *site.settings])}."
        ) from error


def reduced(item: Intervention) -> Intervention:
    """Drop the features that an intervention does not swap, which changes nothing that it does."""
    featurizer = item.featurizer
    kept = None if item.indices is None else sorted(set(map(int, item.indices)))
    if not is_built_in(featurizer):
        return replace(item, indices=kept)
    if isinstance(featurizer, Subspace):
        width, n_features = featurizer.rotation.shape
        if (n_features if kept is None else len(kept)) == width:  # any basis swaps the same
            return Intervention(item.site)
    if kept is None:
        return item
    if not kept:
        return Intervention(item.site, Identity(), [])
    if isinstance(featurizer, Subspace | Coupling):
        return Intervention(item.site, replace(featurizer, rotation=featurizer.rotation[:, kept]))
    if isinstance(featurizer, SparseAutoencoder) and featurizer.top_k is None:
        return Intervention(item.site, featurizer.only(kept))
    return replace(item, indices=kept)


def serialise(item: Intervention, shape: ModelShape) -> tuple[SiteRecord, bytes]:
    """Return an intervention's record, and the content of its file of weights."""
    site, featurizer = item.site, item.featurizer
    kind = next((name for name, cls in KINDS.items() if type(featurizer) is cls), "own")
    tensors = {k: v.detach().cpu().contiguous().clone() for k, v in tensors_of(featurizer).items()}
    record: dict[str, Any] = {"featurizer": kind, "indices": item.indices}
    try:
        if kind == "own":
            record["own"] = describe(featurizer, _width(item, shape))
        else:
            record["settings"] = {k: v for k, v in vars(featurizer).items() if k not in tensors}
        content = safetensors.torch.save(tensors)
    except Exception as error:  # a user's featurizer can raise anything
        raise SteelyardError(
            f"Cannot save the {type(featurizer).__name__} at {site}. {first_line(error)}"
        ) from error
    if tensors:
        head = "" if site.head is None else f"-head{site.head}"
        checksum = hashlib.sha256(content).hexdigest()[:12]
        record["tensors"] = f"layer{site.layer}{head}-{checksum}.safetensors"
    return SiteRecord.model_validate(record), content


def _width(item: Intervention, shape: ModelShape) -> int:
    """Find the width that a user's featurizer takes. Only trying tells how many tokens it joins."""
    unit = shape.d_model if item.site.head is None else shape.d_head
    device = next((tensor.device for tensor in tensors_of(item.featurizer).values()), "cpu")
    for width in range(unit, unit * MAX_TOKENS + 1, unit):
        with suppress(RuntimeError, IndexError):
            item.n_features(probe(width).to(device))
            return width
    raise SteelyardError(f"It takes no vectors of 1 to {MAX_TOKENS} tokens of width {unit}.")


def _absolute(model: str) -> str:
    return str(as_path(model).resolve()) if is_folder(as_path(model)) else model


def _parent(folder: StrPath, task: str, model: str, variable: str) -> Path:
    words = task, Path(model).name, variable
    return as_path(folder) / "_".join(safe_name(word, keep="+") for word in words)


def _is_one_patch(cell: Manifest) -> bool:
    return bool(cell.coefficients) or any(Site.parse(name).is_mibs_head for name in cell.sites)


def model_record(model: Model) -> ModelRecord:
    """Describe a loaded model for a manifest."""
    return ModelRecord(
        name=model.name,
        commit=model.commit,
        architecture=type(model.module or model.network).__name__,
        shape=ModelShape.of(model.network),
    )


def shape_of(empty: Any) -> ModelShape:
    """Find the shape that a transformers model on the meta device will have with its weights."""
    kind = empty.config.model_type
    with suppress(SteelyardError):
        return ModelShape.of(outline(empty, kind))
    text = empty.config.get_text_config(decoder=True)

    def first(*names: str) -> int:
        return next(filter(None, (getattr(text, name, None) for name in names)), 0)

    # Some families count their layers under a name of their own, or keep parallel streams.
    n_layers = first("decoder_layers", "num_layers", "num_hidden_layers")
    d_model = first("hidden_size") * (first("hc_mult", "hc_count", "altup_num_inputs") or 1)
    if not n_layers or not d_model:
        raise SteelyardError(f"A {kind} model has no one stack of layers, and so no site to patch.")
    return ModelShape(n_layers=n_layers, n_heads=0, d_model=d_model, d_head=0)


def _place(parent: Path, cell: Manifest) -> tuple[Path, Manifest | None]:
    """Find the method's subfolder and any manifest in it, skipping those that hold other cells."""
    same = {"task", "variable", "method", "model"}
    for number in count(1):
        target = parent / (safe_name(cell.method, keep="+") + (f"-{number}" if number > 1 else ""))
        if not os.path.lexists(target / FILE_NAME if is_folder(target) else target):
            break
        with suppress(SteelyardError):
            earlier = Manifest.load(target / FILE_NAME)
            # Heads cannot be scored beside other sites, and neither may replace the other.
            is_alike = _is_one_patch(earlier) == _is_one_patch(cell)
            if is_alike and earlier.model_dump(include=same) == cell.model_dump(include=same):
                return target, earlier
    return target, None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Make runs that train different layers side by side take turns at the manifest."""
    with ExitStack() as stack:
        with suppress(OSError):  # some network file systems have no locks
            stack.enter_context(FileLock(folder / ".lock"))
        try:
            yield
        finally:
            with suppress(OSError):  # leave no stray file in the submission
                (folder / ".lock").unlink()
