"""What Steelyard can do with a model, checked against plain hooks and transformers' `generate`."""

import argparse
import io
import random
import sys
import textwrap
import warnings
from contextlib import redirect_stderr
from typing import NamedTuple

import torch
import transformers

import steelyard
from steelyard import causal, circuits
from steelyard.core.progress import track
from steelyard.models import Decoder, generation
from steelyard.tasks import Pair
from tests.support import families
from tests.support import patching_hooks as hooks
from tests.support.engines import text, word_tokenizer

WORKS, STREAM, REFUSED, UNBUILT, WRONG = "works", "stream", "refused", "unbuilt", "wrong"
_HEADINGS = {
    WORKS: "Circuits, causal variables and fast generation",
    STREAM: "Only the residual stream, and generation through transformers",
    REFUSED: "Refused",
    UNBUILT: "No tiny model could be built and run",
    WRONG: "Loaded, but failed a check",
}
LENGTHS = (7, 13)  # of the prompts, which pass the windows of a tiny model
_EOS, _NEW_TOKENS = 2, 3


class Finding(NamedTuple):
    status: str
    reason: str = ""


def examine(family, **changes):
    """Build a tiny model and check it. Any failure but a refusal on loading is `WRONG`."""
    try:
        module = families.build(family, **changes)
        module(torch.tensor([[3, 4, 5]]), use_cache=False)
    except Exception as error:
        return Finding(UNBUILT, _told(error))
    try:
        return check(module)
    except Exception as error:
        return Finding(WRONG, _told(error))


def _told(error):
    return textwrap.shorten(f"{type(error).__name__}: {error}", 200)


def check(module, lengths=LENGTHS):
    """Run all that the model is said to allow, and raise if any of it is wrong."""
    try:
        model = steelyard.load_model(module, tokenizer=word_tokenizer(families.VOCABULARY))
    except steelyard.SteelyardError as error:
        return Finding(REFUSED, str(error))
    rng = random.Random(0)
    prompts = [tuple(rng.choices(range(3, families.VOCABULARY), k=n)) for n in lengths]
    has_graph = isinstance(model.network, Decoder)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore", steelyard.SteelyardWarning)  # it cannot do any task
        if has_graph:
            _check_node_patching(module, model, prompts)
        _check_swap(module, model, prompts, has_graph)
        _check_greedy_text(module, model, prompts)
    return Finding(WORKS) if has_graph else Finding(STREAM, model.network.reason)


def _require_near(what, found, wanted):
    found, wanted = torch.as_tensor(found), torch.as_tensor(wanted)
    error = float((found - wanted).abs().max() / wanted.abs().max())
    assert error < 1e-3, f"{what} differ from the hooks' by {error:.2g} of their size."


def _check_node_patching(module, model, prompts):
    graph = circuits.Graph.of(model)
    pairs = [Pair(p, (*p[:2], *p[:1:-1]), 5 + i, 20 + i) for i, p in enumerate(prompts)]
    others = {pair: hooks.outputs(module, pair.counterfactual) for pair in pairs}
    assert set(graph.sources) == set(others[pairs[0]]), "The graph has other nodes than the model."

    def without(pair, *nodes):
        logits = hooks.run(module, pair.clean, lambda n, x: others[pair][n] if n in nodes else x)
        return logits[-1, pair.correct] - logits[-1, pair.incorrect]

    last = model.network.n_layers - 1
    lost = ["a0.h1", "m1", "a1.h2", f"a{last}.h0"]
    edges = graph.real.clone()
    edges[[graph.sources.index(node) for node in lost]] = False
    circuit = circuits.Circuit(graph, torch.zeros(graph.shape), edges)
    found = circuits.evaluate_members(model, pairs, circuit, progress=False).details["per_example"]
    wanted = [without(pair, *lost) for pair in pairs]
    _require_near("A circuit's logit differences", found["circuit"], wanted)

    pair = pairs[-1]
    nodes = ["input", "a0.h3", "m0", "a1.h1", f"m{last}"]
    scores = circuits.discover(model, [pair], "exact", level="node", progress=False)
    found = scores.scores_at("node")[[graph.sources.index(node) for node in nodes]]
    full = without(pair)
    _require_near("Exact node scores", found, [full - without(pair, node) for node in nodes])


class _Reader:
    """A featurizer that changes nothing, and keeps the vectors that it is given."""

    def __init__(self, seen):
        self.keep = seen.extend

    def featurize(self, x):
        self.keep(x.clone())
        return x[:, :1] * 0, x

    def inverse_featurize(self, features, error):
        return error


