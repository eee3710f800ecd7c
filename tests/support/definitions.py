"""Ablations and metrics as MIB defines them, on top of the slow reference pass."""

import torch

from tests.support import reference


def logit_difference(logits, pair, full):
    return logits[pair.correct] - logits[pair.incorrect]


def probability_difference(logits, pair, full):
    return logit_difference(logits.softmax(-1), pair, full)


def kl(logits, pair, full):
    return torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=x) for x in (full, logits))
    )


METRICS = {
    "logit-difference": logit_difference,
    "probability-difference": probability_difference,
    "kl": kl,
}


@torch.no_grad()
def head_constants(module):
    """What each source writes whatever it reads: a head's output when its inputs are all zero."""
    origin, constants = torch.zeros(module.config.hidden_size), {}
    for index, parts in enumerate(reference.layers(module)):
        weights = parts.out[0].chunk(module.config.num_attention_heads)
        for head, weight in enumerate(weights):
            value = reference.project(parts, "v", head, len(weights), parts.norm(origin))
            # With a sink the weights sum to less than one, so no part is constant.
            constants[f"a{index}.h{head}"] = (
                value @ weight * (not hasattr(parts.attention, "sinks"))
            )
    return constants


@torch.no_grad()
def replacements(module, pairs, ablation, vectors=None):
    """For each pair, what stands in for each source. `vectors` is by the source's name."""
    if ablation == "patching":
        return [reference.plain_outputs(module, pair.counterfactual) for pair in pairs]
    runs = [reference.plain_outputs(module, pair.clean) for pair in pairs]
    constants = head_constants(module)

    def stand_in(name, length):
        outputs = [run[name] for run in runs]
        if ablation == "mean-positional":
            columns = [[x[i] for x in outputs if i < len(x)] for i in range(length)]
            return torch.stack([torch.stack(column).mean(0) for column in columns])
        if ablation == "mean":
            return torch.cat(outputs).mean(0).expand(length, -1)
        vector = vectors[name] if ablation == "optimal" else torch.zeros_like(outputs[0][0])
        return (vector + constants.get(name, 0)).expand(length, -1)

    return [{name: stand_in(name, len(pair.clean)) for name in runs[0]} for pair in pairs]


def in_mibs_basis(module, change):
    """MIB takes the mean out of whatever is written to a stream that LayerNorm reads."""
    is_layer_norm = module.config.model_type in ("gpt2", "gpt_neox")
    return change - change.mean(-1, keepdim=True) if is_layer_norm else change


def masked(module, pair, ablated, weight, metric="logit-difference"):
    """The metric when each edge carries `weight(source, receiver)`, a number or one a neuron."""

    changes = {}

    def see(source, receiver, output):
        if source not in changes:
            changes[source] = in_mibs_basis(module, output - ablated[source])
        return ablated[source] + weight(source, receiver) * changes[source]

    full = reference.run(module, pair.clean)[1].detach() if metric == "kl" else None
    return METRICS[metric](reference.run(module, pair.clean, see)[1], pair, full)


def by_name(graph, mask):
    """A mask [sources, receivers] as the `weight` of `masked`."""
    rows = dict(zip(graph.sources, map(torch.unbind, mask), strict=True))
    columns = {receiver: index for index, receiver in enumerate(graph.receivers)}
    return lambda source, receiver: rows[source][columns[receiver]]
