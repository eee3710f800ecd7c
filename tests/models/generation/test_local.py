"""Prompts, endings, sampling and exact probabilities of a local model."""

import json
import math
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from scipy import stats

import steelyard
from steelyard import SteelyardError
from steelyard.models.generation import LocalModel, Request, Stop, describe, estimate, generate
from steelyard.models.generation.prompts import Prompt
from steelyard.models.generation.sampling import Reply, choose, log_distribution
from tests.support import talkers

BOTH_PATHS = pytest.mark.parametrize("family", ["llama", talkers.HYBRID])


def local(family="llama", template=talkers.TEMPLATE, adds_bos=True, **options):
    tokenizer = talkers.tokenizer(template, adds_bos)
    return LocalModel(talkers.module(family), tokenizer=tokenizer, **options)


@pytest.mark.parametrize(
    ("template", "adds_bos", "n_tokens"),
    [
        (talkers.TEMPLATE, True, 1 + len("u:hi;a:")),
        (talkers.TEMPLATE, False, 1 + len("u:hi;a:")),
        (talkers.TEMPLATE.removeprefix("{{ bos_token }}"), True, 1 + len("u:hi;a:")),
        (None, True, 3),
        (None, False, 2),
    ],
)
def test_a_model_that_uses_a_bos_gets_one(template, adds_bos, n_tokens):
    assert local("llama", template, adds_bos).count_tokens(Request("hi")) == n_tokens


def test_a_bare_prompt_is_reported():
    for model in (local(template=None), local(chat_template=False)):
        assert model.render(Request("hi", "rule")) == "rule\n\nhi"
        assert "bare prompt" in describe(model, []).notes[0]
        assert model.identity() != local().identity()
        assert describe(model.describe(), []) == describe(model, [])
        assert model.describe().facts()["chat_template"] is False
    assert describe(local(), []).notes == ()


@pytest.mark.parametrize(
    "template",
    [
        "{{ raise_exception('No.') if messages|length > 1 else messages[0].content }}",
        "{{ messages[-1].content }}",
    ],
)
def test_a_system_message_that_the_template_refuses_or_drops_joins_the_users(template):
    model, request = local(template=template), Request("hi", "rule", 1)
    assert model.render(request) == "rule\n\nhi"
    assert describe(model, generate([request], model)).settings == {"ignored": {"system": 1}}
    assert local().render(request) == "<s>s:rule;u:hi;a:"


def test_a_template_sees_the_same_date_every_day():
    assert local(template="{{ strftime_now('%Y-%m-%d') }}").render(Request("a")) == "2024-07-26"


def test_a_broken_template_is_named():
    with pytest.raises(SteelyardError, match=r"chat template of .* fails"):
        local(template="{% if").render(Request("a"))


@BOTH_PATHS
def test_a_prompt_past_the_context_is_reported_and_a_reply_ends_with_it(family):
    model = local(family, None)
    requests = [Request("a" * (talkers.CONTEXT - n)) for n in (1, 3)]
    too_long, fitting = generate(requests, model)
    assert too_long.kind == "too_long"
    assert "200 tokens" in too_long.message
    assert (fitting.finish, fitting.new_tokens) == ("length", 2)
    assert estimate(requests, model).too_long == 1


@BOTH_PATHS
def test_every_end_token_of_the_checkpoint_counts_and_none_of_its_sampling(family):
    request, module, tokenizer = (
        Request("abc", max_tokens=8),
        talkers.module(family),
        talkers.tokenizer(),
    )
    reply = talkers.greedy(module, tokenizer.encode("u:abc;a:"), 8)
    last = list(dict.fromkeys(reply))[-1]
    wanted = module.generation_config = transformers.GenerationConfig(
        eos_token_id=[talkers.EOS, last], do_sample=True, temperature=9.0, suppress_tokens=reply[:1]
    )
    (response,) = generate([request], LocalModel(module.train(), tokenizer=tokenizer))
    assert response.text == tokenizer.decode(reply[: reply.index(last)], skip_special_tokens=True)
    assert (response.finish, response.new_tokens) == ("stop", reply.index(last) + 1)
    assert module.generation_config is wanted
    assert module.training


