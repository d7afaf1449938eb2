"""The two ways in which a delivery attempt fails."""

from enum import StrEnum


class FailureKind(StrEnum):
    """What a failed attempt implies about the endpoint. The values are stored in hook state."""

    UNAVAILABLE = "unavailable"  # It did not process the request.
    INDETERMINATE = "indeterminate"  # It may have processed the request.
    MISROUTED = "misrouted"  # A redirect, or a client error such as 404 during a deployment.
    INVALID_PAYLOAD = "invalid_payload"  # It rejects this request body, and may accept the next.


class RetryableError(Exception):
    """A delivery attempt failed, and a later one may succeed.

    Attributes:
        retry_after_s: Minimum delay before the next attempt, in seconds, if the endpoint sent `Retry-After`.
        kind: Selects the retry limit.
    """

    def __init__(
        self, message: str, retry_after_s: float | None = None, kind: FailureKind = FailureKind.UNAVAILABLE
    ) -> None:
        """Create the error. `message` is logged, so it must not contain a secret."""
        super().__init__(message)
        self.retry_after_s = retry_after_s
        self.kind = kind


class PermanentError(Exception):
    """The endpoint rejected an alert, and a retry cannot succeed. The message must not contain a secret."""
