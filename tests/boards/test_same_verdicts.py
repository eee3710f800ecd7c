"""`compare`, the site and its exports give the same data the same difference and verdict."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

from steelyard import humanlike, robustness
from steelyard.app.registry import boards
from steelyard.models.generation import Failure, Response
from steelyard.server import Server
from steelyard.server.ranking import compare
from steelyard.server.standings import Boards
from tests.support import quiz
from tests.support.humanlike import counts
from tests.support.site import hosted

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Server(tmp_path / "home", boards()) as server:
        yield server


def on_the_site(server, first, second, key):
    """The site's line for the second less the first, and their ranks in each table."""
    board, ids = server.boards[first.benchmark], []
    for name, result in (("first", first), ("second", second)):
        result = result.model_copy(deep=True)
        result.provenance.model = name
        result.save(file := server.home.folder / f"{name}.json")
        ids += server.admin.import_rows(board.name, board.read(file))
    standings = Boards(server)[board.name]
    metric = standings.metric()
    lines = compare(metric, *(standings.cells[metric.key][id] for id in ids[::-1]))
    ranks = [{ids.index(one.row): one.rank for one in t.lines} for t in standings.tables(metric)]
    return next(line for line in lines if line.column and line.column.key == key), ranks


def same(figure, score):
    return figure[:3] == pytest.approx((score.value, score.low, score.high), abs=1e-9)


def ask(script, n, name, **options):
    data = quiz.write(Path(f"{n}.jsonl"), quiz.rows(n))
    return quiz.run(quiz.Scripted(script, name), data, **{"tasks": "prompt"} | options)


def worse_on(questions, reply=None, once=False):
    """Right, but for these questions: in every wording, or in one of the ten."""
    spoiled = {}

    def script(prompt):
        number = quiz.number(prompt)
        if number in questions and (not once or spoiled.setdefault(number, prompt) == prompt):
            return reply or quiz.choosing(prompt, 1)
        return quiz.right(prompt)

    return script


def test_small_losses_on_many_questions_are_a_lead(server):
    first, second = ask(quiz.right, 200, "a"), ask(worse_on(range(24), once=True), 200, "b")
    result = robustness.compare(first, second)
    gap = result.scores["custom/accuracy_difference"]
    assert gap.value == pytest.approx(-0.012)
    assert -0.018 < gap.low < gap.high < -0.007
    assert result.details["datasets"]["custom"]["ahead"]["accuracy"] == "first"
    line, ranks = on_the_site(server, first, second, "custom/accuracy")
    assert same(line.difference, gap)
    assert (line.verdict, ranks) == ("second", [{0: 1, 1: 2}])  # the site was given them reversed


def test_two_questions_are_no_lead(server):
    first, second = ask(quiz.right, 2, "a"), ask(worse_on({0, 1}), 2, "b")
    gap = robustness.compare(first, second).scores["custom/accuracy_difference"]
    line, ranks = on_the_site(server, first, second, "custom/accuracy")
    assert same(line.difference, gap)
    assert (gap.high > 0, line.verdict, ranks) == (True, "tie", [{0: 1, 1: 1}])


@pytest.mark.parametrize(("wrong", "ahead"), [(0, "unfinished"), (50, "first")])
def test_cut_off_replies_give_no_verdict_that_they_could_account_for(server, wrong, ahead):
    cut_off, mistaken = Response("Let me see. First", "length"), worse_on(range(15, 15 + wrong))
    first = ask(quiz.right, 100, "a", max_new_tokens=9)
    second = ask(
        lambda p: cut_off if quiz.number(p) < 15 else mistaken(p), 100, "b", max_new_tokens=9
    )
    result = robustness.compare(first, second)
    gap = result.scores["custom/accuracy_difference"]
    verdicts = result.details["datasets"]["custom"]["ahead"]
    assert (verdicts["accuracy"], verdicts["consistency"]) == (ahead, "unfinished")
    assert (gap.high < 0) == (ahead == "first")
    line, _ = on_the_site(server, first, second, "custom/accuracy")
    assert same(line.difference, gap)
    assert line.verdict == {"first": "second"}.get(ahead, ahead)

    for sheet in second.details["datasets"]["custom"]["items"]["corrected"].values():
        del sheet["cut_off"]  # as the first release stored it
    assert robustness.compare(first, second).details["datasets"]["custom"]["ahead"] == verdicts


def test_failed_replies_give_no_verdict_that_they_could_account_for(server):
    failing = worse_on(range(40), Failure("rejected", "No."))
    first, second = ask(worse_on(range(40, 55)), 100, "a"), ask(failing, 100, "b")
    result = robustness.compare(first, second)
    assert result.scores["custom/accuracy_difference"].value == pytest.approx(0.25)
    assert result.details["datasets"]["custom"]["ahead"]["accuracy"] == "unfinished"
    assert robustness.view(result).summary[0].rows[0][-1] == "unfinished"
    assert on_the_site(server, first, second, "custom/accuracy")[0].verdict == "incomparable"


