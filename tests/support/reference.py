"""MIB's definitions written out the slow way: one prompt, one head and one edge at a time.

It calls transformers' part modules and shares no code with the package.
"""

from functools import cache
from types import SimpleNamespace

import torch
from transformers.models.llama.modeling_llama import rotate_half


def _same(x):
    return x


def _parts(config, layer):
    """One layer's modules under common names. `project` gives all heads' q, k or v."""
    if config.model_type == "gpt2":
        part = layer.attn
        return SimpleNamespace(
            attention=part,
            norm=layer.ln_1,
            project=lambda x, c: part.c_attn(x).chunk(3, -1)[c].split(part.head_dim, -1),
            out=(part.c_proj.weight, part.c_proj.bias),
            post_norm=_same,
            mlp=lambda x: layer.mlp(layer.ln_2(x)),
        )
    scale = getattr(config, "residual_multiplier", 1)

    def mlp(x):
        output = layer.mlp(layer.post_attention_layernorm(x)[None])
        return (output[0] if isinstance(output, tuple) else output)[0] * scale

    parts = SimpleNamespace(norm=getattr(layer, "input_layernorm", _same), post_norm=_same, mlp=mlp)
    if config.model_type == "gpt_neox":
        part, out = layer.attention, layer.attention.dense
        parts.project = lambda x, c: part.query_key_value(x).split(part.head_size, -1)[c::3]
    else:
        part, out = layer.self_attn, layer.self_attn.o_proj
        linears = [part.q_proj, part.k_proj, part.v_proj]
        parts.project = lambda x, c: linears[c](x).split(part.head_dim, -1)
    if config.model_type == "gemma2":
        parts.post_norm = layer.post_attention_layernorm
        parts.mlp = torch.nn.Sequential(
            layer.pre_feedforward_layernorm, layer.mlp, layer.post_feedforward_layernorm
        )
    if config.model_type == "olmo2":
        linears[0] = torch.nn.Sequential(part.q_proj, part.q_norm)
        linears[1] = torch.nn.Sequential(part.k_proj, part.k_norm)
        parts.post_norm = layer.post_attention_layernorm
        parts.mlp = torch.nn.Sequential(layer.mlp, layer.post_feedforward_layernorm)
    parts.attention = part
    parts.out = (out.weight.T * scale, None if out.bias is None else out.bias * scale)
    return parts


@cache
def layers(module):
    body = module.base_model
    return [
        _parts(module.config, layer) for layer in (body.h if hasattr(body, "h") else body.layers)
    ]


def project(parts, letter, head, n_heads, normed):
    slices = parts.project(normed, "qkv".index(letter))
    return slices[head * len(slices) // n_heads]


def _rotate(x, cos, sin):
    turning, rest = x.split([cos.shape[1], x.shape[1] - cos.shape[1]], -1)
    return torch.cat([turning * cos + rotate_half(turning) * sin, rest], -1)


def run(module, tokens, see=lambda source, receiver, output: output, embedded=None, inputs=None):
    """Every source's output, and the last logits. `see` gives what a receiver gets of a source.

    `inputs` is filled with what each receiver read.
    """
    config, body = module.config, module.base_model
    is_gpt2, n_heads = config.model_type == "gpt2", config.num_attention_heads
    positions = torch.arange(len(tokens))
    part = module.get_input_embeddings()(torch.tensor(tokens))
    part = part * getattr(config, "embedding_multiplier", 1)
    outputs = {"input": part if embedded is None else embedded}
    sublayers = [(["input"], body.wpe(positions) if is_gpt2 else 0, _same)]
    inputs = {} if inputs is None else inputs

    def read(receiver, skip=0):
        inputs[receiver] = sum(
            post_norm(constant + sum(see(name, receiver, outputs[name]) for name in names))
            for names, constant, post_norm in sublayers[: len(sublayers) - skip]
        )
        return inputs[receiver]

    for index, parts in enumerate(layers(module)):
        attention, (weight, bias) = parts.attention, parts.out
        heads = [f"a{index}.h{head}" for head in range(n_heads)]
        for head, name in enumerate(heads):
            q, k, v = (
                project(parts, c, head, n_heads, parts.norm(read(f"{name}<{c}>"))) for c in "qkv"
            )
            if config.model_type == "qwen3":
                q, k = attention.q_norm(q), attention.k_norm(k)
            if not is_gpt2:
                cos, sin = (angle[0] for angle in body.rotary_emb(q, positions[None]))
                if config.model_type == "gpt_oss":
                    cos, sin = cos.repeat(1, 2), sin.repeat(1, 2)
                q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
            scores = q @ k.T * attention.scaling
            if cap := getattr(config, "attn_logit_softcapping", None):
                scores = torch.tanh(scores / cap) * cap
            distance = positions[:, None] - positions
            holder = config if config.model_type == "mistral" else attention
            window = getattr(holder, "sliding_window", None) or len(tokens)
            hidden = (distance < 0) | (distance >= window)
            scores = scores.masked_fill(hidden, -torch.inf)
            if hasattr(attention, "sinks"):
                scores = torch.cat([scores, attention.sinks[head].expand(len(tokens), 1)], -1)
            pattern = scores.softmax(-1)[:, : len(tokens)]
            outputs[name] = pattern @ v @ weight.chunk(n_heads)[head]
        sublayers.append((heads, 0 if bias is None else bias, parts.post_norm))
        skip = getattr(config, "use_parallel_residual", False)
        outputs[f"m{index}"] = parts.mlp(read(f"m{index}", skip))
        sublayers.append(([f"m{index}"], 0, _same))

    norm = next(getattr(body, n) for n in ("ln_f", "norm", "final_layer_norm") if hasattr(body, n))
    logits = module.lm_head(norm(read("logits")[-1])) / getattr(config, "logits_scaling", 1)
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = torch.tanh(logits / cap) * cap
    return outputs, logits


@cache
@torch.no_grad()
def plain_outputs(module, tokens):
    """Every source's output in the plain run, which many tests and many circuits share."""
    return run(module, tokens)[0]


@torch.no_grad()
def patched(module, pair, kept):
    """The logit difference when only the edges named in `kept` carry the clean prompt's run."""
    counterfactual = plain_outputs(module, pair.counterfactual)

    def see(source, receiver, output):
        return output if f"{source}->{receiver}" in kept else counterfactual[source]

    _, logits = run(module, pair.clean, see)
    return float(logits[pair.correct] - logits[pair.incorrect])


def nudged(module, pair, fraction):
    """The logit difference, part of the way from the counterfactual's embedding to the clean one,
    as a function of how much of its source's clean-less-counterfactual output each edge gains."""
    clean, counterfactual = (
        plain_outputs(module, pair.clean),
        plain_outputs(module, pair.counterfactual),
    )
    changes = {source: clean[source] - counterfactual[source] for source in clean}
    embedded = counterfactual["input"] + fraction * (clean["input"] - counterfactual["input"])

    def metric(amounts):
        def see(source, receiver, output):
            edge = f"{source}->{receiver}"
            return output.addcmul(amounts[edge], changes[source]) if edge in amounts else output

        _, logits = run(module, pair.clean, see, embedded)
        return logits[pair.correct] - logits[pair.incorrect]

    return metric
