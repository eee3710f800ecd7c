"""The site in a real browser. These tests are together so that it starts only once."""

import time

import httpx
import psutil
import pytest

from steelyard.app.registry import boards
from steelyard.core.errors import SteelyardError
from steelyard.server import Server
from steelyard.web import export_site
from tests.support.board import wait_for
from tests.support.boards import MARKER, case_of, save_model
from tests.support.hosting import serving
from tests.support.site import crawl, links, send_form


@pytest.fixture
def visit(browser):
    """Opens a page in a new browser. No page may log an error or ask another host for anything."""
    problems, contexts = [], []

    def visit(address, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        home = (str(address).rpartition("/")[0] + "/", "data:", "blob:")
        page.on("request", lambda sent: sent.url.startswith(home) or problems.append(sent.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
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
