import hashlib
import json
import re
from itertools import combinations

import pytest

from steelyard import SteelyardError, SteelyardWarning, tasks
from steelyard.tasks.arithmetic import COUNTERFACTUALS, generate
from steelyard.tasks.sources import SPLITS
from steelyard.tasks.tokens import tokenise
from tests.support.rows import write_csv, write_jsonl

NAMES = {"+": "arithmetic_addition", "-": "arithmetic_subtraction"}


def row(label, other, operator="+"):
    counterfactual = None if other is None else {"prompt": "Find 3 and 4: ", "label": other}
    return {
        "prompt": "Find 1 and 2: ",
        "label": str(label),
        "operator": operator,
        "random_counterfactual": counterfactual,
    }


def digits(version, sign):
    """By the prompt alone, and by the method taught in school."""
    x, y = map(int, re.findall(r"\d+", version["prompt"])[-2:])
    assert (x, y) == (version["operand1"], version["operand2"])
    assert int(version["label"]) == (x + y if sign == "+" else x - y) >= 0
    (x1, x0), (y1, y0) = divmod(x, 10), divmod(y, 10)
    ones = x0 + y0 > 9 if sign == "+" else x0 < y0
    tens = x1 + y1 + ones > 9 if sign == "+" else x1 % 10 - ones < y1
    places = {"ones_op1": x0, "ones_op2": y0, "tens_op1": x1, "tens_op2": y1}
    return places, {"ones_carry": ones, "tens_carry": tens}


@pytest.mark.parametrize("sign", NAMES)
def test_each_counterfactual_changes_what_its_name_says(sign):
    seen = set()
    for clean in generate(sign, "validation", 200):
        places, carries = digits(clean, sign)
        for kind in COUNTERFACTUALS:
            if other := clean[f"{kind}_counterfactual"]:
                seen.add(kind)
                new_places, new_carries = digits(other, sign)
                changed = {name for name in places if places[name] != new_places[name]}
                if kind in carries:
                    assert carries[kind] != new_carries[kind]
                    assert {name[:4] for name in changed} == {kind[:4]}
                elif kind in places:
                    assert changed == {kind}
                else:
                    assert other["label"] != int(clean["label"])
    assert seen == set(COUNTERFACTUALS)


@pytest.mark.parametrize(("sign", "digest"), [("+", "f331642c6af7df59"), ("-", "2a4ccc9e9d32bab6")])
def test_starter_splits_are_disjoint_and_never_change(sign, digest):
    splits = [generate(sign, split) for split in SPLITS]

    def used(rows):
        asked = [v for row in rows for v in (row, row["random_counterfactual"])]
        problems = {frozenset((v["operand1"], v["operand2"])) for v in asked}
        return problems | {row["template"] for row in rows}

    for one, other in combinations(map(used, splits), 2):
        assert one.isdisjoint(other)
    assert hashlib.sha256(json.dumps(splits, sort_keys=True).encode()).hexdigest()[:16] == digest


@pytest.mark.parametrize("task", NAMES.values())
def test_gpt2_keeps_every_starter_pair_and_a_digit_tokenizer_a_fifth(gpt2, smollm2, task):
    pairs = tasks.load(task, "starter")
    assert tokenise(gpt2, pairs).dropped == {}
    with pytest.warns(SteelyardWarning, match="Dropped 800 of 1000 .* keeps whole numbers"):
        kept = tokenise(smollm2, pairs).kept
    for pair in kept:
        answer, *rivals = (int(smollm2.tokenizer.decode(i)) for i in (pair.correct, *pair.rivals))
        assert set(rivals) == {answer + step for step in (-2, -1, 1, 2)} & set(range(10))


def test_mibs_filters_and_its_tokens(gpt2, tmp_path):
    rows = [
        row(35, 47, "-"),
        row(35, None),
        row(35, None) | {"random_counterfactual": {"prompt": None, "label": None}},
        row(987654321, 47),
        row(35, 987654321),
        row(35, 47),
        row(8, 8),
        row(35, None),
    ]
    for path in (write_jsonl(tmp_path / "r.jsonl", rows), write_csv(tmp_path / "r.csv", rows)):
        with pytest.warns(SteelyardWarning) as caught:
            tokens = tokenise(gpt2, tasks.load("arithmetic_addition", path))
        assert "In 1 of the pairs both answers" in str(caught[-1].message)
        assert tokens.dropped == {
            "other_operator": [0],
            "no_counterfactual": [1, 2, 7],
            "multi_token_answer": [3, 4],
        }
        pair, ids = tokens.kept[0], gpt2.tokenizer.convert_tokens_to_ids
        # In context the prompt's last space would join the number, and give another token.
        assert gpt2.tokenizer.decode(pair.clean[1:]) == "Find 1 and 2: "
        assert (pair.correct, pair.incorrect) == (ids("35"), ids("47"))
        assert set(pair.rivals) == set(ids(["25", "33", "34", "36", "37", "45"]))


def test_a_tokenizer_that_leaves_no_pair(smollm2, tmp_path):
    pairs = tasks.load("addition", write_jsonl(tmp_path / "rows.jsonl", [row(35, 47)]))
    with pytest.raises(SteelyardError, match=r"No pair is usable.*more than one token.*Llama 3"):
        tokenise(smollm2, pairs)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (row(3, 4, "-"), "No row .* in 1, the operator is not the task's"),
        (row("three", 4), "line 1: 'label' should be a whole number, not 'three'"),
        (row(3, 4.5), r"'random_counterfactual\.label' should be a whole number"),
    ],
)
def test_bad_rows(tmp_path, bad, message):
    with pytest.raises(SteelyardError, match=message):
        tasks.load("arithmetic_addition", write_jsonl(tmp_path / "rows.jsonl", [bad]))
