"""All that the site, the command line and the demo ask of a leaderboard."""

import hmac
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError

from steelyard.core.board import Board, Offer
from steelyard.core.downloads import data_folder
from steelyard.core.errors import SteelyardError, choose, first_line, quote
from steelyard.core.files import StrPath, as_path
from steelyard.core.hashing import __version__
from steelyard.core.redaction import Pathless
from steelyard.core.result import Result
from steelyard.server import admission, records, submissions
from steelyard.server.accounts import Accounts, hash_secret, owner_of
from steelyard.server.admin import Admin
from steelyard.server.config import read_config
from steelyard.server.content.archives import Upload
from steelyard.server.home import Home, Room, no_room
from steelyard.server.jobs.dispatcher import Dispatcher, Executors
from steelyard.server.published import Published
from steelyard.server.publishing import remeasure
from steelyard.server.records import OPEN, State
from steelyard.server.refusals import Conflict, Forbidden, NotFound, Unauthorised
from steelyard.server.store import tables as t
from steelyard.server.store.database import Database
from steelyard.server.store.states import log, move


class Server(AbstractContextManager["Server"]):
    """A home folder, made at first use. Safe to share among threads; every call may block.

    What it refuses, it refuses with a `Refusal`. No job runs until `start`.
    All that its methods give is public, and has passed through `pathless`.
    """

    def __init__(
        self, home: StrPath, boards: Mapping[str, Board], *, database: str | None = None
    ) -> None:
        self.home = Home(home)
        with self.home.opening(boards, database):
            self.config = read_config(self.home.config, boards)
            self.database = Database(database or self.config.database or self.home.sqlite)
        self.boards: Mapping[str, Board] = {name: boards[name] for name in self.config.boards}
        """Those that the operator offers."""
        with self.database.write() as session:
            remeasure(session, self.boards)
        self.offers: Mapping[str, Offer] = {n: b.offer for n, b in self.config.boards.items()}
        """With the operator's paths and keys. `board_info` is the public form."""
        self.accounts = Accounts(self.database)
        self.admin = Admin(self.database, self.boards)
        self.room = Room(self.home, self.database.url.database if self.database.is_sqlite else None)
        self.pathless = Pathless(self._paths())
        self._published = Published(self.database)
        self._rows: dict[str, tuple[object, Sequence[records.PublishedRow]]] = {}
        """For each board, the stored rows and their public form."""
        self._dispatcher: Dispatcher | None = None

    def __exit__(self, *error: object) -> None:
        self.stop()
        self.database.close()

    def start(self, executors: Executors | None = None) -> None:
        """Run jobs in the background, in child processes unless `executors` says otherwise."""
        if self._dispatcher is None:
            self._dispatcher = Dispatcher(
                self.database, self.home, self.room, self.config, self.boards, executors
            )

    def stop(self) -> None:
        """Running jobs go back to the queue, and lose no attempt."""
        if self._dispatcher is not None:
            self._dispatcher.stop()
            self._dispatcher = None

    def key(self, purpose: str) -> bytes:
        """32 secret bytes that stay the same across restarts, as for signing a form."""
        return self.home.key(purpose)

    def health(self) -> records.Health:
        problem = self.room.shortage()
        try:
            with self.database.read() as session:
                waiting = session.scalar(select(func.count()).where(t.Submission.state.in_(OPEN)))
                alive = submissions.is_worker_alive(session)
                if submissions.waits_for_room(session):
                    problem = problem or "A job has found a disk full, and waits for room."
        except SQLAlchemyError as error:
            log.error("The database does not answer: %s", first_line(error))
            problem, alive, waiting = problem or "The database does not answer.", False, None
        return records.Health(
            ok=problem is None,
            version=__version__,
            worker_alive=alive,
            open_submissions=waiting,
            problem=problem,
        )

    def board_info(self, name: str) -> records.BoardInfo:
        board = self.board(name)
        table = self.config.boards[board.name]
        return records.BoardInfo(
            name=board.name,
            title=board.title,
            forms=board.forms,
            quota=table.quota,
            offer=table.public_offer,
        )

    def authenticate(self, token: str | None) -> records.Account:
        with self.database.read() as session:
            name = owner_of(session, token)
            quotas = {
                board: admission.quota_of(session, name, board, table.quota)
                for board, table in self.config.boards.items()
            }
        return records.Account(name=name, quotas=quotas)

    def submit(
        self, token: str | None, draft: records.Draft, uploads: Sequence[Upload] = ()
    ) -> records.Admitted:
        with self.database.read() as session:
            owner = owner_of(session, token)
        board = self.board(draft.board)
        uploads = [upload for upload in uploads if upload.name]  # a form's empty file field
        if self.room.full_disk():
            raise no_room()
        with self.room.writing("a submission"):
            id, receipt = admission.admit(
                self.database, self.home, self.config, board, owner, draft, uploads
            )
        return records.Admitted(submission=self.submission(id), receipt=receipt)

    def withdraw(
        self, id: str, *, token: str | None = None, receipt: str | None = None
    ) -> records.Submission:
        if not (token or receipt):
            raise Unauthorised("Withdrawing takes the owner's token or the submission's receipt.")
        with self.room.writing("the database"), self.database.write() as session:
            found = submissions.find(session, id)
            has_receipt = hmac.compare_digest(hash_secret(receipt or ""), found.receipt_digest)
            if not (has_receipt or (token and owner_of(session, token) == found.owner)):
                raise Forbidden(f"Only its owner's token or its receipt withdraws {found.id}.")
            if found.state in OPEN:
                move(found, State.WITHDRAWN, "Withdrawn by its owner.")
            elif found.state != State.WITHDRAWN:
                raise Conflict(f"{found.id} is {found.state}, and can no longer be withdrawn.")
        return self.submission(id)

    def submission(self, id: str) -> records.Submission:
        with self.database.read() as session:
            (found,) = submissions.describe(session, [submissions.find(session, id)], self.boards)
        return self.pathless(found)

    def queue(
        self,
        *,
        board: str | None = None,
        owner: str | None = None,
        offset: int = 0,
        limit: int = 50,
    ) -> records.Queue:
        """`offset` and `limit` page through the closed submissions."""
        with self.database.read() as session:
            found = submissions.read_queue(session, self.boards, board, owner, offset, limit)
        lists = {"open": found.open, "closed": found.closed}
        return found.model_copy(update={k: list(map(self.pathless, v)) for k, v in lists.items()})

    def revision(self) -> int:
        """Changes whenever any process changes a published row. One small query."""
        return self._published.revision()

    def rows(self, board: str) -> Sequence[records.PublishedRow]:
        """Oldest first, without hidden ones. The same object until `revision` changes."""
        name = self.board(board).name
        stored, (seen, rows) = self._published.rows(name), self._rows.get(name, (None, ()))
        if stored is not seen:
            # Cells hold numbers and the board's own labels, and must stay the same objects.
            rows = tuple(
                replace(self.pathless(replace(row, cells=())), cells=row.cells) for row in stored
            )
            self._rows[name] = stored, rows
        return rows

    def result(self, cell: str) -> Result:
        """The public Result of a `PublishedCell`: redacted, if its items are private."""
        query = select(t.Cell.result).join(t.Row).where(t.Cell.id == cell, t.Row.hidden.is_(None))
        with self.database.read() as session:
            text = session.scalar(query.where(t.Row.board.in_(self.boards)))
        if text is None:
            raise NotFound(f"There is no cell {quote(cell)}.")
        return self.pathless(Result.model_validate_json(text))

    def board(self, name: str) -> Board:
        try:
            return self.boards[choose("board", name, self.boards)]
        except SteelyardError as error:
            raise NotFound(str(error)) from error

    def _paths(self) -> dict[str, str]:
        """The folders that messages and Results are apt to name, with their public names."""
        folders = (self.home.folder, data_folder(), as_path("~"), tempfile.gettempdir())
        paths = {os.fspath(folder): "folder" for folder in folders if folder}
        for table in self.config.boards.values():
            paths |= table.paths
        return paths
