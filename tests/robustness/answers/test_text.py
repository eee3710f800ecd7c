import random

import pytest

from steelyard.core import SteelyardError
from steelyard.robustness import grade_text
from steelyard.robustness.answers.phrases import read_text
from steelyard.robustness.answers.wording import is_verbal, same_text
from tests.robustness.answers.text_forms import CASES, NO_ANSWER, NORWAY, STATEMENTS


@pytest.mark.parametrize("question", [NORWAY, ""])
@pytest.mark.parametrize("city", ["Oslo", "Bergen"])
def test_a_wrong_answer_is_read_as_a_right_one_is(question, city):
    replies = [form.format(city, city, city) for form in STATEMENTS]
    read = {reply: read_text(reply, ["Oslo"], question) for reply in replies}
    assert {r: found for r, found in read.items() if found != (city, city == "Oslo")} == {}


def test_hedges_denials_and_echoes_are_no_answer():
    assert [reply for reply in NO_ANSWER if read_text(reply, ["Oslo"], NORWAY)] == []
    assert [reply for reply in NO_ANSWER if grade_text(reply, "Oslo")] == []


def test_a_word_of_the_question_can_be_the_wrong_answer():
    assert read_text("It is 7.", ["28"], "What is 7 plus 21?") == ("7", False)


def test_grades():
    def grade(reply, keys, question):
        gold, *aliases = keys.split("|")
        return grade_text(reply, gold, aliases=aliases, question=question)

    misgraded = [
        (keys, reply)
        for question, keys, right, others in CASES
        for reply in (*right, *others)
        if grade(reply, keys, question) != (reply in right)
    ]
    assert misgraded == []


def test_keys_of_words_are_told_from_mathematics():
    words = ["Oslo", "three", "C++", "no", "20 July 1969", "St. Louis", "H2O", "Fe", "R2-D2"]
    maths = ["x+y", "ab", "pi", "2 km", "12", "3/4", "sin x", "no solution", "alpha + beta"]
    maths += ["12 apples", "3 Newtons", r"\text{even}", "(1,2)", "1 and 2"]
    assert [key for key in [*words, *maths] if is_verbal(key)] == words


def test_wrong_answers_are_compared_as_keys_are():
    assert same_text("the Congo River", "congo")
    assert same_text("Marlowe", "Christopher Marlowe", "Who wrote Hamlet?")
    assert same_text("No", "false")
    assert not same_text("York", "New York", "Which city is it?")


def test_a_loop_hides_no_answer():
    assert grade_text("The answer is Oslo. " * 300, "Oslo")
    assert grade_text("a" * 1_000_000 + "\nThe answer is Oslo.", "Oslo")
    assert not grade_text("Oslo or Bergen, " * 300, "Oslo")


def test_bad_arguments():
    assert not grade_text(None, "Oslo")
    assert grade_text("In 1969.", 1969)
    assert grade_text("Christiania", "Oslo", aliases="Christiania")
    with pytest.raises(SteelyardError, match="should be text"):
        grade_text("Oslo", " ")


def test_any_jumble_of_words_is_read_without_an_error():
    draw = random.Random(0)
    cases = [(q, keys.split("|"), " ".join([*yes, *no]).split(" ")) for q, keys, yes, no in CASES]
    marks = [*",.()?:-/\n", "'s", "of", "the", "and", "or", "answer is", r"\boxed{", "than"]
    for _ in range(600):
        question, keys, words = draw.choice(cases)
        reply = " ".join(
            draw.choice(draw.choice([words, marks])) for _ in range(draw.randint(1, 9))
        )
        found = read_text(reply, keys, draw.choice([question, ""]))
        assert found is None or found.text
