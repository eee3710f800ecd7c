"""`steelyard submit`, `status` and `withdraw`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

import steelyard
from steelyard.cli.options import writes
from steelyard.core.errors import SteelyardError, choose
from steelyard.core.files import check_outputs, write_atomically
from steelyard.core.progress import note, say

if TYPE_CHECKING:
    from pydantic import BaseModel

    from steelyard.core.view import View
    from steelyard.server import Client, Submission

app = Typer()

LOCAL = "http://127.0.0.1:8000"

Url = Annotated[
    str | None,
    Option("--server", envvar="STEELYARD_SERVER", help=f"Its address; by default {LOCAL}."),
]
Token = Annotated[
    str | None, Option("--token", envvar="STEELYARD_TOKEN", help="From the server's operator.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else.")]
Out = Annotated[Path | None, Option("--out", help="Save the same JSON.", callback=writes("JSON"))]
Wait = Annotated[bool, Option("--wait", help="Follow it to its end; exit 1 unless it finishes.")]


@app.command()
def submit(
    board: Annotated[str, Argument(help="circuits, causal, robustness or humanlike.")],
    source: Annotated[
        str, Argument(help="A folder, an archive, a file of responses, or an id on the hub.")
    ],
    name: Annotated[str, Option(help="Of its row; by default the source's.")] = "",
    description: Annotated[str, Option(help="Shown with its row.")] = "",
    revision: Annotated[str, Option(help="A branch, tag or commit on the hub.")] = "",
    server: Url = None,
    token: Token = None,
    wait: Wait = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check and score it here on public data; send nothing.")
    ] = False,
    data: Annotated[str | None, Option(help="Of a dry run: starter, open or official.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Items of a dry run.")] = None,
    as_json: Json = False,
    out: Out = None,
) -> None:
    """Send a method or a model to a leaderboard."""
    from steelyard.server.views import submission_view

    check_outputs([out], [source])
    if dry_run:
        _rehearse(board, source, revision, server, data, limit, as_json, out)
        return
    if data or limit:
        raise SteelyardError("--data and --limit go with --dry-run. A server chooses its own.")
    draft = steelyard.server.Draft(
        board=board, name=name, description=description, revision=revision
    )
    with steelyard.server.Client(server or LOCAL, token) as client:
        admitted = client.submit(draft, source)
        found = admitted.submission
        if admitted.receipt:
            note(f"Submitted as {found.id}. Its receipt, shown only now: {admitted.receipt}")
        else:
            note(f"You have sent this content before, as {found.id}. No slot was used.")
        found = _follow(client, found.id) if wait else found
    _print(
        admitted.model_copy(update={"submission": found}), [submission_view(found)], as_json, out
    )
    raise Exit(int(wait and found.state != "FINISHED"))


@app.command()
def status(
    id: Annotated[
        str | None, Argument(help="A submission; by default yours, or all without a token.")
    ] = None,
    server: Url = None,
    token: Token = None,
    wait: Wait = False,
    as_json: Json = False,
    out: Out = None,
) -> None:
    """Show where a submission stands, or the queue and your quota."""
    from steelyard.server.views import queue_view, submission_view

    check_outputs([out])
    with steelyard.server.Client(server or LOCAL, token) as client:
        if id:
            found = _follow(client, id) if wait else client.submission(id)
            _print(found, [submission_view(found)], as_json, out)
            raise Exit(int(wait and found.state != "FINISHED"))
        if wait:
            raise SteelyardError("Name the submission to wait for.")
        account = client.account() if token else None
        queue = client.queue(account.name if account else None)
    _print(queue, [queue_view(queue, account)], as_json, out)


@app.command()
def withdraw(
    id: Annotated[str, Argument(help="A submission that has not finished.")],
    receipt: Annotated[str | None, Option(help="Serves in place of the owner's token.")] = None,
    server: Url = None,
    token: Token = None,
    as_json: Json = False,
    out: Out = None,
) -> None:
    """Take a submission out of the queue, and get its slot back."""
    from steelyard.server.views import submission_view

    check_outputs([out])
    with steelyard.server.Client(server or LOCAL, token) as client:
        found = client.withdraw(id, receipt)
    _print(found, [submission_view(found)], as_json, out)


def _rehearse(
    name: str,
    source: str,
    revision: str,
    server: str | None,
    data: str | None,
    limit: int | None,
    as_json: bool,
    out: Path | None,
) -> None:
    from steelyard.app.registry import boards
    from steelyard.server.rehearsal import public_offer, rehearse

    board, served = boards()[choose("board", name, boards())], None
    if server:
        with steelyard.server.Client(server) as client:
            served = client.board(board.name).offer
    found = rehearse(board, public_offer(board, served, data, limit), source, revision)
    for warning in found.warnings:
        note(f"Warning: {warning}")
    _print(found, [board.view(result) for result in found.results], as_json, out)
    rules = f"the rules of {server}" if server else "the default rules (--server takes a server's)"
    note(f"It is valid under {rules}. Nothing was sent.")


def _follow(client: "Client", id: str) -> "Submission":
    from steelyard.server.views import standing

    said = None
    for found in client.follow(id):
        if standing(found) != said:
            note(said := standing(found))
    return found


def _print(record: "BaseModel", views: "list[View]", as_json: bool, out: Path | None) -> None:
    from steelyard.cli.output import print_view

    if as_json:
        say(record.model_dump_json(indent=2))
    else:
        for view in views:
            print_view(view)
    if out is not None:
        write_atomically(out, record.model_dump_json(indent=2))
