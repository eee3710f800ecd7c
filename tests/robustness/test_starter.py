import hashlib
import json
import re
from collections import Counter
from fractions import Fraction
from itertools import permutations

import pytest

from steelyard.core.errors import SteelyardError
from steelyard.robustness import starter
from steelyard.robustness.answers.choice import read_choice
from steelyard.robustness.answers.maths import read_math, same_math
from steelyard.robustness.wordings import starter_templates

CHOICE = {"mmlu_pro": range(3, 11), "agieval": range(4, 6)}
DATASETS = [*CHOICE, "math"]


def _matching(dataset, pattern):
    found = [
        (match, row.get("answer") or row["options"][row["answer_index"]])
        for row in starter.questions(dataset)
        if (match := re.search(pattern, row.get("question") or row["problem"]))
    ]
    assert len(found) >= 10
    return found


def test_the_questions_never_change():
    rows = json.dumps([starter.questions(dataset) for dataset in DATASETS])
    assert hashlib.sha256(rows.encode()).hexdigest()[:16] == "9e9b135db06d53ec"


@pytest.mark.parametrize("dataset", CHOICE)
def test_choice_questions(dataset):
    rows = starter.questions(dataset)
    assert len({row["question"] for row in rows}) == len(rows) >= 200
    assert {len(row["options"]) for row in rows} == set(CHOICE[dataset])
    assert all(len(set(row["options"])) == len(row["options"]) for row in rows)
    slots = Counter(row["answer_index"] for row in rows)
    assert set(slots) == set(range(max(CHOICE[dataset])))
    assert max(slots.values()) < 0.33 * len(rows)


def test_a_race_has_one_order_and_the_answer_fits_it():
    places = ["first", "second", "third", "fourth", "fifth"]
    for match, answer in _matching("agieval", r"ran a race\. (.*) Who came (\w+)"):
        ahead = re.findall(r"(\w+) finished ahead of (\w+)", match[1])
        ahead += [pair[::-1] for pair in re.findall(r"(\w+) finished behind (\w+)", match[1])]
        orders = permutations({name for pair in ahead for name in pair})
        [order] = [o for o in orders if all(o.index(a) < o.index(b) for a, b in ahead)]
        assert order[places.index(match[2])] == answer


def test_answers_solve_their_problems():
    for match, answer in _matching("math", r"solutions of \$x\^2 - (\d+)x \+ (\d+)"):
        roots = set(map(int, answer.split(",")))
        assert roots == {x for x in range(30) if x * x - int(match[1]) * x + int(match[2]) == 0}
    for match, answer in _matching("math", r"(\d+) red and (\d+) blue"):
        draws = list(permutations("r" * int(match[1]) + "b" * int(match[2]), 2))
        assert same_math(answer, str(Fraction(draws.count(("r", "r")), len(draws))))
    for match, answer in _matching("math", r"(?:Multiply out|Write) \$(.*?)\$"):
        assert same_math(answer, match[1])
    for match, answer in _matching("math", r"\\sin t = (.*?)\$"):
        assert same_math(answer, rf"\cos(2\arcsin({match[1]}))")


@pytest.mark.parametrize("dataset", DATASETS)
def test_templates(dataset):
    tasks = starter_templates(dataset)
    assert ("option_order_robustness" in tasks) == (dataset != "math")
    fields = {"question": "<question>", "options": "\n<options>", "category": "law"}
    prompts = {template["prompt"].format(**fields) for template in tasks["prompt_robustness"]}
    assert len(prompts) == 10
    assert tasks["non_greedy_robustness"] in tasks["prompt_robustness"]
    for prompt in prompts:
        assert "<question>" in prompt
        # A model that only repeats the prompt has given no answer.
        assert (read_math(prompt) if dataset == "math" else read_choice(prompt, 10)) is None


def test_an_unknown_dataset_is_named():
    with pytest.raises(SteelyardError, match="Did you mean 'math'"):
        starter.questions("maths")
