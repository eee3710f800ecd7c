"""Time and memory of discovery and evaluation on a random-weight model of a real model's shape.

Nothing is downloaded: the prompts are starter ones, with one token a word. Each job is timed
between two plain transformers passes over the same prompts. Run it on an otherwise idle machine.
"""

import argparse
import re
import statistics
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil
import torch
import transformers
from circuits_speed import in_turns

import steelyard
from steelyard import circuits
from steelyard.models.memory import release_freed_memory
from steelyard.tasks import Pair

Job = Callable[[], object]

SHAPES: dict[str, dict[str, Any]] = {
    "qwen2.5": {  # Qwen2.5-0.5B
        "model_type": "qwen2",
        "num_hidden_layers": 24,
        "num_attention_heads": 14,
        "num_key_value_heads": 2,
        "hidden_size": 896,
        "intermediate_size": 4864,
        "vocab_size": 151_936,
        "tie_word_embeddings": True,
    },
    "gemma2": {  # Gemma-2-2B
        "model_type": "gemma2",
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "vocab_size": 256_000,
        "tie_word_embeddings": True,
    },
    "llama3": {  # Llama-3.1-8B
        "model_type": "llama",
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "vocab_size": 128_256,
        "tie_word_embeddings": False,
    },
}


def random_model(shape: str, dtype: torch.dtype, device: torch.device, **changes: int) -> Any:
    """The weights are drawn on the device, in their dtype."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**SHAPES[shape] | changes)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def word_pairs(n: int, task: str = "ioi") -> list[Pair]:
    vocabulary = {"<unk>": 0, "<s>": 1, "</s>": 2}

    def ids(text: object) -> list[int]:
        words = re.findall(r"\w+|\S", str(text))
        return [vocabulary.setdefault(word, len(vocabulary)) for word in words]

    return [
        Pair([1, *ids(p.clean)], [1, *ids(p.counterfactual)], *ids(p.correct), *ids(p.incorrect))
        for p in steelyard.tasks.load(task, "starter")[:n]
    ]


def plain_pass(module: Any, pairs: list[Pair]) -> Job:
    """All logits, one padded batch, transformers' own defaults."""
    prompts = [torch.tensor(pair.clean, device=module.device) for pair in pairs]
    padded = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True, padding_value=-1)
    return torch.no_grad()(partial(module, padded.clamp(min=0), attention_mask=padded >= 0))


def clock(device: torch.device) -> float:
    """Read the time once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
    return time.perf_counter()


def seconds(job: Job, device: torch.device) -> float:
    start = clock(device)
    job()
    return clock(device) - start


def bytes_in_use(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    if device.type == "mps":
        return torch.mps.current_allocated_memory()
    return psutil.Process().memory_info().rss


def peak_bytes(job: Job, device: torch.device) -> int:
    """Of a card's tensors, or else of the process. Off CUDA it is sampled every millisecond."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        job()
        return torch.cuda.max_memory_allocated(device)
    done = threading.Event()

    def watch() -> int:
        peak = bytes_in_use(device)
        while not done.wait(0.001):
            peak = max(peak, bytes_in_use(device))
        return peak

    release_freed_memory()
    with ThreadPoolExecutor(1) as pool:
        peak = pool.submit(watch)
        try:
            job()
        finally:
            done.set()
    return peak.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen2.5")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), default="float32")
    parser.add_argument("--device", type=torch.device, default="cpu", help="cpu or a CUDA card")
    parser.add_argument("--task", choices=("ioi", "mcqa"), default="ioi")
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    device = args.device
    warnings.simplefilter("ignore", steelyard.SteelyardWarning)  # the model cannot do the task

    module, pairs = (
        random_model(args.shape, getattr(torch, args.dtype), device),
        word_pairs(args.pairs, args.task),
    )
    model = steelyard.load_model(module)
    release_freed_memory()
    at_rest = bytes_in_use(device)
    options = {"progress": False}
    discover = partial(circuits.discover, model, pairs, "eap-ig-inputs", **options)
    found: list[circuits.Circuit] = []
    jobs: dict[str, Job] = {
        "EAP-IG-inputs, 5 steps": lambda: found.append(discover()),
        "CPR and CMD together": lambda: circuits.evaluate(model, pairs, found[0], **options),
    }
    unit = plain_pass(module, pairs)
    # Sampling slows a job, so memory has a round of its own, which also warms everything up.
    extra = {name: peak_bytes(job, device) - at_rest for name, job in jobs.items()}
    unit_extra = peak_bytes(unit, device) - at_rest

    units, times, ratios = in_turns(jobs, unit, args.rounds, partial(seconds, device=device))

    weights = sum(parameter.nbytes for parameter in module.parameters())
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(
        f"{args.shape}: {module.num_parameters():,} parameters, {weights / 1e9:.2f} GB "
        f"in {args.dtype}, {circuits.Graph.of(model).n_edges:,} edges"
    )
    print(
        f"{device}, {torch.get_num_threads()} threads, {len(pairs)} pairs, {args.rounds} rounds\n"
    )
    print("| Job | Seconds | Plain passes, median | Range | Peak GB above the weights |")
    print("|---|---|---|---|---|")
    print(f"| One plain pass | {statistics.median(units):.2f} | 1 | | {unit_extra / 1e9:.2f} |")
    for name, values in ratios.items():
        print(
            f"| {name} | {statistics.median(times[name]):.2f} | {statistics.median(values):.2f} "
            f"| {min(values):.2f} to {max(values):.2f} | {extra[name] / 1e9:.2f} |"
        )


if __name__ == "__main__":
    main()
