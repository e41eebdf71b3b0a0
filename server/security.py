"""The token and TLS rules of the gRPC and HTTP ports. Off loopback, both are required."""

import hmac

from rubricd.errors import StartupError
from rubricd.protos.loopback import is_private
from rubricd.runtime.settings import FrontendSettings

BAD_TOKEN_MESSAGE = "the bearer token is wrong or missing"

_CREDENTIALS_HINT = "`rubricd credentials DIR` generates them."


def check_security_settings(settings: FrontendSettings) -> None:
    """Raises `StartupError` if an address is malformed, or is open without credentials."""
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise StartupError(f"--tls-cert and --tls-key must both be set. {_CREDENTIALS_HINT}")
    if settings.tls_cert and settings.no_tls:
        raise StartupError("--no-tls conflicts with --tls-cert; set only one.")
    token = (settings.token or "").strip()
    if settings.token and not (token and token.isascii() and token.isprintable()):
        raise StartupError("--token must be printable ASCII, and not blank.")
    if not settings.listen.startswith("unix:"):
        _check_address("--listen", settings.listen, settings)
    if settings.http_listen:
        _check_address("--http-listen", settings.http_listen, settings)


def _check_address(flag: str, address: str, settings: FrontendSettings) -> None:
    _, separator, port = address.rpartition(":")
    if not (separator and port.isdecimal()) or address.startswith(("unix:", "http:", "https:")):
        raise StartupError(f"{flag} must be HOST:PORT, not {address}")
    is_protected = settings.token and (settings.tls_cert or settings.no_tls)
    if not is_protected and not is_private(address):
        raise StartupError(
            f"{flag} {address} is not on loopback, so it needs --token, --tls-cert and "
            f"--tls-key. {_CREDENTIALS_HINT} If a service mesh encrypts the traffic, pass "
            "--no-tls instead of --tls-cert and --tls-key."
        )


def matches_token(authorization: str, token: str) -> bool:
    """Whether the header value `authorization` is `Bearer TOKEN`. Compares in constant time."""
    scheme, _, credential = authorization.partition(" ")
    is_equal = hmac.compare_digest(credential.encode(errors="replace"), token.strip().encode())
    return is_equal and scheme.lower() == "bearer"
