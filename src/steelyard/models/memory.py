"""A device's memory: how much is free, how to take it cheaply, and what to say when it runs out."""

import ctypes
import errno
import math
import mmap
import platform
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from steelyard.core.errors import SteelyardError

# Only a card's own allocator raises torch.OutOfMemoryError. These are plain RuntimeErrors.
_OUT_OF_MEMORY = (
    "out of memory",  # CUDA's driver, and MPS
    "Invalid buffer size",  # MPS, for one tensor that is too large
    "DefaultCPUAllocator",
    "std::bad_alloc",
    "_STATUS_ALLOC_FAILED",  # cuBLAS, cuSOLVER and cuDNN
)

# A container's limit and its usage, in cgroup v2 and v1. psutil reports the host's memory.
_CGROUP_FILES = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
    (
        "/sys/fs/cgroup/memory/memory.limit_in_bytes",
        "/sys/fs/cgroup/memory/memory.stat",
        "total_rss",
    ),
)


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error means that memory ran out, on any kind of device."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)


def spelled(dtype: str | torch.dtype) -> str:
    """Write a dtype as `--dtype` takes it."""
    return str(dtype).removeprefix("torch.")


def not_even_one(item: str, device: torch.device, dtype: torch.dtype, *ways: str) -> SteelyardError:
    """Return the error for a batch of one `item` that ran out of memory, with what to change.

    Args:
        ways: the caller's own advice, such as "a lower --max-new-tokens".
    """
    return SteelyardError(
        f"Not even one {item} fits in the memory of {device} beside the weights, in "
        f"{spelled(dtype)}. {ways_out(device, dtype, *ways, 'shorter prompts')}"
    )


def ways_out(device: torch.device, dtype: torch.dtype, *ways: str) -> str:
    """Return a sentence on how to need less memory, leaving out what is already in use."""
    advice = []
    if dtype.itemsize > 2:
        advice.append("--dtype float32" if dtype == torch.float64 else "--dtype bfloat16")
    # A model that is spread already has weights on the second card.
    if (
        device.type == "cuda"
        and torch.cuda.device_count() > 1
        and not torch.cuda.memory_allocated(1)
    ):
        advice.append("--device balanced")
    if device.type != "cpu":
        advice.append("--device cpu")
    advice += [*ways, "a smaller model"]
    return f"Try {', '.join(advice)}, or end other programs that use that memory."


def free_memory(device: torch.device) -> int:
    """Return the free bytes of a device, counting what torch has cached but is not using."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if device.type == "mps":
        # Apple's GPU uses main memory, of which Metal allows it a share.
        used = torch.mps.current_allocated_memory()
        cached = torch.mps.driver_allocated_memory() - used
        return max(min(torch.mps.recommended_max_memory() - used, available_memory() + cached), 0)
    return available_memory()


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
