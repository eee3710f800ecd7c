"""Time llama.cpp's server beside Steelyard on the same requests.

Build the server natively, since a packaged build can be several times slower. Give it the model in
float32 (`write_gguf` in tests/support/real_servers.py), and as many threads as torch has:

    llama-server -m smollm2.gguf --parallel 8 --ctx-size 16384 --threads 2

The requests are read from lm-eval's samples files for SmolLM2-135M-Instruct. There are two cases:

    greedy  Every request, with up to 192 new tokens. The texts must agree.
    long    A few requests, each sampled at temperature 1 for 1,024 tokens, with no end token. A
            small greedy model would loop, and guessing its next tokens would be far too easy. The
            two sides have different random numbers, so only the counts of tokens must agree.

The server keeps prompts that it has seen, so start it anew for each run. docs/generation.md has its
fastest settings for each case. Loading is not timed. Use an idle machine.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import torch
from generation_peer import LEAST_SAME, MODEL, user_messages

import steelyard
from steelyard.models.generation import LocalModel, Request, generate

GREEDY_TOKENS = 192


def complete(server: httpx.Client, model: LocalModel, request: Request) -> dict[str, Any]:
    """Ask the server, with none of its own filters and penalties."""
    body = {
        "prompt": model.render(request),
        "n_predict": request.max_tokens,
        "temperature": request.temperature,
        "seed": request.seed,
        "samplers": ["top_k"] if request.is_greedy else ["temperature"],
        "top_k": 1,
        "ignore_eos": not request.is_greedy,
        "cache_prompt": True,
    }
    return server.post("/completion", json=body).raise_for_status().json()


def race(server: httpx.Client, n_slots: int, model: LocalModel, requests: list[Request]) -> bool:
    """Time both sides, print a row of the table, and return whether they did the same work."""
    # Steelyard answers equal requests once, and sorts them so that neighbours share their prefixes.
    distinct = sorted(set(requests), key=model.render)
    start = time.perf_counter()
    with ThreadPoolExecutor(n_slots) as pool:
        replies = dict(
            zip(distinct, pool.map(partial(complete, server, model), distinct), strict=True)
        )
    theirs, start = time.perf_counter() - start, time.perf_counter()
    responses = generate(requests, model, progress=False)
    ours = time.perf_counter() - start

    first, same = requests[0], 0
    for request, response in zip(requests, responses, strict=True):
        reply = replies[request]
        same += reply["tokens_evaluated"] == response.prompt_tokens and (
            reply["content"] == response.text
            if request.is_greedy
            else reply["tokens_predicted"] == response.new_tokens == request.max_tokens
        )
    print(
        f"| {'Greedy, up to' if first.is_greedy else 'Sampled,'} {first.max_tokens:,} tokens "
        f"| {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f} "
        f"| {same} of {len(requests)} {'texts' if first.is_greedy else 'lengths'} |",
        flush=True,
    )
    return same >= LEAST_SAME * len(requests)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("address", help="the server's address, such as http://127.0.0.1:8080")
    parser.add_argument("samples", type=Path, nargs="+", help="lm-eval's samples_*.jsonl files")
    parser.add_argument(
        "--cases", nargs="+", choices=("greedy", "long"), default=("greedy", "long")
    )
    parser.add_argument("--limit", type=int, help="use only this many of the greedy requests")
    parser.add_argument("--long-requests", type=int, default=8)
    parser.add_argument("--long-tokens", type=int, default=1024)
    args = parser.parse_args()

    with httpx.Client(base_url=args.address, timeout=None, trust_env=False) as server:
        try:
            compare(server, args)
        except httpx.HTTPError as error:
            raise SystemExit(f"llama.cpp's server at {args.address} failed: {error}") from None


def compare(server: httpx.Client, args: argparse.Namespace) -> None:
    """Print the table."""
    n_slots = server.get("/props").raise_for_status().json()["total_slots"]
    model = LocalModel(MODEL, device="cpu", dtype="float32")
    messages = user_messages(args.samples, model)
    warm_up = Request("Warm up.", max_tokens=2)
    generate([warm_up], model, progress=False)
    complete(server, model, warm_up)
    print(f"Steelyard {steelyard.__version__}, torch {torch.__version__}")
    print(f"{torch.get_num_threads()} threads here, {n_slots} slots in the server\n")
    print("| Replies | Our seconds | llama.cpp's seconds | Ratio | The same |")
    print("|---|---|---|---|---|", flush=True)
    agree = True
    if "greedy" in args.cases:
        requests = [Request(text, max_tokens=GREEDY_TOKENS) for text in messages[: args.limit]]
        agree &= race(server, n_slots, model, requests)
    if "long" in args.cases:
        model._writer.end_tokens.clear()
        distinct = list(dict.fromkeys(messages))
        texts = distinct[:: max(len(distinct) // args.long_requests, 1)][: args.long_requests]
        requests = [Request(text, max_tokens=args.long_tokens, temperature=1) for text in texts]
        agree &= race(server, n_slots, model, requests)
    if not agree:
        raise SystemExit("The replies differ, so the times do not compare.")


if __name__ == "__main__":
    main()
