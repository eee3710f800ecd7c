"""The reports, in a real browser."""

import pytest

from steelyard import circuits
from steelyard.core import write_report
from tests.support import tiny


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
    assert page.locator("img, a").count() == 0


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
    assert page.locator("img, a").count() == 0
