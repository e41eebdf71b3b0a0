"""Applies the token and TLS to the gRPC port."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NoReturn

import grpc

from rubricd.errors import StartupError
from rubricd.runtime.settings import FrontendSettings
from rubricd.server.security import BAD_TOKEN_MESSAGE, matches_token

_UNAUTHENTICATED_PREFIX = "/grpc.health.v1.Health/"


def bind_port(server: grpc.aio.Server, settings: FrontendSettings) -> int:
    """Binds `server` to `settings.listen`, and returns the port number."""
    try:
        if settings.tls_cert and settings.tls_key:
            key_and_certificate = (
                Path(settings.tls_key).read_bytes(),
                Path(settings.tls_cert).read_bytes(),
            )
            return server.add_secure_port(
                settings.listen, grpc.ssl_server_credentials([key_and_certificate])
            )
        return server.add_insecure_port(settings.listen)
    except OSError as error:
        raise StartupError(f"cannot read the TLS certificate or key: {error}") from error
    except RuntimeError as error:
        tls_hint = ", and that the certificate and key are a PEM pair" if settings.tls_cert else ""
        raise StartupError(
            f"cannot listen on {settings.listen}. Check that the address is local and is "
            f"not in use{tls_hint}."
        ) from error


class TokenInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        header = dict(handler_call_details.invocation_metadata).get("authorization", "")
        is_authenticated = matches_token(header, self._token)
        if is_authenticated or handler_call_details.method.startswith(_UNAUTHENTICATED_PREFIX):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_abort_unauthenticated)


async def _abort_unauthenticated(requests: Any, context: Any) -> NoReturn:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, BAD_TOKEN_MESSAGE)
    raise AssertionError("context.abort() must raise")
