"""What holds of all four boards, on an operator's private folder."""

import json
import pickle
import subprocess
import sys
from dataclasses import asdict, replace
from functools import cache

import pytest
from pydantic import BaseModel
from sqlalchemy import text

from steelyard.app.registry import boards
from steelyard.core.board import Entry, Offer, Row, Workplace
from steelyard.core.errors import SteelyardError
from steelyard.core.intervals import interval
from steelyard.core.result import Result, write_report
from steelyard.core.view import Chart
from steelyard.server import Server
from steelyard.server.standings import Boards
from tests.support.boards import MARKER, NAMES, SEED, case_of


@pytest.fixture(scope="module")
def scored(tmp_path_factory, models):
    """Gives a board's case and the Results of its two entries, as a server reads them back."""

    @cache
    def score(name):
        case = case_of(name, tmp_path_factory.mktemp(name), models)
        runs = [case.run(entry, tmp_path_factory.mktemp("scratch")) for entry in case.entries]
        return case, [Result.model_validate_json(result.to_json()) for result in runs]

    return score


@pytest.fixture(params=NAMES)
def case(request, scored):
    return scored(request.param)[0]


@pytest.fixture
def results(case, scored):
    return scored(case.board.name)[1]


def published(board, result):
    redacted = board.redact(result)
    measures = [measure.model_dump() for measure in board.measures(result)]
    conditions = [board.conditions(result), board.conditions(redacted)]
    return json.dumps([redacted.model_dump(), asdict(board.view(redacted)), measures, conditions])


def test_nothing_private_is_published(case, results, models):
    assert case.board.is_private(case.offer, case.entries[0].form)
    assert MARKER in "".join(f.read_text() for f in case.private.rglob("*") if f.is_file())
    for result in results:
        assert str(SEED) not in result.to_json()
        shown = published(case.board, result)
        assert MARKER not in shown.lower()
        assert str(models[0].parent) not in shown


def test_redaction_keeps_only_what_it_knows(case, results):
    """The marker stands in every place where a later version might put something."""

    def planted(value):
        if isinstance(value, list):
            return list(map(planted, value))
        if not isinstance(value, dict):
            return value
        inner = {key: planted(member) for key, member in value.items()}
        is_named = all(isinstance(member, dict) for member in value.values())  # such as datasets
        return inner if is_named else inner | {"note": MARKER}

    result = results[0].model_copy(deep=True)
    result.details = planted(result.details) | {"warnings": [MARKER]}
    result.provenance.settings |= {"file": MARKER}
    result.provenance.command = result.provenance.data = MARKER
    assert MARKER not in case.board.redact(result).to_json()


def test_a_redacted_result_has_rounded_aggregates_alone(case, results):
    board, redacted = case.board, case.board.redact(results[0])
    digits = {metric.key: metric.digits + 2 * metric.percent for metric in board.metrics}
    for whole, shown in zip(board.measures(results[0]), board.measures(redacted), strict=True):
        assert shown.column == whole.column
        assert shown.score.value == round(whole.score.value, digits[whole.column.metric])
        assert not shown.estimates

    def numbers(value):
        if isinstance(value, dict | list):
            assert len(value) < 20  # fewer than there are items
            for member in value.values() if isinstance(value, dict) else value:
                yield from numbers(member)
        elif isinstance(value, float):
            yield value

    assert all(number == round(number, 3) for number in numbers(redacted.details))
    assert board.conditions(redacted) == board.conditions(results[0])
    assert board.redact(redacted) == redacted


def test_a_redacted_result_is_drawn_as_the_whole_one_is(case, results, tmp_path):
    whole, redacted = map(case.board.view, (results[0], case.board.redact(results[0])))
    charts = [[b.title for b in v.details if isinstance(b, Chart)] for v in (whole, redacted)]
    expected = {"circuits": 2, "causal": 0, "robustness": 1, "humanlike": 2}[case.board.name]
    assert charts[1] == charts[0][:expected]
    assert len(charts[1]) == expected
    # What a run cost, and how long the private prompts are, is the organiser's to know.
    public = [grid.title for grid in whole.summary if grid.title != "Tokens used"]
    assert [grid.title for grid in redacted.summary] == public
    write_report(redacted, tmp_path / "report.html")


def test_measures_fill_the_offered_columns(case, results):
    first, second = (case.board.measures(result) for result in results)
    assert [measure.column for measure in first] == list(case.board.columns(case.offer))
    assert [measure.items for measure in first] == [measure.items for measure in second]
    assert all(measure.items for measure in first)
    assert case.board.conditions(results[0]) == case.board.conditions(results[1])


def test_estimates_agree_with_the_results_own_interval(case, results):
    for measure in case.board.measures(results[0]):
        score, found = measure.score, interval(measure.estimates[0])
        assert found.value == pytest.approx(score.value)
        # The two are made by different methods, which part ways on so few items.
        assert 0.5 < (found.high - found.low) / (score.high - score.low) < 3


def test_estimates_are_paired_across_rows(case, results):
    first, second = (case.board.measures(result)[0].estimates[0] for result in results)
    assert first.keys.tolist() == second.keys.tolist() == sorted(set(first.keys.tolist()))


def test_a_saved_result_is_read_back(case, results, tmp_path):
    results[0].save(tmp_path / "scores.json")
    (tmp_path / "notes.json").write_text('{"about": "something else"}')
    for path in (tmp_path, tmp_path / "scores.json"):
        (row,) = case.board.read(path)
        (result,) = row.results
        assert case.board.measures(result) == case.board.measures(results[0])
        assert case.board.conditions(result) == case.board.conditions(results[0])
    for other in boards().values():
        if other.name in NAMES and other is not case.board:
            with pytest.raises(SteelyardError, match=f"no scores for the {other.name} board"):
                other.read(tmp_path)


