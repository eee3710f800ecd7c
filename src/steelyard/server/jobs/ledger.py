"""Claiming jobs and closing them. Each step is one transaction, so a crash leaves no half step."""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from datetime import timedelta

from sqlalchemy import Select, select, update
from sqlalchemy.orm import Session

from steelyard.core.board import Board, Entry, Verdict
from steelyard.core.errors import count
from steelyard.server.config import Config
from steelyard.server.jobs.calls import DISK_FULL, Failure, Report
from steelyard.server.publishing import publish_submission
from steelyard.server.records import OPEN, State
from steelyard.server.scored import Scored
from steelyard.server.store import tables as t
from steelyard.server.store.database import Database
from steelyard.server.store.states import log, move, remark
from steelyard.server.submissions import OLDEST_FIRST

MAX_LOSSES = 20
"""A server's death is seldom a job's fault, but a job that causes it must not do so for ever."""


@dataclass(frozen=True)
class Claim:
    """One attempt at one job."""

    submission: str
    number: int
    attempt: int
    board: str
    cell: str | None
    entry: Entry
    digest: str
    runs_code: bool

    def __str__(self) -> str:
        return f"{self.submission} {self.cell or 'check'} (attempt {self.attempt})"


class Ledger:
    def __init__(self, database: Database, config: Config, boards: Mapping[str, Board]) -> None:
        self._database, self._config, self._boards = database, config, boards

    def claim(self, *, check: bool) -> Claim | None:
        """The oldest waiting check, or the oldest waiting cell."""
        with self._database.read() as session:  # an idle server takes no lock
            if session.scalar(self._next(check)) is None:
                return None
        with self._database.write() as session:
            job = session.scalar(self._next(check))
            if job is None:
                return None
            job.state, job.attempt, one = "running", job.attempt + 1, job.submission
            if one.state == State.PENDING:
                move(one, State.RUNNING, f"Started {job.cell}.")
            if one.runs_code:
                offer = self._config.boards[one.board].offer
                one.saw_private |= self._boards[one.board].is_private(offer, one.form)
            entry = Entry(one.form, None, one.address, one.commit)
            return Claim(
                one.id,
                job.number,
                job.attempt,
                one.board,
                job.cell,
                entry,
                one.digest,
                one.runs_code,
            )

    def void(self, claims: Collection[Claim]) -> list[Claim]:
        """Those whose report would be refused, as after a withdrawal."""
        with self._database.read() as session:
            return [claim for claim in claims if _held(session, claim) is None]

    def close(self, claim: Claim, report: Report) -> bool:
        """Whether the report was taken. A late or a repeated one changes nothing."""
        with self._database.write() as session:
            job = _held(session, claim)
            if job is None:
                return False
            if isinstance(report, Failure) and report.error == DISK_FULL:
                self._postpone(job, report)
            elif isinstance(report, Failure):
                job.failures += 1
                self._fail(job, report, is_last=job.failures >= self._config.jobs.attempts)
            elif isinstance(report, Scored):
                self._finish(session, job, report)
            else:
                _judge(job, report)
            return True

    def release(self, claim: Claim) -> None:
        """Back to the queue, at no cost."""
        with self._database.write() as session:
            if job := _held(session, claim):
                job.state = "waiting"

    def recover(self) -> None:
        """Queue again what a dead dispatcher had claimed."""
        with self._database.write() as session:
            for job in session.scalars(select(t.Job).where(t.Job.state == "running")).all():
                job.state, job.losses = "waiting", job.losses + 1
                log.warning("%s %s was left running", job.submission_id, job.cell or "check")
                if job.losses >= MAX_LOSSES and job.submission.state in OPEN:
                    self._fail(job, Failure("the server kept stopping"), is_last=True)

    def beat(self, *, alive: bool) -> None:
        with self._database.write() as session:
            session.execute(update(t.Pulse).values(heartbeat=t.now() if alive else None))

    def states(self, ids: Collection[str]) -> dict[str, State]:
        with self._database.read() as session:
            found = session.execute(select(t.Submission.id, t.Submission.state))
            return {id: state for id, state in found if id in ids}

    def _next(self, check: bool) -> Select[t.Job]:
        return (
            select(t.Job)
            .join(t.Submission)
            .where(t.Job.state == "waiting", t.Job.not_before <= t.now())
            .where(t.Job.cell.is_(None) if check else t.Job.cell.is_not(None))
            .where(t.Submission.state.in_(OPEN), t.Submission.board.in_(self._boards))
            .order_by(*OLDEST_FIRST, t.Job.number)
            .limit(1)
        )

    def _postpone(self, job: t.Job, failure: Failure) -> None:
        if job.error != failure.error:
            said = f"{job.cell or 'The check'}: {failure.error} on the server."
            remark(job.submission, f"{said} It waits for room, and loses no attempt.")
        job.state, job.error, job.traceback = "waiting", failure.error, failure.traceback
        job.not_before = t.now() + timedelta(seconds=max(self._config.jobs.retry_seconds, 1))

    def _fail(self, job: t.Job, failure: Failure, *, is_last: bool) -> None:
        job.error, job.traceback = failure.error, failure.traceback
        job.state = "failed" if is_last else "waiting"
        job.not_before = t.now() + timedelta(seconds=self._config.jobs.retry_seconds)
        said = f"{job.cell or 'The check'}: {failure.error.rstrip('.')}."
        if not is_last:
            remark(job.submission, f"{said} It will be tried again.")
        elif job.cell is None:
            advice = (
                "It could not be checked, and uses no slot. Send it again, or tell the operator."
            )
            move(job.submission, State.REJECTED, f"{said} {advice}")
        else:
            move(job.submission, State.FAILED, f"{said} It has no attempts left.")

    def _finish(self, session: Session, job: t.Job, scored: Scored) -> None:
        job.state, job.outcome, job.error = "done", scored.model_dump_json(), None
        one = job.submission
        if all(other.state == "done" for other in one.jobs):
            publish_submission(session, one, self._boards[one.board].subject == "model")
            move(one, State.FINISHED, f"Scored {count(len(one.jobs) - 1, 'cell')}.")


def _held(session: Session, claim: Claim) -> t.Job | None:
    job = session.get(t.Job, (claim.submission, claim.number))
    return job if job and (job.state, job.attempt) == ("running", claim.attempt) else None


def _judge(job: t.Job, verdict: Verdict) -> None:
    one, job.state, job.error = job.submission, "done", None
    found = {"problems": list(map(asdict, verdict.problems)), "warnings": verdict.warnings}
    found = json.loads(t.storable(json.dumps(found, ensure_ascii=False)))
    one.problems, one.warnings = found["problems"], found["warnings"]
    if verdict.problems:
        move(one, State.REJECTED, f"The check found {count(len(verdict.problems), 'problem')}.")
    else:
        one.runs_code = verdict.runs_code
        one.jobs += [t.Job(number=n, cell=cell) for n, cell in enumerate(verdict.cells, 1)]
        move(one, State.PENDING, f"Valid, with {count(len(verdict.cells), 'cell')}.")
