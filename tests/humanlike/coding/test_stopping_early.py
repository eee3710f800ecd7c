"""A reply that is cut off once its code is decided must have the code of the whole reply."""

import random
import re

import pytest

from steelyard.humanlike.coding import read_reply
from tests.support import coders
from tests.support.coders import STIMULI

JOINTS = ("\n", "\n\n", ". ", " ")


def stopped(case, cuts, protocol="corrected"):
    """The code at the first cut where it is decided, if there is one."""
    readings = (read_reply(*case[:2], case.reply[:cut], protocol=protocol) for cut in cuts)
    return next((reading.code for reading in readings if reading.decided), None)


def check(cases, *, pieces=".", protocol="corrected"):
    """Gives the share of replies that were stopped."""
    count = 0
    for case in cases:
        cuts = (piece.end() for piece in re.finditer(pieces, case.reply, re.S))
        if (code := stopped(case, cuts, protocol)) is not None:
            assert code == read_reply(*case[:3], protocol=protocol).code, case.reply
            count += 1
    return count / len(cases)


def own(experiment):
    # A closing tag that was never opened discards what came before, which no prefix can foresee.
    return [
        case
        for case in coders.labelled_cases()
        if case.experiment == experiment
        and case.reply.count("<think>") >= case.reply.count("</think>")
    ]


@pytest.mark.parametrize("experiment", STIMULI)
def test_whatever_follows_a_reply(experiment):
    draw = random.Random(0)
    cases = own(experiment)
    followed = [
        case._replace(reply=draw.choice(JOINTS).join((case.reply, draw.choice(cases).reply, "")))
        for case in cases
    ]
    assert check(followed) > 0.3


def test_under_the_upstream_protocol():
    assert check(own("E1"), protocol="upstream") > 0.5


def test_both_completions_of_a_priming_trial():
    stimulus = {"prime_fragment": "The potter sold the pot", "fragment": "The curator showed"}
    primes = ("The potter sold the pot to me.", "to me", "The potter sold the pot.", "Sure!")
    cases = [
        case._replace(stimulus=stimulus | measure, reply="\n".join((*lines, primes[0], "")))
        for case in own("E5")[::12]
        for prime in primes
        for lines in ((prime, case.reply), (case.reply, prime))
        for measure in ({}, {"measure": "match"})
    ]
    assert check(cases, pieces=r"\s") > 0.5


def test_on_peoples_replies_and_the_reference_replies(shared):
    datives = coders.human_datives(shared)
    cases = coders.human_pronouns(shared) + datives["odd"] + datives["even"]
    assert check(cases, pieces=r"\s") > 0.7
    assert check(coders.reference_cases(shared)) > 0.1


@pytest.mark.parametrize(
    ("experiment", "partial", "decided"),
    [
        ("E1", "Round", False),
        ("E1", "Round\n", False),
        ("E1", "Round\nQuestion: ", True),
        ("E1", "The shape is round. ", True),
        ("E2", "he", False),
        ("E2", "he or ", False),
        ("E2", "he smiled ", True),
        ("E3", "exam", False),
        ("E4", 'river" ', True),
        ("E5", "the vase to", False),
        ("E5", "the vase to me. ", True),
        ("E8", "The Nile. ", False),
        ("E8", "Wrong question.\n", True),
        ("E9", "Oscar impressed ", False),
    ],
)
def test_when_a_code_is_decided(experiment, partial, decided):
    assert read_reply(experiment, STIMULI[experiment], partial).decided is decided
