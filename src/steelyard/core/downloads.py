"""Downloading other people's files, pinned by commit or checksum, and finding copies here."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from platformdirs import user_cache_path

from steelyard.core.errors import DownloadError, SteelyardError, network_cause
from steelyard.core.files import as_path, file_hash, write_atomically

DATA_VARIABLE = "STEELYARD_DATA"


class RemoteFile(Protocol):
    """A file that can be downloaded."""

    @property
    def name(self) -> str:
        """The file's path under the data folder."""

    @property
    def url(self) -> str: ...

    def matches(self, folder: Path) -> Iterator[Path]:
        """Find the file's copies under `folder`."""

    def cached(self) -> Path | None: ...

    def download(self) -> Path: ...


@dataclass(frozen=True)
class HubFile:
    """A file of a hub repository at a commit. It shares the hub's cache and `HF_TOKEN`."""

    repo: str
    commit: str
    filename: str
    kind: str = "dataset"
    """The repository's type: `dataset` or `model`."""

    @property
    def name(self) -> str:
        return f"{self.repo}/{self.filename}"

    @property
    def url(self) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repo, self.filename, repo_type=self.kind, revision=self.commit)

    def matches(self, folder: Path) -> Iterator[Path]:
        # With no checksum to go by, `train.json` alone could be anything: ask for the whole name.
        return folder.rglob(self.name)

    def cached(self) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(
            self.repo, self.filename, repo_type=self.kind, revision=self.commit
        )
        return Path(found) if isinstance(found, str) else None

    def download(self) -> Path:
        from huggingface_hub import hf_hub_download

        return Path(
            hf_hub_download(self.repo, self.filename, repo_type=self.kind, revision=self.commit)
        )


@dataclass(frozen=True)
class WebFile:
    """A file at a plain address, known by its checksum."""

    name: str
    url: str
    sha256: str

    def matches(self, folder: Path) -> Iterator[Path]:
        return filter(self.is_copy, folder.rglob(Path(self.name).name))

    def cached(self) -> Path | None:
        path = _web_cache() / self.name
        return path if self.is_copy(path) else None

    def download(self) -> Path:
        import pooch

        path = _web_cache() / self.name
        pooch.retrieve(self.url, f"sha256:{self.sha256}", fname=path.name, path=path.parent)
        return path

    def is_copy(self, path: Path) -> bool:
        return path.is_file() and file_hash(path) == self.sha256


@dataclass(frozen=True)
class Dataset:
    """What `steelyard data` lists and fetches under one name."""

    files: Sequence[RemoteFile]
    credit: str


def data_folder() -> Path | None:
    """Give the folder that `STEELYARD_DATA` names, if it is set."""
    value = os.environ.get(DATA_VARIABLE)
    return as_path(value) if value else None


def locate(file: RemoteFile) -> Path | None:
    """Find a copy in the data folder, or else in the cache. Never uses the network."""
    return _in_data_folder(file) or file.cached()


def fetch(file: RemoteFile, instead: str = "run on the built-in items with --data starter") -> Path:
    """Give a local copy, downloading it if need be. An error advises doing `instead`."""
    return locate(file) or _download(file, instead)


def locate_all(files: Sequence[WebFile]) -> list[Path | None]:
    """Locate many files, with at most one walk of the data folder."""
    folder = data_folder()
    found = {file: folder / file.name for file in files} if folder else {}
    found = {file: path for file, path in found.items() if file.is_copy(path)}
    if folder and len(found) < len(files):
        wanted = defaultdict(list)
        for file in set(files) - set(found):
            wanted[Path(file.name).name].append(file)
        for parent, _, names in os.walk(folder):
            for name in wanted.keys() & names:
                path = Path(parent, name)
                found |= {file: path for file in wanted[name] if file.is_copy(path)}
    return [found.get(file) or file.cached() for file in files]


def fetch_all(files: Sequence[WebFile], instead: str) -> list[Path]:
    """Fetch many files, with at most one walk of the data folder."""
    found = zip(files, locate_all(files), strict=True)
    return [path or _download(file, instead) for file, path in found]


def store(file: RemoteFile) -> Path:
    """Fetch a file, and leave a copy in the data folder if one is set."""
    folder = data_folder()
    if folder is None:
        return fetch(file)
    if path := _in_data_folder(file):
        return path
    target = folder / file.name
    if target.exists():
        raise SteelyardError(f"{target} is not the pinned file. Move it away and fetch again.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SteelyardError(
            f"Cannot write to {DATA_VARIABLE} ({folder}): {error.strerror}."
        ) from error
    source = fetch(file)
    # Until a hub dataset has been listed, the format of a split's file is only a guess.
    target = target.with_suffix(source.suffix)
    write_atomically(target, source.read_bytes())
    return target


def explain(error: BaseException) -> str:
    """Give the cause of a failed download, which the hub's client wraps in general advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    response = getattr(error, "response", None)
    if response is not None:
        return f"the server answered {response.status_code}"
    return network_cause(error)


def _download(file: RemoteFile, instead: str) -> Path:
    try:
        return file.download()
    except Exception as error:  # the HTTP clients share no base class
        raise DownloadError(
            f"Cannot download {file.name} from {file.url} ({explain(error)}). "
            f"Without a network, set {DATA_VARIABLE} to a folder that holds {file.name}, "
            f"or {instead}."
        ) from error


def _in_data_folder(file: RemoteFile) -> Path | None:
    folder = data_folder()
    return min(file.matches(folder), default=None) if folder else None


def _web_cache() -> Path:
    return user_cache_path("steelyard")
