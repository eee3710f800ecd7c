"""`humanlike compare --fail-if-worse`, on scripted models with planted faults."""

import random
from pathlib import Path

import pandas as pd
import pytest

from steelyard import SteelyardError, humanlike
from steelyard.models.generation import Failure, Response
from tests.support.endpoint import error, serve_chat
from tests.support.quiz import Scripted, quietly

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")

STIMULI = pd.DataFrame(
    [(name, n, f"{name} {n}", f"{name} {n}?", "Yes|No") for name in ("a", "b") for n in range(24)],
    columns=["Experiment", "ID", "Item", "Prompt", "Options"],
)
PEOPLE = pd.concat(
    STIMULI[["Experiment", "ID"]].assign(Coding=code, count=n)
    for code, n in (("Yes", 8), ("No", 2))
)


def run(out, fault=None, data=STIMULI, **options):
    """A model that answers as people do, but gives `fault` in the experiment b."""
    rng = random.Random(out)
    model = Scripted(
        lambda prompt: fault if fault and "b" in prompt else rng.choice(["Yes"] * 4 + ["No"]), out
    )
    options = {"human": PEOPLE, "samples": 10, "max_tokens": 9, "stop_early": False} | options
    return quietly(humanlike.run, model, data, out=out, **options)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("gate"))
        run("first")
        return Path("first").absolute()


def gate(first, second, **options):
    return humanlike.compare(first, second, fail_if_worse=True, **options).details["gate"]


def test_a_planted_drop_fails_and_is_located(first, cli):
    run("second", "No")
    command = "humanlike", "compare", first, "second", "--fail-if-worse"
    code, out, _ = cli(*command, "--markdown", "comment.md")
    assert code == 1
    assert "steelyard view" in out
    assert Path("comment.md").read_text().startswith("### Gate failed")
    result = humanlike.compare(first, "second", fail_if_worse=True)
    verdicts = [one["verdict"] for one in result.details["gate"]["scores"]]
    assert verdicts == ["failed", "passed", "failed"]
    said = f"{-result.scores['b'].value:.3f}, in b similarity."  # in the units of its tables
    assert result.details["gate"]["message"].endswith(said)
    worst = result.to_frame("moved").iloc[0]
    assert (worst["experiment"], worst["second_codes"]) == ("b", "No: 100%")
    assert gate(first, "second", tolerance=0.7)["verdict"] == "passed"
    assert gate("second", first)["verdict"] == "passed"


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        (None, 0),
        ("I would rather not.", 1),
        (Response("Well, let me", "length"), 3),
        (Response("", "length"), 3),
        (Failure("rejected", "Blocked."), 3),
    ],
)
def test_a_refusal_is_a_drop_and_a_lost_reply_is_not(first, fault, status):
    assert gate(first, run("second", fault))["exit_status"] == status


@pytest.mark.parametrize(
    ("options", "reason", "vary"),
    [
        ({"temperature": 0.5}, "differ in temperature", "temperature"),
        ({"data": STIMULI.assign(System="Be brief.")}, "prompts of 48 cells", "prompts"),
        ({"limit": 12}, "lacks 24 cells", None),
        ({"other": "drop"}, "--other", None),
    ],
)
def test_other_conditions_leave_it_undecided(first, options, reason, vary):
    verdict = gate(first, second := run("second", **options))
    assert (verdict["exit_status"], reason in verdict["message"]) == (3, True)
    if vary:
        assert gate(first, second, vary=vary)["verdict"] == "passed"


def test_reasoning_settings_are_sent_recorded_and_compared():
    with serve_chat(lambda body: "Yes") as chat:
        options = {"endpoint": chat.url, "human": PEOPLE, "samples": 1, "limit": 1}
        for effort in ("low", "high"):
            quietly(humanlike.run, "m", STIMULI, out=effort, reasoning_effort=effort, **options)
    assert [body["reasoning_effort"] for body in chat.bodies] == ["low"] * 2 + ["high"] * 2
    assert "reasoning effort ('low' and 'high')" in gate("low", "high")["message"]
    assert gate("low", humanlike.score("high", PEOPLE))["exit_status"] == 3


def test_a_baseline_that_never_got_to_some_cells_buys_no_pass():
    verdict = gate(run("partial", Failure("rejected", "Blocked.")), run("second", "No"))
    assert verdict["reasons"] == ["The first run got no reply in 24 cells, such as 0_b."]


def test_a_run_that_broke_off_is_not_judged_by_the_one_before():
    with serve_chat(lambda body: "Yes") as chat:
        options = {"endpoint": chat.url, "human": PEOPLE, "samples": 1, "out": "new"}
        last = quietly(humanlike.run, "m", STIMULI, **options)
        chat.script = lambda body: error(400)
        with pytest.raises(SteelyardError):
            quietly(humanlike.run, "m", STIMULI, **options)
        assert gate(last, "new")["reasons"] == ["The last run in new has not finished."]
        chat.script = lambda body: "No"
        quietly(humanlike.run, "m", STIMULI, **options)
    assert gate(last, "new")["verdict"] == "failed"


def test_effects_alone_cannot_be_judged():
    options = {"experiments": "E1", "limit": 2, "samples": 1}
    ran = quietly(humanlike.run, Scripted(lambda _: "Round"), "starter", **options)
    assert "Without people's replies" in gate(ran, ran)["message"]
