import csv
import io
import re

import pytest

from steelyard.core.board import Row
from steelyard.server import Server, standings
from tests.support.board import Guesses, result
from tests.support.pages import words
from tests.support.site import crawl, hosted, links, names


def table(client, query=""):
    return list(csv.DictReader(io.StringIO(client.get(f"/guesses.csv?{query}").text)))


def test_an_empty_site_says_how_to_fill_it(client):
    pages = crawl(client)
    assert {"/guesses", "/guessers", "/agreement", "/queue"} <= links(pages["/"].text)
    assert "steelyard admin import guesses" in pages["/guesses"].text
    assert "@misc{g}" in pages["/guesses/about"].text
    assert client.get("/guesses.json").json()["tables"] == []


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", "steady southern northern half"),
        ("task=NORTH&sort=name", "half northern southern steady"),
        ("sort=name&order=desc", "steady southern northern half"),
        ("sort=south&order=asc", "northern southern steady half"),
        ("sort=average&order=asc", "northern southern steady half"),
        ("q=ERN+north", "northern"),
        ("origin=self-reported", "southern"),
    ],
)
def test_page_csv_and_json_follow_the_address(client, rows, query, expected):
    [exported] = client.get(f"/guesses.json?{query}").json()["tables"]
    assert names(client.get(f"/guesses?{query}").text) == expected.split()
    assert [row["Method"] for row in table(client, query)] == expected.split()
    assert [row["name"] for row in exported["rows"]] == expected.split()


def test_numbers_ranks_and_marks(client, rows):
    steady, southern, northern, half = table(client)
    cells = [result("north", guess).scores["north"].value for guess in (0.5, 3)]
    assert float(northern["Average"]) == pytest.approx(sum(cells) / 2)
    assert float(northern["Average low"]) < sum(cells) / 2 < float(northern["Average high"])
    assert [row["Rank"] for row in (steady, southern, northern, half)] == ["1", "2", "3", ""]
    assert (half["South"], half["Average"], half["Coverage"]) == ("", "", "1 of 2")
    assert (northern["Baseline"], southern["Origin"]) == ("True", "self-reported")
    assert [row["Rank"] for row in table(client, "task=north")] == ["1", "1", "1", "4"]
    assert table(client, "q=northern")[0]["Rank"] == "3"
    page = client.get("/guesses").text
    assert all(text in page for text in ("1 of 2", "imported · baseline", "self-reported"))


def test_other_conditions_get_a_table_of_their_own(client, rows, add):
    add("elsewhere", 9, 9, data="theirs")
    assert [(row["Method"], row["Rank"], row["Table"]) for row in table(client)][-1] == (
        "elsewhere",
        "1",
        "2",
    )
    assert client.get("/guesses").text.count('<table class="board">') == 2


def test_ranks_are_computed_once_until_that_board_changes(client, host, rows, add, monkeypatch):
    calls, rank = [], standings.rank
    monkeypatch.setattr(standings, "rank", lambda *a, **k: calls.append(a) or rank(*a, **k))
    tag = client.get("/guesses").headers["etag"]
    add("another board's", 0.5, board="guessers")
    for address in ("/guesses?sort=name", "/guesses?q=s", "/guesses.csv", "/guesses.json"):
        assert client.get(address).is_success
    assert client.get("/guesses", headers={"if-none-match": tag}).status_code == 304
    assert len(calls) == 1
    host.admin.mark(rows["steady"], "hidden", "Withdrawn paper.")
    host.admin.mark(rows["half"], "flag", "Trained on the test.")
    page = client.get("/guesses", headers={"if-none-match": tag}).text
    assert (names(page), len(calls)) == (["southern", "northern", "half"], 2)
    assert "Trained on the test." in page
    assert client.get(f"/guesses/rows/{rows['steady']}").status_code == 404


def test_a_long_board_has_pages(client, host):
    many = [Row(f"row {i:03}", [result("north", 1 + i / 100)]) for i in range(105)]
    host.admin.import_rows("guesses", many)
    assert len(names(client.get("/guesses").text)) == 100
    assert names(client.get("/guesses?page=2").text) == [row.name for row in many[100:]]
    assert len(names(client.get("/guesses?page=all").text)) == len(table(client)) == 105


def test_two_rows_side_by_side(client, rows):
    page = client.get("/guesses/compare", params={"row": [rows["steady"], rows["southern"]]}).text
    verdicts = re.findall(r'<td class="left wrap[^>]*>([^<]*)', page)
    assert verdicts == ["steady is better", "steady is better", "Too close to call"]
    assert page.count("<h3>") >= 2
    assert "Compare two rows" in client.get("/guesses/compare", params={"row": rows["half"]}).text


def test_model_rows_show_their_facts_and_have_a_page(client, add):
    add("acme/small", 0.5, 0.5, board="guessers", parameters=135_000_000, licence="mit")
    add("acme/large", 0.9, 0.9, board="guessers", parameters=8_030_000_000)
    assert "135M" not in client.get("/guessers").text
    page = client.get("/guessers?show=size&show=licence&sort=size").text
    assert names(page) == ["acme/large", "acme/small"]
    assert all(f">{fact}</td>" in page for fact in ("135M", "8.03B", "mit"))
    assert names(client.get("/guessers?model=acme/large").text) == ["acme/large"]
    assert names(client.get("/models?name=ACME/small").text) == ["acme/small"]


