"""A team's own benchmark: its system messages, shots, paraphrases and free-text answers."""

import json
import re
from pathlib import Path

import pandas as pd
import pytest

from steelyard import robustness
from steelyard.core import SteelyardError
from steelyard.models.generation import Description
from steelyard.robustness.board import BOARD
from steelyard.robustness.data import load_data
from tests.support import quiz

pytestmark = pytest.mark.usefixtures("workplace")


def table(text, name="questions.csv"):
    Path(name).write_text(text)
    return name


def questions(text):
    (found,) = load_data(table(text)).sets
    return found.questions


def asked(data, script=lambda prompt: "A", **options):
    model = quiz.Scripted(script)
    result = quiz.run(model, data, stop_early=False, **options)
    return model.asked, result


def templates(*entries):
    return table(json.dumps(entries), "templates.json")


# System messages


def test_the_runs_the_templates_and_the_questions_system_messages_are_all_sent():
    data = table("question,answer,System\n1+1?,2,Count {on} fingers.\n1+2?,3,")
    wordings = templates("{question}", {"prompt": "So: {question}", "system": "You teach."})
    requests, result = asked(data, templates=wordings, tasks="prompt", system="Be {brief}.")
    assert [request.system for request in requests] == [
        "Be {brief}.\n\nCount {on} fingers.",
        "Be {brief}.\n\nYou teach.\n\nCount {on} fingers.",
        "Be {brief}.",
        "Be {brief}.\n\nYou teach.",
    ]
    again = quiz.quietly(robustness.rescore, result.details["folder"])
    assert again.details["datasets"]["custom_math"]["responses"] == 4


def test_a_system_column_of_tags_is_not_sent_and_a_note_says_so():
    data = load_data(table("question,answer,system\nBones in an ear?,3,nervous system"))
    assert data.sets[0].questions[0].system is None
    assert "name it system_prompt" in data.notes[0]
    assert questions("question,answer,System prompt\n1+1?,2,Be brief")[0].system == "Be brief"


def test_a_system_column_that_is_only_partly_tags_stops_the_run():
    with pytest.raises(SteelyardError, match="system_prompt"):
        questions("question,answer,system\n1+1?,2,Renal\n1+2?,3,Central nervous system")


def test_one_question_may_have_another_answer_under_another_system_message():
    found = questions("question,answer,system\n1+1?,2,Use base ten.\n1+1?,10,Use base two.")
    assert len({question.digest for question in found}) == 2


def test_a_board_ranks_a_run_only_with_those_that_were_asked_alike(sums):
    ways = [{}, {"system": "Be brief."}, {"system": "Be thorough."}, {"shots": 1}, {"shots": 2}]
    results = [asked(sums(3), tasks="choice-order", **way)[1] for way in ways]
    conditions = list(map(BOARD.conditions, results))
    assert len(set(conditions)) == len(ways)
    assert not any("brief" in text for text in conditions)


# Shots

BASES = [(1, "b", "two"), (2, "b", "two"), (3, "d", "ten"), (4, "d", "ten")]


def test_shots_are_turns_in_the_wording_and_labels_of_each_template():
    data = table("question,A,B,answer\nSky?,red,blue,B")
    shots = table("question,A,B,answer,working\nGrass?,red,green,B,It grows.", "shots.csv")
    wordings = templates(
        "{question}{options}\nSay: The best answer is <letter>",
        {"prompt": "{question}{options}", "options_format": " ({roman_numeral}) {option}"},
        {"prompt": "Q: {question}{options}", "reply": "ANSWER: {answer}"},
    )
    requests, _ = asked(data, templates=wordings, tasks="prompt", shots=1, shot_data=shots)
    assert [request.turns for request in requests] == [
        (
            (
                "Grass?\nA: red\nB: green\nSay: The best answer is <letter>",
                "It grows.\nThe best answer is B",
            ),
        ),
        (("Grass? (I) red (II) green", "It grows.\nII"),),
        (("Q: Grass?\nA: red\nB: green", "It grows.\nANSWER: B"),),
    ]


