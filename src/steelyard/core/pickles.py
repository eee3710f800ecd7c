"""Reading a pickle as plain data. What it names is never imported, let alone run."""

import io
import pickle
import pickletools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from steelyard.core.errors import SteelyardError, quote
from steelyard.core.files import StrPath, as_path, read_bytes

MAX_MB = 256

StandIns = Mapping[str, Any]
"""Maps `module.name` to the function or constant that a pickle gets in its place."""

_TORCH_DTYPES = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool")


def load_pickle(path: StrPath, stand_ins: StandIns | None = None, *, limit_mb: int = MAX_MB) -> Any:
    """Read the containers, numbers and text in a pickle file.

    NumPy scalars become Python's, torch's dtypes and devices become their names, and a
    TransformerLens config becomes a dict. Anything else needs one of `stand_ins`.
    """
    data = read_bytes(as_path(path), limit_mb=limit_mb)
    try:
        return unpickle(data, stand_ins)
    except SteelyardError as error:
        raise SteelyardError(f"{path}: {error}") from error


def unpickle(data: bytes, stand_ins: StandIns | None = None) -> Any:
    """Read a pickle from bytes, as `load_pickle` does from a file."""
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
