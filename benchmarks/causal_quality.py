"""DAS on GPT-2 against the full vector and a random subspace, on held-out starter pairs."""

import argparse
from collections.abc import Iterator

import steelyard
from steelyard import causal
from steelyard.core.result import format_score
from steelyard.tasks.ravel import generate

COLUMNS = {
    "selected": "Method",
    "full_vector/selected": "Full vector",
    "control/selected": "Random subspace",
    "selected_minus_full_vector": "Less the full vector",
    "selected_minus_control": "Less the random subspace",
}
VARIABLES = ("output_token", "output_position", "Country")
CITY_ROWS, CITY_TEST_ROWS = 2400, 450
Results = Iterator[tuple[str, steelyard.Result]]


def names(model: steelyard.models.Model, variable: str, method: str) -> Results:
    experiment = causal.Experiment("ioi", variable, "starter", limit=240, train_limit=400)
    trained = causal.train(model, experiment, method, epochs=2)
    yield f"{variable}, new names and templates", trained.result


def cities(model: steelyard.models.Model, variable: str, method: str) -> Results:
    rows = generate("train", CITY_ROWS + 2 * CITY_TEST_ROWS)

    def pairs(row: dict) -> set[tuple[str, str]]:
        sources = (row[f"{name}_counterfactual"] for name in ("attribute", "wikipedia"))
        return {(row["entity"], source["entity"]) for source in sources}

    train, seen = rows[:CITY_ROWS], set().union(*map(pairs, rows[:CITY_ROWS]))
    held_out = [row for row in rows[CITY_ROWS:] if seen.isdisjoint(pairs(row))][:CITY_TEST_ROWS]
    experiment = causal.Experiment("ravel", variable, held_out, train_data=train, balance=True)
    sites = {"layers": [4, 7], "positions": ["entity_last_token"]}
    trained = causal.train(model, experiment, method, epochs=4, batch_size=32, **sites)
    yield f"{variable}, new pairs of known cities", trained.result
    unseen = experiment.replace(data=generate("test", CITY_TEST_ROWS))
    yield (
        f"{variable}, new cities and templates",
        causal.evaluate(model, unseen, trained.interventions),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variables", nargs="*", default=VARIABLES)
    parser.add_argument("--method", default="das")
    args = parser.parse_args()
    model = steelyard.load_model("openai-community/gpt2")

    print(f"| Variable | Pairs | {' | '.join(COLUMNS.values())} |")
    print("|---" * (2 + len(COLUMNS)) + "|")
    for variable in args.variables:
        run = names if variable.startswith("output") else cities
        for label, result in run(model, variable, args.method):
            pairs = sum(counts["used"] for counts in result.details["sets"].values())
            scores = (format_score(result.scores[name], 2) for name in COLUMNS)
            print(f"| {label} | {pairs:,} | {' | '.join(scores)} |", flush=True)


if __name__ == "__main__":
    main()
