"""Causal models, checkers and positions, under both protocols. No model is needed."""

import pytest

from steelyard import SteelyardError, causal
from steelyard.causal.tasks.task import loose_attribute, strict_attribute
from tests.support import planted

BUILT_IN = ["ioi", "mcqa", "arithmetic_addition", "ravel"]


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
    assert loose_attribute(output, label) == loose
    assert strict_attribute(output, label) == strict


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
