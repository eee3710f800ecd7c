"""Compare every engine on a card with the CPU, then time models of the sizes that MIB uses.

Progress goes to stderr, and two Markdown tables to stdout. The exit status is 1 if anything
disagreed, failed or ran out of time. Without a card, the same code runs on the CPU at tiny sizes.
"""

import argparse
import gc
import math
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
import transformers
from circuits_model_size import (
    SHAPES,
    Job,
    peak_bytes,
    plain_pass,
    random_model,
    seconds,
    word_pairs,
)
from circuits_speed import in_turns

import steelyard
from steelyard import causal, circuits
from steelyard.core import units
from steelyard.core.errors import first_line
from steelyard.models import generation
from steelyard.models.decoder import Model
from steelyard.models.devices import cards, choose_device
from steelyard.models.memory import free_memory
from tests.support import engines
from tests.support.engines import CHOICES, LEARNT, NUMBERS

FAMILIES = {
    **dict.fromkeys(("gpt2", "llama", "gemma2", "olmo2"), engines.JOBS),
    # Backward rules cannot reach inside a mixture of experts.
    "gpt_oss": {name: job for name, job in engines.JOBS.items() if name not in ("relp", "gim")},
    "mamba": engines.STREAM_JOBS,
}
TOLERANCES = {
    torch.float32: {NUMBERS: 1e-3, LEARNT: 0.02, CHOICES: 0.04},
    torch.bfloat16: {NUMBERS: 0.25, LEARNT: 0.5, CHOICES: 0.3},
}
LABELS = {"qwen2.5": "Qwen2.5-0.5B", "gemma2": "Gemma-2-2B", "llama3": "Llama-3.1-8B"}
TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 512}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
PAIRS, TINY_PAIRS, NEW_TOKENS = 64, 8, 32

# Nine minutes in all. What a stage leaves unused goes to the next.
FAMILY_SECONDS, SHAPE_SECONDS = 40, 100
# A job that takes longer than this is not run a second time, since warming up hardly matters.
LONG_SECONDS = 10
ROOM_BYTES = 4e9  # beside the weights; the plain pass over Gemma's vocabulary needs about half


class OutOfTime(BaseException):
    """Not an Exception, so that no handler in the package takes it for its own."""


@dataclass
class Check:
    """The devices, the time that is left, and what has been found so far."""

    devices: Sequence[torch.device]
    is_tiny: bool
    patience: float = 1.0
    deadline: float = field(default_factory=time.monotonic)
    errors: list[str] = field(default_factory=list)
    times: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def stage(self, name: str, allowed: float, work: Callable[[], None]) -> None:
        def stop(*_: object) -> None:
            raise OutOfTime

        self.deadline = max(self.deadline + allowed * self.patience, time.monotonic() + 1)
        signal.signal(signal.SIGALRM, stop)
        try:
            signal.alarm(math.ceil(self.deadline - time.monotonic()))
            with self.attempt(name):
                work()
            signal.alarm(0)
        except OutOfTime:
            self.fail(f"{name}: ran out of time; --patience gives more")
        gc.collect()
        if self.devices[0].type in ("cuda", "mps"):
            with self.attempt(f"{name}, freeing memory"):
                torch.get_device_module(self.devices[0]).empty_cache()

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Record a failure and go on. No attempt resumes from what another has left."""
        with tempfile.TemporaryDirectory() as os.environ["STEELYARD_CHECKPOINTS"]:
            try:
                yield
            except Exception as error:
                traceback.print_exc()
                self.fail(f"{name}: {type(error).__name__}: {first_line(error)}")

    def fail(self, message: str) -> None:
        self.failures.append(message)
        say(f"FAILED {message}")


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compare(check: Check, family: str) -> None:
    """Run a tiny model's jobs in each dtype, and spread over two devices if there are two."""
    subject, names = engines.Subject(family), FAMILIES[family]
    settings = [(check.devices[:1], dtype) for dtype in TOLERANCES]
    settings += [(check.devices, torch.float32)] if len(check.devices) > 1 else []
    for devices, dtype in settings:
        where = " and ".join(map(str, devices))
        title = f"{family} in {name_of(dtype)} on {where}"
        with check.attempt(title):
            model, n_agreed = subject.on(*devices, dtype=dtype), 0
            worst = dict.fromkeys(TOLERANCES[dtype], 0.0)
            for name in names:
                with check.attempt(f"{title}, {name}"):
                    error, kind = subject.error(name, model), names[name].gives
                    worst[kind] = max(worst[kind], math.inf if math.isnan(error) else error)
                    if error <= (tolerance := TOLERANCES[dtype][kind]):
                        n_agreed += 1
                    else:
                        check.fail(f"{title}, {name}: off by {error:.2g}, over {tolerance}")
            cells = f"{n_agreed} of {len(names)}", *(f"{error:.2g}" for error in worst.values())
            check.errors.append(row(f"`{family}`", name_of(dtype), where, *cells))
            say(check.errors[-1])


