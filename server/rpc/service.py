"""The gRPC methods of `rubricd.v1.Rubricd`."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Iterator
from importlib import metadata
from typing import Any

import grpc

from rubricd.protos import api_pb2 as api
from rubricd.rubrics import limits, validation
from rubricd.rubrics.errors import STOPPING, InvalidError, StatusError
from rubricd.runtime.settings import FrontendSettings
from rubricd.server.handler import Handler
from rubricd.server.outcome_cache import RESEND_SECONDS
from rubricd.server.rpc.stream import RequestStream
from rubricd.server.scheduler.broker import Broker
from rubricd.server.store.async_store import AsyncStore
from rubricd.server.store.rubric_import import import_rubrics
from rubricd.server.store.sql_store import compute_prompt_key

LIST_PAGE_SIZE = 200

Context = grpc.aio.ServicerContext[Any, Any]


class Service:
    def __init__(
        self, handler: Handler, broker: Broker, store: AsyncStore, settings: FrontendSettings
    ) -> None:
        self._handler = handler
        self._broker = broker
        self._store = store
        self._settings = settings
        self._queue_bytes = settings.queue_mib * limits.MIB
        self._open_streams: set[RequestStream] = set()
        self._score_stream_count = 0
        self._is_draining = False

    async def drain(self) -> None:
        """Rejects new calls, and returns once every in-flight request is answered."""
        self._is_draining = True
        for stream in self._open_streams:
            stream.wake_writer()
        while not all(stream.is_idle for stream in self._open_streams):
            await asyncio.sleep(0.05)
        for stream in self._open_streams:
            stream.close_input()

    async def ScoreStream(self, messages: AsyncIterator[api.Requests], context: Context) -> None:
        await self._abort_if_draining(context)
        with self._open_stream(caller=object(), grace_seconds=RESEND_SECONDS) as stream:
            reader = asyncio.create_task(stream.read_requests(messages))
            self._score_stream_count += 1
            try:
                stream.wake_writer()
                while not stream.is_finished:
                    events = await stream.collect_events()
                    events.window = self._queue_bytes // max(self._score_stream_count, 2)
                    events.draining = self._is_draining
                    await context.write(events)
                if reader.done() and reader.exception():
                    await context.abort(
                        grpc.StatusCode.INVALID_ARGUMENT, "cannot deserialize Requests message"
                    )
            finally:
                self._score_stream_count -= 1
                reader.cancel()

    async def Score(self, request: api.ScoreRequest, context: Context) -> None:
        async with contextlib.aclosing(self._iterate_events(request, context)) as events:
            async for event in events:
                await context.write(event)

    async def GetRubric(self, request: api.RubricRequest, context: Context) -> api.RubricReply:
        [event] = [event async for event in self._iterate_events(request, context)]
        return event.rubric

    async def ListRubrics(self, request: api.ListRubricsRequest, context: Context) -> None:
        async with _abort_on_status_error(context):
            namespace, after_key = self._resolve_namespace(request.namespace), ""
            while page := await self._store.call_with_retry(
                self._store.store.list_rubrics,
                namespace,
                after_key,
                LIST_PAGE_SIZE,
                request.rubric_key,
            ):
                for _, stored in page:
                    await context.write(stored)
                after_key = page[-1][0]

    async def ImportRubrics(
        self, request: api.ImportRubricsRequest, context: Context
    ) -> api.ImportRubricsReply:
        async with _abort_on_status_error(context):
            namespace = self._resolve_namespace(request.namespace)
            return await import_rubrics(self._store, namespace, request)

    async def DeleteRubrics(
        self, request: api.DeleteRubricsRequest, context: Context
    ) -> api.DeleteRubricsReply:
        async with _abort_on_status_error(context):
            namespace = self._resolve_namespace(request.namespace)
            if request.all and (request.prompt or request.messages):
                raise InvalidError("all", "and a prompt are both set; set only one")
            if request.all and not request.namespace:
                raise InvalidError(
                    "namespace", "is missing; name it, even if it is the default one"
                )
            key = (
                None
                if request.all
                else compute_prompt_key(namespace, validation.get_prompt_messages(request))
            )
            deleted = await self._store.call_with_retry(
                self._store.store.delete_rubrics, namespace, key
            )
        return api.DeleteRubricsReply(deleted=deleted)

    async def Info(self, request: api.InfoRequest, context: Context) -> api.InfoReply:
        dispatcher = self._broker.dispatcher
        worker_registry = dispatcher.worker_registry
        reply = api.InfoReply(
            version=metadata.version("rubricd"),
            namespace=self._settings.namespace,
            workers=len(worker_registry.workers),
            queued=len(dispatcher.jobs) - len(dispatcher.running),
            running=len(dispatcher.running),
            limits=api.Limits(
                message_bytes=limits.MAX_MESSAGE_BYTES,
                prompt_bytes=limits.MAX_PROMPT_BYTES,
                response_bytes=limits.MAX_RESPONSE_BYTES,
                rubric_bytes=limits.MAX_RUBRIC_BYTES,
                rubric_items=limits.MAX_RUBRIC_ITEMS,
                responses=limits.MAX_RESPONSES,
                samples=limits.MAX_SAMPLES,
                job_seconds=self._settings.job_timeout,
            ),
        )
        reply.backends.extend(worker_registry.describe_backends())
        return reply

    async def _iterate_events(
        self, request: limits.Request, context: Context
    ) -> AsyncGenerator[api.Event, Any]:
        """Yields the events of a single-request call. Calls from one peer share a queue key."""
        await self._abort_if_draining(context)
        with self._open_stream(caller=context.peer(), grace_seconds=0) as stream:
            stream.start_request(request)
            stream.close_input()
            while not stream.is_finished:
                for event in (await stream.collect_events()).events:
                    yield event

    @contextlib.contextmanager
    def _open_stream(self, caller: Hashable, grace_seconds: float) -> Iterator[RequestStream]:
        stream = RequestStream(self._handler, caller, max_cost=self._queue_bytes * 3 // 4)
        self._open_streams.add(stream)
        try:
            yield stream
        finally:
            self._open_streams.remove(stream)
            stream.close_output(grace_seconds)

    async def _abort_if_draining(self, context: Context) -> None:
        if self._is_draining:
            await context.abort(grpc.StatusCode.UNAVAILABLE, STOPPING)

    def _resolve_namespace(self, namespace: str) -> str:
        validation.check_namespace(namespace)
        return namespace or self._settings.namespace


@contextlib.asynccontextmanager
async def _abort_on_status_error(context: Context) -> AsyncIterator[None]:
    """Converts `StatusError` to a gRPC status, for methods whose reply has no status field."""
    try:
        yield
    except StatusError as error:
        is_outage = error.status == api.STATUS_UNAVAILABLE
        code = grpc.StatusCode.UNAVAILABLE if is_outage else grpc.StatusCode.INVALID_ARGUMENT
        await context.abort(code, str(error))
