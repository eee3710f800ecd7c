"""The site in a real browser. These tests are together so that it starts only once."""

import re
import time
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from steelyard import agreement
from steelyard.agreement import board
from steelyard.app.registry import boards
from steelyard.core.errors import SteelyardError, SteelyardWarning
from steelyard.server import Server
from steelyard.web import export_site
from tests.support.board import wait_for
from tests.support.boards import MARKER, case_of, save_model
from tests.support.hosting import serving
from tests.support.phone import PHONE, chart_faults, swipe_scrolls
from tests.support.site import crawl, links, send_form

# soffice --headless --convert-to xlsx table_libreoffice.fods
WORKBOOK = Path(__file__).parents[1] / "cases" / "table_libreoffice.xlsx"
STARTER = agreement.read_scores("starter")


@pytest.fixture
def visit(browser):
    """Opens a page in a new browser. No page may log an error or ask another host for anything."""
    problems, contexts = [], []

    def is_fault(line):  # a page that explains a refusal has the refusal's status
        is_refusal = "status of 4" in line.text and "/agreement" in line.location["url"]
        return line.type == "error" and not is_refusal

    def visit(address, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        home = (re.match(r"http://[^/]+/|.*/", str(address))[0], "data:", "blob:")
        page.on("request", lambda sent: sent.url.startswith(home) or problems.append(sent.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: is_fault(line) and problems.append(line.text))
        page.goto(str(address))
        return page

    yield visit
    for context in contexts:
        context.close()
    assert problems == []


@pytest.fixture
def case(tmp_path):
    return case_of("circuits", tmp_path, [save_model(tmp_path / "first")])


def test_from_the_form_to_a_ranked_row_and_its_detail(case, visit, tmp_path):
    with Server(tmp_path / "home", boards()) as server:
        token = server.accounts.add("ada", "ada@example.org")
        server.home.config.write_text(
            f"format = 1\n[boards.circuits]\ndata = {case.offer.data!r}\nmin_models = 1\n"
            f"min_tasks = 1\ncells = {list(case.offer.cells)}\n"
            "[boards.causal]\n[boards.robustness]\n[boards.humanlike]\n"
        )
    with (
        serving(tmp_path / "home", real_boards=True) as process,
        httpx.Client(base_url=process.url, timeout=120, trust_env=False) as client,
    ):
        page = visit(f"{process.url}/")
        page.get_by_role("main").get_by_role("link", name="Circuits").click()
        page.get_by_role("link", name="Submit one").click()
        page.get_by_label("Token").fill(token)
        page.get_by_label("Name").fill("<b>Mine</b>")
        page.get_by_label("Or a folder").set_input_files(case.entries[0].folder)
        page.get_by_role("button", name="Submit").click()
        assert page.locator(".receipt").inner_text().startswith("receipt_")
        page.get_by_role("link", name="Queue").click()
        page.get_by_role("link", name="<b>Mine</b>").click()
        page.get_by_role("link", name="Withdraw").wait_for()
        wait_for(lambda: time.sleep(0.3) or not client.get("/api/queue").json()["open"], 300)
        page.reload()
        page.get_by_role("link", name="See its scores").click()

        page.get_by_role("banner").get_by_role("link", name="Circuits").click()
        page.get_by_role("link", name="CMD", exact=True).click()
        assert page.url.endswith("/circuits?view=cmd")
        [row] = client.get("/circuits.json?view=cmd").json()["tables"][0]["rows"]
        rank, name, *_, cell = page.locator("tbody tr > *").all_inner_texts()
        assert (rank, name.splitlines()) == ("1", ["<b>Mine</b>", "run here · ada"])
        assert float(cell.split()[0]) == row["average"]["value"]
        page.locator("tbody td a").press("Enter")
        page.wait_for_selector(".chart .scatterlayer .point")

        plain = visit(f"{process.url}/circuits", java_script_enabled=False)
        plain.get_by_role("searchbox").fill("other")
        plain.get_by_role("button", name="Search").click()
        plain.get_by_role("heading", name="Nothing matches").wait_for()

        pages = crawl(client, f"/circuits/compare?row={row['id']}&row={row['id']}", "/api/boards")
        menu = {"/circuits", "/causal", "/robustness", "/humanlike", "/agreement"}
        assert menu <= links(pages["/"].text)
        for address, reply in pages.items():
            assert not any(s in reply.text for s in (MARKER, "ada@", str(server.home.folder))), (
                address
            )
        example = {"file": ("mine.csv", pages["/agreement/example.csv"].content)}
        assert send_form(client, "/agreement", files=example).status_code == 303
        loaded = " ".join(part.path for part in psutil.Process(process.pid).memory_maps())
        assert "numpy" in loaded
        assert "libtorch" not in loaded


def test_an_upload_is_highlighted_in_the_browser(client, visit):
    mine = "My benchmark (simulated scores)"
    page = visit(client.base_url.join("/agreement"))
    with page.expect_download() as download:
        page.get_by_role("link", name="Download an example").click()
    page.get_by_label("Your benchmark").set_input_files(download.value.path())
    page.get_by_role("button", name="Upload and test").click()
    assert page.locator("tr.yours th a").inner_text() == mine
    assert f"{mine} agrees" in page.get_by_role("status").inner_text()

    page.get_by_text("Settings").click()
    page.locator("[name=correlation]").select_option("pearson")
    page.get_by_role("button", name="Run").click()
    page.wait_for_url(lambda address: "correlation=pearson" in address)
    page.wait_for_selector(".chart .main-svg")
    shown = float(page.locator("tr.yours .inline").inner_text().split()[0])
    line = page.locator(".chart").evaluate("chart => chart.layout.shapes[0].x0")
    assert line == pytest.approx(shown, abs=0.005)

    for name in (mine, "Logic"):
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("button", name="Compare two").click()
    page.get_by_role("heading", name="Against each other").wait_for()

    phone = visit(page.url, storage_state=page.context.storage_state(), **PHONE)
    assert chart_faults(phone) == []
    peers = phone.get_by_role("figure", name="Among its peers")
    first, second = peers.evaluate_all("cs => cs.map(c => [c.layout.xaxis, c.layout.yaxis])")
    assert first == second
    assert [axis["autorange"] for axis in first] == [False, False]
    assert swipe_scrolls(peers.first)


def scores_csv(header="model,Quiz", row="{model},{score}", models=16):
    """A made-up benchmark that repeats the simulated Recall, on its first models."""
    pairs = zip(STARTER.models[:models], STARTER.scores[:, 0], strict=False)
    return "\n".join([header, *(row.format(model=m, score=s, rest=100 - s) for m, s in pairs)])


class Author:
    """A visitor of the agreement board, whom no message may send to a terminal."""

    def __init__(self, page):
        self.page = page

    def press(self, name, role="button"):
        with self.page.expect_navigation():
            self.page.get_by_role(role, name=name, exact=True).click()
        assert not re.search(r"\s--\w|steelyard agreement|alias file", self.text("main"))

    def upload(self, content, name="mine.csv"):
        data = content.encode() if isinstance(content, str) else content
        file = {"name": name, "mimeType": "application/octet-stream", "buffer": data}
        self.page.get_by_label("Your benchmark").set_input_files(file)
        self.press("Upload and test")

    def open(self, panel):
        for closed in self.page.locator("details:not([open]) > summary", has_text=panel).all():
            closed.click()

    def choose(self, label, option):
        self.page.get_by_role("combobox", name=label).select_option(label=option)

    def run(self, **settings):
        self.open("Settings")
        for name, value in settings.items():
            self.page.locator(f"select[name={name}]").select_option(value)
        self.press("Run")

    def text(self, selector):
        return " ".join(" ".join(self.page.locator(selector).all_text_contents()).split())

    def settings(self):
        chosen = self.page.locator("details [action='/agreement'] :checked").all()
        return [one.get_attribute("value") for one in chosen]

    def fate(self, model):
        return self.text(f".names tr:has(th:text-is('{model}')) td:nth-child(2)")


@pytest.fixture
def author(client, visit, monkeypatch):
    """The board has two made-up catalogs, which have no model in common."""
    older = board.catalog(board.SIMULATED)
    renamed = replace(older.tables[0], models=tuple(f"new{m[3:]}" for m in STARTER.models))
    catalogs = {
        "2024-11": replace(older, name="2024-11", members=("Logic", "Sums", "Reading")),
        "recent": replace(older, name="recent", tables=(renamed,)),
        board.SIMULATED: older,
    }
    monkeypatch.setattr(board, "catalogs_here", lambda: list(catalogs))
    monkeypatch.setattr(board, "catalog", catalogs.get)
    monkeypatch.setattr(board, "joined", board.joined.__wrapped__)
    return Author(visit(client.base_url.join("/agreement"), java_script_enabled=False))


def test_an_upload_and_its_settings_outlast_all_that_is_refused(author):
    page = author.page
    author.upload(scores_csv())
    author.open("Settings")
    page.get_by_role("checkbox", name="Recall", exact=True).check()
    author.run(correlation="pearson", strategy="top", k="10")
    settings, verdict = author.settings(), author.text(".verdict")
    assert settings == ["Logic", "Reading", "Recall", "Sums", "pearson", "top", "10"]
    assert "the top 10 of 16 models" in verdict

    author.run(k="20")
    assert "shares 16 models with the aggregate, and 20 are needed" in author.text(".error")
    assert author.settings() == [*settings[:-1], "20"]
    author.upload(scores_csv(models=2), "second.csv")
    assert (author.text(".file"), author.settings()[-1]) == ("mine.csv", "20")
    author.run(k="10")
    author.press("recent", "link")
    assert "shares 0 models" in author.text(".error")
    assert author.settings()[-3:] == settings[-3:]
    author.press("2024-11", "link")
    for content, words in (
        ("", "is empty"),
        (bytes(2_200_000), "2 MB"),
        (scores_csv(models=2), "shares 2"),
    ):
        author.upload(content, "second.csv")
        assert words in author.text(".error")
        assert (author.settings(), author.text(".verdict")) == (settings, verdict)
    first = page.url
    author.press("Go on with the new table", "link")
    assert (author.text(".file"), author.settings()) == ("second.csv", settings)

    second = page.url
    author.press("Remove my table")
    assert (author.settings(), author.text(".error, .file, .verdict")) == (settings, "")
    for address in (first, second, first.replace("?", "/benchmark?")):
        assert page.goto(address).status == 404
        assert "no longer kept" in author.text(".error")
        assert (author.settings(), author.text(".verdict")) == (settings, "")


@pytest.mark.parametrize("prefix", ["sim-", "new-"], ids=["first catalog", "chosen by overlap"])
def test_run_changes_only_what_was_changed(author, prefix):
    author.upload(scores_csv("model,logic").replace("sim-", prefix))
    assert "replaces the catalog's 'Logic'" in author.text(".verdict")
    author.press("Benchmark", "link")
    address, table = author.page.url, author.text(".board")
    author.run()
    assert (author.page.url, author.text(".board")) == (address, table)

    author.open("Settings")
    for member in author.settings()[:-3]:
        author.page.get_by_role("checkbox", name=member, exact=True).uncheck()
    author.press("Run")
    assert "Tick at least one" in author.text(".error")
    assert (author.settings(), author.text(".file")) == (["kendall", "random", "0"], "mine.csv")


def test_every_column_gets_the_commands_verdict_in_the_catalog_that_fits(author, tmp_path):
    page, file = author.page, tmp_path / "mine.csv"
    text = scores_csv("model,A,B,C,Error rate,Flat", "{model},{score},{score},{rest},{rest},1")
    file.write_text(text.replace("sim-", "new-") + "\nstranger,50,50,50,50,1")
    page.set_viewport_size({"width": 390, "height": 800})
    author.upload(file.read_text())
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert "16 of your 17 models were used. The catalog recent was chosen" in author.text("aside")
    assert (author.fate("stranger"), author.fate("new-alder-1b")) == (
        "Unknown to the catalog",
        "Used",
    )
    assert "Flat was not tested. It is constant" in author.text(".verdict.untested")
    assert author.text(".findings").count("is constant") == 1
    assert "lower is better" in author.text(".verdict:has(b:text('Error rate'))")
    with pytest.warns(SteelyardWarning):
        rows = agreement.rank(file, catalog=board.catalog("recent")).details["benchmarks"]
    yours = {row["name"]: row for row in rows if row["yours"]}
    assert (len(yours), yours["A"]["verdict"], yours["C"]["verdict"]) == (4, "agrees", "disagrees")
    for name, row in yours.items():
        said = author.text(f".verdict:has(b:text('{name} {row['verdict']}'))")
        assert f"[{row['low']:.2f}, {row['high']:.2f}] on 16 models" in said
        assert f"ranks {row['rank']} of {len(rows)}" in said
        assert said.count("with the other benchmarks") == 1
        page.get_by_label(f"See the row of {name}").click()
        expect(page.locator("tr:target th a")).to_have_text(name)


def test_a_sheet_a_direction_a_column_and_names_are_confirmed_on_the_page(author):
    page = author.page
    author.upload(WORKBOOK.read_bytes(), WORKBOOK.name)
    assert "'Pilot', 'Final'" in author.text(".error")
    assert "Choose a sheet under Your columns" in author.text(".note")
    author.choose("Sheet", "Final")
    author.press("Read again")
    assert "lowest or the highest score may be best in 'Toxicity'" in author.text(".error")
    author.choose("Best score in Toxicity", "Lowest")
    page.get_by_role("checkbox", name="Solved").check()
    author.press("Confirm columns")
    cells = (page.locator(f"tr.yours {cell}").all_inner_texts() for cell in ("th a", ".inline"))
    found = {name: float(text.split()[0]) for name, text in zip(*cells, strict=True)}
    assert found["Riddles"] == found["Solved"] > 0.7  # a formula divides one by 200
    assert found["Toxicity"] > 0.7
    assert "12 of your 14 models" in author.text("aside")

    address = page.url
    for button in ("Read again", "Confirm columns", "Confirm names"):
        author.open("Your columns")
        author.press(button)
        assert page.url == address

    author.choose("Match for Sim Rowan 8B AWQ", "sim-rowan-8b")
    page.get_by_label("Catalog's name for Our model").fill("sim-hazel-30b")
    author.choose("Match for Sim Alder 1B", "Refuse the match")
    author.press("Confirm names")
    assert "13 of your 14 models" in author.text("aside")
    fates = [author.fate(name) for name in ("Sim Rowan 8B AWQ", "Our model", "Sim Alder 1B")]
    assert fates == ["Used as sim-rowan-8b", "Used as sim-hazel-30b", "Match refused"]
    for name in ("Sim Rowan 8B AWQ", "Our model", "Sim Alder 1B"):
        author.choose(f"Match for {name}", "Undo my answer")
    author.press("Confirm names")
    assert page.url == address


def test_a_table_that_gives_no_result_is_saved_by_answers(author):
    lines = [
        f"{name};x;{score}"
        for name, score in zip("abcde", ("1,183", "1,301", "1,395", "1,541", "1,269"), strict=True)
    ]
    author.upload("\n".join(["who;lab;Quiz", *lines]))
    assert "no model column" in author.text(".error")
    author.choose("Column of models", "who")
    author.press("Read again")
    assert "may be 1.183 or 1183" in author.text(".error")
    author.choose("Decimal mark", "Comma, as in 1.234,5")
    author.press("Read again")
    assert "shares 0 models" in author.text(".error")
    for name, model in zip("abcde", STARTER.models, strict=False):
        author.page.get_by_label(f"Catalog's name for {name}").fill(model)
    author.press("Confirm names")
    assert "5 of your 5 models were used" in author.text("aside")

    author.press("Remove my table")
    author.upload(scores_csv("model,A,B", "{model},{score},{rest}").replace("sim-", "own-x"))
    author.press("test its columns against each other", "link")
    assert "Kendall's tau is -1.00" in author.text(".verdict")

    across = [
        ",".join(cells)
        for cells in zip(*(line.split(",") for line in scores_csv().split()), strict=True)
    ]
    author.press("Remove my table")
    author.upload("\n".join(across))
    author.open("Your columns")
    author.choose("Each row is", "A benchmark")
    author.press("Read again")
    assert "Quiz agrees" in author.text(".verdict")


def test_a_phone_shows_a_models_score_and_the_whole_of_each_route(client, add, visit):
    facts = {"parameters": 135_000_000, "licence": "apache-2.0"}
    add("acme/a-model-with-a-long-name", 0.5, 0.5, board="guessers", **facts)
    for path, cell in (("/models?name=acme/a-model-with-a-long-name", ".lead"), ("/api", ".wrap")):
        page = visit(f"{client.base_url}{path}", **PHONE)
        box, frame = (page.locator(one).first.bounding_box() for one in (f"tbody {cell}", ".boxed"))
        assert box["x"] + box["width"] <= frame["x"] + frame["width"], path


def test_an_export_works_from_disk_and_forgets_hidden_rows(host, rows, visit, tmp_path):
    index = export_site(host, tmp_path / "site")
    for file in index.parent.glob("*.html"):
        text = file.read_text()
        assert 'method="post"' not in text
        for link in links(text):
            assert link.startswith("https://arxiv.org") or (index.parent / link).is_file(), link
    page = visit(index.as_uri())
    page.get_by_role("link", name="Guesses").first.click()
    page.get_by_role("link", name="Method").click()
    assert page.locator("tbody th a").all_inner_texts() == sorted(rows)
    page.get_by_role("link", name="Benchmark agreement").click()
    page.wait_for_selector(".chart .main-svg")

    host.admin.mark(rows["southern"], "hidden", "A mistake.")
    export_site(host, index.parent)
    assert not any("southern" in file.read_text() for file in index.parent.glob("guesses*"))
    with pytest.raises(SteelyardError, match="not an export"):
        export_site(host, tmp_path)
