"""MIB's short names for its models, and the files of its InterpBench model. It loads no torch."""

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


REPO = MODELS["interpbench"]
# No commit of InterpBench's repository is known, so a Result records the one that was read.
CONFIG = HubFile(REPO, "main", "ll_model_cfg.pkl", "model")
WEIGHTS = HubFile(REPO, "main", "ioi_all_splits/ll_model_100_100_80.pth", "model")
TRUTH = HubFile(REPO, "main", "interpbench_graph.json", "model")

_WEIGHTS_NAMES = (WEIGHTS.filename, "ll_model.pth")  # MIB's, and that of InterpBench's own cases
_INSTEAD = "name a folder of the model's files with --model"


def short_name(name: str, track: str = "circuits") -> str | None:
    """Return the track's name for a model, given in any spelling or by hub id; None if unknown."""
    for short, repo in _TRACKS[choose("track", track, _TRACKS)].items():
        # The hub still answers to Llama's first name, Meta-Llama-3.1.
        former = repo.replace("/Llama-", "/Meta-Llama-")
        if _letters(name) == _letters(short) or name.casefold() in (repo.lower(), former.lower()):
            return short
    return None


def hub_id(name: str, track: str = "circuits") -> str:
    """Return the repository that a short name stands for, or any other name unchanged."""
    short = short_name(name, track)
    return name if short is None else _TRACKS[choose("track", track, _TRACKS)][short]


def model_title(label: str) -> str:
    """Spell a short name as MIB's paper does, or return any other name unchanged."""
    return _TITLES.get(label, label)


def _letters(name: str) -> str:
    return name.strip().casefold().translate(str.maketrans("", "", "-_."))


@dataclass(frozen=True)
class InterpBenchFiles:
    """The files of a model in TransformerLens's layout, in a folder or on the hub."""

    config: Path
    folder: Path | None = None
    """None if the files are on the hub."""
    revision: str = CONFIG.commit

    @property
    def commit(self) -> str | None:
        """The hub commit, which names a snapshot in the cache; None for any other copy."""
        snapshot = self.config.parent
        return snapshot.name if not self.folder and snapshot.parent.name == "snapshots" else None

    def weights(self) -> Path:
        """Find the file of weights, downloading it if need be."""
        if self.folder is None:
            return fetch(replace(WEIGHTS, commit=self.commit or self.revision), _INSTEAD)
        for name in _WEIGHTS_NAMES:
            if (self.folder / name).is_file():
                return self.folder / name
        raise SteelyardError(
            f"{self.folder} has {CONFIG.filename} but no {' or '.join(_WEIGHTS_NAMES)}."
        )


def find_files(name: str, folder: Path | None, revision: str | None) -> InterpBenchFiles | None:
    """Find a model's TransformerLens files, or return None if it has another layout."""
    if folder is not None:
        config = folder / CONFIG.filename
        return InterpBenchFiles(config, folder) if config.is_file() else None
    if name != REPO:
        return None
    revision = revision or CONFIG.commit
    return InterpBenchFiles(fetch(replace(CONFIG, commit=revision), _INSTEAD), revision=revision)
