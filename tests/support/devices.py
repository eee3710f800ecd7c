"""Two simulated accelerators, which compute on the CPU but are as strict as real ones.

They are torch's spare `privateuseone` device, named `card`. Their tensors are plain ones whose
memory is the CPU's under another label, so views, parameters and autograd are torch's own. They
show where tensors are put, and nothing of a real card's rounding or speed. Unlike on CUDA,
`module.to` gives tied weights a copy each.

Torch cannot forget a device, so outside `simulated` it still knows the name, but finds no card.
"""

import ctypes
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.utils import backend_registration, dlpack

KIND = "card"
CPU = torch.device("cpu")
_DLPACK_TYPES = {"cpu": 1, KIND: 12}
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# The CPU's own kernels serve for these, since they touch no numbers.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_VIEWS |= {"set_", "is_set_to"}
# These have no CPU kernel of their own, and ask any other device for one.
_ALSO = ["aten::_copy_from", "aten::convolution", "aten::convolution_backward"]
_TAKE_CPU_INDICES = {"index", "_index_put_impl_"}
_SHAPED_BY_DATA = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "repeat_interleave"}
_TAKE_CPU_SCALARS = {"_index_put_impl_", "fill_", "masked_fill_", "index_fill_", "where"}

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass
class Cards:
    """The two devices and their rules, which may be changed at any time."""

    float64: bool = True
    """False refuses float64, as MPS does. Torch then prints a tensor only after `.cpu()`."""
    missing: tuple = ()
    """Operators that raise NotImplementedError, such as "linalg_qr"."""
    memory: float = float("inf")
    """The bytes that each device holds. More raises torch.OutOfMemoryError."""
    used: list = field(default_factory=lambda: [0, 0])
    peak: list = field(default_factory=lambda: [0, 0])
    refusals: int = 0
    """How often memory has run out."""
    launches: int = 0
    """How many operations have run on a card, not counting views."""
    waits: Counter = field(default_factory=Counter)
    """By operation, how often a real card would have made the host wait for it."""
    first: torch.device = field(default_factory=lambda: torch.device(KIND, 0))
    second: torch.device = field(default_factory=lambda: torch.device(KIND, 1))

    def check_dtype(self, tensor):
        if tensor.dtype == torch.float64 and not self.float64:
            raise TypeError("Cannot convert a card's tensor to float64.")

    def allocate(self, tensor, device):
        """Put a new CPU tensor on a device, and count its bytes for as long as it lives."""
        self.check_dtype(tensor)
        storage, index = tensor.untyped_storage(), device.index
        if self.used[index] + storage.nbytes() > self.memory:
            self.refusals += 1
            raise torch.OutOfMemoryError(f"{device} is out of memory.")
        self._count(index, storage.nbytes())
        weakref.finalize(storage, self._count, index, -storage.nbytes())
        return _relabelled(tensor, device)

    def _count(self, index, n_bytes):
        self.used[index] += n_bytes
        self.peak[index] = max(self.peak[index], self.used[index])


_active = []


@contextmanager
def simulated(**rules):
    """Give `Cards` with these rules. Outside the block, their tensors cannot be used."""
    _register()
    _active.append(Cards(**rules))
    try:
        with (
            mock.patch.object(torch.autograd, "_engine_run_backward", _backward_here),
            mock.patch.object(torch.UntypedStorage, "clone", _cloned),
            mock.patch.object(Tensor, "new_tensor", _new_tensor),
            mock.patch.object(torch.accelerator, "empty_cache"),
        ):
            yield _active[-1]
    finally:
        _active.pop()


@cache
def _register():
    backend = SimpleNamespace(
        is_available=lambda: bool(_active),
        is_initialized=lambda: True,
        device_count=lambda: 2 if _active else 0,
        current_device=lambda: 0,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # Random numbers come from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device: None,
        set_rng_state=lambda state, device: None,
        _is_in_bad_fork=lambda: False,
    )
    backend_registration._setup_privateuseone_for_python_backend(KIND, backend)
    library = torch.library.Library("aten", "IMPL")
    for name in [*torch._C._dispatch_get_registrations_for_dispatch_key("CPU"), *_ALSO]:
        if name.startswith("aten::") and not torch._C._dispatch_has_kernel_for_dispatch_key(
            name, "CompositeImplicitAutograd"
        ):
            base, _, overload = name.removeprefix("aten::").partition(".")
            library.impl(name, partial(_kernel, base, overload), "PrivateUse1")
    return library  # the cache keeps it, and so the kernels, alive


