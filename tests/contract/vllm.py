"""The real `vllm serve`, scripted and observed in the same way as `Scripted`."""

import contextlib
import json
import os
import subprocess
import tempfile
import threading
import urllib.request
from dataclasses import dataclass
from multiprocessing.connection import Listener
from pathlib import Path

import pytest
from packaging.version import Version

from rubricd.launcher.engines.process_group import start_process_group
from rubricd.runtime.engines import ENGINES, VLLM_VERSION
from tests.harness import find_free_port
from tests.scripted import PLAY, Cut, Model, format_verdict, think
from tests.scripted.script import Script, wait_until
from tests.scripted.settings import DIALECTS
from tests.scripted.tokens import CONTROLS

CONTRACT_DIRECTORY = Path(__file__).parent
VERSION = os.environ.get("CONTRACT_VLLM", VLLM_VERSION)
PEER = CONTRACT_DIRECTORY.parents[1] / ".peers" / f"vllm-{VERSION}"
EXECUTOR_ARGS = (
    *("--distributed-executor-backend", "scripted_executor.ScriptedExecutor"),
    "--no-async-scheduling",
)
# The first test also waits for the server to start.
REAL_VLLM_MARKS = [pytest.mark.heavy, pytest.mark.timeout(400), pytest.mark.xdist_group("server")]


def select_dialect(version):
    """The newest of the scripted server's vLLM dialects that is not newer than `version`."""
    dialects = [name for name in DIALECTS if name[0].isdigit()]
    return max((name for name in dialects if Version(name) <= Version(version)), key=Version)


def build_peer_environment(directory):
    """The variables that run vLLM on the CPU, with its temporary files in `directory`."""
    assert (PEER / "stamp").exists(), f"run tests/contract/install.sh {VERSION} first"
    return {
        "PYTHONDONTWRITEBYTECODE": "",  # cached bytecode shortens every later start
        "PYTHONPYCACHEPREFIX": str(PEER / "bytecode"),
        "PYTHONPATH": str(CONTRACT_DIRECTORY / "peer"),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CACHE_ROOT": str(directory),
        "VLLM_RPC_BASE_PATH": str(directory),
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
    }


def parse_serve_commands(commands, directory):
    """Returns vLLM's own reading of each `vllm serve` command line."""
    output = subprocess.check_output(
        [PEER / "bin/python", CONTRACT_DIRECTORY / "peer/parse_commands.py"],
        input=json.dumps(commands),
        text=True,
        env=os.environ | build_peer_environment(directory),
    )
    return json.loads(output.splitlines()[-1])


def get_default_output(prompt):
    """A worker's control request gets valid output, so that the server counts as working."""
    if "capital of France" not in prompt:
        return "Nothing is scripted."
    return think(format_verdict(1)) if "rubric_id" in prompt else "[true]"


@dataclass
class Generation:
    """A request that reached the model. The fields mean what they do in a scripted `Call`."""

    prompt: str
    controls: list
    sampling: dict


class ExecutorScript(Script):
    """Supplies the output of each vLLM that runs with `environment` and `EXECUTOR_ARGS`."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.dialect = select_dialect(VERSION)

    def find(self, substring):
        return [call for call in self.calls if substring in call.prompt]

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._start(stack)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self, stack):
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        listener = stack.enter_context(Listener(f"{directory}/executor"))
        self.environment = build_peer_environment(directory) | {
            "SCRIPTED_EXECUTOR_SOCKET": listener.address
        }
        threading.Thread(target=self._accept_executors, args=[listener], daemon=True).start()

    def _accept_executors(self, listener):
        with contextlib.suppress(OSError):
            while True:
                self._serve_executor(listener.accept())

    def _serve_executor(self, executor):
        with contextlib.suppress(EOFError, OSError), executor:
            while True:
                prompt, tokens, sampling = executor.recv()
                call = Generation(
                    prompt, [token for token in tokens if token in CONTROLS], sampling
                )
                self.calls.append(call)
                reply = self.next_reply(prompt)
                reply = reply(call) if callable(reply) else reply
                if isinstance(reply, Cut):
                    executor.send((reply.text, True))
                else:
                    executor.send((get_default_output(prompt) if reply is PLAY else reply, False))


class Vllm(ExecutorScript):
    """A server with the flags of ReVeR's judge."""

    def verify(self):
        assert self._process.poll() is None, f"vLLM has stopped:\n{self._log.read_text()[-4000:]}"

    def _start(self, stack):
        super()._start(stack)
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}/v1"
        self._log = PEER / "serve.log"
        command = [
            *(PEER / "bin/vllm", "serve", PEER / "model", "--served-model-name", Model.id),
            *("--host", "127.0.0.1", "--port", str(port)),
            *ENGINES["rever-judge"].card_args,
            *EXECUTOR_ARGS,
        ]
        with self._log.open("wb") as log:
            self._process = stack.enter_context(
                start_process_group(command, os.environ | self.environment, log)
            )
        wait_until(self._is_healthy, timeout=240)

    def _is_healthy(self):
        self.verify()
        try:
            urllib.request.urlopen(self.url.removesuffix("v1") + "health", timeout=5).close()
        except OSError:
            return False
        return True
