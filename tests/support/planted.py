"""GPT-2s built weight by weight to follow a causal model, so that each variable's place is known.

Named features lie along random orthonormal directions. Block 0's heads copy the features of fixed
places in the prompt, and each block's MLP applies rules of the form "these features give those".
"""

import itertools
import random
from dataclasses import dataclass

import tokenizers
import torch
import transformers

import steelyard

D_HEAD = 32


@dataclass
class Planted:
    model: steelyard.models.Model
    directions: dict

    def subspace(self, prefix):
        members = [vector for name, vector in self.directions.items() if name.startswith(prefix)]
        return torch.stack(members, 1)


@torch.no_grad()
def plant(embeddings, places, rules, readout, length):
    """`embeddings` and `readout` map words to features. Place p's feature f is copied as `p:f`."""
    words = list(dict.fromkeys(["<unk>", *embeddings, *readout]))
    config = transformers.GPT2Config(
        vocab_size=len(words),
        n_positions=length + 3,
        n_embd=D_HEAD * len(places),
        n_head=len(places),
        n_layer=len(rules),
        n_inner=max(map(len, rules)),
        activation_function="relu",
        layer_norm_epsilon=1e6,  # with a gain of 1,000, the norm then only removes the mean
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=0,
    )
    module = transformers.GPT2LMHeadModel(config).eval()
    for name, parameter in module.named_parameters():
        parameter.fill_(1000.0 * (".ln_" in name and name.endswith("weight")))
    basis = torch.randn(config.n_embd, config.n_embd, generator=torch.Generator().manual_seed(0))
    unused, directions = iter(torch.linalg.qr(basis - basis.mean(0)).Q.T[:-1]), {}

    def along(features):
        for name in features:
            if name not in directions:
                directions[name] = next(unused)
        return sum((directions[name] for name in features), torch.zeros(config.n_embd))

    body, width = module.transformer, config.n_embd
    for index, word in enumerate(words):
        body.wte.weight[index] = along(embeddings.get(word, ()))
        module.lm_head.weight[index] = 10 * along(readout.get(word, ()))
    # Without this a prompt that fires no rule has logits that are all rounding error.
    body.ln_f.bias[:], module.lm_head.weight[0] = along(["on"]), -along(["on"])
    attention = body.h[0].attn
    for head, (place, copied) in enumerate(places.items()):
        first = head * D_HEAD
        body.wpe.weight[place] = along([f"place {place}"])
        attention.c_attn.bias[first] = 200.0
        attention.c_attn.weight[:, width + first] = along([f"place {place}"])
        for slot, feature in enumerate(copied, first):
            attention.c_attn.weight[:, 2 * width + slot] = along([feature])
            attention.c_proj.weight[slot] = along([f"{place}:{feature}"])
    for block, members in zip(body.h, rules, strict=True):
        for unit, (conditions, effects) in enumerate(members):
            block.mlp.c_fc.weight[:, unit] = along(conditions)
            block.mlp.c_fc.bias[unit] = 1 - len(conditions)
            block.mlp.c_proj.weight[unit] = along(effects)

    vocabulary = {word: index for index, word in enumerate(words)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, unk_token="<unk>")
    return Planted(steelyard.load_model(module, tokenizer=tokenizer), directions)


LETTERS, COLOURS = "ABCDEF", ("red", "blue", "green", "pink")


def chooser():
    """After block 0 the last token holds the pointer and the four letters; after 1, the answer."""
    options = [(4 + 3 * i, 6 + 3 * i) for i in range(4)]  # It is red . A . red B . blue ...
    places = {2: COLOURS} | {
        p: kind for both in options for p, kind in zip(both, (LETTERS, COLOURS), strict=True)
    }
    pointing = [
        ([f"2:{colour}", f"{text}:{colour}"], [f"pointer {i}"])
        for i, (_, text) in enumerate(options)
        for colour in COLOURS
    ]
    answering = [
        ([f"pointer {i}", f"{symbol}:{letter}"], [f"answer {letter}"])
        for i, (symbol, _) in enumerate(options)
        for letter in LETTERS
    ]
    embeddings = {word: [word] for word in (*LETTERS, *COLOURS)}
    readout = {letter: [f"answer {letter}"] for letter in LETTERS}
    return plant(embeddings, places, [pointing, answering], readout, length=18)


def choice_rows(n, seed):
    rng = random.Random(seed)

    def version(colour, letters, colours):
        lines = (f"{letter}. {text}" for letter, text in zip(letters, colours, strict=True))
        return {
            "prompt": "\n".join([f"It is {colour}.", *lines, "Answer:"]),
            "choices": {"label": letters, "text": colours},
            "answerKey": colours.index(colour),
        }

    def row():
        colour, colours = rng.choice(COLOURS), rng.sample(COLOURS, 4)
        letters, others = rng.sample(LETTERS, 4), rng.sample(LETTERS, 4)
        turn = rng.randrange(1, 4)
        moved = colours[turn:] + colours[:turn]
        return version(colour, letters, colours) | {
            "answerPosition_counterfactual": version(colour, letters, moved),
            "randomLetter_counterfactual": version(colour, others, colours),
            "answerPosition_randomLetter_counterfactual": version(colour, others, moved),
        }

    return [row() for _ in range(n)]


def adder():
    """After block 0 the last token holds the carry, the ones digit and the sum of the tens."""
    ones, tens = [f"ones {d}" for d in range(10)], [f"tens {d}" for d in range(1, 5)]
    embeddings = {str(n): [f"tens {n // 10}", f"ones {n % 10}"] for n in range(10, 50)}
    columns = [
        ([f"0:ones {a}", f"2:ones {b}"], [f"carry {int(a + b > 9)}", f"unit {(a + b) % 10}"])
        for a, b in itertools.product(range(10), repeat=2)
    ] + [
        ([f"0:tens {a}", f"2:tens {b}"], [f"sum {a + b}"])
        for a, b in itertools.product(range(1, 5), repeat=2)
    ]
    carrying = [
        ([f"sum {total}", f"carry {carry}"], [f"ten {total + carry}"])
        for total in range(2, 9)
        for carry in (0, 1)
    ]
    readout = {str(n): [f"ten {n // 10}", f"unit {n % 10}"] for n in range(20, 100)}
    places = {0: ones + tens, 1: [], 2: ones + tens}
    return plant(embeddings, places, [columns, carrying], readout, length=4)


def sum_rows(n, seed):
    rng = random.Random(seed)

    def draw():
        return rng.randrange(10, 50), rng.randrange(10, 50)

    def version(operands):
        return {"prompt": "{} + {} =".format(*operands), "label": sum(operands)}

    def carries(operands):
        return sum(operand % 10 for operand in operands) > 9

    def row():
        base = other = draw()
        while carries(other) == carries(base):
            other = draw()
        sources = {"random": draw(), "ones_carry": other}
        return version(base) | {f"{k}_counterfactual": version(v) for k, v in sources.items()}

    return [row() for _ in range(n)]
