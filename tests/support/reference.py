"""MIB's definitions written out the slow way: one prompt, one head and one edge at a time.

It calls transformers' own modules and shares no code with the package.
"""

import torch
from transformers.models.llama.modeling_llama import rotate_half


def run(module, tokens, see=lambda source, receiver, output: output, embedded=None):
    """Every source's output, and the last logits. `see` gives what a receiver gets of a source."""
    config = module.config
    is_gpt2, is_gemma = config.model_type == "gpt2", config.model_type == "gemma2"
    body, n_heads = module.base_model, config.num_attention_heads
    positions = torch.arange(len(tokens))
    own = module.get_input_embeddings()(torch.tensor(tokens))
    outputs = {"input": own if embedded is None else embedded}
    sublayers = [(["input"], body.wpe(positions) if is_gpt2 else 0, lambda x: x)]

    def read(receiver):
        return sum(
            post_norm(constant + sum(see(name, receiver, outputs[name]) for name in names))
            for names, constant, post_norm in sublayers
        )

    for index, layer in enumerate(body.h if is_gpt2 else body.layers):
        attention = layer.attn if is_gpt2 else layer.self_attn
        out = attention.c_proj if is_gpt2 else attention.o_proj
        d_head, heads = attention.head_dim, [f"a{index}.h{head}" for head in range(n_heads)]
        for head, name in enumerate(heads):
            q, k, v = (_project(layer, read(f"{name}<{c}>"), c, head, n_heads) for c in "qkv")
            if not is_gpt2:
                cos, sin = (angle[0] for angle in body.rotary_emb(q, positions[None]))
                q, k = (x * cos + rotate_half(x) * sin for x in (q, k))
            scores = q @ k.T * attention.scaling
            if is_gemma:
                cap = config.attn_logit_softcapping
                scores = torch.tanh(scores / cap) * cap
            distance = positions[:, None] - positions
            window = getattr(attention, "sliding_window", None) or len(tokens)
            pattern = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(
                -1
            )
            weight = out.weight if is_gpt2 else out.weight.T
            outputs[name] = pattern @ v @ weight[head * d_head : (head + 1) * d_head]
        bias = 0 if out.bias is None else out.bias
        sublayers.append((heads, bias, layer.post_attention_layernorm if is_gemma else lambda x: x))

        x = read(f"m{index}")
        if is_gemma:
            output = layer.post_feedforward_layernorm(layer.mlp(layer.pre_feedforward_layernorm(x)))
        else:
            output = layer.mlp((layer.ln_2 if is_gpt2 else layer.post_attention_layernorm)(x))
        outputs[f"m{index}"] = output
        sublayers.append(([f"m{index}"], 0, lambda x: x))

    logits = module.lm_head((body.ln_f if is_gpt2 else body.norm)(read("logits")[-1]))
    if is_gemma:
        logits = (
            torch.tanh(logits / config.final_logit_softcapping) * config.final_logit_softcapping
        )
    return outputs, logits


def _project(layer, x, letter, head, n_heads):
    if hasattr(layer, "attn"):
        whole = layer.attn.c_attn(layer.ln_1(x)).chunk(3, -1)["qkv".index(letter)]
        return whole.chunk(n_heads, -1)[head]
    whole = getattr(layer.self_attn, f"{letter}_proj")(layer.input_layernorm(x))
    slices = whole.split(layer.self_attn.head_dim, -1)
    return slices[head * len(slices) // n_heads]


@torch.no_grad()
def patched(module, pair, kept):
    """The logit difference when only the edges named in `kept` carry the clean prompt's run."""
    counterfactual, _ = run(module, pair.counterfactual)

    def see(source, receiver, output):
        return output if f"{source}->{receiver}" in kept else counterfactual[source]

    _, logits = run(module, pair.clean, see)
    return float(logits[pair.correct] - logits[pair.incorrect])


def nudged(module, pair, fraction):
    """The logit difference, part of the way from the counterfactual's embedding to the clean one,
    as a function of how much of its source's clean-less-counterfactual output each edge gains."""
    with torch.no_grad():
        clean, counterfactual = run(module, pair.clean)[0], run(module, pair.counterfactual)[0]
    embedded = counterfactual["input"] + fraction * (clean["input"] - counterfactual["input"])

    def metric(amounts):
        def see(source, receiver, output):
            change = clean[source] - counterfactual[source]
            return output + amounts.get(f"{source}->{receiver}", 0) * change

        _, logits = run(module, pair.clean, see, embedded)
        return logits[pair.correct] - logits[pair.incorrect]

    return metric
