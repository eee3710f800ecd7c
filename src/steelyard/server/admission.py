"""Accepting a submission, reporting on it, and trying it out in a dry run.

Acceptance checks only size, paths and quota. The board checks the content later, in a job.
"""

import hashlib
import io
import logging
import os
import secrets
import shutil
import unicodedata
from collections.abc import Container, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel
from sqlalchemy import Select, func, or_, select
from sqlalchemy.orm import Session, selectinload

from steelyard.core.board import Board, Entry, Form, Offer, Verdict, refuse
from steelyard.core.downloads import UNPRINTABLE
from steelyard.core.errors import SteelyardError, choose, count
from steelyard.core.files import StrPath, ran_out_of_room
from steelyard.core.hashing import digest
from steelyard.core.hosting import PUBLIC
from steelyard.core.options import accepts
from steelyard.core.progress import note
from steelyard.core.result import Result
from steelyard.server import records
from steelyard.server.accounts import new_secret
from steelyard.server.client import Client
from steelyard.server.config import Config, Home, UploadLimits
from steelyard.server.database import (
    HEARTBEAT_TIMEOUT,
    OLDEST_FIRST,
    Database,
    DbJob,
    DbStatus,
    DbSubmission,
    now,
)
from steelyard.server.jobs import DISK_FULL, JobCall, JobFailure, MeasuredResult
from steelyard.server.options import SubmitOptions
from steelyard.server.records import OPEN, BadInput, Draft, State, Submission
from steelyard.server.uploads import Upload, open_source, pack, pin_address

log = logging.getLogger(__name__)

QUOTA_WINDOW = timedelta(hours=168)
MAX_NAME, MAX_DESCRIPTION = 120, 2000
MAX_PAGE = 1000
_USING_A_SLOT = (*OPEN, State.FINISHED)


def admit(
    database: Database,
    home: Home,
    config: Config,
    board: Board,
    owner: str,
    draft: Draft,
    uploads: Sequence[Upload],
) -> tuple[str, str | None]:
    """Store a submission. Give its id, and its receipt unless an earlier request had that."""
    table = config.boards[board.name]
    if table.quota == 0:
        raise records.Forbidden(f"The {board.name} board takes no submissions.")
    address = draft.address.strip()
    form = _choose_form(board, uploaded=bool(uploads), addressed=bool(address))
    new = DbSubmission(
        id=secrets.token_hex(6),
        owner=owner,
        board=board.name,
        name=clean_name(draft.name) if draft.name.strip() or form != "model" else "",
        description=clean_text("description", draft.description),
        form=form,
        offer_digest=_sha256(table.offer.model_dump_json(exclude={"models", "device"})),
    )
    with ExitStack() as stack:
        if uploads:
            packed, new.digest = _stage(stack, home, config.limits, form, uploads)
        else:
            pinned = pin_address(form, address, draft.revision.strip(), config.limits)
            new.address, new.commit, new.parameters, new.licence = pinned
            new.name, new.digest = new.name or new.address, _sha256(f"{new.address}@{new.commit}")
        # A double click sends a form twice, and only the second reply is shown.
        key = home.key(f"receipt of {digest([owner, new.board, new.digest, draft.nonce], 64)}")
        receipt, new.receipt_digest = new_secret("receipt", key if draft.nonce else None)
        try:
            with database.write() as session:
                if earlier := _insert(session, new, table.quota):
                    is_twin = earlier.receipt_digest == new.receipt_digest
                    return earlier.id, receipt if is_twin else None
                if uploads:  # before the commit, so that no accepted submission lacks its files
                    shutil.move(packed, home.upload(new.id))
        except Exception as error:
            if ran_out_of_room(error):  # after any other error, the commit may have been made
                home.upload(new.id).unlink(missing_ok=True)
            raise
    return new.id, receipt


def quota_of(session: Session, owner: str, board: str, limit: int) -> records.Quota:
    """Count the slots that an account has used on a board, and find when the next one opens."""
    used = session.execute(
        select(DbSubmission.submitted, DbSubmission.state, DbSubmission.saw_private)
        .where(DbSubmission.owner == owner, DbSubmission.board == board)
        .where(DbSubmission.submitted > now() - QUOTA_WINDOW)
        .where(or_(DbSubmission.state.in_(_USING_A_SLOT), DbSubmission.saw_private))
        .order_by(DbSubmission.submitted)
    ).all()
    return records.Quota(
        limit=limit,
        used=len(used),
        next_slot=used[-limit].submitted + QUOTA_WINDOW if 0 < limit <= len(used) else None,
        unchecked=sum(one.state == State.PREVALIDATION for one in used),
        withdrawable=sum(one.state in OPEN and not one.saw_private for one in used),
    )


