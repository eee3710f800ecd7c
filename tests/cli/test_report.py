"""The reports, in a real browser."""

from dataclasses import replace
from pathlib import Path

import pytest

from steelyard import Result, agreement, circuits
from steelyard.agreement.charts import agreement_map
from steelyard.causal.charts import heat_map
from steelyard.circuits.drawing import edge_picture, node_map
from steelyard.circuits.layouts.pages import curve_chart
from steelyard.core import write_report
from steelyard.core.view import Chart, Grid, View
from tests.support import tiny
from tests.support.phone import PHONE, chart_faults, swipe_scrolls

SAMPLES = Path(__file__).parents[1] / "formats" / "samples" / "0.2.0"
LINE = Chart("Line", [{"x": [1, 2, 3], "y": [2, 4, 3]}], {})


@pytest.mark.filterwarnings("ignore:Not held out")
def test_a_report_draws_both_curves_and_the_circuit(llama, open_report, tmp_path):
    pairs = tiny.task(llama)
    result = circuits.evaluate(llama, pairs, circuits.discover(llama, pairs))
    hostile = '</script><img src=x onerror="document.title=1"><a href="x">&amp;'
    result.provenance.model = result.details["label"] = hostile
    write_report(circuits.view(result), tmp_path / "report.html")
    page = open_report(tmp_path / "report.html")
    signed, absolute, picture, _ = page.locator(".chart").all()
    for chart, name in ((signed, "cpr"), (absolute, "cmd")):
        assert chart.locator(".scatterlayer .point").count() == 10
        assert chart.evaluate("c => c.data[1].y") == result.details["curves"][name]["faithfulness"]
        assert chart.locator(".legendtext").first.text_content() == f"{hostile} (not held out)"
    assert picture.locator(".scatterlayer .js-line").count() == 40
    assert {"input", "logits"} <= set(picture.locator(".annotation-text").all_text_contents())
    assert f"{result.scores['cpr'].value:.4f}" in page.inner_text("body")
    assert hostile in page.inner_text("h1 + p")
    assert page.locator("img, a:not(nav a)").count() == 0


def test_the_report_of_a_discovery(cli, llama, pairs_file, open_report, tmp_path):
    inputs = ["--model", llama.name, "--task", "custom", "--data", pairs_file]
    cli(
        "circuits", "discover", *inputs, "--out", tmp_path / "c.pt", "--report", tmp_path / "r.html"
    )
    assert open_report(tmp_path / "r.html").inner_text("h1") == "Edge scores by eap-ig-inputs"


@pytest.mark.filterwarnings("ignore:Not held out")
def test_the_report_of_a_comparison(llama, open_report, tmp_path):
    pairs, hostile = tiny.task(llama), '<a href="x">b</a></script><img src=x>&amp;'
    first, second = (circuits.discover(llama, pairs, method) for method in ("eap", "random"))
    result = circuits.compare({hostile: first, "random": second}, llama, pairs)
    write_report(circuits.view(result), tmp_path / "report.html")
    page = open_report(tmp_path / "report.html")
    signed, absolute, overlap = page.locator(".chart").all()
    for chart in (signed, absolute):
        legend = chart.locator(".legendtext").all_text_contents()
        assert legend == [f"{hostile} (not held out)", "random (not held out)"]
    assert overlap.locator(".legendtext").all_text_contents() == [f"{hostile} and random", "chance"]
    assert f"random - {hostile}" in page.inner_text("body")
    assert page.locator("img, a:not(nav a)").count() == 0


def test_a_report_folds_its_parts_and_draws_them_when_opened(browser, tmp_path):
    table = Grid("Long", ["Row"], [[f"{n}"] for n in range(500)])
    part = View("", "", [table], [LINE])
    parts = [replace(part, title=f"Circuits: model {n}") for n in range(20)]
    details = [table, Grid("Failed", (), [["a cell"]], urgent=True), LINE]
    view = View("All", "", [], details, sections=parts, findings=[("Circuits", "<b>EAP</b> wins.")])
    write_report(view, tmp_path / "report.html")
    with browser.new_page() as page:
        page.goto((tmp_path / "report.html").as_uri())
        page.wait_for_selector("[data-drawn]")
        assert page.locator(".chart:has(svg)").count() == 1
        assert page.evaluate("document.documentElement.scrollHeight") < 2500
        assert page.inner_text(".finding span") == "<b>EAP</b> wins."
        links = ["Failed", "Line", "More detail", *(f"model {n}" for n in range(20))]
        assert page.locator("nav a").all_inner_texts() == links
        page.get_by_role("link", name="model 7").click()
        page.wait_for_selector("article:has(h2:text-is('Circuits: model 7')) [data-drawn]")
        assert page.locator(".chart:has(svg)").count() == 2
        assert page.locator("#part-8").bounding_box()["y"] == pytest.approx(0, abs=1)


def hard_charts():
    """Gives every form of chart, with long names and the sizes of large models."""
    stored = [Result.load(SAMPLES / name / "result.json") for name in ("robustness", "humanlike")]
    views = [result.view() for result in (*stored, agreement.rank("starter"))]
    names = [f"meta-llama/Llama-3.1-{n}B-Instruct & its <chat> template" for n in range(20)]
    curves = dict.fromkeys(names[:3], Result.load(SAMPLES / "result.json"))
    heads = [f"a{layer}.h{head}" for layer in (1, 3) for head in range(32)]
    edges = [{"source": a, "receiver": f"a11.h{a[4:]}<q>", "score": 1} for a in heads[10:22]]
    sites = [{"layer": n, "position": "entity_last_token", "value": 0.5} for n in range(16)]
    return [
        *(chart for view in views for chart in list(view.figures().values())[:3]),
        curve_chart("cpr", curves),
        edge_picture(edges),
        node_map([{"node": name, "score": n} for n, name in enumerate(heads)], "Heads"),
        agreement_map(names, names, [[0.5] * 20] * 20, ""),
        heat_map(sites, "Country", "iia"),
    ]


def test_on_a_phone_every_chart_fits_and_a_swipe_scrolls(browser, tmp_path):
    write_report(View("Charts", "", [], hard_charts()), tmp_path / "report.html")
    with browser.new_page(**PHONE) as page:
        page.goto((tmp_path / "report.html").as_uri())
        assert chart_faults(page) == []
        sites = page.locator(".chart").last
        sites.locator(".nsewdrag").tap()
        assert "entity_last_token: 0.500" in sites.locator(".hovertext").text_content()
        for title in ("Faithfulness, ranked by signed score", "The 12 strongest edges", "Heads"):
            assert swipe_scrolls(page.get_by_role("figure", name=title)), title
