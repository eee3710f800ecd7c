"""Other people's files: downloads pinned by commit or checksum, and the files of a submission."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Protocol
from urllib.parse import quote, unquote, urlsplit

from platformdirs import user_cache_path

from steelyard.core.errors import DownloadError, SteelyardError, network_cause
from steelyard.core.files import StrPath, as_path, file_hash, is_folder, write_atomically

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


MAX_ENTRIES = 10_000

UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_HUB_PATH = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
    r"(?:/(?:tree|blob)/(?P<revision>refs/pr/\d+|[^/]+)(?:/(?P<folder>.+))?)?"
)


Reads = Callable[[PurePosixPath], bool]
"""Tells whether a file is of a kind that the benchmark reads."""


@dataclass(frozen=True)
class Source:
    """The files of a submission, wherever they are."""

    name: str
    """The folder, or the address of the hub's folder at its commit."""
    entries: Mapping[PurePosixPath, int | None]
    """The size of each file and None for each folder, without the hidden ones."""
    fetch: Callable[[PurePosixPath], Path]
    """Gives an entry's local path, after downloading it if need be."""
    commit: str | None = None


def list_source(source: StrPath, reads: Reads) -> Source:
    """List the files of a folder or a hub repository. Nothing is downloaded yet."""
    name, path = os.fspath(source), as_path(source)
    if name and is_folder(path):
        return Source(name, _checked(name, _walk(path, PurePosixPath(), ()), reads), path.joinpath)
    if name and os.path.lexists(path):
        raise SteelyardError(f"{name} is a file. A submission is a folder; unpack any archive.")
    return _on_hub(name, reads)


def names_repository(name: str, reads: Reads) -> bool:
    """Tell whether a name is a web address, or a hub id rather than a file's name."""
    return _is_url(name) or (not reads(PurePosixPath(name)) and bool(_HUB_PATH.fullmatch(name)))


def hub_address(name: str, endpoint: str, reads: Reads) -> tuple[str, str, PurePosixPath]:
    """Split an address into repository, revision and folder. Other hosts are refused."""
    path = name
    if _is_url(name):
        try:
            url = urlsplit(name.removeprefix(f"{endpoint}/"))
        except ValueError as error:
            raise SteelyardError(f"{name} is not an address: {error}.") from error
        if url.netloc.lower() not in ("", *_HUB_HOSTS):
            raise SteelyardError(f"{name} is not on the Hugging Face hub ({endpoint}).")
        path = url.path.strip("/")
    match = _HUB_PATH.fullmatch(path)
    if match is None and _is_url(name):
        raise SteelyardError(
            f"{name} is not a model repository's folder, such as "
            f"{endpoint}/OWNER/NAME/tree/main/FOLDER."
        )
    if match is None or not names_repository(name, reads):
        raise SteelyardError(f"There is no folder {name!r}.")
    revision, folder = unquote(match["revision"] or "main"), unquote(match["folder"] or "")
    return match["repo"], revision, PurePosixPath(folder)


def is_hidden(path: PurePosixPath) -> bool:
    """Tell whether a path is, or lies in, a dot file or macOS's archive folder."""
    return any(part.startswith(".") or part == "__MACOSX" for part in path.parts)


def _walk(
    root: Path, folder: PurePosixPath, above: tuple[Path, ...]
) -> Iterator[tuple[PurePosixPath, int | None]]:
    here = (root / folder).resolve()
    if here in above:  # a link to a parent
        return
    try:
        for child in sorted(here.iterdir()):
            path = folder / child.name
            if is_hidden(path):
                continue
            if child.is_dir():
                yield path, None
                yield from _walk(root, path, (*above, here))
            else:  # a pipe or a broken link counts as empty, and is never opened
                yield path, child.stat().st_size if child.is_file() else 0
    except OSError as error:
        raise SteelyardError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _on_hub(name: str, reads: Reads) -> Source:
    from huggingface_hub import HfApi, constants, hf_hub_download

    endpoint = constants.ENDPOINT
    repo, revision, folder = hub_address(name, endpoint, reads)
    try:
        info = HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=30)
    except Exception as error:  # the HTTP clients share no base class
        start = "Cannot read" if _is_url(name) else f"There is no folder {name}, nor can we read"
        raise DownloadError(
            f"{start} the repository {endpoint}/{repo} at {revision} ({explain(error)}). Check "
            "the name and the network, and set HF_TOKEN if it is private."
        ) from error

    def entries() -> Iterator[tuple[PurePosixPath, int | None]]:
        for file in info.siblings or ():
            path = PurePosixPath(file.rfilename)
            if folder in path.parents and not is_hidden(inner := path.relative_to(folder)):
                yield from ((parent, None) for parent in inner.parents[:-1])
                yield inner, file.size or 0

    def fetch(path: PurePosixPath) -> Path:
        try:
            return Path(hf_hub_download(repo, str(folder / path), revision=info.sha))
        except Exception as error:
            raise DownloadError(
                f"Cannot download {folder / path} from {endpoint}/{repo} ({explain(error)}). "
                "The files that did arrive are kept."
            ) from error

    listed = _checked(name, iter(dict(entries()).items()), reads)
    if not listed and folder.parts:
        raise SteelyardError(f"The repository {repo} has no folder {folder} at {revision}.")
    address = "/".join([endpoint, repo, "tree", str(info.sha), *map(quote, folder.parts)])
    return Source(address, listed, fetch, info.sha)


def _checked(
    name: str, entries: Iterator[tuple[PurePosixPath, int | None]], reads: Reads
) -> dict[PurePosixPath, int | None]:
    found = dict(islice(entries, MAX_ENTRIES + 1))
    if len(found) > MAX_ENTRIES:
        raise SteelyardError(
            f"{name} has more than the limit of {MAX_ENTRIES:,} files and folders. Name the "
            "submission's own folder."
        )
    # A stranger's names are printed, and must not be able to drive the terminal.
    shown = (str(path) for path, size in found.items() if size is None or reads(path))
    if odd := next(filter(UNPRINTABLE.search, shown), None):
        raise SteelyardError(f"The name {odd!r} in {name} is not plain text. Rename it.")
    return found


def _is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))
