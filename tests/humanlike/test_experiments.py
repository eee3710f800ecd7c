from dataclasses import replace

import pytest

from steelyard.core.errors import SteelyardError
from steelyard.humanlike import starter
from steelyard.humanlike.coding.inputs import Stimulus
from steelyard.humanlike.experiments import EXPERIMENTS, find


def of_kind(kind):
    return [key for key, experiment in EXPERIMENTS.items() if experiment.kind == kind]


def test_the_experiments_are_in_numeric_order():
    assert list(EXPERIMENTS) == [f"E{number}" for number in range(1, 11)]


@pytest.mark.parametrize("name", ["E10", "e10", "10", "Discourse-2", "discourse_2"])
def test_an_experiment_is_found_by_key_number_or_column(name):
    assert find(name) is EXPERIMENTS["E10"]


def test_a_condition_is_found_however_it_is_spelled():
    assert find("E5").condition("po inducing") == "PO_Inducing"
    assert find("E3").condition("supp") == "Predictive"
    assert find("E3").condition("filler") is None


@pytest.mark.parametrize("key", of_kind("closed"))
def test_exact_and_sampled_measures_code_each_option_alike_in_either_order(key):
    experiment = EXPERIMENTS[key]
    for stimulus in starter.stimuli(key):
        mirrored = experiment.mirrored(stimulus)
        assert experiment.message(mirrored) != experiment.message(stimulus)
        assert experiment.message(experiment.mirrored(mirrored)) == experiment.message(stimulus)
        for shown in (stimulus, mirrored):
            options = experiment.options(shown)
            assert set(options.values()) == set(experiment.codes)
            assert {text: experiment.code(shown, text) for text in options} == options


@pytest.mark.parametrize("key", of_kind("pronoun"))
def test_each_pronoun_is_coded_as_listed_after_the_fragment(key):
    experiment = EXPERIMENTS[key]
    for stimulus in starter.stimuli(key):
        assert experiment.continuation(stimulus) == experiment.fragment(stimulus)
        for pronoun, code in experiment.pronouns(stimulus).items():
            reply = f"{experiment.fragment(stimulus)} {pronoun} plan worked well, and "
            assert experiment.code(stimulus, reply) == code
            assert experiment.decided(stimulus, reply)


@pytest.mark.parametrize("key", EXPERIMENTS)
def test_every_cell_has_prompts_of_its_own(key):
    experiment, stimuli = EXPERIMENTS[key], starter.stimuli(key)
    for prompt in (experiment.message, experiment.continuation):
        texts = {prompt(stimulus) for stimulus in stimuli}
        assert len(texts) == len(stimuli)
        assert all(text == text.strip() and "{" not in text for text in texts)


def test_a_stimulus_is_text_and_never_a_template():
    stimulus = Stimulus("E1", "1", "1", "Round", fields={"word": "{first.__class__}"})
    assert "{first.__class__}" in find("E1").message(stimulus)


def test_a_prompt_names_the_field_that_it_lacks():
    with pytest.raises(SteelyardError, match="E1 stimulus needs 'word'"):
        find("E1").message(Stimulus("E1", "1", "1", "Round"))


def test_a_base_model_reads_a_finished_prime_even_if_the_stimulus_has_no_ending():
    fields = {"Stimuli-1": "The cook gave the pie ...", "Stimuli-2": "The clerk sent ..."}
    stimulus = Stimulus("E5", "1", "1", "PO_Inducing", fields=fields)
    assert find("E5").continuation(stimulus) == "The cook gave the pie to a friend.\nThe clerk sent"


def test_the_non_literal_answer_is_the_one_that_the_key_does_not_give():
    stimulus = starter.stimuli("E7")[0]
    codes = [
        find("E7").effect_code(replace(stimulus, fields={"literal": key}))
        for key in ("No", "yes", "")
    ]
    assert codes == ["1", "0", None]