def test_a_damaged_result_is_refused_on_import(case, results, tmp_path):
    damaged = results[0].model_copy(update={"details": {"kind": "scores", "cells": 3}})
    damaged.save(tmp_path / "scores.json")
    with pytest.raises(SteelyardError, match=r"scores\.json"):
        case.board.read(tmp_path)


def test_all_but_the_jobs_needs_no_torch(scored, tmp_path):
    for name in NAMES:
        scored(name)[1][0].save(tmp_path / f"{name}.json")
    script = f"""
import pathlib, sys
from steelyard.app.registry import boards
for name in {NAMES!r}:
    board = boards()[name]
    board.columns(board.default)
    (row,) = board.read(pathlib.Path({str(tmp_path)!r}))
    for result in (row.results[0], board.redact(row.results[0])):
        board.measures(result), board.conditions(result), board.view(result)
    print(sorted({{"torch", "transformers"}} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n" * len(NAMES), "")


def test_a_stored_row_is_shown_even_if_its_details_no_longer_fit(
    case, results, tmp_path, monkeypatch
):
    def refuse(result):
        raise SteelyardError("The details have become stricter.")

    with Server(tmp_path, {case.board.name: case.board}) as server:
        for private in (False, True):
            rows = [Row(f"private: {private}", results[:1])]
            server.admin.import_rows(case.board.name, rows, private=private)
        with server.database.write() as session:
            session.execute(text("UPDATE cells SET version = 1"))  # so it is measured again
    monkeypatch.setattr(Result, "validate_details", refuse)
    monkeypatch.setattr(Result, "__init__", BaseModel.__init__)  # without the suite's own check
    with Server(tmp_path, {case.board.name: case.board}) as server:
        for row in server.rows(case.board.name):
            assert case.board.view(server.result(row.cells[0].id)).summary


def test_a_table_is_superseded_once_the_limit_changes(case, results, tmp_path):
    name = case.board.name
    with Server(tmp_path, {name: case.board}) as server:
        server.admin.import_rows(name, [Row("a", results[:1])], origin="run here", private=True)
    offer = f"data = {case.offer.data!r}\ncells = {list(case.offer.cells)}\n"
    offer += "min_models = 1\nmin_tasks = 1\n"
    for limit in ("", "limit = 7"):
        server.home.config.write_text(f"format = 1\n[boards.{name}]\n{offer}{limit}")
        with Server(tmp_path, {name: case.board}) as server:
            standings = Boards(server)[name]
            assert [t.superseded for t in standings.tables(standings.metric())] == [bool(limit)]


def test_a_missing_private_folder_is_an_error(case, tmp_path):
    entry = case.entries[0]
    cell = case.board.verify(entry, case.offer).cells[0]
    with pytest.raises(SteelyardError, match="no folder"):
        case.board.run(entry, cell, case.offer, Workplace(SEED, tmp_path / "gone", tmp_path))


def test_an_empty_upload_is_a_problem_without_the_servers_path(case, tmp_path):
    form = "files" if case.board.subject == "method" else "responses"
    verdict = case.board.verify(Entry(form, tmp_path), case.offer)
    assert verdict.problems
    assert not verdict.cells
    assert str(tmp_path) not in repr(verdict)
    other = replace(case.entries[0], form="model" if form == "files" else "files")
    assert case.board.verify(other, case.offer).problems[0].found == other.form


@pytest.mark.parametrize("name", NAMES)
def test_the_default_offer_can_be_served(name):
    board = pickle.loads(pickle.dumps(boards()[name]))  # as it reaches a cluster's worker
    columns = board.columns(board.default)
    assert board.name == name
    assert len({(column.metric, column.key) for column in columns}) == len(columns) > 0
    assert {column.metric for column in columns} <= {metric.key for metric in board.metrics}
    assert board.columns(Offer(data=board.default.data)) == columns
    assert board.about.citation.count("{") == board.about.citation.count("}") > 0


@pytest.mark.parametrize(
    ("name", "offer", "message"),
    [
        ("circuits", {"cells": ["ioi"]}, "TASK/MODEL"),
        ("circuits", {"cells": ["oi/gpt2"]}, "Did you mean 'ioi'"),
        ("circuits", {"cells": ["arc_easy/gemma2"]}, "has no generated data"),
        ("circuits", {"cells": ["ioi/gpt2"], "min_tasks": 2}, "at least 2 tasks"),
        ("circuits", {"settings": {"spilt": "test"}}, "Did you mean 'split'"),
        ("causal", {"cells": ["ioi/gpt2"]}, "TASK/VARIABLE/MODEL"),
        ("causal", {"cells": ["ioi/Country/gpt2"]}, "Unknown variable"),
        ("causal", {"data": "open"}, "has no open data"),
        ("robustness", {"cells": ["custom"]}, "Offer a folder"),
        ("robustness", {"settings": {"max_new_tokens": 0}}, "max new tokens must be at least 1"),
        ("humanlike", {"data": "generated"}, "nobody has answered generated"),
        ("humanlike", {"data": "open", "cells": ["E1"]}, "Choose from: E2, E3, E9"),
    ],
)
def test_an_offer_that_cannot_be_served_says_why(name, offer, message):
    with pytest.raises(SteelyardError, match=message):
        boards()[name].columns(Offer(**offer))
