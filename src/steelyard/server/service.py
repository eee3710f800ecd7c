"""The leaderboard as the site, the command line and the demo use it, and serving it over HTTP."""

import logging
import os
import signal
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path
from typing import Any

from sqlalchemy import func, select
from sqlalchemy.exc import SQLAlchemyError

from steelyard.core.board import Board, Offer
from steelyard.core.cluster import executors_at
from steelyard.core.downloads import data_folder
from steelyard.core.errors import SteelyardError, choose, count, first_line, quote
from steelyard.core.files import StrPath, as_path
from steelyard.core.options import accepts
from steelyard.core.redaction import Pathless
from steelyard.core.result import Result, __version__
from steelyard.server import admission, records, signup
from steelyard.server.accounts import Accounts, Credential, account_of, find_own_submission
from steelyard.server.admin import Admin, write_backup
from steelyard.server.config import NO_SPACE, DiskSpace, Home, read_config
from steelyard.server.database import Database, DbCell, DbJob, DbRow, DbSubmission
from steelyard.server.jobs import DISK_FULL
from steelyard.server.options import ServeOptions
from steelyard.server.queue import Dispatcher, Executors, JobQueue
from steelyard.server.records import OPEN, Conflict, NotFound, State, Unauthorised
from steelyard.server.rows import RowCache, remeasure
from steelyard.server.uploads import MB, Upload

log = logging.getLogger(__name__)


class Server(AbstractContextManager["Server"]):
    """A leaderboard in a home folder, which is made at first use. No job runs until `start`.

    Threads may share it, and any call may block. It turns a request down with a `Refusal`.
    All that its methods return is public, and `pathless` has cut the local paths out of it.
    """

    def __init__(
        self, home: StrPath, boards: Mapping[str, Board], *, database: str | None = None
    ) -> None:
        self.home = Home(home)
        with self.home.opening(boards, database):
            self.config = read_config(self.home.config, boards)
            self.database = Database(database or self.config.database or self.home.sqlite)
        self.boards: Mapping[str, Board] = {name: boards[name] for name in self.config.boards}
        """The boards that the operator offers."""
        self.offers: Mapping[str, Offer] = {n: b.offer for n, b in self.config.boards.items()}
        """The offers with the operator's paths and keys. `board_info` gives their public form."""
        with self.database.write() as session:
            remeasure(session, self.boards)
        self.accounts = Accounts(self.database)
        self.admin = Admin(self.database, self.boards)
        sqlite = self.database.url.database if self.database.is_sqlite else None
        self.disks = DiskSpace(self.home, sqlite)
        self.pathless = Pathless(self._local_paths())
        self._rows = RowCache(self.database, self.pathless)
        self._dispatcher: Dispatcher | None = None

    def __exit__(self, *error: object) -> None:
        self.stop()
        self.database.close()

    def start(self, executors: Executors | None = None) -> None:
        """Run jobs in the background, in child processes unless `executors` says otherwise."""
        if self._dispatcher is None:
            queue = JobQueue(self.database, self.config, self.boards)
            self._dispatcher = Dispatcher(queue, self.home, self.disks, executors)

    def stop(self) -> None:
        """Stop running jobs. They go back to the queue, and lose no attempt."""
        if self._dispatcher is not None:
            self._dispatcher.stop()
            self._dispatcher = None

    def key(self, purpose: str) -> bytes:
        """Derive 32 secret bytes that stay the same across restarts, as for signing a form."""
        return self.home.key(purpose)

    def health(self) -> records.Health:
        """Check the disks and the database, and whether a worker is alive."""
        problem, is_open = self.disks.problem(), DbSubmission.state.in_(OPEN)
        # The full disk that a job met may be on a cluster's worker.
        held_up = select(DbJob.number).where(DbJob.state == "waiting", DbJob.error == DISK_FULL)
        try:
            with self.database.read() as session:
                waiting = session.scalar(select(func.count()).where(is_open))
                alive = admission.is_worker_alive(session)
                if session.scalar(held_up.join(DbSubmission).where(is_open)) is not None:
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

    def board(self, name: str) -> Board:
        """Find an offered board by any spelling of its name."""
        try:
            return self.boards[choose("board", name, self.boards)]
        except SteelyardError as error:
            raise NotFound(str(error)) from error

    def board_info(self, name: str) -> records.BoardInfo:
        """Give a board's quota and its public offer."""
        board = self.board(name)
        table = self.config.boards[board.name]
        return records.BoardInfo(
            name=board.name,
            title=board.title,
            forms=board.forms,
            quota=table.quota,
            offer=table.public_offer,
            limits=self.config.limits.model_dump(),
        )

    def sign_up(self, form: signup.Application, address: str) -> str:
        """Open an account for a visitor at a network address, if the config allows it.

        Give its token, which is stored only as a hash.
        """
        with self.disks.writing("the database"):
            return signup.sign_up(self.database, self.config, self.key("signup"), form, address)

    def authenticate(self, token: Credential) -> records.Account:
        """Give the account that a token or a browser's sign-in belongs to, with its quotas."""
        with self.database.read() as session:
            name = account_of(session, token)
            quotas = {
                board: admission.quota_of(session, name, board, table.quota)
                for board, table in self.config.boards.items()
            }
        return records.Account(name=name, quotas=quotas)

    def submit(
        self, token: Credential, draft: records.Draft, uploads: Sequence[Upload] = ()
    ) -> records.Admitted:
        """Accept a submission from the token's account, and queue its check."""
        with self.database.read() as session:
            owner = account_of(session, token)
        board = self.board(draft.board)
        uploads = [upload for upload in uploads if upload.name]  # a form sends its empty fields
        if self.disks.full_disk():
            raise records.Unavailable(NO_SPACE)
        with self.disks.writing("a submission"):
            id, receipt = admission.admit(
                self.database, self.home, self.config, board, owner, draft, uploads
            )
        return records.Admitted(submission=self.submission(id), receipt=receipt)

    def withdraw(
        self, id: str, *, token: Credential = None, receipt: str | None = None
    ) -> records.Submission:
        """Withdraw an open submission, by its owner's token or by its receipt."""
        if not (token or receipt):
            raise Unauthorised("Withdrawing takes the owner's token or the submission's receipt.")
        with self.disks.writing("the database"), self.database.write() as session:
            found = find_own_submission(session, id, token, receipt)
            if found.state in OPEN:
                found.move(State.WITHDRAWN, "Withdrawn by its owner.")
            elif found.state != State.WITHDRAWN:
                raise Conflict(f"{found.id} is {found.state}, and can no longer be withdrawn.")
        return self.submission(id)

    def submission(self, id: str) -> records.Submission:
        """Give a submission's state, jobs and history."""
        with self.database.read() as session:
            (found,) = admission.describe(session, [DbSubmission.find(session, id)], self.boards)
        return self.pathless(found)

    def queue(
        self,
        *,
        board: str | None = None,
        owner: str | None = None,
        offset: int = 0,
        limit: int = 50,
    ) -> records.Queue:
        """List the submissions. `offset` and `limit` page through the closed ones."""
        filters = {name: value for name, value in (("board", board), ("owner", owner)) if value}
        with self.database.read() as session:
            found = admission.read_queue(session, self.boards, filters, offset, limit)
        lists = {"open": found.open, "closed": found.closed}
        return found.model_copy(update={k: list(map(self.pathless, v)) for k, v in lists.items()})

    def revision(self) -> int:
        """Read a number that changes whenever any process changes a row. It costs one query."""
        return self._rows.revision()

    def rows(self, board: str) -> Sequence[records.PublishedRow]:
        """Give a board's visible rows, oldest first: the same object until `revision` changes."""
        return self._rows.rows(self.board(board).name)

    def result(self, cell: str) -> Result:
        """Give the Result of a `PublishedCell`, redacted if its items are private.

        It is a plain Result, whose details are not validated, so a row of any age can be read.
        """
        query = select(DbCell.result).join(DbRow).where(DbCell.id == cell, DbRow.hidden.is_(None))
        with self.database.read() as session:
            text = session.scalar(query.where(DbRow.board.in_(self.boards)))
        if text is None:
            raise NotFound(f"There is no cell {quote(cell)}.")
        return self.pathless(Result.model_validate_json(text))

    def _local_paths(self) -> dict[str, str]:
        """List the folders that messages and Results are apt to name, with their public names."""
        folders = (self.home.folder, data_folder(), as_path("~"), tempfile.gettempdir())
        paths = {os.fspath(folder): "folder" for folder in folders if folder}
        for table in self.config.boards.values():
            paths |= table.paths
        return paths


