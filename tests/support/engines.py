"""A small job for each path through the engines, so that two devices can be compared.

Every job calls public functions on a tiny model and gives an array. `scripts/check-gpu` runs them
too, so this file needs no pytest.
"""

import copy
import random
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import accelerate
import numpy as np
import tokenizers
import torch
import transformers

import steelyard
from steelyard import causal, circuits
from steelyard.circuits.methods.registry import METHODS
from steelyard.models import generation
from tests.support import families, tiny

# What a job gives, which decides how far rounding can move it.
NUMBERS, LEARNT, CHOICES = "numbers", "learnt", "choices"

# Any model is right about half of the time here, so a wrong output shows in the marks.
PARITY = causal.CausalTask(
    name="parity",
    causal_model=causal.CausalModel({"raw_output": lambda answer: answer}),
    variables=["answer"],
    new_tokens=1,
    checker=lambda output, label: output.endswith(tuple("13579")) == label.endswith("3"),
)


def word_tokenizer(size):
    """Token i is the word `wi`, apart from three special tokens."""
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    words = [*special.values(), *(f"w{i}" for i in range(len(special), size))]
    vocabulary = {word: i for i, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)


def text(tokens):
    return " ".join(f"w{token}" for token in tokens)


def parity_experiment(prompts):
    """Each prompt's source is the one before it."""
    own = [{"prompt": text(p), "answer": text([3 + i % 2])} for i, p in enumerate(prompts)]
    rows = [row | {"other_counterfactual": own[i - 1]} for i, row in enumerate(own)]
    return causal.Experiment(PARITY, data=rows, filter=False)


def spread(module, devices):
    """Put the first half of the layers on one device and the rest on another, by accelerate."""
    stacks = (item for item in module.named_modules() if isinstance(item[1], torch.nn.ModuleList))
    path, layers = next(stacks)
    body = path.rpartition(".")[0]
    places = {f"{body}.{name}": 0 for name, _ in module.get_submodule(body).named_children()}
    del places[path]
    places |= {f"{path}.{i}": 2 * i // len(layers) for i in range(len(layers))} | {"lm_head": 1}
    return accelerate.dispatch_model(module, {k: str(devices[i]) for k, i in places.items()})


def _two_layers(family):
    kinds = getattr(families.config_of(family), "layer_types", None)
    changes = {"layer_types": kinds[:2]} if kinds and family != "mamba" else {}
    return changes | {"n_layer" if family == "gpt2" else "num_hidden_layers": 2}


class Subject:
    """A tiny model, and inputs that are made once on the CPU and serve on every device."""

    def __init__(self, family):
        # Its weights are exact in bfloat16, so that every dtype holds the same model.
        self.module = families.build(family, **_two_layers(family))
        for weight in self.module.parameters():
            weight.data = weight.data.bfloat16().float()
        self.model, self._wanted = self.on("cpu"), {}

    def on(self, *devices, dtype=torch.float32):
        """Load a copy of the model on one device, or spread over two."""
        module = copy.deepcopy(self.module)
        for weight in module.parameters():  # as in loading, the rotary frequencies stay wide
            weight.data = weight.data.to(dtype)
        module = spread(module, devices) if len(devices) > 1 else module.to(devices[0])
        return steelyard.load_model(module, tokenizer=word_tokenizer(families.VOCABULARY))

    def run(self, name, model):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", steelyard.SteelyardWarning)  # it cannot do any task
            return np.asarray(JOBS[name].run(self, model))

    def error(self, name, model):
        """How far a job is from the CPU's: the share of choices that differ, or else relatively."""
        if name not in self._wanted:
            self._wanted[name] = self.run(name, self.model)
        found, wanted = self.run(name, model), self._wanted[name]
        if JOBS[name].gives == CHOICES:
            return float(np.mean(found != wanted))
        return float(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))

    @cached_property
    def pairs(self):
        return tiny.task(self.model, 9)[2:]

    @cached_property
    def graph(self):
        return circuits.Graph.of(self.model)

    def random(self, level):
        return torch.randn(self.graph.shape_at(level), generator=torch.Generator().manual_seed(0))

    def ranking(self, level):
        return circuits.Circuit.at_level(self.graph, level, self.random(level))

    def options(self, ablation="patching", **options):
        vectors = {"ablation_file": self.random("neuron") / 4} if ablation == "optimal" else {}
        return {"ablation": ablation, "progress": False} | vectors | options

    @cached_property
    def prompts(self):
        rng = random.Random(0)
        return [[5, 6, *rng.choices(range(3, 50), k=rng.randint(2, 8))] for _ in range(56)]


@dataclass(frozen=True)
class Job:
    run: Callable
    gives: str = NUMBERS


def _discover(method, level, subject, model, **options):
    pairs = subject.pairs[2:3] if method == "exact" else subject.pairs
    found = circuits.discover(model, pairs, method, level=level, **subject.options(**options))
    scores = found.scores_at(level)
    scores = scores[subject.graph.real] if level == "edge" else scores
    # Learnt scores share a large start, which would hide a fault.
    return scores - scores.mean() if method in ("mask", "ugs") else scores


def _announced(subject, model):
    """The accuracy is measured before the method runs, and this method runs no model."""
    found = circuits.discover(model, subject.pairs, "random", announce=True, progress=False)
    return [1 + found.discovery.details["task"]["accuracy"]["value"]]


def _evaluate(level, subject, model, **options):
    result = circuits.evaluate(
        model, subject.pairs, subject.ranking(level), **subject.options(**options)
    )
    return result.details["per_example"]["cmd"]


