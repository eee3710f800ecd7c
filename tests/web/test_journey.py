"""A real board in a real browser, served by `steelyard serve`."""

import time

import httpx
import psutil
import pytest

from steelyard.app.registry import boards
from steelyard.server import Server
from tests.support.board import wait_for
from tests.support.boards import MARKER, case_of, save_model
from tests.support.hosting import serving
from tests.support.site import crawl, links, send_form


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
        serving(tmp_path / "home", module="steelyard") as process,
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
