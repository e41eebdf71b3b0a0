"""`rubricd credentials`, and a frontend and workers that use what it makes."""

import contextlib
import stat
import subprocess
import time

import grpc
import pytest
import zmq
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rubricd import Client, ServiceError
from rubricd.client.transport.channel import Target
from rubricd.errors import StartupError
from rubricd.protos import api_pb2 as api
from rubricd.protos import queue_pb2
from rubricd.runtime import sockets
from rubricd.runtime.settings import FrontendSettings, ProcessSettings
from rubricd.server import frontend
from rubricd.server.rpc import auth
from tests.harness import Process, find_free_port, run_rubricd, wait_until
from tests.scripted import Scripted

RUBRIC = [{"criterion": "Is kind.", "points": 1}]


def read_exported_variables(path):
    """Returns the variables that a shell exports after it has read the file."""
    output = subprocess.check_output(["/bin/sh", "-c", '. "$0" && env', path], env={}, text=True)
    return dict(line.split("=", 1) for line in output.splitlines() if line.startswith("RUBRICD_"))


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    """The deployment's credentials, in a directory whose name needs quoting, and unrelated ones."""
    parent = tmp_path_factory.mktemp("credentials")
    for name in "Zoë's $keys", "others":
        process = run_rubricd("credentials", name, cwd=parent, umask=0)
        assert process.returncode == 0, process.stderr
    return parent / "Zoë's $keys", parent / "others"


@pytest.fixture(scope="module")
def deployment(directories):
    """A frontend with a worker, each started from its own file."""
    address, queue = (
        f"127.0.0.1:{find_free_port()}",
        ["--queue", f"tcp://127.0.0.1:{find_free_port()}"],
    )
    with Scripted() as model:
        worker = ["worker", *queue, "--grader-url", model.url]
        env = read_exported_variables(directories[0] / "frontend.env")
        with (
            Process("serve", "--listen", address, *queue, env=env) as server,
            Process(
                *worker, env=read_exported_variables(directories[0] / "worker.env")
            ) as worker_process,
        ):
            wait_until(lambda: "joined the frontend" in worker_process.log, 100)
            yield address, queue[1], server


@pytest.fixture
def address(deployment, directories, monkeypatch):
    for name, value in read_exported_variables(directories[0] / "client.env").items():
        monkeypatch.setenv(name, value)
    return deployment[0]