def time_shape(check: Check, shape: str) -> None:
    """Time each job on random weights in bfloat16, which MIB uses for these models."""
    device, label = check.devices[0], f"Tiny `{shape}`" if check.is_tiny else LABELS[shape]
    build = partial(random_model, shape, torch.bfloat16, **TINY if check.is_tiny else {})
    weights = sum(weight.nbytes for weight in build(torch.device("meta")).parameters())
    needed, free = weights + (0 if check.is_tiny else ROOM_BYTES), free_memory(device)
    if needed > free:
        check.skipped.append(f"{label} needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} are free")
        say(f"Skipped: {check.skipped[-1]}")
        return
    module, pairs = build(device), word_pairs(TINY_PAIRS if check.is_tiny else PAIRS)
    model = steelyard.load_model(module, tokenizer=engines.word_tokenizer(module.config.vocab_size))
    prompts, found = [pair.clean[1:] for pair in pairs], []
    requests = [generation.Request(engines.text(p), max_tokens=NEW_TOKENS) for p in prompts]
    experiment, unit = engines.parity_experiment(prompts), plain_pass(module, pairs)
    jobs: dict[str, Job] = {
        "One plain pass": unit,
        "EAP-IG-inputs, 5 steps": lambda: found.append(
            circuits.discover(model, pairs, "eap-ig-inputs", progress=False)
        ),
        "CPR and CMD together": lambda: circuits.evaluate(model, pairs, found[0], progress=False),
        "Causal sweep, every layer": lambda: causal.sweep(model, experiment, progress=False),
        f"Generating {NEW_TOKENS} tokens": partial(generate, requests, model),
    }
    for name, job in jobs.items():
        with check.attempt(f"{label}, {name}"):
            first, taken, plain, peak = measure(job, unit, device)
            passes = "1" if job is unit else f"{taken / plain:,.1f}"
            sizes = (f"{n_bytes / 1e9:.1f}" for n_bytes in (weights, peak))
            check.times.append(row(label, name, f"{first:.2f}", f"{taken:.2f}", passes, *sizes))
            say(check.times[-1])


def generate(requests: list[generation.Request], model: Model) -> None:
    for outcome in generation.generate(requests, model, progress=False):
        if isinstance(outcome, generation.Failure):
            raise RuntimeError(outcome)


def measure(job: Job, unit: Job, device: torch.device) -> tuple[float, float, float, int]:
    """Give the seconds of a first run, a second and a plain pass, and the peak of memory.

    A kernel that is compiled anew for each shape slows only the first, but real runs always.
    """
    clock, first = partial(seconds, device=device), []
    peak = peak_bytes(lambda: first.append(clock(job)), device)
    if first[0] > LONG_SECONDS and job is not unit:
        return first[0], first[0], min(clock(unit), clock(unit)), peak
    plain, times, _ = in_turns({"job": job}, unit, 1, clock)
    return first[0], times["job"][0], min(plain), peak


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name} ({card.total_memory / 1e9:.0f} GB)"
    return {"mps": "Apple's MPS", "cpu": "The CPU, with no card"}.get(device.type, "A simulation")


def report(check: Check) -> None:
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"\n{describe(check.devices[0])}; {versions}, Steelyard {steelyard.__version__}.\n")
    print(row("Tiny model", "Dtype", "On", "Jobs that agree", "Numbers", "Learnt", "Choices"))
    print("|---" * 7 + "|", *check.errors, sep="\n")
    limits = (
        f"{', '.join(map(str, kinds.values()))} in {name_of(dtype)}"
        for dtype, kinds in TOLERANCES.items()
    )
    print(f"\nThe largest errors against the CPU in float32. The limits are {'; '.join(limits)}.\n")
    print(row("Shape", "Job", "First run, s", "Seconds", "Plain passes", "Weights, GB", "Peak, GB"))
    print("|---" * 7 + "|", *check.times, sep="\n")
    print(f"\nRandom weights in bfloat16, and {TINY_PAIRS if check.is_tiny else PAIRS} IOI pairs.")
    for kind, messages in (("Skipped", check.skipped), ("FAILED", check.failures)):
        for message in messages:
            print(f"- {kind}: {message}")


def find_devices(name: str, stack: ExitStack) -> list[torch.device]:
    """The named device, and another card if there is one."""
    if name == "simulated":
        from tests.support.devices import simulated  # it needs a newer torch than we do

        pair = stack.enter_context(simulated(float64=False))
        return [pair.first, pair.second]
    device = torch.empty(0, device=choose_device(name)).device  # which has an index
    others = [card for card in cards() if card != device and device.type == "cuda"]
    return [device, *others[:1]]


def main() -> int:
    parser = argparse.ArgumentParser("scripts/check-gpu", description=__doc__)
    parser.add_argument("--device", default="auto", help="a torch device, or `simulated`")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    parser.add_argument("--families", nargs="*", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=SHAPES)
    args = parser.parse_args()
    warnings.simplefilter("ignore", steelyard.SteelyardWarning)  # the models cannot do the task
    transformers.logging.set_verbosity_error()
    # TF32 keeps ten bits. It is the default for convolutions, and in NVIDIA's images for products.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    # To save a checkpoint, a model in memory is hashed. One that is loaded by name is not.
    units.SAVE_EVERY_SECONDS = math.inf

    with ExitStack() as stack:
        try:
            devices = find_devices(args.device, stack)
        except steelyard.SteelyardError as error:
            parser.error(str(error))
        is_tiny = devices[0].type in ("cpu", "card")
        check = Check(devices, is_tiny, args.patience * (3 if is_tiny else 1))
        say(f"Checking: {describe(devices[0])}")
        # The shapes come first. They have time to spare for the card's start, and a kernel that
        # fails in some rare family would make CUDA refuse all later work.
        torch.set_num_threads(1 if is_tiny else torch.get_num_threads())
        for shape in args.shapes:
            check.stage(LABELS[shape], SHAPE_SECONDS, partial(time_shape, check, shape))
        torch.set_num_threads(1)  # more only slow a tiny model down
        for family in args.families:
            check.stage(family, FAMILY_SECONDS, partial(compare, check, family))
    report(check)
    return 1 if check.failures else 0


if __name__ == "__main__":
    sys.exit(main())
