"""Choosing a device and a dtype, and refusing weights that cannot fit there."""

import sys

import psutil
import torch

from steelyard.core.errors import SteelyardError, choose, first_line
from steelyard.core.progress import note
from steelyard.models import memory
from steelyard.models.decoder import Model
from steelyard.models.memory import spelled

BALANCED = "balanced"
"""The name of all CUDA cards together, each with an equal share of the layers."""

_DTYPES = ("float32", "bfloat16", "float16", "float64")
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp64": "float64"}


def choose_dtype(name: str | torch.dtype | None) -> torch.dtype:
    """Return the named dtype; float32 by default."""
    return getattr(torch, choose("dtype", spelled(name or "float32"), _DTYPES, _DTYPE_ALIASES))


def choose_device(
    name: str | torch.device | None, dtype: torch.dtype = torch.float32
) -> torch.device:
    """Return the named device after checking that it works, or for `balanced` the first card.

    `auto` takes a CUDA card, then Apple's MPS if it has the dtype, then the CPU.
    """
    if name in (None, "auto"):
        has_mps = torch.backends.mps.is_available() and dtype != torch.float64
        return torch.device("cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu")
    if str(name).startswith("mps") and dtype == torch.float64:
        raise SteelyardError("Apple's MPS has no float64. Use --dtype float32 or --device cpu.")
    if name == BALANCED:
        if not (found := cards()):
            raise SteelyardError("--device balanced spreads a model over CUDA cards; none is here.")
        return found[0]
    try:
        probe = torch.zeros(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise SteelyardError(f"Cannot use the device {str(name)!r}: {first_line(error)}") from error
    return probe.device


def cards() -> list[torch.device]:
    """List the CUDA cards that this process can see."""
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def device_name(model: Model) -> str:
    """Return the `--device` that puts a loaded model where it is."""
    weights = model.module.parameters() if model.module is not None else []
    is_spread = len({weight.device for weight in weights if weight.is_cuda}) > 1
    return BALANCED if is_spread else str(model.network.device)


def require_room(
    name: str,
    n_parameters: int,
    devices: list[torch.device],
    dtype: torch.dtype,
    stored: torch.dtype | None,
) -> None:
    """Refuse weights that cannot fit on some devices together, and say what would hold them.

    Args:
        stored: the checkpoint's dtype, if it is known. In that one a CPU may read weights from
            their files as it needs them, so there is only a note.
    """

    def fits(places: list[torch.device], kind: torch.dtype) -> bool:
        return n_parameters * kind.itemsize <= sum(map(_room, places))

    if fits(devices, dtype):
        return
    places = {"": devices}
    if devices[0].type == "cuda" and len(cards()) > len(devices):
        places[f"--device {BALANCED}"] = cards()
    if devices[0].type != "cpu":
        places["--device cpu"] = [torch.device("cpu")]
    ways = []
    for flag, place in places.items():
        if kind := next(
            (k for k in (dtype, torch.float32, torch.bfloat16) if fits(place, k)), None
        ):
            ways.append(f"{flag} {f'--dtype {spelled(kind)}' * (kind != dtype)}".strip())
    advice = f"They would fit with {', or with '.join(ways)}."
    if not ways:
        least = f"{n_parameters * 2 / 1e9:,.1f} GB"
        advice = f"No dtype fits, as bfloat16 takes {least}. Use a smaller model or more memory."
    message = (
        f"The weights of {name} take {n_parameters * dtype.itemsize / 1e9:,.1f} GB in "
        f"{spelled(dtype)}, and there is room for {sum(map(_room, devices)) / 1e9:,.1f} GB on "
        f"{' and '.join(map(str, devices))}. {advice}"
    )
    if devices[0].type != "cpu" or stored not in (None, dtype):
        raise SteelyardError(message)
    note(
        f"{message} Trying to read them from disk as they are needed, which is slow. If they must "
        "be converted, or their experts joined, the system may end this process."
    )


def _room(device: torch.device) -> float:
    """Return the most bytes of weights that a device can take, however slowly they then run."""
    if device.type == "cuda":
        return memory.free_memory(device)
    if device.type not in ("cpu", "mps"):
        return float("inf")
    if sys.platform == "darwin":  # macOS makes room by compressing and swapping other programs
        return psutil.virtual_memory().total
    return memory.available_memory() + psutil.swap_memory().free
