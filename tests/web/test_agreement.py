import csv
import gc
import io
import sys
from pathlib import Path

import httpx
import openpyxl
import pytest

from steelyard import agreement
from steelyard.agreement import board
from steelyard.server import Server
from steelyard.server.records import NotFound
from steelyard.web.agreement import uploads
from tests.support.board import BOARDS
from tests.support.site import hosted, names, send_form

MINE = "My benchmark (simulated scores)"
WORKBOOK = Path(__file__).parents[1] / "cases" / "table_libreoffice.xlsx"


def send(client, content, name="mine.csv", path="/agreement"):
    return send_form(client, path, files={"file": (name, content)}, follow_redirects=True)


def answer(client, address, **form):
    form["csrf"] = client.cookies["steelyard_visitor"]
    address = address.copy_with(path="/agreement/answers")
    return client.post(address, data=form, follow_redirects=True)


def scores(client, query=""):
    found = client.get(f"/agreement.json?{query}").json()["scores"]
    return {name: score["value"] for name, score in found.items()}


def test_without_a_catalog_it_shows_the_example_and_says_why(client):
    page = client.get("/agreement").text
    assert "This is a simulated example" in page
    assert "steelyard data fetch catalog-2024-11" in page
    assert names(page) == list(agreement.rank("starter").scores)
    assert names(client.get("/agreement?q=pun").text) == ["Puns"]
    assert names(client.get("/agreement?sort=name").text) == sorted(names(page))
    assert client.get("/agreement?catalog=epoch").status_code == 422


@pytest.mark.parametrize(
    "settings",
    [
        {"correlation": "pearson"},
        {"strategy": "top_aggregate", "k": 10},
        {"members": ["Logic", "Sums", "Puns"]},
    ],
)
def test_the_controls_give_the_command_lines_numbers(client, settings):
    expected = {n: s.value for n, s in agreement.rank("starter", **settings).scores.items()}
    query = httpx.QueryParams(settings)
    assert scores(client, query) == pytest.approx(expected)
    assert scores(client) != pytest.approx(expected)
    rows = csv.DictReader(io.StringIO(client.get(f"/agreement.csv?{query}").text.lstrip("\ufeff")))
    assert {row["Benchmark"]: float(row["Correlation"]) for row in rows} == pytest.approx(expected)


def test_a_workbook_is_seen_by_its_sender_alone(client):
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["model", "<i>=mine"])
    for model, score in list(csv.reader(io.StringIO(client.get("/agreement/example.csv").text)))[
        1:
    ]:
        book.active.append([model, float(score)])
    book.save(file)
    before = scores(client)
    page = send(client, file.getvalue(), "../../<b>mine.xlsx")
    assert any("mine" in name for name in names(page.text))
    assert "<b>mine" not in page.text
    query = page.url.query.decode()
    assert "'=mine" in client.get(f"/agreement.csv?{query}").text
    assert before.items() < scores(client, query).items()

    client.cookies.clear()
    for address in (page.url, f"/agreement.json?{query}", f"/agreement/benchmark?{query}"):
        reply = client.get(address)
        assert (reply.status_code, "=mine" in reply.text) == (404, False)
    assert scores(client) == before


@pytest.mark.parametrize(
    ("content", "status", "words"),
    [
        (b"", 422, "mine.csv is empty"),
        (b"model,a\nsim-alder-1b,1\nsim-alder-3b,2\n", 422, "shares 2 models"),
        (b"model,a\n" + b"".join(b"m%d,%d\n" % (i, i) for i in range(2001)), 422, "up to 2,000"),
        (bytes(3 * 2**20), 413, "limit of 2 MB"),
    ],
    ids=["empty", "few", "long", "large"],
)
def test_a_bad_upload_is_explained(client, content, status, words):
    for reply in (
        send(client, content),
        client.post("/api/agreement", files={"file": ("mine.csv", content)}),
    ):
        assert (reply.status_code, words in reply.text) == (status, True)
        assert "/mine.csv" not in reply.text


