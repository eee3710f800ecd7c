"""The JSON API's routes and bodies, which the site serves and the command line calls.

A token travels as `Authorization: Bearer TOKEN`. A `Refusal` is answered with its `status` and an
`ErrorBody`; a 429 also carries `Retry-After`.
"""

from datetime import datetime

from pydantic import BaseModel

HEALTH = "/api/health"
"""GET: `Health`, with status 503 unless it is `ok`."""

BOARDS = "/api/boards"
"""GET: a list of `BoardInfo`."""

ACCOUNT = "/api/account"
"""GET with a token: `Account`."""

QUEUE = "/api/queue"
"""GET, optionally with `board`, `owner`, `offset` and `limit`: `Queue`."""

SUBMISSIONS = "/api/submissions"
"""POST with a token, as form data: the fields of `Draft`, and any number of parts named `files`,
each an archive or a file under its relative path. `Admitted`: 201, or 200 without a receipt."""

SUBMISSION = "/api/submissions/{id}"
"""GET: `Submission`."""

WITHDRAW = "/api/submissions/{id}/withdraw"
"""POST with the owner's token, or with a `Withdrawal` that holds the receipt: `Submission`."""

FILES_FIELD = "files"


class Withdrawal(BaseModel):
    receipt: str | None = None


class ErrorBody(BaseModel):
    error: str
    next_slot: datetime | None = None
