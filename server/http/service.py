"""The routes of the HTTP API. `openapi.py` specifies them."""

import asyncio
import contextlib
import hashlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Any

import cachetools
import structlog
from aiohttp import hdrs, web

from rubricd.rubrics.errors import STOPPING, InvalidError, StatusError
from rubricd.rubrics.judge_pin import JudgePin
from rubricd.rubrics.requests import RequestOptions
from rubricd.runtime import process
from rubricd.runtime.settings import FrontendSettings
from rubricd.server.admission import MAX_CALL_COUNT, AdmissionController, AdmissionError
from rubricd.server.handler import Handler
from rubricd.server.http import replies
from rubricd.server.http.access import check_access, create_tls_context
from rubricd.server.http.body import parse_record, read_body
from rubricd.server.http.calls import DetachedCalls, ScoreCall, count_responses
from rubricd.server.http.errors import RETRY_HEADERS, HttpError
from rubricd.server.http.openapi import build_openapi_document
from rubricd.server.http.options import parse_options
from rubricd.server.outcome_cache import RESEND_SECONDS

log = structlog.get_logger()

# slime's retry follows a backoff of up to 31 s, and up to 120 s in its connection pool's queue.
REWARD_RETRY_SECONDS = 160.0
MAX_PINNED_RUNS = 1024
MAX_INLINE_PARSE_BYTES = 128 << 10

type SendReply = Callable[[web.BaseRequest, ScoreCall], Awaitable[web.StreamResponse]]


