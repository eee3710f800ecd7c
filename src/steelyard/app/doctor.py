"""What this machine has, and the datasets that Steelyard can download to it."""

import logging
import platform
import shutil
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import huggingface_hub
import psutil

from steelyard.agreement import catalogs as agreement
from steelyard.app.results import (
    CachedModel,
    DataListing,
    DataListingDetails,
    ListedFile,
    MachineCheck,
    MachineDetails,
)
from steelyard.causal import data as causal
from steelyard.core import downloads
from steelyard.core.downloads import Dataset, RemoteFile, WebFile, data_folder, locate
from steelyard.core.errors import DownloadError, choose
from steelyard.core.files import is_folder
from steelyard.core.progress import track
from steelyard.core.result import Provenance
from steelyard.humanlike import data as humanlike
from steelyard.robustness import data as robustness
from steelyard.tasks.loading import TASK_ALIASES, TASKS

_EXTRAS = {"cluster": "distributed", "postgresql": "psycopg"}
_WEIGHTS = (".safetensors", ".bin", ".pth")
_EXAMPLE_CIRCUIT = WebFile(
    "circuits/ioi-eap-ig.json",
    "https://raw.githubusercontent.com/hannamw/MIB-circuit-track/"
    "b759df34433c9e31043ba9e02908ce0bf20e894f/circuits/ioi-eap-ig.json",
    "2665ef9e7609f4ab9bf8235cd7351a8b54a22d73c463ad0cb3faa651b233d206",
)

DATASETS = {
    **{
        name: Dataset(list(task.official.values()), task.credit)
        for name, task in TASKS.built_in.items()
        if task.official
    },
    "example-circuit": Dataset([_EXAMPLE_CIRCUIT], "MIB-circuit-track, Apache-2.0 licence"),
    **causal.DATASETS,
    **robustness.DATASETS,
    **humanlike.DATASETS,
    **agreement.DATASETS,
}


def examine() -> MachineCheck:
    """Find the device, memory, sandbox, extras, and cached models and data. Uses no network."""
    import torch

    from steelyard.causal.sandbox.parent import why_unavailable
    from steelyard.models.devices import choose_device
    from steelyard.models.memory import available_memory

    cache, folder = Path(huggingface_hub.constants.HF_HUB_CACHE), data_folder()
    on_its_disk = next(path for path in (cache, *cache.absolute().parents) if is_folder(path))
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    problem = why_unavailable()
    details: MachineDetails = {
        "system": platform.platform(),
        "device": str(choose_device("auto")),
        "threads": torch.get_num_threads(),
        "gpus": [{"name": gpu.name, "memory": gpu.total_memory} for gpu in gpus],
        "memory": {"total": psutil.virtual_memory().total, "available": available_memory()},
        "sandbox": {"available": problem is None, "problem": problem},
        "extras": {name: find_spec(module) is not None for name, module in _EXTRAS.items()},
        "hub": {
            "cache": str(cache),
            "free": shutil.disk_usage(on_its_disk).free,
            "token": huggingface_hub.get_token() is not None,
            "offline": huggingface_hub.is_offline_mode(),
        },
        "models": sorted(_cached_models(cache), key=lambda model: model["name"].casefold()),
        "data_folder": {"path": str(folder), "exists": is_folder(folder)} if folder else None,
        "data": {
            name: {"files": len(data.files), "here": sum(bool(locate(f)) for f in data.files)}
            for name, data in DATASETS.items()
        },
    }
    provenance = Provenance(command="steelyard doctor")
    return MachineCheck(benchmark="doctor", scores={}, details=details, provenance=provenance)


def list_data() -> DataListing:
    """List every file that can be downloaded, and where it is here. Uses no network."""
    return _listing(list(DATASETS), locate)


def fetch_data(names: Sequence[str] = ()) -> DataListing:
    """Download these datasets, or all, into `STEELYARD_DATA` if it is set and else the cache."""
    chosen = [choose("dataset", name, DATASETS, TASK_ALIASES) for name in names or DATASETS]
    return _listing(chosen, downloads.store)


def can_fetch(name: str) -> bool:
    """Fetch a dataset, and tell whether that worked. It gives up at the first failed download."""
    import pooch

    absent = [file for file in DATASETS[name].files if locate(file) is None]
    if absent and huggingface_hub.is_offline_mode():
        return False
    pooch.get_logger().addFilter(_is_problem)  # or it logs two paths for each of many small files
    try:
        with track(f"Downloading {name}", len(absent), show=bool(absent)) as advance:
            for file in absent:
                downloads.fetch(file)
                advance(1)
    except DownloadError:
        return False
    finally:
        pooch.get_logger().removeFilter(_is_problem)
    return True


def _is_problem(record: logging.LogRecord) -> bool:
    return record.levelno > logging.INFO


def _listing(names: Sequence[str], find: Callable[[RemoteFile], Path | None]) -> DataListing:
    files: list[ListedFile] = [
        {
            "dataset": name,
            "name": file.name,
            "url": file.url,
            "path": str(path) if (path := find(file)) else None,
            "credit": DATASETS[name].credit,
        }
        for name in names
        for file in DATASETS[name].files
    ]
    folder = data_folder()
    details: DataListingDetails = {"folder": str(folder) if folder else None, "files": files}
    return DataListing(benchmark="data", scores={}, details=details, provenance=Provenance())


def _cached_models(cache: Path) -> Iterator[CachedModel]:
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
