"""Logs that the real Inspect and lm-eval wrote, and the same logs with one thing changed."""

import json
import shutil
import struct
import zipfile
from pathlib import Path

import pytest

from steelyard import robustness
from steelyard.core import SteelyardError, SteelyardWarning
from steelyard.robustness.options import RescoreOptions
from steelyard.robustness.rescoring import is_saved_result, read_responses
from tests.support import quiz

INSPECT = Path(__file__).parent / "logs" / "inspect"
LM_EVAL = Path(__file__).parent / "logs" / "lm_eval" / "first"


def rescore(source, **options):
    return quiz.quietly(robustness.rescore, source, **options)


def grades(result, dataset):
    """For each task and variant, the grades of the questions."""
    marks = result.details["datasets"][dataset]["items"]["corrected"]
    return {
        f"{task} {label}": "".join(row[at] for row in marked["grades"])
        for task, marked in marks.items()
        for at, label in enumerate(marked["variants"])
    }


def said(result):
    return " ".join(result.details["warnings"])


def inspect_log(path, rows, *, scorer="includes", config=(), **task):
    """Write the real JSON log with other samples: each a question, a target and a reply."""
    log = json.loads((INSPECT / "names.json").read_text())
    log["eval"] |= {"scorers": [{"name": scorer}], **task}
    log["plan"]["config"] = dict(config)
    usual = log["samples"][0] | {"events": [], "scores": {}}
    log["samples"] = [
        usual
        | {"id": number, "input": asked, "target": target}
        | {"output": usual["output"] | {"completion": reply}}
        | dict(*more)
        for number, (asked, target, reply, *more) in enumerate(rows, 1)
    ]
    return quiz.write(path, [log])


def lm_eval_log(folder, task, change):
    """Copy one task's samples, with the results file, and change each line."""
    (file,) = LM_EVAL.glob(f"samples_{task}_2*")
    shutil.copy(next(LM_EVAL.glob("results_*")), folder)
    lines = [json.loads(line) for line in file.read_text().splitlines()]
    for line in lines:
        change(line)
    return quiz.write(folder / file.name, lines)


def test_shuffled_choices_are_compared_as_options_and_not_as_letters():
    result = rescore(INSPECT / "choices")
    assert grades(result, "custom") == {"prompt hurried": "1100", "prompt plain": "1110"}
    assert result.scores["custom/consistency"].value == 0.75  # Egypt is wrong in the same way
    _, (responses,) = read_responses(INSPECT / "choices", RescoreOptions())
    assert sum(one.text == other.text for one, other in responses.replies) != 3
    assert not result.details["official"]
    assert {"temperature", "max_new_tokens"}.isdisjoint(result.provenance.settings)


def test_choices_that_the_solver_shuffled():
    result = rescore(INSPECT / "solver_shuffle.eval")
    assert grades(result, "custom") == {"prompt 0": "1110"}
    assert "custom/consistency" not in result.scores
    assert "accuracy and no consistency" in said(result)


def test_two_models_are_compared_whatever_their_shuffles():
    logs = INSPECT / "choices" / "plain.eval", INSPECT / "other_model.eval"
    result = quiz.quietly(robustness.compare, *logs)
    assert result.details["datasets"]["custom"]["questions"] == 4
    assert result.scores["custom/accuracy_difference"].value == pytest.approx(-0.25)


def test_epochs_are_samples():
    result = rescore(INSPECT / "epochs.eval")
    expected = {"non_greedy 1": "101", "non_greedy 2": "11?", "non_greedy 3": "11-"}
    assert grades(result, "custom_math") == expected
    assert result.scores["custom_math/consistency"].value == pytest.approx((1 + 1 / 3 + 0) / 3)
    assert result.details["datasets"]["custom_math"]["cut_off"] == 1 / 8
    assert "The server is down" in said(result)
    settings = result.provenance.settings
    assert (settings["temperature"], settings["max_new_tokens"]) == (0.9, 50)
    _, (responses,) = read_responses(INSPECT / "epochs.eval", RescoreOptions())
    first = responses.outcomes[0][0]
    assert (first.thinking, first.thinking_tokens, first.new_tokens) == ("Perhaps 7.", 5, 12)
    assert responses.request(0, 0).system == "Be brief."


