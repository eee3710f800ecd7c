import pytest
import torch

from steelyard import load_model
from steelyard.circuits import Graph, discover
from steelyard.circuits.engine import patching
from steelyard.circuits.engine.batch import PatchSetup
from steelyard.circuits.engine.patching import prepare, run_circuits
from steelyard.circuits.engine.plans import CircuitPlan
from steelyard.circuits.engine.problem import MaskedModel
from steelyard.tasks import Pairs
from steelyard.tasks.tokens import tokenise
from tests.support import families, reference, tiny


def random_masks(graph):
    generator = torch.Generator().manual_seed(0)
    shares = (0, 0.1, 0.15, 0.2, 0.3, 0.5, 0.7, 0.9, 1)
    return [(torch.rand(graph.shape, generator=generator) < p) & graph.real for p in shares]


def fast(model, pairs, masks):
    plans = [CircuitPlan.of(Graph.of(model), mask) for mask in masks]
    tokens = tokenise(model, Pairs.of(pairs)).kept
    return run_circuits(prepare(PatchSetup(model.decoder), tokens), plans, lambda share: None).cpu()


def slow(model, pairs, masks):
    graph = Graph.of(model)
    circuits = [{graph.edge_name(*edge) for edge in mask.nonzero().tolist()} for mask in masks]
    return torch.tensor(
        [[reference.patched(model.module, p, kept) for kept in circuits] for p in pairs]
    )


@torch.no_grad()
def test_the_reference_itself_agrees_with_transformers(model):
    tokens = max((pair.clean for pair in tiny.pairs()), key=len)
    model.module.set_attn_implementation("eager")
    theirs = model.module(torch.tensor([tokens])).logits[0, -1]
    torch.testing.assert_close(reference.run(model.module, tokens)[1], theirs)


def test_random_masks(model):
    masks, pairs = random_masks(Graph.of(model)), tiny.pairs()
    wanted = slow(model, pairs, masks)
    assert wanted.std(dim=1).median() > 0.05  # the masks matter far more than the tolerance
    torch.testing.assert_close(fast(model, pairs, masks), wanted, atol=3e-5, rtol=0)


@pytest.mark.parametrize(
    "edges",
    [
        "input->logits",
        "input->m0 m0->m2 m2->logits",
        "input->a0.h1<q> a0.h1->a1.h3<q> a1.h3->logits",
        "input->m0 m0->a1.h2<k> a1.h2->m2 m2->logits",
        "input->a0.h0<v> input->a0.h3<k> a0.h0->logits a0.h3->a1.h1<v> a1.h1->logits",
    ],
)
def test_circuits_in_which_some_nodes_are_read_at_the_last_token_only(model, edges):
    graph, pairs = Graph.of(model), tiny.pairs()
    mask = torch.zeros_like(graph.real)
    for edge in edges.split():
        mask[graph.edge_index(edge)] = True
    # A dense circuit goes first, to leave the shared buffer full of other values.
    masks = [random_masks(graph)[-2], mask]
    torch.testing.assert_close(
        fast(model, pairs, masks)[:, 1:], slow(model, pairs, [mask]), atol=3e-5, rtol=0
    )


def test_forming_the_heads_inputs_in_chunks_changes_nothing(model, monkeypatch):
    masks, pairs = random_masks(Graph.of(model)), tiny.pairs(30)
    whole = fast(model, pairs, masks)
    monkeypatch.setattr(patching, "_CPU_CHUNK_BYTES", 1)
    torch.testing.assert_close(fast(model, pairs, masks), whole, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bloom", {}),
        ("cohere", {"use_qk_norm": True}),
        ("olmoe", {"clip_qkv": 0.7}),
        ("stablelm", {"qk_layernorm": True}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ],
)
def test_odd_heads_give_one_answer_whether_pruned_masked_or_differentiated(family, changes):
    model, pairs = load_model(families.build(family, **changes)), tiny.pairs(6)[2:5]
    graph, tokens = Graph.of(model), tokenise(model, Pairs.of(pairs)).kept
    masked = MaskedModel(PatchSetup(model.decoder), graph, tokens)
    kept = CircuitPlan.of(graph, random_masks(graph)[3]).kept
    torch.testing.assert_close(fast(model, pairs, [kept])[:, 0], masked(kept.float()))

    mask = torch.ones(graph.shape, requires_grad=True)
    masked(mask).mean().backward()
    scores = discover(model, pairs, method="eap", progress=False).scores
    torch.testing.assert_close(scores, mask.grad)
