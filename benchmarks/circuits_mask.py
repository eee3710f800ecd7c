"""Time the learned mask, and score it beside EAP-IG-inputs on pairs that neither has seen.

Run it on an otherwise idle machine.
"""

import argparse
import time

import steelyard
from steelyard import circuits, tasks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="starter", help="IOI rows to train on; 100 are used")
    parser.add_argument("--split", default="test", help="of the 128 starter pairs to score on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="of the mask; by default the method's own")
    parser.add_argument("--objectives", nargs="+", default=("cpr", "cmd"))
    args = parser.parse_args()

    model = steelyard.load_model("openai-community/gpt2")
    train = tasks.load("ioi", args.data, split="train", limit=100)
    held_out = tasks.load("ioi", "starter", split=args.split, limit=128)
    print("| Score | Method | Seconds | Value | Faithfulness from 0.1% to 50% |")
    print("|---|---|---|---|---|")
    for method, objective in (("eap-ig-inputs", None), *(("mask", o) for o in args.objectives)):
        steps = args.steps if objective else None
        start = time.perf_counter()
        circuit = circuits.discover(
            model, train, method, objective=objective, steps=steps, seed=args.seed, progress=False
        )
        seconds = time.perf_counter() - start
        result = circuits.evaluate(model, held_out, circuit, progress=False)
        for name in [objective] if objective else ["cpr", "cmd"]:
            score, curve = result.scores[name], result.details["curves"][name]["faithfulness"]
            print(
                f"| {name.upper()} | `{method}` | {seconds:.0f} "
                f"| {score.value:.3f} [{score.low:.3f}, {score.high:.3f}] "
                f"| {', '.join(f'{f:.2f}' for f in curve[:-1])} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
