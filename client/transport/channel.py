"""Frontend addresses and credentials, and the gRPC channels that use them."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import grpc

from rubricd.environment import parse_boolean
from rubricd.errors import RubricdError
from rubricd.protos.api_pb2 import InfoRequest
from rubricd.protos.api_pb2_grpc import RubricdStub
from rubricd.protos.loopback import is_private

DEFAULT_ADDRESS = "127.0.0.1:50051"

_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # an HTTP proxy usually cannot reach in-cluster services
    # A new channel must not inherit the connection or the back-off of an earlier one.
    ("grpc.use_local_subchannel_pool", 1),
    # Without shuffling, a name with several addresses always picks the same draining frontend.
    ("grpc.service_config", '{"loadBalancingConfig":[{"pick_first":{"shuffleAddressList":true}}]}'),
]

# The ID of the process in which a client first used gRPC.
_grpc_owner_pid: int | None = None


class ServiceError(RubricdError):
    """A call failed, and its return value has no status field to report that."""


def is_forked_child() -> bool:
    return _grpc_owner_pid not in (None, os.getpid())


def ensure_grpc_usable() -> None:
    """Raises `RuntimeError` in a child forked after gRPC was used, where gRPC hangs or crashes."""
    global _grpc_owner_pid
    if is_forked_child():
        raise RuntimeError(
            "this process was forked after a rubricd client had connected, and gRPC does not "
            "survive a fork. Fork before the first call, or start the process with "
            "multiprocessing's 'spawn' or 'forkserver' method; the client can be pickled."
        )
    if _grpc_owner_pid is None:
        # gRPC's fork handlers can abort a child that never uses it, such as a data loader.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    _grpc_owner_pid = os.getpid()


@dataclass(frozen=True)
class Target:
    """Frontend addresses and credentials. It holds no gRPC objects, so it can be pickled."""

    addresses: tuple[str, ...]
    token: str | None = field(repr=False)
    root_certificates: bytes | None = field(repr=False)
    tls_name: str | None
    no_tls: bool

    @classmethod
    def from_arguments(
        cls,
        address: str | Sequence[str] | None,
        token: str | None,
        tls_ca: str | os.PathLike[str] | None,
        tls_name: str | None,
        no_tls: bool | None,
    ) -> "Target":
        """An argument that is None comes from its RUBRICD_* variable. An empty one is unset."""
        address = address or os.environ.get("RUBRICD_SERVER") or DEFAULT_ADDRESS
        entries = address.split(",") if isinstance(address, str) else address
        addresses = tuple(entry.strip() for entry in entries if entry.strip())
        if not addresses or any(entry.startswith(("http://", "https://")) for entry in addresses):
            raise ValueError(f"address must be HOST:PORT, got {address!r}")
        token = os.environ.get("RUBRICD_TOKEN") if token is None else token
        tls_ca = os.environ.get("RUBRICD_TLS_CA") if tls_ca is None else tls_ca
        if no_tls is None:
            no_tls = parse_boolean(os.environ.get("RUBRICD_NO_TLS", "")) is True
        if token and not (token.isascii() and token.strip().isprintable()):
            raise ValueError("the token must be printable ASCII")
        return cls(
            addresses=addresses,
            token=token and token.strip(),
            root_certificates=Path(tls_ca).read_bytes() if tls_ca else None,
            tls_name=os.environ.get("RUBRICD_TLS_NAME") if tls_name is None else tls_name,
            no_tls=no_tls,
        )

    @property
    def metadata(self) -> list[tuple[str, str]]:
        return [("authorization", f"Bearer {self.token}")] if self.token else []

    def open_channel(self, address: str) -> grpc.Channel:
        if self.no_tls or (is_private(address) and not self.root_certificates):
            return grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        name_override = [("grpc.ssl_target_name_override", self.tls_name)] if self.tls_name else []
        credentials = grpc.ssl_channel_credentials(self.root_certificates)
        return grpc.secure_channel(address, credentials, [*_CHANNEL_OPTIONS, *name_override])

    @contextlib.contextmanager
    def open_stub(self) -> Iterator[Any]:
        """Yields a stub for the first reachable frontend. RPC errors become `ServiceError`."""
        ensure_grpc_usable()
        error_messages = []
        for address in self.addresses:
            with self.open_channel(address) as channel:
                stub, is_reachable = create_stub(channel), False
                try:
                    stub.Info(InfoRequest(), metadata=self.metadata, timeout=10)
                    is_reachable = True
                    yield stub
                    return
                except grpc.RpcError as error:
                    error_messages.append(describe_rpc_error(address, error))
                    if is_reachable:
                        break
        raise ServiceError("; ".join(error_messages))


def create_stub(channel: grpc.Channel) -> Any:
    return RubricdStub(channel)  # type: ignore[no-untyped-call]


def describe_rpc_error(address: str, error: grpc.RpcError) -> str:
    if error.code() == grpc.StatusCode.UNAUTHENTICATED:
        return f"{address} refuses the token: set RUBRICD_TOKEN to the frontend's"
    if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
        return str(error.details())
    details = str(error.details())
    if "Socket closed" in details and "connect" in details:
        details += " (if it uses TLS, set RUBRICD_TLS_CA)"
    return f"no answer from the frontend at {address}: {details}"
