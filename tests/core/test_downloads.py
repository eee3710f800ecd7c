import hashlib

import pytest

from steelyard import SteelyardError
from steelyard.core import DownloadError, downloads
from steelyard.core.downloads import WebFile, fetch, locate, store

CONTENT = b"the pinned bytes"


@pytest.fixture
def file(server, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "_web_cache", lambda: tmp_path / "cache")
    server.files["/v1/a.csv"] = CONTENT
    return WebFile("set/a.csv", f"{server.url}/v1/a.csv", hashlib.sha256(CONTENT).hexdigest())


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STEELYARD_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


def test_a_file_is_downloaded_once(file, server):
    assert locate(file) is None
    assert fetch(file).read_bytes() == fetch(file).read_bytes() == CONTENT
    assert len(server.requests) == 1


def test_a_damaged_cache_is_mended(file):
    fetch(file).write_bytes(b"half")
    assert fetch(file).read_bytes() == CONTENT


def test_other_bytes_are_refused(file, server):
    server.files["/v1/a.csv"] = b"changed"
    with pytest.raises(DownloadError, match="SHA256"):
        fetch(file)
    assert locate(file) is None


def test_a_failure_names_the_file_the_address_and_both_ways_out(file, server):
    server.files.clear()
    with pytest.raises(DownloadError) as failure:
        fetch(file)
    for part in ("set/a.csv", file.url, "404", "STEELYARD_DATA", "--data starter"):
        assert part in str(failure.value)


def test_the_data_folder_is_searched_by_name_and_checksum(file, folder, server):
    for place, content in (("1", b"a namesake"), ("2/deep", CONTENT)):
        (folder / place).mkdir(parents=True)
        (folder / place / "a.csv").write_bytes(content)
    assert fetch(file) == folder / "2/deep/a.csv"
    assert server.requests == []


def test_storing_fills_the_data_folder_and_overwrites_nothing(file, folder):
    assert store(file) == folder / "set/a.csv"
    assert (folder / "set/a.csv").read_bytes() == CONTENT
    (folder / "set/a.csv").write_bytes(b"the user's edit")
    with pytest.raises(SteelyardError, match="not the pinned file"):
        store(file)
    assert (folder / "set/a.csv").read_bytes() == b"the user's edit"