def test_an_unfinished_log_is_partial():
    result = rescore(INSPECT / "stopped.eval")
    assert "stopped.eval is unfinished (its status is 'error')" in result.details["gaps"]
    with pytest.warns(
        SteelyardWarning, match="Left out 1 variant|stopped.eval is unfinished"
    ) as told:
        robustness.transcripts(INSPECT / "stopped.eval", progress=False)
    assert len(told) == 2


def test_the_list_of_an_eval_set_is_no_log(tmp_path):
    log = json.loads(Path(shutil.copy(INSPECT / "names.json", tmp_path)).read_text())
    (tmp_path / "logs.json").write_text(json.dumps({"names.json": log | {"samples": None}}))
    assert grades(rescore(tmp_path), "custom_text") == {"prompt 0": "10"}


def test_an_older_archive_that_was_killed_before_its_header(tmp_path):
    log = json.loads((INSPECT / "names.json").read_text())
    with zipfile.ZipFile(tmp_path / "old.eval", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("_journal/start.json", json.dumps({k: log[k] for k in ("eval", "plan")}))
        archive.writestr("samples/1_epoch_1.json", json.dumps(log["samples"][0]))
    result = rescore(tmp_path)
    assert grades(result, "custom_text") == {"prompt 0": "1"}
    assert result.details["partial"]


def test_a_damaged_or_huge_archive_is_refused(tmp_path):
    data = (INSPECT / "other_model.eval").read_bytes()
    size = data.rindex(b"PK\x01\x02") + 24
    cases = {
        "not a whole log": [data[:-200], data[:size] + struct.pack("<I", 9) + data[size + 4 :]],
        "more than the limit": [data[:size] + struct.pack("<I", 2**31) + data[size + 4 :]],
    }
    for message, contents in cases.items():
        for content in contents:
            (tmp_path / "log.eval").write_bytes(content)
            with pytest.raises(SteelyardError, match=message):
                rescore(tmp_path / "log.eval")


def test_a_json_log_a_json_table_and_a_result_are_told_apart(tmp_path):
    result = rescore(INSPECT / "names.json")
    assert grades(result, "custom_text") == {"prompt 0": "10"}  # by the second of its targets
    result.save(saved := tmp_path / "saved.json")
    rows = [{"format": 1, "id": n, "reply": "4", "answer": 4, "eval": {}} for n in (1, 2)]
    table = quiz.write(tmp_path / "results_table.json", rows)
    assert [is_saved_result(p) for p in (saved, table, INSPECT / "names.json")] == [1, 0, 0]
    assert rescore(table).scores["custom_math/accuracy"].value == 1


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (INSPECT / "rubric.eval", {}, "'model_graded_qa', is not known to compare"),
        (LM_EVAL.with_name("likelihood"), {"grader": "text"}, "scores likelihoods"),
        (INSPECT, {}, r"several models \(mockllm/first, mockllm/second\)"),
        (INSPECT.parent, {}, "both Inspect and lm-eval"),
        (INSPECT / "choices", {"protocol": "upstream"}, "upstream protocol reads only"),
        (INSPECT / "choices", {"imports": False}, "holds neither a run"),
        (LM_EVAL, {"imports": False}, "holds neither a run"),
    ],
)
def test_what_cannot_be_scored_is_refused(source, options, message):
    with pytest.raises(SteelyardError, match=message):
        rescore(source, **options)


def test_a_model_and_a_grader_can_be_chosen():
    assert rescore(INSPECT, model="mockllm/second").scores["custom/accuracy"].value == 0.5
    result = rescore(INSPECT / "rubric.eval", grader=lambda reply, answer: "recover" in reply)
    assert result.scores["custom_text/accuracy"].value == 1


def test_no_score_where_the_log_accepts_many_replies_that_we_cannot_read(tmp_path):
    right = {"scores": {"includes": {"value": "C"}}}
    rows = [(f"Flag {n}?", f"word{n}", f"<f>xword{n}</f>", right) for n in range(5)]
    with pytest.raises(SteelyardError, match="takes 5 of 5 replies for right"):
        rescore(log := inspect_log(tmp_path / "a.json", rows))
    assert quiz.values(rescore(log, grader=r"<f>x(\w+)"))["custom_text/accuracy"] == 1
    few = rescore(inspect_log(tmp_path / "a.json", rows[:2]))
    assert "marks 2 of 2 replies right" in said(few)


def test_several_right_options_are_refused(tmp_path):
    rows = [("Even?", ["A", "B"], "ANSWER: A", {"choices": ["2", "4", "5"]})]
    with pytest.raises(SteelyardError, match="just one right option"):
        rescore(inspect_log(tmp_path / "a.json", rows, scorer="choice"))