@BOTH_PATHS
def test_a_stop_rule_gives_the_beginning_of_the_same_sample(family):
    stop = Stop("three", lambda text: len(text) >= 3)
    whole, cut = (
        generate([Request("a", None, 9, 1.0, seed=s, stop=rule) for s in range(8)], local(family))
        for rule in (None, stop)
    )
    assert [r.text for r in cut] == [r.text[:3] for r in whole]
    assert [r.finish == "decided" for r in cut] == [len(r.text) >= 3 for r in whole]


def test_logits_that_are_not_finite_are_never_a_reply():
    module = talkers.module(talkers.HYBRID)
    module.lm_head.weight.data[7] = math.nan
    with pytest.raises(SteelyardError, match="not finite"):
        generate([Request("a")], LocalModel(module, tokenizer=talkers.tokenizer()))


def drawn(logits, requests):
    prompt = Prompt("a", (1,), (), opens_thinking=False)
    return choose(logits[None], [[Reply(0, request, prompt, 1) for request in requests]])[0]


def test_the_distribution_is_that_of_transformers_and_draws_follow_it():
    logits = 2 * torch.randn(1, 45, generator=torch.Generator().manual_seed(0))
    request = Request("a", temperature=1.3, top_k=20, top_p=0.9)
    warpers = [
        transformers.TemperatureLogitsWarper(1.3),
        transformers.TopKLogitsWarper(20),
        transformers.TopPLogitsWarper(0.9),
    ]
    wanted = transformers.LogitsProcessorList(warpers)(None, logits)[0].double().softmax(0)
    torch.testing.assert_close(log_distribution(logits[0], request).exp(), wanted.float())
    requests = [Request(**vars(request) | {"seed": seed}) for seed in range(5000)]
    counts = np.bincount(drawn(logits[0], requests), minlength=45)
    possible = wanted.numpy() > 0
    assert not counts[~possible].any()
    assert stats.chisquare(counts[possible], 5000 * wanted.numpy()[possible]).pvalue > 0.001


def test_rounding_in_the_logits_does_not_change_a_draw():
    logits, noise = torch.randn(2, 50_000, generator=torch.Generator().manual_seed(0))
    requests = [Request("a", temperature=1, seed=seed) for seed in range(500)]
    assert drawn(logits, requests) == drawn(logits + 1e-4 * noise, requests)


def test_one_seed_does_not_tie_the_samples_of_different_prompts():
    requests = [Request(str(i), temperature=1, seed=0) for i in range(200)]
    assert 70 < sum(drawn(torch.zeros(2), requests)) < 130


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mistral", talkers.HYBRID])
def test_continuations_have_the_models_own_probabilities(family):
    model, module = local(family), talkers.module(family)
    texts = ["exam", "examination", "ex", " no", "", [7, 8]]
    requests = [Request(p, temperature=0.7) for p in ("zz", "a" * 195, "abc")]
    first, too_long, last = model.continuations([(request, texts) for request in requests])
    assert too_long.kind == "too_long"
    assert first.tokens[0] == tuple(model.tokenizer.convert_tokens_to_ids(list("exam")))
    ends_word = [not model.tokenizer.decode([token])[0].isalnum() for token in range(50)]
    for text, scored in (("zz", first), ("abc", last)):
        prompt = model.tokenizer.encode(f"u:{text};a:")
        for i, tokens in enumerate(scored.tokens):
            *steps, after = (
                (talkers.next_logits(module, [*prompt, *tokens[:n]]) / 0.7).log_softmax(0)
                for n in range(len(tokens) + 1)
            )
            wanted = sum(float(step[token]) for step, token in zip(steps, tokens, strict=True))
            assert scored.log_probability[i] == pytest.approx(wanted, abs=1e-3)
            assert scored.following[i] == pytest.approx(after.numpy(), abs=1e-3)
            as_word = wanted + float(after[ends_word].logsumexp(0))
            assert scored.as_word[i] == pytest.approx(as_word, abs=1e-3)


