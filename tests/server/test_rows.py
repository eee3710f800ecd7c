import pytest
from sqlalchemy import select

from steelyard.core.board import DRAWS, Row
from steelyard.core.errors import SteelyardError
from steelyard.core.executor import LocalExecutor
from steelyard.server.database import DbCell
from steelyard.server.records import NotFound
from tests.support.board import BOARDS, MARKER, result, settled, submit
from tests.support.postgresql import on_both


def values(row):
    return {measure.column.key: measure.score.value for measure in row.measures}


@on_both
def test_an_imported_row_comes_back_as_it_went_in(host):
    server, north = host(), result("north", 0.2)
    server.admin.import_rows("guesses", [Row("Random", [north], "A floor")], baseline=True)
    (row,) = host().rows("guesses")
    assert (row.name, row.description, row.origin) == ("Random", "A floor", "imported")
    assert (row.baseline, row.conditions, row.owner) == (True, "starter data", None)
    assert server.result(row.cells[0].id) == north
    (stored,), (measure,) = row.measures, BOARDS["guesses"].measures(north)
    assert len(stored.draws) == DRAWS
    assert stored.model_copy(update={"draws": list(stored.draws)}) == measure


@on_both
def test_importing_extends_a_row_and_replaces_its_cells(host):
    server, south, newer = host(), result("south", 0.2), result("north", 0.9)
    for one in (result("north", 0.2), south, south, newer):
        server.admin.import_rows("guesses", [Row("Mine", [one])])
        server.rows("guesses")
    (row,) = server.rows("guesses")
    assert len(row.cells) == 2
    assert values(row) == {
        "north": newer.scores["north"].value,
        "south": south.scores["south"].value,
    }


def test_other_conditions_commits_and_origins_are_other_rows(host):
    server = host()
    results = [
        result("north", 0.2, board="guessers", data=data, model_commit=commit)
        for data, commit in (("starter", "a"), ("starter", "b"), ("generated", "a"))
    ]
    for origin in ("imported", "self-reported"):
        server.admin.import_rows("guessers", [Row("lab/model", results)], origin=origin)
    assert len(server.rows("guessers")) == 6


def test_one_wrong_result_imports_nothing(host):
    server = host()
    rows = [Row("Good", [result("north", 0)]), Row("Bad", [result("north", 0, board="guessers")])]
    with pytest.raises(SteelyardError, match="'Bad' is a result of guessers"):
        server.admin.import_rows("guesses", rows)
    assert server.rows("guesses") == ()


def test_an_import_takes_the_commands_options(host):
    server, rows = host(), [Row("a", [result("north", 0)]), Row("b", [result("south", 0)])]
    with pytest.raises(SteelyardError, match="parameters must be at least 1"):
        server.admin.import_rows("guesses", rows, parameters=0)
    server.admin.import_rows("guesses", rows, name="Both", description="Joined")
    (row,) = server.rows("guesses")
    assert (row.name, row.description, len(row.cells)) == ("Both", "Joined", 2)


def test_a_private_import_is_redacted(host):
    server = host()
    server.admin.import_rows("guesses", [Row("Mine", [result("north", 0)])], private=True)
    (cell,) = server.rows("guesses")[0].cells
    assert cell.private
    assert server.result(cell.id).details == {}


@on_both
def test_flagging_and_hiding_reach_another_servers_cache(host):
    site, admin = host(), host().admin
    (id,) = admin.import_rows("guesses", [Row("Mine", [result("north", 0)])])
    before, revision = site.rows("guesses"), site.revision()
    assert site.rows("guesses") is before

    admin.mark(id, "flag", "Tuned on the test split")
    assert site.revision() != revision
    assert site.rows("guesses")[0].flag == "Tuned on the test split"
    admin.mark(id, "hidden", "Asked for")
    assert site.rows("guesses") == ()
    with pytest.raises(NotFound):
        site.result(before[0].cells[0].id)
    admin.mark(id, "hidden", None)
    admin.mark(id, "flag", None)
    assert site.rows("guesses") == before


@on_both
def test_cells_of_an_earlier_release_are_measured_again_from_their_whole_results(host):
    server = host()
    server.start(LocalExecutor)
    settled(server, submit(server, server.accounts.add("ada"), 0.123).submission.id)
    server.admin.import_rows("guesses", [Row("Kept", [result("north", 0.2)])], private=True)
    submitted, imported = server.rows("guesses")
    server.stop()
    with server.database.write() as session:
        for cell in session.scalars(select(DbCell)):
            cell.version = 1
            cell.measures = [
                record | {"items": "old", "column": record["column"] | {"label": "Old"}}
                for record in cell.measures
            ]
    again, kept = host().rows("guesses")
    assert (again.cells[0].id, again.measures) == (submitted.cells[0].id, submitted.measures)
    assert MARKER not in server.result(again.cells[0].id).to_json()
    assert (kept.measures[0].items, kept.measures[0].draws) == ("old", imported.measures[0].draws)
    assert kept.measures[0].column == imported.measures[0].column
