"""Patching and the probability of answers, with nothing but hooks on a transformers model."""

from contextlib import ExitStack
from functools import partial
from weakref import WeakKeyDictionary

import torch

# What a layer's MLP writes is the sum of the outputs of the first of these that the layer has.
_MLP_OUTPUTS = [
    # A norm follows the MLP.
    ["post_feedforward_layernorm"],
    ["post_mlp_layernorm"],
    ["post_norm2"],
    # The MLP adds the residual itself, or lies directly on the layer.
    ["mlp.dense_4h_to_h"],
    ["ffn.down_proj"],
    ["fc2"],
    ["output.dense"],
    # The shared experts lie beside the others.
    ["block_sparse_moe", "shared_mlp"],
    ["block_sparse_moe"],
    ["mlp"],
    ["ffn"],
    ["feed_forward"],
]
_LAYERS = WeakKeyDictionary()


@torch.no_grad()
def layers_of(module):
    """The heaviest list of modules that a text goes through."""
    if module not in _LAYERS:
        ran = set()
        with ExitStack() as hooks:
            for part in module.modules():
                hooks.enter_context(part.register_forward_pre_hook(lambda part, _: ran.add(part)))
            module(torch.tensor([[3, 4, 5]]), use_cache=False)
        lists = [x for x in module.modules() if isinstance(x, torch.nn.ModuleList) and ran & {*x}]
        _LAYERS[module] = max(lists, key=lambda x: sum(p.numel() for p in x.parameters()))
    return _LAYERS[module]


def _projection(layer):
    """The module that reads the heads' values."""
    ends = ("o_proj", "out_proj", "c_proj", "dense", "Wo")
    parts = layer.named_modules()
    return next(part for name, part in parts if "att" in name and name.endswith(ends))


def _mlp_outputs(layer):
    parts = dict(layer.named_modules())
    names = next(names for names in _MLP_OUTPUTS if all(name in parts for name in names))
    return [parts[name] for name in names]


def _on_output(change):
    """Make a hook that applies `change` to a module's main output, as [positions, width]."""

    def hook(_, inputs, output):
        if isinstance(output, tuple | list):
            return type(output)([hook(_, inputs, output[0]), *output[1:]])
        # Falcon adds to its MLP's output in place, which would change what `change` has kept.
        return change(output.flatten(0, -2)).view_as(output).clone()

    return hook


def _hook_nodes(module, change):
    """Yield the hooks that apply `change` to the embedding, each head and each MLP."""
    n_heads = module.config.get_text_config(decoder=True).num_attention_heads
    held = []

    def heads(layer, _, inputs):
        each = inputs[0].flatten(0, -2).chunk(n_heads, -1)
        changed = [change(f"a{layer}.h{h}", z) for h, z in enumerate(each)]
        return torch.cat(changed, -1).view_as(inputs[0]), *inputs[1:]

    def hold(x):
        held.append(x)
        return torch.zeros_like(x)

    def mlp(layer, x):
        return change(f"m{layer}", x + held.pop() if held else x)

    # What BLOOM's embedding writes to the stream has been through a norm.
    normed = getattr(module.base_model, "word_embeddings_layernorm", None)
    embedding = normed or module.get_input_embeddings()
    yield embedding.register_forward_hook(_on_output(partial(change, "input")))
    for index, layer in enumerate(layers_of(module)):
        yield _projection(layer).register_forward_pre_hook(partial(heads, index))
        *others, last = _mlp_outputs(layer)
        yield from (part.register_forward_hook(_on_output(hold)) for part in others)
        yield last.register_forward_hook(_on_output(partial(mlp, index)))


def _hook_stream(module, change, length):
    """Yield the hooks that apply `change` to each layer's output. Parallel streams are joined."""

    def hook(index, _, inputs, output):
        if isinstance(output, tuple | list):
            return type(output)([hook(index, _, inputs, output[0]), *output[1:]])
        axis = max(i for i, size in enumerate(output.shape[:-1]) if size == length)
        by_token = output.movedim(axis, 0)
        return change(f"r{index}", by_token.flatten(1)).view(by_token.shape).movedim(0, axis)

    for index, layer in enumerate(layers_of(module)):
        yield layer.register_forward_hook(partial(hook, index))


def run(module, tokens, change=lambda node, output: output, *, nodes=True, stream=False):
    """The logits [positions, vocabulary], with `change` applied to what each node writes.

    With `stream`, it is also applied to the residual stream after each layer: `r0`, `r1` and so on.
    A model with no attention graph needs `nodes=False`.
    """
    layers_of(module)  # its trial run must come before any hook
    with ExitStack() as hooks:
        for hook in _hook_nodes(module, change) if nodes else ():
            hooks.enter_context(hook)
        for hook in _hook_stream(module, change, len(tokens)) if stream else ():
            hooks.enter_context(hook)
        return module(torch.tensor([tokens]), use_cache=False).logits[0]


@torch.no_grad()
def outputs(module, tokens, **where):
    """Each node's output in a plain run."""
    seen = {}
    run(module, tokens, seen.setdefault, **where)
    return seen


def log_probabilities(module, pair, mix):
    """ln P(any correct) and ln P(any incorrect), running each answer after both prompts.

    `mix(node, output, counterfactual output)` gives what a node writes.
    """

    def of(answer):
        answer = (answer,) if isinstance(answer, int) else answer
        other = outputs(module, pair.counterfactual + answer[:-1])
        logits = run(module, pair.clean + answer[:-1], lambda node, x: mix(node, x, other[node]))
        return logits[-len(answer) :].log_softmax(-1)[range(len(answer)), answer].sum()

    return torch.stack([torch.stack([*map(of, some)]).logsumexp(0) for some in pair.answers])


def log_odds(module, pair, mix):
    correct, incorrect = log_probabilities(module, pair, mix)
    return correct - incorrect


def without(*nodes):
    """A `mix` in which these nodes write their counterfactual outputs."""
    return lambda node, output, other: other if node in nodes else output


def swapping(source, places):
    """A `change` that copies from a source's `outputs`: {node: (base's token, source's token)}."""

    def change(node, output):
        if node in places:
            to, taken = places[node]
            output = output.clone()
            output[to] = source[node][taken]
        return output

    return change
