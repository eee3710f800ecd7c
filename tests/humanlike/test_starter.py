import re
from collections import Counter, defaultdict

import pytest

from steelyard.humanlike import code_trial, starter
from steelyard.humanlike.coding.inputs import Fields
from steelyard.humanlike.experiments import EXPERIMENTS


def items(key):
    """Each item's fields in its two conditions, at every level of the second factor."""
    cells = defaultdict(dict)
    for stimulus in starter.stimuli(key):
        cells[stimulus.item, stimulus.factor][stimulus.condition] = Fields(key, stimulus)
    return [[pair[name] for name in EXPERIMENTS[key].conditions] for pair in cells.values()]


def words(text):
    return re.findall(r"[a-z]+", text.lower())


@pytest.mark.parametrize("key", EXPERIMENTS)
def test_every_item_occurs_once_in_every_condition_and_order(key):
    stimuli = starter.stimuli(key)
    design = Counter((one.item, one.condition, one.factor) for one in stimuli)
    item_names, conditions, factors = map(set, zip(*design, strict=True))
    assert len(item_names) >= 16
    assert conditions == set(EXPERIMENTS[key].conditions)
    assert len(design) == len(stimuli) == len(item_names) * 2 * len(factors)
    assert len({one.id for one in stimuli}) == len(stimuli)


@pytest.mark.parametrize("key", ["E1", "E3", "E6", "E7", "E10"])
def test_each_answer_is_shown_first_equally_often_in_each_condition(key):
    first = Counter(
        (one.condition, next(iter(EXPERIMENTS[key].options(one).values())))
        for one in starter.stimuli(key)
    )
    assert len(first) == 4
    assert len(set(first.values())) == 1


def test_invented_words_are_matched_in_length_and_share_no_sound():
    for round_, sharp in items("E1"):
        assert len(round_.text("word")) == len(sharp.text("word"))
        assert set(round_.text("word")) <= set("bgmnlwou")
        assert set(sharp.text("word")) <= set("kptzsrie")


def test_names_differ_only_in_a_final_consonant():
    for vowel, consonant in items("E2"):
        pairs = zip(words(vowel.text("fragment")), words(consonant.text("fragment")), strict=True)
        [(open_, closed)] = [pair for pair in pairs if pair[0] != pair[1]]
        assert closed[:-1] == open_
        assert open_[-1] in "ai"
        assert closed[-1] not in "aeiouy"


def test_only_the_word_meaning_prime_holds_the_cue_and_the_senses_share_no_word():
    for primed, synonym in items("E4"):
        assert primed.text("cue") in words(primed.text("prime"))
        assert primed.text("cue") not in words(synonym.text("prime"))
    for stimulus in starter.stimuli("E4"):
        for field, code in (("primed_words", "1"), ("unprimed_words", "0")):
            for word in Fields("E4", stimulus).words(field):
                assert EXPERIMENTS["E4"].code(stimulus, word) == code, word


def test_each_prime_has_its_structure_and_another_verb_than_its_target():
    for stimulus in starter.stimuli("E5"):
        get = Fields("E5", stimulus).text
        reply = f"{get('prime_fragment')} {get('prime_ending')}.\n{get('fragment')} me a pen."
        assert code_trial(stimulus, reply) == (stimulus.condition[:2], "DO")
        assert words(get("fragment"))[-1] not in words(get("prime_fragment"))


def test_the_literal_answer_is_yes_as_often_as_no():
    keys = Counter(fields.text("literal") for pair in items("E7") for fields in pair)
    assert keys["Yes"] == keys["No"]


def test_questions_differ_only_in_their_impostor():
    for pair in items("E8"):
        [restored] = {one.text("question").replace(one.text("impostor"), "_") for one in pair}
        assert restored.count("_") == 1


def test_nothing_is_taken_from_the_public_studies(shared):
    folder = shared / "data" / "humanlike"
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".xlsx"]
    public = words(" ".join(path.read_text("utf-8", "replace") for path in files))
    runs = set(zip(*(public[start:] for start in range(6)), strict=False))
    for key in EXPERIMENTS:
        for stimulus in starter.stimuli(key):
            for text in stimulus.fields.values():
                ours = words(text)
                assert runs.isdisjoint(zip(*(ours[start:] for start in range(6)), strict=False)), (
                    text
                )
    assert set(public).isdisjoint(one.text("word") for pair in items("E1") for one in pair)

    verbs = (folder / "implicit_causality" / "IC_verbs").read_text().splitlines()
    ours = {" ".join(words(one.text("fragment"))[1:-2]) for pair in items("E9") for one in pair}
    assert ours.isdisjoint(verbs)
    cells = (folder / "cells.csv").read_text("utf-8").lower()
    assert not any(f",{one.text('long')}," in cells for one, _ in items("E3"))
