"""Any reply gets one of its experiment's codes, and the same one however it is set."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steelyard.humanlike import EXPERIMENTS, code_reply
from tests.support.coders import STIMULI, labelled_cases

quick = settings(max_examples=60, derandomize=True, database=None, deadline=None)
each_experiment = pytest.mark.parametrize("experiment", STIMULI)

MARKS = ["\n", "**", '"', "...", ",", "?", "(", "<think>", "</think>", "\0", "\ud800", "İ", "²"]
CASES = {key: [case for case in labelled_cases() if case.experiment == key] for key in STIMULI}
PIECES = {
    key: st.lists(
        st.sampled_from(sorted({word for case in cases for word in case.reply.split()}))
        | st.sampled_from(MARKS)
        | st.text(max_size=3),
        max_size=15,
    )
    for key, cases in CASES.items()
}


@each_experiment
@quick
@given(st.data())
def test_any_reply_gets_a_code_of_its_experiment(experiment, data):
    reply = " ".join(data.draw(PIECES[experiment]))
    for protocol in ("corrected", "upstream"):
        code = code_reply(experiment, STIMULI[experiment], reply, protocol=protocol)
        assert code in (*EXPERIMENTS[experiment].codes, "Other")


@each_experiment
@quick
@given(st.data(), st.sampled_from(["  %s\n", "**%s**", "<think>No, she did.</think>\n%s"]))
def test_spaces_emphasis_and_thinking_change_no_code(experiment, data, setting):
    _, stimulus, reply = data.draw(st.sampled_from(CASES[experiment]))[:3]
    assert code_reply(experiment, stimulus, setting % reply) == code_reply(
        experiment, stimulus, reply
    )
