"""The GPU benchmark runs, on the stand-ins. No timing is asserted."""

import subprocess
import sys

import pytest

from rubricd.runtime.engines import get_flag_value
from tests.harness import ROOT, build_environment
from tests.launcher.machine import FakeMachine


def write_random_tokens(model, argv):
    """Like random weights, it writes nothing that a protocol can parse."""
    model.always("", "random tokens")


@pytest.mark.heavy
@pytest.mark.timeout(400)
def test_each_setting_is_measured_against_the_card(tmp_path):
    rules = [
        {"match": "", "hook": "tests.benchmarks.test_gpu:write_random_tokens"},
        {"match": "speculative", "error": "no draft head"},
    ]
    machine = FakeMachine(tmp_path, rules=rules)
    flags = ["--only", "rever", "--settings", "default", "mtp-3", "--steps", "1", "--size", "0.05"]
    flags += ["--vllm", machine.directory, "--rever-checkpoint", machine.directory / "rever"]
    run = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *flags],
        cwd=ROOT,
        env=build_environment(XDG_DATA_HOME=str(tmp_path), **machine.environment),
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    card, default, direct, mtp = run.stdout.splitlines()[-4:]
    assert card.endswith("| 1.00x |") and default.endswith("x |") and "Direct calls" in direct
    assert "did not start" in mtp and "no draft head" in mtp
    card_argv = machine.list_starts()[0]["argv"]
    assert get_flag_value(card_argv, "--load-format") == "dummy"
    assert not {"--gpu-memory-utilization", "--enable-prefix-caching"} & set(card_argv)
    assert not machine.list_running_pids()