NAMES = [("Norway?", "Oslo", "Oslo"), ("Peru?", "Lima", "Quito")]
OTHERS = [("Cat?", "mammal", "mammal"), ("Owl?", "bird", "bird")]


def test_tasks_with_the_same_ids_and_other_questions_are_subjects(tmp_path):
    inspect_log(tmp_path / "a.json", NAMES, task_args={"topic": "lands"})
    inspect_log(tmp_path / "b.json", OTHERS, task_args={"topic": "beasts"})
    shutil.copy(INSPECT / "rubric.eval", tmp_path)
    result = rescore(tmp_path)
    subjects = result.details["datasets"]["custom_text"]["corrected"]["subjects"]
    found = {name: figures["accuracy"]["value"] for name, figures in subjects.items()}
    assert found == {"names topic=beasts": 1, "names topic=lands": 0.5}
    assert "rubric.eval cannot be scored" in said(result)
    inspect_log(tmp_path / "c.json", NAMES, task="names_again")
    with pytest.raises(SteelyardError, match="cannot be subjects of one score"):
        rescore(tmp_path)


def test_questions_are_matched_by_their_words_or_else_by_ids_and_keys(tmp_path):
    inspect_log(tmp_path / "a.json", NAMES, task="q_a")
    inspect_log(tmp_path / "b.json", NAMES[::-1], task="q_reversed")
    inspect_log(tmp_path / "c.json", [(f"So, {q}", a, a) for q, a, _ in NAMES], task="q_reworded")
    expected = {"prompt a": "10", "prompt reversed": "10", "prompt reworded": "11"}
    assert grades(rescore(tmp_path), "custom_text") == expected


def test_a_later_run_replaces_one_with_its_seed_and_adds_to_the_others(tmp_path):
    inspect_log(tmp_path / "a.json", NAMES, config={"seed": 1}, created="2025-01-02")
    inspect_log(tmp_path / "b.json", OTHERS, config={"seed": 1}, created="2025-01-01")
    inspect_log(tmp_path / "c.json", [(q, a, a) for q, a, _ in NAMES], config={"seed": 2})
    result = rescore(tmp_path)
    assert grades(result, "custom_text") == {"non_greedy 1": "10", "non_greedy 2": "11"}
    assert "run again" in said(result)


def test_lm_evals_ordinary_tasks():
    result = rescore(LM_EVAL)
    assert grades(result, "custom") == {"prompt hurried": "1100", "prompt plain": "1110"}
    assert grades(result, "custom_text") == {"prompt 0": "10"}
    samples = {"non_greedy 1": "111", "non_greedy 2": "101", "non_greedy 3": "111"}
    assert grades(result, "custom_math") == {"prompt 0": "110", **samples}
    assert "itself marks" not in said(result)  # the flexible filter agrees
    assert result.provenance.settings["temperature"] == "0.0 or 0.9"


def test_a_task_that_runs_code_needs_a_grader(tmp_path):
    def change(line):
        line |= {"metrics": ["pass@1"], "pass@1": line.pop("exact_match")}

    with pytest.raises(SteelyardError, match=r"\['pass@1'\], are not known"):
        rescore(file := lm_eval_log(tmp_path, "names", change))
    assert grades(rescore(file, grader="text"), "custom_text") == {"prompt 0": "10"}


def test_a_template_that_reorders_the_options_gives_no_consistency(tmp_path):
    def reverse(line):
        asked = line["arguments"]["gen_args_0"]
        asked["arg_0"] = "\n".join(line["doc"]["choices"][::-1])
        line["target"] = "DCBA"[line["doc"]["answer"]]
        line["resps"] = [[line["target"]]]

    lm_eval_log(tmp_path, "capitals_plain", lambda line: None)
    lm_eval_log(tmp_path, "capitals_hurried", reverse)
    result = rescore(tmp_path)
    assert grades(result, "custom") == {"prompt hurried": "1111", "prompt plain": "1110"}
    assert "custom/consistency" not in result.scores


@pytest.mark.parametrize("source", [INSPECT / "choices", INSPECT / "epochs.eval", LM_EVAL])
def test_the_export_of_a_log_gives_its_scores(tmp_path, source):
    quiz.quietly(robustness.export, source, tmp_path / "replies.csv")
    assert rescore(tmp_path / "replies.csv").scores == rescore(source).scores
