"""The leaderboard's commands: `serve`, `submit`, `status`, `withdraw` and `admin`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import App, Parameter
from pydantic import BaseModel, TypeAdapter

import steelyard
from steelyard.cli.output import JsonOutput, print_view
from steelyard.core.errors import SteelyardError, choose, count
from steelyard.core.files import check_name, write_atomically
from steelyard.core.options import flag
from steelyard.core.progress import note, say
from steelyard.core.view import Grid, View
from steelyard.server.options import (
    ClientOptions,
    FreeText,
    HomeOptions,
    ImportOptions,
    ServeOptions,
    SubmitOptions,
)

if TYPE_CHECKING:
    from steelyard.server import Client, Server, Submission

admin = App(name="admin", help="Look after a leaderboard that you host.")

AccountName = Annotated[str, Parameter(help="The account's public name.")]
AccountNames = Annotated[list[str], Parameter(help="The accounts, as `admin waiting` names them.")]
BoardName = Annotated[str, Parameter(help="The board: circuits, causal, robustness or humanlike.")]
SubmissionId = Annotated[str, Parameter(help="The submission's id.")]
RowId = Annotated[str, Parameter(help="A row's id, or a finished submission's for all its rows.")]
BackupFile = Annotated[Path, Parameter(help="The backup, which is a zip file.")]
Wait = Annotated[bool, Parameter(help="Follow the submission, and exit with 1 unless it finishes.")]


class ReplyOutput(JsonOutput):
    """The output of a submitter's command, which is the server's reply and not a Result."""

    heading = "Output"

    as_json: bool = False
    """Print the reply as JSON, and nothing else."""
    out: Path | None = None
    """Save the reply to this JSON file."""

    def reply(self, record: BaseModel, *views: View) -> None:
        """Print a reply, and save it."""
        if self.as_json:
            say(record.model_dump_json(indent=2))
        for view in () if self.as_json else views:
            print_view(view)
        if self.out is not None:
            write_atomically(self.out, record.model_dump_json(indent=2))


class AdminOptions(HomeOptions):
    """The options of every `admin` command. Each works whether or not the server is running."""

    heading = "Output"

    as_json: Annotated[bool, flag("--json")] = False
    """Print the reply as JSON, and nothing else."""

    def reply(self, record: object, *lines: object) -> None:
        """Print the record as JSON, or else the lines."""
        for line in [json.dumps(record, indent=2)] if self.as_json else lines:
            say(str(line))

    def table(self, grid: Grid) -> None:
        """Print a table, or its rows as JSON."""
        keys = [name.lower().replace("-", "") for name in grid.header]
        self.reply([dict(zip(keys, row, strict=True)) for row in grid.rows])
        if not self.as_json:
            print_view(View(grid.title, f"{len(grid.rows)} in all", [grid]))


class MarkOptions(AdminOptions):
    """Why a row is flagged or hidden."""

    reason: FreeText = None
    """The reason, which everyone will see."""
    undo: bool = False
    """Remove the mark that an earlier command set."""


def serve(*, home: HomeOptions = HomeOptions(), options: ServeOptions = ServeOptions()) -> None:
    """Host the leaderboards, take submissions and score them."""
    from steelyard.web import create_app

    with _open_server(home, make=True) as server:
        steelyard.server.serve(server, create_app(server), options=options)


def submit(
    board: BoardName,
    source: str,
    /,
    *,
    wait: Wait = False,
    options: SubmitOptions = SubmitOptions(),
    output: ReplyOutput = ReplyOutput(),
) -> None:
    """Send a method or a model to a leaderboard.

    Args:
        source: A folder, an archive, a file of responses, or an id on the hub.
    """
    output.check([source])
    if (options.data or options.limit) and not options.dry_run:
        raise SteelyardError("--data and --limit go with --dry-run. A server chooses its own.")
    if options.dry_run or options.check:
        return _dry_run(board, source, options, output)
    named = options.model_dump(include={"name", "description", "revision"}, exclude_none=True)
    with _connect(options) as client:
        draft = steelyard.server.Draft(board=board, **named)
        admitted = client.submit(draft, source, steelyard.app.boards())
        found = admitted.submission
        if admitted.receipt:
            note(f"Submitted as {found.id}. Its receipt, shown only now: {admitted.receipt}")
        else:
            note(f"You have sent this content before, as {found.id}. No slot was used.")
        found = _follow(client, found.id) if wait else found
    output.reply(admitted.model_copy(update={"submission": found}), found.view())
    raise SystemExit(int(wait and found.state != "FINISHED"))


def status(
    id: str | None = None,
    /,
    *,
    wait: Wait = False,
    options: ClientOptions = ClientOptions(),
    output: ReplyOutput = ReplyOutput(),
) -> None:
    """Show how far a submission has got, or the queue and your quota.

    Args:
        id: The submission to show. By default, all of yours, or everyone's if you give no token.
    """
    output.check()
    with _connect(options) as client:
        if id:
            found = _follow(client, id) if wait else client.submission(id)
            output.reply(found, found.view())
            raise SystemExit(int(wait and found.state != "FINISHED"))
        if wait:
            raise SteelyardError("Name the submission to wait for.")
        account = client.account() if options.token else None
        queue = client.queue(account.name if account else None)
    output.reply(queue, queue.view(account))


def withdraw(
    id: SubmissionId,
    /,
    *,
    receipt: str | None = None,
    options: ClientOptions = ClientOptions(),
    output: ReplyOutput = ReplyOutput(),
) -> None:
    """Take an unfinished submission out of the queue, and get its slot back.

    Args:
        receipt: The submission's receipt, which serves in place of its owner's token.
    """
    output.check()
    with _connect(options) as client:
        found = client.withdraw(id, receipt)
    output.reply(found, found.view())


@admin.command
def init(*, options: AdminOptions = AdminOptions()) -> None:
    """Make a server's home, and print the path of its config."""
    with _open_server(options, make=True) as server:
        options.reply({"config": str(server.home.config)}, server.home.config)


