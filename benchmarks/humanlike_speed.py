"""Time both measures beside 100 samples a cell through transformers' `generate`, on the CPU.

The cells are the first of each closed-answer experiment of the starter stimuli. All three see the
same prompts in float32 at temperature 1, and start from a loaded model with nothing stored.
transformers draws a prompt's samples as one batch. Times are CPU seconds of one thread.
"""

import argparse
import time
from collections import Counter, defaultdict
from collections.abc import Callable

import torch

import steelyard
from steelyard.humanlike.data import load_stimuli
from steelyard.humanlike.measures import Respondent
from steelyard.humanlike.options import HumanlikeOptions
from steelyard.humanlike.replies import Observation
from steelyard.humanlike.trials import Trial
from steelyard.models import Model
from steelyard.models.generation import LocalModel

CLOSED = ("E1", "E3", "E6", "E7", "E10")


def first_cells(experiment: str, n_cells: int) -> list[list[Trial]]:
    """List the trials of each cell, one for each order of its options."""
    cells = defaultdict(list)
    for trial in load_stimuli("starter", [experiment], "corrected").trials:
        cells[trial.cell].append(trial)
    return list(cells.values())[:n_cells]


def with_transformers(
    model: Model, local: LocalModel, respondent: Respondent, cells: list[list[Trial]]
) -> list[Observation]:
    answers: list[Observation] = []
    for orders in cells:
        for trial in orders:
            prompt = local.render(respondent.request(trial))
            inputs = model.tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
            tokens = model.module.generate(
                **inputs,
                do_sample=True,
                temperature=1.0,
                top_k=0,
                top_p=1.0,
                max_new_tokens=respondent.max_tokens,
                num_return_sequences=respondent.options.samples // len(orders),
                pad_token_id=model.tokenizer.eos_token_id,
            )[:, inputs["input_ids"].shape[1] :]
            replies = model.tokenizer.batch_decode(tokens, skip_special_tokens=True)
            for reply in replies:
                answers += respondent.code(trial, reply)
    return answers


def share_of_other(answers: list[Observation]) -> float:
    weights: Counter[str] = Counter()
    for answer in answers:
        weights[answer.code] += answer.weight
    return weights["Other"] / weights.total()


def timed(work: Callable[[], list[Observation]]) -> tuple[float, float]:
    """Give the seconds taken, and the share of Other to check that all three measure alike."""
    start = time.process_time()
    answers = work()
    return time.process_time() - start, share_of_other(answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--experiments", nargs="+", default=CLOSED)
    parser.add_argument("--cells", type=int, default=1, help="of each experiment")
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--max-tokens", type=int, default=8, help="few, which favours transformers")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = steelyard.load_model(args.model, device="cpu")
    local = LocalModel(model)

    def measures(cells: list[list[Trial]], samples: int) -> list[Callable[[], list[Observation]]]:
        trials = [trial for orders in cells for trial in orders]

        def respondent(measure: str) -> Respondent:
            options = HumanlikeOptions(measure=measure, samples=samples, max_tokens=args.max_tokens)
            return Respondent(local, trials, options, progress=False)

        return [
            lambda: with_transformers(model, local, respondent("exact"), cells),
            lambda: respondent("sampled").measure(None)[0],
            lambda: respondent("exact").measure(None)[0],
        ]

    for warm_up in measures(first_cells("E3", 1), 1):
        warm_up()
    print(f"{args.model}, {args.samples} samples of at most {args.max_tokens} tokens\n")
    print("| | `generate` | Sampled | Exact | Times faster | Other |\n" + "|---" * 6 + "|")
    for name in args.experiments:
        rows = map(timed, measures(first_cells(name, args.cells), args.samples))
        (theirs, *ours), others = zip(*rows, strict=True)
        cells = [
            name,
            *(f"{seconds:.2f}" for seconds in (theirs, *ours)),
            ", ".join(f"{theirs / seconds:.1f}" for seconds in ours),
            ", ".join(f"{share:.0%}" for share in others),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
