"""Time 100 samples of a prompt beside transformers' `generate`, on the CPU in float32.

Both sample at temperature 1 from the whole vocabulary, until the model ends its reply or reaches
the limit; no `Stop` is used. transformers is credited with its fastest batch size. Use an idle
machine.
"""

import argparse
import time

import torch

import steelyard
from steelyard.models import Model
from steelyard.models.generation import LocalModel, Request, generate

CASES = {
    "Closed answer": Request(
        'Is the made-up word "molubo" a better name for a round thing or for a spiky thing? '
        'Reply with "round" or "spiky" only.',
        max_tokens=4,
    ),
    "Free text": Request(
        "Repeat this fragment and complete it as one sentence: The sailor handed the",
        max_tokens=24,
    ),
}


def ours(local: LocalModel, case: Request, n: int) -> int:
    """Both sides give how many tokens they wrote."""
    requests = [
        Request(case.prompt, max_tokens=case.max_tokens, temperature=1, seed=seed)
        for seed in range(n)
    ]
    return sum(response.new_tokens for response in generate(requests, local, progress=False))


def theirs(model: Model, prompt: str, n_new: int, n: int, batch_size: int) -> int:
    inputs = model.tokenizer(prompt, add_special_tokens=False, return_tensors="pt")
    settings = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
    end, written = model.tokenizer.eos_token_id, 0
    for start in range(0, n, batch_size):
        size = min(batch_size, n - start)
        replies = model.module.generate(
            **inputs, **settings, max_new_tokens=n_new, num_return_sequences=size
        )[:, inputs["input_ids"].shape[1] :]
        written += sum(r.index(end) + 1 if end in r else len(r) for r in replies.tolist())
    return written


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=(50, 100))
    parser.add_argument("--clock", choices=("perf_counter", "process_time"), default="perf_counter")
    args = parser.parse_args()
    clock = getattr(time, args.clock)

    torch.manual_seed(0)
    model = steelyard.load_model(args.model, device="cpu")
    local = LocalModel(model)
    ours(local, Request("Warm up.", max_tokens=2), 2)
    theirs(model, "Warm up.", 2, 2, 2)
    print(f"{args.model}, {torch.get_num_threads()} threads, by {args.clock}\n")
    print("| Case | Our seconds | transformers' (batch) | Ratio | Tokens, ours and theirs |")
    print("|---|---|---|---|---|")
    for name, case in CASES.items():
        start = clock()
        own_tokens = ours(local, case, args.samples)
        own, trials = clock() - start, []
        for size in args.batch_sizes:
            start = clock()
            tokens = theirs(model, local.render(case), case.max_tokens, args.samples, size)
            trials.append((clock() - start, size, tokens))
        best, size, tokens = min(trials)
        print(
            f"| {name} | {own:.2f} | {best:.2f} ({size}) | {best / own:.1f} "
            f"| {own_tokens}, {tokens} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
