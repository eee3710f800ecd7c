"""What a user's method can read, held to the slow reference and to the built-in methods."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import steelyard
from steelyard import SteelyardError
from steelyard.circuits import GIM, Graph, discover, eap, train_ablation
from steelyard.circuits.engine.metrics import choose_metric
from steelyard.tasks import Pair
from tests.support import definitions, patching_hooks, reference, tiny

PAIRS = [tiny.pairs()[i] for i in (0, 2, 5)]
SETS = [
    Pair((1, 4, 5, 6), (1, 7, 5, 6), [(8, 9, 10), (8, 11), (12,)], [(13, 9)]),
    Pair((1, 4, 9), (1, 4, 8), 3, [(5,), (6,)]),
]


def trace_of(model, pairs, **options):
    found = []

    def keep(problem):
        found.extend(problem.traces())
        return torch.zeros(problem.graph.shape)

    discover(model, pairs, keep, batch_size=len(pairs), **options)
    return found[0]


def by_hand(problem, rules=None):
    """EAP at any level, from everything read at once."""
    total = 0
    for trace in problem.traces(rules):
        if problem.level == "edge":
            total += torch.einsum("sptd,rptd->sr", trace.changes(), trace.input_gradients())
        else:
            change = trace.outputs() - trace.outputs(ablated=True)
            neurons = (change * trace.output_gradients()).sum((1, 2))
            total += neurons if problem.level == "neuron" else neurons.sum(1)
    return total / len(problem.pairs)


def assert_same_scores(model, pairs, rules, level, **options):
    ours, wanted = (
        discover(model, pairs, lambda p, f=f: f(p, rules), level=level, **options).scores_at(level)
        for f in (by_hand, eap)
    )
    if level == "edge":
        ours, wanted = (scores[Graph.of(model).real] for scores in (ours, wanted))
    torch.testing.assert_close(ours, wanted, atol=2e-5 * wanted.abs().max(), rtol=0)


def test_activations_and_gradients_are_the_references_at_each_pair_and_token(model):
    trace, module = trace_of(model, PAIRS), model.module
    graph, constants = trace.graph, definitions.head_constants(module)

    def check(ours, index, wanted):
        wanted = definitions.in_mibs_basis(module, torch.stack(list(wanted)))
        padded = torch.nn.functional.pad(wanted, (0, 0, 0, ours.shape[2] - wanted.shape[1]))
        torch.testing.assert_close(ours[:, index], padded, atol=1e-4, rtol=1e-4)

    for index, pair in enumerate(trace.pairs[:2]):
        for ablated, tokens in ((True, pair.counterfactual), (False, pair.clean)):
            inputs, leaf = {}, reference.plain_outputs(module, tokens)["input"].clone()
            leaf.requires_grad_()
            outputs, logits = reference.run(module, tokens, embedded=leaf, inputs=inputs)
            written = (outputs[name] - constants.get(name, 0) for name in graph.sources)
            check(trace.outputs(ablated=ablated), index, written)
            check(trace.inputs(ablated=ablated), index, map(inputs.get, graph.receivers))
        metric = logits[pair.correct] - logits[pair.incorrect]
        torch.testing.assert_close(trace.metric[index], metric)
        places = [*map(outputs.get, graph.sources), *map(inputs.get, graph.receivers)]
        gradients = torch.cat([trace.output_gradients(), trace.input_gradients()])
        check(gradients, index, torch.autograd.grad(metric, places))


def test_names_select_from_the_whole(llama):
    trace = trace_of(llama, PAIRS)
    everything, names = trace.input_gradients(), ["logits", "a1.h2<k>", "m0"]
    wanted = everything[[trace.graph.receivers.index(name) for name in names]]
    assert torch.equal(trace.input_gradients(names), wanted)
    assert torch.equal(trace.input_gradients("a1.h2<k>"), wanted[1])
    with pytest.raises(SteelyardError, match=r"no receiver 'a1\.h2' .* Did you mean"):
        trace.inputs("a1.h2")
    with pytest.raises(SteelyardError, match=r"A shift has the shape \[3, 7, 24\], not \[24\]"):
        trace.metric_with("m0", torch.zeros(24))


@pytest.mark.parametrize(("rules", "level"), [(None, "edge"), (GIM, "edge"), (None, "neuron")])
def test_eap_written_on_traces_is_eap(model, rules, level):
    if rules and model.module.config.model_type == "gpt_oss":  # rules stop at experts
        rules = replace(rules, gate=None)
    assert_same_scores(model, [*PAIRS, *SETS], rules, level, batch_size=3)


@pytest.mark.parametrize("ablation", ["zero", "mean", "mean-positional", "optimal"])
def test_under_every_ablation(tiny_folder, ablation):
    model, options = steelyard.load_model(tiny_folder("gpt2"), device="cpu"), {"ablation": ablation}
    if ablation == "optimal":
        options["ablation_file"] = train_ablation(model, PAIRS, steps=1).vectors
    assert_same_scores(model, PAIRS, GIM, "edge", **options)
    assert_same_scores(model, PAIRS, None, "node", **options)


def test_under_a_users_metric(llama):
    def chosen(logits, rows):
        return logits.softmax(-1)[range(len(rows)), [row.correct_tokens[0] for row in rows]]

    def method(problem):
        metric = choose_metric(chosen).on_rows(PAIRS, problem.pairs)
        own = replace(problem, setup=problem.setup._replace(metric=metric))
        scores = eap(own, GIM)
        torch.testing.assert_close(by_hand(own, GIM) * problem.graph.real, scores.float())
        assert not torch.allclose(scores, eap(problem, GIM), atol=1e-3)
        return scores

    discover(llama, PAIRS, method)


def test_an_answers_tokens_follow_the_prompt(llama):
    trace = trace_of(llama, SETS[:1])
    (pair,) = trace.pairs
    assert len(pair.branches) == 3
    runs = [patching_hooks.outputs(llama.module, pair.clean + b)["m2"] for b in pair.branches]
    wanted = torch.cat([runs[0][: len(pair.clean)], *(run[-1:] for run in runs)])
    torch.testing.assert_close(trace.outputs("m2")[0], wanted)


@torch.no_grad()
def test_a_shift_by_the_change_patches_a_node(model):
    trace = trace_of(model, SETS)
    for node in ("input", "a1.h3", "m0"):
        ours = trace.metric_with(node, trace.outputs(node, ablated=True) - trace.outputs(node))
        mix = patching_hooks.without(node)
        wanted = [patching_hooks.log_odds(model.module, pair, mix) for pair in trace.pairs]
        torch.testing.assert_close(ours, torch.stack(wanted), atol=1e-4, rtol=1e-4)


def test_the_manuals_method_on_traces_is_nap_without_cancellation(llama):
    manual = (Path(__file__).parents[3] / "docs" / "methods.md").read_text()
    (code,) = re.findall(r"```python\n(def magnitudes.*?)```", manual, re.DOTALL)
    exec(code, found := {})
    with torch.inference_mode():
        ours = discover(llama, PAIRS, found["magnitudes"], level="node").scores_at("node")
    each = [discover(llama, [pair], "nap").scores_at("node") for pair in PAIRS]
    torch.testing.assert_close(ours, torch.stack(each).abs().mean(0))
