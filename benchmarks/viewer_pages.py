"""How long `steelyard view` takes to start, and to give each kind of page, at 420,000 replies.

    python benchmarks/viewer_pages.py

Two scripted models answer 16,800 ten-option questions in all 25 variants, with the replies of
robustness_rescore.py. The whole command serves one run and then both. Each page is asked for once,
so that no earlier answer can help, and is timed until Chromium has loaded it. A search that does
not finish on its first page is followed to its end.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
from playwright.sync_api import Page, sync_playwright
from robustness_rescore import Scripted, reply, write_run

from steelyard import robustness
from steelyard.core import SteelyardWarning
from steelyard.models.generation import Request, Response

PAGES = {
    "the list": "",
    "its last page": "?page=1000000",
    "wrong under one prompt": "?task=prompt&variant=3&verdict=wrong",
    "inconsistent in one subject": "?inconsistent=true&subject=subject+5",
    "a search that finds every question": "?search=best+answer&show=all",
    "a search that finds a few": "?search=only+if+the+total+were+417,+and&show=all",
    "a search that finds nothing": "?search=the+rate+must+be+zero&show=all",
    "a search of the questions": "?search=is+417+squared&within=question&show=all",
}


class Changed(Scripted):
    """A model that gives other replies to one request in eleven."""

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        for index, request in enumerate(requests):
            asked = request if index % 11 else replace(request, max_tokens=1)
            yield index, Response(reply(asked))


@contextmanager
def viewing(label: str, runs: Sequence[Path], cache: Path) -> Iterator[str]:
    """Start the command, say how long that took, and yield its address."""
    command = [sys.executable, "-m", "steelyard", "view", *map(str, runs)]
    started, env = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": str(cache)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env) as process:
        try:
            address = process.stdout.readline().strip() if process.stdout else ""
            if not address:
                sys.exit("The viewer did not start.")
            seconds, used = time.perf_counter() - started, psutil.Process(process.pid)
            print(
                f"{label}: {seconds:.1f} s ({sum(used.cpu_times()[:2]):.1f} s of CPU), "
                f"{used.memory_info().rss / 1e9:.1f} GB in memory"
            )
            yield address
        finally:
            process.terminate()


def time_pages(page: Page, address: str) -> None:
    def load(target: str) -> float:
        started = time.perf_counter()
        page.goto(address + target)
        return time.perf_counter() - started

    for label, query in PAGES.items():
        seconds = [load(query)]
        while "so far" in (status := page.get_by_role("status").inner_text()):
            seconds.append(load(query))
        print(f"  {label}: {' + '.join(f'{s:.2f}' for s in seconds)} s ({status})")
    load("")
    question = page.locator(".items > li > div > a").first.get_attribute("href") or ""
    print(f"  a question: {load(question.removeprefix('/')):.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=16_800)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave or find the runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        root, cache = options.keep or Path(scratch), Path(scratch, "cache")
        root.mkdir(exist_ok=True)
        first, second = root / "first", root / "second"
        if not (second / "result.json").exists():
            write_run(first, options.questions)
            with warnings.catch_warnings(action="ignore", category=SteelyardWarning):
                data = first.with_suffix(".jsonl")
                robustness.run(Changed(), data, out=second, templates="starter", progress=False)
        chromium = os.environ.get("STEELYARD_BROWSER") or shutil.which("chromium")
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        for label, runs in (("One run", [first]), ("Two runs", [first, second])):
            shutil.rmtree(cache, ignore_errors=True)
            with viewing(f"{label}, first start", runs, cache):
                size = sum(file.stat().st_size for file in cache.rglob("*"))
                print(f"  its index: {size / 1e9:.2f} GB")
            with viewing(f"{label}, later start", runs, cache) as address:
                time_pages(page, address)


if __name__ == "__main__":
    main()
