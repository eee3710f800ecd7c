"""Time lm-eval beside Steelyard on the same greedy requests, and check that the text is the same.

lm-eval needs an environment of its own, with the same torch and transformers as ours:

    python -m venv PEER
    PEER/bin/pip install lm-eval==0.4.13 accelerate

The requests are read from lm-eval's samples files for SmolLM2-135M-Instruct. lm-eval runs once at
each batch size and is credited with its fastest run; Steelyard runs after each and is credited with
its median. Both use the CPU, float32 and the same threads. Loading, which for Steelyard includes
packing the weights and trying the model, is not timed. Use an idle machine.

`--case transformers` keeps the same model off Steelyard's fast path. `--case mamba` and `mamba2`
use a state-space model with random weights and the same tokenizer.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

import steelyard
from steelyard.models.generation import LocalModel, Request, generate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKER = Path(__file__).with_name("generation_peer_worker.py")
LEAST_SAME = 0.95  # below this the two did not do the same work, and a time ratio means nothing

Ask = Callable[..., Any]


@contextmanager
def started(python: str, name: str, clock: str) -> Iterator[Ask]:
    """Start the peer, and yield a function that returns its seconds and texts for a job."""
    command = [python, WORKER, name, str(torch.get_num_threads()), clock]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stderr=log, **pipes) as peer,
    ):

        def ask(**job: Any) -> Any:
            try:
                print(json.dumps(job), file=peer.stdin, flush=True)
                return json.loads(peer.stdout.readline())
            except (BrokenPipeError, json.JSONDecodeError):
                log.seek(0)
                raise SystemExit(f"The peer stopped:\n{log.read()[-2000:]}") from None

        yield ask


def state_space_model(kind: str, folder: str) -> str:
    """Save a model as wide as Mamba-130M and a third as deep, and return its folder."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 768, "num_hidden_layers": 8}
    sizes |= {"num_heads": 24, "n_groups": 1} if kind == "mamba2" else {}
    config = transformers.AutoConfig.for_model(
        kind, eos_token_id=tokenizer.eos_token_id, tie_word_embeddings=False, **sizes
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def user_messages(files: list[Path], model: LocalModel) -> list[str]:
    """Recover the user's messages from samples files, which hold them under the chat template."""
    before, after = model.render(Request("\0")).split("\0")
    rows = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    prompts = [row["arguments"]["gen_args_0"]["arg_0"] for row in rows]
    if not all(prompt.startswith(before) and prompt.endswith(after) for prompt in prompts):
        raise SystemExit(f"These samples were not made with the chat template of {MODEL}.")
    return [prompt[len(before) : -len(after)] for prompt in prompts]


def race(ask: Ask, model: LocalModel, requests: list[Request], args: argparse.Namespace) -> bool:
    """Time both sides, print a row of the table, and return whether their texts agree."""
    clock, prompts = getattr(time, args.clock), list(map(model.render, requests))
    n_new, ours, theirs, same = requests[0].max_tokens, [], {}, len(requests)
    for size in args.batch_sizes:
        theirs[size], texts = ask(prompts=prompts, n_new=n_new, batch_size=size)
        start = clock()
        responses = generate(requests, model, progress=False)
        ours.append(clock() - start)
        print(f"batch {size}: {theirs[size]:.1f} s, ours {ours[-1]:.1f} s", file=sys.stderr)
        same = min(same, sum(r.text == text for r, text in zip(responses, texts, strict=True)))
    median = statistics.median(ours)
    peer = ", ".join(f"{seconds:.1f} ({size})" for size, seconds in theirs.items())
    print(
        f"| {n_new} | {median:.1f} ({min(ours):.1f} to {max(ours):.1f}) | {peer} "
        f"| {min(theirs.values()) / median:.1f} | {same} of {len(requests)} |",
        flush=True,
    )
    return same >= LEAST_SAME * len(requests)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("python", help="the Python of the environment that holds lm-eval")
    parser.add_argument("samples", type=Path, nargs="+", help="lm-eval's samples_*.jsonl files")
    parser.add_argument("--new-tokens", type=int, nargs="+", default=(48, 192))
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=(10, 20, 30))
    parser.add_argument("--clock", choices=("perf_counter", "process_time"), default="perf_counter")
    cases = ("fast", "transformers", "mamba", "mamba2")
    parser.add_argument("--case", choices=cases, default="fast")
    parser.add_argument("--limit", type=int, help="use only this many of the requests")
    args = parser.parse_args()
    if shutil.which(args.python) is None:
        parser.error(f"{args.python} is not a program")

    with tempfile.TemporaryDirectory() as folder:
        compare(state_space_model(args.case, folder) if "mamba" in args.case else MODEL, args)


def compare(name: str, args: argparse.Namespace) -> None:
    """Print the table for one model."""
    model = LocalModel(name, device="cpu")
    if args.case == "transformers":
        model._decoder = None
    messages = user_messages(args.samples, model)[: args.limit]
    generate([Request("Warm up.", max_tokens=2)], model, progress=False)
    print(f"Steelyard {steelyard.__version__}, torch {torch.__version__}")
    print(f"{torch.get_num_threads()} threads, {len(messages)} requests, by {args.clock}\n")
    print(
        "| New tokens | Our seconds | lm-eval's seconds (batch) | Ratio to its best | Same text |"
    )
    print("|---|---|---|---|---|", flush=True)
    with started(args.python, name, args.clock) as ask:
        ask(prompts=["Warm up."], n_new=2, batch_size=1)
        agree = [
            race(ask, model, [Request(message, max_tokens=n) for message in messages], args)
            for n in args.new_tokens
        ]
    if not all(agree):
        raise SystemExit("The texts differ, so the times do not compare.")


if __name__ == "__main__":
    main()
