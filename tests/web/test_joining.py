"""A stranger with a browser and a terminal, who knows only the site's address."""

import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from playwright.sync_api import expect

import steelyard
from steelyard.core.executor import LocalExecutor
from tests.support.board import archive, settled, submit
from tests.support.boards import save_model
from tests.support.entering import offering, type_in


@pytest.fixture
def page(browser):
    """An empty browser, whose clock can be moved on."""
    context, errors = browser.new_context(), []
    page = context.new_page()
    page.on("pageerror", errors.append)
    page.clock.install()
    yield page
    context.close()
    assert errors == []


def test_from_an_empty_browser_to_a_ranked_row(page, cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    home, cells = tmp_path / "home", [f"ioi/{save_model(tmp_path / 'first')}"]
    offer = {"cells": cells, "min_tasks": 1, "min_models": 1, "limit": 8}
    with offering(home, "circuits", **offer) as (server, client):
        page.goto(str(client.base_url))
        page.get_by_role("banner").get_by_role("link", name="Take part").click()
        page.get_by_label("Account name").fill("ada")
        page.get_by_label("E-mail").fill("ada@example.org")
        page.get_by_role("button", name="Ask for an account").click()
        token = page.locator(".receipt").inner_text()

        page.context.clear_cookies()
        page.goto(f"{client.base_url}/circuits/submit")
        page.get_by_role("main").get_by_role("link", name="Sign in").click()
        page.get_by_label("Token").fill(token)
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_text("waiting for the operator's approval")).to_be_visible()
        type_in(cli, page.locator(".make").inner_text())
        assert "It is valid" in type_in(cli, page.locator(".check").inner_text())

        # A refusal leaves the form as it was, with the chosen file in it.
        page.get_by_label("Name").fill("Mine")
        (lone,) = tmp_path.rglob("importances.pt")
        page.get_by_label("Archive or files").set_input_files(lone)
        page.get_by_role("button", name="Submit").click()
        expect(page.get_by_role("alert")).to_contain_text("approv")
        type_in(cli, shlex.join(["steelyard", "admin", "approve", "ada", "--home", str(home)]))
        page.get_by_role("button", name="Submit").dblclick()
        expect(page.locator(".receipt")).to_contain_text("receipt_")

        page.get_by_role("link", name="Follow it").click()
        queue = server.queue()
        (sent,) = (*queue.open, *queue.closed)
        settled(server, sent.id)
        page.clock.fast_forward(10_000)
        page.get_by_role("link", name="See its scores").click()
        page.get_by_role("banner").get_by_role("link", name="Circuits").click()
        rank, name, *_ = page.locator("tbody tr > *").all_inner_texts()
        assert (rank.strip(), name.split()[0]) == ("1", "Mine")
        assert "generated private data" in page.get_by_role("main").inner_text()


def test_the_queue_changes_under_the_keyboards_focus(page, client, host, token):
    first, second = (submit(host, token, n, name=f"Try {n}").submission for n in (1, 2))
    page.goto(f"{client.base_url}/queue")
    expect(page.get_by_text("Number 2 in the queue for checks")).to_be_visible()
    page.get_by_role("link", name="Try 1").focus()
    host.withdraw(first.id, token=token)  # its row moves below the other
    page.clock.fast_forward(10_000)
    expect(page.get_by_text("WITHDRAWN", exact=True)).to_be_visible()
    expect(page.get_by_role("link", name="Try 1")).to_be_focused()

    page.goto(f"{client.base_url}/submissions/{second.id}")
    host.start(LocalExecutor)
    settled(host, second.id)
    page.clock.fast_forward(10_000)
    expect(page.get_by_role("link", name="See its scores")).to_be_visible()


def test_a_form_outlives_the_sign_in_that_it_was_drawn_under(page, client, host, token):
    page.goto(f"{client.base_url}/signin?next=/guesses/submit")
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()
    page.get_by_label("Name").fill("Mine")
    file = {"name": "north.json", "mimeType": "application/json", "buffer": b"{}"}
    page.get_by_label("Archive or files").set_input_files(file)
    replaced = host.accounts.issue("ada", replace=True)
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_role("alert")).to_contain_text("Give your token again")
    page.get_by_label("Token").fill(replaced)
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_role("heading", name="Mine was received")).to_be_visible()


def test_a_file_past_the_limit_is_refused_before_it_is_sent(page, client, token):
    page.goto(f"{client.base_url}/guesses/submit")
    page.locator("#entry").evaluate("form => form.dataset.megabytes = 1")
    page.get_by_label("Token").fill(token)
    page.get_by_label("Name").fill("Mine")
    file = {"name": "a.zip", "mimeType": "application/zip", "buffer": archive({}) + bytes(2**20)}
    page.get_by_label("Archive or files").set_input_files(file)
    page.get_by_role("button", name="Submit").click()
    expect(page.get_by_role("alert")).to_have_text("The upload has 2 MB, and the limit is 1 MB.")


def test_the_forms_install_command_names_a_whole_wheel(page, client, tmp_path):
    page.goto(f"{client.base_url}/guesses/submit")
    *words, address = shlex.split(page.locator("#install").inner_text().splitlines()[-1])
    assert words == ["pip", "install"]
    assert client.get("/install/steelyard-0.0.1-py3-none-any.whl").status_code == 404
    (wheel := tmp_path / Path(address).name).write_bytes(client.get(address).content)
    with zipfile.ZipFile(wheel) as packed:
        names = set(packed.namelist())
        packed.extractall(tmp_path)
    package = Path(steelyard.__file__).parent
    files = (f for f in package.rglob("*") if f.is_file() and f.suffix not in (".pyc", ".so"))
    assert {file.relative_to(package.parent).as_posix() for file in files} == {
        name for name in names if name.startswith("steelyard/")
    }
    script = (
        "from importlib.metadata import distribution; found = distribution('steelyard');"
        "print(found.locate_file(''), len(found.files), *found.entry_points.names)"
    )
    said = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert said.stdout.decode().split()[1:] == [str(len(names)), "steelyard"]
