"""What this machine has. Nothing here uses the network."""

import platform
import shutil
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import huggingface_hub
import psutil
import torch

from steelyard.app.data import DATASETS
from steelyard.causal.sandbox.bubblewrap import why_unavailable
from steelyard.core.downloads import data_folder, locate
from steelyard.core.files import is_folder
from steelyard.core.result import Provenance, Result
from steelyard.models.loading import default_device
from steelyard.models.memory import available_memory

_EXTRAS = {"cluster": "distributed", "postgresql": "psycopg"}
_WEIGHTS = (".safetensors", ".bin", ".pth")


def examine() -> Result:
    """The device, memory, sandbox, extras, and cached models and data, in `details`."""
    cache, folder = Path(huggingface_hub.constants.HF_HUB_CACHE), data_folder()
    on_its_disk = next(path for path in (cache, *cache.absolute().parents) if is_folder(path))
    problem = why_unavailable()
    details = {
        "system": platform.platform(),
        "device": str(default_device()),
        "threads": torch.get_num_threads(),
        "gpus": [_gpu(index) for index in range(torch.cuda.device_count())],
        "memory": {"total": psutil.virtual_memory().total, "available": available_memory()},
        "sandbox": {"available": problem is None, "problem": problem},
        "extras": {name: find_spec(module) is not None for name, module in _EXTRAS.items()},
        "hub": {
            "cache": str(cache),
            "free": shutil.disk_usage(on_its_disk).free,
            "token": huggingface_hub.get_token() is not None,
            "offline": huggingface_hub.is_offline_mode(),
        },
        "models": sorted(_models(cache), key=lambda model: model["name"].casefold()),
        "data_folder": folder and {"path": str(folder), "exists": is_folder(folder)},
        "data": {
            name: {"files": len(own.files), "here": sum(bool(locate(f)) for f in own.files)}
            for name, own in DATASETS.items()
        },
    }
    provenance = Provenance(command="steelyard doctor")
    return Result(benchmark="doctor", scores={}, details=details, provenance=provenance)


def _gpu(index: int) -> dict[str, Any]:
    card = torch.cuda.get_device_properties(index)
    return {"name": card.name, "memory": card.total_memory}


def _models(cache: Path) -> Iterator[dict[str, Any]]:
    try:
        repositories = huggingface_hub.scan_cache_dir(cache).repos
    except (huggingface_hub.errors.CacheNotFound, OSError, ValueError):
        return
    for repository in repositories:
        if repository.repo_type == "model":
            files = (file for revision in repository.revisions for file in revision.files)
            yield {
                "name": repository.repo_id,
                "bytes": repository.size_on_disk,
                "weights": any(file.file_name.endswith(_WEIGHTS) for file in files),
            }
