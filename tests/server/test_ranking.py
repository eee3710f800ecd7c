import numpy as np
import pytest
from scipy import stats

from steelyard.core.board import DRAWS, Column, Measure, Metric
from steelyard.core.result import Score
from steelyard.server.ranking import BoardCell, compare, rank, squash
from tests.support.replies import equal_rows

METRIC = Metric("m", "M", "", digits=2, squashed=True)
COLUMNS = {
    f"{task}/{model}": Column(metric="m", key=f"{task}/{model}", label=task, task=task, model=model)
    for task in ("a", "b")
    for model in ("x", "y")
}
NOISE = np.random.default_rng(0).normal(size=(8, DRAWS))


def cell(key, value, noise=None, *, conditions="ours", items="i", private=False, **column):
    measure = Measure(
        column=COLUMNS.get(key, Column(metric="m", key=key, label=key)).model_copy(update=column),
        score=Score(value=value),
        items=items,
        draws=None if noise is None else (value + noise).tolist(),
    )
    return BoardCell.of(measure, conditions, private=private, result="r")


def row(*values, **options):
    return {
        key: cell(key, value, **options)
        for key, value in zip(COLUMNS, values, strict=False)
        if value is not None
    }


def ranks(table):
    return [(line.row, line.rank) for line in table.lines]


def test_averages_and_ranks_follow_the_filters():
    rows = {"p": row(1, 1, 0, 0.2), "q": row(0, 0.4, 1, 1)}
    [table] = rank(METRIC, rows)
    assert ranks(table) == [("q", 1), ("p", 2)]
    [table] = rank(METRIC, rows, tasks=["a"])
    assert ranks(table) == [("p", 1), ("q", 2)]
    [table] = rank(METRIC, rows, models=["y"])
    assert [line.average.value for line in table.lines] == pytest.approx([0.7, 0.6])
    squash(METRIC, table.lines)
    assert table.lines[0].squashed.value == pytest.approx(
        (1 / (1 + np.exp(-0.4)) + 1 / (1 + np.exp(-1))) / 2
    )
    assert not table.paired


def test_a_row_with_a_gap_follows_unranked_until_the_gap_is_hidden():
    rows = {"gap": row(9, 9, 9, None), "none": row(None, None, 9), "full": row(1, 1, 1, 1)}
    [table] = rank(METRIC, rows)
    assert [(line.row, line.rank, line.covered, line.average) for line in table.lines[1:]] == [
        ("gap", None, 3, None),
        ("none", None, 1, None),
    ]
    assert table.lines[1].figures[3] is None
    assert ranks(rank(METRIC, rows, tasks=["a"])[0]) == [("gap", 1), ("full", 2), ("none", None)]


def test_rows_run_here_need_every_offered_column_and_no_other():
    offered = list(COLUMNS.values())
    [table] = rank(METRIC, {"p": row(1, 1)}, offered, run_here={"p"})
    assert (table.lines[0].rank, len(table.counted)) == (None, 4)
    rows = {"old": row(1, 1, 9), "new": row(2, 2)}
    [table] = rank(METRIC, rows, offered[:2], run_here=rows)
    assert ranks(table) == [("new", 1), ("old", 2)]


@pytest.mark.parametrize("other", [{"conditions": "upstream"}, {"items": "j"}, {"items": None}])
def test_other_conditions_or_items_are_another_table(other):
    rows = {"p": row(9, 9, **other), "q": row(8, 8, **other), "ours": row(1, 1)}
    tables = rank(METRIC, rows, list(COLUMNS.values())[:2], run_here={"ours"})
    assert list(map(ranks, tables)) == [[("ours", 1)], [("p", 1), ("q", 2)]]
    assert {one.verdict for one in compare(METRIC, rows["p"], rows["ours"])} == {"incomparable"}


def test_pairing_separates_rows_whose_intervals_overlap():
    rows = {
        "lead": row(1.05, noise=NOISE[0] + 0.01 * NOISE[1]),
        "shadow": row(1.0, noise=NOISE[0]),
        "loose": row(0.5, noise=NOISE[2]),
        "far": row(-20, noise=NOISE[3]),
    }
    [table] = rank(METRIC, rows)
    assert ranks(table) == [("lead", 1), ("loose", 1), ("shadow", 2), ("far", 4)]
    assert [line.tied for line in table.lines] == [True, True, False, False]
    assert table.paired
    assert compare(METRIC, rows["lead"], rows["shadow"])[0].verdict == "first"
    assert compare(METRIC, rows["lead"], rows["loose"])[0].verdict == "tie"


