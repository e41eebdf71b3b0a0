"""The `openai` client for one replica. Callers use it with bytes, which costs the least CPU."""

import socket
import sys
from urllib.parse import urlsplit

import aiohttp
import httpx2
import openai

CONNECT_TIMEOUT = 30
# Idle connections must close before vLLM's do, at 5 s.
IDLE_TIMEOUT = 3


class _KeepaliveTransport(httpx2.AsyncBaseTransport):
    """A call is silent for minutes, so only TCP keepalive shows that its host is gone.

    `DefaultAioHttpClient`'s own transport ignores socket options.
    """

    _session: aiohttp.ClientSession | None = None

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=IDLE_TIMEOUT, socket_factory=_open_keepalive_socket
            ),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        )
        try:
            async with self._session.request(
                request.method,
                str(request.url),
                headers=request.headers.multi_items(),
                data=await request.aread() or None,
                allow_redirects=False,
            ) as reply:
                content = await reply.read()
        except aiohttp.ClientError as error:
            raise httpx2.NetworkError(str(error), request=request) from error
        return httpx2.Response(reply.status, headers=reply.raw_headers, content=content)

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()


def _open_keepalive_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if sys.platform == "linux":  # the default is to wait for two hours first
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
            connection.setsockopt(socket.IPPROTO_TCP, option, 5)
    return connection


class _Client(openai.AsyncOpenAI):
    host = ""

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        """The stock ones include what OPENAI_* variables hold for OpenAI, which may be secret."""
        return {"Host": self.host, "Content-Type": "application/json"}


def open_client(url: str, address: str, api_key: str | None) -> openai.AsyncOpenAI:
    """`address` is `url` with one of its host's addresses in place of the name."""
    is_https = address.startswith("https")
    timeout = httpx2.Timeout(None, connect=CONNECT_TIMEOUT)
    client = _Client(
        base_url=address,
        api_key=api_key or "EMPTY",  # never the environment's key for OpenAI
        max_retries=0,
        timeout=timeout,
        http_client=openai.DefaultAioHttpClient(
            transport=None if is_https else _KeepaliveTransport(),
            # Slots bound the connections.
            limits=httpx2.Limits(max_connections=0, keepalive_expiry=IDLE_TIMEOUT),
            timeout=timeout,
            trust_env=is_https,
        ),
    )
    client.host = urlsplit(url).netloc
    return client
