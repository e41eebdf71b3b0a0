"""Writes a call's results as JSON, as server-sent events or as one reward."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

from aiohttp import web

from rubricd.rubrics.results import Event, to_plain_data
from rubricd.server.http.body import JSON_TYPE, TRANSFER_TIMEOUT_SECONDS
from rubricd.server.http.calls import OUTAGE_STATUS_NAMES, ScoreCall
from rubricd.server.http.errors import RETRY_HEADERS, HttpError

EVENT_STREAM_TYPE = "text/event-stream"
# A comment after this much silence keeps a proxy from closing an event stream.
HEARTBEAT_SECONDS = 2.0
# Bounds the time for which encoding blocks the event loop.
MAX_EVENTS_PER_WRITE = 1024

_encode_json = json.JSONEncoder(separators=(",", ":")).encode


def make_json_response(value: Any, **arguments: Any) -> web.Response:
    body = f"{_encode_json(value)}\n".encode()
    return web.Response(body=body, content_type=JSON_TYPE, **arguments)


def make_error_response(error: HttpError) -> web.Response:
    body = {"error": to_plain_data(error.error)}
    return make_json_response(body, status=error.status, headers=error.headers)


async def send_results(request: web.BaseRequest, call: ScoreCall) -> web.StreamResponse:
    await call.finished.wait()
    return await _send_json(request, {"results": [item.to_dict() for item in call.list_results()]})


async def send_reward(request: web.BaseRequest, call: ScoreCall) -> web.StreamResponse:
    """Sends the score, or 0 for `unscorable`. Raises `HttpError` for every other status."""
    await call.finished.wait()
    [result] = call.list_results()
    if (error := result.error) and result.status != "unscorable":
        if result.status in OUTAGE_STATUS_NAMES:
            status = HTTPStatus.SERVICE_UNAVAILABLE
            raise HttpError(status, error.code, error.message, headers=RETRY_HEADERS)
        raise HttpError(HTTPStatus.BAD_REQUEST, error.code, error.message, field=error.field)
    return await _send_json(request, result.score or 0.0)


async def send_events(request: web.BaseRequest, call: ScoreCall) -> web.StreamResponse:
    # nginx would buffer the stream without the last header.
    headers = {
        "Content-Type": EVENT_STREAM_TYPE,
        "Cache-Control": "no-store",
        "X-Accel-Buffering": "no",
    }
    response, sent_count = web.StreamResponse(headers=headers), 0
    await response.prepare(request)
    while sent_count < len(call.events) or not call.finished.is_set():
        if sent_count == len(call.events):
            call.has_new_events.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await call.has_new_events.wait()
        events = call.events[sent_count : sent_count + MAX_EVENTS_PER_WRITE]
        sent_count += len(events)
        async with _limit_write_time(request):
            await response.write("".join(map(_format_event, events)).encode() or b":\n\n")
        await asyncio.sleep(0)
    async with _limit_write_time(request):
        await response.write_eof()
    return response


def _format_event(event: Event) -> str:
    data = {"type": event.type, "id": event.id, "index": event.index, "sample": event.sample}
    data = {name: value for name, value in data.items() if value is not None}
    data["last"] = event.last
    payload = getattr(event, event.type)
    data[event.type] = event.result.to_dict() if event.result else to_plain_data(payload)
    return f"event: {event.type}\ndata: {_encode_json(data)}\n\n"


async def _send_json(request: web.BaseRequest, value: Any) -> web.StreamResponse:
    """Writes before the handler returns, so that the call is kept if the connection breaks."""
    response = make_json_response(value)
    async with _limit_write_time(request):
        await response.prepare(request)
        await response.write_eof()
    return response


@contextlib.asynccontextmanager
async def _limit_write_time(request: web.BaseRequest) -> AsyncIterator[None]:
    """Disconnects a caller that stops reading, which would otherwise hold its reservation."""
    try:
        async with asyncio.timeout(TRANSFER_TIMEOUT_SECONDS):
            yield
    except TimeoutError:
        if request.transport:
            request.transport.abort()
        raise ConnectionResetError("the caller stopped reading") from None
