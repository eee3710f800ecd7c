"""A dry run: the server's own jobs, in this process and on public data."""

import io
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic import BaseModel

from steelyard.core.board import Board, Entry, Offer, Verdict, refuse
from steelyard.core.errors import SteelyardError, choose
from steelyard.core.progress import note
from steelyard.core.result import Result
from steelyard.server.admission import choose_form
from steelyard.server.config import PUBLIC_DATA, Limits
from steelyard.server.content.archives import pack
from steelyard.server.content.hub import resolve
from steelyard.server.content.sending import opened
from steelyard.server.jobs.calls import DISK_FULL, Call, Failure
from steelyard.server.records import Draft
from steelyard.server.scored import Scored


class Rehearsal(BaseModel):
    warnings: Sequence[str]
    results: Sequence[Result]
    """One for each cell."""


def public_offer(board: Board, served: Offer | None, data: str | None, limit: int | None) -> Offer:
    """The server's rules, or the board's default, on the nearest public data."""
    offer = served or board.default
    offer = offer.model_copy(update={"limit": limit or offer.limit})
    wanted = choose("public data", data, PUBLIC_DATA) if data else offer.data
    *others, last = [wanted] if wanted in PUBLIC_DATA else PUBLIC_DATA
    for name in others:
        with suppress(SteelyardError):
            board.columns(public := offer.model_copy(update={"data": name}))
            return public
    board.columns(public := offer.model_copy(update={"data": last}))
    return public


def rehearse(board: Board, offer: Offer, source: str, revision: str = "") -> Rehearsal:
    """Raises what the server would reject it for, every problem at once."""
    with TemporaryDirectory() as folder:
        call = _call(board, offer, source, revision, Path(folder, "check"))
        verdict = _made(call)
        assert isinstance(verdict, Verdict)
        refuse(source, verdict.problems)
        results = []
        for number, cell in enumerate(verdict.cells, 1):
            note(f"{cell} on {offer.data} data ({number} of {len(verdict.cells)})")
            scored = _made(replace(call, cell=cell, scratch=Path(folder, str(number))))
            assert isinstance(scored, Scored)
            results.append(scored.whole)
    return Rehearsal(warnings=verdict.warnings, results=results)


def _call(board: Board, offer: Offer, source: str, revision: str, scratch: Path) -> Call:
    with opened(Draft(board=board.name, revision=revision), source) as (draft, uploads):
        form = choose_form(board, uploaded=bool(uploads), addressed=not uploads)
        if uploads:
            digest = pack(uploads, packed := io.BytesIO(), form, Limits())
            return Call(board, offer, Entry(form), digest, scratch, packed.getvalue())
    found = resolve(form, draft.address, revision, Limits())
    return Call(board, offer, Entry(form, None, found.address, found.commit), "", scratch)


def _made(call: Call) -> Verdict | Scored:
    report = call()
    if isinstance(report, Failure):
        is_explained = ":" in report.error or report.error == DISK_FULL
        cause = "" if is_explained else f"\n{report.traceback}"
        raise SteelyardError(f"{call.cell or 'The check'}: {report.error}{cause}")
    return report
