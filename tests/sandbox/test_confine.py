"""Each program targets a canary that the test creates. It must fail in the sandbox, and succeed
in an unconfined interpreter."""

import asyncio
import os
import secrets
import socket
import subprocess
import sys

import pytest

from rubricd.sandbox import Limits

ENVIRONMENT_CANARY = secrets.token_hex()


@pytest.fixture(scope="module", autouse=True)
def environment():
    """Sets the variable before the sandboxes start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDBOX_CANARY", ENVIRONMENT_CANARY)
        yield


@pytest.fixture
def canary(tmp_path):
    path = tmp_path / "canary.py"
    path.write_text(f"print('{secrets.token_hex()}')")
    return path


def run_unconfined(code, **options):
    command = [sys.executable, "-I", "-S", "-c", code]
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


def is_permission_error(reply):
    return not reply.ok and reply.error.startswith("PermissionError")


def test_layers_are_reported(start_sandbox, kernel_has_landlock):
    optional_layers = ("landlock",) if kernel_has_landlock else ()
    assert start_sandbox().sandbox.layers == ("seccomp", *optional_layers, "rlimits")
    assert start_sandbox(landlock=False).sandbox.layers == ("seccomp", "rlimits")


@pytest.mark.parametrize(
    "code",
    [
        "print(open(path).read())",
        "print(os.listdir(os.path.dirname(path)))",
        "print(os.stat(path).st_size)",
        "print(os.open(path, os.O_PATH))",
    ],
)
def test_cannot_read_a_file(run, canary, code):
    code = f"import os; path = {str(canary)!r}; {code}"
    assert is_permission_error(run(code))
    assert run_unconfined(code)


def test_cannot_read_with_the_c_library(run, canary):
    code = f"import ctypes; print(ctypes.CDLL(None).open({bytes(canary)!r}, 0) >= 0)"
    assert (run(code).stdout, run_unconfined(code)) == ("False\n", "True\n")


def test_cannot_import_installed_packages(run):
    site_packages = os.path.dirname(os.path.dirname(pytest.__file__))
    code = f"import sys; sys.path.append({site_packages!r}); import iniconfig; print(1)"
    assert run(code).error.startswith("ModuleNotFoundError")
    assert run_unconfined(code) == "1\n"


def test_cannot_read_the_environment(run):
    for code in (
        "import os; print(os.environ.get('SANDBOX_CANARY'))",
        "import ctypes; f = ctypes.CDLL(None).getenv; f.restype = ctypes.c_char_p\n"
        "print(f(b'SANDBOX_CANARY'))",
    ):
        assert run(code).stdout == "None\n"
        assert ENVIRONMENT_CANARY in run_unconfined(code)
    assert run("import os; dict(os.environ)").result == "{}"


def test_inherits_no_other_descriptor(run, canary, wait_until_async):
    code = """
import os
def is_open(descriptor):
    try:
        os.read(descriptor, 0)
    except OSError as error:
        return error.errno != 9
    return True
print([d for d in range(4, 1000) if is_open(d)])
"""

    async def run_concurrently():
        other = asyncio.create_task(run.sandbox.run("import time; time.sleep(9)"))
        await wait_until_async(run.parent.children)
        reply = await run.sandbox.run(code)
        other.cancel()
        await wait_until_async(lambda: not run.parent.children())
        return reply

    assert run.runner.run(run_concurrently()).stdout == "[]\n"
    with canary.open() as file:
        assert run_unconfined(code, pass_fds=[file.fileno()]) == f"[{file.fileno()}]\n"


@pytest.mark.parametrize(
    "code",
    [
        "open(path, 'a').write('x')",
        "open(path + '.new', 'w')",
        "os.truncate(path, 0)",
        "os.remove(path)",
        "os.rename(path, path + '.new')",
        "os.chmod(path, 0o700)",
        "os.mkdir(path + '.new')",
        "os.symlink(path, path + '.new')",
    ],
)
def test_cannot_write(run, canary, code):
    def snapshot_directory():
        return {
            path.name: (path.lstat().st_size, path.lstat().st_mode)
            for path in canary.parent.iterdir()
        }

    code = f"import os; path = {str(canary)!r}; {code}"
    before = snapshot_directory()
    assert is_permission_error(run(code))
    assert snapshot_directory() == before
    run_unconfined(code)
    assert snapshot_directory() != before


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        (socket.AF_INET, socket.SOCK_STREAM),
        (socket.AF_INET, socket.SOCK_DGRAM),
        (socket.AF_UNIX, socket.SOCK_STREAM),
    ],
    ids=["tcp", "udp", "unix"],
)
def test_cannot_connect(run, family, kind):
    with socket.socket(family, kind) as listener:
        listener.bind(("127.0.0.1", 0) if family == socket.AF_INET else f"\0{secrets.token_hex()}")
        if kind == socket.SOCK_STREAM:
            listener.listen()

        def receive():
            if kind == socket.SOCK_DGRAM:
                return listener.recv(1)
            with listener.accept()[0] as connection:
                return connection.recv(1)

        code = (
            f"import socket; s = socket.socket({family:d}, {kind:d})\n"
            f"s.connect({listener.getsockname()!r}); s.send(b'x')"
        )
        assert is_permission_error(run(code))
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            receive()
        run_unconfined(code)
        listener.settimeout(20)
        assert receive() == b"x"


def test_cannot_signal(run):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        code = f"import os; os.kill({process.pid}, 15)"
        assert is_permission_error(run(code))
        assert process.poll() is None
        run_unconfined(code)
        assert process.wait(20) == -15


@pytest.mark.parametrize(
    "code",
    [
        "os.wait() if os.fork() else print('started')",
        "os.execv('/bin/echo', ['echo', 'started'])",
        "os.waitpid(os.posix_spawn('/bin/echo', ['echo', 'started'], {}), 0)",
        "import subprocess; subprocess.run(['/bin/echo', 'started'])",
    ],
)
def test_cannot_start_a_process(run, code):
    code = f"import os; {code}"
    assert is_permission_error(run(code))
    assert run_unconfined(code) == "started\n"


def test_cannot_start_a_thread(run):
    code = "import threading; threading.Thread(target=print, args=['started']).start()"
    assert run(code).error.startswith("RuntimeError: can't start new thread")
    assert run_unconfined(code) == "started\n"


def test_leaves_no_state(run):
    write_state = (
        "import builtins, json, string; left = builtins.left = json.left = string.left = 1\n"
    )
    read_state = (
        "import builtins, json, string\n"
        "print(['left' in names for names in (globals(), *map(vars, (builtins, json, string)))])"
    )
    assert run(write_state, response="a").ok
    assert run(read_state).stdout == f"{[False] * 4}\n"
    assert run("response").error.startswith("NameError")
    assert run_unconfined(write_state + read_state) == f"{[True] * 4}\n"


def test_cannot_change_the_library_for_later_programs(run):
    overwrite_code = """
