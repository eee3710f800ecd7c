"""A user's file to a `ScoreTable`."""

import numpy as np

from steelyard.agreement.tables.entries import Entries, gather, numbered
from steelyard.agreement.tables.table import Column, ScoreTable
from steelyard.core.files import StrPath, as_path
from steelyard.core.tables import read_table


def read_scores(path: StrPath) -> ScoreTable:
    """Read a wide or long table of scores."""
    import csv

    file = as_path(path)
    read_table(file, {"model": ()})
    with file.open(encoding="utf-8-sig") as text:
        rows = list(csv.DictReader(text))
    if "scenario" in rows[0]:
        cells = [(row["model"], row["scenario"], row["score"]) for row in rows]
    else:
        cells = [(row["model"], k, v) for row in rows for k, v in row.items() if k != "model"]
    models, i = numbered(cell[0] for cell in cells)
    names, j = numbered(cell[1] for cell in cells)
    scores = np.array([float((cell[2].strip("-") and cell[2]) or "nan") for cell in cells])
    columns = [Column(name, file.name, from_user=True) for name in names]
    return gather(models, columns, Entries(i, j, scores), str(file))
