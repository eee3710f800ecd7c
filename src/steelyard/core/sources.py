"""Listing and fetching a submission's files, from a folder or a repository on the hub."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote, urlsplit

from steelyard.core.downloads import explain
from steelyard.core.errors import DownloadError, SteelyardError
from steelyard.core.files import StrPath, as_path, is_folder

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
