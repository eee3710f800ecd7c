"""Submissions as a terminal shows them."""

from collections.abc import Sequence
from datetime import datetime

from steelyard.core.view import Grid, View
from steelyard.server.records import OPEN, Account, Queue, State, Submission


def standing(one: Submission) -> str:
    said = str(one.state)
    if one.position is not None:
        said += f", number {one.position} in the queue"
    if one.state == State.RUNNING:
        said += f", {one.cells_done} of {one.cells_total} cells done"
    if one.state in OPEN and not one.worker_alive:
        said += "; no worker is running"
    return said


def submission_view(one: Submission) -> View:
    remarks = [
        *(("Problem", str(problem)) for problem in one.problems),
        *(("Warning", warning) for warning in one.warnings),
    ]
    if one.flag:
        remarks.append(("Flag", one.flag))
    history = [(_time(event.at), event.state, event.reason) for event in one.history]
    jobs = [(job.cell, job.state, job.error or "") for job in one.jobs]
    grids = _grids(
        (("Time (UTC)", "State", "Reason"), history),
        (("Cell", "State", "Last error"), jobs),
        (("Check", ""), remarks),
    )
    return View(f"{one.id}: {standing(one)}", f"{one.name}, by {one.owner}, on {one.board}", grids)


def queue_view(queue: Queue, account: Account | None) -> View:
    entries = [
        (one.id, _time(one.submitted), one.board, one.name, one.owner, standing(one))
        for one in (*queue.open, *queue.closed)
    ]
    quotas = [
        (board, f"{own.used} of {own.limit}", _time(own.next_slot) if own.next_slot else "")
        for board, own in (account.quotas.items() if account else ())
    ]
    grids = _grids(
        (("Id", "Submitted (UTC)", "Board", "Name", "Owner", "State"), entries),
        (("Board", "Used in 7 days", "Next slot (UTC)"), quotas),
    )
    title = f"Submissions of {account.name}" if account else "Submissions"
    return View(title, f"{len(queue.open)} open, {queue.closed_total} closed", grids)


def _grids(*tables: tuple[Sequence[str], Sequence[Sequence[str]]]) -> list[Grid]:
    return [Grid("", header, rows, numeric=False) for header, rows in tables if rows]


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}"
