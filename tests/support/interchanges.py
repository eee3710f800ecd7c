"""Interchange interventions with nothing but hooks on a transformers model, one pair at a time."""

import inspect
import random
from contextlib import ExitStack
from functools import partial

import torch

from steelyard.causal import Intervention, Subspace
from steelyard.causal.engine import PatchPair, Places
from steelyard.causal.objectives import align_ends
from tests.support import tiny


def token_pairs(whole=False):
    rng, pairs = random.Random(0), []
    for index in range(6):
        base = tuple(rng.randrange(3, tiny.VOCABULARY) for _ in range(rng.randint(3, 8)))
        source = tuple(rng.randrange(3, tiny.VOCABULARY) for _ in range(rng.randint(3, 8)))
        source = (*base[:2], *[4] * (len(base) - 2)) if index % 2 else source
        places = {
            "last": Places((len(base) - 1,), (len(source) - 1,)),
            "early": Places((index % 3,), (rng.randrange(3),)),
            "two": Places((2, 0), (0, 1)),
            "all": align_ends(base, source, whole),
        }
        pairs.append(PatchPair(base, source, places))
    return [*pairs, pairs[0]]


def hooked(module, site, change):
    """`change` maps the site's vectors [tokens, width] to new ones."""
    block = next(m for m in module.modules() if isinstance(m, torch.nn.ModuleList))[site.layer]

    def after(_, inputs, output):
        if isinstance(output, tuple):
            return change(output[0][0])[None], *output[1:]
        return change(output[0])[None]

    if site.component != "residual":
        # Gemma 2 norms each output before adding it to the residual stream.
        parts = dict(block.named_children())
        normed = {"attention": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"}
        names = ("mlp",) if site.component == "mlp" else ("attn", "attention", "self_attn")
        names = (normed[site.component],) if normed["mlp"] in parts else names
        return next(parts[name] for name in names if name in parts).register_forward_hook(after)
    if site.head is None:
        return block.register_forward_hook(after)
    names = ("attn.c_proj", "attention.dense", "self_attn.o_proj")
    projection = next(part for name, part in block.named_modules() if name in names)

    def before(_, inputs):
        heads = list(inputs[0][0].chunk(module.config.num_attention_heads, -1))
        heads[site.head] = change(heads[site.head])
        return torch.cat(heads, -1)[None]

    return projection.register_forward_pre_hook(before)


def reference(model, pair, branch, appended=()):
    """The logits [tokens, vocabulary] of the patched base. `all` takes every token."""

    def read(tokens, first_position):
        found, positions = {}, torch.arange(len(tokens))[None] + first_position
        takes_positions = "position_ids" in inspect.signature(model.module.forward).parameters
        given = {"position_ids": positions} if takes_positions else {}
        with ExitStack() as hooks:
            for site in branch:
                hooks.enter_context(hooked(model.module, site, partial(found.setdefault, site)))
            model.module(torch.tensor([tokens]), use_cache=False, **given)
        return found

    sources, padding = read(pair.source, 0), read([pair.pad_token], 1)

    def patch(site, x):
        tokens, theirs = map(list, pair.places[site.position])
        taken = sources[site][theirs]
        if site.position == "all":
            tokens = list(range(len(pair.base)))
            taken = torch.cat([padding[site].expand(len(tokens), -1), sources[site]])[
                -len(tokens) :
            ]
        shape = (len(tokens), -1) if site.by_token else (1, -1)
        swapped = branch[site](x[tokens].view(shape), taken.view(shape))
        return x.index_put((torch.tensor(tokens),), swapped.view(len(tokens), -1))

    with ExitStack() as hooks:
        for site in branch:
            hooks.enter_context(hooked(model.module, site, partial(patch, site)))
        return model.module(torch.tensor([[*pair.base, *appended]]), use_cache=False).logits[0]


def subspace(site, width):
    return Intervention(site, Subspace.random(width, 3, torch.Generator().manual_seed(site.layer)))
