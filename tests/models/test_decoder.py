import pytest
import torch
from torch.nn import functional

import steelyard
from steelyard.models import Packing
from steelyard.models.layers import gelu_tanh
from tests.support import tiny


def our_logits(model, prompts):
    decoder = model.decoder
    packing = Packing.of(prompts, decoder.device)
    logits = decoder.logits(decoder.forward(decoder.context(packing)))
    return [logits[rows[: len(prompt)]] for rows, prompt in zip(packing.grid, prompts, strict=True)]


@torch.no_grad()
def their_logits(model, prompts):
    model.module.set_attn_implementation("eager")
    return [model.module(torch.tensor([p], device=model.decoder.device)).logits[0] for p in prompts]


PROMPTS = [pair.clean for pair in tiny.pairs()] + [tuple(range(3, 35))]


def test_packed_prompts_get_the_logits_of_transformers(model):
    torch.testing.assert_close(
        our_logits(model, PROMPTS), their_logits(model, PROMPTS), atol=2e-5, rtol=1e-5
    )


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_other_rotary_scalings(rope):
    model = steelyard.load_model(tiny.build("llama", rope_parameters=rope | {"rope_theta": 50.0}))
    torch.testing.assert_close(
        our_logits(model, PROMPTS), their_logits(model, PROMPTS), atol=2e-5, rtol=1e-5
    )


def test_a_trained_llama(smollm2):
    prompts = list(map(smollm2.encode_prompt, ["The capital of France is", "The capital of"]))
    ours = our_logits(smollm2, prompts)
    torch.testing.assert_close(ours, their_logits(smollm2, prompts), atol=1e-3, rtol=0)


def test_common_prefixes_share_rows_and_last_tokens_come_first():
    prompts = [[1, 2, 3, 4], [1, 2, 5], [1, 2], [6, 2, 3]]
    packing = Packing.of(prompts, torch.device("cpu"))
    assert packing.n_rows == 9
    assert packing.tokens[:4].tolist() == [4, 5, 2, 3]
    for prompt, rows in zip(prompts, packing.grid, strict=True):
        assert packing.tokens[rows[: len(prompt)]].tolist() == prompt


def test_a_tap_replaces_an_activation(llama):
    decoder = llama.decoder
    context = decoder.context(Packing.of([[1, 5, 9]], decoder.device))
    silenced = decoder.forward(
        context, tap=lambda layer, site, x: x * 0 if site in ("attention_out", "mlp_out") else x
    )
    torch.testing.assert_close(silenced, decoder.embed(context.packing.tokens))


def value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, *torch.autograd.grad(y, x, torch.arange(y.numel()).view_as(y).cos())


def test_gelu_equals_torchs_in_value_and_gradient():
    x = torch.cat([torch.linspace(-8, 8, 401), torch.tensor([-1e4, -60, 60, 1e4])])
    theirs = value_and_gradient(lambda x: functional.gelu(x, approximate="tanh"), x)
    torch.testing.assert_close(value_and_gradient(gelu_tanh, x), theirs)
    torch.testing.assert_close(gelu_tanh(x), theirs[0])
