"""Backward rules, RelP and GIM, held to hooks on the transformers model."""

import re
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

import steelyard
from steelyard import SteelyardError
from steelyard.circuits import GIM, RELP, Graph, Rules, discover, eap, load_circuit
from steelyard.models import Packing
from steelyard.tasks.tokens import TokenPair
from tests.support import patching_hooks, reference, tiny

PAIRS = tiny.pairs()[4:6]
# What `hooked` is told for each method. The last has a norm rule that is neither frozen nor true.
HOOKS = {
    "relp": {"secant": True, "gate": 0.5},
    "gim": {"temperature": 2, "gate": 0.5, "qkv": (0.25, 0.25, 0.5)},
    "own": {"norm": 0.3, "qkv": (0, 0.7, 1)},
}
OWN = Rules(
    norm=lambda f, x, scale: f(x, scale.detach().lerp(scale, 0.3)),
    query_key=lambda f, q, k: 0.7 * f(q.detach(), k),
)


def with_gradient_of(value, stand_in):
    return value.detach() + (stand_in - stand_in.detach())


@contextmanager
def hooked(module, norm=0, secant=False, gate=1, qkv=(1, 1, 1), temperature=1):
    """Change the gradients where the methods' own code does: at modules' outputs."""
    config, softmax = module.config, torch.Tensor.softmax

    def scaled(factor):
        return lambda _, __, y: with_gradient_of(y, y * factor)

    def normed(part, inputs, y):
        x = inputs[0]
        x = x - x.mean(-1, keepdim=True) if isinstance(part, torch.nn.LayerNorm) else x
        eps = part.eps if hasattr(part, "eps") else part.variance_epsilon
        scale = (x.square().mean(-1, keepdim=True) + eps).sqrt()
        gain = part.weight.detach() + (config.model_type == "gemma2")
        return with_gradient_of(y, x / with_gradient_of(scale, norm * scale) * gain)

    def tempered(scores, *arguments, **options):
        flat = softmax(with_gradient_of(scores.nan_to_num() / temperature, scores.nan_to_num()), -1)
        return with_gradient_of(softmax(scores, *arguments, **options), flat)

    n_heads, thirds = config.num_attention_heads, torch.tensor(qkv)
    hooks = {f"{letter}_proj": scaled(factor) for letter, factor in zip("qkv", qkv, strict=True)}
    hooks["gate_proj"] = hooks["up_proj"] = scaled(gate)
    hooks["c_attn"] = scaled(thirds.repeat_interleave(config.hidden_size))
    by_head = thirds.repeat_interleave(config.hidden_size // n_heads)
    hooks["query_key_value"] = scaled(by_head.repeat(n_heads))
    if secant:
        hooks["act"] = hooks["act_fn"] = lambda _, x, y: x[0] * (y / x[0]).detach()
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.Tensor, "softmax", tempered))
        for name, part in module.named_modules():
            is_norm = type(part).__name__.endswith("Norm")
            if hook := normed if is_norm else hooks.get(name.rpartition(".")[2]):
                stack.enter_context(part.register_forward_hook(hook))
        yield


def assert_close(ours, wanted):
    torch.testing.assert_close(ours, wanted, atol=2e-5 * wanted.abs().max(), rtol=0)


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("family", [family for family in tiny.CONFIGS if family != "gpt_oss"])
def test_edges_and_nodes_get_the_gradients_of_the_hooked_model(tiny_folder, family, name):
    model = steelyard.load_model(tiny_folder(family), device="cpu")
    graph, method = Graph.of(model), (lambda p: eap(p, OWN)) if name == "own" else name
    module = tiny.build(model.module.config.model_type)  # its attention is eager, with a softmax
    names = [graph.edge_name(*edge) for edge in graph.real.nonzero().tolist()]
    edges, nodes = (torch.zeros(n, requires_grad=True) for n in (graph.n_edges, graph.shape[0]))
    nudged = reference.nudged(module, PAIRS[0], 1)

    def mix(node, output, other):
        return output + nodes[graph.sources.index(node)] * (output.detach() - other)

    with hooked(module, **HOOKS[name]):
        total = nudged(dict(zip(names, edges, strict=True)))
        for pair in PAIRS:
            tokens = TokenPair(pair.clean, pair.counterfactual, pair.correct, pair.incorrect)
            total += patching_hooks.log_odds(module, tokens, mix) / len(PAIRS)
    wanted = torch.autograd.grad(total, [edges, nodes])
    assert_close(discover(model, PAIRS[:1], method).scores[graph.real], wanted[0])
    assert_close(discover(model, PAIRS, method, level="node").scores_at("node"), wanted[1])


