"""The public view of the submissions and of the queue."""

from collections.abc import Container, Sequence
from datetime import timedelta

from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session, selectinload

from steelyard.core.errors import quote
from steelyard.server.jobs.calls import DISK_FULL
from steelyard.server.records import OPEN, Event, Job, Queue, State, Submission
from steelyard.server.refusals import NotFound
from steelyard.server.store import tables as t

MAX_PAGE = 1000
SILENCE = timedelta(seconds=20)
"""A dispatcher that has not been heard for this long is taken for dead."""

OLDEST_FIRST = (t.Submission.submitted, t.Submission.id)


def find(session: Session, id: str) -> t.Submission:
    found = session.get(t.Submission, id.strip())
    if found is None:
        raise NotFound(f"There is no submission {quote(id)}.")
    return found


def is_worker_alive(session: Session) -> bool:
    heard = session.scalar(select(t.Pulse.heartbeat))
    return heard is not None and t.now() - heard < SILENCE


def waits_for_room(session: Session) -> bool:
    """Whether a job has met a full disk, which may be a worker's, and is yet to start again."""
    jobs = select(t.Job.number).where(t.Job.state == "waiting", t.Job.error == DISK_FULL)
    return session.scalar(jobs.join(t.Submission).where(t.Submission.state.in_(OPEN))) is not None


def describe(
    session: Session, found: Sequence[t.Submission], offered: Container[str]
) -> list[Submission]:
    pending = select(t.Submission.id).where(t.Submission.state == State.PENDING)
    places = {id: n for n, id in enumerate(session.scalars(pending.order_by(*OLDEST_FIRST)), 1)}
    alive = is_worker_alive(session)
    return [_describe(one, places.get(one.id), alive and one.board in offered) for one in found]


def read_queue(
    session: Session,
    offered: Container[str],
    board: str | None,
    owner: str | None,
    offset: int,
    limit: int,
) -> Queue:
    chosen = [t.Submission.board == board] if board else []
    chosen += [t.Submission.owner == owner] if owner else []
    is_open = t.Submission.state.in_(OPEN)

    def described(query: Select[t.Submission]) -> list[Submission]:
        parts = (t.Submission.events, t.Submission.jobs, t.Submission.rows)
        query = query.where(*chosen).options(*map(selectinload, parts))
        return describe(session, session.scalars(query).all(), offered)

    total = session.scalar(select(func.count()).where(~is_open, *chosen)) or 0
    closed = select(t.Submission).where(~is_open).order_by(*(key.desc() for key in OLDEST_FIRST))
    page = closed.offset(min(max(offset, 0), total)).limit(min(max(limit, 0), MAX_PAGE))
    entries = (
        select(t.Submission.owner, func.count())
        .where(t.Submission.state != State.REJECTED, *chosen)
        .group_by(t.Submission.owner)
        .order_by(t.Submission.owner)
    )
    return Queue(
        worker_alive=is_worker_alive(session),
        open=described(select(t.Submission).where(is_open).order_by(*OLDEST_FIRST)),
        closed=described(page),
        closed_total=total,
        entries=dict(session.execute(entries).all()),
    )


def _describe(one: t.Submission, position: int | None, worker_alive: bool) -> Submission:
    jobs = [Job.model_validate(job, from_attributes=True) for job in one.jobs if job.cell]
    return Submission(
        id=one.id,
        board=one.board,
        name=one.name,
        description=one.description,
        owner=one.owner,
        form=one.form,
        address=one.address,
        commit=one.commit,
        digest=one.digest,
        submitted=one.submitted,
        state=one.state,
        reason=one.events[-1].reason,
        position=position,
        worker_alive=worker_alive,
        cells_done=sum(job.state == "done" for job in jobs),
        cells_total=len(jobs),
        jobs=jobs,
        problems=one.problems,
        warnings=one.warnings,
        history=[Event.model_validate(event, from_attributes=True) for event in one.events],
        duplicate_of=one.duplicate_of,
        rows=[row.id for row in one.rows if row.hidden is None],
        flag=next((row.flag for row in one.rows if row.flag), None),
        hidden=next((row.hidden for row in one.rows if row.hidden), None),
    )
