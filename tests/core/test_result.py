import json
import os
from pathlib import Path

import pytest

from steelyard import Result, Score, SteelyardError
from steelyard.core import Provenance, progress
from steelyard.core.files import write_atomically


@pytest.fixture
def result():
    scores = {"a": Score(value=0.1, low=0.0, high=0.3), "b": Score(value=1)}
    return Result(benchmark="circuits", scores=scores, details={"x": [1]}, provenance=Provenance())


def test_a_result_comes_back_from_its_file(result, tmp_path):
    result.save(tmp_path / "result.json")
    assert Result.load(tmp_path / "result.json") == result
    record = json.loads((tmp_path / "result.json").read_text())
    assert list(record) == ["format", "benchmark", "scores", "details", "provenance"]
    assert record["scores"]["b"] == {"value": 1, "low": None, "high": None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "Upgrade"),
        ({"format": None}, "not a Steelyard result"),
        ({"scores": 3}, "scores"),
    ],
)
def test_files_that_cannot_be_read(result, tmp_path, change, message):
    (tmp_path / "result.json").write_text(json.dumps(result.model_dump() | change))
    with pytest.raises(SteelyardError, match=message):
        Result.load(tmp_path / "result.json")


def test_nan_is_never_written(result):
    with pytest.raises(ValueError, match="finite"):
        Score(value=float("nan"))
    result.details["x"] = float("nan")
    with pytest.raises(ValueError, match="not JSON compliant"):
        result.to_json()


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(SteelyardError, match="No space left"):
        write_atomically(tmp_path / "file", "new")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"file": "old"}


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_atomically(tmp_path / "link", "text")
    assert (tmp_path / "link").readlink() == Path("target")
    assert (tmp_path / "target").read_text() == "text"


def test_progress_in_a_log_gives_the_time_left(capsys, monkeypatch):
    clock = iter([0, 1, 30])
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    with progress.track("Working", 100) as advance:
        advance(5)
        advance(20)
    assert capsys.readouterr() == ("", "Working: 25%, 0:01:30 left\n")


def test_progress_in_a_terminal_is_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    with progress.track("Working [hard]", 2) as advance:
        advance(1)
    out, err = capsys.readouterr()
    assert out == ""
    assert all(part in err for part in ("Working [hard]", "━", "100%"))
