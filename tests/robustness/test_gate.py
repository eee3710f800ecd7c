"""The gate on scripted runs with planted faults."""

import json
import random
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest

from steelyard import Result, robustness
from steelyard.core import GateError, SteelyardError
from steelyard.models.generation import Failure, Response
from steelyard.robustness import comparing
from tests.support import quiz

WORDINGS = ["Pick: {question}{options}", "@someone asks: {question}{options}"]


@pytest.fixture
def run(sums, workplace):
    """Runs a script on 30 questions in two subjects, under two prompts."""

    def run_(out, script=quiz.right, wordings=WORDINGS, n=30, **options):
        (workplace / f"{out}.templates").write_text(json.dumps(wordings))
        options = {
            "tasks": "prompt",
            "templates": f"{out}.templates",
            "stop_early": False,
        } | options
        data = options.pop("data", None) or sums(n, subject=lambda i: ["even", "odd"][i % 2])
        return quiz.run(quiz.Scripted(script, out), data, out=out, **options)

    return run_


def gate(first="a", second="b", **options):
    found = quiz.quietly(robustness.compare, first, second, fail_if_worse=True, **options)
    return found.details["gate"]


def misled(prompt):
    return quiz.choosing(prompt, prompt.startswith("@") and quiz.number(prompt) >= 10)


def test_a_planted_fault_fails_the_gate_and_is_named(run, cli, workplace, monkeypatch):
    run("a"), run("b", misled)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", "summary")
    (workplace / "summary").write_text("Earlier\n")
    flags = "--fail-if-worse", "--markdown", "summary", "--out", "gate.json"
    code, out, err = cli("robustness", "compare", "a", "b", *flags)
    assert (code, "Error" in err) == (1, False)
    assert err.splitlines()[-1].startswith("Gate failed")
    assert "prompt 1 (“@someone asks: …”)" in out
    assert out.splitlines()[-1] == "steelyard view a b"
    assert (workplace / "summary").read_text().startswith("Earlier\n\n### Gate failed")

    result = Result.load("gate.json")
    dataset = result.details["datasets"]["custom"]
    assert dataset["worst_variant"]["value"] == pytest.approx(-2 / 3)
    assert [*result.to_frame("flipped")["question"]] == [
        f"What is {i} + 100?" for i in range(10, 30)
    ]
    assert result.to_frame("subjects")["value"].tolist() == pytest.approx([-1 / 3] * 2)
    quoted = [dataset["examples"][0][name] for name in ("key", "first", "second")]
    assert quoted == ["C: 110", "The best answer is C", "The best answer is D"]
    with pytest.raises(GateError, match="Gate failed"):
        result.check()
    assert cli(*shlex.split(result.provenance.command)[1:])[0] == 1
    assert cli("robustness", "compare", "a", "b")[0] == 0
    code, _, err = cli("robustness", "compare", "b", "a", "--fail-if-worse", "--json")
    assert (code, "could have missed" in err) == (0, True)


@pytest.mark.parametrize("part", ["prompt 1", "subject odd"])
def test_the_guilty_replies_are_quoted_and_not_the_noise(run, part):
    def noisy(name, prompt):
        is_inside = prompt.startswith("@") if part == "prompt 1" else quiz.number(prompt) % 2
        is_noise = random.Random(name + prompt).random() < 0.15
        return quiz.choosing(prompt, 2 if name == "b" and is_inside else is_noise)

    runs = [run(name, partial(noisy, name), tasks="prompt,choice-order") for name in "ab"]
    result = quiz.quietly(robustness.compare, *runs)
    places = [
        {f"{one['task']} {one['label']}", f"subject {one['id'].partition('/')[0]}"}
        for one in result.details["datasets"]["custom"]["examples"]
    ]
    assert [part in place for place in places[:2]] == [True, True]
    assert result.view().command.purpose.endswith(part)


def test_what_an_import_leaves_out_is_said(run, workplace):
    run("a", n=4)
    robustness.export("a", "a.csv", progress=False)
    table = workplace / "a.csv"
    table.write_text(table.read_text().replace("The best answer is", "Hmm"))
    alone = quiz.quietly(robustness.rescore, table).details["warnings"]
    said = quiz.quietly(robustness.compare, "a", table).details["warnings"]
    assert said == [f"Second run: {note}" for note in alone] != []


