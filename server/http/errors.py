"""The errors that reject a whole HTTP request."""

from collections.abc import Mapping
from http import HTTPStatus

from rubricd.errors import RubricdError
from rubricd.rubrics.results import Error

# Every 429 and 503 has this header.
RETRY_HEADERS = {"Retry-After": "1"}


class HttpError(RubricdError):
    """Sent as `{"error": {"code", "message", "field"}}`, like the `error` of a result."""

    def __init__(
        self,
        status: HTTPStatus,
        code: str,
        message: str,
        *,
        field: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.error = Error(code, message, field)
        self.headers = headers