class HttpService:
    def __init__(
        self, handler: Handler, admission: AdmissionController, settings: FrontendSettings
    ) -> None:
        self._handler = handler
        self._admission = admission
        # Bodies in transit have their own budget, so a detached call cannot block its own retry.
        self._uploads = AdmissionController(settings.queue_mib)
        self._settings = settings
        self._parser_thread = ThreadPoolExecutor(1, "http-parser")
        self._detached_calls = DetachedCalls()
        self._judge_pins: MutableMapping[int, JudgePin] = cachetools.LRUCache(MAX_PINNED_RUNS)
        self._open_request_count = 0
        self._is_draining = False
        self._routes = {
            "/v1/score": (hdrs.METH_POST, self._handle_score),
            "/v1/reward": (hdrs.METH_POST, self._handle_reward),
            "/openapi.json": (hdrs.METH_GET, self._handle_openapi),
        }

    @contextlib.asynccontextmanager
    async def serve_requests(self, address: str) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Listens until the block ends, and yields `drain`. Raises `StartupError`."""
        # aiohttp logs the bytes of a malformed request, which can hold a prompt or the token.
        disabled_logger = logging.Logger("rubricd.http", logging.CRITICAL)
        server = web.Server(
            self._handle_request,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=disabled_logger,
        )
        async with process.serve_http(
            web.ServerRunner(server, shutdown_timeout=1),
            "--http-listen",
            address,
            tls_context=create_tls_context(self._settings),
            backlog=MAX_CALL_COUNT,
        ) as port:
            log.info("listening for HTTP", address=address, port=port)
            yield self.drain

    async def drain(self) -> None:
        """Rejects new requests, and returns once every open one is answered."""
        self._is_draining = True
        while self._open_request_count:
            await asyncio.sleep(0.05)

    async def _handle_request(self, request: web.BaseRequest) -> web.StreamResponse:
        self._open_request_count += 1
        try:
            return await self._route_request(request)
        except ConnectionError:
            raise
        except Exception as error:
            response = replies.make_error_response(_convert_error(error))
            if self._is_draining or not request.content.is_eof():
                response.force_close()
            return response
        finally:
            self._open_request_count -= 1

    async def _route_request(self, request: web.BaseRequest) -> web.StreamResponse:
        check_access(request, self._settings.token)
        if request.path not in self._routes:
            routes = ", ".join(f"{method} {path}" for path, (method, _) in self._routes.items())
            raise HttpError(HTTPStatus.NOT_FOUND, "not_found", f"the routes are {routes}")
        method, handle_route = self._routes[request.path]
        if request.method != method:
            status, message = HTTPStatus.METHOD_NOT_ALLOWED, f"{request.path} takes only {method}"
            raise HttpError(status, "bad_method", message, headers={"Allow": method})
        if self._is_draining:
            status = HTTPStatus.SERVICE_UNAVAILABLE
            raise HttpError(status, "draining", STOPPING, headers=RETRY_HEADERS)
        return await handle_route(request)

    async def _handle_openapi(self, request: web.BaseRequest) -> web.StreamResponse:
        return replies.make_json_response(build_openapi_document())

    async def _handle_score(self, request: web.BaseRequest) -> web.StreamResponse:
        is_stream = replies.EVENT_STREAM_TYPE in request.headers.get(hdrs.ACCEPT, "").lower()
        send_reply = replies.send_events if is_stream else replies.send_results
        return await self._run_call(request, send_reply, RESEND_SECONDS)

    async def _handle_reward(self, request: web.BaseRequest) -> web.StreamResponse:
        return await self._run_call(request, replies.send_reward, REWARD_RETRY_SECONDS)

    async def _run_call(
        self, request: web.BaseRequest, send_reply: SendReply, grace_seconds: float
    ) -> web.StreamResponse:
        """If the connection drops, the call continues for `grace_seconds`, for a retry."""
        async with read_body(request, self._uploads) as body:
            key = send_reply, request.query_string, hashlib.sha256(body).digest()
            call = self._detached_calls.pop_call(key)
            call = call or await self._start_call(request, body, send_reply)
        del body  # the call's cost covers only one copy of the text
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(call.close)
            try:
                return await send_reply(request, call)
            except asyncio.CancelledError, ConnectionError:
                cleanup.pop_all()
                self._detached_calls.add_call(key, call, grace_seconds)
                raise

    async def _start_call(
        self, request: web.BaseRequest, body: bytes, send_reply: SendReply
    ) -> ScoreCall:
        record = await self._run_parser(len(body), parse_record, body)
        options = parse_options(record, request.query.items())
        options["results_only"] = send_reply is not replies.send_events
        if send_reply is replies.send_reward:
            if (response_count := await self._run_parser(len(body), count_responses, record)) > 1:
                problem = f"must number 1 for a reward, not {response_count}; use /v1/score"
                raise InvalidError("responses", problem)
            options["judge_pin"] = self._get_judge_pin(options)
        call = await self._run_parser(len(body), ScoreCall, record, RequestOptions(**options))
        # HTTP/1.1 needs a connection per request, so the scheduler's fair share is per address.
        call.start(("http", request.remote), self._handler, self._admission)
        return call

    async def _run_parser[T, *Ts](self, body_size: int, parse: Callable[[*Ts], T], *args: *Ts) -> T:
        """A large record can take seconds to parse, which would stall every other caller."""
        if body_size <= MAX_INLINE_PARSE_BYTES:
            return parse(*args)
        return await asyncio.get_running_loop().run_in_executor(self._parser_thread, parse, *args)

    def _get_judge_pin(self, options: dict[str, Any]) -> JudgePin:
        """A bare reward does not name its judge, so the frontend holds a `run` to its first."""
        if not options.get("run"):
            return JudgePin()
        return self._judge_pins.setdefault(hash((options["run"], options.get("judge"))), JudgePin())


def _convert_error(error: Exception) -> HttpError:
    match error:
        case HttpError():
            return error
        case AdmissionError():
            status = HTTPStatus.TOO_MANY_REQUESTS
            return HttpError(status, "overloaded", str(error), headers=RETRY_HEADERS)
        case StatusError(error=cause):
            return HttpError(HTTPStatus.BAD_REQUEST, cause.code, cause.message, field=cause.field)
    log.exception("HTTP request crashed")
    message = f"the frontend raised {type(error).__name__}"
    return HttpError(HTTPStatus.INTERNAL_SERVER_ERROR, "internal", message)
