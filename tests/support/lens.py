"""Models in InterpBench's layout: their weights, their files, and a plain forward pass."""

import pickle

import torch
from torch.nn import functional

from steelyard.models import names

CONFIG = {
    "n_layers": 2,
    "n_heads": 3,
    "d_model": 12,
    "d_head": 5,
    "d_mlp": 20,
    "n_ctx": 32,
    "d_vocab": 40,
    "act_fn": "gelu_new",
    "normalization_type": "LN",
    "eps": 0.01,
    "dtype": torch.float32,
    "device": torch.device("cuda"),
}

_ACTIVATIONS = {
    "gelu": functional.gelu,
    "relu": functional.relu,
    "silu": functional.silu,
    "solu": lambda x: x * x.exp() / x.exp().sum(-1, keepdim=True),
    **dict.fromkeys(("gelu_new", "gelu_fast"), lambda x: functional.gelu(x, approximate="tanh")),
}


def random_weights(config, seed=0):
    n, d_head, d, d_mlp = (config[key] for key in ("n_heads", "d_head", "d_model", "d_mlp"))
    norm = {"LN": "wb", "RMS": "w"}.get(config["normalization_type"], "")
    block = {"attn.W_O": (n, d_head, d), "attn.b_O": (d,), **{f"ln1.{x}": (d,) for x in norm}}
    for letter in "QKV":
        block |= {f"attn.W_{letter}": (n, d, d_head), f"attn.b_{letter}": (n, d_head)}
    if not config.get("attn_only"):
        block |= {"mlp.W_in": (d, d_mlp), "mlp.b_in": (d_mlp,), "mlp.W_out": (d_mlp, d)}
        block |= {"mlp.b_out": (d,), **{f"ln2.{x}": (d,) for x in norm}}
    shapes = {
        "embed.W_E": (config["d_vocab"], d),
        "pos_embed.W_pos": (config["n_ctx"], d),
        **{f"blocks.{i}.{name}": s for i in range(config["n_layers"]) for name, s in block.items()},
        **{f"ln_final.{x}": (d,) for x in (norm[:1] if config.get("final_rms") else norm)},
        "unembed.W_U": (d, config["d_vocab"]),
        "unembed.b_U": (config["d_vocab"],),
    }
    generator = torch.Generator().manual_seed(seed)
    return {
        name: 0.3 * torch.randn(shape, generator=generator) + name.endswith(".w")
        for name, shape in shapes.items()
    }


def save(folder, config, weights):
    path = folder / names.WEIGHTS.filename
    path.parent.mkdir(parents=True, exist_ok=True)
    (folder / names.CONFIG.filename).write_bytes(pickle.dumps(config))
    buffers = {
        "blocks.0.attn.mask": torch.ones(config["n_ctx"], config["n_ctx"]).tril().bool(),
        "blocks.0.attn.IGNORE": torch.tensor(-torch.inf),
    }
    torch.save(weights | buffers, path)
    return folder


def logits(config, weights, embedded):
    """[tokens, vocabulary], from one prompt's token embeddings [tokens, d_model]."""

    def norm(name, x, rms=False):
        kind = config["normalization_type"]
        if kind is None:
            return x
        x = x if rms or kind.startswith("RMS") else x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + config["eps"]).sqrt()
        return x * weights.get(f"{name}.w", 1) + weights.get(f"{name}.b", 0)

    def affine(x, name, *head):
        return x @ weights[name.format("W")][head] + weights[name.format("b")][head]

    x = embedded + weights["pos_embed.W_pos"][: len(embedded)]
    distance = torch.arange(len(x))[:, None] - torch.arange(len(x))
    for layer in range(config["n_layers"]):
        block = f"blocks.{layer}."
        divisor = config.get("attn_scale", config["d_head"] ** 0.5)
        divisor = divisor if config.get("use_attn_scale", True) else 1
        divisor *= layer + 1 if config.get("scale_attn_by_inverse_layer_idx") else 1
        hidden = distance < 0
        if config.get("use_local_attn") and config["attn_types"][layer] == "local":
            hidden |= distance >= config["window_size"]
        before, x = x, x + weights[block + "attn.b_O"]
        for head in range(config["n_heads"]):
            normed = norm(block + "ln1", before)
            q, k, v = (affine(normed, block + "attn.{}_" + letter, head) for letter in "QKV")
            pattern = (q @ k.T / divisor).masked_fill(hidden, -torch.inf).softmax(-1)
            x = x + pattern @ v @ weights[block + "attn.W_O"][head]
        if not config.get("attn_only"):
            normed = norm(block + "ln2", before if config.get("parallel_attn_mlp") else x)
            activations = _ACTIVATIONS[config["act_fn"]](affine(normed, block + "mlp.{}_in"))
            x = x + affine(activations, block + "mlp.{}_out")
    return affine(norm("ln_final", x, config.get("final_rms")), "unembed.{}_U")
