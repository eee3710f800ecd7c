"""The queue of jobs in the database, and the thread that hands them to executors."""

import io
import json
import logging
import shutil
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import partial

from sqlalchemy import select, update
from sqlalchemy.exc import OperationalError
from sqlalchemy.orm import Session

from steelyard.core.board import Board, Entry, Verdict
from steelyard.core.errors import SteelyardError, count
from steelyard.core.executor import Call, ChildDied, ChildExecutor, Executor, ExecutorLost
from steelyard.core.files import ran_out_of_room
from steelyard.server.config import Config, DiskSpace, Home
from steelyard.server.database import (
    HEARTBEAT_TIMEOUT,
    OLDEST_FIRST,
    Database,
    DbJob,
    DbStatus,
    DbSubmission,
    now,
    storable,
)
from steelyard.server.jobs import (
    DISK_FULL,
    JobCall,
    JobFailure,
    JobReport,
    MeasuredResult,
    lacks_space,
)
from steelyard.server.records import OPEN, State, Unavailable
from steelyard.server.rows import publish_submission
from steelyard.server.uploads import pack_folder

log = logging.getLogger(__name__)

Executors = Callable[[], AbstractContextManager[Executor]]
"""Opens an executor for one attempt. Leaving it, which another thread does, must stop its call."""

MAX_LOSSES = 20
"""A server's death is seldom a job's fault, but a job that causes it must not do so for ever."""

TICK_SECONDS = 0.25
BEAT_SECONDS = HEARTBEAT_TIMEOUT.total_seconds() / 4
_DAY_SECONDS = 86_400


@dataclass(frozen=True)
class Claim:
    """The right to make one attempt at one job."""

    submission: str
    number: int
    attempt: int
    cell: str | None
    board: str
    entry: Entry
    digest: str
    runs_code: bool

    def __str__(self) -> str:
        return f"{self.submission} {self.cell or 'check'} (attempt {self.attempt})"

    def job(self, session: Session) -> DbJob | None:
        """Load the job, unless the claim has lapsed, as it does after a withdrawal."""
        job = session.get(DbJob, (self.submission, self.number))
        return job if job and (job.state, job.attempt) == ("running", self.attempt) else None


