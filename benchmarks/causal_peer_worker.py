"""pyvene's side of `causal_speed.py`, which starts it with the peer's own Python.

It reads one JSON line of pairs, then answers each line that names a job. Padding is on the right,
so that positions need no correction, and the weights are frozen.
"""

import json
import sys
from contextlib import redirect_stdout
from importlib.metadata import version
from typing import Any

import torch
import transformers

with redirect_stdout(sys.stderr):  # it prints
    import pyvene


class Peer:
    def __init__(self, pairs: list[dict[str, Any]], labels: list[int]) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
        self.model.requires_grad_(False)
        self.pairs, self.labels = pairs, torch.tensor(labels)
        self.base, self.source = (self.padded(side) for side in ("base", "source"))

    def padded(self, side: str) -> dict[str, torch.Tensor]:
        tokens = [torch.tensor(pair[side]) for pair in self.pairs]
        ids = torch.nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=-1)
        return {"input_ids": ids.clamp_min(0), "attention_mask": (ids >= 0).long()}

    def at(self, layer: int, intervention: pyvene.Intervention) -> pyvene.IntervenableModel:
        config = {"layer": layer, "component": "block_output", "intervention": intervention}
        return pyvene.IntervenableModel(config, self.model)

    def logits(self, patched: pyvene.IntervenableModel, position: str) -> torch.Tensor:
        base, source = zip(*(pair["places"][position] for pair in self.pairs), strict=True)
        places = {"sources->base": ([list(source)], [list(base)])}
        _, output = patched(self.base, [self.source], places)
        return output.logits[range(len(self.pairs)), self.base["attention_mask"].sum(1) - 1]

    @torch.no_grad()
    def sweep(self, sites: list[tuple[int, str]]) -> list[list[int]]:
        return [
            self.logits(self.at(layer, pyvene.VanillaIntervention()), position).argmax(-1).tolist()
            for layer, position in sites
        ]

    def das(self, layer: int, n_features: int, steps: int) -> float:
        rotation = pyvene.LowRankRotatedSpaceIntervention(
            embed_dim=self.model.config.n_embd, low_rank_dimension=n_features
        )
        patched, optimiser = (
            self.at(layer, rotation),
            torch.optim.AdamW(rotation.parameters(), 0.01),
        )
        for _ in range(steps):
            loss = torch.nn.functional.cross_entropy(
                self.logits(patched, "last_token"), self.labels
            )
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        return loss.item()


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr  # the libraries print
    setup = json.loads(sys.stdin.readline())
    torch.set_num_threads(setup.pop("threads"))
    peer = Peer(**setup)
    versions = ", ".join(f"{name} {version(name)}" for name in ("pyvene", "transformers"))
    print(json.dumps(versions), file=replies, flush=True)
    for message in map(json.loads, sys.stdin):
        print(json.dumps(getattr(peer, message.pop("job"))(**message)), file=replies, flush=True)


if __name__ == "__main__":
    main()
