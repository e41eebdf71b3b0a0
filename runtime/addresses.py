"""Resolve a host name to all of its addresses, as a headless Kubernetes service needs."""

import asyncio
import socket
from urllib.parse import urlsplit


async def resolve_addresses(url: str) -> list[str]:
    """Returns `url` once for each address of its host. Raises `OSError` if resolution fails."""
    parts = urlsplit(url)
    if parts.scheme not in ("tcp", "http"):  # a socket file has no host, and TLS needs the name
        return [url]
    try:
        loop = asyncio.get_running_loop()
        address_infos = await loop.getaddrinfo(parts.hostname, None, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(f"{parts.hostname} is not a host name") from error
    # One family only: on a dual-stack network, each machine has an address in both.
    hosts = {str(address[0]) for family, *_, address in address_infos if family == socket.AF_INET}
    hosts = hosts or {f"[{address[0]}]" for *_, address in address_infos}
    port = f":{parts.port}" if parts.port else ""
    return [parts._replace(netloc=host + port).geturl() for host in sorted(hosts)]
