"""The cached engine against hooks on transformers' own model, rerun whole for every token."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from steelyard import load_model
from steelyard.causal import Intervention, Site
from steelyard.causal.engine import PatchPair, PatchPlan, PatchRunner, TraceCache
from steelyard.causal.engine.cached import CachedEngine
from tests.support import devices, tiny
from tests.support.interchanges import reference, subspace, token_pairs


def some_branches(model):
    d_model, d_head = model.decoder.d_model, model.decoder.d_head
    runs = [
        [Intervention(Site(2, "last"))],
        [Intervention(Site(0, "early"))],
        [subspace(Site(0, "last"), d_model)],
        [Intervention(Site(1, "early"), indices=[0, 5, 6])],
        [Intervention(Site(2, "early"))],
        [subspace(Site(1, "two"), 2 * d_model)],
        [subspace(Site(0, "all"), d_model)],
        [Intervention(Site(2, head=3)), subspace(Site(1, head=0), d_head)],
        [Intervention(Site(0, head=1)), Intervention(Site(0, head=2))],
        [Intervention(Site(1, "last", head=2))],
        [],
    ]
    return [{item.site: item for item in run} for run in runs]


def joint_branches(model):
    d_model, d_head = model.decoder.d_model, model.decoder.d_head
    mlp, attention = partial(Site, component="mlp"), partial(Site, component="attention")
    runs = [
        [subspace(attention(1, "early"), d_model)],
        [subspace(mlp(2, "last"), d_model)],
        [subspace(mlp(0, "two"), 2 * d_model), Intervention(attention(0, "all"), indices=[1, 2])],
        [subspace(Site(0, "early"), d_model), subspace(Site(2, "last"), d_model)],
        [Intervention(mlp(1, "last")), Intervention(Site(1, "early"), indices=[0, 5, 6])],
        [Intervention(Site(0, "two"), indices=[3]), subspace(Site(0, "early"), d_model)],
        [
            Intervention(Site(0, "early")),
            subspace(Site(1, "last", head=2), d_head),
            subspace(attention(1, "all"), d_model),
            subspace(mlp(1, "last"), d_model),
        ],
    ]
    return [{replace(i.site, joint=f"j{n}"): i for i in run} for n, run in enumerate(runs)]


@torch.no_grad()
@pytest.mark.parametrize("is_joint", [False, True])
def test_every_generated_token_sees_the_patch(model, is_joint):
    pairs = token_pairs(whole=True)[:4] if is_joint else token_pairs()
    plan = PatchPlan((joint_branches if is_joint else some_branches)(model), 3, new_tokens=3)
    with PatchRunner(model, batch_size=4, progress=False) as runner:
        found = runner.patch("", plan, pairs, lambda run, _: torch.stack(run.generate(), -1))
    for pair, item in zip(pairs, torch.tensor(found), strict=True):
        for branch, steps in zip(plan.branches, item, strict=True):
            tokens = steps[:, 0].long().tolist()
            wanted = reference(model, pair, branch, tokens[:-1])[-3:].max(-1)
            assert tokens == wanted.indices.tolist()
            torch.testing.assert_close(steps[:, 1], wanted.values, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("site", [Site(1, "two"), Site(0, "early"), Site(2, head=1)], ids=str)
def test_gradients_through_teacher_forced_tokens(model, site):
    width = (
        model.decoder.d_head
        if site.head
        else model.decoder.d_model * (1 + (site.position == "two"))
    )
    intervention = subspace(site, width)
    rotation = intervention.featurizer.rotation.requires_grad_()
    pairs, counts = token_pairs()[:4], [1, 2, 3, 1]
    forced = [
        PatchPair((*p.base, *[7] * (n - 1)), p.source, p.places)
        for p, n in zip(pairs, counts, strict=True)
    ]
    plan = PatchPlan([{site: intervention}], 3)

    traces = TraceCache(CachedEngine(model.decoder), plan, 2**30)
    traces.batch(forced[1::2])  # so that the batch mixes two recordings
    ((_, run),) = traces.batch(forced).passes()
    ours = run.logits(counts)[:, 0]
    theirs = torch.cat(
        [
            reference(model, p, {site: intervention}, [7] * (n - 1))[-n:]
            for p, n in zip(pairs, counts, strict=True)
        ]
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    gradients = [
        torch.autograd.grad(x.log_softmax(-1)[:, 9].sum(), rotation)[0] for x in (ours, theirs)
    ]
    assert gradients[1].abs().max() > 1e-4
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)


def test_gradients_reach_every_site_of_a_joint_patch(model):
    pairs, branch = token_pairs(whole=True)[:2], joint_branches(model)[-1]
    rotations = [item.featurizer.rotation.requires_grad_() for item in [*branch.values()][1:]]
    plan = PatchPlan([branch], 3)
    ((_, run),) = TraceCache(CachedEngine(model.decoder), plan, 0).batch(pairs).passes()
    ours = run.logits()[:, 0]
    theirs = torch.stack([reference(model, pair, branch)[-1] for pair in pairs])
    found, wanted = (torch.autograd.grad(x[:, 9].sum(), rotations) for x in (ours, theirs))
    assert all(gradient.abs().max() > 1e-5 for gradient in wanted)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-3)


def test_the_cache_of_traces_stops_at_its_budget(llama, monkeypatch):
    recorded, record = [], CachedEngine.record
    monkeypatch.setattr(
        CachedEngine, "record", lambda *given: recorded.append(given[2]) or record(*given)
    )
    site, pairs = Site(0, "last"), token_pairs()[:6]
    plan = PatchPlan([{site: Intervention(site)}], 3)
    cache = TraceCache(CachedEngine(llama.decoder), plan, n_bytes=6000)
    for _ in range(2):
        for half in (pairs[:3], pairs[3:]):
            cache.batch(half)
    bases = [pair.base for pair in pairs]
    assert recorded == [bases[:3], bases[3:], bases[3:]]


def test_batches_do_not_grow_with_the_number_of_pairs(llama):
    plan, runner = PatchPlan(some_branches(llama), 3), PatchRunner(llama)
    runner.budget = 2**22
    sizes = [
        max(map(len, runner.split(plan, pairs)(list(range(len(pairs))))))
        for pairs in (token_pairs() * 100, token_pairs() * 1000)
    ]
    assert 1 < sizes[0] == sizes[1] < 100


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_every_tensor_follows_the_model(family):
    with devices.simulated() as cards:
        decoder = load_model(tiny.build(family).to(cards.first)).decoder
        runs = [
            Intervention(Site(0, "early"), indices=[1]),
            subspace(Site(1, "last"), decoder.d_model),
        ]
        runs += [subspace(Site(1, head=0), decoder.d_head)]
        runs += [subspace(Site(0, "two", component="attention"), 2 * decoder.d_model)]
        plan = PatchPlan([{item.site: item} for item in runs], 3, new_tokens=2)
        for _, run in TraceCache(CachedEngine(decoder), plan, 0).batch(token_pairs()).passes():
            tokens, _ = run.generate()
            assert (tokens.device, tokens.shape) == (cards.first, (7, 1, 2))