@admin.command
def add_account(
    name: AccountName, /, *, email: str | None = None, options: AdminOptions = AdminOptions()
) -> None:
    """Open an account and print its token, which is not shown again.

    Args:
        email: The owner's e-mail address, which only you can see.
    """
    with _open_server(options, make=True) as server:
        issued = server.accounts.add(name, email)
    options.reply({"name": name, "token": issued}, issued)


@admin.command
def token(
    name: AccountName, /, *, replace: bool = False, options: AdminOptions = AdminOptions()
) -> None:
    """Print one more token for an account.

    Args:
        replace: Revoke the account's other tokens, and sign its browsers out.
    """
    with _open_server(options) as server:
        issued = server.accounts.issue(name, replace=replace)
    options.reply({"name": name, "token": issued}, issued)


@admin.command
def revoke(name: AccountName, /, *, options: AdminOptions = AdminOptions()) -> None:
    """Revoke every token of an account, and sign its browsers out."""
    with _open_server(options) as server:
        revoked = server.accounts.revoke(name)
    options.reply({"name": name, "revoked": revoked})
    note(f"Revoked {count(revoked, 'token')}.")


@admin.command
def accounts(*, options: AdminOptions = AdminOptions()) -> None:
    """List the approved accounts."""
    with _open_server(options) as server:
        options.table(server.accounts.listing())
        if asked := server.accounts.waiting().rows:
            note(f"`steelyard admin waiting` lists {count(len(asked), 'account')} to approve.")


@admin.command
def waiting(*, options: AdminOptions = AdminOptions()) -> None:
    """List the accounts that wait for your approval."""
    with _open_server(options) as server:
        options.table(server.accounts.waiting())


@admin.command
def approve(names: AccountNames, /, *, options: AdminOptions = AdminOptions()) -> None:
    """Let waiting accounts submit."""
    with _open_server(options) as server:
        server.accounts.approve(*names)
    options.reply({"approved": names})
    note(f"Approved {', '.join(names)}. No e-mail is sent; the site shows it to them.")


@admin.command
def decline(names: AccountNames, /, *, options: AdminOptions = AdminOptions()) -> None:
    """Delete waiting accounts, with their tokens and e-mail addresses."""
    with _open_server(options) as server:
        server.accounts.decline(*names)
    options.reply({"declined": names})
    note(f"Declined {', '.join(names)}.")


@admin.command
def rows(*, options: AdminOptions = AdminOptions()) -> None:
    """List the rows of every board, hidden ones too."""
    with _open_server(options) as server:
        options.table(server.admin.listing())


@admin.command
def show(id: SubmissionId, /, *, options: AdminOptions = AdminOptions()) -> None:
    """Show a submission's tracebacks, and with --json its whole Results. Both are private."""
    with _open_server(options) as server:
        found, jobs = server.submission(id), server.admin.jobs(id)
    if options.as_json:
        say(TypeAdapter(Any).dump_json(jobs, indent=2).decode())
        return
    print_view(found.view())
    for job in jobs:
        if job.traceback:
            say(f"\n{job.cell or 'The check'}, last failure:\n{job.traceback}")


