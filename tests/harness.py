"""Real rubricd processes for tests.

    with Scripted() as model, Service(*backends(model)) as service:
        service.client.score("prompt", ["response"])

`tests/conftest.py` shares one such pair between tests, as the fixtures `model` and `service`.
"""

import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from rubricd import Client, ServiceError

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-P", "-m", "rubricd.cli"]


def build_environment(**variables):
    """This process's variables, without any settings of rubricd's."""
    return {k: v for k, v in os.environ.items() if not k.startswith("RUBRICD_")} | variables


def find_free_port():
    """One below the range for outgoing connections, which could take it while a server restarts."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def wait_until(condition, seconds=30):
    """Returns the condition's first true value."""
    give_up_at = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up_at, f"still not true after {seconds} s"
        time.sleep(0.02)
    return value


def build_backend_flags(*models):
    """The flags that give all three roles to these scripted servers, or URLs."""
    urls = [getattr(model, "url", model) for model in models]
    roles = [(f"--{role}-url", url) for role in ("rubric", "judge", "grader") for url in urls]
    return [*(flag for pair in roles for flag in pair), "--rever-prompts", "builtin"]


def run_rubricd(*args, env=None, timeout=100, **options):
    """Run a command to its end, with a data folder of its own."""
    with tempfile.TemporaryDirectory() as data:
        return subprocess.run(
            [*COMMAND, *map(str, args)],
            capture_output=True,
            text=True,
            env=build_environment(**{"XDG_DATA_HOME": data, **(env or {})}),
            timeout=timeout,
            **options,
        )


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


class Process:
    """A command in the background. Leaving the block kills it and all that it started."""

    def __init__(self, *args, env=None, command=COMMAND):
        self._temporary_directory = tempfile.TemporaryDirectory()
        self.directory = Path(self._temporary_directory.name)
        self.command = [*command, *map(str, args)]
        own = {"XDG_DATA_HOME": str(self.directory), "TMPDIR": str(self.directory)}
        self._env = build_environment(**own | (env or {}))
        self.popen = None

    def start(self):
        """Also starts it again after it has ended, with the same arguments and data folder."""
        with open(self.directory / "log", "a") as log:
            self.popen = subprocess.Popen(
                self.command,
                stdout=log,
                stderr=log,
                env=self._env,
                cwd=ROOT,
                start_new_session=True,
            )
        return self

    @property
    def log(self):
        return (self.directory / "log").read_text()

    def list_process_tree(self):
        """The process and its descendants."""
        with contextlib.suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.popen.pid)
            return [parent, *parent.children(recursive=True)]
        return []

    def signal_all(self, number):
        for process in self.list_process_tree() if self.popen.poll() is None else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill(self):
        self.signal_all(signal.SIGKILL)
        self.popen.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, kind, *_):
        self.kill()
        log = self.log
        self._temporary_directory.cleanup()
        if kind:
            print(log[-8000:], file=sys.stderr)
        else:
            assert "Traceback" not in log, log[-8000:]


class Service(Process):
    """`rubricd serve` on a free port. Entering waits until `workers` workers have joined."""

    def __init__(self, *args, env=None, workers=1, **client):
        self.address = f"127.0.0.1:{find_free_port()}"
        self.client = Client(self.address, **client)
        self._workers = workers
        super().__init__("serve", "--listen", self.address, *args, env=env)

    def wait_for_workers(self, count):
        def joined():
            assert self.popen.poll() is None, self.log
            with contextlib.suppress(ServiceError):
                return self.client.info().workers >= count

        wait_until(joined, 60)

    def list_workers(self):
        return [
            one
            for one in self.list_process_tree()
            if one.status() != "zombie" and one.name() == "rubricd-worker"
        ]

    def __enter__(self):
        self.start()
        try:
            self.wait_for_workers(self._workers)
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *exception):
        self.client.close()
        super().__exit__(*exception)
