"""Run a trainer's own code, in the environment that `install.sh` made for it."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.harness import ROOT, build_environment

SCRIPTS = Path(__file__).parent / "peers"
HEAVY = [pytest.mark.heavy, pytest.mark.timeout(1000)]

# Keeps the trainers offline.
VARIABLES = {
    "PYTHONPATH": str(SCRIPTS),
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # uv installs no bytecode, and compiling torch takes seconds
}


def format_tool_call(command):
    """A call of `peers/shell_tool.py`, in Qwen's format."""
    call = json.dumps({"name": "shell", "arguments": {"command": command}})
    return f"<tool_call>\n{call}\n</tool_call>"


def get_judged_texts(model, needle):
    """The conversation and the answer in the one judge request that contains `needle`."""
    [call] = model.find(needle, role="judge")
    return call.task["instruction"], call.answer


def find_program(peer, name="python"):
    path = ROOT / ".peers" / peer / "bin" / name
    assert path.exists(), f"run tests/trainers/install.sh {peer}"
    return path


def run(peer, *args, directory, job=None, name="python", check=True, **variables):
    """Returns the exit status and the output. Kills any process that the trainer leaves."""
    home_variables = {"HF_HOME": str(directory / "hf"), "HOME": str(directory)}
    (directory / "job.json").write_text(json.dumps(job))
    with open(directory / "job.json") as stdin, open(directory / "log", "w") as log:
        process = subprocess.Popen(
            [find_program(peer, name), *map(str, args)],
            stdin=stdin,
            stdout=log,
            stderr=log,
            cwd=directory,
            env=build_environment(**VARIABLES | home_variables | variables),
            start_new_session=True,
        )
        try:
            status = process.wait(900)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    output = (directory / "log").read_text()
    assert not check or status == 0, output[-8000:]
    return status, output


def run_script(peer, script, directory, job, **variables):
    """Runs one of `peers/`. Returns its parsed report.json and its output."""
    _, output = run(peer, SCRIPTS / script, directory=directory, job=job, **variables)
    return json.loads((directory / "report.json").read_text()), output


def read_code_block(page, needle, language="sh"):
    """The one code block of a page in docs/ that contains `needle`."""
    blocks = re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S
    )
    [match] = [text for text in blocks if needle in text]
    return match


def read_shell_words(page, needle, address):
    text = read_code_block(page, needle).replace("127.0.0.1:50051", address)
    return shlex.split(text.replace("\\\n", " "))
