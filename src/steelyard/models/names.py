"""MIB's short names for its models, and where the files of its InterpBench model are."""

from dataclasses import dataclass, replace
from pathlib import Path

from steelyard.core.downloads import HubFile, fetch
from steelyard.core.errors import SteelyardError, choose

MODELS = {
    "gpt2": "openai-community/gpt2",
    "qwen2.5": "Qwen/Qwen2.5-0.5B",
    "gemma2": "google/gemma-2-2b",
    "llama3": "meta-llama/Llama-3.1-8B",
    "interpbench": "mib-bench/interpbench",
}
"""The hub id of each model of the circuit track."""

_TITLES = {
    "gpt2": "GPT-2",
    "qwen2.5": "Qwen-2.5",
    "gemma2": "Gemma-2",
    "llama3": "Llama-3.1",
    "interpbench": "InterpBench",
}
_TRACKS = {
    "circuits": MODELS,
    "causal": MODELS | {"llama3": "meta-llama/Llama-3.1-8B-Instruct"},
}


def short_name(name: str, track: str = "circuits") -> str | None:
    """The track's name for a model, given in any spelling or by its hub id; None for any other."""
    for short, repo in _TRACKS[choose("track", track, _TRACKS)].items():
        # The hub still answers to Llama's first name, Meta-Llama-3.1.
        former = repo.replace("/Llama-", "/Meta-Llama-")
        if _letters(name) == _letters(short) or name.casefold() in (repo.lower(), former.lower()):
            return short
    return None


def hub_id(name: str, track: str = "circuits") -> str:
    """The repository that a short name stands for. Any other name is given back as it is."""
    short = short_name(name, track)
    return name if short is None else _TRACKS[choose("track", track, _TRACKS)][short]


def model_title(label: str) -> str:
    """A short name as MIB's paper spells it. Any other is given back as it is."""
    return _TITLES.get(label, label)


def _letters(name: str) -> str:
    return name.strip().casefold().translate(str.maketrans("", "", "-_."))


REPO = MODELS["interpbench"]

# No commit of this repository is known to us, so a Result records what was read.
CONFIG = HubFile(REPO, "main", "ll_model_cfg.pkl", "model")
WEIGHTS = HubFile(REPO, "main", "ioi_all_splits/ll_model_100_100_80.pth", "model")
TRUTH = HubFile(REPO, "main", "interpbench_graph.json", "model")

_WEIGHTS_NAMES = (WEIGHTS.filename, "ll_model.pth")  # MIB's, and that of InterpBench's own cases
_INSTEAD = "name a folder of the model's files with --model"


@dataclass(frozen=True)
class Files:
    config: Path
    folder: Path | None = None
    """None for the hub's."""
    revision: str = CONFIG.commit

    @property
    def commit(self) -> str | None:
        """A snapshot in the hub's cache is named for its commit. Other copies have none."""
        snapshot = self.config.parent
        return snapshot.name if not self.folder and snapshot.parent.name == "snapshots" else None

    def weights(self) -> Path:
        if self.folder is None:
            return fetch(replace(WEIGHTS, commit=self.commit or self.revision), _INSTEAD)
        for name in _WEIGHTS_NAMES:
            if (self.folder / name).is_file():
                return self.folder / name
        raise SteelyardError(
            f"{self.folder} has {CONFIG.filename} but no {' or '.join(_WEIGHTS_NAMES)}."
        )


def find_files(name: str, folder: Path | None, revision: str | None) -> Files | None:
    """None for a model of any other layout."""
    if folder is not None:
        config = folder / CONFIG.filename
        return Files(config, folder) if config.is_file() else None
    if name != REPO:
        return None
    revision = revision or CONFIG.commit
    return Files(fetch(replace(CONFIG, commit=revision), _INSTEAD), revision=revision)
