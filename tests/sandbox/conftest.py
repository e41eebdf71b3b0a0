import asyncio
import ctypes
import sys
import time

import psutil
import pytest

from rubricd.sandbox import Limits, Sandbox


def pytest_runtest_setup(item):
    if sys.platform != "linux":
        pytest.skip("the sandbox needs Linux")


class SyncSandbox:
    """An open sandbox and its event loop, for synchronous tests."""

    def __init__(self, **options):
        self.runner = asyncio.Runner()
        self.sandbox = self.runner.run(Sandbox(**options).__aenter__())

    def __call__(self, code, **variables):
        return self.runner.run(self.sandbox.run(code, variables))

    def close(self):
        self.runner.run(self.sandbox.__aexit__())
        self.runner.close()

    @property
    def parent(self):
        return psutil.Process(self.sandbox._handle._process.pid)


@pytest.fixture(scope="module", params=[True, False], ids=["landlock", "no-landlock"])
def run(request):
    """A sandbox with the default limits."""
    sandbox = SyncSandbox(landlock=request.param)
    yield sandbox
    sandbox.close()


@pytest.fixture(scope="module", params=[True, False], ids=["landlock", "no-landlock"])
def run_with_low_cpu_limit(request):
    sandbox = SyncSandbox(landlock=request.param, limits=Limits(cpu_seconds=0.1, wall_seconds=30))
    yield sandbox
    sandbox.close()


@pytest.fixture
def start_sandbox():
    """Returns a factory of sandboxes that are closed after the test."""
    sandboxes = []

    def start_sandbox(**options):
        sandboxes.append(SyncSandbox(**options))
        return sandboxes[-1]

    yield start_sandbox
    for sandbox in sandboxes:
        sandbox.close()


@pytest.fixture
def wait_until_async():
    async def wait_until_async(condition):
        deadline = time.monotonic() + 20
        while not (value := condition()):
            assert time.monotonic() < deadline, "condition is still false after timeout=20 s"
            await asyncio.sleep(0.005)
        return value

    return wait_until_async


@pytest.fixture(scope="session")
def kernel_has_landlock():
    return ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1) > 0
