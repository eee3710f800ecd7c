"""Two models with paired intervals, and the reports."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from steelyard import SteelyardError, humanlike
from steelyard.core.result import write_report
from steelyard.core.view import report_html
from tests.support.humanlike import error_of, result_of, table

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")

MARKUP = "<img src=x onerror=alert(1)>"
PEOPLE = np.random.default_rng(0).integers(5, 95, 30)


@pytest.fixture
def scored(tmp_path):
    def side(name, rounds):
        rows = [
            (f"{cell}_E1", cell // 2, (MARKUP, "plain")[cell % 2], code, count)
            for cell, n in enumerate(rounds)
            for code, count in (("Round", n), ("Spiky", 100 - n))
        ]
        return table(tmp_path / name, "Question_ID,Item,Condition,Coding,count", *rows)

    def score(rounds, people=PEOPLE, **settings):
        return humanlike.score(side("model.csv", rounds), side("human.csv", people), **settings)

    return score


def similarities(result):
    return [cell["similarity"] for cell in result.details["experiments"]["E1"]["cells"]]


def test_pairing_finds_a_lead_that_separate_intervals_hide(scored):
    first, second = scored(np.full(30, 50)), scored(50 + (PEOPLE - 50) // 10)
    assert first.scores["E1"].high > second.scores["E1"].low
    lead = humanlike.compare(first, second).scores["overall"]
    interval = stats.ttest_rel(similarities(second), similarities(first)).confidence_interval()
    assert lead.low > 0
    assert [lead.low, lead.high] == pytest.approx(interval, abs=0.001)


def test_effects_are_compared_too(scored):
    second = scored(50 + 10 * (np.arange(30) % 2 == 0))
    result = humanlike.compare(scored(np.full(30, 50)), second)
    assert result.scores["E1/effect"].value == pytest.approx(0.1)
    effects = [one["scores"]["E1/effect"]["value"] for one in result.details["models"]]
    assert effects == pytest.approx([0, 0.1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"other": "drop"}, "--other keep and the other with drop"),
        ({"protocol": "upstream"}, "--protocol"),
        ({"people": PEOPLE + 1}, "different people"),
    ],
)
def test_results_on_different_scales_are_not_compared(scored, settings, message):
    with pytest.raises(SteelyardError, match=message):
        humanlike.compare(scored(PEOPLE), scored(PEOPLE, **settings))


def test_upstreams_results_are_paired_by_experiment(scored, cli, tmp_path):
    first, second = scored(np.full(30, 50)), scored(PEOPLE)
    files = tmp_path / "a.json", tmp_path / "b.json"
    for result, file in zip((first, second), files, strict=True):
        humanlike.write_upstream(result, file)
    lead = result_of(cli("humanlike", "compare", *files, "--json"))["scores"]["E1"]["value"]
    assert lead == pytest.approx(1 - first.scores["E1"].value)
    assert "Score it" in error_of(cli("humanlike", "compare", files[0], tmp_path / "model.csv"))


def test_reports_plot_the_model_against_people(scored, cli, open_report, tmp_path):
    scored(np.full(30, 50)).save(first := tmp_path / "first.json")
    scored(100 - PEOPLE).save(second := tmp_path / "second.json")
    report, tables = tmp_path / "report.html", (tmp_path / "model.csv", tmp_path / "human.csv")
    assert cli("humanlike", "score", tables[0], "--human", tables[1], "--report", report)[0] == 0
    view = humanlike.score(*tables).view()
    assert report.read_text("utf-8") == report_html(view)
    assert cli("humanlike", "compare", first, second, "--report", report)[0] == 0
    comparison = humanlike.compare(first, second).view()
    assert report.read_text("utf-8") == report_html(comparison)

    write_report(replace(view, sections=[comparison]), report)  # since a page is slow to open
    page = open_report(report)
    cloud = page.get_by_label("E1, sound-shape association").evaluate("chart => chart.data[1]")
    assert cloud["x"] == pytest.approx(PEOPLE[::2] / 100)
    assert cloud["y"] == pytest.approx(1 - PEOPLE[::2] / 100)
    assert MARKUP in page.inner_text("body")
    assert page.locator("img").count() == 0
    assert page.get_by_label("Paired differences").locator(".point").count() == 2
