"""The state of one call: its in-flight requests, flow-control cost and unsent events."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import AsyncIterator, Hashable
from typing import Any

from rubricd.protos import api_pb2 as api
from rubricd.rubrics import limits
from rubricd.rubrics.errors import InvalidError
from rubricd.server.handler import Handler, refuse

HEARTBEAT_SECONDS = 2.0
# Well under the 4 MiB that gRPC clients accept by default.
EVENT_BATCH_BYTES = 1 << 20


class RequestStream:
    def __init__(self, handler: Handler, caller: Hashable, max_cost: int) -> None:
        """Input pauses while in-flight requests cost over `max_cost`, more than any window."""
        self._handler = handler
        self._caller = caller
        self._max_cost = max_cost
        self._in_flight: dict[str, tuple[limits.Request, asyncio.Task[None]]] = {}
        # Events are stored serialized to save memory. A request's cost follows its last event and
        # is released when dequeued, so a slow reader's backlog counts against its own window.
        self._outbox: deque[bytes | int] = deque()
        self._total_cost = 0
        # A caller may send one request that exceeds the window, and must be able to cancel it.
        self._max_request_cost = 0
        self._is_input_open = True
        self._is_output_open = True
        self._output_ready = asyncio.Event()
        self._cost_released = asyncio.Event()

    @property
    def is_idle(self) -> bool:
        return not self._in_flight and not self._outbox

    @property
    def is_finished(self) -> bool:
        return self.is_idle and not self._is_input_open

    async def read_requests(self, messages: AsyncIterator[api.Requests]) -> None:
        try:
            async for message in messages:
                requests: list[limits.Request] = [*message.score, *message.rubric]
                for request in requests:
                    # Copied, because a submessage would retain its entire parent message.
                    self._accept_request(type(request).FromString(request.SerializeToString()))
                for request_id in message.cancel:
                    if request_id in self._in_flight:
                        self._in_flight[request_id][1].cancel()
                while self._total_cost > self._max_cost + self._max_request_cost:
                    self._cost_released.clear()
                    await self._cost_released.wait()
        finally:
            self.close_input()

    def start_request(self, request: limits.Request) -> None:
        emit = functools.partial(self._emit_event, request.id)
        task = asyncio.create_task(self._handler.answer(request, self._caller, emit))
        cost = limits.estimate_request_cost(request)
        task.add_done_callback(functools.partial(self._finish_request, request.id, cost))
        self._in_flight[request.id] = request, task
        self._total_cost += cost
        self._max_request_cost = max(self._max_request_cost, cost)

    def close_input(self) -> None:
        self._is_input_open = False
        self.wake_writer()

    def wake_writer(self) -> None:
        self._output_ready.set()

    async def collect_events(self) -> api.Events:
        """Returns the unsent events, or an empty message after HEARTBEAT_SECONDS without any."""
        if not self._outbox:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._output_ready.wait()
        self._output_ready.clear()
        data = bytearray()
        while self._outbox and len(data) < EVENT_BATCH_BYTES:
            entry = self._outbox.popleft()
            if isinstance(entry, int):
                self._total_cost -= entry
                self._cost_released.set()
            else:
                data += entry
        return api.Events.FromString(bytes(data))  # concatenated messages parse as one

    def close_output(self, grace_seconds: float) -> None:
        """Discards all further events. Requests run for `grace_seconds` more, for a resend."""
        self._is_output_open = False
        self._outbox.clear()
        if self._in_flight:
            asyncio.get_running_loop().call_later(grace_seconds, self._cancel_requests)

    def _cancel_requests(self) -> None:
        for _, task in self._in_flight.values():
            task.cancel()

    def _accept_request(self, request: limits.Request) -> None:
        existing_request, task = self._in_flight.get(request.id, (None, None))
        if task and (task.done() or task.cancelling()):
            existing_request = None
        if request.id and existing_request is None:
            self.start_request(request)
        elif (
            existing_request != request
        ):  # an identical request is a resend, answered by the original
            problem = "is missing"
            if request.id:
                request_id = request.id[: limits.MAX_ID_LENGTH]
                problem = f"{request_id!r} is already used by an in-flight request"
            refuse(
                request,
                InvalidError("id", problem),
                functools.partial(self._emit_event, request.id),
            )
            self._total_cost += limits.REQUEST_OVERHEAD
            self._outbox.append(limits.REQUEST_OVERHEAD)

    def _emit_event(self, request_id: str, **event: Any) -> None:
        if self._is_output_open:
            events = api.Events()
            events.events.add(id=request_id, **event)
            self._outbox.append(events.SerializeToString())
            self._output_ready.set()

    def _finish_request(self, request_id: str, cost: int, task: asyncio.Task[None]) -> None:
        if request_id in self._in_flight and self._in_flight[request_id][1] is task:
            del self._in_flight[request_id]
        if self._is_output_open:
            self._outbox.append(cost)
            self._output_ready.set()
