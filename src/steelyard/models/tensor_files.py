"""Reading pickles and `torch.save` files as plain data and tensors, without running code."""

import io
import pickle
import pickletools
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath, as_path, read_bytes

MAX_MB = 1024
MAX_STEPS = 250_000  # of a pickle; a tensor takes about 40, and a name 2
_SPARE_MB = 64

# torch.save's older format is a run of pickles, the first being this number.
_LEGACY_MARK = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)
_LEGACY_PICKLES = 5

StandIns = Mapping[str, Any]
"""Maps `module.name` to the function or constant that a pickle gets in its place."""

_TORCH_DTYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool")


def load_plain(path: StrPath, *, limit_mb: int) -> Any:
    """Read the containers, numbers and text in a pickle file. Nothing that it names is imported.

    NumPy scalars become Python's, torch's dtypes and devices become their names, and a
    TransformerLens config becomes a dict. Anything else is refused.
    """
    data = read_bytes(as_path(path), limit_mb=limit_mb)
    try:
        return unpickle(data)
    except SteelyardError as error:
        raise SteelyardError(f"{path}: {error}") from error


def unpickle(data: bytes, stand_ins: StandIns | None = None) -> Any:
    """Read a pickle from bytes, as `load_plain` does. `stand_ins` allow more than plain data."""
    try:
        # The unpickler allocates whatever a length or a memo index asks for, so check them first.
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name.endswith("PUT") and isinstance(argument, int) and argument > len(data):
                raise pickle.UnpicklingError("memo index out of range")
        return _Unpickler(data, {**_PLAIN, **(stand_ins or {})}).load()
    except SteelyardError:
        raise
    except Exception as error:  # damage shows as almost any kind of error
        raise SteelyardError("The file is truncated or is not a pickle.") from error


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, stand_ins: StandIns) -> None:
        super().__init__(io.BytesIO(data))
        self._stand_ins = stand_ins

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is handed, so each gets an object of its own.
        if (module.partition(".")[0], name) == ("transformer_lens", "HookedTransformerConfig"):
            return type(name, (_Fields,), {})
        if f"{module}.{name}" not in self._stand_ins:
            raise SteelyardError(
                f"The pickle asks for {quote(f'{module}.{name}', 100)}, which is not plain data. "
                "It was not opened, since that could run code."
            )
        found = self._stand_ins[f"{module}.{name}"]
        return (lambda *arguments: found(*arguments)) if callable(found) else found


class _Fields(dict[str, Any]):
    """An object's attributes, without its class."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.update(state)


class _NumberType:
    """A NumPy dtype. The real one would take any state, such as that of an array of objects."""

    def __init__(self, code: str, *flags: bool) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biuf":
            raise SteelyardError(f"The pickle holds NumPy data of type {self.dtype}, not numbers.")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


def _scalar(kind: _NumberType, data: bytes) -> float:
    return np.frombuffer(data, kind.dtype).item()


def _device(kind: str, index: int | None = None) -> str:
    return kind if index is None else f"{kind}:{index}"


def _latin1(text: str, encoding: str) -> bytes:
    """Protocol 2 writes bytes as a call to `encode`."""
    return text.encode("latin1")


_PLAIN: dict[str, Callable[..., Any] | str] = {
    "_codecs.encode": _latin1,
    "collections.OrderedDict": OrderedDict,
    "numpy.dtype": _NumberType,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "torch.device": _device,
    **{f"torch.{name}": name for name in _TORCH_DTYPES},
}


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
