"""The viewer of transcripts: what its pages list, its cache, and the command in a real browser."""

import asyncio
import html
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import pandas
import psutil
import pytest

from steelyard import SteelyardError, humanlike, robustness
from steelyard.models.generation import Response
from steelyard.robustness.options import TranscriptOptions
from steelyard.web import browsing, transcript_index, viewer
from tests.support import quiz

HOSTILE = '<img src=x onerror="document.title=1"><script>x()</script>{{ 7*7 }}\u202e\0\ud83d\x1b[2J'
LONG = "Hay. " * 300


def before(prompt):
    n = quiz.number(prompt)
    if n == 4:
        return Response("Let me see", "length")
    text = {3: f"{HOSTILE}\n", 5: f"Nål. {LONG}\n"}.get(n, "") + quiz.choosing(prompt, n in (1, 7))
    return Response(text, reasoning="A hidden doubt." if n == 6 else "Easy.")


def after(prompt):
    """Question 2 is lost in slot A, 5 everywhere, 1 is won, and 7 wavers between wrong answers."""
    n, is_first = quiz.number(prompt), f"\nA: {quiz.number(prompt) + 100}\n" in prompt
    if n in (1, 5, 7) or (n == 2 and is_first):
        return quiz.choosing(prompt, {1: 0, 7: 1 + is_first}.get(n, 1))
    return before(prompt)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    rows = quiz.rows(8, subject=lambda i: ["even", "odd & <b>"][i % 2])
    data = quiz.write(folder / "sums.jsonl", [row | {"id": f"q{i}"} for i, row in enumerate(rows)])
    shots = quiz.write(folder / "shots.jsonl", [quiz.rows(1)[0] | {"question": "A solved one?"}])
    for script in (before, after):
        quiz.run(script, data, out=folder / script.__name__, shots=1, shot_data=shots)
    return folder / "before", folder / "after"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/steelyard/viewer"


class Visitor:
    def __init__(self, *sources, **options):
        self.app = viewer.create_viewer(sources, TranscriptOptions(**options), progress=False)

    def get(self, address, host="127.0.0.1:8000"):
        client = httpx.AsyncClient(transport=httpx.ASGITransport(self.app))
        with ThreadPoolExecutor(1) as thread:  # the browser's fixture keeps a loop in this one
            return thread.submit(asyncio.run, client.get(f"http://{host}{address}")).result()

    def listed(self, query=""):
        page = self.get(f"/?{query}").raise_for_status().text
        return " ".join(re.findall(r"<bdi>([^<]*)</bdi></small>\s*<a href=\"/item", page))

    def first(self, query=""):
        address = re.search(r'href="(/item[^"]*)', self.get(f"/?{query}").text)[1]
        return self.get(html.unescape(address)).raise_for_status().text


def test_filters_and_searches(runs):
    visitor = Visitor(runs[0])
    expected = {
        "": "q0 q1 q2 q3 q4 q5 q6 q7",
        "verdict=wrong": "q1 q7",
        "subject=odd+%26+<b>&verdict=right": "q3 q5",
        "finish=length&dataset=custom": "q4",
        "dataset=math": "",
        "inconsistent=true": "q4",
        "search=NÅL.": "q5",
        "search=2+%2B+100": "q2",
        "search=2+%2B+100&within=reply": "",
        "search=hidden+doubt": "q6",
        "search=hidden+doubt&within=reply": "",
        "search=answer&within=thinking": "",
        "search=q3&within=id": "q3",
        "search=%00": "q3",
        "search=.*": "",
        "search=answer+is+B&task=choice_order&variant=B&verdict=right": "q0 q2 q3 q5 q6",
        "search=answer+is+B&task=choice_order&variant=C&verdict=right": "",
    }
    assert {query: visitor.listed(query) for query in expected} == expected


def test_two_runs_open_on_what_flipped_worst_first(runs):
    visitor = Visitor(*runs)
    expected = {
        "": "q5 q2 q1",
        "show=worse": "q5 q2",
        "show=better": "q1",
        "show=less-consistent": "q2 q7",
        "task=prompt": "q5 q1",
        "show=all&verdict=unreadable": "q4",
    }
    assert {query: visitor.listed(query) for query in expected} == expected
    assert "No question flipped" in Visitor(runs[0], runs[0]).get("/").text


def test_a_slow_search_carries_on_and_pages_cover_the_list(runs, monkeypatch):
    monkeypatch.setattr(browsing, "SEARCH_SECONDS", -1)
    monkeypatch.setattr(viewer, "PAGE_SIZE", 3)
    visitor = Visitor(runs[0])
    pages = [visitor.get("/?search=best").text for _ in range(8)]
    assert ['http-equiv="refresh"' in page for page in pages] == [True] * 7 + [False]
    listed = [visitor.listed(f"search=best&page={page}") for page in (1, 2, 99)]
    assert listed == ["q0 q1 q2", "q3 q5 q6", "q7"]


def test_other_hosts_and_bad_addresses_are_refused(runs):
    visitor = Visitor(runs[0])
    refused = visitor.get("/", host="127.0.0.1.example.org")
    assert (refused.status_code, "What is" in refused.text) == (400, False)
    assert visitor.get("/", host="localhost:9").status_code == 200
    addresses = ("/item?key=<b>", "/docs", "/?page=0", "/?show=<b>", "/item")
    assert [visitor.get(address).status_code for address in addresses] == [404, 404, 422, 422, 422]
    assert "default-src 'none'" in visitor.get("/docs").headers["content-security-policy"]


