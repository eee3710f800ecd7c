"""Reading tensors from `torch.save` or `pickle.dump` onto the CPU, without running code."""

import io
import pickle
import pickletools
import warnings
import zipfile
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from steelyard.core.errors import SteelyardError
from steelyard.core.files import StrPath, as_path, read_bytes
from steelyard.core.pickles import unpickle

MAX_MB = 1024
MAX_STEPS = 250_000  # of a pickle; a tensor takes about 40, and a name 2
_SPARE_MB = 64

# torch.save's older format is a run of pickles, the first being this number.
_LEGACY_MARK = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_LEGACY_PICKLES = 5


def load_pickle(path: StrPath) -> Any:
    """Read a file of plain data and tensors, whichever device they were saved on."""
    data = read_bytes(as_path(path), limit_mb=MAX_MB)
    try:
        if data.startswith((b"PK", _LEGACY_MARK)):
            return load_saved(data)
        return unpickle(data, _TENSOR_PARTS)
    except SteelyardError as error:
        raise SteelyardError(f"{path}: {error}") from error


def load_saved(data: bytes, other_way: str = "") -> Any:
    """Read what `torch.save` wrote. `other_way` extends the advice for a file that holds code."""
    try:
        _check_size(data)
        with warnings.catch_warnings(action="ignore"):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except SteelyardError:
        raise
    except pickle.UnpicklingError as error:
        raise SteelyardError(
            "The file is a pickle of more than plain tensors, and opening it could run code. "
            f"Save a dict of tensors with torch.save{other_way}."
        ) from error
    except Exception as error:  # damage shows as almost any kind of error
        raise SteelyardError("The file is truncated or is not a .pt file.") from error


def _check_size(data: bytes) -> None:
    """Refuse a file that would take far more memory than its size, before any of it is built."""
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        # torch.save does not compress, so this leaves room only for a file that was zipped again.
        limit_mb = min(MAX_MB, len(data) // 2**20 + _SPARE_MB)
        if sum(member.file_size for member in archive.infolist()) > limit_mb * 2**20:
            raise SteelyardError(f"The file unpacks to more than the limit of {limit_mb} MB.")
        pickles = [
            archive.read(m) for m in archive.infolist() if m.filename.lower().endswith("pkl")
        ]
    else:
        pickles = [data]
    steps = chain.from_iterable(map(_steps, pickles))
    for number, (opcode, argument, _) in enumerate(steps):
        if number > MAX_STEPS:
            raise SteelyardError(
                f"The file holds more than the limit of {MAX_STEPS:,} items beside its tensors."
            )
        # torch allows this one, and it fills as much memory as it is asked to.
        if opcode.name == "GLOBAL" and str(argument).endswith("bytearray"):
            raise pickle.UnpicklingError("bytearray")


def _steps(data: bytes) -> Iterator[tuple[pickletools.OpcodeInfo, Any, int | None]]:
    stream = io.BytesIO(data)
    for _ in range(_LEGACY_PICKLES):
        if stream.tell() < len(data):
            yield from pickletools.genops(stream)


def _storage(data: bytes) -> Tensor:
    """Read a pickled tensor's numbers: a nested saved file, which torch would open unrestricted."""
    storage = load_saved(data)
    with warnings.catch_warnings(action="ignore"):  # torch still pickles its deprecated storages
        return torch.empty(0, dtype=storage.dtype).set_(storage)


def _tensor(
    storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *autograd: Any
) -> Tensor:
    return storage.as_strided(shape, strides, offset)


def _parameter(tensor: Tensor, *autograd: Any) -> Tensor:
    return tensor


_TENSOR_PARTS = {
    "torch.storage._load_from_bytes": _storage,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
}