def test_an_upload_is_read_as_a_file_is_and_all_its_models_are_accounted_for(client):
    example = list(csv.reader(io.StringIO(client.get("/agreement/example.csv").text)))[1:]
    runs = [
        f"{model},{seed},{100 - float(score) + (seed - 1) * (row % 4) * 4:.1f}"
        for row, (model, score) in enumerate([*example, ("stranger", 50)])
        for seed in range(3)
    ]
    reply = send(client, "\n".join(["model,seed,Error rate", *runs]))
    control = send(client, client.get("/agreement/example.csv").content)
    found = scores(client, reply.url.query.decode())
    assert found["Error rate"] == scores(client, control.url.query.decode())[MINE]
    assert f"{len(example)} of your {len(example) + 1} models were used" in reply.text
    assert "unknown to the catalog: 1" in reply.text


def test_the_api_asks_what_the_page_asks_and_takes_the_same_answers(client):
    def post(**answers):
        file = {"file": (WORKBOOK.name, WORKBOOK.read_bytes())}
        return client.post("/api/agreement", params=answers, files=file).json()

    assert (post()["option"], post()["choices"]) == ("sheet", ["Pilot", "Final"])
    asked = post(sheet="Final")
    assert (asked["option"], asked["choices"]) == ("lower_is_better", ["Toxicity"])
    assert "--" not in asked["error"]
    answers = {"sheet": "Final", "column": ["Solved", "Toxicity"], "lower_is_better": ["Toxicity"]}
    found = post(**answers, alias="Our model", model="sim-hazel-30b")["scores"]
    aliases, catalog = {"Our model": "sim-hazel-30b"}, board.catalog(board.SIMULATED)
    expected = agreement.rank(WORKBOOK, catalog=catalog, aliases=aliases, **answers).scores
    assert {n: s["value"] for n, s in found.items()} == {n: s.value for n, s in expected.items()}
    assert "sim-rowan-8b" in post(**answers, k=20)["unmatched"]["Sim Rowan 8B AWQ"]
    assert "one model for each alias" in post(alias="Our model")["error"]


def test_a_removed_table_leaves_the_servers_memory(client):
    def held():
        gc.collect()
        # The modules' own caches are frozen, so the collector does not list them.
        modules = [module for name, module in sys.modules.items() if name.startswith("steelyard.")]
        caches = [f for one in modules for f in vars(one).values() if type(f) is type(board.joined)]
        seen, found = set(), [*caches, *gc.get_objects()]
        for one in found:  # tuples and dicts of plain text are untracked, so look inside them
            for part in gc.get_referents(one):
                if type(part) is str and part.startswith("Secret") and part.endswith("77"):
                    return True
                if type(part) in (tuple, dict) and not gc.is_tracked(part) and id(part) not in seen:
                    seen.add(id(part))
                    found.append(part)
        return False

    table = client.get("/agreement/example.csv").text.replace(MINE, "Secret 77")
    page = send(client, f"{table}Secret-model-77,5\n")
    remove = page.url.copy_with(path="/agreement/remove")
    assert (client.post(remove).status_code, held()) == (403, True)
    client.post(remove, data={"csrf": client.cookies["steelyard_visitor"]})
    assert (client.get(page.url).status_code, held()) == (404, False)


def test_answers_that_cannot_hold_are_explained_and_can_be_undone(client):
    address = send(client, client.get("/agreement/example.csv").content).url
    pair = ["sim-alder-1b", "sim-alder-3b"]
    page = answer(client, address, alias=pair, picked=["", ""], typed=pair[::-1]).text
    assert ("go round in a circle" in page, page.count("Undo my answer")) == (True, 2)
    page = answer(client, address, offered=MINE, better="").text
    assert ("Tick at least one column" in page, MINE in names(page)) == (True, True)