def test_a_run_that_was_not_greedy_is_not_set_against_one_that_was(server):
    first = ask(worse_on(range(30)), 40, "a")
    second = ask(lambda p: Response(quiz.right(p), ignored=("temperature",)), 40, "b")
    result = robustness.compare(first, second)
    assert {row[-1] for row in robustness.view(result).summary[0].rows} == {"incomparable"}
    assert result.scores["custom/accuracy_difference"].low is None
    line, ranks = on_the_site(server, first, second, "custom/accuracy")
    assert (line.verdict, ranks) == ("incomparable", [{0: 1}, {1: 1}])


PEOPLE = np.random.default_rng(0).uniform(0.1, 0.9, 40)


def talker(folder, rounds, answers, seed):
    """Of 100 replies a cell, `answers` take the asked form, and `rounds` of those say Round."""
    drawn = np.random.default_rng(seed).binomial(answers, rounds)
    model = {f"{i}_E1": (n, answers - n, 100 - answers) for i, n in enumerate(drawn)}
    people = {f"{i}_E1": (n, 100 - n) for i, n in enumerate((100 * PEOPLE).astype(int))}
    return humanlike.score(
        counts(folder / "model.csv", model), counts(folder / "people.csv", people)
    )


@pytest.mark.parametrize(
    ("rounds", "answers", "ahead"),
    [(PEOPLE, 60, "split"), (PEOPLE, 6, "split"), (1 - PEOPLE, 60, "second")],
)
def test_answering_more_often_is_not_being_more_humanlike(server, tmp_path, rounds, answers, ahead):
    first, second = talker(tmp_path, rounds, answers, 1), talker(tmp_path, PEOPLE, 100, 2)
    result = humanlike.compare(first, second)
    assert result.scores["overall"].low > 0.1
    assert result.details["ahead"] == {"overall": ahead, "E1": ahead}
    shown = humanlike.view(result).summary[1].rows[0]
    assert (shown[1], shown[-1]) == (f"{answers}% vs 100%", ahead.replace("split", "unclear"))
    line, ranks = on_the_site(server, first, second, "overall")
    assert same(line.difference, result.scores["overall"])
    assert line.verdict == ahead.replace("second", "first")
    assert ranks == [{0: 1 + (ahead == "second"), 1: 1}]


def test_unfinished_replies_do_not_make_a_model_less_humanlike(tmp_path):
    first, second = talker(tmp_path, 1 - PEOPLE, 30, 1), talker(tmp_path, PEOPLE, 100, 2)
    assert humanlike.compare(first, second).details["ahead"]["overall"] == "second"
    first.details["unfinished"] = {f"{i}_E1": 0.7 for i in range(40)}
    assert humanlike.compare(first, second).details["ahead"]["overall"] == "unfinished"


def test_exact_probabilities_are_not_set_against_samples(tmp_path):
    first, second = talker(tmp_path, 1 - PEOPLE, 100, 1), talker(tmp_path, PEOPLE, 100, 2)
    second.details["experiments"]["E1"]["measure"] = "exact"
    result = humanlike.compare(first, second)
    assert (result.details["ahead"]["overall"], result.scores["overall"].low) == (
        "incomparable",
        None,
    )


def test_how_often_a_model_answered_stands_beside_its_score(server, tmp_path):
    first, second = talker(tmp_path, PEOPLE, 37, 1), talker(tmp_path, PEOPLE, 100, 2)
    overall = first.details["overall"]
    beside = [0.37, overall["similarity"]["drop"]["value"], overall["baselines"]["coin_flip"]]
    beside.append(overall["baselines"]["ceiling"])
    assert overall["answered"] == pytest.approx(0.37)
    row = humanlike.view(first).summary[0].rows[-1]
    assert [row[2], row[3][:5], row[4]] == ["37%", f"{beside[1]:.3f}", f"{beside[2]:.3f}"]

    on_the_site(server, first, second, "overall")
    with hosted(server) as site:
        for page in ("/", "/humanlike", "/models?name=first"):
            assert "answered 37.0%" in site.get(page).text
        rows = json.loads(site.get("/humanlike.json?q=first").text)["tables"][0]["rows"]
        assert list(rows[0]["average"]["beside"].values()) == pytest.approx(beside)
        (record,) = csv.DictReader(io.StringIO(site.get("/humanlike.csv?q=first").text))
    labels = ("answered", "when answered", "coin flip", "ceiling")
    assert [float(record[f"Overall {label}"]) for label in labels] == pytest.approx(beside)