def test_the_files_are_private_and_each_role_has_only_its_own(directories):
    for path in [directories[0], *directories[0].rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    frontend_values, worker, client = (
        set(read_exported_variables(directories[0] / f"{role}.env").values())
        for role in ("frontend", "worker", "client")
    )
    assert not worker & (frontend_values | client)
    token = read_exported_variables(directories[0] / "client.env")["RUBRICD_TOKEN"]
    assert frontend_values & client == {token, str(directories[0] / "tls.crt")}
    assert not frontend_values & set(
        read_exported_variables(directories[1] / "frontend.env").values()
    )


def test_nothing_is_overwritten(directories):
    before = (directories[0] / "tls.key").read_bytes()
    process = run_rubricd("credentials", directories[0])
    assert process.returncode == 2 and "never overwritten" in process.stderr
    assert (directories[0] / "tls.key").read_bytes() == before


def test_a_client_scores_with_its_file_alone_and_no_secret_is_logged(
    address, deployment, directories
):
    with Client(address) as client:
        [result] = client.score("Help.", ["Gladly. [[scores 1]]"], rubric=RUBRIC)
    assert result.score == 1
    secrets = read_exported_variables(directories[0] / "frontend.env").values()
    assert not any(secret in deployment[2].log for secret in secrets)


@pytest.mark.parametrize("token", ["wrong", ""])
def test_a_wrong_or_missing_token_is_refused(address, token):
    with Client(address, token=token) as client:
        [result] = client.score("Help.", ["Gladly."], rubric=RUBRIC)
        assert (result.status, result.error.code) == ("invalid", "bad_token")
        with pytest.raises(ServiceError, match="set RUBRICD_TOKEN"):
            client.info()


def test_every_method_needs_the_token_but_the_health_check(address):
    with Target.from_arguments(address, "", None, None, None).open_channel(address) as channel:
        service = api.DESCRIPTOR.services_by_name["Rubricd"]
        for method in service.methods:
            with pytest.raises(grpc.RpcError) as raised:
                next(channel.unary_stream(f"/{service.full_name}/{method.name}")(b"", timeout=30))
            assert raised.value.code() == grpc.StatusCode.UNAUTHENTICATED
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert reply.status == health_pb2.HealthCheckResponse.SERVING


def test_a_client_refuses_another_certificate_and_a_frontend_plain_text(address, directories):
    for options in {"tls_ca": directories[1] / "tls.crt"}, {"tls_name": "other"}, {"no_tls": True}:
        with Client(address, **options) as client, pytest.raises(ServiceError, match="no answer"):
            client.info()


def test_the_queue_accepts_only_the_workers_key(deployment, directories):
    trusted_keys, untrusted_keys = (
        read_exported_variables(directory / "worker.env") for directory in directories
    )

    def build_key_settings(secret, peer):
        return ProcessSettings(
            queue_secret_key=secret["RUBRICD_QUEUE_SECRET_KEY"],
            queue_peer_key=peer["RUBRICD_QUEUE_PEER_KEY"],
        )

    hello = queue_pb2.ToFrontend(presence=queue_pb2.Presence(link="test")).SerializeToString()
    cases = [
        build_key_settings(untrusted_keys, trusted_keys),
        build_key_settings(trusted_keys, untrusted_keys),
        ProcessSettings(),
        build_key_settings(trusted_keys, trusted_keys),
    ]
    with zmq.Context() as context, contextlib.ExitStack() as stack:
        dealers = [
            stack.enter_context(sockets.open_dealer(context, deployment[1], settings))
            for settings in cases
        ]
        # The invalid keys send first, so they have longer to get a reply than the valid key.
        for _ in range(5):
            for dealer in dealers[:-1]:
                with contextlib.suppress(zmq.Again):
                    dealer.send(hello, zmq.DONTWAIT)
            time.sleep(0.1)
            dealers[-1].send(hello)
            assert dealers[-1].poll(30_000)
        assert not any(dealer.poll(0) for dealer in dealers[:-1])


# Settings are only checked here. Nothing listens on these addresses.
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"listen": "0.0.0.0:1"}, "rubricd credentials"),
        ({"listen": "[::]:1", "token": "t"}, "rubricd credentials"),
        ({"listen": "node7:1", "tls_cert": "c", "tls_key": "k"}, "needs --token"),
        ({"listen": "0.0.0.0:1", "no_tls": True}, "needs --token"),
        ({"listen": "0.0.0.0:1", "no_tls": True, "token": " \n"}, "not blank"),
        ({"token": "pässword"}, "printable ASCII"),
        ({"tls_cert": "c"}, "must both be set"),
        ({"tls_cert": "c", "tls_key": "k", "no_tls": True}, "conflicts with"),
        ({"queue": ("tcp://0.0.0.0:1",)}, "rubricd credentials"),
        ({"queue": ("tcp://*:1",), "queue_secret_key": "a" * 40}, "--queue-peer-key"),
    ],
)
def test_a_frontend_will_not_start_unprotected(settings, message):
    with pytest.raises(StartupError, match=message):
        frontend.check_frontend_settings(FrontendSettings(**settings))


def test_tls_can_be_turned_off_by_name():
    assert (
        frontend.check_frontend_settings(
            FrontendSettings(listen="0.0.0.0:1", token="t", no_tls=True)
        )
        is None
    )


def test_a_key_of_another_certificate_is_named(directories):
    settings = FrontendSettings(
        listen="127.0.0.1:0",
        tls_cert=directories[0] / "tls.crt",
        tls_key=directories[1] / "tls.key",
    )
    with pytest.raises(StartupError, match="a PEM pair"):
        auth.bind_port(grpc.server(None), settings)
