"""Parquet files of the hub: the names that they are fetched to, and those that they open under."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from steelyard import causal
from steelyard.tasks import ravel
from steelyard.tasks.sources import read_rows
from tests.support.server import publish_dataset, python_with_hub

RAVEL = "ravel", "53dc7a4dbe84276567b895d8fb608b3f169b9276"
ARC = "arc_easy", "be6999b975e8348387cc9a21f3c8b6be8021e7d6"
ROWS = ravel.generate("validation", 2)
STORE = """
import json
from steelyard.app.data import DATASETS
from steelyard.core.downloads import store
print(json.dumps([str(store(DATASETS[name].files[1])) for name in ("ravel", "arc_easy")]))
"""


def parquet():
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS), content)
    return content.getvalue()


def test_parquet_is_stored_as_parquet(server, tmp_path):
    for (repo, commit), stem in ((RAVEL, "val"), (ARC, "validation")):
        name = f"data/{stem}-00000-of-00001.parquet"
        publish_dataset(server, repo, commit, {name: ""})
        server.files[f"/datasets/mib-bench/{repo}/resolve/{commit}/{name}"] = parquet()
    done = python_with_hub(server, tmp_path, "-c", STORE, STEELYARD_DATA=tmp_path / "data")
    names = "ravel/data/val-00000-of-00001.parquet", "arc_easy/validation.parquet"
    stored = [tmp_path / "data/mib-bench" / name for name in names]
    assert json.loads(done.stdout or "[]") == list(map(str, stored)), done.stderr
    assert all(pq.read_table(file).to_pylist() == ROWS for file in stored)


@pytest.mark.parametrize("name", ["data/val-00000-of-00001.parquet", "validation.jsonl"])
def test_a_fetched_split_opens_as_official_and_as_a_folder(tmp_path, monkeypatch, name):
    folder = tmp_path / "mib-bench/ravel"
    (folder / "data").mkdir(parents=True)
    (folder / name).write_bytes(parquet())
    monkeypatch.setenv("STEELYARD_DATA", str(tmp_path))
    for data in ("official", folder):
        found = read_rows("ravel", causal.load_task("ravel").source, data, "validation")
        assert [row.text("prompt") for row in found.rows] == [row["prompt"] for row in ROWS]
