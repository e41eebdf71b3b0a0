"""Reads a request's body within its limits, and parses it as one record."""

import asyncio
import contextlib
import json
import math
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from rubricd.rubrics import limits, records
from rubricd.rubrics.errors import InvalidError
from rubricd.server.admission import AdmissionController
from rubricd.server.http.errors import HttpError

JSON_TYPE = "application/json"
# For receiving a body, and for each write of a reply.
TRANSFER_TIMEOUT_SECONDS = 120.0


@contextlib.asynccontextmanager
async def read_body(request: web.BaseRequest, uploads: AdmissionController) -> AsyncIterator[bytes]:
    """Yields the body, which counts against `uploads` until the block ends.

    Raises `HttpError` or `AdmissionError`, from the headers alone where they suffice.
    """
    # A web page can send other types to any origin without a CORS preflight.
    if request.content_type != JSON_TYPE or hdrs.CONTENT_ENCODING in request.headers:
        message = f"send Content-Type: {JSON_TYPE} (curl --json), and no Content-Encoding"
        raise HttpError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "bad_content_type", message)
    declared_size, size, chunks = request.content_length or 0, 0, []
    _check_body_size(declared_size)
    with uploads.admit_call(declared_size) as reservation:
        if request.headers.get(hdrs.EXPECT, "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            async with asyncio.timeout(TRANSFER_TIMEOUT_SECONDS):
                while chunk := await request.content.readany():
                    size += len(chunk)
                    if size > declared_size:  # chunked transfer encoding declares no size
                        _check_body_size(size)
                        uploads.set_cost(reservation, size)
                    chunks.append(chunk)
        except TimeoutError:
            message = f"the body did not arrive within {TRANSFER_TIMEOUT_SECONDS:g} s"
            raise HttpError(HTTPStatus.REQUEST_TIMEOUT, "body_timeout", message) from None
        except web.RequestPayloadError, HttpProcessingError:
            raise InvalidError("body", "has a malformed transfer encoding") from None
        body = b"".join(chunks)
        chunks.clear()
        yield body


def _check_body_size(byte_count: int) -> None:
    if byte_count > limits.MAX_MESSAGE_BYTES:
        raise _make_size_error(f"{limits.MAX_MESSAGE_BYTES:,} bytes")


def _make_size_error(limit: str) -> HttpError:
    message = f"the body has over {limit}; send fewer responses in each request"
    return HttpError(HTTPStatus.CONTENT_TOO_LARGE, "body_too_large", message)


def parse_record(body: bytes) -> dict[str, Any]:
    """Accepts what a line of a JSON Lines file may hold. Raises `HttpError` or `invalid`."""
    try:
        text = body.decode("utf-8-sig")
        if records.has_too_many_values(text):
            raise _make_size_error(f"{records.MAX_JSON_VALUES:,} JSON values")
        record = _DECODER.decode(text)
    except RecursionError:
        raise records.make_nesting_error("body") from None
    except UnicodeError:
        raise InvalidError("body", "is not UTF-8 text") from None
    except ValueError as error:
        raise InvalidError("body", f"is not JSON: {error}") from None
    records.check_nesting(record, "body")
    if not isinstance(record, dict):
        raise InvalidError("body", f"must be one JSON object, not {type(record).__name__}")
    return record


def _parse_finite_float(text: str) -> float | None:
    """Data frames write NaN for a missing value, and a reply could not repeat it as JSON."""
    number = float(text)
    return number if math.isfinite(number) else None


_DECODER = json.JSONDecoder(
    parse_float=_parse_finite_float, parse_constant=_parse_finite_float, strict=False
)
