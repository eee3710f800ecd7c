"""A model's files without its weights, from a folder or from the hub."""

import os
from dataclasses import dataclass
from pathlib import Path

from steelyard.core.downloads import explain
from steelyard.core.errors import DownloadError, SteelyardError, quote
from steelyard.core.files import as_path, is_folder

# Configurations, indexes, vocabularies and chat templates; never weights or code.
_SMALL = (".json", ".txt", ".model", ".jinja", ".tiktoken", "README.md")
_MAX_BYTES = 100 * 2**20


@dataclass(frozen=True)
class Repository:
    name: str
    files: frozenset[str]
    """The names at its top level."""
    folder: Path | None
    """Holds at least the small files. None if access to them was refused."""
    commit: str | None = None
    """None for a user's folder."""
    private: bool = False
    gated: bool = False
    parameters: int | None = None
    """As the hub counts them in the safetensors files."""


def open_repository(name: str, revision: str | None) -> Repository:
    path = as_path(name)
    if not os.path.lexists(path):
        return _from_hub(name, revision)
    if not is_folder(path):
        raise SteelyardError(f"{name} is a file. Name the model's folder.")
    if revision is not None:
        raise SteelyardError(f"{name} is a folder, so it has no revision to choose.")
    try:
        return Repository(name, frozenset(f.name for f in path.iterdir() if f.is_file()), path)
    except OSError as error:
        raise SteelyardError(f"Cannot read {name}: {error.strerror}.") from error


def _from_hub(name: str, revision: str | None) -> Repository:
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HFValidationError

    try:
        info = HfApi().model_info(name, revision=revision, files_metadata=True, timeout=30)
        sizes = {f.rfilename: f.size or 0 for f in info.siblings or () if "/" not in f.rfilename}
        small = [file for file in sizes if file.endswith(_SMALL) and sizes[file] <= _MAX_BYTES]
        folder = _download(name, info.sha, small)
    except HFValidationError as error:
        raise SteelyardError(
            f"The model {quote(name, 200)} is neither a folder nor a hub id."
        ) from error
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        at = f" at revision {revision}" if revision else ""
        raise DownloadError(
            f"Cannot read {name}{at} on the hub ({explain(error)}). Check the name and the "
            "network. If it is private or gated, it cannot be submitted; set HF_TOKEN to run the "
            "other checks."
        ) from error
    return Repository(
        name,
        frozenset(sizes),
        folder,
        commit=info.sha or revision or "main",
        private=bool(info.private),
        gated=bool(info.gated) or (folder is None and bool(small)),
        parameters=info.safetensors.total if info.safetensors else None,
    )


def _download(name: str, commit: str | None, files: list[str]) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import GatedRepoError

    try:
        paths = [Path(hf_hub_download(name, file, revision=commit)) for file in files]
    except GatedRepoError:
        return None
    return paths[0].parent if paths else None
