"""Time the circuit jobs in units of one plain transformers forward pass over the same prompts.

Each job is timed between two plain passes and divided by their mean, so a machine whose speed
drifts still gives a fair ratio. Run it on an otherwise idle machine.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import steelyard
from steelyard import circuits


def plain_pass(name: str, prompts: list[str]) -> Callable[[], object]:
    """float32, all logits, one padded batch, transformers' own defaults."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    texts = [tokenizer.bos_token + prompt for prompt in prompts]
    batch = tokenizer(texts, padding=True, add_special_tokens=False, return_tensors="pt")
    return torch.no_grad()(lambda: model(**batch))


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def in_turns(
    timed: dict[str, Callable[[], Any]],
    unit: Callable[[], object],
    rounds: int,
    clock: Callable[[Callable[[], object]], float] = seconds,
) -> tuple[list[float], dict[str, list[float]], dict[str, list[float]]]:
    """The unit's seconds, each job's, and each job's ratios to the units on either side of it."""
    units = [clock(unit)]
    times: dict[str, list[float]] = {name: [] for name in timed}
    ratios: dict[str, list[float]] = {name: [] for name in timed}
    for _ in range(rounds):
        for name, job in timed.items():
            times[name].append(clock(job))
            units.append(clock(unit))
            ratios[name].append(times[name][-1] / statistics.mean(units[-2:]))
    return units, times, ratios


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--data", default="starter", help="IOI rows, of which 64 are used")
    parser.add_argument(
        "--circuit", help="the circuit to score; by default EAP-IG-inputs finds one"
    )
    parser.add_argument("--dtype", default="float32", help="of the jobs")
    parser.add_argument("--exact", action="store_true", help="time only `exact`, on two pairs")
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args()


def ioi(args: argparse.Namespace) -> steelyard.tasks.Pairs:
    return steelyard.tasks.load("ioi", args.data, limit=64)


def jobs(args: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    warnings.simplefilter("ignore", steelyard.SteelyardWarning)
    model, pairs = steelyard.load_model(args.model, device="cpu", dtype=args.dtype), ioi(args)
    discover = partial(circuits.discover, model, pairs, progress=False)
    if args.exact:
        two = pairs[:2]
        return {
            "`exact`, two pairs": partial(circuits.discover, model, two, "exact", progress=False)
        }
    circuit = circuits.load_circuit(args.circuit) if args.circuit else discover()
    return {
        "CPR and CMD together": partial(circuits.evaluate, model, pairs, circuit, progress=False),
        "EAP-IG-inputs, 5 steps": partial(discover, "eap-ig-inputs"),
        "EAP": partial(discover, "eap"),
    }


def main() -> None:
    args = arguments(__doc__)
    timed, pairs = jobs(args), ioi(args)
    unit = plain_pass(args.model, [str(pair.clean) for pair in pairs])
    unit()  # the first call pays for loading and for starting threads

    units, times, ratios = in_turns(timed, unit, args.rounds)

    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{torch.get_num_threads()} threads, {len(pairs)} pairs, {args.rounds} rounds")
    print(
        f"One plain pass: {statistics.median(units):.2f} s ({min(units):.2f} to {max(units):.2f})\n"
    )
    print("| Job | Seconds | Plain passes, median | Range |\n|---|---|---|---|")
    for name, values in ratios.items():
        print(
            f"| {name} | {statistics.median(times[name]):.1f} | {statistics.median(values):.2f} "
            f"| {min(values):.2f} to {max(values):.2f} |"
        )


if __name__ == "__main__":
    main()
