"""The files of MIB's InterpBench model, which was trained to hold a known circuit."""

from steelyard.core.downloads import HubFile
from steelyard.models.names import MODELS

REPO = MODELS["interpbench"]

# No commit of this repository is known to us, so a Result records what was read.
CONFIG = HubFile(REPO, "main", "ll_model_cfg.pkl", "model")
WEIGHTS = HubFile(REPO, "main", "ioi_all_splits/ll_model_100_100_80.pth", "model")
TRUTH = HubFile(REPO, "main", "interpbench_graph.json", "model")
