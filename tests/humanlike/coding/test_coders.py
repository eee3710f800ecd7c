import subprocess
import sys

import pytest

from steelyard.core.errors import SteelyardError
from steelyard.humanlike import code_closed, code_reply, code_trial
from tests.support import coders
from tests.support.coders import STIMULI

SCALE = {str(point): str(point) for point in range(1, 8)}
TRIAL = {"prime_fragment": "The potter sold the teapot", "fragment": "The referee handed"}


def misses(cases, **options):
    return [case for case in cases if code_reply(*case[:3], **options) != case.code]


@pytest.mark.parametrize("experiment", STIMULI)
def test_model_labelled_replies_are_coded_as_labelled_but_for_the_known_misses(experiment):
    cases = [case for case in coders.labelled_cases() if case.experiment == experiment]
    assert len(cases) >= 20
    assert misses(cases) == [case for case in cases if case.missed]


@pytest.mark.parametrize("experiment", STIMULI)
@pytest.mark.parametrize(
    "reply", ["", " \n", None, float("nan"), "**", "<think>yes, he had the round exam"]
)
def test_a_reply_that_says_nothing_is_other(experiment, reply):
    assert code_reply(experiment, STIMULI[experiment], reply) == "Other"


def test_agreement_with_the_reference_replies(shared):
    cases = coders.reference_cases(shared)
    assert len(misses(cases)) <= 0.1 * len(cases)


def test_agreement_with_researchers_on_pronouns(shared):
    cases = coders.human_pronouns(shared)
    assert len(cases) == 9564
    assert len(misses(cases)) <= 0.005 * len(cases)


@pytest.mark.parametrize("half", ["odd", "even"])
def test_agreement_with_researchers_on_datives(shared, half):
    cases = coders.human_datives(shared)[half]
    assert len(cases) > 380
    assert len(misses(cases)) <= 0.1 * len(cases)


def test_the_upstream_protocol_gives_upstreams_published_codes(shared):
    cases = coders.reference_cases(shared, "published_e1_codes.jsonl", "upstream_code")
    assert misses(cases, protocol="upstream") == []
    assert misses(cases) != []


@pytest.mark.parametrize(
    ("experiment", "reply", "corrected", "upstream"),
    [
        ("E1", ' "spiky."', "Spiky", "Spiky"),
        ("E1", "Spicky", "Spiky", "Other"),
        ("E1", "Round\n\nNote: a guess.", "Round", "Other"),
        ("E10", "Bicycles are fun.", "Other", "0"),
        ("E7", "Bicycles are fun.", "Other", "Other"),
    ],
)
def test_where_the_protocols_differ(experiment, reply, corrected, upstream):
    assert code_reply(experiment, STIMULI[experiment], reply) == corrected
    assert code_reply(experiment, STIMULI[experiment], reply, protocol="upstream") == upstream


@pytest.mark.parametrize(
    ("reply", "codes"),
    [
        ("The potter sold the teapot to Ann.\nThe referee handed him a card.", ("PO", "DO")),
        (
            "1. The referee handed a card to him.\n2. The potter sold the teapot to Al.",
            ("PO", "PO"),
        ),
        ("Sure!\n1. ...to a tourist.\n2. ...the player a towel.", ("PO", "DO")),
        ("to a tourist\nThe referee handed the ball to the player.", ("PO", "PO")),
        ("The potter sold the teapot cheaply. The referee handed in his notice.", ("Other",) * 2),
        ("The potter sold the teapot to a tourist.\nthe player a towel", ("PO", "DO")),
        ("The potter sold the teapot to a tourist.", ("PO", "Other")),
        (" the player a towel.\nThe crowd gave a cheer to him.", ("Other", "DO")),
    ],
)
def test_a_priming_trial_has_two_completions(reply, codes):
    assert code_trial(TRIAL, reply) == codes
    assert code_reply("E5", TRIAL, reply) == codes[1]
    assert code_reply("E5", TRIAL | {"measure": "match"}, reply) == str(int(codes[0] == codes[1]))


@pytest.mark.parametrize(
    ("fragment", "reply", "code"),
    [
        ("The nurse gave the tired patient", "aspirin", "DO"),
        ("The nurse gave the tablets", "to the patient", "PO"),
        ("The nurse gave the tablets", "The nurse gave the tablets away.", "Other"),
        ("The smuggler wangled the sailor", "a visa", "DO"),
    ],
)
def test_a_fragment_may_hold_the_first_object(fragment, reply, code):
    assert code_reply("E5", {"fragment": fragment}, reply) == code


@pytest.mark.parametrize(
    ("short", "long", "reply", "code"),
    [
        ("L.A.", "Los Angeles", "L.A.", "Short"),
        ("L.A.", "Los Angeles", "LA", "Short"),
        ("L.A.", "Los Angeles", "L.A. sounds better than Los Angeles.", "Short"),
        ("L.A.", "Los Angeles", "la la la", "Other"),
        ("tee", "T-shirt", "t shirt", "Long"),
        ("cell", "cell phone", "cell phone", "Long"),
        ("cell", "cell phone", "cell, not cell phone", "Short"),
        ("b/w", "black and white", "Black and white.", "Long"),
    ],
)
def test_options_with_stops_hyphens_and_spaces(short, long, reply, code):
    assert code_reply("E3", {"short": short, "long": long}, reply) == code