def test_many_answers_leave_the_address_short_and_belong_to_their_browser(client):
    known = agreement.read_scores("starter").models
    mine = [f"our-lab/private-checkpoint-{number}" for number in range(200)]
    first = send(client, "\n".join(["model,Quiz", *(f"{m},{i}" for i, m in enumerate(mine))]))
    typed = [*known, *(f"another-lab/their-checkpoint-{n}" for n in range(200 - len(known)))]
    page = answer(client, first.url, alias=mine, picked=[""] * 200, typed=typed)
    assert f"{len(known)} of your 200 models were used" in page.text
    assert len(page.url.query) == len("upload=") + 16
    assert "Undo my answer" not in client.get(first.url).text  # as after Back

    client.cookies.clear()
    client.get("/agreement")
    other = answer(client, page.url.copy_add_param("k", 10), layout="wide")
    assert (other.status_code, "checkpoint" in other.text) == (404, False)
    assert "10 at a time" in other.text


def test_the_uploads_last_used_are_kept_within_a_limit(monkeypatch):
    monkeypatch.setattr(uploads, "KEPT_BYTES", 2_500_000)
    store, big = uploads.UploadStore(), uploads.Upload(uploads.UploadedFile("a", bytes(10**6)))
    ids = {visitor: store.keep(visitor, big) for visitor in ("ada", "bo")}
    store.find("ada", ids["ada"])
    store.keep("cy", big)
    assert store.find("ada", ids["ada"]) == big
    with pytest.raises(NotFound):
        store.find("bo", ids["bo"])


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("alias file.csv", "", "alias file.csv is empty"),
        ("my --k.csv", "", "my --k.csv is empty"),
        ("mine.csv", "model,Toxicity\na,1\nb,2", "Put ↓ or ↑ after the name."),
        ("mine.csv", 'model,A\na,"1,234"\nb,"2,345"', "Say which mark is the decimal one"),
        ("mine.xlsx", WORKBOOK.read_bytes(), "Choose one, or hide or delete the others."),
    ],
    ids=["like advice", "like a flag", "direction", "decimal", "sheet"],
)
def test_a_refusal_keeps_its_cause_and_a_cure_that_needs_no_flag(client, name, content, said):
    error = client.post("/api/agreement", files={"file": (name, content)}).json()["error"]
    assert said in error
    assert "--" not in error.replace(name, "")


def test_the_servers_own_columns_can_be_tested(client, add):
    assert "No model has finished" in client.get("/agreement?ours=true").text
    for size, guess in enumerate((1, 2, 3, 4, 5, 6)):
        add(f"acme/net-{size}b", guess, 5 - guess if size < 2 else guess, board="guessers")
    # South is guessed 4, 3, 3, 4, 5, 6: of the 15 pairs, 11 concur, 2 do not and 2 are tied.
    found = scores(client, "ours=true")
    assert found.keys() == {"Guessers: North", "Guessers: South"}
    assert found["Guessers: North"] == pytest.approx((11 - 2) / (15 * 13) ** 0.5)
    assert "tested against each other" in client.get("/agreement?ours=true").text


def test_the_operator_can_switch_it_off(host):
    config = host.home.config
    config.write_text(config.read_text().replace("agreement = true", "agreement = false"))
    with Server(config.parent, BOARDS) as server, hosted(server) as client:
        assert client.get("/agreement").status_code == 404
        assert "/agreement" not in client.get("/").text


def test_a_real_catalog(client, add, shared, monkeypatch):
    monkeypatch.setenv("STEELYARD_DATA", str(shared / "data"))
    page = client.get("/agreement").text
    assert "simulated example" not in page
    assert '<option value="LMSys Arena" selected>' in page
    assert scores(client) == {name: s.value for name, s in agreement.rank().scores.items()}
    assert MINE in names(send(client, client.get("/agreement/example.csv").content).text)
    add("meta-llama/Meta-Llama-3-70B-Instruct", 0.5, board="guessers")
    page = client.get("/models?name=meta-llama/Meta-Llama-3-70B-Instruct").text
    assert ("LMSys Arena" in page, page.count("GPQA diamond")) == (True, 1)
    table = shared / "cases" / "table_paper_names_2026.csv"
    found, expected = (
        client.post("/api/agreement", files={"file": table.read_bytes()}).json(),
        agreement.rank(table),
    )
    assert found["provenance"]["settings"]["catalog"] == "recent"
    assert found["scores"]["MyBench"]["low"] == expected.scores["MyBench"].low
    assert board.catalogs_here()[0] == "2024-11"
