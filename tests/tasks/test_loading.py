"""Loading pairs by options and from DataFrames."""

import pandas
import pyarrow
import pytest

from steelyard import SteelyardError, tasks
from steelyard.tasks import Pair, arithmetic, ioi, multiple_choice
from steelyard.tasks.loading import pairs_from
from steelyard.tasks.options import PairOptions
from steelyard.tasks.sources import local_files

pytestmark = pytest.mark.filterwarnings("ignore::steelyard.SteelyardWarning")

TEXT = {"clean": "Rome is in", "counterfactual": "Oslo is in", "correct": " A", "incorrect": " B"}
IDS = {"clean": [1, 42, 19], "counterfactual": [1, 42, 20], "correct": 49, "incorrect": 8}


@pytest.mark.parametrize("row", [TEXT, IDS])
def test_custom_pairs_from_a_frame_are_those_of_its_csv(row, tmp_path):
    frame = pandas.DataFrame([row, row])
    frame.to_csv(tmp_path / "pairs.csv", index=False)
    pairs = tasks.load("custom", frame)
    assert list(pairs) == list(tasks.load("custom", tmp_path / "pairs.csv")) == [Pair(**row)] * 2
    assert (pairs.data, pairs.split, pairs.reloadable) == ("DataFrame", None, False)
    assert local_files(frame) == []


@pytest.mark.parametrize("to_frame", [pandas.DataFrame, pandas.json_normalize])
@pytest.mark.parametrize(
    ("task", "rows"),
    [
        ("ioi", ioi.generate("validation", 6)),
        ("mcqa", multiple_choice.generate("validation", 6)),
        ("arithmetic_addition", arithmetic.generate("+", "validation", 6)),
    ],
)
def test_a_frame_in_mibs_layout_may_be_nested_or_flat(task, rows, to_frame):
    assert list(tasks.load(task, to_frame(rows))) == list(tasks.load(task, "starter", limit=6))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (pandas.DataFrame([TEXT]).drop(columns="correct"), {}, "DataFrame.*correct"),
        (pandas.DataFrame([TEXT, TEXT | {"correct": None}]), {}, "DataFrame, line 3"),
        ([TEXT], {}, "a name, a path or a DataFrame"),
        ("starter", {"limit": 0}, "limit must be at least 1"),
        ("starter", {"limt": 3}, "Did you mean 'limit'"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(SteelyardError, match=message):
        tasks.load("custom", data, **options)


def test_options_load_the_same_pairs_as_keywords():
    chosen = {"data": "starter", "split": "dev", "limit": 3, "counterfactual": "abc"}
    pairs = tasks.load("ioi", **chosen)
    assert pairs_from(PairOptions(**chosen)) == tasks.load(options=PairOptions(**chosen)) == pairs
    assert pairs_from(PairOptions(), pairs) is pairs
    with pytest.raises(SteelyardError, match="loaded pairs or the option limit, not both"):
        pairs_from(PairOptions(limit=2), pairs)


@pytest.mark.parametrize("kind", ["arrow", "tuples"])
def test_lists_of_ids_are_ids_however_a_frame_holds_them(kind):
    row = IDS | {"clean": list(range(2000)), "counterfactual": list(range(1, 2001))}
    if kind == "arrow":
        frame = pyarrow.Table.from_pylist([row]).to_pandas(types_mapper=pandas.ArrowDtype)
    else:
        frame = pandas.DataFrame([row]).map(lambda c: tuple(c) if isinstance(c, list) else c)
    assert list(tasks.load("custom", frame)) == [Pair(**row)]


def test_a_frame_keeps_its_apostrophes_and_may_repeat_a_column_in_its_index():
    row = TEXT | {"clean": "'-' is the sign of"}
    frame = pandas.DataFrame([row]).set_index("clean", drop=False)
    assert list(tasks.load("custom", frame)) == [Pair(**row)]
    with pytest.raises(SteelyardError, match="'clean' appears twice"):
        tasks.load("custom", frame.assign(clean="Another"))
