"""`steelyard admin`. Each command works on the home directly, whether or not the server runs."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option, Typer

import steelyard
from steelyard.cli.options import writes
from steelyard.cli.server.hosting import Database, Home, home_folder, open_server
from steelyard.cli.server.submitting import Json
from steelyard.core.errors import SteelyardError, count
from steelyard.core.progress import note, say

if TYPE_CHECKING:
    from steelyard.core.view import Grid

app = Typer(help="Look after a leaderboard that you host.", no_args_is_help=True)

Account = Annotated[str, Argument(help="The account's public name.")]
Id = Annotated[str, Argument(help="A submission's id.")]
Target = Annotated[str, Argument(help="A finished submission's id, or a row's.")]
Reason = Annotated[str | None, Option(help="Shown to everyone.")]
Undo = Annotated[bool, Option("--undo", help="Take it back.")]


@app.command()
def init(home: Home = None, database: Database = None, as_json: Json = False) -> None:
    """Make a home, and print the path of its config."""
    with open_server(home, database, make=True) as server:
        _answer({"config": str(server.home.config)}, as_json, server.home.config)


@app.command()
def add_account(
    name: Account,
    email: Annotated[str | None, Option(help="For you alone; never shown.")] = None,
    home: Home = None,
    database: Database = None,
    as_json: Json = False,
) -> None:
    """Open an account and print its token, which is not shown again."""
    with open_server(home, database, make=True) as server:
        issued = server.accounts.add(name, email)
    _answer({"name": name, "token": issued}, as_json, issued)


@app.command()
def token(
    name: Account, home: Home = None, database: Database = None, as_json: Json = False
) -> None:
    """Print one more token for an account."""
    with open_server(home, database) as server:
        issued = server.accounts.issue(name)
    _answer({"name": name, "token": issued}, as_json, issued)


@app.command()
def revoke(
    name: Account, home: Home = None, database: Database = None, as_json: Json = False
) -> None:
    """Revoke all of an account's tokens."""
    with open_server(home, database) as server:
        revoked = server.accounts.revoke(name)
    _answer({"name": name, "revoked": revoked}, as_json)
    note(f"Revoked {count(revoked, 'token')}.")


@app.command()
def accounts(home: Home = None, database: Database = None, as_json: Json = False) -> None:
    """List the accounts."""
    with open_server(home, database) as server:
        _print(server.accounts.listing(), as_json)


@app.command()
def rows(home: Home = None, database: Database = None, as_json: Json = False) -> None:
    """List every board's rows, hidden ones too."""
    with open_server(home, database) as server:
        _print(server.admin.listing(), as_json)


@app.command()
def show(id: Id, home: Home = None, database: Database = None, as_json: Json = False) -> None:
    """Show a submission's tracebacks, and with --json its whole Results. Both are private."""
    from pydantic import TypeAdapter

    from steelyard.cli.output import print_view
    from steelyard.server.admin import JobRecord
    from steelyard.server.views import submission_view

    with open_server(home, database) as server:
        found, jobs = server.submission(id), server.admin.jobs(id)
    if as_json:
        say(TypeAdapter(list[JobRecord]).dump_json(jobs, indent=2).decode())
        return
    print_view(submission_view(found))
    for job in jobs:
        if job.traceback:
            say(f"\n{job.cell or 'The check'}, last failure:\n{job.traceback}")


@app.command()
def retry(id: Id, home: Home = None, database: Database = None, as_json: Json = False) -> None:
    """Queue a failed submission again, keeping its finished cells."""
    with open_server(home, database) as server:
        server.admin.retry(id)
    _answer({"id": id, "state": "PENDING"}, as_json)
    note(f"{id} is PENDING again.")


@app.command()
def hide(
    id: Target,
    reason: Reason = None,
    undo: Undo = False,
    home: Home = None,
    database: Database = None,
    as_json: Json = False,
) -> None:
    """Take a row off its board."""
    _mark(id, "hidden", reason, undo, home, database)
    _answer({"id": id, "hidden": reason}, as_json)


