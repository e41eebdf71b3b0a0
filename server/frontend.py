"""A frontend process: its servers, the broker and the store, started and drained together."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc
import structlog
import zmq.asyncio
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from rubricd.errors import StartupError
from rubricd.protos import api_pb2 as api
from rubricd.protos import api_pb2_grpc
from rubricd.rubrics import limits, validation
from rubricd.rubrics.errors import StatusError
from rubricd.runtime import process, sockets
from rubricd.runtime.settings import FrontendSettings
from rubricd.server import security
from rubricd.server.admission import MAX_CALL_COUNT, AdmissionController
from rubricd.server.handler import Handler
from rubricd.server.reward_log import open_reward_log
from rubricd.server.rpc import auth
from rubricd.server.rpc.admission import AdmissionInterceptor
from rubricd.server.rpc.service import Service
from rubricd.server.rubric_resolver import RubricResolver
from rubricd.server.scheduler.broker import Broker
from rubricd.server.store.async_store import AsyncStore
from rubricd.server.store.sql_store import SqlStore

log = structlog.get_logger()

SERVICE_FULL_NAME = api.DESCRIPTOR.services_by_name["Rubricd"].full_name
# The limit for all methods together. It leaves capacity for streams and health checks.
MAX_CONCURRENT_RPCS = 2 * MAX_CALL_COUNT
MAX_PENDING_RPCS = 8 * MAX_CALL_COUNT

# Rejects new requests, and returns once the open ones are answered.
type DrainFunction = Callable[[], Awaitable[None]]

_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),  # otherwise a second server could bind the same port
    # Detect dead connections, but tolerate a trainer that is suspended for up to 60 s.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # gRPC core queues the calls that Python has not accepted yet. By default it cancels them at
    # random once 1,000 are queued, and after 30 s, so a burst would never reach admission control.
    ("grpc.server.max_pending_requests", MAX_PENDING_RPCS),
    ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_RPCS),
    ("grpc.server_max_unrequested_time_in_server", 300),
]


def check_frontend_settings(settings: FrontendSettings) -> None:
    """Raises `StartupError` if `settings` are invalid or inconsistent."""
    security.check_security_settings(settings)
    sockets.check_queue_settings(settings)
    try:
        validation.check_namespace(settings.namespace)
    except StatusError as error:
        raise StartupError(f"--{error}") from None


def run_frontend(
    settings: FrontendSettings, on_heartbeat: process.HeartbeatCallback | None = None
) -> None:
    """Serves until SIGTERM, then drains the in-flight requests. Raises `StartupError`."""

    async def main(draining: asyncio.Event) -> None:
        async with contextlib.AsyncExitStack() as stack:
            reward_log = stack.enter_context(open_reward_log(settings))
            store = AsyncStore(SqlStore(settings.store), settings.retry_seconds)
            stack.callback(store.close)
            context = stack.enter_context(zmq.asyncio.Context())
            if settings.queue_peer_key:
                authenticator = sockets.CurveKeyAuthenticator(context, settings.queue_peer_key)
                authenticator.start()
                stack.callback(authenticator.stop)
            broker = Broker(stack.enter_context(sockets.open_router(context, settings)), settings)
            resolver = RubricResolver(store, broker, settings.namespace)
            background_loops = (
                broker.receive_messages(),
                broker.run_timer(),
                store.run_batches(),
                resolver.run_claim_renewal(),
            )
            await stack.enter_async_context(process.run_in_background(*background_loops))
            handler = Handler(broker, resolver, reward_log)
            admission = AdmissionController(settings.queue_mib)
            service = Service(handler, broker, store, settings)
            servers = [_serve_grpc(service, admission, settings)]
            if settings.http_listen:
                from rubricd.server.http.service import HttpService  # aiohttp is slow to import

                http_service = HttpService(handler, admission, settings)
                servers.insert(0, http_service.serve_requests(settings.http_listen))
            drain_functions = [await stack.enter_async_context(server) for server in servers]
            await _wait_and_drain(drain_functions, settings, draining, on_heartbeat)

    check_frontend_settings(settings)
    process.run_process(main, settings)


async def _wait_and_drain(
    drain_functions: list[DrainFunction],
    settings: FrontendSettings,
    draining: asyncio.Event,
    on_heartbeat: process.HeartbeatCallback | None,
) -> None:
    async with (
        process.serve_probes(settings.metrics_listen, ready=lambda: not draining.is_set()),
        process.run_in_background(process.send_heartbeats(on_heartbeat)),
    ):
        await draining.wait()
        log.info("draining")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(settings.drain_seconds):
                await asyncio.gather(*(drain() for drain in drain_functions))


@contextlib.asynccontextmanager
async def _serve_grpc(
    service: Service, admission: AdmissionController, settings: FrontendSettings
) -> AsyncIterator[DrainFunction]:
    interceptors: list[grpc.aio.ServerInterceptor] = [AdmissionInterceptor(admission)]
    if settings.token:
        interceptors.insert(0, auth.TokenInterceptor(settings.token))
    server = grpc.aio.server(
        options=_SERVER_OPTIONS,
        interceptors=interceptors,
        maximum_concurrent_rpcs=MAX_CONCURRENT_RPCS,
    )
    health_servicer = health.aio.HealthServicer()
    await health_servicer.set(SERVICE_FULL_NAME, health_pb2.HealthCheckResponse.SERVING)
    api_pb2_grpc.add_RubricdServicer_to_server(service, server)  # type: ignore[no-untyped-call]
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    service_names = [SERVICE_FULL_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(service_names, server)

    async def drain() -> None:
        await health_servicer.enter_graceful_shutdown()
        # gRPC's grace period lets streams keep sending requests, so `Service` drains them.
        await service.drain()

    port = auth.bind_port(server, settings)
    await server.start()
    try:
        log.info("listening", address=settings.listen, port=port)
        yield drain
        await server.stop(grace=2)
    finally:
        await server.stop(grace=None)