@pytest.mark.parametrize(
    ("address", "status", "message"),
    [
        ("/nothing", 404, "no board"),
        ("/guesses/a/b/c", 404, "no such page"),
        ("/guesses/cells/0", 404, "no cell"),
        ("/models?name=0", 404, "No board has"),
        ("/guesses?task=nort", 422, "Did you mean"),
        ("/guesses?view=<b>", 422, "&lt;b&gt;"),
        ("/guesses?page=0", 422, "Pages are numbered from 1"),
        ("/guesses.json?sort=x", 422, '{"error":"Unknown column'),
        ("/static/..%2Fsite.py", 404, "no such page"),
    ],
)
def test_a_wrong_address_is_explained(client, address, status, message):
    reply = client.get(address)
    assert (reply.status_code, message in reply.text) == (status, True)


def test_the_front_page_marks_its_rows(client, host, rows):
    host.admin.mark(rows["steady"], "flag", "Trained on the test.")
    card = words(re.search("<section.*?</section>", client.get("/").text, re.S)[0])
    assert "average Nearness, higher is better" in card
    assert re.search(r"1 steady imported · flagged: Trained on the test\. 0\.\d\d \[0\.", card)
    assert "2 southern self-reported" in card
    assert "untested" not in card


def test_rows_without_items_are_marked_untested_wherever_they_meet(client, host):
    bare = [Row(str(x), [result("north", x).model_copy(update={"details": {}})]) for x in (2, 0.5)]
    ids = host.admin.import_rows("guesses", bare)
    for address in ("/", "/guesses", f"/guesses/rows/{ids[0]}"):
        assert "untested The ranks are in plain order" in words(client.get(address).text)
    page = words(client.get("/guesses/compare", params={"row": ids}).text)
    assert "Nearness: Untested: 0.5 has the better score." in page
    assert {row["Ranks tested"] for row in table(client)} == {"False"}


def test_a_comparison_begins_with_its_verdict(client, rows, add):
    def opening(*ids):
        page = client.get("/guesses/compare", params={"row": ids}).text
        return words(page.partition("</h1>")[2])

    assert opening(rows["southern"], rows["steady"]).startswith("Nearness: steady is better.")
    elsewhere = add("elsewhere", 9, 9, data="theirs")
    assert opening(rows["steady"], elsewhere).startswith("Nearness: not comparable.")
    ids = list(rows.values())
    for n, chosen in ((0, "none was"), (1, "only one was"), (3, "3 were")):
        assert opening(*ids[:n]).startswith(f"A comparison needs two rows, and {chosen} chosen.")
    assert opening(ids[0], ids[0]).startswith("The same row was chosen twice.")
    assert "Too close to call" not in opening(ids[0], ids[0])


def test_spellings_of_a_model_share_a_page_that_tells_its_rows_apart(client, host):
    short, long = "meta-llama/Llama-3.1-8B-Instruct", "meta-llama/Meta-Llama-3.1-8B-Instruct"
    base, copy = "meta-llama/Llama-3.1-8B", "stranger/Llama-3.1-8B-Instruct"
    models = [(long, None), (short, "float16"), (short, "bfloat16"), (base, None), (copy, None)]
    for model, dtype in models:
        run = result("north", 0.5, board="guessers", model=model, dtype=dtype)
        host.admin.import_rows("guessers", [Row(model, [run])])
    assert names(client.get("/models").text) == [base, short, copy]
    for name in (long, short, "llama 3.1 8b instruct"):
        assert names(client.get("/models", params={"name": name}).text) == [long, short, short]
    for address in ("/", "/guessers"):
        page = words(client.get(address).text)
        assert all(f"{short} imported · {dtype}" in page for dtype in ("float16", "bfloat16"))


def test_a_notice_stands_on_its_board_and_on_the_front_page(tmp_path):
    with Server(tmp_path, {"guesses": Guesses()}) as server:
        notices = '[notices]\nguesses = "Closed <b>soon."\nagreement = "New catalog."\n'
        server.home.config.write_text(f"format = 1\n{notices}[boards.guesses]\n")
    with Server(tmp_path, {"guesses": Guesses()}) as server, hosted(server) as client:
        for address, expected in {
            "/": ["Closed <b>soon.", "New catalog."],
            "/guesses": ["Closed <b>soon."],
            "/agreement": ["New catalog."],
        }.items():
            found = re.findall('<p class="finding">.*?</p>', client.get(address).text)
            assert list(map(words, found)) == expected


def test_the_table_on_offer_comes_first(tmp_path):
    class Limited(Guesses):
        def conditions(self, result):
            return f"limit {result.provenance.settings['limit']}"

    def enter(server, name, limit, origin):
        run = result("north", 0.5, settings={"limit": limit}, data_hash="0")
        server.admin.import_rows("guesses", [Row(name, [run])], origin=origin)

    def shown(limit, *new, origin="run here"):
        config = f'format = 1\n[boards.guesses]\ndata = "starter"\nlimit = {limit}\n'
        home.config.write_text(config)
        with Server(tmp_path, boards) as server, hosted(server) as client:
            for name in new:
                enter(server, name, limit, origin)
            page = client.get("/guesses").text
        return names(page), page.count("earlier rules")

    boards = {"guesses": Limited()}
    with Server(tmp_path, boards) as server:
        home = server.home
    assert shown(8, "a", "b") == (["a", "b"], 0)
    assert shown(16) == (["a", "b"], 1)
    assert shown(16, "c") == (["c", "a", "b"], 1)
    assert shown(8) == (["a", "b", "c"], 1)
    assert shown(32, "d", origin="self-reported") == (["d", "c", "a", "b"], 2)
    assert shown(16) == (["c", "a", "b", "d"], 1)
