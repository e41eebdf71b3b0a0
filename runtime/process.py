"""The lifecycle of a frontend or worker: start-up, signals, and the probe and metrics port."""

import asyncio
import contextlib
import gc
import resource
import signal
import ssl
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import TYPE_CHECKING, Any

from rubricd.errors import StartupError
from rubricd.runtime import logs
from rubricd.runtime.settings import ProcessSettings

if TYPE_CHECKING:
    from aiohttp import web

MainFunction = Callable[[asyncio.Event], Coroutine[Any, Any, None]]
# Tells the supervisor that this process is ready, and then that its event loop is responsive.
HeartbeatCallback = Callable[[], None]


def run_process(main: MainFunction, settings: ProcessSettings) -> None:
    """Run `main(draining)`. SIGTERM sets the event, and Ctrl-C cancels `main`."""

    async def run_with_signal_handler() -> None:
        draining = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, draining.set)
        await main(draining)

    logs.configure_logging(settings.log_level)
    # Every call in flight holds a descriptor, and the usual soft limit is 1,024.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # Thousands of jobs live for seconds each, and the default thresholds would rescan them all.
    gc.freeze()
    gc.set_threshold(20_000, 10, 10)
    asyncio.run(run_with_signal_handler())


async def send_heartbeats(send_heartbeat: HeartbeatCallback | None) -> None:
    while send_heartbeat:
        send_heartbeat()
        await asyncio.sleep(1)


@contextlib.asynccontextmanager
async def run_in_background(*coroutines: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run `coroutines` until the block ends. If one of them raises, so does the block."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
            yield
            for task in tasks:
                task.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


@contextlib.asynccontextmanager
async def serve_probes(listen: str | None, ready: Callable[[], bool]) -> AsyncIterator[None]:
    """Serve /healthz, /readyz and /metrics on the event loop, so that a blocked loop fails them."""
    if not listen:
        yield
        return
    import prometheus_client
    from aiohttp import web  # slow to import, and unused unless a port is set

    async def handle_request(request: web.Request) -> web.Response:
        if request.path == "/metrics":
            content_type = {"Content-Type": prometheus_client.CONTENT_TYPE_LATEST}
            return web.Response(body=prometheus_client.generate_latest(), headers=content_type)
        return web.Response(status=200 if request.path == "/healthz" or ready() else 503)

    app = web.Application()
    app.add_routes(web.get(path, handle_request) for path in ("/healthz", "/readyz", "/metrics"))
    async with serve_http(web.AppRunner(app, access_log=None), "--metrics-listen", listen):
        yield


@contextlib.asynccontextmanager
async def serve_http(
    runner: web.BaseRunner,
    flag: str,
    address: str,
    *,
    tls_context: ssl.SSLContext | None = None,
    backlog: int = 128,
) -> AsyncIterator[int]:
    """Serves `runner` on `address`, the value of `flag`, and yields the port number."""
    from aiohttp import web

    await runner.setup()
    try:
        host, _, port = address.rpartition(":")
        try:
            await web.TCPSite(
                runner,
                host.strip("[]") or None,
                int(port),
                ssl_context=tls_context,
                backlog=backlog,
            ).start()
        except (OSError, ValueError, OverflowError) as error:
            raise StartupError(f"cannot listen on {flag} {address}: {error}") from error
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
