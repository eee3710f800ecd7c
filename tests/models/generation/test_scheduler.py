"""The fast path against transformers, and the work that it promises to save."""

import random

import pytest
import torch
from torch.overrides import TorchFunctionMode

from steelyard import SteelyardError
from steelyard.models.generation import LocalModel, Request, Stop, generate, scheduler, step
from steelyard.models.generation.packing import packed_product, uses_fbgemm
from steelyard.models.generation.scheduler import Drafter
from steelyard.models.products import prepacked
from tests.support import families, talkers, tiny

TOKENIZER = talkers.tokenizer()


def local(family, **options):
    return LocalModel(talkers.module(family), tokenizer=TOKENIZER, **options)


def tokens_of(model, request):
    return TOKENIZER.encode(model.render(request), add_special_tokens=False)


def prompts(n, seed=0):
    """They share beginnings of every length, and one is longer than a tile."""
    rng = random.Random(seed)
    made = ["".join(rng.choices("abc ", k=80)), "a"]
    while len(made) < n:
        made.append(rng.choice(made)[: rng.randrange(40)] + "".join(rng.choices("abc ", k=5)))
    return made


@pytest.fixture
def steps(monkeypatch):
    """The cache and the chunks of every pass."""
    seen = []

    def recorded(decoder, cache, chunks, copies):
        seen.append((cache, chunks))
        return step.run_step(decoder, cache, chunks, copies)

    monkeypatch.setattr(scheduler, "run_step", recorded)
    return seen


def n_rows(steps):
    return sum(len(chunk.tokens) for _, chunks in steps for chunk in chunks)


@pytest.mark.parametrize("family", [*tiny.CONFIGS, talkers.HYBRID])
def test_greedy_replies_are_the_models_own(family, steps):
    model, module = local(family), talkers.module(family)
    requests = [Request(p, max_tokens=3 + 3 * i) for i, p in enumerate(prompts(6))]
    for request, response in zip(requests, generate(requests, model), strict=True):
        prompt = tokens_of(model, request)
        reply = talkers.greedy(module, prompt, request.max_tokens)
        assert response.text == TOKENIZER.decode(reply, skip_special_tokens=True)
        assert (response.prompt_tokens, response.new_tokens) == (len(prompt), len(reply))
        assert response.finish == ("stop" if reply[-1] == talkers.EOS else "length")
    assert bool(steps) == (family in tiny.CONFIGS)


def assert_own_replies(module, texts):
    model = LocalModel(module, tokenizer=TOKENIZER)
    requests = [Request(text, max_tokens=9) for text in texts]
    for request, response in zip(requests, generate(requests, model), strict=True):
        reply = talkers.greedy(module, tokens_of(model, request), 9)
        assert response.text == TOKENIZER.decode(reply, skip_special_tokens=True)


def test_heads_of_an_odd_width_are_turned(steps):
    rotary = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    sizes = {"vocab_size": len(TOKENIZER), "hidden_size": 36, "max_position_embeddings": 200}
    assert_own_replies(families.build("gpt_neox", rope_parameters=rotary, **sizes), prompts(3))
    assert steps


def test_a_prompts_bias_for_each_head_is_made_a_tile_at_a_time(monkeypatch):
    rows, bias = [], step._Call._bias
    monkeypatch.setattr(step._Call, "_bias", lambda *a: rows.append(a[0].n_cells) or bias(*a))
    assert_own_replies(
        families.build("bloom", vocab_size=len(TOKENIZER)), ["abc " * 60, "cab" * 70]
    )
    assert max(rows) <= 2 * step._CPU_TILE_ROWS


def mixed_requests():
    settings = [{}, {"temperature": 0.7}, {"temperature": 1.5, "top_k": 4, "top_p": 0.8}]
    stops = [None, None, Stop("vowel", lambda text: "e" in text)]
    return [
        Request(prompt, max_tokens=6 + seed, seed=seed, stop=stops[seed], **sampling)
        for prompt in prompts(5)
        for sampling in settings
        for seed in range(3)
    ]


