import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import pytest

from steelyard.core.errors import SteelyardError
from steelyard.robustness.answers import algebra, maths, upstream
from steelyard.robustness.answers.maths import grade_math, math_gold, read_math, same_math
from tests.robustness.answers.maths_forms import DIFFERENT, RESPONSES, SAME
from tests.support.answers import read_lines

PROTOCOLS = pytest.mark.parametrize("protocol", [maths, upstream], ids=["ours", "upstream"])


@pytest.mark.parametrize(("a", "b"), SAME)
def test_same(a, b):
    assert same_math(a, b)


@pytest.mark.parametrize(("a", "b"), DIFFERENT)
def test_different(a, b):
    assert not same_math(a, b)


@pytest.mark.parametrize(("response", "answer"), RESPONSES)
def test_reading(response, answer):
    assert read_math(response) == answer


def test_no_answer_is_the_same_as_nothing():
    assert not any(same_math(a, b) for a, b in [(None, None), ("", ""), (None, "1"), ("1", " ")])
    assert not grade_math(None, "1")


def test_gold_keeps_what_upstream_loses():
    solution = r"So $\boxed{\sqrt2x}$."
    assert math_gold(solution, "?") == r"\sqrt2x"
    assert upstream.math_gold(solution, "?") == r"\sqrt{2x}"
    assert math_gold(r"\boxed{0.5}, or \boxed{\frac12}", "?") == "0.5"
    assert math_gold(r"It is $\boxed 9$.", "?") == "9"
    assert upstream.math_gold(r"\boxed{y = 2}", "Find y.") == "2"
    assert upstream.math_gold(r"\boxed{y = 2}", "Find the equation.") == "y=2"


@PROTOCOLS
def test_gold_of_several_boxes_or_none(protocol):
    solution, fixes = r"\boxed{1} and \boxed{2}", [{"problem": "Add them.", "answer": "3"}]
    assert protocol.math_gold(solution, "List them.", fixes) == "1, 2"
    assert protocol.math_gold(solution, "Add them.", fixes) == "3"
    with pytest.raises(SteelyardError, match=r"'List them\.' has no"):
        protocol.math_gold("The answer is 3.", "List them.", fixes)


# The verdicts are those of lm-eval 0.4.13.
@pytest.mark.parametrize(
    ("prediction", "reference", "verdict"),
    [
        ("500", "5", True),
        ("65535", "65536", True),
        ("1,2", "12", True),
        (r"\frac{1}{23}", r"\frac{12}{3}", True),
        ("[1,2)", "[1,2]", True),
        ("2^3", "1", True),
        ("2^3", "8", False),
        ("2^{3}", "8", True),
        (r"2.5 \text{ million}", "2500000", False),
        ("x = 5", "5", False),
        ("2, 1", "1, 2", False),
        ("3.14159", r"\pi", False),
        ("3.14159", "pi", True),
        ("1.41421", r"\sqrt2", True),
        ("1+x^2", "x^2+1", True),
        ("(x+1)^2", "x^2+2x+1", True),
        ("x(x+1)", "x^2+x", False),
        ("(1+i)^2", "2i", False),
        ("abc", "cba", False),
        (r"\sqrt[3]{-8}", "-2", False),
        (r"1\,000", "1000", True),
        (r"1\frac{1}{2}", "1.5", True),
        ("5!", "120", True),
        ("19+", "19", True),
        (r"\frac{1}{2}.", "0.5", True),
        (r"\mathbf{42}", "42", False),
        ("101_2", "101", True),
        ("Interval.Ropen(1,2)", "[1,2.0)", True),
        ("", "", True),
        (None, None, False),
        ("1", None, False),
    ],
)
def test_upstream_verdicts(prediction, reference, verdict):
    assert upstream.same_math(prediction, reference) is verdict


@PROTOCOLS
def test_text_is_never_run(protocol, tmp_path):
    witness = tmp_path / "written"
    assert not protocol.same_math(f"open({str(witness)!r},'w').write('ab')", "2")
    assert not witness.exists()
    assert not protocol.same_math("len([1,2,3])", "3")


@PROTOCOLS
@pytest.mark.parametrize(
    "answer",
    [
        "9^{9^{9^{9^9}}}",
        "9**9**9**9",
        "(10^{9})!",
        "((9!)!)!",
        "f(" + "9**9999," * 100 + "1)",
        "e^{e^{e^{e^{9}}}}",
        r"\sin(10^{30000})",
        r"\binom{10^{3000}}{10^{2999}}",
        "(" * 450 + "7" + ")" * 450 + "+",
        "{" * 100_000,
        "1 " * 50_000,
    ],
    ids=lambda answer: answer[:20],
)
def test_what_cannot_be_worked_out_is_refused_in_any_thread(protocol, answer):
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(protocol.same_math, answer, "5").result()
        assert pool.submit(protocol.same_math, answer[:900], answer[:900]).result()


@PROTOCOLS
def test_the_time_limit_holds_off_the_main_thread(protocol, monkeypatch):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(protocol.same_math, r"\sqrt{4004}", r"2\sqrt{1001}").result()
        monkeypatch.setattr(algebra, "SECONDS", -1)
        assert not pool.submit(protocol.same_math, r"\sqrt{4008}", r"2\sqrt{1002}").result()


def test_threads_do_not_disturb_each_other():
    pairs = [(rf"\ln({n}^2)", rf"2\ln {n}") for n in range(2, 200)]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(same_math, *zip(*pairs, strict=True)))


def test_grading_needs_neither_torch_nor_sympy():
    script = (
        "import sys; from steelyard.robustness.answers.maths import same_math\n"
        "print(same_math('sqrt(8)', '2sqrt(2)'), {'torch', 'sympy'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "True set()\n"


def test_hard_forms(shared):
    for row in read_lines(shared / "expected/score/math_forms.jsonl"):
        assert grade_math(row["response"], row["gold"]) == row["right_correct"]
        answer = upstream.read_math(row["response"])
        assert answer == row["upstream_extracted"]
        # Where lm-eval raises an error, the answer is wrong.
        assert upstream.same_math(answer, row["gold"]) == (row["upstream_correct"] is True)


def test_real_responses(shared):
    for row in read_lines(shared / "expected/score/math_real.jsonl"):
        # The source misses the one right answer to its problem 72.
        right = [False] * 7 + [True] if row["idx"] == 72 else row["published_correct"]
        gold = math_gold(row["solution"], row["problem"])
        assert [grade_math(response, gold) for response in row["responses"]] == right

        gold = upstream.math_gold(row["solution"], row["problem"])
        answers = list(map(upstream.read_math, row["responses"]))
        assert (gold, answers) == (row["upstream_gold"], row["upstream_extracted"])
        assert [upstream.same_math(one, gold) for one in answers] == row["upstream_correct"]
        agree = [upstream.same_math(*pair) for pair in combinations(answers, 2)]
        assert sum(agree) / len(agree) == pytest.approx(row["upstream_cr"])


def test_upstream_gold(shared):
    data = shared / "data/score"
    fixes = json.loads((data / "templates/math/to_be_fixed_questions.json").read_bytes())
    subjects = {path.stem: read_lines(path) for path in (data / "math").iterdir()}
    for wanted in read_lines(shared / "expected/score/math_gold.jsonl"):
        row = subjects[wanted["subject"]][wanted["row"]]
        gold = upstream.math_gold(row["solution"], row["problem"], fixes)
        assert gold == wanted["upstream_gold"]
