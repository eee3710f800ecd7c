"""The files that this track downloads besides those that it shares with the circuit track."""

from steelyard.core.downloads import Dataset
from steelyard.tasks import ravel

DATASETS = {"ravel": Dataset([*ravel.ROWS.official.values(), ravel.CITIES], ravel.ROWS.credit)}
