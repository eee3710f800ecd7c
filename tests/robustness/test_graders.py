import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from steelyard import robustness
from steelyard.core import SteelyardError
from steelyard.robustness import graders
from steelyard.robustness.graders import dataset_for, load_grader, with_grader
from steelyard.robustness.marks import Judge, ReplyText, Responses, mark
from steelyard.robustness.questions import Question, QuestionSet
from steelyard.robustness.variants import Template, Variant
from tests.support import quiz

PLAIN = Variant("prompt", "0", Template("{question}"))
# The right option, Oslo, is shown as C.
MOVED = Variant("choice_order", "C", Template("{question}{options}", "\n{letter}: {option}"))
CAPITAL = "What is the capital of Norway?"


def one(gold="Oslo", dataset="custom_text", grader=None, text=CAPITAL, **fields):
    question = Question("q", "s", text, gold, gold, **fields)
    return with_grader(QuestionSet.whole(dataset, [question]), grader)


def cities(grader=None):
    return one("A", "custom", grader, options=("Oslo", "Bergen", "Molde"))


def marked(questions, *replies, protocol="corrected", variant=PLAIN):
    """The grades of the replies, and how many pairs of them agree."""
    row = [ReplyText(reply, False) for reply in replies]
    (marks,) = mark(Responses(questions, [variant] * len(row), [row]), protocol).values()
    return marks.grades[0], marks.agreeing[0]


def test_most_keys_or_the_grader_choose_the_dataset():
    assert dataset_for(["Oslo", "Lima", "1969"]) == "custom_text"
    assert dataset_for(["Oslo", "x+y", "12"]) == "custom_math"
    assert dataset_for(["12"], "Text") == "custom_text"
    assert dataset_for(["Oslo"], "maths") == "custom_math"


@pytest.mark.parametrize("protocol", ["corrected", "upstream"])
def test_aliases_agree_and_so_do_wrong_answers_in_other_words(protocol):
    replies = ["Oslo", "It is Christiania.", "It is Bergen.", "The capital of Norway is bergen"]
    replies += ["Molde", "Oslo or Bergen", "Oslo or Bergen"]
    assert marked(one(aliases=("Christiania",)), *replies, protocol=protocol) == ("11000??", 2)


def test_each_key_of_a_mixed_column_is_graded_as_suits_it():
    assert marked(one("Oslo", "custom_math"), "It is Oslo.", r"\boxed{\text{Oslo}}") == ("11", 1)
    assert marked(one("1969"), "It was in July 1969.", "In 1968.", "1968") == ("100", 1)
    assert marked(one("x+y"), "The answer is y + x.", r"\boxed{xy}") == ("10", 0)
    assert marked(one("12", "custom_math", aliases=("-12",)), "12", r"\boxed{-12}") == ("11", 1)


def test_a_number_in_one_sentence_counts_except_in_scores_own_mathematics():
    replies = ["The sum of 12 and 30 is 42.", "It is 42", "It might be 42.", "It is 42. Next we"]
    assert marked(one("42", "custom_math"), *replies) == ("11??", 1)
    assert marked(one("42", "math"), *replies) == ("????", 0)
    assert marked(one("Oslo", "math"), "It is Oslo.")[0] != "1"


def test_the_built_in_graders_can_be_chosen():
    assert marked(one(grader="math"), "It is Oslo.", r"\boxed{Oslo}")[0] == "01"
    assert marked(one("1969", "custom_math", "text"), "In 1969. It was July.")[0] == "1"
    assert marked(one("B", grader="choice"), "The answer is (B).", "C", "B or C") == ("10?", 0)


def test_a_pattern_finds_the_answer_and_the_key_says_how_it_is_compared():
    pattern = r"=> (.+)"
    replies = ["=> Bergen\n=> the oslo", "=> Bergen", "<think>=> Oslo</think>Oslo"]
    assert marked(one(grader=pattern), *replies) == ("10?", 0)
    assert marked(one("0.5", "custom_math", pattern), "=> 1/2", "=> 2", "=> 2.0") == ("100", 1)
    assert marked(cities(pattern), "=> C", "=> c", "=> Oslo", "=> A", variant=MOVED) == ("1110", 3)
    assert marked(one(grader=r"(So|Thus) (?P<answer>\w+)"), "So Oslo")[0] == "1"
    assert marked(one(grader=re.compile(r"oslo|bergen", re.I)), "OSLO, maybe")[0] == "1"


def test_a_pattern_that_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(graders, "_PATTERN_SECONDS", 0.01)
    with pytest.raises(SteelyardError, match="took over"):
        marked(replace(one(), grader=r"(a|aa)+$"), "a" * 60 + "!")