def _relabelled(tensor, device):
    """Return the same memory as a tensor of another device."""
    capsule = dlpack.to_dlpack(tensor)
    # A DLTensor starts with the data's address, then the device's type and index.
    label = (ctypes.c_int32 * 2).from_address(_capsule_pointer(capsule, b"dltensor") + 8)
    label[:] = _DLPACK_TYPES[device.type], device.index or 0
    return torch._C._from_dlpack(capsule)


def _backward_here(*args, **kwargs):
    """Autograd has a thread for each device that existed at its first use, so none for ours."""
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.graph._engine_run_backward(*args, **kwargs)


def _cloned(storage):
    """Copy a storage for `deepcopy`. Torch would ask an allocator, which Python cannot give it."""
    empty = torch.empty(storage.nbytes(), dtype=torch.uint8, device=storage.device)
    return empty.untyped_storage().copy_(storage)


def _new_tensor(like, data, **options):
    """Torch would make `like`'s device the current one, which it cannot do for ours."""
    return torch._C.TensorBase.new_tensor(like, data, **{"device": like.device} | options)


def _on_cpu(tensor):
    return tensor if tensor.is_cpu else _relabelled(tensor, CPU)


def _each_tensor(function, value):
    """As torch's `tree_map_only`, which takes longer than the operations themselves."""
    if isinstance(value, tuple | list):
        return type(value)([_each_tensor(function, part) for part in value])
    return function(value) if isinstance(value, Tensor) else value


def _kernel(name, overload, *args, **kwargs):
    op, cards = getattr(getattr(torch.ops.aten, name), overload or "default"), _active[-1]
    if name in _VIEWS:
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    if name in cards.missing:
        raise NotImplementedError(f"The operator 'aten::{name}' is not implemented for {KIND}.")
    cards.launches += not name.startswith(("empty", "resize"))
    if _makes_the_host_wait(name, args):
        cards.waits[name] += 1
    if name == "_copy_from":
        cards.check_dtype(args[1])  # MPS cannot convert to float64 on the way to the CPU either
        _on_cpu(args[1]).copy_(_on_cpu(args[0]))
        return args[1]
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"Expected a '{KIND}' device type for generator but found 'cpu'")
    device, given = _device_of(name, op, args, kwargs), {}

    def unwrap(tensor):
        # An empty tensor may be an output that is yet to be sized, which borrowed memory cannot be.
        own = _on_cpu(tensor) if tensor.numel() else torch.empty(tensor.shape, dtype=tensor.dtype)
        given[id(own)] = own, tensor
        return own

    def wrap(result):
        if id(result) not in given:
            return cards.allocate(result, device)
        _, tensor = given[id(result)]
        if result.shape != tensor.shape:
            tensor.set_(cards.allocate(result.clone(), device))
        return tensor

    if overload.startswith("Tensor") and not torch._C._should_allow_numbers_as_tensors(
        name
    ):  # as in x % 2
        types = (str(argument.type) for argument in op._schema.arguments)
        args = [torch.as_tensor(x) if next(types) == "Tensor" else x for x in args]
    kwargs = {k: CPU if k == "device" else _each_tensor(unwrap, v) for k, v in kwargs.items()}
    return _each_tensor(wrap, op(*_each_tensor(unwrap, args), **kwargs))


def _makes_the_host_wait(name, args):
    """A copy to or from the host does, and so does a result whose shape depends on the data."""
    if name in ("_copy_from", "copy_"):
        return args[0].is_cpu != args[1].is_cpu
    if name in _TAKE_CPU_INDICES:
        return any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in args[1])
    return name in _SHAPED_BY_DATA


def _device_of(name, op, args, kwargs):
    """Return the device that an operation runs on. Like CUDA, refuse tensors from any other."""
    if name in _TAKE_CPU_INDICES:
        args = (args[0], [i for i in args[1] if i is not None and not i.is_cpu], *args[2:])
    takes_scalars, tensors = name in _TAKE_CPU_SCALARS or torch.Tag.pointwise in op.tags, []
    _each_tensor(tensors.append, [args, *kwargs.values()])
    devices = {x.device for x in tensors if not (takes_scalars and x.is_cpu and x.dim() == 0)}
    if name.endswith("_"):
        devices.add(tensors[0].device)
    if len(devices) > 1:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found "
            f"{' and '.join(sorted(map(str, devices)))} in {name}."
        )
    return devices.pop() if devices else torch.device(KIND, kwargs["device"].index or 0)