@pytest.mark.parametrize(
    "rows",
    [
        "question,A,B,answer\nSky?,red,blue,B",
        "question,answer\nHalf?,1/2",
        "question,answer\nUK?,London",
    ],
)
def test_a_model_that_replies_as_the_shots_do_is_right_under_every_starter_template(rows):
    class Imitator(quiz.Scripted):
        def generate(self, requests):
            for index, request in enumerate(requests):
                yield index, quiz.Response(request.turns[0][1])

    shots = table(re.sub(r"\w+\?", "Other?", rows), "shots.csv")
    data = table(rows.replace("answer\n", "answer,id\n") + ",7")
    result = quiz.run(Imitator(None), data, shots=1, shot_data=shots, tasks="prompt")
    assert set(quiz.values(result).values()) == {1}


def test_no_shot_is_the_scored_question_and_every_variant_has_the_same_ones(sums):
    requests, result = asked(sums(5), quiz.right, shots=4)
    for request in requests:
        shown = [quiz.number(user) for user, _ in request.turns]
        assert shown == [n for n in range(5) if n != quiz.number(request.prompt)]
    again = quiz.quietly(robustness.rescore, result.details["folder"])
    assert quiz.values(again) == quiz.values(result)


@pytest.mark.parametrize(
    "twin",
    [
        "9,  capital of NORWAY,Oslo,",
        "9,Norway's capital?,Oslo,",
        "9,Where is the Storting?,Oslo,Capital of Norway?",
        "1,Where is the Storting?,Oslo,",
        "9,Q: What's the capital city of **Nórway**? Be brief.,oslo.,",
        "9,Capital of Norway,Christiania,",
    ],
)
def test_the_scored_question_is_known_in_another_spelling_or_wording(twin):
    header = "id,question,answer,paraphrase\n"
    data = table(header + "1,Capital of Norway?,Oslo,Norway\u2019s capital?")
    shots = table(f"{header}{twin}\n7,Capital of Peru?,Lima,", "shots.csv")
    requests, _ = asked(data, shots=1, shot_data=shots, tasks="paraphrase")
    assert all("Peru" in request.turns[0][0] for request in requests)
    with pytest.raises(SteelyardError, match="has only 1 question other than"):
        asked(data, shots=2, shot_data=shots)


def test_the_scored_question_is_known_with_its_options_retyped():
    data = table("question,A,B,answer\nSky?,red,blue,B")
    shots = table("question,A,B,answer\nThe sky:,Blue.,Red.,A", "shots.csv")
    with pytest.raises(SteelyardError, match="has only 0 questions other than"):
        asked(data, shots=1, shot_data=shots)


def test_a_shared_id_and_a_common_answer_do_not_make_a_paraphrase():
    data = table("id,question,answer\n1,Is 7 prime?,yes\n2,Is 5 prime?,yes")
    shots = table("id,question,answer\n1,Is 3 prime?,yes\n2,Is 9 prime?,no", "shots.csv")
    requests, _ = asked(data, shots=2, shot_data=shots, tasks="non-greedy")
    assert {len(request.turns) for request in requests} == {2}


def test_shots_were_answered_under_the_questions_own_system_message():
    rows = [f"{n}+{n}?,{2 * n:{form}},Use base {base}." for n, form, base in BASES]
    requests, _ = asked(table("\n".join(["question,answer,system", *rows])), shots=1)
    assert all(("two" in r.system) == ("0" in r.turns[0][1]) for r in requests)


def test_questions_that_share_only_a_stem_are_shots_for_each_other():
    data = table("question,A,B,answer\nWhich is true?,1<2,2<1,A\nWhich is true?,4<3,3<4,B")
    requests, _ = asked(data, shots=1, tasks="non-greedy")
    assert all(("1<2" in r.prompt) != ("1<2" in r.turns[0][0]) for r in requests)


def test_shots_come_from_the_questions_subject_whatever_the_seed_or_limit(sums):
    data = sums(12, subject=lambda i: f"subject {i % 2}")
    whole, result = asked(data, shots=3, tasks="prompt")
    part, other = asked(data, shots=3, tasks="prompt", seed=5, limit=4, out="other")
    assert all(quiz.number(u) % 2 == quiz.number(r.prompt) % 2 for r in whole for u, _ in r.turns)
    assert set(part) < set(whole)
    assert other.provenance.settings["shots_hash"] == result.provenance.settings["shots_hash"]


