"""Why a request is turned down. Every message may be shown to whoever sent the request."""

import math
from datetime import UTC, datetime

from steelyard.core.errors import SteelyardError


class Refusal(SteelyardError):
    status = 400
    """Of the HTTP reply."""


class Unauthorised(Refusal):
    status = 401


class Forbidden(Refusal):
    status = 403


class NotFound(Refusal):
    status = 404


class Conflict(Refusal):
    status = 409


class TooLarge(Refusal):
    status = 413


class BadInput(Refusal):
    status = 422


class QuotaExceeded(Refusal):
    status = 429

    def __init__(self, message: str, next_slot: datetime) -> None:
        super().__init__(message)
        self.next_slot = next_slot

    @property
    def retry_after(self) -> int:
        """Seconds, for the header of that name."""
        return max(1, math.ceil((self.next_slot - datetime.now(UTC)).total_seconds()))


class Unavailable(Refusal):
    status = 503