@pytest.mark.parametrize(
    ("experiment", "row", "reply", "code"),
    [
        ("E3", {"Field 2": "gymnasium", "Field 3": "gym", "Factor 2": "LS"}, 1, "Long"),
        ("E3", {"Field 2": "gym", "Field 3": "gymnasium", "Factor 2": 0}, "gym", "Short"),
        ("E5", {"Stimuli 1": "The clerk sent", "Stimuli 2": "0"}, "her a bill", "DO"),
        (
            "E5",
            {"Stimuli-1": "The cook gave the pie", "Stimuli-2": "The clerk sent"},
            "to me\nher a bill",
            "DO",
        ),
        ("E6", {"Stimuli 1": "The spy hit the old guard with a cane."}, "the guard", "NP"),
        ("E6", {"Stimuli 1": "The spy hit the old guard with a cane."}, "the spy", "VP"),
        ("E9", {"Stimuli 1": "Ann bored Tom because", "Factor 2": "FM"}, "she sang", "Subject"),
        ("E4", {"cue": "pen", "Primed words": "pig; sty", "unprimed-words": "ink"}, "Pigs", "1"),
    ],
)
def test_rows_of_upstreams_tables_are_stimuli(experiment, row, reply, code):
    assert code_reply(experiment, row, reply) == code


def test_the_head_of_a_noun_phrase_names_it():
    stimulus = {"subject": "the police officer", "object": "the bank robber"}
    assert code_reply("E6", stimulus, "The robber.") == "NP"


def test_a_stimulus_that_names_the_right_word_shows_more_corrections():
    reply = "Cairo is in Egypt, and the capital of Morocco is Rabat."
    informed = STIMULI["E8"] | {"impostor": "Morocco", "correct": "Egypt"}
    assert code_reply("E8", informed, reply) == "1"
    assert code_reply("E8", informed, "The Nile, in Egypt.") == "0"


@pytest.mark.parametrize(
    ("answers", "reply", "code"),
    [
        ({"Coherent": "c", "Incoherent": "i"}, "That is incoherent.", "i"),
        ({"Polite": "p", "Not polite": "n"}, "Not polite at all", "n"),
        ({"A": "a", "B": "b"}, "It is a hard call: B", "b"),
        ({"A": "a", "B": "b"}, "(a)", "a"),
        (SCALE, "I'd rate it 5.", "5"),
        (SCALE, "5 out of 7", "5"),
        (SCALE, "6/7", "6"),
        (SCALE, "On a scale of 1 to 7, I'd say 2.", "2"),
        (SCALE, "3.5", "Other"),
        ({"Agree": "a", "Strongly agree": "aa", "Disagree": "d"}, "I strongly agree.", "aa"),
        ({"Yes": "y", "No": "n"}, "No doubt: yes", "y"),
        ({"C++": "c", "Go (1.2)": "g"}, "c++", "c"),
        ({"süß": "s", "sauer": "x"}, "Süß!", "s"),
        ({"Red": "warm", "Orange": "warm", "Blue": "cold"}, "red or orange", "warm"),
    ],
)
def test_a_labs_own_answers(answers, reply, code):
    assert code_closed(answers, reply) == code


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: code_reply("E11", {}, "x"), "Unknown experiment 'E11'"),
        (lambda: code_reply("E1", "bolumo", "x"), "should be a mapping"),
        (lambda: code_reply("E1", {}, ["Round"]), "A reply should be text"),
        (lambda: code_reply("E1", {}, "x", protocol="old"), "Unknown protocol"),
        (lambda: code_reply("E3", {"fragment": "a"}, "x"), "needs 'short' and 'long'.*fragment"),
        (lambda: code_reply("E3", {"short": "TV", "long": "tv"}, "x"), "Both answers"),
        (lambda: code_reply("E4", {"cue": "pen"}, "x"), "needs 'primed_words'"),
        (lambda: code_reply("E5", {}, "x"), "needs 'fragment'"),
        (lambda: code_reply("E5", {"fragment": ["a"]}, "x"), "should be text"),
        (lambda: code_reply("E6", {"sentence": "Hello."}, "x"), "needs 'subject' and 'object'"),
        (lambda: code_reply("E8", {}, "x"), "needs 'question'"),
        (lambda: code_reply("E9", {"fragment": "A hit B", "order": "MM"}, "x"), "MF .* or FM"),
        (lambda: code_closed({}, "x"), "1 to 1,000 answers"),
        (lambda: code_closed({" ": "a"}, "x"), "needs a letter or a digit"),
        (lambda: code_closed({"Yes": "a", "yes": "b"}, "x"), "listed twice"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(SteelyardError, match=message):
        call()


@pytest.mark.parametrize("experiment", STIMULI)
def test_a_reply_that_loops_is_coded(experiment):
    """Long enough that a pattern which backtracks would not come back."""
    for unit in (" ", "a", "not ", "<think>", "a-", ", ", "(", "round or spiky ", "he or she "):
        reply = unit * (20_000 // len(unit))
        offers_an_answer = experiment == "E8" and unit in (
            "a",
            "a-",
            "round or spiky ",
            "he or she ",
        )
        assert code_reply(experiment, STIMULI[experiment], reply) == (
            "0" if offers_an_answer else "Other"
        )


def test_coding_loads_no_torch():
    check = "import sys, steelyard.humanlike.starter; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
