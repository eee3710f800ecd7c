"""Everything that Steelyard can download, and which of it is on this machine."""

from collections.abc import Callable, Sequence
from pathlib import Path

from steelyard.agreement import downloads as agreement
from steelyard.causal import downloads as causal
from steelyard.core.downloads import (
    DATA_VARIABLE,
    Dataset,
    RemoteFile,
    WebFile,
    data_folder,
    explain,
    fetch,
    locate,
    store,
)
from steelyard.core.errors import DownloadError, choose
from steelyard.core.result import Provenance, Result
from steelyard.core.view import Grid, View
from steelyard.humanlike import downloads as humanlike
from steelyard.robustness import downloads as robustness
from steelyard.tasks.loading import TASK_ALIASES, TASKS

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


def list_data() -> Result:
    """Every file and where it is, without using the network."""
    return _inventory(list(DATASETS), locate)


def fetch_data(names: Sequence[str] = ()) -> Result:
    """Download these datasets, or all, into `STEELYARD_DATA` if it is set and else the cache."""
    chosen = [choose("dataset", name, DATASETS, TASK_ALIASES) for name in names or DATASETS]
    return _inventory(chosen, store)


def why_missing(name: str) -> str | None:
    """None once the dataset is on this machine. It gives up at the first failed download."""
    from huggingface_hub import is_offline_mode

    absent = [file for file in DATASETS[name].files if locate(file) is None]
    if absent and is_offline_mode():
        return f"{absent[0].name} is not on this machine, and HF_HUB_OFFLINE is set"
    try:
        for file in absent:
            fetch(file)
    except DownloadError as error:
        return f"{file.url} cannot be reached ({explain(error)})"
    return None


def view(result: Result) -> View:
    files, folder = result.details["files"], result.details["folder"]
    rows = [[file["dataset"], file["name"], file["path"] or "not downloaded"] for file in files]
    credits = " ".join(dict.fromkeys(f"{file['dataset']}: {file['credit']}." for file in files))
    grid = Grid("Files", ["Dataset", "File", "On this machine"], rows, credits, numeric=False)
    return View("Data", f"{DATA_VARIABLE} is {folder or 'not set'}", [grid])


def _inventory(names: Sequence[str], find: Callable[[RemoteFile], Path | None]) -> Result:
    files = [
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
    details = {"folder": str(folder) if folder else None, "files": files}
    return Result(benchmark="data", scores={}, details=details, provenance=Provenance())
