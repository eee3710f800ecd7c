import gc
import json
import os
import shlex
import shutil
from functools import cache
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import steelyard
from steelyard.cli.main import main, parse
from tests.support import tiny
from tests.support.server import serve


def pytest_collection_finish():
    # Freeing a model collects garbage, which would otherwise walk all of torch and every test.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _no_added_tables(tmp_path_factory):
    """Tables that a developer has added to a catalog must not change a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("user-data")))
        yield


@pytest.fixture(scope="session")
def shared():
    """Upstream's values and other people's data, which are not in the repository."""
    named = os.environ.get("STEELYARD_SHARED")
    folder = Path(named) if named else Path(__file__).parents[2] / "shared"
    if not (folder / "expected" / "circuits").is_dir():
        if named:
            pytest.fail(f"STEELYARD_SHARED names {folder}, which holds no expected/circuits")
        pytest.skip("needs upstream's reference values; set STEELYARD_SHARED")
    return folder


@pytest.fixture(scope="session")
def expected(shared):
    return shared / "expected" / "circuits"


@pytest.fixture(scope="session")
def gpt2():
    return steelyard.load_model("openai-community/gpt2")


@pytest.fixture(scope="session")
def smollm2():
    return steelyard.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    @cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        tiny.build(family).save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session", params=list(tiny.CONFIGS))
def model(request, tiny_folder):
    """A tiny random model of each family in turn."""
    return steelyard.load_model(tiny_folder(request.param), device="cpu")


@pytest.fixture(scope="session")
def llama(tiny_folder):
    return steelyard.load_model(tiny_folder("llama"), device="cpu")


@pytest.fixture
def pairs_file(llama, tmp_path):
    path = tmp_path / "pairs.jsonl"
    fields = ("clean", "counterfactual", "correct", "incorrect")
    rows = [{name: getattr(pair, name) for name in fields} for pair in tiny.task(llama)]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def server():
    with serve() as running:
        yield running


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process; gives its exit status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def browser():
    path = os.environ.get("STEELYARD_BROWSER") or shutil.which("chromium")
    if not path:
        pytest.skip("needs chromium on PATH, or STEELYARD_BROWSER")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def open_report(browser):
    """Opens and unfolds a report, and afterwards checks that it fetched and logged nothing."""
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: line.type == "error" and problems.append(line.text))
    page.on(
        "request", lambda request: request.is_navigation_request() or problems.append(request.url)
    )

    def open_(path):
        page.goto(path.as_uri())
        page.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")
        page.wait_for_selector(".chart:not([data-drawn])", state="detached")
        return page

    yield open_
    page.close()
    assert problems == []


@pytest.fixture(scope="session")
def recorded_commands():
    """Check the details of every Result that a test makes, and gather their commands."""
    construct, commands = steelyard.Result.__init__, set()

    def checked(self, **fields):
        construct(self, **fields)
        self.validate_details()
        commands.add(self.provenance.command)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(steelyard.Result, "__init__", checked)
        yield commands


@pytest.fixture(autouse=True)
def _recorded_commands_parse(recorded_commands):
    yield
    while recorded_commands:
        if command := recorded_commands.pop():
            parse(shlex.split(command)[1:])


@pytest.fixture(autouse=True)
def _no_state_from_this_machine(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("STEELYARD_CHECKPOINTS", str(tmp_path_factory.getbasetemp() / "checkpoints"))
    monkeypatch.delenv("STEELYARD_DATA", raising=False)