def test_samples_come_at_their_exact_probabilities():
    model = local()
    requests = [Request("a", None, 2, 0.5, seed=seed) for seed in range(2000)]
    counts = Counter(r.text for r in generate(requests, model) if len(r.text) == 2)
    text, count = counts.most_common(1)[0]
    (scored,) = model.continuations([(requests[0], [text])])
    assert stats.binomtest(count, 2000, math.exp(scored.log_probability[0])).pvalue > 0.001


@pytest.mark.parametrize(
    ("temperature", "texts", "message"),
    [(0, ["a"], "above 0"), (1, "ab", "a list"), (1, [], "a list"), (1, [[99]], "does not know")],
)
def test_continuations_that_make_no_sense(temperature, texts, message):
    with pytest.raises(SteelyardError, match=message):
        list(local().continuations([(Request("a", temperature=temperature), texts)]))


@BOTH_PATHS
def test_a_folder_is_loaded_only_for_replies_that_are_not_stored(family, tmp_path, capsys):
    folder, requests = talkers.save(family, tmp_path / "model"), [Request("abc", max_tokens=4)]
    assert estimate(requests, folder).prompt_tokens == len("<u:abc;a:")
    assert "Loading" not in capsys.readouterr().err
    assert generate(requests, folder, tmp_path) == generate(requests, local(family))
    assert "Loading" in capsys.readouterr().err
    generate(requests, folder.rename(tmp_path / "moved"), tmp_path)
    assert "Loading" not in capsys.readouterr().err


def test_other_weights_under_the_same_name_are_another_model(tmp_path):
    model = steelyard.load_model(talkers.save("llama", tmp_path))
    before = [LocalModel(source).identity() for source in (tmp_path, model)]
    assert before == [LocalModel(source).identity() for source in (tmp_path, model)]
    assert LocalModel(tmp_path, dtype="bfloat16").identity() not in before
    model.module.model.norm.weight.data[0] += 1
    assert LocalModel(model).identity() not in before
    model.module.save_pretrained(tmp_path)
    assert LocalModel(tmp_path).identity() not in before


def test_a_model_that_our_pass_does_not_match_goes_through_transformers(capsys):
    module, tokenizer = talkers.module("llama"), talkers.tokenizer()
    module.model.layers[0].mlp.register_forward_hook(lambda part, inputs, output: -output)
    (response,) = generate([Request("a", max_tokens=5)], LocalModel(module, tokenizer=tokenizer))
    reply = talkers.greedy(module, tokenizer.encode("u:a;a:"), 5)
    assert response.text == tokenizer.decode(reply, skip_special_tokens=True)
    assert "through transformers" in capsys.readouterr().err


def test_models_that_cannot_generate(tmp_path, tiny_folder):
    with pytest.raises(SteelyardError, match="no tokenizer"):
        LocalModel(tiny_folder("llama"))
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "custom.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(SteelyardError, match=r"'homemade'.*never run"):
        LocalModel(tmp_path)
    with pytest.raises(SteelyardError, match="Cannot generate with 3"):
        generate([], 3)


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (talkers.TEMPLATE, "<s>s:x;u:one?;a:1;u:two:;a:2;u:q;a:"),
        (
            talkers.TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            "<s>u:x\n\none?;a:1;u:two:;a:2;u:q;a:",
        ),
        (None, "x\n\none?\n1\n\ntwo: 2\n\nq"),
    ],
)
def test_shots_come_between_the_system_text_and_the_prompt(template, text):
    model = LocalModel(talkers.module("llama"), tokenizer=talkers.tokenizer(template))
    assert model.render(Request("q", "x", turns=(("one?", "1"), ("two:", "2")))) == text


def test_a_template_that_would_drop_the_shots_is_refused():
    module, tokenizer = talkers.reciter(["a"])
    with pytest.raises(SteelyardError, match="leaves out earlier turns"):
        LocalModel(module, tokenizer=tokenizer).render(Request("q", turns=(("u", "a"),)))