def test_a_folder_of_shots_gives_its_validation_split_and_a_frame_is_taken_too():
    data = quiz.write(Path("set/test.jsonl"), quiz.rows(1)).parent
    quiz.write(data / "dev.jsonl", quiz.rows(8)[7:])
    for shots in (data, pd.DataFrame(quiz.rows(8)[7:])):
        requests, _ = asked(data, shots=1, shot_data=shots, out=type(shots).__name__)
        assert {quiz.number(request.turns[0][0]) for request in requests} == {7}


def test_a_model_without_a_chat_template_is_stopped_before_it_invents_a_question(sums):
    model = quiz.Scripted(quiz.right)
    model.describe = lambda: Description("base", chat_template=False)
    quiz.run(model, sums(2), shots=1, tasks="prompt")
    stop = model.asked[0].stop
    assert stop.is_decided("\nThe best answer is A\n\n")
    assert not stop.is_decided("\n\nFirst, add.\nThe best answer is A\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 2}, "--shots is 2, but .* has only 1 question other than 'What is 0"),
        ({"shot_data": "values.csv"}, "Say with --shots how many"),
        ({"shots": 1, "shot_data": "values.csv"}, "with options, and values.csv has none"),
        ({"tasks": "paraphrase"}, "needs other wordings"),
    ],
)
def test_what_cannot_be_asked_is_refused(sums, options, message):
    table("question,answer\n1+1?,2", "values.csv")
    with pytest.raises(SteelyardError, match=message):
        asked(sums(2), **options)


# Paraphrases

NORWAY = ("Capital of Norway?", "Norway's capital; what is it?", "Where is the Storting?")


@pytest.mark.parametrize(
    "text",
    [
        "question,Paraphrase 1,Paraphrase 2,answer\n{0},{1},{2},Oslo\nOf Peru?,,,Lima",
        "question,paraphrases,answer\n{0},{1}|{2},Oslo\nOf Peru?,,Lima",
        'question,answer,rewordings\n{0},Oslo,"[""{1}"", ""{0}"", ""{2}""]"\nOf Peru?,Lima,[]',
        "id,question,answer\n7,{0},Oslo\n8,Of Peru?,Lima\n7,{1},oslo\n7,{2},Oslo",
        "id,question,answer\n7,{0},Oslo\n7,{1},\n7,{2},\n8,Of Peru?,Lima",
        "id,paraphrase,question,key\n7,0,{0},Oslo\n7,1,{1},Oslo\n7,2,{2},Oslo\n8,0,Of Peru?,Lima",
        "id,question,paraphrase,answer\n7,{0},{1},Oslo\n7,{0},{2},Oslo\n8,Of Peru?,,Lima",
        "id,type,question,answer\n7,a,{0},Oslo\n7,b,{1},Oslo\n7,b,{2},Oslo\n8,a,Of Peru?,Lima",
    ],
)
def test_paraphrases_are_read_from_columns_or_from_rows_that_share_an_id(text):
    found = questions(text.format(*NORWAY))
    assert [(q.wordings, q.gold) for q in found] == [(NORWAY, "Oslo"), (("Of Peru?",), "Lima")]


def test_a_paraphrase_keeps_its_passage_and_may_list_the_options_in_another_order():
    (found,) = questions(
        "id,passage,question,A,B,answer\n1,Jo ran.,Who ran?,Al,Jo,B\n1,Jo ran.,Who did?,Jo,Al,A"
    )
    assert found.wordings == ("Jo ran.\n\nWho ran?", "Jo ran.\n\nWho did?")
    assert (found.options, found.gold) == (("Al", "Jo"), "B")


def test_paraphrases_beside_an_official_layout_are_asked():
    row = quiz.rows(1)[0] | {"question_id": 1, "answer_index": 0, "category": "sums"}
    data = quiz.write(Path("q.jsonl"), [row | {"paraphrase": "Add 0 to 100."}])
    assert load_data(data).sets[0].questions[0].paraphrases == ("Add 0 to 100.",)