@dataclass(frozen=True)
class JobQueue:
    """Claims jobs and closes them. Each step is one transaction, which a crash cannot split."""

    database: Database
    config: Config
    boards: Mapping[str, Board]

    def claim(self, *, check: bool) -> Claim | None:
        """Claim the oldest waiting check, or the oldest waiting cell."""
        oldest = (
            select(DbJob)
            .join(DbSubmission)
            .where(DbJob.state == "waiting", DbJob.not_before <= now())
            .where(DbJob.cell.is_(None) if check else DbJob.cell.is_not(None))
            .where(DbSubmission.state.in_(OPEN), DbSubmission.board.in_(self.boards))
            .order_by(*OLDEST_FIRST, DbJob.number)
            .limit(1)
        )
        with self.database.read() as session:  # an idle server takes no lock
            if session.scalar(oldest) is None:
                return None
        with self.database.write() as session:
            if (job := session.scalar(oldest)) is None:
                return None
            job.state, job.attempt, sent = "running", job.attempt + 1, job.submission
            if sent.state == State.PENDING:
                sent.move(State.RUNNING, f"Started {job.cell}.")
            if sent.runs_code:
                offer = self.config.boards[sent.board].offer
                sent.saw_private |= self.boards[sent.board].is_private(offer, sent.form)
            entry = Entry(sent.form, None, sent.address, sent.commit)
            attempt = (sent.id, job.number, job.attempt, job.cell)
            return Claim(*attempt, sent.board, entry, sent.digest, sent.runs_code)

    def lapsed(self, claims: Collection[Claim]) -> list[Claim]:
        """Pick out the claims whose reports would no longer be taken."""
        with self.database.read() as session:
            return [claim for claim in claims if claim.job(session) is None]

    def close(self, claim: Claim, report: JobReport) -> bool:
        """Store a report, and tell whether it was taken. A late or repeated one changes nothing."""
        with self.database.write() as session:
            if (job := claim.job(session)) is None:
                return False
            if isinstance(report, JobFailure) and report.error == DISK_FULL:
                self._postpone(job, report)
            elif isinstance(report, JobFailure):
                job.failures += 1
                self._fail(job, report, is_last=job.failures >= self.config.jobs.attempts)
            elif isinstance(report, MeasuredResult):
                self._finish_cell(session, job, report)
            else:
                self._finish_check(job, report)
            return True

    def release(self, claim: Claim) -> None:
        """Put a job back in the queue without counting a failure."""
        with self.database.write() as session:
            if job := claim.job(session):
                job.state = "waiting"

    def recover(self) -> None:
        """Queue again the jobs that a dead dispatcher had claimed."""
        with self.database.write() as session:
            for job in session.scalars(select(DbJob).where(DbJob.state == "running")).all():
                job.state, job.losses = "waiting", job.losses + 1
                log.warning("%s %s was left running", job.submission_id, job.cell or "check")
                if job.losses >= MAX_LOSSES and job.submission.state in OPEN:
                    self._fail(job, JobFailure("the server kept stopping"), is_last=True)

    def beat(self, *, alive: bool) -> None:
        """Tell every process whether a dispatcher is taking jobs."""
        with self.database.write() as session:
            session.execute(update(DbStatus).values(heartbeat=now() if alive else None))

    def _postpone(self, job: DbJob, failure: JobFailure) -> None:
        if job.error != failure.error:
            cause = f"{job.cell or 'The check'}: {failure.error} on the server."
            job.submission.remark(f"{cause} It waits for room, and loses no attempt.")
        job.state, job.error, job.traceback = "waiting", failure.error, failure.traceback
        job.not_before = now() + timedelta(seconds=max(self.config.jobs.retry_seconds, 1))

    def _fail(self, job: DbJob, failure: JobFailure, *, is_last: bool) -> None:
        job.error, job.traceback = failure.error, failure.traceback
        job.state = "failed" if is_last else "waiting"
        job.not_before = now() + timedelta(seconds=self.config.jobs.retry_seconds)
        cause = f"{job.cell or 'The check'}: {failure.error.rstrip('.')}."
        if not is_last:
            job.submission.remark(f"{cause} It will be tried again.")
        elif job.cell is None:
            cause += " It could not be checked, and uses no slot."
            job.submission.move(State.REJECTED, f"{cause} Send it again, or tell the operator.")
        else:
            job.submission.move(State.FAILED, f"{cause} It has no attempts left.")

    def _finish_check(self, job: DbJob, verdict: Verdict) -> None:
        sent, job.state, job.error = job.submission, "done", None
        findings = [list(map(asdict, verdict.problems)), verdict.warnings]
        text = storable(json.dumps(findings, ensure_ascii=False))
        sent.problems, sent.warnings = json.loads(text)
        if verdict.problems:
            sent.move(State.REJECTED, f"The check found {count(len(verdict.problems), 'problem')}.")
        else:
            sent.runs_code = verdict.runs_code
            sent.jobs += [DbJob(number=n, cell=cell) for n, cell in enumerate(verdict.cells, 1)]
            sent.move(State.PENDING, f"Valid, with {count(len(verdict.cells), 'cell')}.")

    def _finish_cell(self, session: Session, job: DbJob, measured: MeasuredResult) -> None:
        job.state, job.outcome, job.error = "done", measured.model_dump_json(), None
        sent = job.submission
        if all(other.state == "done" for other in sent.jobs):
            publish_submission(session, sent, self.boards[sent.board])
            sent.move(State.FINISHED, f"Scored {count(len(sent.jobs) - 1, 'cell')}.")


