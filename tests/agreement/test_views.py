"""The reports, one of them in a real browser."""

from dataclasses import replace

import pytest

from steelyard import Result, agreement
from steelyard.core import write_report
from tests.support.scores import catalog, save, simulate

MARKUP = '=1+"</script><img src=x>&amp;%{x}'


def test_the_report_is_drawn_from_a_saved_result_and_keeps_names_as_text(open_report, tmp_path):
    table = simulate({MARKUP: 0.5})
    table.scores[0] = -9
    table = replace(table, models=(MARKUP, *table.models[1:]))
    references = catalog()
    result = agreement.rank(table, catalog=references, aliases={MARKUP: "net-000"}, analyses=True)
    result.save(tmp_path / "result.json")
    write_report(agreement.view(Result.load(tmp_path / "result.json")), tmp_path / "report.html")
    page = open_report(tmp_path / "report.html")
    charts = {chart.get_attribute("aria-label"): chart for chart in page.locator(".chart").all()}
    assert len(charts) == 8
    assert MARKUP in page.inner_text("h1")
    headings = page.locator("h2").all_inner_texts()
    assert headings[:3] == ["Contents", "Your benchmarks", "Your models"]
    assert "All benchmarks" in page.locator("summary").all_inner_texts()
    assert "30 of your 30 models were used" in page.locator("section").first.inner_text()
    assert f"{MARKUP} (yours)" in page.locator("tr.marked").inner_text()
    assert (
        MARKUP in charts["Agreement with the aggregate"].locator(".yaxislayer-above").text_content()
    )
    assert charts["Shared models"].evaluate("c => c.data[0].z") == [[30] * 8] * 8
    assert page.locator("img, a:not(nav a)").count() == 0

    scatter = charts["Rank against rank"]
    assert scatter.locator(".point").count() == 30
    page.get_by_label('What "Rank against rank" shows').select_option("essay")
    essay = next(row for row in result.details["benchmarks"] if row["name"] == "essay")
    assert scatter.evaluate("c => c.data[1].y") == essay["ranks"]["own"]


@pytest.mark.parametrize(("command", "charts"), [("rank", 8), ("matrix", 2), ("recommend", 0)])
def test_each_command_writes_its_report(cli, tmp_path, command, charts):
    path = save(simulate({f"b{i}": 0.5 for i in range(9)}, models=22), tmp_path / "t.csv")
    code, _, _ = cli(
        "agreement", command, path, "--catalog", "none", "--report", tmp_path / "r.html"
    )
    assert code == 0
    assert (tmp_path / "r.html").read_text().count('<div class="chart"') == charts
