"""Rating scales: which questions are one, and a similarity that respects their order."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import jensenshannon

from steelyard import SteelyardError, SteelyardWarning, humanlike
from steelyard.humanlike.board import BOARD
from steelyard.humanlike.scales import scale_of
from steelyard.humanlike.similarity import similarity
from tests.support.quiz import Scripted

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.core.errors.SteelyardWarning")

FIVE = "1|2|3|4|5"
HALF = 1 - jensenshannon([1, 1], [1, 0], base=2)


def stimuli(options=FIVE, cells=2, **columns):
    rows = {"ID": range(cells), "Prompt": [f"How natural is sentence {n}?" for n in range(cells)]}
    return pd.DataFrame(rows | {"Options": options} | columns)


def side(counts, cells=2, **columns):
    rows = [(cell, str(code), n) for cell in range(cells) for code, n in counts.items()]
    return pd.DataFrame(rows, columns=["ID", "Coding", "count"]).assign(**columns)


def score(model, people=None, data=None, **options):
    data = stimuli() if data is None else data
    return humanlike.score(side(model), side(people or {4: 5, 5: 5}), data=data, **options)


def value(*arguments, **options):
    return score(*arguments, **options).scores["overall"].value


def test_a_nearer_rating_scores_higher_and_no_answer_lowest():
    found = [value({code: 9}) for code in ("Other", 1, 2, 3, 4)]
    assert found == pytest.approx([0, *((agreed + HALF) / 4 for agreed in range(4))])
    assert value({4: 3, 5: 3}) == pytest.approx(1)
    assert value({3: 1, "Other": 8}, other="drop") == pytest.approx(found[3])


def test_points_that_nobody_chose_count():
    seven = stimuli("1|2|3|4|5|6|7")
    assert value({3: 9}, data=seven) == pytest.approx((4 + HALF) / 6)


def test_upstreams_protocol_and_a_no_know_no_order():
    unordered = stimuli(**{"Rating scale": "no"})
    for code in (1, 3):
        assert value({code: 9}, protocol="upstream") == pytest.approx(0)
        assert value({code: 9}, data=unordered) == pytest.approx(0)


def test_on_two_points_the_order_changes_nothing():
    first, second = np.random.default_rng(0).dirichlet([1, 1, 1], (2, 50))
    assert similarity(first, second, scales=[(0, 1)] * 50) == pytest.approx(
        similarity(first, second)
    )


def test_turning_any_rating_into_other_never_gains():
    rng, scales = np.random.default_rng(0), [tuple(range(5))] * 500
    people, model = rng.dirichlet([0.3] * 6, (2, 500))
    people[:, -1] = 0
    before = similarity(people, model, scales=scales)
    assert before.min() >= 0
    assert before.max() <= 1
    for point in range(5):
        refusing = model.copy()
        refusing[:, -1], refusing[:, point] = model[:, -1] + model[:, point], 0
        assert (similarity(people, refusing, scales=scales) <= before + 1e-12).all()


@pytest.mark.parametrize(
    ("options", "stated", "scale"),
    [
        ("10|9|2", "", "2|9|10"),
        ("-1|0|+1", "", "-1|0|+1"),
        ("1 (never)|2|3 (always)|Don't know", "", "1 (never)|2|3 (always)"),
        ("Strongly disagree|Not sure|Strongly agree|N/A", "", None),
        ("Very likely|Even|Very unlikely", "", "Very likely|Even|Very unlikely"),
        ("Never|2|3|4|Always", "", "Never|2|3|4|Always"),
        ("Cold|Warm|Hot", "Yes", "Cold|Warm|Hot"),
        ("Hot|Cold|Warm|Wet", "cold | warm | hot", "Cold|Warm|Hot"),
        ("1|2|3|9", "1 to 3", "1|2|3"),
        ("Cold|Warm|Hot", "", ""),
        ("Agree|Disagree|Neutral", "", ""),
        ("Side|Door|Inside", "", ""),
        ("Locked|Opened|Unlocked", "", ""),
        ("Unnatural|Odd|Natural", "", "Unnatural|Odd|Natural"),
        ("Yes|No|Don't know", "", ""),
        ("1|2", "", ""),
        ("1a|2a|3a", "", ""),
    ],
)
def test_which_answers_are_a_scale(options, stated, scale):
    found = scale_of({text: text for text in options.split("|")}, stated)
    assert "|".join(found) == (options.removesuffix("|N/A") if scale is None else scale)


@pytest.mark.parametrize(
    ("options", "stated", "message"),
    [
        (FIVE, "1-7", "has the point '6', which is not an option"),
        (FIVE, "2026-01-05", "does not give 2 to 101 different points"),
        (FIVE, "1 to 999999999", "does not give 2 to 101"),
        ("Cold|2|3|4|Hot", "", "mix numbers and words"),
    ],
)
def test_a_scale_that_is_unclear_is_refused_before_any_request(options, stated, message):
    model = Scripted(lambda _: "3")
    with pytest.raises(SteelyardError, match=message):
        humanlike.run(model, stimuli(options, **{"Rating scale": stated}), progress=False)
    assert model.asked == []


def test_each_question_of_an_experiment_has_its_own_scale():
    result = score({3: 9}, {1: 9}, stimuli(["1|2|3", FIVE]))
    assert list(result.to_frame("cells")["similarity"]) == pytest.approx([0, 0.5])
    assert list(result.to_frame("cells")["scale"]) == ["1|2|3", FIVE]


def test_without_stimuli_the_scale_is_stated_or_seen_in_peoples_codes():
    stated = side({4: 5, 5: 5}, **{"Rating scale": "1-5"})
    assert humanlike.score(side({3: 9}), stated).scores["overall"].value == value({3: 9})
    with pytest.raises(SteelyardError, match="code '6' is not on the scale"):
        humanlike.score(side({6: 9}), stated)
    with pytest.raises(SteelyardError, match="from 4 to 5, so they may be ratings"):
        humanlike.score(side({4: 9}), side({4: 5, 5: 5}))
    people = {1: 1, 4: 5, 5: 5}
    with pytest.warns(SteelyardWarning, match="ratings from 1 to 5"):
        seen = humanlike.score(side({3: 9}), side(people))
    assert seen.scores["overall"].value == value({3: 9}, people)


def test_a_run_keeps_its_scale_and_stating_one_asks_nothing_again():
    model, people = Scripted(lambda _: "Warm"), side({"Hot": 4, "Cold": 1})
    options = {"human": people, "samples": 2, "out": "run", "progress": False}
    assert humanlike.run(model, stimuli("Cold|Warm|Hot"), **options).scores["overall"].value == 0
    ran = humanlike.run(model, stimuli("Cold|Warm|Hot", **{"Rating scale": "yes"}), **options)
    assert (ran.scores["overall"].value > 0, len(model.asked)) == (True, 4)
    assert humanlike.score("run", people).scores == ran.scores


def test_the_figures_beside_the_score_follow_the_scale():
    record = score({3: 9}).details["experiments"]["custom"]
    assert record["baselines"]["coin_flip"] == pytest.approx(value(dict.fromkeys("12345", 1)))
    assert record["baselines"]["majority"] == pytest.approx(value({4: 9}))
    fours = np.arange(11)
    last_cut = 1 - jensenshannon(np.c_[fours, 10 - fours], [[1, 1]], base=2, axis=1)
    expected = (3 + stats.binom.pmf(fours, 10, 0.5) @ last_cut) / 4
    assert record["baselines"]["exact_ceiling"] == pytest.approx(expected, abs=0.003)
    assert [record["cells"][0][f"{who}_rate"] for who in ("model", "human")] == [0.5, 0.875]


def test_the_interval_over_a_few_cells_is_as_wide_as_students():
    rng = np.random.default_rng(0)
    model, people = (side(dict.fromkeys("12345", 1), 8) for _ in range(2))
    model["count"] = rng.integers(1, 30, len(model))
    result = humanlike.score(model, people, data=stimuli(cells=8))
    low, high = stats.ttest_1samp(result.to_frame("cells")["similarity"], 0).confidence_interval()
    for found in result.scores.values():
        assert 0.95 < (found.high - found.low) / (high - low) < 1.15


def test_comparisons_and_the_board_follow_the_scale_and_keep_older_scores_apart():
    far, near = score({1: 9}), score({3: 9})
    assert humanlike.compare(far, near).scores["overall"].value == pytest.approx(0.5)
    measure = BOARD.measures(near)[0]
    assert measure.estimates[0].value == pytest.approx(measure.score.value)

    older = score({3: 9}, data=stimuli(**{"Rating scale": "no"}))
    assert BOARD.measures(older)[0].items != measure.items
    assert BOARD.conditions(older) != BOARD.conditions(near) == BOARD.conditions(BOARD.redact(near))
    with pytest.raises(SteelyardError, match="same rating scale"):
        humanlike.compare(older, near)


def test_negative_ratings_are_read_with_their_sign():
    answers = {text: text for text in ("-1", "0", "1")}
    replies = "Answer: 1", "Answer: -1", "\u22121", "From -1 to 1, I say 0."
    assert [humanlike.code_closed(answers, one) for one in replies] == ["1", "-1", "-1", "0"]