def _check_swap(module, model, prompts, has_graph):
    """Swap several sites at once. Both the text and the last layer's output must be the hooks'."""
    tokens = {"early": 2, "late": -2, "last": -1}
    swapped = {
        "r0": causal.Site(0, "early", joint="all"),
        "r1": causal.Site(1, "late", joint="all"),
    }
    if has_graph:
        swapped["a1.h2"] = causal.Site(1, "last", head=2, joint="all")
        swapped["m0"] = causal.Site(0, "last", component="mlp", joint="all")
    where, last = {"nodes": has_graph, "stream": True}, model.network.n_layers - 1

    rows, wanted = [], []
    for base, source in zip(prompts, [*prompts[1:], prompts[0]], strict=True):
        at = {node: tokens[site.position] for node, site in swapped.items()}
        places = {node: (i % len(base), i % len(source)) for node, i in at.items()}
        swap = hooks.swapping(hooks.outputs(module, source, **where), places)
        said, seen = [], {}

        def change(node, x, swap=swap, seen=seen):
            seen.setdefault(node, x)
            return swap(node, x)

        while len(said) < _NEW_TOKENS and _EOS not in said:
            said.append(int(hooks.run(module, (*base, *said), change, **where)[-1].argmax()))
        # Text skips some layers of Llama 3.2 Vision, which may include the last.
        wanted.append([x for node, x in seen.items() if node.startswith("r")][-1][-1])
        # The task's label is the source's `answer`.
        other = {"prompt": text(source), "answer": f"says {_words(model, said)}"}
        rows.append({"prompt": text(base), "answer": "none", "other_counterfactual": other})

    task = causal.CausalTask(
        name="echo",
        causal_model=causal.CausalModel({"raw_output": lambda answer: answer}),
        variables=["answer"],
        positions={name: _position(index) for name, index in tokens.items()},
        checker=lambda output, label: _plain(output) == label.split()[1:],
        new_tokens=_NEW_TOKENS,
    )
    read = []
    reader = causal.Intervention(causal.Site(last, "last", joint="all"), _Reader(read))
    result = causal.evaluate(
        model,
        causal.Experiment(task, data=rows, filter=False),
        [*map(causal.Intervention, swapped.values()), reader],
        baselines=False,
        progress=False,
    )
    read, wanted = torch.stack(read), torch.stack(wanted)
    _require_near("The vectors after a swap", read[torch.cdist(wanted, read).argmin(1)], wanted)
    assert result.scores["best"].value == 1, "The text after a swap is not the hooks'."


def _position(index):
    return lambda row, encode: [index % len(encode(row["raw_input"]))]


def _plain(output):
    return [word for word in output.split() if word.startswith("w")]


def _words(model, tokens):
    return model.tokenizer.decode(tokens, skip_special_tokens=True)


def _check_greedy_text(module, model, prompts):
    requests = [generation.Request(text(prompt), max_tokens=5) for prompt in prompts]
    replies = generation.generate(requests, generation.LocalModel(model), progress=False)
    for prompt, reply in zip(prompts, replies, strict=True):
        given = torch.tensor([prompt])
        tokens = module.generate(
            given, attention_mask=torch.ones_like(given), max_new_tokens=5, do_sample=False
        )
        wanted = _words(model, tokens[0, given.shape[1] :])
        assert reply.text.strip() == wanted, f"It says {reply.text!r} in place of {wanted!r}."


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="scripts/list-families", description=__doc__)
    parser.add_argument("families", nargs="*", help="values of `model_type`; by default all")
    names = parser.parse_args(arguments).families or families.NAMES
    if unknown := [name for name in names if name not in families.NAMES]:
        parser.error(f"transformers has no causal family {', '.join(unknown)}")
    found = {}
    with track("Checking", len(names)) as advance:
        for name in names:
            with redirect_stderr(io.StringIO()), warnings.catch_warnings(action="ignore"):
                found[name] = examine(name)
            advance(1)
    groups = {key: [name for name in found if found[name].status == key] for key in _HEADINGS}
    for status, group in groups.items():
        if group:
            lines = [f"  {name:<26} {found[name].reason}".rstrip() for name in group]
            print(f"{_HEADINGS[status]}:", *lines, "", sep="\n")
    print(f"Of {len(found)} causal families in transformers {transformers.__version__}:")
    for status, group in groups.items():
        print(f"{len(group):>5}  {_HEADINGS[status]}")
    return 1 if groups[WRONG] else 0


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    sys.exit(main())
