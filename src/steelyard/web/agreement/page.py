"""Draw the agreement board's page, with what became of each column and model of an upload."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fastapi import Request, Response

from steelyard.agreement import Column, ScoreTable, board, views, wording
from steelyard.agreement.advice import NothingToTest
from steelyard.agreement.cures import for_visitors
from steelyard.core.errors import SteelyardError, quote
from steelyard.core.view import Grid
from steelyard.server.records import BadInput
from steelyard.web.agreement.address import AgreementQuery, usual_order
from steelyard.web.agreement.rankings import REFUSED, SERVER_SOURCE, AgreementBoard, TestedCatalog
from steelyard.web.agreement.uploads import NO_MATCH, UploadAnswers
from steelyard.web.guards import visitor
from steelyard.web.rendering import WebSite

MOST_OFFERED = 200
"""A menu or a list of columns on the page is cut off after this many."""
_FATES = {
    "unknown": "Unknown to the catalog",
    "refused": "Match refused",
    "outside": "Known, but outside the aggregate",
    "untested": "Only in columns that were not tested",
    "known": "Known to the catalog",
    "used": "Used",
    "": "Not looked up",
}


class YourColumn(NamedTuple):
    """An uploaded column's row in the ranking or among the untested, and the notes on it alone."""

    row: Mapping[str, Any]
    notes: list[str]


class YourModel(NamedTuple):
    """An uploaded model, with its names in the catalog and those that it may have there."""

    name: str
    fate: str
    matches: Sequence[str]
    suggestions: Sequence[str]


@dataclass(frozen=True)
class Refused:
    """Why a form changed nothing, and the address of a new upload that answers may still save."""

    error: SteelyardError
    is_upload: bool = False
    address: str = ""


def board_page(
    site: WebSite,
    agreement: AgreementBoard,
    request: Request,
    choice: AgreementQuery,
    refused: Refused | None = None,
) -> Response:
    """Draw the board. Whatever cannot be tested, the upload and the settings stay on the page."""
    errors: list[SteelyardError] = []
    upload = reading = tested = failure = None
    try:
        upload = agreement.uploads.find(visitor(request), choice.upload)
    except SteelyardError as error:
        choice, errors = choice.with_upload(), [*errors, error]
    try:
        catalog = agreement.catalog(choice.catalog or choice.members_of)
    except SteelyardError as error:
        choice, errors = choice.but(catalog="", members_of=""), [*errors, error]
        catalog = agreement.catalog("")
    try:
        reading = agreement.read(upload) if upload else None
        tested = agreement.test(choice, upload)
    except SteelyardError as error:
        failure = error
        errors.append(error)
    outcome = tested or (failure if isinstance(failure, NothingToTest) else None)
    used = outcome.catalog if outcome else catalog
    usual = agreement.usual(catalog if used == "none" else used)
    table = reading.table if reading else None
    file, answers = upload or (None, UploadAnswers())
    columns, notes = _your_columns(tested) if tested and file else ([], [])
    has_names = answers.alias or (outcome and used != "none")
    first = refused.error if refused else next(iter(errors), None)
    return site.form(
        request,
        "agreement",
        getattr(first, "status", BadInput.status) if first else 200,
        board=board,
        wording=wording,
        choice=choice,
        errors=errors,
        refused=refused,
        open_option=getattr(failure, "option", ""),
        catalogs=agreement.catalogs(),
        used=used,
        usual=usual,
        members=_members(usual, choice),
        has_server_columns=agreement.server_columns() is not None,
        tested=tested,
        grids=_closing_grids(tested, shown_above=bool(file)) if tested else [],
        file=file,
        answers=answers,
        reading=reading,
        directions=_directions(table.columns if table else ()),
        columns=columns,
        models_used=_models_used(tested) if tested and file else "",
        notes=notes,
        models=_your_models(table, answers.meant, outcome) if table and has_names else [],
        for_visitors=lambda text: site.server.pathless(for_visitors(text)),
        usual_order=usual_order,
        most=MOST_OFFERED,
        no_match=NO_MATCH,
    )