@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_samples_are_the_same_through_transformers(family, monkeypatch):
    fast = generate(mixed_requests(), local(family))
    monkeypatch.setenv("STEELYARD_MATMUL", "torch")  # attention then runs as on an accelerator
    assert generate(mixed_requests(), local(family)) == fast
    monkeypatch.setattr(LocalModel, "_decoder", None)
    assert generate(mixed_requests(), local(family)) == fast
    assert len({response.text for response in fast}) > 15


@pytest.mark.parametrize(
    ("rows", "slots", "call_cost"), [(7, 64, 400), (512, 1, 400), (30, 3, 0), (50, 5, 10**9)]
)
def test_no_reply_depends_on_the_batch(monkeypatch, rows, slots, call_cost):
    model, requests = local("qwen2"), mixed_requests()
    alone = {request: generate([request], model)[0] for request in requests[::2]}
    monkeypatch.setattr(scheduler, "CPU_ROWS", rows)
    monkeypatch.setattr(scheduler, "_CPU_SLOTS", slots)
    if call_cost != 400:
        monkeypatch.setenv("STEELYARD_MATMUL", "torch")
        monkeypatch.setitem(step._CALL_COST, "cpu", call_cost)
    random.Random(0).shuffle(requests)
    assert dict(zip(requests, generate(requests, model), strict=True)).items() >= alone.items()


@pytest.mark.parametrize("slots", [1, 3, 64])
def test_each_token_of_the_prefix_tree_is_computed_once(steps, monkeypatch, slots):
    monkeypatch.setattr(scheduler, "_CPU_SLOTS", slots)
    monkeypatch.setattr(scheduler, "_SIZE_SPREAD", 100)
    model, requests = local("llama"), [Request(p, max_tokens=1) for p in prompts(20) * 2]
    generate(requests, model)
    whole = [tuple(tokens_of(model, request)) for request in requests]
    assert n_rows(steps) == len({t[: n + 1] for t in whole for n in range(len(t))})


def test_samples_share_their_prompt_and_their_common_beginnings(steps):
    requests = [Request("abc", max_tokens=3, temperature=1, top_k=2, seed=s) for s in range(100)]
    responses = generate(requests, local("llama"))
    assert len({response.text for response in responses}) > 3
    assert n_rows(steps) <= responses[0].prompt_tokens + 2 + 4


def test_a_finished_reply_gives_way_to_a_waiting_one(steps, monkeypatch):
    monkeypatch.setattr(scheduler, "_CPU_SLOTS", 2)
    long = Request("a", max_tokens=12, temperature=1)
    responses = generate([long, *(Request(c, max_tokens=1) for c in "bcdefg")], local("llama"))
    assert len(steps) == responses[0].new_tokens == 12


def test_the_cache_keeps_to_its_budget_however_many_requests(steps):
    requests = [Request(p, max_tokens=90, temperature=1, seed=s) for p in "ab" for s in range(60)]
    requests = [Request(**vars(r) | {"stop": Stop("any", bool)}) for r in requests]
    bounded = generate(requests, local("gpt2", cache_mb=1))
    assert max(cache.nbytes for cache, _ in steps) <= 2**20
    assert generate(requests, local("gpt2")) == bounded
    assert steps[-1][0].nbytes > 2**20


def test_a_cache_too_small_for_one_request_says_what_it_needs():
    module = tiny.build("llama", max_position_embeddings=10_000)
    with pytest.raises(SteelyardError, match="--cache-mb at least 3"):
        generate(
            [Request("a", max_tokens=9000)], LocalModel(module, tokenizer=TOKENIZER, cache_mb=1)
        )


