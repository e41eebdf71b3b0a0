"""Reconnection, failover and the reconnect timeout."""

import contextlib
import pickle
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from rubricd import Client
from rubricd.client.transport.connection import INITIAL_CONNECT_TIMEOUT_SECONDS
from tests.harness import Service, build_backend_flags, find_free_port, wait_until
from tests.scripted import Gate


def get_status(client, response="r"):
    return client.score("p", [response], rubric=["Is short. [Hard Rule]"])[0].status


@contextlib.contextmanager
def hold_draining(service, model):
    """The service refuses new streams until the block ends, and then exits."""
    model.on("holds the drain", gate := Gate())
    with ThreadPoolExecutor(1) as executor:
        in_flight = executor.submit(get_status, service.client, "holds the drain")
        try:
            gate.wait(1)
            service.popen.terminate()
            wait_until(lambda: "draining" in service.log)
            yield
        finally:
            gate.release()
    assert (in_flight.result(), service.popen.wait(30)) == ("ok", 0)


def test_a_refused_address_fails_before_reconnect_seconds():
    with Client(f"127.0.0.1:{find_free_port()}", reconnect_seconds=3600) as client:
        assert get_status(client) == "unavailable"


def test_a_new_client_retries_while_its_only_frontend_drains(model):
    with (
        ThreadPoolExecutor(1) as executor,
        Service(*build_backend_flags(model)) as service,
        Client(service.address) as client,
    ):
        with hold_draining(service, model):
            future = executor.submit(get_status, client)
            time.sleep(INITIAL_CONNECT_TIMEOUT_SECONDS + 1)
        service.start()
        assert future.result() == "ok"


def test_a_new_client_retries_while_the_frontend_is_suspended(model):
    with (
        ThreadPoolExecutor(1) as executor,
        Service(*build_backend_flags(model)) as service,
        Client([service.address, f"127.0.0.1:{find_free_port()}"]) as client,
    ):
        service.signal_all(signal.SIGSTOP)
        future = executor.submit(get_status, client)
        time.sleep(INITIAL_CONNECT_TIMEOUT_SECONDS + 1)
        service.signal_all(signal.SIGCONT)
        assert future.result() == "ok"


def test_a_pickled_client_that_called_info_retries_across_a_restart(model):
    with ThreadPoolExecutor(1) as executor, Service(*build_backend_flags(model)) as service:
        service.client.info()
        service.kill()
        with pickle.loads(pickle.dumps(service.client)) as client:
            future = executor.submit(get_status, client)
            time.sleep(INITIAL_CONNECT_TIMEOUT_SECONDS + 1)
            service.start()
            assert future.result() == "ok"


def test_every_address_is_retried_after_a_reconnect_timeout(model, monkeypatch):
    monkeypatch.setattr("random.randrange", lambda _: 0)  # the unresponsive address comes first
    with (
        Service(*build_backend_flags(model)) as service,
        socket.create_server(("127.0.0.1", 0)) as unresponsive,
    ):
        addresses = [f"127.0.0.1:{unresponsive.getsockname()[1]}", service.address]
        with Client(addresses, reconnect_seconds=0) as client:
            service.kill()
            assert get_status(client) == "unavailable"
            service.start().wait_for_workers(1)
            assert get_status(client) == "ok"


def test_a_name_with_several_addresses_fails_over_from_a_draining_frontend(model, service):
    with Service(*build_backend_flags(model)) as stopping, hold_draining(stopping, model):
        address = f"ipv4:{stopping.address},{service.address}"
        with Client([address], no_tls=True) as client:
            assert get_status(client) == "ok"
