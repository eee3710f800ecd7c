"""auto-circuit's side of `circuits_peer.py`, which starts it with the peer's own Python.

It reads one JSON line of pairs and rankings, then answers each line that names a job and a batch
size with a line of seconds and numbers. Loading the model and naming the edges are not timed.
"""

import json
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from auto_circuit.data import PromptDataLoader, load_datasets_from_json
from auto_circuit.experiment_utils import load_tl_model
from auto_circuit.prune import run_circuits
from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
from auto_circuit.types import Edge, PatchType, PruneScores
from auto_circuit.utils.graph_utils import patchable_model
from auto_circuit.utils.tensor_ops import batch_answer_diffs

CPU = torch.device("cpu")


def mib_name(edge: Edge) -> str:
    name = f"{edge.src.name}->{edge.dest.name}"
    name = re.sub(r"\.([QKV])$", lambda letter: f"<{letter[1].lower()}>", name)
    name = re.sub(r"A(\d+)\.", r"a\1.h", name).replace("MLP ", "m")
    return name.replace("Resid Start", "input").replace("Resid End", "logits")


class Peer:
    def __init__(self, prompts: list[dict[str, Any]], rankings: list[dict[str, Any]]) -> None:
        self.prompts = prompts
        self.lens = load_tl_model("gpt2", CPU)
        self.lens.cfg.use_attn_in = False  # a copy a head that separate q, k and v do not need
        self.model = patchable_model(
            self.lens, factorized=True, slice_output="last_seq", separate_qkv=True, device=CPU
        )
        self.edges = {mib_name(edge): edge for edge in self.model.edges}
        self.rankings = [(self._scores(r["order"]), r["budgets"]) for r in rankings]

    def _scores(self, order: list[str]) -> PruneScores:
        """It ranks by magnitude and keeps all of a tie, so each edge is given its rank."""
        scores = self.model.new_prune_scores()
        for rank, name in enumerate(reversed(order), start=1):
            edge = self.edges[name]
            scores[edge.dest.module_name][edge.patch_idx] = rank
        return scores

    def _loaders(self, batch_size: int) -> Iterator[PromptDataLoader]:
        """A data set for each batch, since a data set caches the prefixes of its first alone."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "batch.json")
            for start in range(0, len(self.prompts), batch_size):
                batch = self.prompts[start : start + batch_size]
                path.write_text(json.dumps({"prompts": batch}))
                loader, _ = load_datasets_from_json(
                    self.lens,
                    path,
                    CPU,
                    batch_size=len(batch),
                    train_test_size=(len(batch), 0),
                    tail_divergence=True,
                    shuffle=False,
                )
                self.model.kv_caches = {len(batch): loader.kv_cache}
                yield loader

    def evaluate(self, batch_size: int) -> torch.Tensor:
        """Logit differences [circuits, pairs], ranking by ranking and budget by budget."""
        batches = []
        for loader in self._loaders(batch_size):
            (batch,), rows = loader, []
            for scores, budgets in self.rankings:
                logits = run_circuits(self.model, loader, budgets, scores, PatchType.TREE_PATCH)
                rows += [batch_answer_diffs(logits[n][batch.key], batch) for n in budgets]
            batches.append(torch.stack(rows))
        return torch.cat(batches, dim=1)

    def eap(self, batch_size: int) -> PruneScores:
        """By mask gradients, which its documentation gives as the fast way to EAP."""
        mean = self.model.new_prune_scores()
        for loader in self._loaders(batch_size):
            scores = mask_gradient_prune_scores(
                self.model, loader, None, "logit", "avg_diff", mask_val=0.0
            )
            for module, values in scores.items():
                mean[module] += values * loader.batch_size / len(self.prompts)
        return mean

    def answer(self, job: str, batch_size: int) -> dict[str, Any]:
        start = time.perf_counter()
        found = self.eap(batch_size) if job == "eap" else self.evaluate(batch_size)
        seconds = time.perf_counter() - start
        if isinstance(found, torch.Tensor):
            return {"seconds": seconds, "values": found.tolist()}
        scores = {name: float(edge.prune_score(found)) for name, edge in self.edges.items()}
        return {"seconds": seconds, "values": scores}


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # the libraries print
    setup = json.loads(sys.stdin.readline())
    torch.set_num_threads(setup.pop("threads"))
    peer = Peer(**setup)
    versions = {name: version(name) for name in ("auto-circuit", "transformer-lens", "torch")}
    print(json.dumps(versions), file=replies, flush=True)
    for line in sys.stdin:
        print(json.dumps(peer.answer(**json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
