"""The one way in which a submission changes state."""

import logging

from steelyard.server.records import State
from steelyard.server.store import tables as t

log = logging.getLogger("steelyard.server")

_NEXT = {
    None: {State.PREVALIDATION},
    State.PREVALIDATION: {State.PENDING, State.REJECTED, State.WITHDRAWN},
    State.PENDING: {State.RUNNING, State.WITHDRAWN},
    State.RUNNING: {State.FINISHED, State.FAILED, State.WITHDRAWN},
    State.FAILED: {State.PENDING},
}


def move(submission: t.Submission, state: State, reason: str) -> None:
    """The reason is public."""
    assert state in _NEXT.get(submission.state, ()), f"{submission.state} to {state}"
    submission.state = state
    if state in (State.FAILED, State.WITHDRAWN):
        for job in submission.jobs:
            if job.state == "running":  # the dispatcher stops what is no longer claimed
                job.state = "waiting"
    remark(submission, reason)


def remark(submission: t.Submission, reason: str) -> None:
    number = len(submission.events)
    submission.events.append(t.Event(number=number, state=submission.state, reason=reason))
    log.info("%s on %s is %s: %s", submission.id, submission.board, submission.state, reason)
