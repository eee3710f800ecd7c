"""Taking a submission in. Only size, paths and quota are checked here; the rest is a job."""

import hashlib
import os
import secrets
import shutil
import unicodedata
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import or_, select
from sqlalchemy.orm import Session

from steelyard.core.board import Board, Form
from steelyard.core.errors import count
from steelyard.core.files import ran_out_of_room
from steelyard.core.sources import UNPRINTABLE
from steelyard.server.accounts import hash_secret, new_secret
from steelyard.server.config import Config
from steelyard.server.content.archives import Upload, pack
from steelyard.server.content.hub import resolve
from steelyard.server.home import Home
from steelyard.server.records import MAX_DESCRIPTION, MAX_NAME, OPEN, Draft, Quota, State
from steelyard.server.refusals import BadInput, Forbidden, QuotaExceeded, Unavailable
from steelyard.server.store import tables as t
from steelyard.server.store.database import Database
from steelyard.server.store.states import log, move

WINDOW = timedelta(hours=168)
_STANDING = (*OPEN, State.FINISHED)


def admit(
    database: Database,
    home: Home,
    config: Config,
    board: Board,
    owner: str,
    draft: Draft,
    uploads: Sequence[Upload],
) -> tuple[str, str | None]:
    """The submission's id, and its receipt if it is new."""
    table = config.boards[board.name]
    if table.quota == 0:
        raise Forbidden(f"The {board.name} board takes no submissions.")
    address, receipt = draft.address.strip(), new_secret("receipt")
    form = choose_form(board, uploaded=bool(uploads), addressed=bool(address))
    new = t.Submission(
        id=secrets.token_hex(6),
        owner=owner,
        board=board.name,
        name=clean_name(draft.name) if draft.name.strip() or form != "model" else "",
        description=clean_text("description", draft.description),
        form=form,
        offer_digest=_hash(table.offer.model_dump_json(exclude={"models", "device"})),
        receipt_digest=hash_secret(receipt),
    )
    with ExitStack() as stack:
        packed = None
        if uploads:
            packed, new.digest = _stage(stack, home, config, form, uploads)
        else:
            found = resolve(form, address, draft.revision.strip(), config.limits)
            new.address, new.commit = found.address, found.commit
            new.parameters, new.licence = found.parameters, found.licence
            new.name, new.digest = new.name or found.address, _hash(f"{new.address}@{new.commit}")
        stored = home.upload(new.id)
        try:
            with database.write() as session:
                if earlier := _insert(session, new, table.quota):
                    return earlier, None
                if packed:  # before the commit, so that no accepted submission lacks its files
                    shutil.move(packed, stored)
        except Exception as error:
            if ran_out_of_room(error):  # after any other, the commit may yet have been made
                stored.unlink(missing_ok=True)
            raise
    return new.id, receipt


def choose_form(board: Board, *, uploaded: bool, addressed: bool) -> Form:
    if uploaded == addressed:
        raise BadInput("Send either files or an address on the hub, and not both.")
    kinds = ("files", "responses") if uploaded else ("repository", "model")
    for form in board.forms:
        if form in kinds:
            return form
    raise BadInput(f"The {board.name} board takes no {'upload' if uploaded else 'hub address'}.")


def quota_of(session: Session, owner: str, board: str, limit: int) -> Quota:
    times = session.scalars(
        select(t.Submission.submitted)
        .where(t.Submission.owner == owner, t.Submission.board == board)
        .where(t.Submission.submitted > t.now() - WINDOW)
        .where(or_(t.Submission.state.in_(_STANDING), t.Submission.saw_private))
        .order_by(t.Submission.submitted)
    ).all()
    next_slot = times[-limit] + WINDOW if 0 < limit <= len(times) else None
    return Quota(limit=limit, used=len(times), next_slot=next_slot)


def clean_name(name: str) -> str:
    name = " ".join(clean_text("name", name, MAX_NAME).split())
    if all(unicodedata.category(letter)[0] in "CZ" for letter in name):
        raise BadInput("Give it a name, which its row will carry.")
    return name


def clean_text(what: str, text: str, limit: int = MAX_DESCRIPTION) -> str:
    text = "\n".join(text.strip().splitlines())
    if len(text) > limit:
        raise BadInput(f"The {what} has {len(text):,} characters, and the limit is {limit:,}.")
    # It is printed in terminals, and must not be able to drive them.
    if UNPRINTABLE.search("".join(text.split())):
        raise BadInput(f"The {what} holds control characters.")
    return text


def _stage(
    stack: ExitStack, home: Home, config: Config, form: Form, uploads: Sequence[Upload]
) -> tuple[Path, str]:
    try:
        folder = stack.enter_context(TemporaryDirectory(prefix="incoming-", dir=home.scratch))
        with (packed := Path(folder, "upload.zip")).open("wb") as file:
            digest = pack(uploads, file, form, config.limits)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        if ran_out_of_room(error):
            raise
        log.error("Cannot store an upload: %s", error)
        raise Unavailable(f"The server cannot store the upload: {error.strerror}.") from error
    return packed, digest


def _insert(session: Session, new: t.Submission, limit: int) -> str | None:
    """Or else the id under which the owner has sent this content before."""
    twins = session.scalars(
        select(t.Submission)
        .where(t.Submission.board == new.board, t.Submission.digest == new.digest)
        .where(t.Submission.state != State.REJECTED)
        .order_by(t.Submission.submitted)
    ).all()
    for twin in twins:
        repeated = (twin.owner, twin.offer_digest) == (new.owner, new.offer_digest)
        if repeated and twin.state in _STANDING:
            return twin.id
    if opens := quota_of(session, new.owner, new.board, limit).next_slot:
        raise QuotaExceeded(
            f"The {new.board} board takes {count(limit, 'submission')} from an account in 7 days. "
            f"Your next slot opens at {opens + timedelta(seconds=1):%Y-%m-%d %H:%M:%S} UTC.",
            opens,
        )
    if twins and twins[0].owner != new.owner:
        new.duplicate_of = twins[0].id
    new.jobs.append(t.Job(number=0))
    move(new, State.PREVALIDATION, "Received.")
    session.add(new)
    return None


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