import ctypes, sys
data = sys.meta_path[-1]._data
view, libc = (ctypes.c_void_p * 16)(), ctypes.CDLL(None)
ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(data), view, 0)
libc.mprotect(ctypes.c_void_p(view[0]), ctypes.c_size_t(len(data)), 3)
ctypes.memset(view[0], 0, len(data))
print('overwritten')
"""
    reply = run(overwrite_code + "import colorsys")
    assert (reply.ok, reply.stdout) == (False, "overwritten\n")
    assert run("import colorsys").ok


def test_memory_is_limited(run):
    assert run("len(bytes(400 << 20))").ok
    code = "print(len(bytes(513 << 20)))"
    assert run(code).error == "MemoryError: the program may use 512 MiB (line 1)"
    assert run_unconfined(code)


def test_running_out_of_memory_is_reported(start_sandbox):
    run = start_sandbox(limits=Limits(memory_mib=80))
    assert run("1", response="a" * (80 << 20)).error.startswith("MemoryError")
    reply = run("print('a')\nx = None\nwhile True: x = (x, 1)")
    assert reply.stdout == "a\n" and reply.error.startswith("MemoryError")


def test_cannot_set_its_limits(run):
    code = "import resource as r; r.setrlimit(r.RLIMIT_CORE, (0, 0)); print('set')"
    assert run(code).error.startswith("ValueError: not allowed")
    assert run_unconfined(code) == "set\n"


BUSY_LOOP = "import time\nwhile time.process_time() < {}: pass\n"


def test_cpu_time_is_limited(run_with_low_cpu_limit):
    code = (
        f"print('a')\ntry: exec({BUSY_LOOP.format(0.2)!r})\nexcept BaseException: pass\nprint('b')"
    )
    reply = run_with_low_cpu_limit(code)
    assert reply.error == "TimeoutError: the program used up its 0.1 s of CPU time (line 2)"
    assert reply.stdout == "a\n"
    assert run_unconfined(code) == "a\nb\n"


@pytest.mark.parametrize("seconds", [0.2, 1000])
def test_ignoring_the_timer_signals_does_not_evade_the_cpu_limit(run_with_low_cpu_limit, seconds):
    ignore_signals = "import signal as s\nfor n in (s.SIGPROF, s.SIGXCPU): s.signal(n, s.SIG_IGN)\n"
    reply = run_with_low_cpu_limit(ignore_signals + BUSY_LOOP.format(seconds) + "1")
    assert (reply.result, reply.error) == (
        None,
        run_with_low_cpu_limit.sandbox.limits.cpu_timeout_message,
    )


def test_waiting_is_not_cpu_time(run_with_low_cpu_limit):
    assert run_with_low_cpu_limit("import time; time.sleep(0.2)").ok


@pytest.mark.parametrize("landlock", [True, False])
def test_the_wall_clock_limit_kills_a_sleeping_program(start_sandbox, landlock):
    run = start_sandbox(landlock=landlock, limits=Limits(wall_seconds=0.5))
    reply = run("import time; time.sleep(1000)")
    assert reply.error == "TimeoutError: the program was still running after 0.5 s"
    assert run.parent.children() == []


@pytest.mark.parametrize(
    "code",
    [
        "while True: os.write(3, b'x' * 65536)",
        "os.write(3, b'\\xff' * 5)",
        "os.write(3, b'a\\xffb'); os._exit(0)",
    ],
)
def test_invalid_bytes_on_the_channel_are_reported_as_a_program_error(run, code):
    reply = run(f"import os\n{code}")
    assert not reply.ok and reply.error.startswith("RuntimeError: the program")
    assert run("1").ok


def test_landlock_denies_file_access_without_seccomp(canary, kernel_has_landlock):
    """In the sandbox seccomp denies the call first, so Landlock is tested separately."""
    if not kernel_has_landlock:
        pytest.skip("this kernel has no Landlock")
    code = f"""
from rubricd.sandbox.confine import Landlock, drop_privileges
def attempt():
    for mode in "ra":
        try:
            print(bool(open({str(canary)!r}, mode)))
        except PermissionError:
            print(False)
attempt()
drop_privileges()
Landlock().enter()
attempt()
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["True", "True", "False", "False"]
