"""The thread that hands the database's unfinished jobs to executors, oldest first."""

import io
import shutil
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial

from sqlalchemy.exc import OperationalError

from steelyard.core.board import Board
from steelyard.core.errors import SteelyardError
from steelyard.core.executor import ChildExecutor, Executor, ExecutorLost
from steelyard.server.config import Config
from steelyard.server.content.archives import pack_folder
from steelyard.server.home import Home, Room
from steelyard.server.jobs.attempt import Attempt
from steelyard.server.jobs.calls import Call, Failure
from steelyard.server.jobs.ledger import Claim, Ledger
from steelyard.server.records import State
from steelyard.server.refusals import Unavailable
from steelyard.server.store.database import Database
from steelyard.server.store.states import log
from steelyard.server.store.turns import turn_at
from steelyard.server.submissions import SILENCE

Executors = Callable[[], AbstractContextManager[Executor]]
"""Opens an executor for one attempt. Leaving it, which another thread does, must stop its call."""

TICK_SECONDS = 0.25
BEAT_SECONDS = SILENCE.total_seconds() / 4
_DAY_SECONDS = 86_400


class Dispatcher:
    """Runs from its making until `stop`. While another holds the database's jobs, it stands by."""

    def __init__(
        self,
        database: Database,
        home: Home,
        room: Room,
        config: Config,
        boards: Mapping[str, Board],
        executors: Executors | None,
    ) -> None:
        self._home, self._room, self._config, self._boards = home, room, config, boards
        self._executors = executors or partial(ChildExecutor, home.logs / "jobs.log")
        self._ledger, self._turn = Ledger(database, config, boards), turn_at(database)
        self._running: dict[Claim, Attempt] = {}
        self._has_turn: bool | None = None
        self._next_beat, self._is_cut_off, self._is_full = 0.0, False, False
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._loop, name="dispatcher", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()
        self._thread.join()

    def _loop(self) -> None:
        while not self._stopping.is_set():
            self._wake.clear()
            try:
                with self._room.writing("the database"):
                    self._tick()
            except Unavailable:
                self._stopping.wait(BEAT_SECONDS)
            except ExecutorLost as error:
                log.warning("%s", error)
                self._stopping.wait(BEAT_SECONDS)
            except Exception:  # such as a database that is restarting
                log.exception("The dispatcher will try again")
                self._stopping.wait(BEAT_SECONDS)
            self._wake.wait(TICK_SECONDS)
        try:
            if self._has_turn:
                self._collect()
                for claim in list(self._running):
                    self._drop(claim)
                    self._ledger.release(claim)
                self._ledger.beat(alive=False)
        except Exception:
            log.exception("The next start will recover the running jobs")
        finally:
            self._drop(*self._running)
            self._turn.release()

    def _tick(self) -> None:
        has_turn = self._turn.hold()
        if has_turn != self._has_turn:
            self._drop(*self._running)
            if has_turn:
                self._ledger.recover()
                log.info("This server runs the jobs, %d at a time", self._config.jobs.workers)
            else:
                log.warning("Another server runs the jobs, or the database is away. Standing by")
            self._has_turn, self._next_beat = has_turn, 0.0
        if not has_turn:
            return
        if time.monotonic() >= self._next_beat:
            self._tidy()  # first, since it may make the room that the database needs
            if full := self._room.full_disk():
                log.warning("%s No job starts until there is room", full)
            self._ledger.beat(alive=not (self._is_cut_off or full))
            self._next_beat, self._is_full = time.monotonic() + BEAT_SECONDS, bool(full)
        self._collect()
        self._drop(*self._ledger.void(self._running))
        if not self._is_full:
            self._fill(check=True, slots=1)
            self._fill(check=False, slots=self._config.jobs.workers)

    def _collect(self) -> None:
        for claim, attempt in list(self._running.items()):
            if attempt.is_lost:
                log.warning("%s was lost with the cluster, and will be handed out again", claim)
                self._ledger.release(claim)
                self._drop(claim)
            elif (report := attempt.report()) is not None:
                attempt.stop()
                try:
                    self._ledger.close(claim, report)
                except OperationalError:  # the report is kept until the database is back
                    raise
                except Exception:
                    report = Failure("its result could not be stored", traceback.format_exc())
                    self._ledger.close(claim, report)
                if isinstance(report, Failure):
                    advice = f"`steelyard admin show {claim.submission}` has the details"
                    log.warning("%s failed after %.0f s; %s", claim, attempt.seconds, advice)
                else:
                    log.info("%s took %.0f s", claim, attempt.seconds)
                self._drop(claim)

    def _drop(self, *claims: Claim) -> None:
        for claim in claims:
            self._running.pop(claim).stop()

    def _fill(self, *, check: bool, slots: int) -> None:
        minutes = self._config.jobs.check_minutes if check else self._config.jobs.run_minutes
        while sum((claim.cell is None) == check for claim in self._running) < slots:
            claim = self._ledger.claim(check=check)
            if claim is None:
                return
            log.info("%s starts", claim)
            try:
                make_call = partial(self._call, claim)
                self._running[claim] = Attempt(
                    self._executors(), make_call, minutes, self._wake.set
                )
                self._is_cut_off = False
            except Exception:  # no executor is to be had, which is not the job's fault
                self._is_cut_off = True
                self._ledger.release(claim)
                raise

    def _call(self, claim: Claim) -> Call:
        table, home = self._config.boards[claim.board], self._home
        if claim.runs_code and not table.allow_code:
            raise SteelyardError("It holds code, which the config no longer allows.")
        call = Call(
            self._boards[claim.board],
            table.offer,
            claim.entry,
            claim.digest,
            scratch=home.scratch / f"{claim.submission}-{claim.number}",
            upload=None if claim.entry.address else home.upload(claim.submission).read_bytes(),
        )
        if claim.cell is None:
            return call
        files = io.BytesIO()
        if table.private_folder:
            pack_folder(table.private_folder, files)
        seed = int.from_bytes(home.key(f"split of {claim.board}")[:8]) >> 2 | 1 << 62
        return replace(call, cell=claim.cell, seed=seed, private_files=files.getvalue() or None)

    def _tidy(self) -> None:
        """Delete what no job will read again. What this database does not know is left alone."""
        folders = {path: path.name.partition("-")[0] for path in self._home.scratch.iterdir()}
        uploads = {path: path.stem for path in self._home.uploads.iterdir()}
        states = self._ledger.states({*folders.values(), *uploads.values()})
        for path, id in uploads.items():
            if states.get(id) in (State.REJECTED, State.WITHDRAWN):
                path.unlink(missing_ok=True)
        for path, id in folders.items():
            with suppress(OSError):
                is_stale = id == "incoming" and time.time() - path.stat().st_mtime > _DAY_SECONDS
                if is_stale or states.get(id) in (State.FINISHED, State.REJECTED, State.WITHDRAWN):
                    shutil.rmtree(path)
