"""Writes this release's sample of every stored format: `python -m tests.formats.write_samples`.

Earlier releases' samples are never changed. All inputs are synthetic or model-written.
"""

import io
import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import steelyard
from steelyard import causal, circuits, humanlike, robustness
from steelyard.agreement import Column, ScoreTable
from steelyard.agreement.additions import AddedTable
from steelyard.models.generation import Description, Request, Response, generate
from steelyard.server import Draft, Server, Upload, back_up
from tests.support import tiny

SAMPLES = Path(__file__).with_name("samples")
GRAPH = circuits.Graph(1, 2, 4)
EDGE_SCORES = torch.arange(GRAPH.shape[0])[:, None] - torch.arange(GRAPH.shape[1]) / 8
ROTATION = torch.eye(24)[:, [3, 5]]
REQUESTS = [Request("Name a colour."), Request("Name a city.", temperature=0.7, seed=3)]


ADDED_SCORES = np.array([[0.25], [3.0]])


class Scripted:
    """Answers A, or B when it is asked to sample. It finds every word round."""

    def identity(self):
        return {"script": "A, or B when sampled"}

    def describe(self):
        return Description("scripted")

    def generate(self, requests):
        for index, request in enumerate(requests):
            choice = f"The best answer is {'A' if request.is_greedy else 'B'}"
            yield index, Response("Round" if "spiky" in request.prompt.lower() else choice)


def write_circuits(model):
    for name in ("circuit.json", "circuit.pt"):
        circuits.save_circuit(circuits.Circuit(GRAPH, EDGE_SCORES), name)
    pairs = tiny.task(model, 6)
    found = circuits.discover(model, pairs, progress=False)
    circuits.evaluate(model, pairs, found, progress=False).save("result.json")
    circuits.train_ablation(model, pairs, out="ablation.safetensors", steps=1, progress=False)


def write_featurizers(model):
    sites = [
        causal.Intervention(causal.Site(1, "last_token"), causal.Subspace(ROTATION)),
        causal.Intervention(causal.Site(2, "last_token"), indices=[0, 7]),
    ]
    names = {"task": "ravel", "variable": "Country", "method": "das"}
    cell = causal.save_cell("featurizers", model=model, interventions=sites, **names) / "cell.json"
    cell.write_text(cell.read_text().replace(str(Path("tiny").resolve()), "tiny"))


def write_runs():
    generate(REQUESTS, Scripted(), "responses", progress=False)
    options = {"datasets": "agieval", "limit": 2, "progress": False}
    result = robustness.run(Scripted(), "starter", out="robustness", **options)
    result.details["folder"] = "robustness"
    result.save("robustness/result.json")
    options = {"experiments": "E1", "limit": 2, "samples": 2, "progress": False}
    humanlike.run(Scripted(), "starter", out="humanlike", **options)
    robustness.export("robustness", "transcripts.csv", progress=False)


def is_sampled(reply):
    return reply.endswith("B")


def write_graded_run():
    rows = "id,question,answer,aliases,system_prompt\n1,Capital of Peru?,Lima,Rimac,Be brief.\n"
    Path("own.csv").write_text(rows + "1,Peru's capital?,,,\n2,Capital of Cuba?,Havana,,\n")
    result = robustness.run(
        Scripted(), "own.csv", out="graded", shots=1, grader=is_sampled, progress=False
    )
    result.details["folder"] = "graded"
    result.save("graded/result.json")
    Path("own.csv").unlink()


def write_added_table():
    """Made-up scores, stored as `agreement add` stores them."""
    table = ScoreTable(("net-a", "net-b"), (Column("errors", "", "made up", True),), ADDED_SCORES)
    source = {"name": "sample", "date": "2026-12-31", "licence": "CC0", "credit": "Simulated"}
    added = AddedTable.of(source | {"added": True}, [table])
    Path("added-table.json").write_text(added.model_dump_json(indent=1) + "\n")


def write_server():
    with Server("home", steelyard.app.boards()) as server:
        server.admin.import_rows("circuits", server.board("circuits").read(Path("result.json")))
        upload = Upload("ioi_gpt2/importances.json", io.BytesIO(Path("circuit.json").read_bytes()))
        draft = Draft(board="circuits", name="waiting")
        server.submit(server.accounts.add("sample"), draft, [upload])
        back_up(server, "backup.zip")
    for name in ("config.toml", "steelyard.db"):
        shutil.move(Path("home", name), name)
    shutil.rmtree("home")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, chdir(scratch):
        tiny.build("llama").save_pretrained("tiny")
        llama = steelyard.load_model("tiny", device="cpu")
        write_circuits(llama)
        write_featurizers(llama)
        write_runs()
        write_graded_run()
        write_server()
        write_added_table()
        shutil.rmtree("tiny")
        target = SAMPLES / steelyard.__version__
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(".", target, ignore=shutil.ignore_patterns(".*"))
