"""Users' questions and answer keys, in the forms that people write them."""

from pathlib import Path

import openpyxl
import pytest

from steelyard.core import SteelyardError
from steelyard.robustness.data import load_data
from tests.support import quiz

CASES = Path(__file__).parents[1] / "cases"
WANTED = [("Sky?", ("red", "blue", "green"), "B"), ("Blood?", ("red", "blue"), "A")]


@pytest.mark.parametrize(
    "text",
    [
        "question,A,B,C,answer\nSky?,red,blue,green,B\nBlood?,red,blue,,A",
        "Quiz\n\nQuestion;Option A;Option B;Option C;Correct answer\n"
        "Sky? ; red;blue;green;(b)\n;;;;\nBlood?;red;blue;;a.",
        "question,choice_1,choice_2,choice_3,key\nSky?,red,blue,green,Blue\nBlood?,red,blue,,red",
        "question,option0,option1,option2,label\nSky?,red,blue,green,1\nBlood?,red,blue,,0",
        "question,options,answer_number\nSky?,red|blue|green,2\nBlood?,red | blue,1.0",
        "question,options,answer\nSky?,A) red;B) blue;C) green,B) blue\nBlood?,a. red;b. blue,red",
        "question,choices,answer\nSky?,\"['red', 'blue', 'green']\",B\nBlood?,['red' 'blue'],A",
        'question,options,answer\nSky?,"red\nblue\ngreen",Option B\nBlood?,"[""red"",""blue""]",A',
    ],
)
def test_delimited_forms(read, text):
    assert read(text) == WANTED


@pytest.mark.parametrize(
    "shape",
    [
        list,
        lambda options: dict(reversed(list(zip("ABC", options, strict=False)))),
        lambda options: {"text": options, "label": list("ABC"[: len(options)])},
        lambda options: [{"text": option} for option in options],
        lambda options: {"text": options[::-1], "label": list("ABC"[: len(options)])[::-1]},
        lambda options: [{"text": o, "label": k} for k, o in enumerate(options)][::-1],
    ],
)
def test_json_forms(read, shape):
    assert (
        read([{"question": q, "choices": shape(o), "answerKey": a} for q, o, a in WANTED]) == WANTED
    )


def test_a_workbook_with_numbers_for_options(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Question", "A", "B", "Answer"], ["Half of 5?", 2.5, 10, 2.5], ["0?", 7, 0, "B"]]:
        book.active.append(row)
    book.save(tmp_path / "quiz.xlsx")
    (found,) = load_data(tmp_path / "quiz.xlsx").sets
    assert [(q.options, q.gold) for q in found.questions] == [
        (("2.5", "10"), "A"),
        (("7", "0"), "B"),
    ]


def test_the_right_answer_is_shuffled_among_distractors(read):
    rows = [
        {"question": "?", "correct": f"r{i}", "distractor1": "x", "distractor2": "y"}
        for i in range(30)
    ]
    found = read(rows)
    assert all(o["ABC".index(gold)] == f"r{i}" for i, (_, o, gold) in enumerate(found))
    assert {gold for *_, gold in found} == set("ABC")


def test_an_initial_is_not_a_label(read):
    ((_, options, _),) = read("question,A,B,answer\nWhich?,E. coli,B. subtilis,A")
    assert options == ("E. coli", "B. subtilis")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,A,B,C,answer\nq,x,y,z,1\nq,x,y,z,2", "line 2: .*answer_index or answer_number"),
        ("question,A,B,answer\nq,B,A,A", "line 2: .*answer_letter or answer_text"),
        ("question,A,B,answer\nq,x,y,A\nq,x,y,C", "line 3: 'answer' is 'C', .* of the 2 options"),
        ("question,A,B,answer\nq,x,y,x\nq,x,y,z", "line 3: 'answer' is 'z', .*option's text"),
        ("question,A,B,answer\nq,x,x,x", "line 2: 'answer' is 'x'"),
        ("question,A,B,answer\nq,x,y,A\nq,x,y,", "line 3: 'answer' is missing"),
        ("question,A,B,answer\nq,x,y,A\n,x,y,A", "line 3: 'question' is missing"),
        ("question,A,B,C,answer\nq,x,,z,A", "line 2: the option 'B' is empty"),
        ("question,A,B,answer\nq,x,,A", "line 2: the option 'B' is empty"),
        ("question,A,B,D,answer\nq,x,y,z,A", "a column 'D' but none for 'C'"),
        ('question,options,answer\nq,"1,000, 2,000",A', "line 2: 'options' should be a list"),
        ("question,options,answer\nq,['x'],A", "line 2: 'options' should hold 2 to 26 options"),
        ("question,answer\nq,B", "holds letters, but no column holds options"),
        ("question,A,B\nq,x,y", "has no column 'answer'"),
        ("query,choices,gold\nq,x|y,[2]", "line 2: 'gold' should be a position from 0 to 1"),
        ("problem,solution,level,type\nq,five,1,Algebra", "line 2: 'solution' has no"),
    ],
)
def test_a_bad_or_ambiguous_row_is_named(read, text, message):
    with pytest.raises(SteelyardError, match=message):
        read(text)


