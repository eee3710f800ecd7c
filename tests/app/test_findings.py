"""The demo's sentences, on scripted models whose figures can be worked out on paper."""

from string import ascii_lowercase

import numpy as np
import pandas as pd
import pytest

from steelyard import agreement
from steelyard.app.findings import findings_of
from steelyard.app.results import SurveyPart
from steelyard.core.board import Offer
from steelyard.core.errors import SteelyardError
from steelyard.models.generation import Response
from steelyard.robustness.board import BOARD
from tests.support import quiz


def finding(script, folder, n=24, **options):
    data = quiz.write(folder / "sums.jsonl", quiz.rows(n))
    result = quiz.run(script, data, out=folder / "run", tasks="choice_order", **options)
    part = SurveyPart(benchmark="robustness", result=result, file=str(folder / "run/result.json"))
    (found,) = findings_of([part])
    return found["shown"], found["sentence"]


@pytest.mark.parametrize("protocol", ["corrected", "upstream"])
def test_a_model_that_always_says_a_follows_the_order(tmp_path, protocol):
    shown, sentence = finding(lambda _: "The best answer is A", tmp_path, protocol=protocol)
    assert shown
    assert sentence.startswith("scripted follows the options' order")
    # Under A stands the first option in three of the four orders, unless it is the right one.
    assert "keeps its letter 100.0% [" in sentence
    assert "its option 37.5% [" in sentence
    assert "a gap of 62.5 [" in sentence


def test_a_model_that_is_always_right_does_not(tmp_path):
    shown, sentence = finding(quiz.right, tmp_path)
    assert not shown
    assert sentence.startswith("These data do not show that scripted follows")
    assert "keeps its letter 0.0% [" in sentence
    assert "its option 100.0% [" in sentence


def test_two_questions_show_nothing(tmp_path):
    assert not finding(lambda _: "The best answer is A", tmp_path, n=2)[0]


def test_replies_that_were_cut_off_show_nothing(tmp_path):
    reply = Response("The best answer is A", finish="length")
    shown, sentence = finding(lambda _: reply, tmp_path, max_new_tokens=5)
    assert not shown
    assert "96 of its replies ran out of tokens" in sentence


@pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")
@pytest.mark.parametrize(("signal", "least", "most"), [(0, 0, 2), (3, 20, 20)])
def test_the_luckiest_of_many_benchmarks_is_no_finding(signal, least, most):
    rng, shown, lucky = np.random.default_rng(0), 0, 0
    for _ in range(20):
        scores = rng.normal(size=(25, 40)) + signal * rng.normal(size=(25, 1))
        scores[:, 30:] = rng.normal(size=(25, 10))
        table = pd.DataFrame(scores).add_prefix("bench").assign(model=list(ascii_lowercase[:25]))
        result = agreement.rank(table, catalog="none", progress=False)
        lucky += result.details["benchmarks"][0]["firm"]
        shown += findings_of([SurveyPart(benchmark="agreement", result=result)])[0]["shown"]
    assert least <= shown <= most
    assert lucky >= 5  # by the leader's own interval, even noise often agrees


def test_a_run_that_failed_has_no_finding():
    assert findings_of([SurveyPart(benchmark="causal", reason="It cannot do the task.")]) == []


@pytest.mark.parametrize(
    ("cells", "settings", "message"),
    [
        (["agieval", "math"], {"shots": 2}, "one dataset"),
        (["math"], {"tasks": "choice-order"}, "Unknown task of math"),
        (["agieval"], {"tasks": 3}, "Unknown task"),
    ],
)
def test_the_demos_kind_of_offer_is_checked(cells, settings, message):
    with pytest.raises(SteelyardError, match=message):
        BOARD.columns(Offer(cells=cells, settings=settings))
