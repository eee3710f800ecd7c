"""The files that this benchmark downloads."""

from steelyard.core.downloads import Dataset

DATASETS: dict[str, Dataset] = {}