class Attempt:
    """Runs one claimed job on an executor, in a thread of its own."""

    def __init__(
        self,
        executor: AbstractContextManager[Executor],
        make_call: Callable[[], JobCall],
        minutes: float,
        ended: threading.Event,
    ) -> None:
        self._make_call, self._minutes, self._ended = make_call, minutes, ended
        self._stack, self._started = ExitStack(), time.monotonic()
        self._report: JobReport | None = None
        self.is_lost = False
        """Whether it was lost with its cluster, which is not the job's fault."""
        opened = self._stack.enter_context(executor)
        threading.Thread(target=self._run, args=(opened,), daemon=True).start()

    @property
    def seconds(self) -> float:
        """The time since the attempt began."""
        return time.monotonic() - self._started

    def report(self) -> JobReport | None:
        """Give the job's report, or None while it runs within its time limit."""
        if self._report is None and self.seconds > self._minutes * 60:
            return JobFailure(f"past the time limit of {self._minutes:g} minutes")
        return self._report

    def stop(self) -> None:
        """Leave the executor, which stops the call."""
        self._stack.close()

    def _run(self, executor: Executor) -> None:
        try:
            call = self._make_call()
            device = None if call.cell is None else call.offer.device or "auto"
            (self._report,) = executor.map([Call(call, device=device)])
        except ChildDied as error:
            is_full = lacks_space(call.scratch.parent)
            self._report = JobFailure(DISK_FULL if is_full else error.category)
        except ExecutorLost:
            self.is_lost = True
        except Exception as error:
            message = DISK_FULL if ran_out_of_room(error) else "the server could not run it"
            self._report = JobFailure(message, traceback.format_exc())
        self._ended.set()