def clean_name(name: str) -> str:
    """Put a row's name on one line, and refuse a name that shows nothing."""
    name = " ".join(clean_text("name", name, MAX_NAME).split())
    if all(unicodedata.category(letter)[0] in "CZ" for letter in name):
        raise BadInput("Give it a name, which its row will carry.")
    return name


def clean_text(what: str, text: str, limit: int = MAX_DESCRIPTION) -> str:
    """Trim a public text, and refuse one that is too long or that could drive a terminal."""
    text = "\n".join(text.strip().splitlines())
    if len(text) > limit:
        raise BadInput(f"The {what} has {len(text):,} characters, and the limit is {limit:,}.")
    if UNPRINTABLE.search("".join(text.split())):
        raise BadInput(f"The {what} holds control characters.")
    return text


def _choose_form(board: Board, *, uploaded: bool, addressed: bool) -> Form:
    if uploaded == addressed:
        given = "both" if uploaded else "neither"
        raise BadInput(f"Choose either files or an address on the hub. You gave {given}.")
    kinds = ("files", "responses") if uploaded else ("repository", "model")
    for form in board.forms:
        if form in kinds:
            return form
    raise BadInput(f"The {board.name} board takes no {'upload' if uploaded else 'hub address'}.")


def _stage(
    stack: ExitStack, home: Home, limits: UploadLimits, form: Form, uploads: Sequence[Upload]
) -> tuple[Path, str]:
    """Pack uploads into a scratch file that lasts as long as `stack`. Give it and their digest."""
    try:
        folder = stack.enter_context(TemporaryDirectory(prefix="incoming-", dir=home.scratch))
        with (packed := Path(folder, "upload.zip")).open("wb") as file:
            content = pack(uploads, file, form, limits)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if ran_out_of_room(error):
            raise
        log.error("Cannot store an upload: %s", error)
        message = f"The server cannot store the upload: {error.strerror}."
        raise records.Unavailable(message) from error
    return packed, content


def _insert(session: Session, new: DbSubmission, limit: int) -> DbSubmission | None:
    """Add a submission within its quota, or give the one that its owner sent before."""
    copies = session.scalars(
        select(DbSubmission)
        .where(DbSubmission.board == new.board, DbSubmission.digest == new.digest)
        .where(DbSubmission.state != State.REJECTED)
        .order_by(DbSubmission.submitted)
    ).all()
    for copy in copies:
        is_repeat = (copy.owner, copy.offer_digest) == (new.owner, new.offer_digest)
        if is_repeat and copy.state in _USING_A_SLOT:
            return copy
    if (quota := quota_of(session, new.owner, new.board, limit)).next_slot:
        rule = (
            f"The {new.board} board takes {count(limit, 'submission')} from an account in 7 days."
        )
        message = f"{rule} {quota.advice()}"
        raise records.QuotaExceeded(message, quota.next_slot, soon=quota.may_open_soon)
    if copies and copies[0].owner != new.owner:
        new.duplicate_of = copies[0].id
    new.jobs.append(DbJob(number=0))
    new.move(State.PREVALIDATION, "Received.")
    session.add(new)
    return None


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def is_worker_alive(session: Session) -> bool:
    """Tell whether a dispatcher has lately said that it takes jobs."""
    heard = session.scalar(select(DbStatus.heartbeat))
    return heard is not None and now() - heard < HEARTBEAT_TIMEOUT


def describe(
    session: Session, stored: Sequence[DbSubmission], offered: Container[str]
) -> list[Submission]:
    """Give the public records of stored submissions. Only the `offered` boards have workers."""
    # Checks have a worker of their own, and so a queue of their own.
    place = func.row_number().over(partition_by=DbSubmission.state, order_by=OLDEST_FIRST)
    waits = DbSubmission.state.in_((State.PREVALIDATION, State.PENDING))
    places = dict(session.execute(select(DbSubmission.id, place).where(waits)).all())
    alive, described = is_worker_alive(session), []
    for sent in stored:
        jobs = [job for job in sent.jobs if job.cell]
        derived = {
            "reason": sent.history[-1].reason,
            "position": places.get(sent.id),
            "worker_alive": alive and sent.board in offered,
            "cells_done": sum(job.state == "done" for job in jobs),
            "cells_total": len(jobs),
            "jobs": [job for job in jobs if job.state == "done" or sent.state != State.WITHDRAWN],
            "rows": [row.id for row in sent.rows if row.hidden is None],
            "flag": next((row.flag for row in sent.rows if row.flag), None),
            "hidden": next((row.hidden for row in sent.rows if row.hidden), None),
        }
        copied = {name: getattr(sent, name) for name in Submission.model_fields.keys() - derived}
        described.append(Submission.model_validate(copied | derived, from_attributes=True))
    return described