def tidied(agreement: AgreementBoard, choice: AgreementQuery) -> AgreementQuery:
    """Drop ticks that only repeat a catalog's usual members. Other ticks settle the catalog."""
    if not (choice.members_of and choice.members):
        return choice
    if "all" in choice.members:
        return choice.but(members=("all",), members_of="")
    with suppress(SteelyardError):  # the page says what is wrong with the catalog
        if {*choice.members} == {*agreement.usual(choice.members_of).members}:
            return choice.but(members=(), members_of="")
    return choice.but(catalog=choice.catalog or choice.members_of)


def _members(usual: TestedCatalog, choice: AgreementQuery) -> dict[str, bool]:
    """List what can be a member, ticked ones first. An upload changes none of these names."""
    table, asked = board.joined(usual.catalog), choice.members_in(usual.catalog)
    ticked = [name if (at := table.find(name)) is None else table.benchmarks[at] for name in asked]
    if "all" in asked or (not asked and choice.members_of != usual.catalog):
        ticked = usual.members
    names = sorted({*ticked, *table.benchmarks}, key=lambda n: (n not in ticked, n.casefold()))
    return {name: name in ticked for name in names}


def _directions(columns: Sequence[Column]) -> dict[str, str]:
    """Say which scores were taken for the best, in each column whose direction is known."""
    return {
        c.name: "lower" if c.lower_is_better else "higher" for c in columns if c.direction_known
    }


def _models_used(tested: TestedCatalog) -> str:
    """Count the upload's models, without those that only the server's own columns have."""
    details, uploaded = tested.result.details, set(tested.tables[0].models)
    fates = {fate: [*uploaded & {*names}] for fate, names in details["your_models"].items()}
    return wording.models_used(details | {"your_models": fates})


def _your_columns(tested: TestedCatalog) -> tuple[list[YourColumn], list[str]]:
    """Give each uploaded column with the notes that name no other, and then the remaining notes."""
    details = tested.result.details
    columns = [
        YourColumn(row, [])
        for row in (*tested.rows, *details["untested"])
        if row["yours"] and not row["source"].startswith(SERVER_SOURCE)
    ]
    warnings = (text for text in details["warnings"] if not text.startswith("Not tested"))
    general: list[str] = []
    for note in map(for_visitors, (*warnings, *details["notes"])):
        named = [column for column in columns if quote(column.row["name"]) in note]
        (named[0].notes if len(named) == 1 else general).append(note)
    return columns, general


def _your_models(
    table: ScoreTable, meant: Mapping[str, str], outcome: TestedCatalog | NothingToTest | None
) -> list[YourModel]:
    """List the upload's models, with those that most need an answer first."""
    details = outcome.result.details if isinstance(outcome, TestedCatalog) else {}
    if isinstance(outcome, NothingToTest):
        details = {"matches": outcome.matches, "unmatched": outcome.unmatched}
    matches, unmatched = details.get("matches", {}), details.get("unmatched", {})
    fates = dict.fromkeys(matches, "known") | dict.fromkeys(unmatched, "unknown")
    fates |= {
        name: fate for fate, names in details.get("your_models", {}).items() for name in names
    }
    first = {name: one for one, names in details.get("merged", {}).items() for name in names}
    models = []
    for name in table.models:
        is_refused = meant.get(name) == NO_MATCH
        row = name + REFUSED if is_refused else first.get(name, name)
        fate = _FATES["refused" if is_refused else fates.get(row, "")]
        twin = details.get("chat_twins", {}).get(row)
        near = [twin] if twin else unmatched.get(row, ())
        models.append(YourModel(name, fate, matches.get(row, ()), near))
    order = list(_FATES.values())
    return sorted(models, key=lambda model: order.index(model.fate))


def _closing_grids(tested: TestedCatalog, *, shown_above: bool) -> list[Grid]:
    """Tabulate what was not tested and where the scores come from, without advice on flags."""
    result = tested.result
    if shown_above:
        result = result.model_copy(
            update={"details": result.details | {"notes": [], "unmatched": {}}}
        )
    return [
        replace(
            grid,
            caption=for_visitors(grid.caption),
            rows=[[row[0], *map(for_visitors, row[1:])] for row in grid.rows],
        )
        for grid in views.joining_grids(result)
    ]
