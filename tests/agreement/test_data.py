import numpy as np
import pytest

from steelyard.agreement import Catalog, Column, ScoreTable
from steelyard.agreement.joining import join_tables


def table(source, benchmark, scores, **about):
    column = Column(benchmark, source, from_user=source.startswith("mine"), **about)
    return ScoreTable(tuple(scores), (column,), np.array([[*scores.values()]], dtype=float).T)


def rows(joined):
    scores = np.nan_to_num(joined.table.scores).tolist()
    return dict(zip(joined.table.models, scores, strict=True))


KNOWN = table("board", "Elo", {"yi-6b-chat": 1, "Phi-2": 2, "gpt-4-0613": 3}, aliases=("arena",))
CATALOG = Catalog("test", (KNOWN,))


def test_matches_and_misses_are_reported():
    joined = join_tables([table("mine", "x", {"Yi Chat (6B)": 7, "GPT-4": 8})], CATALOG)
    assert rows(joined) == {
        "GPT-4": [8, 0],
        "gpt-4-0613": [0, 3],
        "Phi-2": [0, 2],
        "Yi Chat (6B)": [7, 1],
    }
    assert joined.merged == {"Yi Chat (6B)": ["Yi Chat (6B)", "yi-6b-chat"]}
    assert joined.unmatched == {"GPT-4": ["gpt-4-0613"]}


@pytest.mark.parametrize("protocol", ["corrected", "upstream"])
def test_aliases(protocol):
    own = table("mine", "x", {"GPT-4": 8})
    aliases = {"gpt 4": "GPT-4 (0613)", "absent": "Yi"}
    joined = join_tables([own], CATALOG, aliases=aliases, protocol=protocol)
    assert rows(joined)["GPT-4"] == [8, 3]
    assert "'absent'" in joined.table.notes[0]


def test_spellings_with_different_scores_in_one_table_stay_apart():
    own = table("mine", "x", {"Phi-2*": 5, "Phi-2": 6})
    joined = join_tables([own], CATALOG)
    assert (rows(joined)["Phi-2*"], rows(joined)["Phi-2"]) == ([5, 0], [6, 2])
    assert "kept apart" in joined.table.notes[0]
    assert rows(join_tables([own], aliases={"Phi-2*": "Phi-2"})) == {"Phi-2*": [5.5]}


@pytest.mark.parametrize(
    ("source", "lower", "kept"), [("mine", False, 5.5), ("board", False, 6), ("board", True, 5)]
)
def test_names_that_differ_only_in_case_and_separators_are_merged_aloud(source, lower, kept):
    joined = join_tables([table(source, "x", {"Phi-2": 5, "phi 2": 6}, lower_is_better=lower)])
    assert rows(joined) == {"Phi-2": [kept]}
    assert "'Phi-2', 'phi 2' were taken for one model" in joined.table.notes[0]


def test_the_upstream_protocol_merges_as_upstream_does():
    own = table("mine", "x", {"A (01/13)": 1, "B (02/13)": 2})
    assert len(join_tables([own]).keys) == 2
    joined = join_tables([own], protocol="upstream")
    assert joined.keys == ("13",)
    assert "taken for one model" in joined.table.notes[0]


@pytest.mark.parametrize("name", ["ELO", "Arena"])
def test_the_users_column_outlives_the_catalogs(name):
    joined = join_tables([table("mine", name, {"Phi-2": 9})], CATALOG)
    assert joined.table.benchmarks == (name,)
    assert joined.dropped == [{"benchmark": "Elo", "source": "board", "kept_source": "mine"}]
    assert joined.table.find("Elo") == 0
    assert "replaces the catalog's 'Elo'" in joined.table.notes[0]


def test_two_of_the_users_columns_with_one_name_both_stay():
    own = [table(source, "x", {"a": 1}) for source in ("mine", "mine too", "mine")]
    assert join_tables(own).table.benchmarks == ("x (mine)", "x (mine too)", "x (mine) #2")


@pytest.mark.parametrize("step", [1, -1])
def test_among_repeats_the_best_connected_stays_and_then_the_first_by_name(step):
    tables = (
        table("cat", "x", {"p": 1, "q": 1, "r": 1}),
        table("cat3", "x", {"a": 1, "b": 1}),
        table("cat2", "x", {"a": 2, "b": 2}),
    )
    joined = join_tables([], Catalog("test", tables[::step]))
    assert [column.source for column in joined.table.columns] == ["cat2"]
    assert {dropped["source"] for dropped in joined.dropped} == {"cat", "cat3"}
