"""The progress of replies that are written side by side."""

from contextlib import nullcontext
from itertools import accumulate

import pytest

from steelyard.models.generation import LocalModel, Request, generate, running
from tests.support import talkers


@pytest.mark.parametrize("temperature", [0, 1], ids=["greedy", "sampled"])
def test_progress_is_made_before_any_reply_ends(monkeypatch, temperature):
    amounts, at_each_end = [], []
    monkeypatch.setattr(running, "track", lambda *_, **__: nullcontext(amounts.append))
    model = LocalModel(talkers.module("llama"), tokenizer=talkers.tokenizer())
    requests = [Request(text, None, 8, temperature, seed=n) for text in "ab" for n in (1, 3)]
    replies = generate(requests, model, watch=lambda *_: at_each_end.append(sum(amounts)))
    distinct = len({request.key for request in requests})
    assert [reply.new_tokens for reply in replies] == [8] * 4
    assert at_each_end[0] > 0.75 * distinct  # where a count of replies would say 1
    assert any(0.4 < done / distinct < 0.7 for done in accumulate(amounts))
    assert min(amounts) > 0
    assert sum(amounts) == pytest.approx(distinct)