@pytest.mark.parametrize(
    ("family", "dtype"), [("gpt2", "float32"), ("gemma2", "bfloat16"), ("qwen3", "float32")]
)
def test_rules_change_no_forward_value_and_not_the_model(tiny_folder, family, dtype):
    model = steelyard.load_model(tiny_folder(family), device="cpu", dtype=dtype)
    packing = Packing.of([pair.clean for pair in PAIRS], torch.device("cpu"))
    nothing = Rules(**dict.fromkeys(vars(RELP), lambda f, *inputs: f(*inputs).detach() * 0))

    def logits(decoder):
        embedded = decoder.embed(packing.tokens).requires_grad_()
        return decoder.logits(decoder.forward(decoder.context(packing), embedded))

    before = discover(model, PAIRS, "eap").scores
    with torch.no_grad():  # as a ruled step runs; with gradients, a norm is torch's and not ours
        plain = logits(model.decoder)
    for rules in (RELP, GIM, nothing):
        assert torch.equal(logits(rules.applied_to(model.decoder)), plain)
        scores = discover(model, PAIRS, lambda problem, rules=rules: eap(problem, rules)).scores
        assert scores.any() == (rules is not nothing)
    assert torch.equal(discover(model, PAIRS, "eap").scores, before)


def test_the_identity_rule_survives_an_input_of_zero():
    x = torch.tensor([0.0, 2.0], requires_grad=True)
    (slopes,) = torch.autograd.grad(RELP.activation(torch.nn.functional.silu, x).sum(), x)
    assert slopes.tolist() == pytest.approx([0, 0.8808], abs=1e-4)


def test_the_manuals_rules_are_relp_and_gim(cli, llama, pairs_file, tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "methods.md").read_text()
    (code,) = re.findall(r"```python\n(from steelyard.circuits import R.*?)```", manual, re.DOTALL)
    (tmp_path / "mine.py").write_text(code)
    inputs = ["--model", llama.name, "--task", "custom", "--data", pairs_file]
    for name in ("relp", "gim"):
        method, out = f"{tmp_path}/mine.py:{name}", tmp_path / f"{name}.pt"
        assert cli("circuits", "discover", *inputs, "--method", method, "--out", out)[0] == 0
        assert_close(load_circuit(out).scores, discover(llama, tiny.task(llama), name).scores)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"norm": lambda f, x, scale: scale}, r"norm rule gave \[\d+, 1, 1\], and should give"),
        ({"activation": lambda f, x: f(x).sum(-1)}, r"activation rule gave \[\d+\], .* 40\]"),
        ({"softmax": lambda f, scores: None}, "softmax rule gave NoneType"),
        ({"gate": lambda a, b: a * b}, "gate rule failed .* takes the operation and then"),
        ({"query_key": lambda f, q, k: q * k}, "query_key rule (failed|gave)"),
        ({"pattern_value": 0.5}, "pattern_value rule should be a function, not 0.5"),
    ],
)
def test_a_wrong_rule_is_named(llama, rules, message):
    with pytest.raises(SteelyardError, match=message):
        discover(llama, PAIRS, lambda problem: eap(problem, Rules(**rules)))


def test_rules_must_be_rules(llama):
    with pytest.raises(SteelyardError, match=r"Expected a `circuits\.Rules`"):
        discover(llama, PAIRS, lambda problem: eap(problem, {"norm": RELP.norm}))


@pytest.mark.parametrize(
    "method", ["relp", "gim", lambda p: eap(p), lambda p: next(p.traces()).input_gradients()]
)
def test_kl_is_refused(llama, method):
    with pytest.raises(SteelyardError, match="gradient of KL is zero"):
        discover(llama, PAIRS, method, metric="kl")