@pytest.mark.parametrize("n_right", [0, 2, 5])
def test_guesses_save_steps_and_change_nothing(steps, monkeypatch, n_right):
    model, request = local("mistral"), Request("abc", max_tokens=19)
    prompt = tokens_of(model, request)
    whole = prompt + talkers.greedy(talkers.module("mistral"), prompt, 19)
    assert len(whole) == len(prompt) + 19
    monkeypatch.setattr(
        Drafter, "guess", lambda self, text: [*whole[len(text) :][:n_right], talkers.EOS, 5]
    )
    (response,) = generate([request], model)
    assert response.text == TOKENIZER.decode(whole[len(prompt) :], skip_special_tokens=True)
    assert len(steps) == 1 + 18 // (n_right + 1)


def test_a_guess_is_what_followed_before():
    drafter = Drafter()
    assert drafter.guess([1, 2, 3, 4, 5]) == []
    assert drafter.guess([1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 4])[:1] == [5]
    assert drafter.guess([8, 9] * 6)[:4] == [8, 9, 8, 9]
    drafter.remember([1, 2, 3, 4, 5, 200_000])
    assert drafter.guess([1, 2, 3, 4, 5])[:1] == [200_000]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_precisions(dtype, steps):
    model = LocalModel(talkers.module("gpt_neox").to(dtype), tokenizer=TOKENIZER)
    requests = [Request(p, max_tokens=2, temperature=t) for p in prompts(5) for t in (0, 1)]
    pairs = zip(generate(requests, model), generate(requests, local("gpt_neox")), strict=True)
    assert sum(a == b for a, b in pairs) >= (10 if dtype == torch.float64 else 8)
    assert steps[0][0].dtype == dtype


@pytest.mark.parametrize("route", ["torch", "onednn"])
def test_a_packed_weight_serves_any_number_of_rows(route, monkeypatch):
    monkeypatch.setenv("STEELYARD_MATMUL", route)
    weight, bias, x = torch.randn(300, 200).T, torch.randn(200), torch.randn(700, 300)
    if (product := prepacked(weight, bias)) is None:
        pytest.skip("this build of torch cannot pack weights")
    for n in (1, 2, 129, 700):
        torch.testing.assert_close(product(x[:n]), x[:n] @ weight.T + bias, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("saved_as", "size", "is_halved"),
    [
        (torch.float16, 1, True),
        (torch.bfloat16, 0.1, True),
        (torch.bfloat16, 1e-4, True),
        (torch.bfloat16, 1e-9, False),
        (torch.bfloat16, 1e5, False),
        (torch.float32, 1, False),
    ],
)
def test_weights_are_kept_in_16_bits_only_if_that_loses_nothing(
    saved_as, size, is_halved, monkeypatch
):
    weight = (size * torch.randn(600, 203)).to(saved_as).float().T
    bias, x = size * torch.randn(203), torch.randn(130, 600)
    if not uses_fbgemm(weight):
        pytest.skip("this build of torch has no FBGEMM")
    for n in (1, 7, 130):
        wanted = x[:n].double() @ weight.double().T + bias
        assert (packed_product(weight, bias)(x[:n]) - wanted).norm() < 1e-6 * wanted.norm()
    monkeypatch.setattr("steelyard.models.generation.packing.prepacked", lambda *_: None)
    assert bool(packed_product(weight, bias)) == is_halved


def test_a_checkpoint_of_16_bits_gives_its_own_replies_in_float32():
    module = talkers.module("qwen2")
    for weight in module.parameters():
        weight.data = weight.data.bfloat16().float()
    assert_own_replies(module, prompts(4))


def test_a_step_waits_for_its_device_only_once(steps, monkeypatch):
    monkeypatch.setenv("STEELYARD_MATMUL", "torch")
    waiting = {"tolist", "item", "cpu", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
    model, waits = local("llama"), []
    generate([Request("a", max_tokens=1)], model)
    steps.clear()

    class Counting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            waits.append(function.__name__ in waiting)
            return function(*args, **kwargs or {})

    with Counting():
        generate(mixed_requests(), model)
    assert sum(waits) == len(steps)
