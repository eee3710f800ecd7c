"""Time a sweep and a DAS step on GPT-2, in plain transformers passes over the base prompts.

With --peer, pyvene does the same jobs in the same turns. It needs an environment of its own:

    python -m venv PEER && PEER/bin/pip install pyvene==0.1.8 'transformers==4.52.*'

Give it the same release of torch as ours, and use an otherwise idle machine.
"""

import argparse
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from circuits_peer import started
from circuits_speed import in_turns

import steelyard
from steelyard import causal
from steelyard.causal.data import ExperimentData
from steelyard.causal.engine import PatchPlan
from steelyard.causal.methods.registry import Das
from steelyard.causal.methods.training import TrainingLoop
from steelyard.causal.study import Study, StudySetup
from steelyard.tasks.sources import read_rows

MODEL = "openai-community/gpt2"
SITES = [
    causal.Site(layer, position)
    for layer in range(12)
    for position in ("last_token", "entity_last_token")
]
TRAINED, N_FEATURES, STEPS = causal.Site(6, "last_token"), 16, 8
SWEEP, DAS = "Sweep, 12 layers x 2 positions", f"{STEPS} DAS steps at layer 6, last token"


def plain_pass(prompts: list[str]) -> Callable[[], object]:
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    return torch.no_grad()(lambda: model(**batch))


def trainer(study: Study) -> TrainingLoop:
    examples = study.test.examples
    recipe = causal.Recipe(STEPS, len(examples), 0.01, N_FEATURES)
    width, generator = study.width(TRAINED), study.generator(TRAINED, "start")
    start = causal.Start(TRAINED, width, N_FEATURES, recipe, "cpu", generator, None, None)
    return TrainingLoop(study.runner, study.objective, examples, [{TRAINED: Das(start)}], recipe, 0)


def steps(training: TrainingLoop) -> list[list[float]]:
    return [training.step(step) for step in range(STEPS)]


def peer_jobs(study: Study, python: str, stack: ExitStack) -> dict[str, Callable[[], Any]]:
    ask = stack.enter_context(started(python, Path(__file__).with_name("causal_peer_worker.py")))
    pairs = [example.tokens for example in study.test.examples]
    versions = ask(
        threads=torch.get_num_threads(),
        pairs=[{"base": p.base, "source": p.source, "places": p.places} for p in pairs],
        labels=[study.objective.target(example)[0] for example in study.test.examples],
    )
    sweep = partial(ask, job="sweep", sites=[(site.layer, site.position) for site in SITES])
    plan = PatchPlan([{site: causal.Intervention(site)} for site in SITES], 12)
    ours = study.runner.patch("", plan, pairs, lambda run, _: run.generate()[0])[..., 0]
    same = int(np.equal(ours.T, sweep()).sum())
    print(f"{versions}: {same} of {ours.size} patched outputs are the same as ours")
    das = partial(ask, job="das", layer=TRAINED.layer, n_features=N_FEATURES, steps=STEPS)
    return {f"pyvene: {SWEEP}": sweep, f"pyvene: {DAS}": das}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", default="starter", help="RAVEL rows")
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peer", help="the Python of the environment that holds pyvene")
    args = parser.parse_args()
    model = steelyard.load_model(MODEL, device="cpu")
    rows = read_rows("ravel", causal.load_task("ravel").source, args.data, "test").rows
    # Distinct bases, or our sharing of repeated prompts would flatter us.
    distinct = list({row.text("prompt"): row.cells for row in rows}.values())[: args.pairs]
    experiment = causal.Experiment(
        "ravel", "Country", distinct, sets=["attribute"], filter=False, new_tokens=1
    )
    sweep = partial(causal.sweep, model, progress=False)
    setup = StudySetup(model, ExperimentData(experiment, MODEL), SITES, progress=False)

    with ExitStack() as stack:
        study = stack.enter_context(setup.open())
        warm = trainer(study)
        timed = {
            SWEEP: partial(sweep, experiment),
            "The same with two new tokens": partial(sweep, experiment.replace(new_tokens=2)),
            f"{DAS}, with the unpatched runs": lambda: steps(trainer(study)),
            "The same from the cache": partial(steps, warm),
        }
        unit = plain_pass([example.pair.base["raw_input"] for example in study.test.examples])
        for job in (unit, *timed.values()):
            job()
        if args.peer:
            timed |= peer_jobs(study, args.peer, stack)
        units, times, ratios = in_turns(timed, unit, args.rounds)
        lengths = [len(example.tokens.base) for example in study.test.examples]

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {args.rounds} rounds")
    print(f"{len(lengths)} pairs of {min(lengths)} to {max(lengths)} tokens")
    print(f"One plain pass: {statistics.median(units):.2f} s\n")
    print("| Job | Seconds | Plain passes, median | Range |\n|---|---|---|---|")
    for name, passes in ratios.items():
        print(
            f"| {name} | {statistics.median(times[name]):.2f} | {statistics.median(passes):.2f} "
            f"| {min(passes):.2f} to {max(passes):.2f} |"
        )


if __name__ == "__main__":
    main()
