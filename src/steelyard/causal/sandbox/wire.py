"""Messages between parent and child: two lengths, then JSON, then tensors as safetensors."""

import json
import struct
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import safetensors.torch
from torch import Tensor

SCRATCH_BYTES = 2**28
"""The size of the child's /tmp, and of any file that it writes. Both sides enforce it."""
MAX_JSON_BYTES = 2**24
MAX_TENSOR_BYTES = 2**31

_LENGTHS = struct.Struct("<QQ")


class WireMessage(NamedTuple):
    """Holds a message's JSON fields and its tensors."""

    fields: dict[str, Any]
    tensors: Mapping[str, Tensor] = {}


def send(pipe: IO[bytes], message: WireMessage) -> None:
    """Write a message and flush the pipe."""
    text = json.dumps(message.fields, default=str).encode()
    # A copy of each, since safetensors refuses tensors that share memory.
    apart = {name: x.detach().cpu().contiguous().clone() for name, x in message.tensors.items()}
    data = safetensors.torch.save(apart) if apart else b""
    pipe.writelines([_LENGTHS.pack(len(text), len(data)), text, data])
    pipe.flush()


def receive(pipe: IO[bytes]) -> WireMessage:
    """Read a message. Raise EOFError if the other side has gone, and ValueError for damage."""
    n_text, n_data = _LENGTHS.unpack(_read(pipe, _LENGTHS.size))
    if n_text > MAX_JSON_BYTES or n_data > MAX_TENSOR_BYTES:
        raise ValueError("the message is too long")
    text, data = _read(pipe, n_text), _read(pipe, n_data)
    try:
        return WireMessage({**json.loads(text)}, safetensors.torch.load(data) if data else {})
    except Exception as error:  # damage shows as almost any kind of error
        raise ValueError("the message is damaged") from error


def _read(pipe: IO[bytes], size: int) -> bytes:
    data = pipe.read(size)
    if len(data) < size:
        raise EOFError
    return data
