"""The queue's ZeroMQ sockets: a ROUTER in each frontend, and a DEALER to it in each worker."""

import asyncio
import re
from collections.abc import AsyncIterator

import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator
from zmq.utils import z85

from rubricd.errors import StartupError
from rubricd.protos.loopback import is_private
from rubricd.runtime.settings import ProcessSettings

HEARTBEAT_SECONDS = 1.0

Socket = zmq.asyncio.Socket

_ENDPOINT = re.compile(r"ipc://.+|tcp://[^/\s]+:\d{1,5}")


def check_queue_settings(settings: ProcessSettings) -> None:
    """Refuse an endpoint that others could reach and that no keys protect."""
    keys = {"secret": settings.queue_secret_key, "peer": settings.queue_peer_key}
    for name, key in keys.items():
        if any(keys.values()) and (
            len(key or "") != 40 or set(key or "") - set(z85.Z85CHARS.decode())
        ):
            raise StartupError(
                f"--queue-{name}-key must be a 40-character CURVE key. "
                "`rubricd credentials DIR` makes them."
            )
    for endpoint in settings.queue:
        if not _ENDPOINT.fullmatch(endpoint):
            raise StartupError(f"--queue must be tcp://HOST:PORT or ipc://PATH, not {endpoint}")
        if not is_private(endpoint) and not settings.queue_secret_key:
            raise StartupError(
                f"--queue {endpoint} is not on loopback, so it needs --queue-secret-key and "
                "--queue-peer-key. `rubricd credentials DIR` makes them."
            )


def open_router(context: zmq.asyncio.Context, settings: ProcessSettings) -> Socket:
    socket = _create_socket(context, zmq.ROUTER)
    socket.router_mandatory = True  # sending to a worker that is gone raises, and is not dropped
    # Options apply to later binds, so bind ipc endpoints, which file permissions protect, first.
    for endpoint in sorted(settings.queue):
        if endpoint.startswith("tcp") and settings.queue_secret_key:
            socket.curve_secretkey = settings.queue_secret_key.encode()
            socket.curve_server = True
        socket.ipv6 = "[" in endpoint
        try:
            socket.bind(endpoint.replace("//localhost:", "//127.0.0.1:"))
        except zmq.ZMQError as error:
            socket.close()
            raise StartupError(f"cannot listen on --queue {endpoint}: {error}") from error
    return socket


class CurveKeyAuthenticator(AsyncioAuthenticator):
    """Accepts only the workers' key. CURVE alone encrypts, but accepts any key."""

    def __init__(self, context: zmq.asyncio.Context, public_key: str) -> None:
        super().__init__(context)
        self._public_key = public_key.encode()
        self.configure_curve_callback(credentials_provider=self)

    def callback(self, domain: str, key: bytes) -> bool:
        return key == self._public_key


def open_dealer(context: zmq.asyncio.Context, endpoint: str, settings: ProcessSettings) -> Socket:
    socket = _create_socket(context, zmq.DEALER)
    socket.immediate = True  # queue no messages for a disconnected frontend
    socket.ipv6 = "[" in endpoint
    if endpoint.startswith("tcp") and settings.queue_secret_key and settings.queue_peer_key:
        socket.curve_secretkey = settings.queue_secret_key.encode()
        socket.curve_publickey = zmq.curve_public(settings.queue_secret_key.encode())
        socket.curve_serverkey = settings.queue_peer_key.encode()
    socket.connect(endpoint)
    return socket


def send_frames(socket: Socket, *frames: bytes) -> bool:
    """Send without waiting. False means that the peer is not connected."""
    try:
        sent = socket.send_multipart(frames, zmq.DONTWAIT)
        asyncio.ensure_future(sent).result()  # it is already done
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
            raise
        return False
    return True


async def receive_frames(socket: Socket) -> AsyncIterator[list[bytes]]:
    while True:
        yield await socket.recv_multipart()
        await asyncio.sleep(0)  # receiving never yields to other tasks while messages wait


def _create_socket(context: zmq.asyncio.Context, socket_type: int) -> Socket:
    socket = context.socket(socket_type)
    socket.linger = 0
    socket.hwm = 0  # slots bound what is in flight, and ZeroMQ's own bound would drop messages
    return socket