@admin.command
def retry(id: SubmissionId, /, *, options: AdminOptions = AdminOptions()) -> None:
    """Queue a failed submission again, keeping its finished cells."""
    with _open_server(options) as server:
        server.admin.retry(id)
    options.reply({"id": id, "state": "PENDING"})
    note(f"{id} is PENDING again.")


@admin.command
def hide(id: RowId, /, *, options: MarkOptions = MarkOptions()) -> None:
    """Take a row off its board."""
    _mark(id, "hidden", options)


@admin.command(name="flag")
def flag_(id: RowId, /, *, options: MarkOptions = MarkOptions()) -> None:
    """Put a warning beside a row."""
    _mark(id, "flag", options)


@admin.command(name="import")
def import_(
    board: BoardName,
    paths: list[Path],
    /,
    *,
    shown: ImportOptions = ImportOptions(),
    options: AdminOptions = AdminOptions(),
) -> None:
    """Put results on a board, and print the ids of their rows.

    Args:
        paths: Saved Results, the published leaderboard's result files, or folders of either.
    """
    with _open_server(options, make=True) as server:
        target = server.board(board)
        read = [row for path in paths for row in target.read(path)]
        ids = server.admin.import_rows(target.name, read, options=shown)
    options.reply({"rows": ids}, *ids)
    note(f"Imported {count(len(ids), 'row')}.")


@admin.command
def backup(file: BackupFile, /, *, options: AdminOptions = AdminOptions()) -> None:
    """Save the database, the uploads, the config and the secret in one file."""
    check_name(file, "a zip archive")
    with _open_server(options) as server:
        steelyard.server.back_up(server, file)
    options.reply({"file": str(file)})
    note(f"Wrote {file}. It holds the server's secret, so keep it private.")


@admin.command
def restore(file: BackupFile, /, *, options: AdminOptions = AdminOptions()) -> None:
    """Make a new home from a backup, on SQLite or on an empty --database."""
    steelyard.server.restore(file, options.folder, database=options.database)
    options.reply({"home": str(options.folder)})
    note(f"Restored {file} to {options.folder}")


@admin.command
def export(folder: Path, /, *, options: AdminOptions = AdminOptions()) -> None:
    """Write the public site as static files.

    Args:
        folder: An empty folder, or one that holds an earlier export.
    """
    from steelyard.web import export_site

    check_name(folder, "a folder")
    with _open_server(options) as server:
        options.reply({"index": str(export_site(server, folder))})
    note(f"Wrote the site to {folder}")


def _open_server(options: HomeOptions, *, make: bool = False) -> "Server":
    from steelyard.app import registry
    from steelyard.server.config import Home

    is_new = not Home(options.folder).exists()
    if is_new and not make:
        raise SteelyardError(f"{options.folder} is not a server's home. Name one with --home.")
    server = steelyard.server.Server(
        options.folder, registry.boards(), database=options.database or None
    )
    if is_new:
        note(f"Made a new home. Its settings are in {server.home.config}")
    return server


def _mark(id: str, mark: Literal["flag", "hidden"], options: MarkOptions) -> None:
    if options.undo == (options.reason is not None):
        raise SteelyardError("Give either a --reason, which everyone will see, or --undo.")
    with _open_server(options) as server:
        server.admin.mark(id, mark, options.reason)
    options.reply({"id": id, mark: options.reason})


def _connect(options: ClientOptions) -> "Client":
    return steelyard.server.Client(options.server or "http://127.0.0.1:8000", options.token)


def _follow(client: "Client", id: str) -> "Submission":
    said = None
    for found in client.follow(id):
        if found.progress() != said:
            note(said := found.progress())
    return found


def _dry_run(name: str, source: str, options: SubmitOptions, output: ReplyOutput) -> None:
    from steelyard.app import registry

    boards = registry.boards()
    board = boards[choose("board", name, boards)]
    found = steelyard.server.dry_run(board, source, options=options)
    for warning in found.warnings:
        note(f"Warning: {warning}")
    output.reply(found, *map(board.view, found.results))
    default = "the default rules (--server takes a server's)"
    rules = f"the rules of {options.server}" if options.server else default
    note(f"It is valid under {rules}. Nothing was sent.")
