"""Queueing, cancellation, and recovery from process failures."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from rubricd.sandbox import Limits, Sandbox, SandboxUnavailableError, policy
from tests.harness import wait_until

SLEEP = "import time; time.sleep(1000)"


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_programs_run_concurrently_and_cancellation_kills_them(start_sandbox, wait_until_async):
    run = start_sandbox(slots=3, limits=Limits(wall_seconds=1000))

    async def run_scenario():
        calls = [asyncio.create_task(run.sandbox.run(SLEEP)) for _ in range(5)]
        await wait_until_async(lambda: len(run.parent.children()) >= 3)
        await asyncio.sleep(0.1)
        assert len(run.parent.children()) == 3
        for call in calls:
            call.cancel()
        await wait_until_async(lambda: not run.parent.children())
        assert all(call.cancelled() for call in calls)

    run.runner.run(run_scenario())
    assert run("1").ok


def test_queue_time_does_not_count_towards_the_wall_clock_limit(start_sandbox):
    run = start_sandbox(slots=1, limits=Limits(wall_seconds=2))

    async def run_scenario():
        code = "import time; time.sleep(0.2); int(n)"
        return await asyncio.gather(*(run.sandbox.run(code, {"n": str(n)}) for n in range(14)))

    assert [reply.result for reply in run.runner.run(run_scenario())] == [str(n) for n in range(14)]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "freezes"])
def test_a_lost_parent_is_replaced_and_calls_are_retried(
    start_sandbox, wait_until_async, signal_number
):
    run = start_sandbox(slots=2, parent_timeout=2)
    idle_parent = run.parent
    idle_parent.send_signal(signal_number)
    assert run("1").result == "1"

    async def signal_during_calls():
        code = "import time; time.sleep(2); 2"
        calls = asyncio.gather(run.sandbox.run(code), run.sandbox.run(code))
        await wait_until_async(lambda: len(busy_parent.children()) == 2)
        busy_parent.send_signal(signal_number)
        return [reply.result for reply in await calls]

    busy_parent = run.parent
    assert run.runner.run(signal_during_calls()) == ["2", "2"]
    assert not idle_parent.is_running() and not busy_parent.is_running()


def test_an_external_sigkill_is_a_sandbox_error_and_not_a_program_error(
    start_sandbox, wait_until_async
):
    run = start_sandbox()
    killed = set()

    async def run_scenario():
        call = asyncio.create_task(run.sandbox.run(SLEEP))
        for _ in range(3):
            (child,) = await wait_until_async(lambda: set(run.parent.children()) - killed)
            await asyncio.sleep(0.1)
            child.kill()
            killed.add(child)
        await call

    with pytest.raises(SandboxUnavailableError):
        run.runner.run(run_scenario())
    assert run("1").ok


def test_closing_ends_running_and_queued_calls(start_sandbox, wait_until_async):
    run = start_sandbox(slots=1)

    async def run_scenario():
        calls = [asyncio.create_task(run.sandbox.run(SLEEP)) for _ in range(2)]
        processes = [run.parent, *await wait_until_async(run.parent.children)]
        await run.sandbox.__aexit__()
        for call in calls:
            with pytest.raises(SandboxUnavailableError, match="closed"):
                await call
        await wait_until_async(lambda: not any(map(is_alive, processes)))

    run.runner.run(run_scenario())


def start_owner(body, **options):
    code = "import asyncio, os, resource\nfrom rubricd.sandbox import Sandbox\n" + body
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", code], text=True, **pipes, **options)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_no_process_outlives_the_owner(signal_number):
    body = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
async def main():
    async with Sandbox() as sandbox:
        print(flush=True)
        await sandbox.run({SLEEP!r})
try:
    asyncio.run(main())
except KeyboardInterrupt:
    pass
"""
    with start_owner(body, start_new_session=True) as process:
        process.stdout.readline()
        (parent,) = psutil.Process(process.pid).children()
        (child,) = wait_until(parent.children)
        parent.suspend()  # so that only the kernel can kill the child
        os.killpg(process.pid, signal_number)
        assert process.communicate(timeout=20) == ("", "")
    wait_until(lambda: not is_alive(parent) and not is_alive(child))


def test_no_descriptor_leaks():
    """The parent inherits the low limit, so a leak on either side ends the run or restarts it."""
    body = f"""
resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
async def main():
    async with Sandbox(slots=2) as sandbox:
        before = (sandbox._handle, len(os.listdir("/proc/self/fd")))
        for turn in range(50):
            call = asyncio.create_task(sandbox.run({SLEEP!r}))
            await asyncio.sleep(turn % 5 / 1000)
            call.cancel()
            assert not (await sandbox.run("1 / 0")).ok
            assert (await sandbox.run("1")).ok
        print(before == (sandbox._handle, len(os.listdir("/proc/self/fd"))))
asyncio.run(main())
"""
    with start_owner(body) as process:
        assert process.communicate(timeout=60) == ("True\n", "")


def assert_sandbox_unavailable(match):
    before = psutil.Process().children()
    with pytest.raises(SandboxUnavailableError, match=match):
        asyncio.run(Sandbox().__aenter__())
    assert psutil.Process().children() == before


def test_a_platform_other_than_linux_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert_sandbox_unavailable("needs Linux and this is darwin")


def test_missing_pyseccomp_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyseccomp", None)
    assert_sandbox_unavailable("`service` extra")


def test_missing_libseccomp_is_refused(monkeypatch):
    monkeypatch.delitem(sys.modules, "pyseccomp", raising=False)
    monkeypatch.setattr("ctypes.util.find_library", lambda name: None)
    assert_sandbox_unavailable("apt-get install libseccomp2")


def test_a_kernel_that_rejects_the_filter_is_refused(monkeypatch):
    monkeypatch.setattr("rubricd.sandbox.runner.compile_filter", lambda: b"\xff" * 8)
    assert_sandbox_unavailable("must allow seccomp filters")


def test_a_filter_that_is_not_enforced_is_refused(monkeypatch):
    monkeypatch.setattr(
        policy, "ALLOWED_SYSCALLS", (*policy.ALLOWED_SYSCALLS, "stat", "newfstatat", "statx")
    )
    assert_sandbox_unavailable("not enforced")


def test_a_parent_that_cannot_start_reports_the_cause(monkeypatch):
    monkeypatch.setattr("rubricd.sandbox.handle._BOOTSTRAP", "import no_such_module")
    assert_sandbox_unavailable("did not start: ModuleNotFoundError")
