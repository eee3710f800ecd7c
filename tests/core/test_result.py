import json
import os
from pathlib import Path

import pandas as pd
import pytest
from typing_extensions import TypedDict

from steelyard import Result, Score, SteelyardError
from steelyard.core import Provenance, progress, write_report
from steelyard.core.files import write_atomically
from steelyard.core.view import Chart, Grid, View, latex_tabular


@pytest.fixture
def result():
    scores = {"a": Score(value=0.1, low=0.0, high=0.3), "b": Score(value=1)}
    return Result(benchmark="plug-in", scores=scores, details={"x": [1]}, provenance=Provenance())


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


class Step(TypedDict):
    name: str
    loss: float


class TrainingDetails(TypedDict):
    steps: list[Step]


class Training(Result[TrainingDetails]):
    """A plug-in's own kind of Result."""

    def tables(self):
        return super().tables() | {"steps": self.details["steps"]}

    @property
    def failures(self):
        return [f"{step['name']} diverged." for step in self.details["steps"] if step["loss"] > 9]

    def view(self):
        names = [step["name"] for step in self.details["steps"]]
        chart = Chart("Loss", [{"type": "bar", "y": [1, 2]}], {})
        return View("Training", "", [Grid("Steps", ["Step"], [[name] for name in names])], [chart])


def training(*steps):
    details = {"later": 1, "steps": [{"loss": loss, "name": name} for name, loss in steps]}
    scores = {"loss": Score(value=-0.25, low=-1, high=0.5)}
    return Training(
        benchmark="training", scores=scores, details=details, provenance=Provenance(model="m")
    )


def test_typed_details_are_checked_but_saved_as_they_are():
    result = training(("first", 2))
    saved = json.dumps(json.loads(result.to_json())["details"])
    assert saved == '{"later": 1, "steps": [{"loss": 2, "name": "first"}]}'
    result.details["steps"][0]["loss"] = "high"
    with pytest.raises(SteelyardError, match=r"damaged \(field steps\.0\.loss: "):
        result.validate_details()


def test_frames_hold_the_scores_and_the_details():
    result = training(("first", 2.5), ("second", 1.0))
    assert result.to_frame().to_dict("records") == [
        {"model": "m", "score": "loss", "value": -0.25, "low": -1, "high": 0.5}
    ]
    assert result.to_frame("Steps")["loss"].sum() == 3.5
    with pytest.raises(SteelyardError, match="Choose from: scores, steps"):
        result.to_frame("curve")


def test_csv_keeps_every_digit_and_text_stays_text(tmp_path):
    training(("=1+1", 1 / 3), ("a,b", -2.0)).to_csv(tmp_path / "steps.csv", table="steps")
    frame = pd.read_csv(tmp_path / "steps.csv")
    assert frame.to_dict("list") == {
        "loss": pytest.approx([1 / 3, -2.0], rel=1e-15),
        "name": ["'=1+1", "a,b"],
    }


def test_an_empty_table_is_valid_latex():
    assert latex_tabular([], []).startswith(r"\begin{tabular}{l}")


def test_latex_is_rounded_and_escaped(tmp_path):
    result = training(("[50%_of]\n\\x", -1 / 3))
    assert result.to_latex(table="steps", digits=2).splitlines() == [
        r"\begin{tabular}{rl}",
        r"\toprule",
        r"loss & name \\",
        r"\midrule",
        r"$-0.33$ & {[}50\%\_of] \textbackslash{}x \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
    with pytest.raises(SteelyardError, match=r"End the name in \.tex"):
        result.to_latex(tmp_path / "table.csv")


def test_the_repr_is_short_however_many_scores_there_are():
    assert repr(training()) == "<Training: training; m; loss -0.250 [-1.000, 0.500]>"
    scores = {f"site {index}": Score(value=index) for index in range(1000)}
    text = str(Result(benchmark="plug-in", scores=scores, provenance=Provenance()))
    assert text.endswith("site 5 5.000, and 994 more>")


def test_check_raises_for_the_parts_that_failed():
    training(("first", 2)).check()
    with pytest.raises(SteelyardError, match=r"^second diverged\.$"):
        training(("first", 2), ("second", 99)).check()


def test_a_result_of_an_unknown_kind_still_has_a_report(result, tmp_path, open_report):
    write_report(result, tmp_path / "report.html")
    assert "0.100 [0.000, 0.300]" in open_report(tmp_path / "report.html").inner_text("body")
    assert (tmp_path / "report.html").stat().st_size < 100_000  # no chart, so no Plotly


def test_a_figure_is_saved_by_its_suffix(tmp_path):
    training().save_figure(tmp_path / "a.svg", "loss")
    write_report(training(), tmp_path / "b.svg")
    assert ">Loss</text>" in (tmp_path / "a.svg").read_text()
    assert (tmp_path / "a.svg").read_bytes() == (tmp_path / "b.svg").read_bytes()


def test_a_notebook_shows_tables_and_draws_charts_without_a_network(browser, tmp_path):
    cell = tmp_path / "cell.html"
    cell.write_text('<meta charset="utf-8">' + training(("<img src=x>", 1))._repr_html_(), "utf-8")
    page = browser.new_page(offline=True)
    page.goto(cell.as_uri())
    assert page.locator("tbody th").all_inner_texts() == ["<img src=x>"]
    bars = page.frame_locator("iframe").locator(".bars .point")
    bars.first.wait_for()
    assert bars.count() == 2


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


@pytest.mark.parametrize(("open_ended", "left"), [(False, ", 0:01:15 left"), (True, "")])
def test_the_time_left_in_a_log_is_not_misled_by_a_slow_start(
    capsys, monkeypatch, open_ended, left
):
    clock = iter([0, 30, 31, 40, 60])  # loading takes 30 s, and from 40 s on an item takes one
    monkeypatch.setattr(progress, "monotonic", lambda: next(clock))
    with progress.track("Working", 100, open_ended=open_ended) as advance:
        for amount in (1, 1, 3, 20):
            advance(amount)
    assert capsys.readouterr() == ("", f"Working: 5%\nWorking: 25%{left}\n")


def test_the_bar_of_work_that_failed_is_erased(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with pytest.raises(SteelyardError), progress.track("Downloading", 2):
        raise SteelyardError("No network.")
    assert capsys.readouterr().err.endswith("\x1b[1A\x1b[2K")  # up a line, and clear it


def test_progress_in_a_terminal_is_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    with progress.track("Working [hard]", 2) as advance:
        advance(1)
    out, err = capsys.readouterr()
    assert out == ""
    assert all(part in err for part in ("Working [hard]", "━", "100%"))