@pytest.mark.parametrize(
    ("questions", "grader", "message"),
    [
        (one(), "txt", "Did you mean 'text'"),
        (one(), "Answer: (.+", "not a regular expression"),
        (one(), "(a{9999}){9999}", "too many fixed repeats"),
        (one(), "absent.py:grade", "no file absent.py"),
        (one(), "grade.py", "Name the function too"),
        (one(), 3, "not 3"),
        (one(), lambda reply, gold: True, "by name: answer, aliases"),
        (one(), "choice", "needs options"),
        (cities(), "text", "without options"),
        (one("3", "math"), "text", "your own questions"),
    ],
)
def test_a_grader_that_does_not_fit_is_refused(questions, grader, message):
    with pytest.raises(SteelyardError, match=message):
        with_grader(questions, grader)


def test_what_a_function_may_return():
    replies = ["oslo 1", "oslo 2", "It is Bergen.", "Bergen", ""]
    first_word = one(grader=lambda reply: reply.split()[0] if reply != "Bergen" else None)
    assert marked(first_word, *replies) == ("110??", 1)
    verdict = one(grader=lambda reply, answer: answer.lower() in reply)
    assert marked(verdict, *replies) == ("1100?", 2)
    both = one(grader=lambda reply: (reply[-1], reply[-1].isdigit()))
    assert marked(both, *replies) == ("1100?", 0)


def test_a_function_sees_the_options_as_they_were_shown():
    questions = cities(lambda reply, answer, options: options["ABC".index(answer)] == reply)
    assert marked(questions, "Oslo", "Molde", variant=MOVED)[0] == "10"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda reply: {}[reply], r"failed on the reply 'Oslo' to question 'q' \(KeyError, line"),
        (lambda reply: 0.5, "returned 0.5 for the reply 'Oslo'"),
        (lambda reply: 1, "returned 1 for"),
    ],
)
def test_a_function_that_fails_is_named_with_the_reply(function, message):
    with pytest.raises(SteelyardError, match=message):
        marked(one(grader=function), "Oslo")


GRADER = """
from pathlib import Path
Path("ran").touch()

def grade(reply, answer):
    if Path("broken").exists() and answer == "Lima":
        raise OSError("the judge is down")
    with open("calls", "a") as calls:
        calls.write(".")
    return answer == "Oslo"
"""


def test_a_functions_verdicts_are_kept_and_a_stored_run_runs_no_code(workplace):
    rows = [{"question": CAPITAL, "answer": "Oslo"}, {"question": "Peru's?", "answer": "Lima"}]
    data, calls = quiz.write(workplace / "rows.jsonl", rows), Path("calls")
    Path("grade.py").write_text(GRADER)

    def run():
        return quiz.run(lambda prompt: "Hm", data, grader="grade.py:grade", out="run")

    def accuracy(result):
        return result.scores["custom_text/accuracy"].value

    Path("broken").touch()
    with pytest.raises(SteelyardError, match="the judge is down"):
        run()
    with pytest.raises(SteelyardError, match="name the function again with --grader"):
        quiz.quietly(robustness.rescore, "run")
    Path("broken").unlink()
    result = run()
    assert (accuracy(result), calls.read_text()) == (0.5, "..")
    assert result.provenance.settings["grader"] == load_grader("grade.py:grade")

    Path("ran").unlink()
    assert accuracy(quiz.quietly(robustness.rescore, "run")) == 0.5
    plan = json.loads(Path("run/run.json").read_text())
    assert accuracy(quiz.quietly(robustness.rescore, "run", grader="text")) == 0
    plan["parts"][0]["questions"]["grader"] = "grade.py:grade"
    Path("run/run.json").write_text(json.dumps(plan))
    assert accuracy(quiz.quietly(robustness.rescore, "run")) == 0  # it is only a pattern there
    assert not Path("ran").exists()

    run()  # a finished run is graded afresh, since what the function imports may have changed
    assert calls.read_text() == "...."


@pytest.mark.parametrize(
    ("questions", "variant", "reply"),
    [
        (cities(), MOVED, "<think>C?</think>C is cold. The answer is **«C»**. A and C differ."),
        (cities(), MOVED, "A city, then. The answer is «Oslo»."),
        (one("0.5", "custom_math"), PLAIN, r"Try \frac12. So $\boxed{«\frac12»}$."),
        (one("5", "custom_math"), PLAIN, "5 + 0 = 5. The answer is «5». It took 15 steps."),
        (one(), PLAIN, "Is it Oslo? The answer is **«Oslo»**."),
        (one(), PLAIN, "It is «New  York», not Oslo."),
        (one(grader=r"=> (\w+)"), PLAIN, "<think>=> Oslo</think>\n=> «Oslo», Oslo"),
        (one(), PLAIN, "Oslo or Bergen"),
    ],
)
def test_the_answer_is_located(questions, variant, reply):
    judge = Judge(questions, "corrected")
    text = ReplyText(re.sub("[«»]", "", reply), False)
    expected = (reply.index("«"), reply.index("»") - 1) if "«" in reply else None
    assert judge.locate(text, questions.questions[0], variant) == expected
