"""One scoring stream to one frontend, and its in-flight requests."""

import queue
import threading
import time
from collections.abc import Callable

import grpc

from rubricd.client.transport.channel import Target, create_stub
from rubricd.protos import api_pb2 as api
from rubricd.rubrics import limits
from rubricd.rubrics.requests import RequestChunk

MAX_BATCH_BYTES = limits.MIB


class ScoreStream:
    def __init__(
        self,
        target: Target,
        address: str,
        on_events: Callable[["ScoreStream", api.Events], None],
        on_end: Callable[["ScoreStream", grpc.RpcError | None], None],
    ) -> None:
        """Both callbacks are called on the stream's reader thread."""
        self.address = address
        self.chunks: dict[str, RequestChunk] = {}
        self.cost = 0
        self.background_cost = 0
        # The flow-control window. Zero until the frontend's first message.
        self.window = 0
        self.last_message_at = time.monotonic()
        self._batch = api.Requests()
        self._batch_cost = 0
        self._send_queue: queue.SimpleQueue[api.Requests | None] = queue.SimpleQueue()
        self._channel = target.open_channel(address)
        self._call = create_stub(self._channel).ScoreStream(
            iter(self._send_queue.get, None), metadata=target.metadata
        )
        self._reader_thread = threading.Thread(
            target=self._read_events, args=(on_events, on_end), name="rubricd-stream", daemon=True
        )
        self._reader_thread.start()

    def has_capacity(self, chunk: RequestChunk) -> bool:
        # If only background requests are in flight, a request of any cost may be sent.
        return self.cost + chunk.cost <= self.window or self.cost == self.background_cost

    def send(self, chunk: RequestChunk) -> None:
        if self._batch_cost + chunk.cost > MAX_BATCH_BYTES:
            self.flush()
        request = chunk.build_request()
        if isinstance(request, api.ScoreRequest):
            self._batch.score.append(request)
        else:
            self._batch.rubric.append(request)
        self._batch_cost += chunk.cost
        self.chunks[chunk.id] = chunk
        self._add_cost(chunk, chunk.cost)

    def remove(self, chunk: RequestChunk) -> None:
        del self.chunks[chunk.id]
        self._add_cost(chunk, -chunk.cost)

    def cancel(self, chunk: RequestChunk) -> None:
        self.remove(chunk)
        self._batch.cancel.append(chunk.id)

    def flush(self) -> None:
        if self._batch_cost or self._batch.cancel:
            self._send_queue.put(self._batch)
            self._batch, self._batch_cost = api.Requests(), 0

    def close_send(self, timeout: float = 0) -> None:
        """Half-close the stream. The frontend ends it after the last in-flight request."""
        self.flush()
        self._send_queue.put(None)
        self._reader_thread.join(timeout)

    def abort(self) -> None:
        self._send_queue.put(None)
        self._call.cancel()

    def _add_cost(self, chunk: RequestChunk, cost: int) -> None:
        self.cost += cost
        if chunk.record.options.background:
            self.background_cost += cost

    def _read_events(
        self,
        on_events: Callable[["ScoreStream", api.Events], None],
        on_end: Callable[["ScoreStream", grpc.RpcError | None], None],
    ) -> None:
        error = None
        try:
            for events in self._call:
                self.last_message_at = time.monotonic()
                on_events(self, events)
        except grpc.RpcError as caught:
            error = caught
        finally:
            self._send_queue.put(None)
            self._channel.close()
            on_end(self, error)
