"""The pages of the real boards say what their numbers are."""

import csv
import io
import json
import re

import numpy as np
import pytest

from steelyard import humanlike
from steelyard.app.registry import boards
from steelyard.core.board import Row
from steelyard.server import Server
from tests.support.humanlike import counts
from tests.support.pages import words
from tests.support.site import hosted, links

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("home"), boards()) as server:
        yield server


@pytest.fixture(scope="module")
def site(server):
    with hosted(server) as client:
        yield client


def imported(server, board, file, record):
    file.write_text(json.dumps(record))
    return server.admin.import_rows(board, server.boards[board].read(file))[0]


@pytest.fixture(scope="module")
def circuits(server):
    """Two made-up methods in the layout of MIB's board."""

    def method(name, top):
        curve = {"edge_counts": list(range(10)), "faithfulness": [0] * 5 + [top] * 4 + [1]}
        scores = {"ioi": {"CPR": curve, "CMD": curve}}
        record = {"method_name": name, "results": [{"model_id": "gpt2", "scores": scores}]}
        return imported(server, "circuits", server.home.folder / f"{name}.json", record)

    return method("near", 0.9), method("beyond", 3)


def charts(page):
    return list(
        map(json.loads, re.findall(r'<script type="application/json">(.*?)</script>', page))
    )


def test_an_export_names_its_metric(site, circuits):
    for view, better in (("cpr", "higher"), ("cmd", "lower")):
        assert f'download="circuits-{view}.csv"' in site.get(f"/circuits?view={view}").text
        reply = site.get(f"/circuits.csv?view={view}")
        assert reply.headers["content-disposition"] == f'attachment; filename="circuits-{view}.csv"'
        row = next(csv.DictReader(io.StringIO(reply.text)))
        assert (row["Metric"], row["Better"]) == (view.upper(), better)
        export = site.get(f"/circuits.json?view={view}").json()
        assert (export["metric"], export["tables"][0]["better"]) == (view.upper(), better)


@pytest.mark.parametrize(
    ("view", "ranking", "meaning"),
    [("cpr", "signed score", "CPR, higher"), ("cmd", "magnitude", "CMD, lower")],
)
def test_a_cell_opens_on_the_view_that_was_clicked(site, circuits, view, ranking, meaning):
    cell = min(link for link in links(site.get(f"/circuits?view={view}").text) if "/cells/" in link)
    page = words(site.get(cell).text)
    assert re.search("Faithfulness, ranked by (signed score|magnitude)", page)[1] == ranking
    assert f"{meaning} is better" in page


def test_published_rows_are_compared_untested_on_the_same_axes(site, circuits):
    page = site.get("/circuits/compare", params={"row": circuits, "view": "cmd"}).text
    assert re.findall(r'role="status"><b>([^<]*)', page) == [
        "CMD: Untested: near has the better score.",
        "CPR: Untested: beyond has the better score.",
    ]
    first, second = (chart["layout"]["yaxis"]["range"] for chart in charts(page)[:2])
    assert first == second
    assert first[1] > 3


def test_a_view_without_columns_says_so(site, circuits):
    assert "This view has no columns" in site.get("/circuits?view=auroc").text
    assert "This view has no tasks" in site.get("/circuits?view=auroc&task=ioi").text
    assert (
        "No table has a column for MCQA on GPT-2."
        in site.get("/circuits?task=mcqa&model=GPT-2").text
    )


def test_a_view_says_how_many_rows_it_leaves_out(tmp_path):
    def method(name, *metrics):
        curve = {"edge_counts": list(range(10)), "faithfulness": [0.5] * 10}
        scores = {"ioi": dict.fromkeys(metrics, curve)}
        record = {"method_name": name, "results": [{"model_id": "gpt2", "scores": scores}]}
        imported(server, "circuits", tmp_path / "method.json", record)

    with Server(tmp_path / "home", boards()) as server, hosted(server) as site:
        method("both", "CPR", "CMD")
        method("one", "CPR")
        assert "1 more method has results only in other" in site.get("/circuits?view=cmd").text
        assert "only in other" not in site.get("/circuits?view=cpr").text


def test_a_board_on_generated_data_says_that_its_templates_are_public(site):
    assert "generated from public templates" in site.get("/robustness").text
    assert "public templates" not in site.get("/humanlike").text


def test_the_causal_caption_follows_the_columns(server, site):
    def cell(task, variable, value):
        names = {"method_name": "mine", "model_name": "GPT2LMHeadModel", "task_name": task}
        values = dict.fromkeys(("average_accuracy", "highest_accuracy"), value)
        return names | {"target_variables": variable} | values

    record = {"a": cell("ioi_task", "output_token", 2.5), "b": cell("RAVEL", "Country", 0.75)}
    imported(server, "causal", server.home.folder / "aggregated_results.json", record)
    accuracy = "interchange accuracy (IIA), higher is better"
    error = "mean squared error (MSE), lower is better"
    both = words(site.get("/causal").text)
    assert f"Average: {accuracy} . † Not in the average: {error}." in both
    assert "mine imported 0.750" in both
    alone = words(site.get("/causal?task=ioi").text)
    assert f"Average: {error}" in alone
    assert "mine imported 2.500" in alone
    assert "accuracy" not in alone
    assert "Not in the average" not in alone
    assert accuracy in words(site.get("/").text)


@pytest.mark.parametrize("private", [False, True])
def test_the_coin_flip_and_the_ceiling_stand_among_the_models(tmp_path, private):
    people = np.random.default_rng(0).integers(10, 90, 30)

    def scored(rounds):
        sides = [{f"{i}_E1": (n, 100 - n) for i, n in enumerate(ns)} for ns in (rounds, people)]
        return humanlike.score(*(counts(tmp_path / f"{i}.csv", s) for i, s in enumerate(sides)))

    results = {"contrary": scored(100 - people), "close": scored((3 * people + 50) // 4)}
    baselines = results["close"].details["overall"]["baselines"]
    with Server(tmp_path / "home", boards()) as server, hosted(server) as site:
        rows = [Row(name, [result]) for name, result in results.items()]
        server.admin.import_rows("humanlike", rows, private=private)
        for address in ("/", "/humanlike"):
            page = site.get(address).text
            order = re.findall(r'<th scope="row"[^>]*>(?:<a [^>]*>)?([^<]*)', page)
            assert list(map(str.strip, order)) == ["Ceiling", "close", "Coin flip", "contrary"]
            shown = re.search(r"Coin flip (?:for reference )?([\d.]+)", words(page))[1]
            assert shown == f"{baselines['coin_flip']:.3f}"
        first, second = csv.DictReader(io.StringIO(site.get("/humanlike.csv").text))
    assert (first["Rank"], second["Rank"]) == ("1", "2")
    expected = round(baselines["ceiling"], 3) if private else baselines["ceiling"]
    assert float(first["Overall ceiling"]) == expected
