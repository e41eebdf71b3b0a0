"""`RubricResolver` in a frontend that has no worker."""

import asyncio
import weakref

import zmq.asyncio

from rubricd.protos import api_pb2 as api
from rubricd.rubrics.errors import StatusError
from rubricd.runtime import process, sockets
from rubricd.runtime.settings import FrontendSettings
from rubricd.server.rubric_resolver import RubricResolver
from rubricd.server.scheduler.broker import Broker
from rubricd.server.scheduler.jobs import QueueKey
from rubricd.server.store.async_store import AsyncStore
from rubricd.server.store.sql_store import SqlStore


class Request:
    messages = (api.Message(role="user", content="p"),)


def test_a_failed_generation_frees_its_request_without_the_cycle_collector(tmp_path, no_collector):
    settings, error_codes = FrontendSettings(retry_seconds=0), []

    async def resolve_rubric(resolver, request):
        try:
            await resolver.resolve_rubric("", request.messages, "id", QueueKey("caller"))
        except StatusError as failure:
            error_codes.append(failure.error.code)

    async def main():
        with zmq.asyncio.Context() as context, sockets.open_router(context, settings) as router:
            broker = Broker(router, settings)
            broker.first_worker_connected.set()
            store = AsyncStore(SqlStore(f"sqlite:///{tmp_path}/rubrics.db"), 30)
            async with process.run_in_background(broker.run_timer(), store.run_batches()):
                request = Request()
                await resolve_rubric(RubricResolver(store, broker, "default"), request)
        return weakref.ref(request)

    request = asyncio.run(main())
    assert error_codes == ["no_worker"]
    assert request() is None
