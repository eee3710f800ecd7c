"""Charts that are compared have the same axes, which hide nothing."""

import pytest

from steelyard.core.axes import same_axes, side_by_side
from steelyard.core.view import Chart, Grid, View


def chart(trace, name="curve", **layout):
    return Chart("A title", [trace], {"xaxis": {}, "yaxis": {}} | layout, name=name)


def ranges(charts, axis):
    return [one.layout[axis].get("range") for one in charts]


def test_namesakes_share_a_range_that_holds_intervals_and_marks():
    low = chart({"x": [1, 2], "y": [0, None], "error_y": {"array": [1, None]}})
    high = chart({"y": [2, 5]}, shapes=[{"xref": "paper", "x0": -7, "x1": 7, "y0": 9, "y1": 9}])
    other, table = chart({"y": [100]}, name="loss"), Grid("Table", (), [])
    views = side_by_side([View("a", "", [], [table, low]), View("b", "", [], [high, other])])
    (kept, first), (second, alone) = (view.details for view in views)
    assert ranges([first, second], "yaxis") == [pytest.approx([-1.6, 9.6])] * 2
    assert ranges([first, second], "xaxis") == [pytest.approx([-0.12, 2.12])] * 2
    assert (kept, alone, low.layout["yaxis"]) == (table, other, {})
    assert first.to_matplotlib().axes[0].get_ylim() == pytest.approx((-1.6, 9.6))


@pytest.mark.parametrize(
    ("axis", "wanted"),
    [
        ({"type": "log"}, [0.94, 2.06]),
        ({"rangemode": "tozero"}, [-6, 106]),
        ({"autorange": "reversed"}, [105.4, 4.6]),
        ({"range": [0, 200]}, [0, 200]),
        ({"visible": False}, None),
    ],
)
def test_each_kind_of_axis_keeps_its_sense(axis, wanted):
    charts = same_axes([chart({"y": [value]}, yaxis=axis) for value in (10, 100)])
    assert ranges(charts, "yaxis") == [wanted and pytest.approx(wanted)] * 2


def test_histograms_share_their_counts_also_with_one_that_shared_before():
    bins = {"type": "histogram", "xbins": {"start": 0, "end": 2, "size": 1}}
    few, many = (chart(bins | {"x": [0.5, 1.5] * n}) for n in (1, 50))
    shared = same_axes([same_axes([few, few])[0], many])
    assert ranges(shared, "yaxis") == [pytest.approx([-3, 53])] * 2


def test_categories_line_up_and_other_measures_stay_apart():
    first, second = same_axes(
        [
            chart({"x": ["10", "11"], "y": [1, 2]}, yaxis={"title": {"text": "IIA"}}),
            chart({"x": ["2", "10"], "y": [8, 9]}, yaxis={"title": {"text": "MSE"}}),
        ]
    )
    assert first.layout["xaxis"] == second.layout["xaxis"]
    assert first.layout["xaxis"]["categoryarray"] == ["2", "10", "11"]
    assert ranges([first, second], "yaxis") == [None, None]


def test_a_page_leads_with_the_chart_that_was_asked_for():
    table, cpr, cmd = Grid("Scores", (), []), chart({}, "cpr"), chart({}, "cmd")
    view = View("", "", [table], [cpr, cmd])
    assert view.blocks("cmd") == ([cmd, table, cpr], [])
    assert view.blocks("unknown") == view.blocks("") == ([cpr, table, cmd], [])
    assert view.blocks() == ([table, cpr, cmd], [])
