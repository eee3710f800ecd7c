"""Tiny models, submissions and private folders for the four boards."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
import transformers

from steelyard import causal, load_model
from steelyard.app.registry import boards
from steelyard.circuits import Graph
from steelyard.core.board import Board, Entry, Offer, Workplace
from steelyard.tasks import ioi
from tests.support import humanlike, quiz, submissions, tiny

MARKER = "zqxjk"
SEED = 8_675_309_123_456_789
GRAPH = Graph(3, 4, 24)
CARD = "---\nlicense: mit\n---\n" + "A tiny model with random weights, made for a test. " * 6


@cache
def gpt2_tokenizer():
    return transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")


def save_model(folder, family="llama", seed=0):
    """With GPT-2's tokenizer, so that it can read every task's rows."""
    tokenizer = gpt2_tokenizer()
    end = tokenizer.eos_token_id
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 512}
    module = tiny.build(family, **sizes, bos_token_id=end, eos_token_id=end)
    generator = torch.Generator().manual_seed(seed)
    for weight in module.parameters():
        weight.data += 0.05 * torch.randn(weight.shape, generator=generator)
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "README.md").write_text(CARD)
    return folder


def write_circuits(folder, names, seed=0):
    for name in names:
        submissions.write(folder / name / "scores.pt", submissions.scores(GRAPH, seed=seed))
    return Entry("files", folder)


def write_featurizers(folder, model, task, variable, sites, *, method="random", seed=0):
    loaded = load_model(model, device="cpu")
    generator = torch.Generator().manual_seed(seed)
    widths = [loaded.decoder.d_model if s.head is None else loaded.decoder.d_head for s in sites]
    interventions = [
        causal.Intervention(site, causal.Subspace.random(width, width // 2, generator))
        for site, width in zip(sites, widths, strict=True)
    ]
    options = {"task": task, "variable": variable, "method": method, "model": loaded}
    if task == "ioi":
        options["coefficients"] = causal.LinearModel(bias=0, token_coeff=1, position_coeff=1)
    causal.save_cell(folder, interventions=interventions, **options)
    return Entry("files", folder)


def marked_ioi(split, n):
    """Starter rows whose every prompt begins with the marker."""
    text = json.dumps(ioi.generate(split, n))
    for key in ("prompt", "template"):
        text = text.replace(f'"{key}": "', f'"{key}": "{MARKER} ')
    return json.loads(text)


def marked_pairs(n):
    """All end alike, so that even a random model has a steady effect to explain."""
    return [
        {"clean": f"{MARKER} {i} hot", "counterfactual": f"{MARKER} {i} cold"}
        | {"correct": " yes", "incorrect": " no"}
        for i in range(n)
    ]


@dataclass
class Case:
    """Two submissions to one cell of a board, on an operator's folder that holds the marker."""

    board: Board
    offer: Offer
    entries: list[Entry]
    private: Path

    def run(self, entry, scratch):
        verdict = self.board.verify(entry, self.offer)
        assert not verdict.problems
        workplace = Workplace(SEED, self.private, scratch)
        return self.board.run(entry, verdict.cells[0], self.offer, workplace)


def case_of(name, folder, models):
    private = folder / f"private-{MARKER}"
    settings, entries = _CASES[name](folder, private, models)
    return Case(boards()[name], Offer(data=str(private), **settings), entries, private)


def _circuits(folder, private, models):
    quiz.write(private / "custom" / "test.jsonl", marked_pairs(40))
    entries = [write_circuits(folder / str(seed), ["custom_first"], seed) for seed in (0, 1)]
    return {"cells": [f"custom/{models[0]}"]}, entries


def _causal(folder, private, models):
    for split in ("train", "test"):
        quiz.write(private / "ioi" / f"{split}.jsonl", marked_ioi(split, 40))
    heads = [causal.Site(layer, head=head) for layer, head in ((0, 1), (1, 2))]
    entries = [
        write_featurizers(folder / str(seed), models[0], "ioi", "output_token", heads, seed=seed)
        for seed in (0, 1)
    ]
    return {"cells": [f"ioi/output_token/{models[0]}"], "settings": {"filter": False}}, entries


def _robustness(folder, private, models):
    rows = quiz.rows(3, subject=lambda i: f"{MARKER} {i % 2}")
    marked = [
        row | {"id": f"{MARKER}{i}", "question": f"{MARKER} {row['question']}"}
        for i, row in enumerate(rows)
    ]
    quiz.write(private / "agieval.jsonl", marked)
    return _of_models(models, cells=["agieval"], settings={"max_new_tokens": 2})


def _humanlike(folder, private, models):
    private.mkdir(parents=True)
    codes, cells = (f"{MARKER} a", f"{MARKER} b"), [(f"{MARKER}{i}", i) for i in range(24)]
    humanlike.table(
        private / "stimuli.csv",
        "Experiment,Question_ID,Item,Condition,Prompt,Options,Codes",
        *(
            ("taste", id, id, f"{MARKER} {i % 2}", f"{MARKER} {i}?", "yes|no", "|".join(codes))
            for id, i in cells
        ),
    )
    humanlike.table(
        private / "human.csv",
        "Experiment,Question_ID,Coding,Count",
        *(("taste", id, codes[k], 1 + (i * (k + 2)) % 9) for id, i in cells for k in (0, 1)),
    )
    return _of_models(models, cells=["taste"], settings={"measure": "exact", "max_tokens": 3})


def _of_models(models, **settings):
    names = list(map(str, models))
    return {"models": names, **settings}, [Entry("model", address=name) for name in names]


_CASES = {
    "circuits": _circuits,
    "causal": _causal,
    "robustness": _robustness,
    "humanlike": _humanlike,
}
NAMES = tuple(_CASES)
