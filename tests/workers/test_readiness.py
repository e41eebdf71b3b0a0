"""A worker's /readyz, which decides whether a rollout goes on."""

import contextlib
import http.client

from tests.harness import Process, Service, build_backend_flags, find_free_port, wait_until
from tests.scripted import Scripted


class Worker(Process):
    def __init__(self, *args):
        self._address = f"127.0.0.1:{find_free_port()}"
        super().__init__("worker", *args, "--metrics-listen", self._address)

    def readyz(self):
        """The status, or None before it listens."""
        connection = http.client.HTTPConnection(self._address, timeout=30)
        with contextlib.closing(connection), contextlib.suppress(ConnectionRefusedError):
            connection.request("GET", "/readyz")
            return connection.getresponse().status


def test_a_worker_that_lacks_one_of_its_models_is_not_ready():
    queue = "--queue", f"tcp://127.0.0.1:{find_free_port()}"
    with (
        Scripted() as model,
        Worker(*queue, *build_backend_flags(model), "--grader-model", "typo") as worker,
        Service(*queue),
    ):
        wait_until(lambda: "joined the frontend" in worker.log, 60)
        assert worker.readyz() == 503


def test_a_worker_is_ready_once_it_reaches_a_frontend_and_stays_so_in_an_outage():
    queue = "--queue", f"tcp://127.0.0.1:{find_free_port()}"
    with contextlib.ExitStack() as others:
        model = others.enter_context(Scripted())
        with Worker(*queue, "--grader-url", model.url) as worker:
            wait_until(lambda: "replica is up" in worker.log, 60)
            assert wait_until(worker.readyz, 60) == 503
            others.enter_context(Service(*queue))
            wait_until(lambda: worker.readyz() == 200, 60)
            seen = len(worker.log)
            others.close()
            wait_until(lambda: "cannot reach" in worker.log[seen:], 60)
            assert worker.readyz() == 200