@app.command()
def flag(
    id: Target,
    reason: Reason = None,
    undo: Undo = False,
    home: Home = None,
    database: Database = None,
    as_json: Json = False,
) -> None:
    """Put a warning beside a row."""
    _mark(id, "flag", reason, undo, home, database)
    _answer({"id": id, "flag": reason}, as_json)


@app.command("import")
def import_(
    board: Annotated[str, Argument(help="circuits, causal, robustness or humanlike.")],
    paths: Annotated[
        list[Path], Argument(help="Results, the published board's result files, or their folders.")
    ],
    name: Annotated[str | None, Option(help="Put them all in the row of this name.")] = None,
    description: Annotated[str, Option(help="Shown with each row.")] = "",
    origin: Annotated[str, Option(help="imported, self-reported or 'run here'.")] = "imported",
    baseline: Annotated[bool, Option("--baseline", help="Mark them as baselines.")] = False,
    private: Annotated[
        bool, Option("--private", help="Their items are private: publish rounded scores alone.")
    ] = False,
    parameters: Annotated[int | None, Option(min=1, max=10**15, help="A model's size.")] = None,
    licence: Annotated[str | None, Option(help="A model's licence.")] = None,
    home: Home = None,
    database: Database = None,
    as_json: Json = False,
) -> None:
    """Put results on a board, and print their rows' ids."""
    with open_server(home, database, make=True) as server:
        target = server.board(board)
        read = [
            replace(row, name=name or row.name, description=description or row.description)
            for path in paths
            for row in target.read(path)
        ]
        ids = server.admin.import_rows(
            target.name,
            read,
            origin=origin,
            baseline=baseline,
            private=private,
            parameters=parameters,
            licence=licence,
        )
    _answer({"rows": ids}, as_json, *ids)
    note(f"Imported {count(len(ids), 'row')}.")


@app.command()
def backup(
    file: Annotated[Path, Argument(help="The zip to write.", callback=writes("a zip archive"))],
    home: Home = None,
    database: Database = None,
    as_json: Json = False,
) -> None:
    """Save the database, the uploads, the config and the secret in one file."""
    with open_server(home, database) as server:
        steelyard.server.back_up(server, file)
    _answer({"file": str(file)}, as_json)
    note(f"Wrote {file}. It holds the server's secret, so keep it private.")


@app.command()
def restore(
    file: Annotated[Path, Argument(help="A backup.")],
    home: Home = None,
    database: Database = None,
    as_json: Json = False,
) -> None:
    """Make a new home from a backup, on SQLite or on an empty --database."""
    steelyard.server.restore(file, home_folder(home), database=database)
    _answer({"home": str(home_folder(home))}, as_json)
    note(f"Restored {file} to {home_folder(home)}")


@app.command()
def export(
    folder: Annotated[Path, Argument(help="Where to write the site.", callback=writes("a folder"))],
    home: Home = None,
    database: Database = None,
    as_json: Json = False,
) -> None:
    """Write the public site as static files."""
    from steelyard.web import export_site

    with open_server(home, database) as server:
        index = export_site(server, folder)
    _answer({"index": str(index)}, as_json)
    note(f"Wrote the site to {folder}")


def _mark(
    id: str,
    mark: Literal["flag", "hidden"],
    reason: str | None,
    undo: bool,
    home: Path | None,
    database: str | None,
) -> None:
    if undo == (reason is not None):
        raise SteelyardError("Give either a --reason, which everyone will see, or --undo.")
    with open_server(home, database) as server:
        server.admin.mark(id, mark, reason)


def _answer(record: dict[str, object], as_json: bool, *lines: object) -> None:
    for line in [json.dumps(record, indent=2)] if as_json else lines:
        say(str(line))


def _print(grid: "Grid", as_json: bool) -> None:
    from steelyard.cli.output import print_view
    from steelyard.core.view import View

    if as_json:
        keys = [name.lower().replace("-", "") for name in grid.header]
        say(json.dumps([dict(zip(keys, row, strict=True)) for row in grid.rows], indent=2))
    else:
        print_view(View(grid.title, f"{len(grid.rows)} in all", [grid]))
