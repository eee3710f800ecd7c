"""The peak memory of one process as it answers more and more requests under one cache budget."""

import argparse
import resource
import sys

from steelyard.models.generation import LocalModel, Request, generate

PASSAGE = "The ferry leaves at nine and the crossing takes two hours. " * 15
UNITS_PER_MB = 2**20 if sys.platform == "darwin" else 2**10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cache-mb", type=int, default=256)
    parser.add_argument("--requests", type=int, nargs="+", default=(50, 500))
    args = parser.parse_args()
    model = LocalModel(args.model, device="cpu", cache_mb=args.cache_mb)
    for count in args.requests:
        requests = [Request(f"{PASSAGE}{n}", max_tokens=2) for n in range(count)]
        generate(requests, model, progress=False)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / UNITS_PER_MB
        print(f"{count:,} requests: {peak:,.0f} MB at the peak", flush=True)


if __name__ == "__main__":
    main()
