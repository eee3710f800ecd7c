import csv

import numpy as np
import pytest

from steelyard.agreement.catalogs import join_tables, load_catalog
from steelyard.agreement.tables import read_scores


@pytest.fixture
def data(shared, monkeypatch):
    monkeypatch.setenv("STEELYARD_DATA", str(shared / "data"))
    return shared / "data" / "agreement"


@pytest.mark.parametrize("name", ["2024-07", "2024-11"])
def test_the_upstream_protocol_gives_upstreams_table(shared, data, name):
    own = [read_scores(data / "examples" / "my_bench.csv")] if name == "2024-11" else []
    joined = join_tables(own, load_catalog(name), protocol="upstream")
    table = joined.table
    ours = {
        (joined.keys[i], table.columns[j].name, table.columns[j].source): table.scores[i, j]
        for i, j in np.argwhere(~np.isnan(table.scores))
    }
    with (shared / "expected" / "agreement" / name / "scores.csv").open() as file:
        theirs = {
            (row["model"], row["scenario"], row["source"].replace("uploaded", "my_bench.csv")): (
                float(row["score"])
            )
            for row in csv.DictReader(file)
        }
    assert ours == pytest.approx(theirs)
    assert not any(column.lower_is_better for column in table.columns)
