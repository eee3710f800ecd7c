"""Count the operations that each circuit job would launch on a card, and its waits for the card.

    python -m benchmarks.circuits_launches

The jobs run on the tests' simulated card, with a narrow random model of GPT-2's depth and heads. A
wait is a copy to or from the host, or a result whose shape depends on the data.
"""

import warnings
from collections.abc import Callable
from functools import partial

import torch
import transformers

import steelyard
from steelyard import circuits
from steelyard.tasks import Pair
from tests.support import devices

BATCH_SIZE = 4


def pairs(n: int) -> list[Pair]:
    return [Pair([1, 2, 3, 10 + i, 4, 5], [1, 2, 3, 40 + i, 4, 5], 6, 7) for i in range(n)]


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    sizes = {"n_embd": 48, "vocab_size": 64, "bos_token_id": 1, "eos_token_id": 1}
    module = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    with devices.simulated() as cards:
        model = steelyard.load_model(module.to(cards.first))
        shared = {"batch_size": BATCH_SIZE, "progress": False}
        discover = partial(circuits.discover, model, **shared)
        circuit = discover(pairs(BATCH_SIZE))
        jobs: dict[str, Callable[[int], object]] = {
            "CPR and CMD, a batch": lambda n: circuits.evaluate(
                model, pairs(n * BATCH_SIZE), circuit, **shared
            ),
            "EAP-IG-inputs, a batch": lambda n: discover(pairs(n * BATCH_SIZE)),
            "`mask`, a step": lambda n: discover(pairs(BATCH_SIZE), "mask", steps=n),
        }

        def counted(job: Callable[[int], object], n: int) -> torch.Tensor:
            before = torch.tensor([cards.launches, cards.waits.total()])
            job(n)
            return torch.tensor([cards.launches, cards.waits.total()]) - before

        print("| Job | Launches | Waits |\n|---|---|---|")
        for name, job in jobs.items():
            launches, waits = (counted(job, 2) - counted(job, 1)).tolist()
            print(f"| {name} | {launches:,} | {waits:,} |")


if __name__ == "__main__":
    main()
