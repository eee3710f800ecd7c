import csv
import hashlib

import numpy as np
import pytest

from steelyard import SteelyardError
from steelyard.agreement import read_scores
from steelyard.agreement.catalogs import FILES, load_catalog
from steelyard.agreement.joining import join_tables
from steelyard.core.downloads import WebFile
from steelyard.core.errors import DownloadError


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


@pytest.mark.parametrize(
    ("name", "sources", "benchmarks", "scores"),
    [
        ("november", 40, 83, 4430),
        ("july", 11, 87, 4645),
        ("holistic", 9, 19, 937),
        ("epoch", 45, 45, 2038),
        ("livebench", 1, 23, 2918),
        ("recent", 47, 69, 2038 + 2918 + 209),
    ],
)
def test_each_catalog_is_read_whole(data, name, sources, benchmarks, scores):
    catalog = load_catalog(name)
    table = join_tables([], catalog).table
    assert (len(catalog.tables), len(table.columns)) == (sources, benchmarks)
    assert sum(np.isfinite(source.scores).sum() for source in catalog.tables) == scores
    assert None not in map(table.find, catalog.members)


def test_only_airbench_is_reversed_and_ids_serve_as_labels_do(data):
    table = join_tables([], load_catalog("2024-11")).table
    reversed_ = [column.source for column in table.columns if column.lower_is_better]
    assert reversed_ == ["helm_airbench_240916_safety.csv"] * 17
    assert table.benchmarks[table.index("arena_elo")] == "LMSys Arena"


def test_the_reader_of_users_files_agrees_on_the_catalogs_files(data):
    for known in load_catalog("2024-11").tables:
        read = read_scores(data / "catalog-2024-11" / known.columns[0].source, protocol="upstream")
        np.testing.assert_equal(read.scores[np.isfinite(read.scores).any(axis=1)], known.scores)


def test_the_pins_are_those_of_the_manifest(data):
    with (data / "manifest.csv").open() as file:
        listed = {
            WebFile(f"agreement/{r['file']}", r["url"], r["sha256"]) for r in csv.DictReader(file)
        }
    assert {file for files in FILES.values() for file in files} <= listed


@pytest.fixture
def served(server, monkeypatch, tmp_path):
    """A small catalog in LiveBench's layout, on a local server."""
    server.files = {"/tags.json": b'{"Maths": ["sums"]}', "/table.csv": b"model,sums\na,1\nb,2\n"}
    files = [
        WebFile(f"agreement{name}", server.url + name, hashlib.sha256(content).hexdigest())
        for name, content in server.files.items()
    ]
    monkeypatch.setitem(FILES, "livebench", files)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return server


def test_a_catalog_is_downloaded_once(served):
    for _ in range(2):
        (table,) = load_catalog("LiveBench").tables
        assert (table.scores.tolist(), table.columns[0].tag) == ([[1], [2]], "Maths")
    assert len(served.requests) == 2


def test_a_changed_file_is_refused(served):
    served.files["/table.csv"] += b"c,3\n"
    with pytest.raises(DownloadError, match=r"table\.csv.*STEELYARD_DATA.*--catalog none"):
        load_catalog("livebench")


def test_the_data_folder_is_searched_at_any_depth(served, monkeypatch, tmp_path):
    for folder, suffix in (("a/b", b""), ("agreement", b" ")):
        (tmp_path / folder).mkdir(parents=True)
        for name, content in served.files.items():
            (tmp_path / folder / name[1:]).write_bytes(content + suffix)
    monkeypatch.setenv("STEELYARD_DATA", str(tmp_path))
    assert load_catalog("livebench").tables[0].models == ("a", "b")
    assert served.requests == []


def test_catalog_names():
    assert load_catalog("none").tables == ()
    with pytest.raises(SteelyardError, match="Did you mean 'epoch'"):
        load_catalog("epok")
