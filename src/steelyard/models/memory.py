"""Measuring free memory, budgeting it for a batch, and allocating large buffers."""

import ctypes
import math
import mmap
import platform
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from steelyard.models.decoder import Model

_LEAST_CPU_CAP = 256 * 2**20

# A container's limit and its usage, in cgroup v2 and v1. psutil reports the host's memory.
_CGROUP_FILES = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    (
        "/sys/fs/cgroup/memory/memory.limit_in_bytes",
        "/sys/fs/cgroup/memory/memory.stat",
        "total_rss",
    ),
)


def batch_budget(model: Model) -> int:
    """Return the bytes that one batch's activations may use: half of what is free.

    Main memory is shared with the user's other work and larger batches gain little there, so off
    CUDA the budget is also at most one and a half times the size of the weights.
    """
    device = model.decoder.device
    half = free_memory(device) // 2
    if device.type == "cuda":
        return half
    return min(half, max(model.decoder.n_bytes * 3 // 2, _LEAST_CPU_CAP))


def free_memory(device: torch.device) -> int:
    """Return the free bytes of a device, counting what torch has cached but is not using."""
    if device.type != "cuda":
        return available_memory()
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def available_memory() -> int:
    """Return the free bytes of main memory, within a container's limit."""
    available = psutil.virtual_memory().available
    for limit, statistics, counter in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # no such cgroup, or a limit of "max"
            used = dict(line.split() for line in Path(statistics).read_text().splitlines())
            available = min(available, int(Path(limit).read_text()) - int(used[counter]))
    return max(available, 0)


def scratch(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Allocate an uninitialised buffer. NumPy asks Linux for huge pages, to spare page faults."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    buffer = np.empty(math.prod(shape) * dtype.itemsize + 64, dtype=np.uint8)
    start = -buffer.ctypes.data % 64  # torch's own alignment, a cache line
    return torch.from_numpy(buffer[start : start - 64]).view(dtype).view(shape)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Allocate zeros. On a CPU, only the pages that are later written take up memory."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # only Linux has huge pages to ask for
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def release_freed_memory() -> None:
    """Give back to the system the freed memory that glibc would keep in its heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
