import pytest

from steelyard.core.errors import SteelyardError
from steelyard.robustness.answers import choice, upstream
from steelyard.robustness.answers.choice import read_choice
from tests.robustness.answers.choice_forms import FORMS
from tests.support.answers import read_lines

CASES = [(response, letter) for letter, responses in FORMS.items() for response in responses]
CITIES = ["London", "A city on the Seine", "Rome", "St. Ives"]


@pytest.mark.parametrize(("response", "letter"), CASES)
def test_forms(response, letter):
    assert read_choice(response, 10) == letter


def test_the_short_cut_changes_no_reading(monkeypatch):
    endings = ["The best answer is (B).", "So the answer is: **I**", "Thus, the final answer is A"]
    responses = [f"{response}\n{ending}" for response, _ in CASES for ending in endings]
    assert all(map(choice._usual_ending, responses))
    quick = [read_choice(response, 10) for response in responses]
    monkeypatch.setattr(choice, "_usual_ending", lambda text: None)
    assert [read_choice(response, 10) for response in responses] == quick


def test_a_letter_past_the_options_is_no_answer():
    assert read_choice("The best answer is E.", 4) is None
    assert read_choice("The best answer is B.\nThe best answer is E.", 4) == "B"
    assert read_choice(None, 4) is None


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("The best answer is Rome.", "C"),
        ("The best answer is **St. Ives**.", "D"),
        ("The best answer is A city on the Seine", "B"),
        ("The best answer is A London", "A"),
        ("rome", "C"),
        ("The best answer is A: Rome", "A"),
        ("The best answer is Rome or London.", None),
        ("Rome is a city.", None),
    ],
)
def test_an_option_can_be_quoted(response, letter):
    assert read_choice(response, 4, options=CITIES) == letter


@pytest.mark.parametrize(
    ("labels", "response", "letter"),
    [
        ("numeral", "The best answer is 10.", "J"),
        ("numeral", "The best answer is (3) because", "C"),
        ("numeral", "2: Rome", "B"),
        ("numeral", "The best answer is B.", "B"),
        ("numeral", "The best answer is 3.5", None),
        ("numeral", "The best answer is 3 apples", None),
        ("numeral", "The best answer is 1 or 2", None),
        ("roman", "The best answer is I.", "A"),
        ("roman", "The best answer is **VIII**", "H"),
        ("roman", "The best answer is II or IV", None),
        ("letter", "The best answer is 3.", None),
    ],
)
def test_other_labels(labels, response, letter):
    assert read_choice(response, 10, labels=labels) == letter


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        (("A", 0), {}, "1 to 26 options, not 0"),
        (("A", 3), {"options": CITIES}, "there are 4 options"),
        (("A", 4), {"labels": "greek"}, "not 'greek'"),
        ((b"A", 4), {}, "text or None"),
    ],
)
def test_bad_arguments_are_named(arguments, keywords, message):
    with pytest.raises(SteelyardError, match=message):
        read_choice(*arguments, **keywords)


@pytest.mark.parametrize("unit", [" ", "*", "(", "\\boxed{", "answer is ", "A or ", "A\nB\n"])
def test_a_response_caught_in_a_loop(unit):
    loop = unit * (100_000 // len(unit))
    assert read_choice(f"The best answer is C.\n\n{loop}", 4) == "C"


@pytest.mark.parametrize(
    ("response", "options_format", "read"),
    [
        ("So the best answer is (c).\nDone", "{letter}", "C"),
        ("The best answer is a guess", "{letter}", "A"),
        ("Well, the best answer is: C", "{letter}", "WELL"),
        ("c.\n", "{letter}", "C.\n"),
        ("The best answer is 10", "{numeral}", "J"),
        ("The best answer is iv.", "{roman_numeral}", "D"),
        ("The best answer is 4", "{roman_numeral}", "4"),
    ],
)
def test_upstream_reading(response, options_format, read):
    assert upstream.read_choice(response, options_format) == read


def test_real_responses(shared):
    rows = read_lines(shared / "expected/score" / "mcq_real.jsonl")
    clear = [row for row in rows if row["clear"]]
    right = sum(read_choice(r["response"], len(r["options"])) == r["published_pred"] for r in clear)
    assert right >= 0.99 * len(clear) > 0
    for row in rows:
        assert upstream.read_choice(row["response"], "{letter}") == row["upstream"]


def test_hard_forms(shared):
    for row in read_lines(shared / "expected/score" / "mcq_forms.jsonl"):
        assert read_choice(row["response"], row["n_options"]) == row["right"]
        assert upstream.read_choice(row["response"], "{letter}") == row["upstream"]