def test_a_key_that_the_runs_showed_under_two_letters_has_both():
    logs = Path(__file__).with_name("logs") / "inspect"
    result = quiz.quietly(
        robustness.compare, logs / "choices/plain.eval", logs / "other_model.eval"
    )
    keys = [one["key"] for one in result.details["datasets"]["custom"]["examples"]]
    assert "B for the first, then C: Lima" in keys


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"system": "Be brief."}, "system"),
        ({"shots": 1}, "shots"),
        ({"max_new_tokens": 99}, "max-new-tokens"),
        ({"temperature": 1.0}, "temperature"),
        ({"grader": r"is (\w)"}, "grader"),
        ({"wordings": WORDINGS[::-1]}, "templates"),
        ({"wordings": [*WORDINGS, "{question}{options}"]}, "templates"),
    ],
)
def test_other_conditions_are_judged_only_on_purpose(run, changes, name):
    run("a", n=4), run("b", n=4, **changes)
    assert gate()["exit_status"] == 3
    assert gate()["message"].endswith(f"add --vary {name}.")
    assert gate(vary=name)["exit_status"] == 0


@pytest.mark.parametrize(
    "lost", [Failure("rejected", "No."), Response("Let me think", finish="length")]
)
def test_unfinished_replies_of_either_run_buy_no_pass(run, lost):
    run("a"), run("b", lambda prompt: lost if quiz.number(prompt) % 3 == 0 else quiz.right(prompt))
    assert gate()["verdict"] == "undecided"
    run("c", lambda prompt: quiz.choosing(prompt, quiz.number(prompt) % 3 == 0))
    assert gate("b", "c")["verdict"] == "undecided"


def test_what_the_second_run_lacks_stops_a_pass(run, workplace):
    run("a", n=6, tasks="prompt,choice-order"), run("b", n=5)
    assert [reason.partition("lacks ")[2] for reason in gate()["reasons"]] == [
        "1 of the first's 6 questions.",
        "the choice order task.",
    ]
    assert gate("b", "a")["verdict"] == "passed"
    rekeyed = [row | {"answer": "A", "subject": "even"} for row in quiz.rows(2)]
    run("c", data=quiz.write(workplace / "c.jsonl", quiz.rows(2, subject=lambda i: "even")))
    run("d", data=quiz.write(workplace / "d.jsonl", rekeyed))
    assert "answer key" in gate("c", "d")["message"]


def test_a_steadier_model_may_reach_the_margin_with_fewer_questions(run):
    def noisy(prompt):
        return quiz.choosing(prompt, quiz.number(prompt) % 2 == 0)

    runs = run("a", noisy, n=60, margin=0.1), run("b", n=60, margin=0.1)
    assert [one.details["datasets"]["custom"]["questions"] for one in runs] == [60, 50]
    assert gate()["verdict"] == "passed"
    run("wider", n=60, margin=0.2), run("fewer", n=50, margin=0.1)
    assert gate("a", "wider")["verdict"] == gate("a", "fewer")["verdict"] == "undecided"


def test_a_result_that_another_version_graded_is_no_baseline(run):
    old, _ = run("a", n=4), run("b", n=4)
    old.provenance.versions["steelyard"] = "0.1.0"
    assert gate(old)["verdict"] == "undecided"
    assert "Steelyard 0.1.0 graded the first run" in gate(old)["message"]
    assert gate(old, vary="version")["verdict"] == "passed"


def test_room_for_thinking_is_a_condition_only_if_a_model_thinks(run):
    def thinker(prompt):
        return f"<think>Hmm.</think>{quiz.right(prompt)}"

    run("a", n=4, max_new_tokens=1024), run("b", n=4), run("c", thinker, n=4)
    assert gate()["verdict"] == "passed"
    assert gate("a", "c")["message"].endswith("add --vary thinking-tokens.")