class Dispatcher:
    """A thread that runs the queue's jobs until `stop`, or stands by while another one does."""

    def __init__(
        self, queue: JobQueue, home: Home, disks: DiskSpace, executors: Executors | None
    ) -> None:
        self._queue, self._home, self._disks, self._limits = queue, home, disks, queue.config.jobs
        self._executors = executors or partial(ChildExecutor, home.logs / "jobs.log")
        self._lock = queue.database.dispatch_lock()
        self._running: dict[Claim, Attempt] = {}
        self._has_lock: bool | None = None
        self._next_beat, self._lacks_executor, self._is_full = 0.0, False, False
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._loop, name="dispatcher", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Put the running jobs back in the queue, and wait for the thread to end."""
        self._stopping.set()
        self._wake.set()
        self._thread.join()

    def _loop(self) -> None:
        while not self._stopping.is_set():
            self._wake.clear()
            try:
                with self._disks.writing("the database"):
                    self._tick()
            except Exception as error:
                if isinstance(error, ExecutorLost):
                    log.warning("%s", error)
                elif not isinstance(error, Unavailable):  # such as a database that is restarting
                    log.exception("The dispatcher will try again")
                self._stopping.wait(BEAT_SECONDS)
            self._wake.wait(TICK_SECONDS)
        try:
            if self._has_lock:
                self._collect()
                for claim in list(self._running):
                    self._drop(claim)
                    self._queue.release(claim)
                self._queue.beat(alive=False)
        except Exception:
            log.exception("The next start will recover the running jobs")
        finally:
            self._drop(*self._running)
            self._lock.release()

    def _tick(self) -> None:
        has_lock = self._lock.hold()
        if has_lock != self._has_lock:
            self._drop(*self._running)
            if has_lock:
                self._queue.recover()
                log.info("This server runs the jobs, %d at a time", self._limits.workers)
            else:
                log.warning("Another server runs the jobs, or the database is away. Standing by")
            self._has_lock, self._next_beat = has_lock, 0.0
        if not has_lock:
            return
        if time.monotonic() >= self._next_beat:
            self._delete_old_files()  # first, since it may make the space that the database needs
            if full := self._disks.full_disk():
                log.warning("%s No job starts until there is room", full)
            self._queue.beat(alive=not (self._lacks_executor or full))
            self._next_beat, self._is_full = time.monotonic() + BEAT_SECONDS, bool(full)
        self._collect()
        self._drop(*self._queue.lapsed(self._running))
        if not self._is_full:
            self._start(check=True, slots=1, minutes=self._limits.check_minutes)
            self._start(check=False, slots=self._limits.workers, minutes=self._limits.run_minutes)

    def _collect(self) -> None:
        """Store the report of every attempt that has ended."""
        for claim, attempt in list(self._running.items()):
            if attempt.is_lost:
                log.warning("%s was lost with the cluster, and will be handed out again", claim)
                self._queue.release(claim)
                self._drop(claim)
            elif (report := attempt.report()) is not None:
                attempt.stop()
                try:
                    self._queue.close(claim, report)
                except OperationalError:  # the report is kept until the database is back
                    raise
                except Exception:
                    report = JobFailure("its result could not be stored", traceback.format_exc())
                    self._queue.close(claim, report)
                if isinstance(report, JobFailure):
                    advice = f"`steelyard admin show {claim.submission}` has the details"
                    log.warning("%s failed after %.0f s; %s", claim, attempt.seconds, advice)
                else:
                    log.info("%s took %.0f s", claim, attempt.seconds)
                self._drop(claim)

    def _drop(self, *claims: Claim) -> None:
        for claim in claims:
            self._running.pop(claim).stop()

    def _start(self, *, check: bool, slots: int, minutes: float) -> None:
        """Start waiting checks, or waiting cells, until `slots` of them are running."""
        while sum((claim.cell is None) == check for claim in self._running) < slots:
            if (claim := self._queue.claim(check=check)) is None:
                return
            log.info("%s starts", claim)
            try:
                make_call = partial(self._make_call, claim)
                self._running[claim] = Attempt(self._executors(), make_call, minutes, self._wake)
                self._lacks_executor = False
            except Exception:  # no executor could be opened, which is not the job's fault
                self._lacks_executor = True
                self._queue.release(claim)
                raise

    def _make_call(self, claim: Claim) -> JobCall:
        table, home = self._queue.config.boards[claim.board], self._home
        if claim.runs_code and not table.allow_code:
            raise SteelyardError("It holds code, which the config no longer allows.")
        board = self._queue.boards[claim.board]
        scratch = home.scratch / f"{claim.submission}-{claim.number}"
        upload = None if claim.entry.address else home.upload(claim.submission).read_bytes()
        call = JobCall(board, table.offer, claim.entry, claim.digest, scratch, upload)
        if claim.cell is None:
            return call
        files = io.BytesIO()
        if table.private_folder:
            pack_folder(table.private_folder, files)
        # The seed has 63 bits and the top one is set, so a leak of it is easy to find in a Result.
        seed = int.from_bytes(home.key(f"split of {claim.board}")[:8]) >> 2 | 1 << 62
        return replace(call, cell=claim.cell, seed=seed, private_files=files.getvalue() or None)

    def _delete_old_files(self) -> None:
        """Delete what no job will read again. Files that the database does not know are kept."""
        folders, uploads = list(self._home.scratch.iterdir()), list(self._home.uploads.iterdir())
        with self._queue.database.read() as session:
            states = dict(session.execute(select(DbSubmission.id, DbSubmission.state)).all())
        for path in uploads:
            if states.get(path.stem) in (State.REJECTED, State.WITHDRAWN):
                path.unlink(missing_ok=True)
        for path in folders:
            id = path.name.partition("-")[0]
            with suppress(OSError):
                is_stale = id == "incoming" and time.time() - path.stat().st_mtime > _DAY_SECONDS
                if is_stale or states.get(id) in (State.FINISHED, State.REJECTED, State.WITHDRAWN):
                    shutil.rmtree(path)