def test_ids_that_name_no_question_leave_the_rows_apart():
    restarting = "id,subject,question,answer\n1,a,1+1?,2\n2,a,1+2?,3\n1,b,4-2?,2\n2,b,4+2?,6"
    assert len(questions(restarting)) == 4
    data = load_data(table("id,question,answer\nch1,1+1?,2\nch1,1+2?,3\nch1,1+3?,4"))
    assert len(data.sets[0].questions) == 3
    assert "no row is taken for a paraphrase" in data.notes[0]


def test_a_paraphrase_with_another_answer_is_named():
    with pytest.raises(SteelyardError, match=r"line 5: this row has the id of .*line 4, but"):
        questions("id,question,answer\n1,1+1?,2\n1,Two ones?,2\n2,1+2?,3\n2,One and two?,4")


def test_the_paraphrase_task_is_scored_as_on_paper():
    data = table(
        "question,paraphrase 1,paraphrase 2,answer\n"
        "1+1?,Two ones?,One plus one?,2\n"
        "2+2?,Two twos?,,4\n"
        "3+3?,,,6\n"
    )

    def script(prompt):
        sum_ = re.search(r"(\d)\+", prompt)
        return f"\\boxed{{{2 * int(sum_[1]) if sum_ else 2}}}"  # wrong only on "Two twos?"

    requests, result = asked(data, script, tasks="paraphrase")
    task = result.details["datasets"]["custom_math"]["corrected"]["tasks"]["paraphrase"]
    assert len(requests) == 6
    assert [score["value"] for score in task["variants"].values()] == pytest.approx([1, 2 / 3, 1])
    assert task["consistency"]["value"] == 1 / 2  # the third question has no pair to compare
    assert "paraphrase" in asked(data, script)[1].to_frame("tasks")["task"].tolist()


# Aliases


@pytest.mark.parametrize(
    "text",
    [
        "question,answer,aliases\nq,Oslo,Christiania|Kristiania",
        "question,answer,Alias 1,Alias 2\nq,Oslo,Christiania,Kristiania",
        "question,answer,accepted answers\nq,Oslo,\"['Christiania', 'Kristiania']\"",
        "question,answer\nq,Oslo | Christiania | Kristiania",
        "question,answers\nq,\"['Oslo', 'Christiania', 'Kristiania']\"",
        '{"question": "q", "answer": {"value": "Oslo", "aliases": ["Christiania", "Kristiania"]}}',
    ],
)
def test_aliases_are_read_as_people_list_them(text):
    (found,) = load_data(table(text, "q.jsonl" if text[0] == "{" else "q.csv")).sets
    assert found.dataset == "custom_text"
    assert (found.questions[0].gold, *found.questions[0].aliases) == (
        "Oslo",
        "Christiania",
        "Kristiania",
    )


@pytest.mark.parametrize(
    "key", ["|x|", "2|x|+1", r"\{x | \sin x > 0\}", "P(rain|cloud)", "2|sin x|", "ln|x| + C"]
)
def test_a_bar_in_mathematics_parts_no_aliases(key):
    (found,) = questions(f"question,answer\nq,{key}")
    assert (found.gold, found.aliases) == (key, ())


def test_a_bar_that_could_be_a_pipe_is_noted_and_can_be_kept():
    assert "To keep a bar" in load_data(table("question,answer\nq,ls | wc")).notes[0]
    assert questions("question,answer\nq,['ls | wc']")[0].gold == "ls | wc"


def test_a_mark_for_a_gap_is_no_alias():
    found = questions("question,answer,aliases\nq,Oslo,N/A\nr,Rome,-\ns,Lima,nan")
    assert {question.aliases for question in found} == {()}


def test_a_column_of_synonyms_is_not_passed_over():
    with pytest.raises(SteelyardError, match="column named aliases"):
        questions("question,answer,synonyms\nq,Oslo,Christiania")


def test_a_comma_among_aliases_is_ambiguous():
    with pytest.raises(SteelyardError, match="could be one answer or several"):
        questions('question,answer,aliases\nq,Oslo,"Christiania, Kristiania"')