def read_queue(
    session: Session, offered: Container[str], filters: dict[str, str], offset: int, limit: int
) -> records.Queue:
    """Read the submissions whose columns match `filters`, with one page of the closed ones."""
    chosen = [getattr(DbSubmission, name) == value for name, value in filters.items()]
    is_open = DbSubmission.state.in_(OPEN)

    def described(query: Select[DbSubmission]) -> list[Submission]:
        parts = (DbSubmission.history, DbSubmission.jobs, DbSubmission.rows)
        query = query.where(*chosen).options(*map(selectinload, parts))
        return describe(session, session.scalars(query).all(), offered)

    total = session.scalar(select(func.count()).where(~is_open, *chosen)) or 0
    closed = select(DbSubmission).where(~is_open).order_by(*(key.desc() for key in OLDEST_FIRST))
    page = closed.offset(min(max(offset, 0), total)).limit(min(max(limit, 0), MAX_PAGE))
    entries = (
        select(DbSubmission.owner, func.count())
        .where(DbSubmission.state != State.REJECTED, *chosen)
        .group_by(DbSubmission.owner)
        .order_by(DbSubmission.owner)
    )
    return records.Queue(
        worker_alive=is_worker_alive(session),
        open=described(select(DbSubmission).where(is_open).order_by(*OLDEST_FIRST)),
        closed=described(page),
        closed_total=total,
        entries=dict(session.execute(entries).all()),
    )


class DryRunReport(BaseModel):
    """The warnings of a dry run's check, and one Result for each cell."""

    warnings: Sequence[str]
    results: Sequence[Result]


def _public_offer(board: Board, offer: Offer, options: SubmitOptions) -> Offer:
    """Move an offer to the first public data that can serve it."""
    offer = offer.model_copy(update={"limit": options.limit or offer.limit})
    wanted = choose("public data", options.data, PUBLIC) if options.data else offer.data
    *others, last = [wanted] if wanted in PUBLIC else PUBLIC
    for name in others:
        with suppress(SteelyardError):
            board.columns(public := offer.model_copy(update={"data": name}))
            return public
    board.columns(public := offer.model_copy(update={"data": last}))
    return public


@accepts(SubmitOptions)
def dry_run(board: Board, source: StrPath, *, options: SubmitOptions) -> DryRunReport:
    """Run a server's check and jobs in this process. One error lists every problem found.

    With `check`, no job is run, and the report has only the warnings.
    """
    offer, limits = board.default, UploadLimits()
    if options.server:
        with Client(options.server) as client:
            rules = client.board(board.name)
        offer, limits = rules.offer, UploadLimits(**rules.limits)
    offer = offer if options.check else _public_offer(board, offer, options)
    source, revision = os.fspath(source), options.revision or ""
    blank = Draft(board=board.name, revision=revision)
    with TemporaryDirectory() as folder:
        with open_source(blank, source, board) as (draft, uploads):
            form = _choose_form(board, uploaded=bool(uploads), addressed=not uploads)
            call = JobCall(board, offer, Entry(form), "", Path(folder, "check"))
            if uploads:
                content = pack(uploads, packed := io.BytesIO(), form, limits)
                call = replace(call, digest=content, upload=packed.getvalue())
            else:
                pinned = pin_address(form, draft.address, revision, limits)
                call = replace(call, entry=Entry(form, None, pinned.address, pinned.commit))
        verdict, results = _run_here(call), []
        assert isinstance(verdict, Verdict)
        refuse(source, verdict.problems)
        for number, cell in enumerate(() if options.check else verdict.cells, 1):
            note(f"{cell} on {offer.data} data ({number} of {len(verdict.cells)})")
            measured = _run_here(replace(call, cell=cell, scratch=Path(folder, str(number))))
            assert isinstance(measured, MeasuredResult)
            results.append(measured.whole)
    return DryRunReport(warnings=verdict.warnings, results=results)


def _run_here(call: JobCall) -> Verdict | MeasuredResult:
    report = call()
    if isinstance(report, JobFailure):
        is_explained = ":" in report.error or report.error == DISK_FULL
        cause = "" if is_explained else f"\n{report.traceback}"
        raise SteelyardError(f"{call.cell or 'The check'}: {report.error}{cause}")
    return report
