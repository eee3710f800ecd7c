"""A small real board. A submission gives, for each task, a guess at the mean of its numbers.

It holds `TASK.json` files like {"guess": 0.4}, which may also ask the job to `sleep`, to wait for
the file `until`, to write its process id to the file `pid`, or to `fail` in a named way.
"""

import io
import json
import os
import signal
import time
import zipfile
from pathlib import Path

import numpy as np

from steelyard.core.board import DRAWS, About, Column, Measure, Metric, Offer, Problem, Row, Verdict
from steelyard.core.errors import SteelyardError
from steelyard.core.result import Provenance, Result, Score, format_score
from steelyard.core.view import Grid, View
from steelyard.server import Draft, State, Upload
from steelyard.server.records import OPEN

MARKER = "zq-private-marker"
"""Is in every item that is not public."""
TASKS = ("north", "south")


class Guesses:
    about = About("How near is a guess?", "One less the distance.", "A file a task.", "@misc{g}")
    metrics = (Metric("nearness", "Nearness", "Higher is better."),)
    default = Offer(cells=TASKS)

    def __init__(self, name="guesses", subject="method", forms=("files", "repository")):
        self.name, self.title, self.subject, self.forms = name, name.title(), subject, forms

    def columns(self, offer):
        if unknown := set(offer.cells) - set(TASKS):
            raise SteelyardError(f"There is no task {min(unknown)}.")
        return [_column(task) for task in offer.cells or TASKS]

    def is_private(self, offer, form):
        return offer.data != "starter"

    def verify(self, entry, offer):
        if entry.folder is None:
            return Verdict(offer.cells or TASKS)
        files = sorted(entry.folder.rglob("*.json"))
        problems = [
            Problem(file.name, "a task's name", file.stem)
            for file in files
            if file.stem not in TASKS
        ]
        orders = [json.loads(file.read_text()) for file in files]
        problems += [
            Problem(file.name, "a guess", "none")
            for file, order in zip(files, orders, strict=True)
            if "guess" not in order
        ]
        warnings = [f"{file.name} is not read." for file in entry.folder.glob("*.txt")]
        return Verdict([f.stem for f in files], problems, warnings, any(entry.folder.glob("*.py")))

    def run(self, entry, cell, offer, workplace):
        order = {"guess": 0.5}
        if entry.folder:
            order = json.loads(next(entry.folder.rglob(f"{cell}.json")).read_text())
        if workplace.private:
            items = json.loads((workplace.private / f"{cell}.json").read_text())
        else:
            items = _items(workplace.seed if offer.data == "generated" else None)
        _obey(order, items)
        return result(cell, order["guess"], items, offer.data, self.name)

    def measures(self, result):
        scores = np.array(list(result.details.get("items", {}).values()))
        draws = None
        if len(scores):
            draws = np.random.default_rng(0).choice(scores, (DRAWS, len(scores))).mean(1).tolist()
        task = result.provenance.task
        return [Measure(column=_column(task), score=result.scores[task], items=task, draws=draws)]

    def conditions(self, result):
        return "starter data" if result.provenance.data == "starter" else "private data"

    def redact(self, result):
        scores = {name: Score(value=round(s.value, 2)) for name, s in result.scores.items()}
        provenance = Provenance(task=result.provenance.task, data="private")
        return Result(benchmark=self.name, scores=scores, provenance=provenance)

    def view(self, result):
        rows = [(name, format_score(score)) for name, score in result.scores.items()]
        return View(self.title, self.conditions(result), [Grid("", ("Task", "Nearness"), rows)])

    def read(self, path):
        files = sorted(path.glob("*.json")) if path.is_dir() else [path]
        return [Row(path.stem, [Result.load(file) for file in files])]


BOARDS = {"guesses": Guesses(), "guessers": Guesses("guessers", "model", ("model", "responses"))}


def result(task, guess, items=None, data="starter", board="guesses", **provenance):
    scores = {name: 1 - abs(guess - number) for name, number in (items or _items(None)).items()}
    return Result(
        benchmark=board,
        scores={task: Score(value=np.mean(list(scores.values())))},
        details={"items": scores},
        provenance=Provenance(task=task, data=data, **provenance),
    )


def archive(files):
    """A zip of these files, of which those given as dicts become JSON."""
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as packed:
        for name, content in files.items():
            packed.writestr(name, json.dumps(content) if isinstance(content, dict) else content)
    return data.getvalue()


def submit(server, token, guess=0.5, *, board="guesses", name="Mine", files=None, **order):
    """One cell, unless `files` are given."""
    data = archive(files or {"north.json": {"guess": guess, **order}})
    return server.submit(token, Draft(board=board, name=name), [Upload("a.zip", io.BytesIO(data))])


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def settled(server, id, state=State.FINISHED):
    wait_for(lambda: server.submission(id).state not in OPEN)
    found = server.submission(id)
    assert found.state == state, (found.reason, server.admin.jobs(id))
    return found


def _column(task):
    return Column(metric="nearness", key=task, label=task.title(), task=task)


def _items(seed):
    numbers = np.random.default_rng(seed or 0).random(20).tolist()
    return {f"{MARKER if seed else 'item'} {index}": x for index, x in enumerate(numbers)}


def _obey(order, items):
    if "pid" in order:
        with Path(order["pid"]).open("a") as file:
            file.write(f"{os.getpid()}\n")
    time.sleep(order.get("sleep", 0))
    if "until" in order:
        wait_for(Path(order["until"]).exists)
    if "unless" in order and Path(order["unless"]).exists():
        return
    leak = next(iter(items))
    match order.get("fail"):
        case "message":
            raise SteelyardError(f"Cannot score {leak}.")
        case "exception":
            print(leak)
            raise type(leak, (Exception,), {})(leak)
        case "memory":
            raise MemoryError(leak)
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "exit":
            os._exit(3)
