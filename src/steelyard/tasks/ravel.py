"""RAVEL's rows: a prompt names a city and asks for its country, continent or language."""

from steelyard.core.downloads import WebFile
from steelyard.tasks import ravel_starter
from steelyard.tasks.sources import RowSource
from steelyard.tasks.splits import HubSplit

CITIES = WebFile(
    "causal/ravel/ravel_city_entity.json",
    "https://raw.githubusercontent.com/aaronmueller/MIB/cc2a160ef6da5508bd670e8c0ba696168a57fca3/"
    "MIB-causal-variable-track/tasks/RAVEL/ravel_city_entity.json",
    "9e9ebed3107e58cbfef3b47db41737717f9cb9099116637459e9336c2c15f8ff",
)

_REPO, _COMMIT = "mib-bench/ravel", "53dc7a4dbe84276567b895d8fb608b3f169b9276"
_STEMS = {"train": "train", "validation": "val", "test": "test"}

ROWS = RowSource(
    columns={"prompt": (), "entity": (), "attribute": ()},
    official={
        split: HubSplit(_REPO, _COMMIT, split, filename=f"data/{stem}-00000-of-00001.parquet")
        for split, stem in _STEMS.items()
    },
    official_rows={"train": 100_347, "validation": 15_950, "test": 1000},
    starter=ravel_starter.generate,
    credit="MIB (Mueller et al., 2025), from RAVEL (Huang et al., 2024)",
)
