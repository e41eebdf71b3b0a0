"""Exceptions that carry a result status and an error code. A failure never becomes a score."""

from rubricd.errors import RubricdError
from rubricd.protos import api_pb2 as api

# The message with which a draining frontend rejects a call. Clients compare it verbatim.
STOPPING = "this frontend is stopping"
# The statuses after which a retry may succeed.
OUTAGE_STATUSES = (api.STATUS_UNAVAILABLE, api.STATUS_DEADLINE)


class StatusError(RubricdError):
    """Fails one request, response or job. Its handler converts the error to a result."""

    def __init__(self, status: "api.Status.ValueType", code: str, message: str, field: str = ""):
        super().__init__(message)
        self.status = status
        self.error = api.Error(code=code, message=message, field=field)


class ModelOutputError(RubricdError):
    """A model's output violates its format. Another sample may be valid.

    The message reaches the logs, so it never quotes the output.
    """


class InvalidError(StatusError):
    def __init__(self, field: str, problem: str, code: str = "bad_field") -> None:
        super().__init__(api.STATUS_INVALID, code, f"{field} {problem}", field)


class UnscorableError(StatusError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(api.STATUS_UNSCORABLE, code, message)


class UnavailableError(StatusError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(api.STATUS_UNAVAILABLE, code, message)


class DeadlineError(StatusError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(api.STATUS_DEADLINE, code, message)
