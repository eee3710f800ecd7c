"""Batches through transformers, held to its `generate` on one prompt at a time."""

import random

import pytest
import torch
import transformers

from steelyard import SteelyardError, load_model
from steelyard.models.generation import LocalModel, Request, fallback, generate, scheduler
from steelyard.models.generation.stepper import Stepper
from tests.support import families, talkers, tiny

TOKENIZER = talkers.tokenizer(None, adds_bos=False)


def requests_of(*sizes):
    """Greedy requests with these lengths of prompt and reply."""
    rng = random.Random(0)
    return [Request("".join(rng.choices("abcdef ", k=n)), max_tokens=m) for n, m in sizes]


def texts(module, requests):
    return [reply.text for reply in generate(requests, LocalModel(module, tokenizer=TOKENIZER))]


def one_at_a_time(module, requests):
    plain = transformers.GenerationConfig(eos_token_id=talkers.EOS, pad_token_id=0)
    replies = []
    for request in requests:
        ids = torch.tensor([TOKENIZER.encode(request.prompt)])
        mask, limit = torch.ones_like(ids), request.max_tokens
        whole = module.generate(ids, plain, attention_mask=mask, max_new_tokens=limit)
        replies.append(TOKENIZER.decode(whole[0, ids.shape[1] :], skip_special_tokens=True))
    return replies


@pytest.fixture
def passes(monkeypatch):
    """The number of rows in each pass after the trial."""
    seen, forward, trial = [], Stepper._forward, Stepper.find_abilities

    def recorded(self, ids, *rest, **more):
        seen.append(len(ids))
        return forward(self, ids, *rest, **more)

    monkeypatch.setattr(Stepper, "_forward", recorded)
    monkeypatch.setattr(Stepper, "find_abilities", lambda *a: (trial(*a), seen.clear())[0])
    return seen


ARCHITECTURES = "mamba mamba2 rwkv recurrent_gemma jamba qwen3_next deepseek_v3 minimax marian"


@pytest.mark.parametrize("family", ARCHITECTURES.split())
def test_prompts_of_any_lengths_share_a_batch_and_get_their_own_text(family, passes):
    module = families.build(family)
    requests = requests_of((1, 3), (2, 7), (3, 2), (5, 4), (7, 6))
    assert texts(module, requests) == one_at_a_time(module, requests)
    assert max(passes) == 4  # a prompt of one token runs apart
    assert len(passes) <= 3 + 11


def test_prompts_are_read_in_groups_and_then_answered_together(passes, monkeypatch):
    monkeypatch.setattr(fallback, "_GROUP_TOKENS", (14, 14))
    module, requests = families.build("jamba"), requests_of((3, 3), (7, 3), (7, 3))
    assert texts(module, requests) == one_at_a_time(module, requests)
    assert passes == [2, 1, 3, 3]


def test_padding_is_not_used_where_it_changes_a_little(passes):
    module, requests = families.build("mamba", use_bias=True), requests_of((2, 1), (9, 1))
    bias = module.backbone.layers[0].mixer.in_proj.bias  # it reaches the convolution from padding
    for layer in module.backbone.layers:
        layer.mixer.in_proj.bias.data.zero_()
    texts(module, requests)
    assert passes == [2]
    bias.data += 0.003
    texts(module, requests)
    assert passes == [1, 1]


def test_half_precision_does_not_hide_that_padding_changes_recurrent_gemma():
    abilities = Stepper(families.build("recurrent_gemma").bfloat16()).find_abilities(64)
    assert (abilities.batches, abilities.pads) == (True, False)


def test_short_prompts_count_as_whole_chunks_of_mamba_2(passes):
    texts(families.build("mamba2", chunk_size=384), requests_of((3, 1), (4, 1), (5, 1)))
    assert passes == [2, 1]


def test_finished_rows_leave_and_samples_share_their_prompt(passes):
    module = families.build("mamba")
    samples = [Request("abc", None, n, 0.1, seed=n) for n in (1, 2, 4)]
    replies = generate(samples, LocalModel(module, tokenizer=TOKENIZER))
    assert ([reply.new_tokens for reply in replies], passes) == ([1, 2, 4], [1, 2, 1, 1])


def test_continuations_are_scored_in_one_batch(passes):
    model = LocalModel(families.build("mamba"), tokenizer=TOKENIZER)
    queries = [(Request(p, temperature=1), ["ab", "a", "cd"]) for p in ("abc", "de", "fghi")]
    list(model.continuations(queries))
    assert passes == [3, 6, 6]


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_longrope_is_fast_up_to_its_original_length_and_right_beyond(family, passes, capsys):
    rotary = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 16}
    rotary |= {"factor": 4.0, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    sizes = {"head_dim": 8} if family == "llama" else {"original_max_position_embeddings": 16}
    module = families.build(family, rope_parameters=rotary, **sizes)
    short = requests_of((3, 6), (10, 6))
    assert texts(module, short) == one_at_a_time(module, short)
    assert not passes
    mixed = requests_of((3, 6), (9, 12), (14, 9), (16, 5), (17, 5), (20, 8))
    assert texts(module, mixed) == one_at_a_time(module, mixed)
    assert max(passes) == 3
    assert capsys.readouterr().err.count("through transformers") == 1


def test_a_dynamic_rotary_embedding_is_fast(passes):
    rotary = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    module, requests = tiny.build("llama", rope_parameters=rotary), requests_of((3, 6), (24, 8))
    assert texts(module, requests) == one_at_a_time(module, requests)
    assert not passes


def test_no_row_is_pushed_past_the_last_learned_position():
    module = talkers.off_the_fast_path(tiny.build("gpt2"))
    requests = requests_of((29, 3), (20, 12), (25, 7))
    assert texts(module, requests) == one_at_a_time(module, requests)


def test_the_callers_model_is_left_alone_and_one_note_says_why(capsys):
    module = families.build("rwkv", rescale_every=1)
    before = {name: weight.clone() for name, weight in module.state_dict().items()}
    model = LocalModel(load_model(module, tokenizer=TOKENIZER))
    for request in requests_of((3, 2), (4, 2)):
        generate([request], model)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert not any("forward" in vars(part) for part in module.modules())
    assert capsys.readouterr().err.count("through transformers") == 1


def test_a_model_that_transformers_cannot_run_is_named_as_such():
    module = families.build("mamba")
    module.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(SteelyardError, match=r"cannot generate.*division by zero"):
        texts(module, requests_of((2, 2)))


def test_more_requests_than_slots(monkeypatch, passes):
    monkeypatch.setattr(scheduler, "_CPU_SLOTS", 2)
    module, requests = families.build(talkers.HYBRID), requests_of(*[(n, 3) for n in range(2, 7)])
    assert texts(module, requests) == one_at_a_time(module, requests)
    assert max(passes) == 2