def test_numbered_answers_are_options(read):
    assert read((CASES / "questions_other_option_columns.csv").read_text()) == [
        ("Which city is in Norway?", ("Oslo", "Rome", "Lima"), "A"),
        ("Which is a fruit?", ("Oak", "Iron", "Pear"), "C"),
    ]


STORY = "Tom went to the market on Monday and came home with {} pears"


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("question,Antwort 1,Antwort 2,answer\nSky?,red,blue,2", "'Antwort 1', 'Antwort 2'"),
        ("question,answer,endingA,endingB\nSky?,blue,red,blue", "'endingA', 'endingB'"),
        ("question,first,second,answer\nSky?,red,blue,blue", "'first', 'second'"),
        ("question,left,right,answer\nSky?,red,blue,B", "'left', 'right'"),
        ("question,answer,Auswahl\nSky?,1,red|blue", "'Auswahl'"),
        ("question,answer,incorrect_answers\nSky?,blue,red|green", "'incorrect_answers'"),
        ("question,option,correct\nSky?,red,0\nSky?,blue,1", "'option'"),
        ("question,A,B,Option C,answer\nSky?,red,blue,green,B", "'Option C'"),
        ("question,A,B,E,answer\nSky?,red,blue,green,B", "'E'"),
        ("question,A,B,answer,article\nWho?,Al,Jo,B,Jo did it.", "'article'"),
        ("question,answer,answers\nSky?,blue,red|blue", "'answers'"),
        ("question,answer,image\nHow many?,2,cats.png", "'image'"),
        ("instruction,input,answer\nAdd these up.,1 2,3", "'instruction'"),
        (f"Lage,question,answer\n{STORY.format(2)},All?,2\n{STORY.format(3)},All?,3", "'Lage'"),
        ("question,answer,tolerance\nPi?,3.14,0.01", "'tolerance'"),
        ("question,answer,exclude\n1+1?,3,yes\n1+2?,3,", "'exclude'"),
        ("problem,solution,level,type,context\nx?,\\boxed{1},1,Algebra,Let x be 1.", "'context'"),
    ],
)
def test_a_column_that_could_change_the_questions_is_named(read, text, names):
    with pytest.raises(SteelyardError, match=f"line 2: {names} would not be read"):
        read(text)


@pytest.mark.parametrize("options", [{}, {"A": 7, "B": "9", "C": 8}], ids=["value", "choice"])
def test_columns_that_only_describe_a_question_are_passed_over(read, options):
    def remarks(n):
        return {
            "Source": STORY.format(n),
            "chapter": f"Sums {n}",
            "checked_by": "Al",
            "points": n,
            "operand1": 4,
            "operand2": n,
            "hint1": "Count on.",
            "hint2": "Use your fingers.",
            "tags": ["sums", "9"],
            "system": "decimal",
            "Note on the passage": "There is none.",
            "created": "2024-05-01 10:00",
        }

    plain = [{"question": f"4 + {n}?", **options, "answer": str(4 + n)} for n in (3, 5)]
    extra = [
        remarks(n) | row | {"why": STORY.format(n)} for n, row in zip((3, 5), plain, strict=True)
    ]
    assert read(extra) == read(plain)


PROSE = "Tom keeps two goats and a hen in the yard behind his house."


@pytest.mark.parametrize(
    ("names", "first", "second"),
    [
        ("Lesetext", PROSE, PROSE.upper()),
        ("Anweisung", PROSE, PROSE),
        ("case_description", PROSE, PROSE.upper()),
        ("code", "print(1+1)", "print(2-1)"),
        ("word1,word2", "red,dog", "cat,blue"),
        ("first,second", "red,blue", "red,green"),
    ],
)
def test_a_passage_or_options_after_the_answer_are_named(read, names, first, second):
    with pytest.raises(SteelyardError, match=f"'{names.split(',')[0]}'.* would not be read"):
        read(f"question,answer,{names}\nThis one?,2,{first}\nThat one?,1,{second}")