def back_up(server: Server, path: StrPath) -> None:
    """Write a backup, even while the server runs. It holds the secret, so only you can read it."""
    write_backup(path, server.home, server.config, server.database)


@accepts(ServeOptions)
def serve(
    server: Server, app: Any, *, executors: Executors | None = None, options: ServeOptions
) -> None:
    """Serve the ASGI `app` and run the server's jobs, until Ctrl-C or SIGTERM."""
    import uvicorn

    if executors is None and options.cluster is not None:
        executors = executors_at(options.cluster)
    host, log_file = options.host, server.home.logs / "server.log"
    with _listen(host, options.port) as listener, _logging_to(log_file):
        address, root = f"[{host}]" if ":" in host else host, options.root_path or ""
        log.info("Home %s, database %s", server.home.folder, server.database)
        _log_how_to_join(server)
        log.info("Serving at http://%s:%d", address, listener.getsockname()[1])
        if root:
            log.info("Links begin with %s, so open the site through the proxy that strips it", root)
        config = uvicorn.Config(
            app,
            root_path=root,
            forwarded_allow_ips=options.proxy,
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=5,
        )
        # uvicorn raises the signal again once it has stopped, which would skip `server.stop`.
        usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with suppress(KeyboardInterrupt):
                if options.jobs:
                    server.start(executors)
                uvicorn.Server(config).run([listener])
        finally:
            server.stop()
            signal.signal(signal.SIGTERM, usual)
            log.info("Stopped")


def _log_how_to_join(server: Server) -> None:
    if server.config.signup == "closed" and not server.accounts.listing().rows:
        log.info("Nobody can submit yet. Issue a token with: steelyard admin add-account NAME")
    if (waiting := server.accounts.waiting().rows) or server.config.signup == "approval":
        accounts = count(len(waiting), "account")
        log.info("%s to approve. List them at any time with: steelyard admin waiting", accounts)
    if not server.config.contact.strip():
        log.info("Visitors cannot reach you until you set `contact` in %s", server.home.config)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise SteelyardError(
            f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host."
        ) from error
    # Connections inherit this. asyncio would leave it off, and each reply would wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    formatter = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    file = RotatingFileHandler(path, maxBytes=10 * MB, backupCount=5, encoding="utf-8")
    root, handlers = logging.getLogger(), (logging.StreamHandler(), file)
    logging.getLogger("steelyard").setLevel(logging.INFO)
    for handler in handlers:
        handler.setFormatter(formatter)
        root.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            root.removeHandler(handler)
            handler.close()
