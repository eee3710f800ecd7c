from dataclasses import replace

import pytest
import torch

from steelyard import SteelyardWarning, tasks
from steelyard.circuits import discover, evaluate
from tests.support import tiny


@pytest.mark.filterwarnings("ignore:The model cannot do this task|Not held out")
@torch.no_grad()
def test_accuracy_counts_the_pairs_whose_answer_outranks_every_rival(llama):
    pairs, right = [], []
    for index, pair in enumerate(tiny.task(llama, 30)):
        rivals = (pair.incorrect, *{3 + index, 40 - index} - {pair.correct, pair.incorrect})
        logits = llama.module(torch.tensor([pair.clean])).logits[0, -1]
        right.append(bool(logits[pair.correct] > logits[list(rivals)].max()))
        pairs.append(replace(pair, rivals=rivals))
    circuit = discover(llama, pairs)
    task = evaluate(llama, pairs, circuit).details["task"]
    assert task["accuracy"]["low"] < task["accuracy"]["value"] == sum(right) / 30 < 1
    assert task["chance"] == pytest.approx(sum(1 / (1 + len(p.rivals)) for p in pairs) / 30)


def test_it_is_said_first_when_the_model_cannot_do_the_task(gpt2, capsys):
    pairs = tasks.load("arithmetic_addition", "starter", limit=12)
    with pytest.warns(SteelyardWarning, match="cannot do this task"):
        discover(gpt2, pairs, "random", announce=True)
    assert "It cannot do this task." in capsys.readouterr().err
    discover(gpt2, tasks.load("ioi", "starter", limit=8), "random", announce=True)
    assert "first in 100% of 8 pairs, where guessing gives 50%.\n" in capsys.readouterr().err