def test_runs_of_other_datasets_are_told_which(run, workplace):
    words = quiz.write(workplace / "words.jsonl", [{"question": "Capital?", "answer": "Oslo"}])
    run("a", n=2), run("b", lambda prompt: "Oslo", ["{question}"], data=words)
    assert "asked as custom and the second as custom_text" in gate()["message"]


def test_runs_with_nothing_in_common_still_get_their_markdown(run, cli, workplace):
    run("a", n=2), run("b", n=2, tasks="non-greedy")
    flags = (
        "--fail-if-worse",
        "--markdown",
        "gate.md",
        "--report",
        "gate.html",
        "--out",
        "gate.json",
    )
    assert cli("robustness", "compare", "a", "b", *flags)[0] == cli("show", "gate.json")[0] == 3
    assert "no question and task in common" in (workplace / "gate.md").read_text()
    with pytest.raises(SteelyardError, match="Did you mean 'system'"):
        gate(vary="sytsem")


def test_a_saved_result_serves_only_while_it_is_current(run, workplace, monkeypatch):
    run("a"), run("b")
    with monkeypatch.context() as patch:
        patch.delattr(comparing, "rescore")
        assert gate()["verdict"] == "passed"
    (store,) = (workplace / "b").glob("responses/*/*.jsonl")
    lines = store.read_text().splitlines(keepends=True)
    store.write_text("".join(lines[:-1]))
    for stopped in ("b", quiz.quietly(robustness.rescore, "b")):
        assert "second run is unfinished, with 1 request" in gate("a", stopped)["message"]
    store.write_text("".join(lines).replace("is A", "is B").replace("is C", "is D"))
    assert gate()["verdict"] == "failed"


def test_a_run_whose_plan_records_no_failures_is_finished_if_its_result_does(run, workplace):
    refusal = Failure("rejected", "No.")
    old = run("a", lambda prompt: refusal if quiz.number(prompt) == 3 else quiz.right(prompt))
    run("b")
    plan = workplace / "a" / "run.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"failures": {}}))
    del old.details["files_hash"]
    old.save("a/result.json")
    assert gate()["verdict"] == "passed"


def test_a_kept_result_is_not_shown_with_the_replies_of_a_later_run(run, workplace):
    run("a").save("baseline.json")
    shutil.rmtree("a")
    run("a", misled)
    details = quiz.quietly(robustness.compare, "baseline.json", "a").details
    assert details["view_command"] == "steelyard view a"
    assert "first" not in details["datasets"]["custom"]["examples"][0]


def test_a_paraphrase_of_a_free_text_question_can_fail_it(workplace):
    rows = [
        {"question": f"Town {i}?", "paraphrase": f"Place {i}?", "answer": "Oslo"} for i in range(20)
    ]
    data = quiz.write(workplace / "towns.jsonl", rows)
    scripts = (lambda _: "It is Oslo.", lambda p: "It is Rome." if "Place" in p else "It is Oslo.")
    runs = [
        quiz.run(quiz.Scripted(script, name), data, out=name, tasks="paraphrase")
        for script, name in zip(scripts, "ab", strict=True)
    ]
    assert "paraphrase 1" in runs[1].to_markdown()
    failed = {score["score"] for score in gate(*runs)["scores"] if score["verdict"] == "failed"}
    assert failed == {"accuracy", "consistency", "paraphrase 1"}


def test_a_run_that_got_no_reply_is_not_judged_by_the_one_before(run, workplace):
    run("a", n=2), run("b", n=2)
    plan = workplace / "b/run.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"store": "responses.2"}))
    assert gate()["reasons"] == ["The last run in b got no reply."]


def test_tables_of_replies_are_judged_and_their_messages_compared(run):
    changes = {"a": {}, "b": {"script": misled}, "c": {"system": "Hi", "wordings": WORDINGS[::-1]}}
    for name, changed in changes.items():
        run(name, **changed)
        robustness.export(name, f"{name}.csv", progress=False)
    assert [gate("a", f"{name}.csv")["exit_status"] for name in "ab"] == [0, 1]
    assert gate("a.csv", "c.csv")["message"].endswith("--vary templates,system.")
