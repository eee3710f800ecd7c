"""DAS on GPT-2 against the full vector and a random subspace, on held-out starter pairs.

The test split shares no template, name or city with the training split.
"""

import argparse

import steelyard
from steelyard import causal
from steelyard.core.view import format_score

COLUMNS = {
    "best": "Method",
    "selected": "Site chosen on validation",
    "full_vector/best": "Full vector",
    "control/best": "Random subspace",
    "best_minus_full_vector": "Less the full vector",
    "best_minus_control": "Less the random subspace",
}
CELLS = {
    "output_token": ("ioi", 400, {}),
    "output_position": ("ioi", 400, {}),
    "Country": ("ravel", 2400, {"layers": range(0, 12, 2), "positions": ["entity_last_token"]}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variables", nargs="*", default=list(CELLS))
    parser.add_argument("--method", default="das")
    parser.add_argument("--protocol", default="corrected")
    parser.add_argument("--limit", type=int, default=240, help="test rows")
    args = parser.parse_args()
    model = steelyard.load_model("openai-community/gpt2")

    print(f"| Variable | Pairs, train and test | {' | '.join(COLUMNS.values())} |")
    print("|---" * (2 + len(COLUMNS)) + "|")
    for variable in args.variables:
        task, train_limit, sites = CELLS[variable]
        experiment = causal.Experiment(
            task,
            variable,
            "starter",
            limit=args.limit,
            train_limit=train_limit,
            protocol=args.protocol,
        )
        result = causal.train(model, experiment, args.method, **sites).result
        pairs = [
            sum(counts["used"] for counts in part["sets"].values())
            for part in (result.details["training"], result.details)
        ]
        scores = (format_score(result.scores[name], 2) for name in COLUMNS)
        print(f"| {variable} | {pairs[0]:,} and {pairs[1]:,} | {' | '.join(scores)} |", flush=True)


if __name__ == "__main__":
    main()
