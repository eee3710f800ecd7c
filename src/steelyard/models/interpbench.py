"""Where the files of MIB's InterpBench model are: on the hub, or in a folder of that layout."""

from dataclasses import dataclass, replace
from pathlib import Path

from steelyard.core.downloads import HubFile, fetch
from steelyard.core.errors import SteelyardError
from steelyard.models.names import MODELS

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
