"""Which HTTP requests are served: those with the token, and none from a web page."""

import base64
import ssl
from http import HTTPStatus

from aiohttp import hdrs, web

from rubricd.errors import StartupError
from rubricd.protos.loopback import is_private
from rubricd.runtime.settings import FrontendSettings
from rubricd.server.http.errors import HttpError
from rubricd.server.security import BAD_TOKEN_MESSAGE, matches_token


def check_access(request: web.BaseRequest, token: str | None) -> None:
    """Raises `HttpError`. Without a `token`, the port is on loopback."""
    # A browser adds this header to every POST, and a page cannot remove it.
    if hdrs.ORIGIN in request.headers:
        message = "requests with an Origin header come from web pages, and are refused"
        raise HttpError(HTTPStatus.FORBIDDEN, "forbidden_origin", message)
    if token:
        authorization = _convert_basic_to_bearer(request.headers.get(hdrs.AUTHORIZATION, ""))
        if not matches_token(authorization, token):
            headers = {"WWW-Authenticate": "Bearer"}
            raise HttpError(
                HTTPStatus.UNAUTHORIZED, "bad_token", BAD_TOKEN_MESSAGE, headers=headers
            )
    elif not _has_loopback_host(request):  # DNS rebinding gives a page's own name this address
        message = "without --token, the Host header must be localhost or a loopback address"
        raise HttpError(HTTPStatus.FORBIDDEN, "forbidden_host", message)


def _convert_basic_to_bearer(authorization: str) -> str:
    """Accepts the token as a Basic password, for callers that can configure only a URL."""
    scheme, _, credential = authorization.partition(" ")
    if scheme.lower() != "basic":
        return authorization
    try:
        return f"Bearer {base64.b64decode(credential).decode().partition(':')[2]}"
    except ValueError:
        return ""


def _has_loopback_host(request: web.BaseRequest) -> bool:
    try:
        return is_private(f"[{request.url.host}]:0")
    except ValueError:
        return False


def create_tls_context(settings: FrontendSettings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    except OSError as error:
        raise StartupError(f"cannot load --tls-cert and --tls-key: {error}") from error
    return context
