"""The check of the weights' format, from file names and headers."""

import json
from math import prod
from pathlib import Path

from safetensors import SafetensorError, safe_open

from steelyard.core.errors import first_line, quote
from steelyard.robustness.precheck.findings import Finding
from steelyard.robustness.precheck.repository import Repository

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx")


def check_weights(repository: Repository) -> tuple[Finding, int | None]:
    """The finding, and the number of parameters where it is known."""
    files, folder = repository.files, repository.folder
    if not files & {_SINGLE, _INDEX}:
        return Finding("failed", _absent(files)), None
    shards = [_SINGLE]
    if _SINGLE not in files and folder is not None:
        try:
            shards = sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            shards = []
        if not shards:
            return Finding("failed", f"{_INDEX} does not list the shards."), None
        if missing := [shard for shard in shards if shard not in files]:
            return Finding("failed", f"{_INDEX} names {quote(missing[0])}, which is missing."), None
    count = repository.parameters
    if repository.commit is None and folder is not None:
        count = 0
        for shard in shards:
            try:
                count += _parameters(folder / shard)
            except (SafetensorError, OSError) as error:
                return Finding("failed", f"{shard} is damaged: {first_line(error)}"), None
    if count == 0:
        return Finding("failed", "The safetensors files hold no tensor."), None
    return Finding("passed", f"{count:,} parameters" if count else "The files are there."), count


def _absent(files: frozenset[str]) -> str:
    if "adapter_config.json" in files:
        return "This is an adapter. Merge it into its base model and save the whole."
    if others := sorted(file for file in files if file.endswith(_OTHER_FORMATS)):
        return f"There is {others[0]} but no {_SINGLE}. Save the model again with save_pretrained."
    return f"There is no {_SINGLE}, and no index of shards."


def _parameters(shard: Path) -> int:
    with safe_open(shard, framework="numpy") as tensors:
        names = tensors.keys()
        return sum(prod(tensors.get_slice(name).get_shape()) for name in names)