def test_an_unfinished_run_and_its_cache(runs, tmp_path, cache, monkeypatch):
    folder = shutil.copytree(runs[1], tmp_path / "run")
    (folder / "result.json").unlink()
    (file,) = folder.glob("responses/*/*.jsonl")
    whole, files = file.read_bytes(), sorted(folder.rglob("*"))
    file.write_bytes(whole[: len(whole) // 2])
    assert Visitor(folder).listed("verdict=missing&finish=no_response").endswith("q6 q7")
    assert "q5" not in Visitor(runs[0], folder).listed(), "a missing reply has not flipped"

    with monkeypatch.context() as patch:
        patch.setattr(transcript_index, "_read", None)
        assert "no response" in Visitor(folder).first("search=q7")
    file.write_bytes(whole)
    assert Visitor(folder).listed("verdict=missing") == ""
    for damaged in cache.glob("*/replies.parquet"):
        damaged.write_text("lost")
    assert Visitor(folder).listed("search=q7") == "q7"
    assert sorted(folder.rglob("*")) == files, "nothing is written into the run's folder"

    shutil.rmtree(folder)
    Visitor(runs[0])
    assert not any(str(folder) in about.read_text() for about in cache.glob("*/about.json"))


def test_a_table_of_replies_beside_a_run(runs, tmp_path):
    robustness.export(runs[1], tmp_path / "replies.csv", progress=False)
    visitor = Visitor(runs[0], tmp_path / "replies.csv")
    assert visitor.listed() == "q5 q2 q1"
    assert visitor.first().count('<mark class="answer">') == 2 * 19


def test_a_run_with_another_shuffle_says_where_its_key_is():
    logs = Path(__file__).parents[1] / "robustness/logs/inspect"
    page = Visitor(logs / "choices/plain.eval", logs / "other_model.eval").first()
    assert re.findall(r"the key is (\w) here", page) == ["C"]


def test_humanlikeness(runs, tmp_path):
    stimuli = pandas.DataFrame(
        {"ID": [1, 2, 3], "Item": ["tea", "jam", "ink"], "Options": "yes|no"}
    )
    stimuli["Prompt"] = "Is it " + stimuli.Item + "?"
    people = pandas.DataFrame({"ID": [1, 2, 3], "Coding": "yes", "count": 5})
    for name, denied in (("one", "tea"), ("two", "ink")):
        model = quiz.Scripted(lambda prompt, no=denied: "Oh, no." if no in prompt else "Oh, yes.")
        quiz.quietly(humanlike.run, model, stimuli, human=people, samples=4, out=tmp_path / name)
    visitor = Visitor(tmp_path / "one", tmp_path / "two")
    assert (visitor.listed(), visitor.listed("show=worse")) == ("ink tea", "ink")
    page = visitor.first()
    assert re.findall(r'<b>\W (\d)</b>.*?"answer">(\w+)', page, re.S) == [("4", "yes"), ("4", "no")]
    with pytest.raises(SteelyardError, match="different benchmarks"):
        Visitor(runs[0], tmp_path / "one")
    with pytest.raises(SteelyardError, match="--grader is for SCORE"):
        Visitor(tmp_path / "one", grader="text")


def test_mistakes_on_the_command_line(cli, runs, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = cli("view", runs[0], "--port", taken.getsockname()[1])
    for (status, out, error), cause in (
        (busy, "Cannot listen"),
        (cli("view", tmp_path / "absent"), "There is no folder"),
        (cli("view", tmp_path), "holds neither a run"),
    ):
        assert (status, out, cause in error) == (2, "", True)


@contextmanager
def command(*runs):
    words = [sys.executable, "-m", "steelyard", "view", *runs]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), psutil.Process(process.pid)
        finally:
            process.terminate()
    assert process.returncode == 0


def test_from_the_command_to_the_guilty_transcript(browser, runs):
    page, problems = browser.new_page(viewport={"width": 390, "height": 800}), []
    with command(*runs) as (address, process), closing(page):
        page.on("request", lambda sent: sent.url.startswith(address) or problems.append(sent.url))
        page.on("console", lambda line: line.type == "error" and problems.append(line.text))
        page.goto(address)
        page.get_by_role("link", name="What is 5 + 100?").click()
        first = page.locator("#v0")
        assert first.locator("mark.answer").all_inner_texts() == ["B", "C"]
        assert not re.search("Nål|Easy|solved", first.inner_text())
        for label in ("earlier characters", "Thinking", "1 shot"):
            first.get_by_text(label).first.click()
        assert re.search("Nål.*Easy.*A solved one", first.inner_text(), re.S)

        page.get_by_role("link", name="Next").click()
        assert page.locator("h2, h3").all_inner_texts()[:2] == ["Flipped 1", "slot A worse"]

        page.get_by_role("link", name="Back to the list").click()
        page.get_by_label("Search").fill("<img src")
        page.get_by_label("Subject").select_option("odd & <b>")
        page.get_by_role("button", name="Filter").click()
        page.get_by_role("link", name="Look in all questions").click()
        page.goto(page.url)
        page.get_by_role("link", name="What is 3 + 100?").click()
        said = page.locator("#v0 .reply > .said").first.inner_text()
        assert said.startswith(HOSTILE[:-7] + r"\u202e\u0000\ud83d\u001b[2J")
        assert page.locator("main img, script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        assert not any("libtorch" in part.path for part in process.memory_maps())
    assert problems == []
