"""A column's verdict must not depend on what is tested with it. The scores here are made up."""

import numpy as np
import pytest

from steelyard import SteelyardError, agreement
from steelyard.agreement import Column, ScoreTable
from steelyard.agreement.short_names import lineage

PAPER = ("GPT-5", "o3", "Claude Opus 4.1", "Grok 4", "Claude Sonnet 4", "o4-mini", "GPT-4.1")
PAPER += ("Gemini 2.5 Flash", "GPT-4o", "Llama 3.3 70B")
API = ("gpt-5-2025-08-07", "o3-2025-04-16", "claude-opus-4-1-20250805", "grok-4-0709")
API += ("claude-sonnet-4-20250514", "o4-mini-2025-04-16", "gpt-4.1-2025-04-14", "gemini-2.5-flash")
API += ("gpt-4o-2024-08-06", "meta-llama/Llama-3.3-70B-Instruct")
NEWEST = ("GPT-5.5", "Claude Opus 4.7", "Gemini 3.1 Pro", "GPT-5.4", "Kimi K2.6", "DeepSeek V4 Pro")
NEWEST += ("GLM-5.1", "Qwen3.6 Plus", "MiniMax M2.7", "Gemma 4 31B")


@pytest.fixture
def recent(data):
    return agreement.load_catalog("recent")


def table(models, *names, source="own", seed=None):
    """Score the models in their order, or at random with a `seed`."""
    scores = np.tile(100.5 - np.arange(len(models))[:, None], len(names))
    if seed is not None:
        scores = np.random.default_rng(seed).random(scores.shape)
    return ScoreTable(models, tuple(Column(n, source, from_user=True) for n in names), scores)


def yours(result):
    return {row["name"]: row for row in result.details["benchmarks"] if row["yours"]}


def test_other_columns_and_files_leave_a_verdict_as_it_is(recent):
    mine = table(PAPER, "mine")
    noise = [table(PAPER, f"noise {i}", source=f"file {i}", seed=i) for i in range(8)]
    famous = table(PAPER, "GPQA Diamond", "MMLU", "LMArena", "Python", source="paper", seed=9)
    alone, among = (agreement.rank(t, catalog=recent) for t in (mine, [mine, famous, *noise]))
    assert among.details["peers"] == pytest.approx(alone.details["peers"])
    for field in ("value", "z", "verdict", "firm", "more_models"):
        assert yours(among)["mine"][field] == pytest.approx(yours(alone)["mine"][field])


def test_each_file_keeps_its_own_way_of_naming(recent):
    files = [table(PAPER, "first"), table(API, "second", source="log")]
    found = agreement.matrix(files, catalog=recent, only="first,second").details
    assert found["unmatched"] == {}
    assert found["matches"]["gpt-4o-2024-08-06"] == ["gpt-4o-2024-08-06"]
    assert len(found["matches"]["GPT-4o"]) == 3
    assert found["shared"] == [[10, 7], [7, 10]]  # three short names mean more than the long ones


def test_a_common_name_is_no_copy_of_a_task_but_its_scores_are(recent):
    (tasks,) = (one for one in recent.tables if "typos" in one.benchmarks)
    copy = tasks.scores[:, [tasks.index("typos")]]
    copied = ScoreTable(tasks.models, (Column("Typos", "copied", from_user=True),), copy)
    result = agreement.rank([table(NEWEST, "Python", "Rust"), copied], catalog=recent)
    rows = yours(result)
    assert (rows["Python"]["shared"], rows["Python"]["value"]) == (10, rows["Rust"]["value"])
    assert rows["Typos"]["shared"] < 40  # the models that other sources know
    assert result.details["unmatched"] == {}


def test_a_copy_is_left_out_whatever_follows_its_name(recent):
    (arena,) = (one for one in recent.tables if "LMArena" in one.benchmarks)
    names = ("LMArena Elo", "Arena Score (style control)", "unrelated")
    columns = tuple(Column(name, "own", from_user=True) for name in names)
    result = agreement.rank(
        ScoreTable(arena.models, columns, arena.scores[:, [0] * 3]), catalog=recent
    )
    theirs, rows = result.scores["LMArena"].value, yours(result)
    assert [rows[name]["value"] == theirs for name in names] == [True, True, False]
    assert "leaves out 'LMArena'" in " ".join(result.details["notes"])


def test_an_alias_may_give_a_short_name_and_renames_nothing_in_the_catalog(recent):
    aliases = {"run 1": "GPT-5", "gemma-2-9b": "gemma-2-9b-it"}
    mine = table(("run 1", *PAPER[1:], "gemma-2-9b"), "mine")
    found = agreement.matrix(mine, catalog=recent, aliases=aliases, only="mine,mmlu,GPQA diamond")
    assert len(found.details["matches"]["run 1"]) == 4
    assert found.details["matches"]["gemma-2-9b"] == ["gemma-2-9b-it"]


def test_advice_names_each_model_once_and_none_that_is_old_or_was_run(recent):
    names = list(agreement.recommend(table(API, "mine"), catalog=recent).scores)
    assert len({lineage(name) for name in (*names, *API)}) == len(names) + len(API)
    assert not [name for name in names if name.startswith(("claude-instant", "text-", "T5"))]
    newest = agreement.recommend(table(NEWEST, "mine"), catalog=recent).scores
    assert not [name for name in newest if name.startswith(("gemini-2", "gpt-5-"))]


def test_the_models_that_may_be_run_can_have_short_names(recent):
    found = agreement.recommend(catalog=recent, allowed=PAPER, count=10)
    assert (len(set(map(lineage, found.scores))), found.details["warnings"]) == (10, [])


def test_a_matrix_of_unknown_names_says_so_and_advises_no_models(recent):
    with pytest.raises(SteelyardError, match=r"are needed\. Names that match no .*6 of your 6"):
        agreement.matrix(table(tuple("abcdef"), "mine"), catalog=recent)