@pytest.mark.parametrize("name", ["why", "Erklärung", "question_de", "model_output", "subtopic"])
def test_other_prose_and_a_count_of_options_are_passed_over(read, name):
    header = f"question,A,B,C,answer,num_options,{name}"
    rows = f"Sky?,red,blue,green,B,3,{PROSE}\nBlood?,red,blue,,A,2,{PROSE.upper()}"
    assert read(f"{header}\n{rows}") == WANTED


def test_the_right_answer_goes_before_someones_answer(read):
    assert read("question,answer,correct_answer\n1+1?,3,2") == [("1+1?", (), "2")]


@pytest.mark.parametrize(
    "extra",
    [",Total,7", "TOTAL:,,7", "Total,2,7", "3,Grand total,7", ",Summe,7\n,Average,3.5", "1,1+1?,2"],
)
def test_totals_and_a_repeated_row_are_no_questions(read, extra):
    found = read(f"id,question,answer\n1,1+1?,2\n2,2+3?,5\n{extra}")
    assert found == [("1+1?", (), "2"), ("2+3?", (), "5")]


def test_a_question_may_ask_for_a_total(read):
    assert read("passage,question,answer\n3 and 4,Total,7") == [("3 and 4\n\nTotal", (), "7")]


def test_a_model_that_writes_points_is_right_on_a_key_with_commas(workplace):
    replies = {"half of 5?": "2.5", "eighth": "0.125", "2469": "1234.5"}
    model = quiz.Scripted(lambda p: next(f"\\boxed{{{v}}}" for k, v in replies.items() if k in p))
    result = quiz.run(model, CASES / "maths_decimal_comma.csv")
    assert result.scores["custom_math/accuracy"].value == 1


def answer_key(separator, answers):
    rows = [f'q{n}{separator}"{answer}"' for n, answer in enumerate(answers)]
    return "\n".join([f"question{separator}answer", *rows])


@pytest.mark.parametrize(
    ("separator", "answers", "golds"),
    [
        (";", ["2,5", "-3,75", "7"], ["2.5", "-3.75", "7"]),
        (";", ["2,5", "1,250", "1.250", "(1,5; 2)"], ["2.5", "1.250", "1250", "(1.5; 2)"]),
        (",", ["2,5", "0,125", "x = 1,5", "(1,2)"], ["2.5", "0.125", "x = 1.5", "(1,2)"]),
        ("\t", ["12,5 %", "3,50 €", "1 234,5", "2{,}5"], ["12.5 %", "3.50 €", "1234.5", "2.5"]),
        (",", ["1,250", "18", "2.5", "1.250"], None),
        (";", ["1,250", "2.5"], None),
        (",", ["2,5", "1,-2", "0.5", "\\frac12"], None),
    ],
)
def test_the_decimal_mark_is_the_one_that_the_key_shows(read, separator, answers, golds):
    assert [gold for *_, gold in read(answer_key(separator, answers))] == (golds or answers)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (answer_key(",", ["2,5", "3"]), "'2,5', which could be one number or two"),
        (answer_key(";", ["2,5", "1.5"]), "'2,5', which could be one number or two"),
        (answer_key(";", ["1.250", "3"]), "'1.250', whose mark could set off"),
        (answer_key(",", ["1,250", "0,125", "0.5"]), "'1,250', whose mark could set off"),
        (answer_key(",", ["['4', '-4']"]), "should be one answer"),
        (answer_key(",", ["1", "#DIV/0!"]), "line 3: 'answer' is '#DIV/0!', which is no answer"),
        (answer_key(",", ["(1,2)", "(3)"]), "line 3: .*could be a negative number. Write -3 or 3"),
        (answer_key(",", ["2.5-"]), "Write -2.5 or 2.5"),
        ("question,answer_index\nq,1", "holds positions, but no column holds options"),
        ("question,answer\nq,1\nq,2", "line 3: the same question has another answer"),
        ('query,choices,gold\nq,x|y,"[0, 1]"', "'gold' should be a position"),
    ],
)
def test_a_key_that_could_mean_two_things_is_refused(read, text, message):
    with pytest.raises(SteelyardError, match=message):
        read(text)


def test_a_problem_takes_the_value_of_a_worked_solution(read):
    rows = ["18", "9 + 9 = 18\n#### 18", "Twice nine is $\\boxed{18}$."]
    assert read([{"question": "?", "solution": row} for row in rows]) == [("?", (), "18")] * 3