@pytest.mark.parametrize("better", ["higher", "lower"])
def test_a_rank_counts_the_rows_that_win_a_corrected_comparison(better):
    rng = np.random.default_rng(1)
    values, noise = rng.normal(size=(25, 4)), 0.3 * rng.normal(size=(25, 4, DRAWS))
    rows = {
        str(i): {
            key: cell(key, values[i, k], noise[i, k], better=better)
            for k, key in enumerate(COLUMNS)
        }
        for i in range(25)
    }
    means, draws = values.mean(axis=1), noise.mean(axis=1)
    ahead = (means[:, None] - means) * (1 if better == "higher" else -1)
    z = ahead / (draws[:, None] - draws).std(axis=-1).clip(1e-9)
    [table] = rank(METRIC, rows)
    for line in table.lines:
        i = int(line.row)
        # Draws are taken to come from 30 items a column, and here their skew is almost nil.
        least, most = ((z[:, i] > stats.t.isf(0.025 / 300, 116) + e).sum() for e in (0.03, 0))
        assert least <= line.rank - 1 <= most
        verdicts = [compare(METRIC, other, rows[line.row])[0].verdict for other in rows.values()]
        assert line.rank <= 1 + verdicts.count("first")
        ends = means[i] + draws[i].std() * stats.t.ppf([0.025, 0.975], 116)
        assert (line.average.low, line.average.high) == pytest.approx(ends, abs=0.01)
    assert 1 < len({line.rank for line in table.lines}) < 25


def test_fifty_equal_rows_of_bootstrap_draws_seldom_show_a_lead():
    rng, shown = np.random.default_rng(0), 0
    for _ in range(100):
        scores = equal_rows(50, 40, rng)
        draws = scores @ rng.multinomial(40, np.full(40, 1 / 40), DRAWS).T / 40
        means = scores.mean(axis=1)
        rows = {str(i): row(mean, noise=draws[i] - mean) for i, mean in enumerate(means)}
        shown += any(line.rank > 1 for line in rank(METRIC, rows)[0].lines)
    assert shown <= 6


def test_equal_values_share_a_rank_without_draws():
    rows = {"p": row(0.1, 0.2, 0.3), "q": row(0.3, 0.2, 0.1), "r": row(0, 0, 0)}
    assert ranks(rank(METRIC, rows)[0]) == [("p", 1), ("q", 1), ("r", 3)]


def test_private_numbers_are_averaged_unrounded_and_published_rounded():
    rows = {"p": row(0.0149, 0.0149, 0.0249, noise=0.1 * NOISE[0], private=True)}
    rows["q"] = row(0.1234, 0.5678, 0.9123, noise=0.1 * NOISE[1], private=True)
    [table] = rank(METRIC, rows)
    line = table.lines[1]
    assert [figure.value for figure in line.figures] == [0.01, 0.01, 0.02]
    assert line.average.value == 0.02
    squash(METRIC, table.lines)
    figures = [line.average, line.squashed]
    figures += [f for one in compare(METRIC, *rows.values()) for f in one[1:4]]
    assert all(n is None or n == round(n, 2) for figure in figures for n in figure[:5])
    [table] = rank(Metric("m", "M", "", percent=True, digits=1), rows)
    assert table.lines[0].figures[0].value == 0.123


def test_a_column_apart_is_averaged_only_when_alone():
    def cells(accuracy, error):
        return row(accuracy) | {"e": cell("e", error, role="apart", better="lower", task="e")}

    rows = {"p": cells(0.9, 50), "q": cells(0.8, 2)}
    [table] = rank(METRIC, rows)
    assert (ranks(table), table.lines[0].average.value) == ([("p", 1), ("q", 2)], 0.9)
    assert ranks(rank(METRIC, rows, tasks=["e"])[0]) == [("q", 1), ("p", 2)]


def test_an_overall_column_stands_for_the_average_until_a_filter_hides_a_column():
    rows = {"p": row(1, 2, 3, 4) | {"all": cell("all", 7, role="overall")}}
    [table] = rank(METRIC, rows)
    assert (table.lines[0].average.value, len(table.columns)) == (7, 4)
    [table] = rank(METRIC, rows, tasks=["a"])
    assert (table.lines[0].average.value, table.overall) == (1.5, None)
