"""Causal models, the corrected definitions, and the way from rows to pairs. No model is needed."""

import csv
import json
from collections import Counter

import numpy as np
import pytest

from steelyard import SteelyardError, causal
from steelyard.causal.data import Inputs, balanced
from steelyard.causal.tasks import task as checkers
from steelyard.tasks import ravel
from tests.support import planted
from tests.support.server import publish_dataset, python_with_hub

BUILT_IN = ["ioi", "mcqa", "arithmetic_addition", "ravel"]


def flat(row, prefix=""):
    cells = {}
    for key, value in row.items():
        cells |= (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return cells


def word_at(task, position, setting):
    (index,) = task.positions[position](task.causal_model.run(setting), str.split)
    return index, setting["raw_input"].split()[index]


def test_an_interchange_takes_only_the_named_variable():
    model = causal.CausalModel({"s": lambda a, b: a + b, "out": lambda s, a: s * a})
    assert model.interchange({"a": 2, "b": 1}, {"a": 5, "b": 5}, "s")["out"] == 20
    assert model.run({"a": 2, "b": 1, "s": 7})["out"] == 14
    with pytest.raises(SteelyardError, match="needs a value for b"):
        model.run({"a": 1})
    with pytest.raises(SteelyardError, match="cycle"):
        causal.CausalModel({"a": lambda b: b, "b": lambda a: a})


@pytest.mark.parametrize(
    ("output", "label", "loose", "strict"),
    [
        (" Nigeria", " Niger", True, False),
        (" England", " United States", True, False),
        (" England", " United Kingdom", True, True),
        (" Guinea-Bissau.", " Guinea-Bissau", False, True),
        (" Guinea-Bissau", " Guinea", True, False),
        (" the Netherlands", " Netherlands", True, True),
        (" French,", " Dutch, French", True, True),
        (" not France", " France", True, False),
    ],
)
def test_the_strict_checker_mends_the_loose_one(output, label, loose, strict):
    assert checkers.loose_attribute(output, label) == loose
    assert checkers.strict_attribute(output, label) == strict


def test_a_letter_is_not_found_inside_a_word():
    upstream, corrected = (causal.load_task("mcqa", p).checker for p in ("upstream", "corrected"))
    assert upstream(" Because", " B")
    assert not corrected(" Because", " B")
    assert corrected(" B.", " B")


@pytest.mark.parametrize(("protocol", "label"), [("upstream", "058"), ("corrected", "58")])
def test_only_upstream_pads_a_sum_with_zero(protocol, label):
    task = causal.load_task("arithmetic", protocol)
    row = {"prompt": "21 + 27 =", "random_counterfactual": {"prompt": "19 + 19 ="}}
    (pair,) = causal.load_pairs(task, [row]).pairs
    assert (
        task.causal_model.interchange(pair.base, pair.source, "ones_carry")["raw_output"] == label
    )


@pytest.mark.parametrize(("protocol", "word"), [("upstream", (0, "A")), ("corrected", (3, "A."))])
def test_the_symbol_is_on_the_option_line(protocol, word):
    task, row = causal.load_task("arc_easy", protocol), planted.choice_rows(1, seed=0)[0]
    row |= {"prompt": "A plant needs?\nA. sun\nB. tin\nC. oil\nD. wax\nAnswer:", "answerKey": 0}
    row["choices"] = {"label": list("ABCD")}
    assert word_at(task, "correct_symbol", causal.load_pairs(task, [row]).pairs[0].base) == word


@pytest.mark.parametrize(("protocol", "index"), [("upstream", 0), ("corrected", 4)])
def test_the_entity_is_in_the_templates_slot(protocol, index):
    task, template = causal.load_task("ravel", protocol), "Lima is in Peru. %s is in"
    city = {"template": template, "prompt": template % "Lima", "entity": "Lima"}
    city |= {"attribute": "Country", "Country": "Peru"}
    pair = causal.load_pairs(task, [city | {"attribute_counterfactual": city}]).pairs[0]
    assert word_at(task, "entity_last_token", pair.base) == (index, "Lima")


@pytest.mark.parametrize("name", BUILT_IN)
def test_starter_sources_move_the_variable_and_splits_are_apart(name):
    task = causal.load_task(name)
    train, test = (causal.load_pairs(task, "starter", split=s, limit=60) for s in ("train", "test"))
    assert test.totals == dict.fromkeys(task.sets, 60)
    assert not {p.base["raw_input"] for p in train.pairs} & {
        p.base["raw_input"] for p in test.pairs
    }
    run = task.causal_model.run
    for variable in task.variables:
        assert sum(run(p.base)[variable] != run(p.source)[variable] for p in test.pairs) >= 30


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_spreadsheet_gives_the_pairs_of_its_json(name, tmp_path):
    task = causal.load_task(name)
    rows = task.source.starter("test")[:6]
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        lines = [[column.upper() for column in flat(rows[0])], []]
        lines += [
            [json.dumps(cell) if isinstance(cell, list) else cell for cell in flat(row).values()]
            for row in rows
        ]
        csv.writer(file, delimiter=";").writerows([["My rows"], *lines])
    assert causal.load_pairs(task, tmp_path / "rows.csv").hash == causal.load_pairs(task, rows).hash


def test_balancing_keeps_as_many_other_questions_as_those_about_the_variable():
    task = causal.load_task("ravel")
    pairs = causal.load_pairs(task, "starter", limit=60)
    kept = balanced(pairs, task.asked, "Language", task.variables, seed=0)
    asked = Counter(p.base[task.asked] for p in kept.pairs if p.set == "attribute")
    assert asked == {"Language": 20, "Country": 10, "Continent": 10}


def test_arc_trains_on_validation_too_and_leaves_out_other_numbers_of_options(tmp_path):
    for seed, split in enumerate(("train", "validation", "test")):
        rows = planted.choice_rows(3, seed)
        rows[0]["choices"]["label"] = list("ABC")
        (tmp_path / f"{split}.json").write_text(json.dumps(rows))
    inputs = Inputs(causal.Experiment("ARC_easy", "answer", tmp_path), "")
    assert (len(inputs.train.pairs), len(inputs.test.pairs), inputs.test.outside) == (12, 6, 1)
    assert inputs.validation is None


def test_official_rows_come_from_the_hub_filtered_and_shuffled_as_in_mib(server, tmp_path):
    sums, cities = planted.sum_rows(9, seed=0), ravel.generate("validation", 2)
    sums[0] = sums[0] | {"prompt": "1 + 2 =", "num_digit": 1}
    commits = "d56d68b7b1d8f9c7e9a262ec1f89331ed52c7516", "53dc7a4dbe84276567b895d8fb608b3f169b9276"
    publish_dataset(server, "arithmetic_addition", commits[0], {"test.json": sums})
    publish_dataset(server, "ravel", commits[1], {"val.json": cities})
    program = """
from steelyard import causal
from steelyard.tasks.sources import read_rows
pairs = causal.load_pairs(causal.load_task("arithmetic"), limit=4, sets=["random"])
cities = read_rows("ravel", causal.load_task("ravel").source, "official", "validation")
print(*(pair.row for pair in pairs.pairs), len(cities.rows))
"""
    done = python_with_hub(server, tmp_path, "-c", program)
    order = 1 + np.random.default_rng(42).permutation(8)[:4]
    assert done.stdout.split() == [*map(str, order), "2"], done.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": "no numbers"}, "row 1.*last two numbers"),
        ({"random_counterfactual": {"prompt": "100 + 12 ="}}, "random_counterfactual.prompt"),
        ({"random_counterfactual": None}, "no source in any of the columns"),
    ],
)
def test_a_bad_row_is_named(change, message):
    row = {"prompt": "21 + 27 =", "random_counterfactual": {"prompt": "19 + 19 ="}} | change
    with pytest.raises(SteelyardError, match=message):
        causal.load_pairs(causal.load_task("arithmetic"), [row])
