"""A transformer whose circuit is known, because its weights are written out here.

A prompt lists three keys, each followed by a value, and then one of the keys again. The answer is
the successor of that key's value. Three parts find it:

    a1.h2   writes the previous token at each position
    a3.h0   looks for the position whose previous token is the last one, and copies its token
    m4      turns that value into its successor, which the logits read

Every other head and MLP has random weights and reads the whole residual, but writes only to a few
coordinates that reach no answer's logit. The model has InterpBench's shape.
"""

import random

import torch

from steelyard.tasks import Pair
from tests.support import lens

TRUE_EDGES = {
    "input->a1.h2<v>",  # its queries and keys read only positions, which belong to no node
    "a1.h2->a3.h0<k>",
    "input->a3.h0<q>",
    "input->a3.h0<v>",
    "a3.h0->m4",
    "m4->logits",
}

_BOS, _KEYS, _VALUES = 0, range(1, 7), range(7, 13)
_VOCABULARY, _LENGTH = 13, 8
_TOKEN, _PREVIOUS, _COPIED, _ANSWER = (slice(13 * i, 13 * i + 13) for i in range(4))
_POSITION, _ASIDE = slice(52, 60), slice(60, 64)
_SHARP = 80  # after the division by 4, the chosen position outweighs another by e^20

CONFIG = {
    "n_layers": 6,
    "n_heads": 4,
    "d_model": 64,
    "d_head": 16,
    "d_mlp": 16,
    "n_ctx": _LENGTH,
    "d_vocab": _VOCABULARY,
    "act_fn": "relu",
    "normalization_type": None,
}


def weights():
    found = lens.random_weights(CONFIG)
    for name, weight in found.items():
        if name.endswith(("_O", "_out")):
            weight[..., : _ASIDE.start] = 0
            weight *= 0.1  # with no norm, the distractors would otherwise grow layer by layer

    def write(name, rows, columns, block, head=()):
        matrix = found[name][head]
        matrix.zero_()
        matrix[rows, columns] = block
        if (bias := name.replace("W_", "b_")) in found and not name.endswith("_O"):
            found[bias][head] = 0

    same, inner = torch.eye(_VOCABULARY), slice(_VOCABULARY)
    write("embed.W_E", inner, _TOKEN, same)
    write("pos_embed.W_pos", slice(_LENGTH), _POSITION, torch.eye(_LENGTH))

    step_back = torch.ones(_LENGTH - 1).diag(-1)
    write("blocks.1.attn.W_Q", _POSITION, slice(_LENGTH), _SHARP * step_back, head=2)
    write("blocks.1.attn.W_K", _POSITION, slice(_LENGTH), torch.eye(_LENGTH), head=2)
    write("blocks.1.attn.W_V", _TOKEN, inner, same, head=2)
    write("blocks.1.attn.W_O", inner, _PREVIOUS, same, head=2)

    write("blocks.3.attn.W_Q", _TOKEN, inner, _SHARP * same, head=0)
    write("blocks.3.attn.W_K", _PREVIOUS, inner, same, head=0)
    write("blocks.3.attn.W_V", _TOKEN, inner, same, head=0)
    write("blocks.3.attn.W_O", inner, _COPIED, same, head=0)

    successors = torch.zeros(_VOCABULARY, _VOCABULARY)
    successors[list(_VALUES), [_successor(value) for value in _VALUES]] = 1
    write("blocks.4.mlp.W_in", _COPIED, inner, same)
    write("blocks.4.mlp.W_out", inner, _ANSWER, successors)

    write("unembed.W_U", _ANSWER, inner, 5 * same)
    found["unembed.W_U"][_ASIDE, _KEYS.start : _KEYS.stop] = 0.5
    return found


def pairs(n):
    """A counterfactual moves the keys, asks for another, and lists other values."""
    rng, found = random.Random(0), []
    for _ in range(n):
        keys, values, asked = rng.sample(_KEYS, 3), rng.sample(_VALUES, 6), rng.randrange(3)
        clean, correct = _prompt(keys, values[:3], asked)
        counterfactual, incorrect = _prompt(keys[1:] + keys[:1], values[3:], asked)
        found.append(Pair(clean, counterfactual, correct, incorrect))
    return found


def _prompt(keys, values, asked):
    listed = [token for entry in zip(keys, values, strict=True) for token in entry]
    return [_BOS, *listed, keys[asked]], _successor(values[asked])


def _successor(value):
    return _VALUES[(_VALUES.index(value) + 1) % len(_VALUES)]
