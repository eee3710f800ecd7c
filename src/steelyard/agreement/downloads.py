"""List the catalogs' files, with the addresses and checksums that `pins.json` gives."""

import json
from pathlib import Path

from steelyard.core.downloads import Dataset, WebFile

_PINS = json.loads((Path(__file__).parent / "pins.json").read_bytes())
_BENCHBENCH = "BenchBench (Perlitz et al., 2024), Apache-2.0 licence"


def _files(*folders: str) -> list[WebFile]:
    return [
        WebFile(f"agreement/{folder}/{name}", _PINS[folder]["address"] + name, sha256)
        for folder in folders
        for name, sha256 in sorted(_PINS[folder]["sha256"].items())
    ]


FILES = {
    "2024-11": _files("catalog-2024-11", "meta"),
    "2024-07": _files("catalog-2024-07"),
    "holistic": _files("holistic"),
    "epoch": _files("epoch-2025-12"),
    "livebench": _files("livebench-2026"),
}
CREDITS = {
    "2024-11": _BENCHBENCH,
    "2024-07": _BENCHBENCH,
    "holistic": _BENCHBENCH,
    "epoch": "Epoch AI's benchmark-stitching data, MIT licence",
    "livebench": "LiveBench (White et al., 2024), CC BY-SA 4.0",
}
DATASETS = {f"catalog-{name}": Dataset(files, CREDITS[name]) for name, files in FILES.items()}
