"""Peak memory of training and scoring DAS on GPT-2 as the pairs grow, each in a fresh process."""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

from circuits_scaling import peak_gb

import steelyard
from steelyard import causal
from steelyard.tasks.ravel import generate


def measure(n: int) -> float:
    """Two epochs, so that the cache of activations fills."""
    test, train = (generate(split, n // 2) for split in ("test", "train"))  # two pairs a row
    experiment = causal.Experiment(
        "ravel", "Country", test, train_data=train, filter=False, new_tokens=1
    )
    model = steelyard.load_model("openai-community/gpt2", device="cpu")
    sites = {"layers": [6], "positions": ["last_token"]}
    causal.train(model, experiment, epochs=2, batch_size=128, **sites)
    return peak_gb()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=(1000, 10_000))
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for n in parser.parse_args().pairs:
            print(f"{n:,} pairs: {pool.submit(measure, n).result():.2f} GB", flush=True)


if __name__ == "__main__":
    main()
