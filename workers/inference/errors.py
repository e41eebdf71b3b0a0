"""What a model server's errors mean for a job."""

import contextlib
import email.utils
import re
import time
from collections.abc import Iterable
from urllib.parse import unquote_plus

import openai

from rubricd.errors import RubricdError

MAX_RETRY_AFTER_SECONDS = 600.0
# A shorter value in a URL's query, such as an API version, is a key only under _SECRET_PARAMETER.
MIN_SECRET_LENGTH = 20

_SECRET_PARAMETER = re.compile(r"key|token|secret|sig|code|auth|pass", re.IGNORECASE)
_CONTEXT_LENGTH_MESSAGE = re.compile(
    r"context length|maximum model length|max_model_len|'max_(completion_)?tokens' is too large"
    r"|max_(completion_)?tokens is too large|maximum allowed length"
    r"|context_length_exceeded|string_above_max_length|exceeds the (available )?context"
    r"|(prompt|input) is too long|input token count|maximum prompt length"
    r"|reduce the length of the messages",
    re.IGNORECASE,
)
_STATED_CONTEXT_LENGTH = re.compile(
    r"context (?:length|size) (?:is (?:only )?|of |\()(\d{1,9}) tokens"
)
# Not "exceeded your current quota", which Gemini also says of its per-minute limits.
_NO_CREDIT_MESSAGE = re.compile(r"insufficient_quota|credit balance is too low")
_CONTENT_FILTER_MESSAGE = re.compile(
    r"content_filter|content.?policy.?violation|invalid_prompt|requires moderation", re.IGNORECASE
)
# One request has more tokens than the account may use in a minute.
_ABOVE_RATE_LIMIT_MESSAGE = re.compile(r"Request too large for")


class BackendError(RubricdError):
    """The message names the replica. It may quote the server, so it is not for the logs."""

    # The `outcome` label of `rubricd_model_calls_total`.
    outcome: str


class RetryableBackendError(BackendError):
    """The same call may succeed later, or on another replica."""

    outcome = "transient"


class OverloadedError(RetryableBackendError):
    """The server's queue or the caller's rate limit is full."""

    def __init__(self, message: str, retry_after_seconds: float) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class MisconfiguredBackendError(BackendError):
    """A wrong key, model or URL, or no credit: no call will succeed on this replica."""

    outcome = "misconfigured"

    def __init__(self, message: str, http_status: int = 0) -> None:
        super().__init__(message)
        self.http_status = http_status


class ContentFilterError(BackendError):
    """A content filter blocked the prompt or withheld the model's reply."""

    outcome = "rejected"


class RequestRejectedError(BackendError):
    """The server refuses this request."""

    outcome = "rejected"


class ContextLengthError(RequestRejectedError):
    """The request does not fit the model's context."""

    outcome = "overflow"

    @property
    def context_length(self) -> int:
        """The length that the message states, or 0."""
        match = _STATED_CONTEXT_LENGTH.search(str(self))
        return int(match[1]) if match else 0


def list_secrets(api_key: str | None, query: str) -> list[str]:
    """Returns `api_key`, `query`, and each key in `query`, both encoded and decoded."""
    secrets = [api_key, query]
    for parameter in query.split("&"):
        name, _, value = parameter.partition("=")
        if len(value) >= MIN_SECRET_LENGTH or _SECRET_PARAMETER.search(name):
            secrets += [value, unquote_plus(value)]
    return sorted(filter(None, secrets), key=len, reverse=True)


def redact_secrets(text: str, secrets: Iterable[str]) -> str:
    """A short secret matches only whole words, so that the key `x` leaves `max_tokens` intact."""
    for secret in secrets:
        pattern = re.escape(secret)
        if len(secret) < MIN_SECRET_LENGTH:
            pattern = rf"(?<!\w){pattern}(?!\w)"
        text = re.sub(pattern, "[key]", text)
    return text


def classify_http_error(
    error: openai.APIStatusError, replica_name: str, secrets: Iterable[str]
) -> BackendError:
    status, headers = error.status_code, error.response.headers
    body = error.body if isinstance(error.body, dict) else {}
    detail = str(body.get("message") or error.body or "")
    if isinstance(param := body.get("param"), str) and param not in detail:
        detail = f"{param}: {detail}"
    detail = redact_secrets(detail, secrets)
    cause = f"{body.get('code')} {body.get('type')} {detail}"
    prefix = f"{replica_name} answered {status}"
    message = f"{prefix}: {' '.join(detail[:400].split())}"
    if status in (400, 403) and _CONTENT_FILTER_MESSAGE.search(cause):
        return ContentFilterError(f"{message} (a content filter blocked the prompt)")
    if status in (401, 403):
        hint = "set --api-key, or the variable that its api_key_env names, to its API key"
        return MisconfiguredBackendError(f"{prefix}: {hint}", status)
    if status == 404:
        hint = "check the model's name, and that the URL ends in /v1"
        return MisconfiguredBackendError(f"{message} ({hint})", status)
    if status == 402 or _NO_CREDIT_MESSAGE.search(cause):
        return MisconfiguredBackendError(f"{message} (the account has no credit or quota left)")
    if _ABOVE_RATE_LIMIT_MESSAGE.search(cause):
        return RequestRejectedError(message)
    if status in (429, 503, 529):
        return OverloadedError(message, parse_retry_after(headers.get("Retry-After")))
    if status in (408, 409) or status >= 500:
        return RetryableBackendError(message)
    names_input = param in ("input_tokens", "input_text")
    if status == 413 or names_input or _CONTEXT_LENGTH_MESSAGE.search(cause):
        return ContextLengthError(message)
    return RequestRejectedError(message)


def parse_retry_after(header: str | None) -> float:
    """The header holds seconds or an HTTP date. Returns 0 if it is missing or malformed."""
    seconds = 0.0
    try:
        seconds = float(header or 0)
    except ValueError:
        with contextlib.suppress(ValueError):
            seconds = email.utils.parsedate_to_datetime(header or "").timestamp() - time.time()
    return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds > 0 else 0.0
