"""The names of the splits, and the files that hold one in a folder or in a hub repository."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from steelyard.core.downloads import HubFile
from steelyard.core.errors import SteelyardError, choose
from steelyard.core.files import StrPath, as_path, is_folder
from steelyard.core.tables import SUFFIXES

SPLITS = ("train", "validation", "test")
_ALIASES = {"dev": "validation", "val": "validation", "valid": "validation"}


def choose_split(name: str) -> str:
    return choose("split", name, SPLITS, _ALIASES)


def local_files(data: StrPath) -> list[Path]:
    """The user's files that `data` stands for, in any split."""
    path = as_path(data)
    if not is_folder(path):
        return [path]
    return [file for split in SPLITS for files in _candidates(path, split) for file in files]


def has_split(folder: Path, split: str) -> bool:
    return any(_candidates(folder, split))


def split_files(folder: Path, split: str) -> list[Path]:
    whole, shards = _candidates(folder, split)
    if len(whole) + bool(shards) > 1:
        found = ", ".join(path.name for path in whole + shards)
        raise SteelyardError(f"{folder} has several {split} files ({found}). Name one of them.")
    if not whole and not shards:
        raise SteelyardError(
            f"{folder} has no file for the {split} split, such as {split}.jsonl or {split}.csv."
        )
    return whole or shards


@dataclass(frozen=True)
class HubSplit:
    """The file of a hub dataset that holds a split: `<split>.jsonl`, or what its listing shows."""

    repo: str
    commit: str
    split: str
    config: str = ""
    """The folder of the dataset's configuration, if it has several."""
    filename: str = ""
    """The file's path in the repository, where it is known. It is tried first."""

    @property
    def name(self) -> str:
        return self._files[0].name

    @property
    def url(self) -> str:
        return self._files[0].url

    def matches(self, folder: Path) -> Iterator[Path]:
        copies = (root / file.filename for root in folder.rglob(self.repo) for file in self._files)
        return filter(Path.is_file, copies)

    def cached(self) -> Path | None:
        return next(filter(None, (file.cached() for file in self._files)), None)

    def download(self) -> Path:
        from huggingface_hub import list_repo_files
        from huggingface_hub.errors import RemoteEntryNotFoundError

        usual, *others = self._files
        try:
            return usual.download()
        except RemoteEntryNotFoundError:
            listed = list_repo_files(self.repo, repo_type="dataset", revision=self.commit)
            found = next((file for file in others if file.filename in listed), None)
            if found is None:
                raise
        return found.download()

    @property
    def _files(self) -> list[HubFile]:
        folder = f"{self.config}/" if self.config else ""
        stems = _stems(self.split)
        names = [f"{folder}{stem}{suffix}" for stem in stems for suffix in SUFFIXES]
        names += [f"{folder or 'data/'}{stem}-00000-of-00001.parquet" for stem in stems]
        known = filter(None, [self.filename, *names])
        return [HubFile(self.repo, self.commit, name) for name in known]


def hub_splits(repo: str, commit: str, config: str = "") -> dict[str, HubSplit]:
    return {split: HubSplit(repo, commit, split, config) for split in SPLITS}


def _stems(split: str) -> list[str]:
    return [split, *(alias for alias, full in _ALIASES.items() if full == split)]


def _candidates(folder: Path, split: str) -> tuple[list[Path], list[Path]]:
    """Files such as `dev.json`, and shards such as `data/validation-00000-of-00002.parquet`."""
    paths = sorted((*folder.glob("*"), *folder.glob("data/*")))
    tables = [path for path in paths if path.suffix.lower() in SUFFIXES]
    shards = [f"{stem}-[0-9]*-of-[0-9]*" for stem in _stems(split)]
    return (
        [path for path in tables if path.stem.lower() in _stems(split)],
        [path for path in tables if any(map(path.match, shards))],
    )