def _measure(subject, model):
    options = subject.options("mean", knock_out="a1.*,m0", random=2)
    return list(circuits.measure(model, subject.pairs, **options).details["per_example"].values())


def _smallest(subject, model):
    ranking, options = subject.ranking("node"), subject.options(margin=0.3)
    return circuits.smallest(model, subject.pairs, ranking, **options).details["per_example"][
        "full"
    ]


def _locate(method, subject, model):
    options = subject.options(by_token=True, nodes="a1.*,m0")
    result = circuits.score_positions(model, subject.pairs[2:4], method, **options)
    return [score.value for score in result.scores.values()]


def _train_ablation(subject, model):
    return circuits.train_ablation(model, subject.pairs, steps=2, progress=False).vectors


def own_masks(problem):
    """The manual's first method, whose mask is on the CPU."""
    mask = torch.full(problem.graph.shape, 0.5, requires_grad=True)
    for batch in problem.batches():
        batch(mask).sum().backward()
    return mask.grad / len(problem.pairs)


def own_traces(problem):
    total = 0
    for trace in problem.traces():
        change = trace.outputs() - trace.outputs(ablated=True)
        total += (change * trace.output_gradients()).sum((1, 2, 3))
        total += (trace.inputs("m1") * trace.input_gradients("m1")).sum() / 100
        total += trace.metric_with("m0", trace.changes("m0")).sum() / 100
    return total / len(problem.pairs)


def own_metric(logits, rows):
    return torch.stack([x[row.correct_tokens].sum() for x, row in zip(logits, rows, strict=True)])


def _sweep(subject, model, **options):
    result = causal.sweep(model, parity_experiment(subject.prompts), progress=False, **options)
    return [list(marks) for marks in result.details["items_by_site"]]


def _train(method, subject, model):
    experiment = parity_experiment(subject.prompts)
    # More prompts than the model is wide, or some principal components would be arbitrary.
    experiment = experiment.replace(data=experiment.data[:8], train_data=experiment.data[8:])
    options = {"layers": "0", "epochs": 2, "batch_size": 24, "n_features": 8, "progress": False}
    return causal.train(model, experiment, method, **options).result.details["training"]["losses"]


def _requests(subject, **options):
    return [generation.Request(text(prompt), **options) for prompt in subject.prompts[:32]]


def _generate(subject, model, **options):
    replies = generation.generate(
        _requests(subject, max_tokens=3, **options), model, progress=False
    )
    return [[*reply.text.split(), "", "", ""][:3] for reply in replies]


def _continuations(subject, model):
    queries = [(request, [[7], [8, 9]]) for request in _requests(subject, temperature=1)[:6]]
    found = np.array([one.following for one in generation.LocalModel(model).continuations(queries)])
    return found - found.mean(-1, keepdims=True)


def _discovery(method, level="edge", gives=NUMBERS, **options):
    return Job(partial(_discover, method, level, **options), gives)


_CONSTANT = ("zero", "mean", "mean-positional", "optimal")
_ATTRIBUTING = [name for name, m in METHODS.built_in.items() if not m.learns and name != "random"]

CIRCUIT_JOBS = {
    **{
        name: _discovery(name, METHODS[name].levels[0], steps=2 if METHODS[name].steps else None)
        for name in _ATTRIBUTING
    },
    "eap, neurons": _discovery("eap", "neuron"),
    "exact, nodes": _discovery("exact", "node", ablation="optimal"),
    "exact, neurons": _discovery("exact", "neuron"),
    **{f"eap, {name}": _discovery("eap", ablation=name) for name in _CONSTANT},
    "eap, probability": _discovery("eap", metric="probability-difference"),
    "eap, own metric": _discovery("eap", metric=own_metric),
    "clean-corrupted, kl": _discovery("clean-corrupted", metric="kl"),
    "mask, cpr": _discovery("mask", gives=LEARNT, steps=2),
    "mask, cmd": _discovery("mask", gives=LEARNT, steps=2, objective="cmd"),
    "ugs": _discovery("ugs", gives=LEARNT, steps=2, ablation="mean"),
    "own masks": _discovery(own_masks),
    "own traces": _discovery(own_traces, "node"),
    "train ablation": Job(_train_ablation, LEARNT),
    "evaluate": Job(partial(_evaluate, "edge")),
    "evaluate, nodes": Job(partial(_evaluate, "node", ablation="mean-positional", metric="kl")),
    "evaluate, neurons": Job(partial(_evaluate, "neuron", ablation="optimal")),
    "accuracy": Job(_announced),
    "measure": Job(_measure),
    "smallest": Job(_smallest),
    "positions": Job(partial(_locate, "eap")),
    "positions, exact": Job(partial(_locate, "exact")),
    "sweep, sublayers": Job(
        partial(_sweep, sites="head.1.0@last_token+mlp.0@last_token,attention.0-1@last_token"),
        CHOICES,
    ),
}
"""The jobs that need a model with heads and MLPs."""

STREAM_JOBS = {
    "sweep": Job(_sweep, CHOICES),
    **{name: Job(partial(_train, name), LEARNT) for name in ("das", "dbm-pca", "nonlinear")},
    "greedy text": Job(_generate, CHOICES),
    "sampled text": Job(partial(_generate, temperature=0.8, top_p=0.9, top_k=20), CHOICES),
    "continuations": Job(_continuations),
}
"""The jobs that any model can do."""

JOBS = CIRCUIT_JOBS | STREAM_JOBS
